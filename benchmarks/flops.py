"""The arithmetic that each kernel cannot avoid. Only products count, as a multiplication and an addition each."""

from collections.abc import Sequence
from itertools import pairwise

from jaxunlearn.lm.transformer.config import Config


def mlp_step(sizes: Sequence[int], rows: int) -> int:
    """A layer has three products: forward, and the gradients of its weights and its input. The first has no third."""
    first, *others = (2 * rows * inputs * outputs for inputs, outputs in pairwise(sizes))
    return 2 * first + 3 * sum(others)


def mlp_hvp(sizes: Sequence[int], rows: int) -> int:
    """Forward over reverse, through ReLUs.

    A layer has the forward product and the input's gradient, and two tangent products for each of those and for the
    weights' gradient. The rows have neither a tangent nor a gradient, which spares the first layer five products and
    the second one.
    """
    first, second, *others = (2 * rows * inputs * outputs for inputs, outputs in pairwise(sizes))
    return 3 * first + 7 * second + 8 * sum(others)


def convolution(side: int, inputs: int, outputs: int, size: int, stride: int) -> int:
    """Of one square image. Taps that meet padding do not count, or skipping them would pass for speed."""
    taps = sum(0 <= at + tap - size // 2 < side for at in range(0, side, stride) for tap in range(size))
    return 2 * taps**2 * inputs * outputs


def resnet18_step(width: int, rows: int, *, side: int = 32, classes: int = 10) -> int:
    stem, side, rest = convolution(side, 3, width, 7, 2), side // 4, 2 * 8 * width * classes
    for inputs, outputs in pairwise([width, *(width * 2**stage for stage in range(4) for _ in range(2))]):
        stride = 1 if inputs == outputs else 2
        rest += convolution(side, inputs, outputs, 3, stride)
        rest += convolution(side, inputs, outputs, 1, stride) if stride > 1 else 0
        side = -(-side // stride)
        rest += convolution(side, outputs, outputs, 3, 1)
    return rows * (2 * stem + 3 * rest)


def decoder_forward(config: Config, rows: int, length: int) -> int:
    """With global attention, in which a token meets itself and those before it."""
    layer = 2 * config.width * (4 * config.width + 2 * config.inner) + 2 * config.width * (length + 1)
    return rows * length * (config.layers * layer + 2 * config.width * config.vocabulary)
