"""Convolutional networks without shortcuts: a small one, and VGG (Simonyan and Zisserman, 2015)."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxunlearn.core.errors import require_choice
from jaxunlearn.core.models.model import Model
from jaxunlearn.nets.building import build, counts, require_size
from jaxunlearn.nets.layers import ConvNorm, dense, pixels
from jaxunlearn.nets.pooling import max_pool

# Convolutions in each of the five stages.
_VGG = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


class ConvNet(nnx.Module):
    """Stages of 3×3 convolutions, each followed by pooling; then the mean over positions and a dense layer."""

    def __init__(
        self, classes: int, channels: int, stages: tuple[tuple[int, ...], ...], dtype: np.dtype, rngs: nnx.Rngs
    ) -> None:
        widths = sum(stages, (channels,))
        self.layers = nnx.List([ConvNorm(*pair, 3, 1, dtype, rngs) for pair in pairwise(widths)])
        self.pooled = tuple(accumulate(map(len, stages)))
        self.output = dense(widths[-1], classes, dtype, rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = pixels(images, self.layers[0])
        for number, layer in enumerate(self.layers, 1):
            x = layer(x)
            # Pooling commutes with ReLU, and leaves it a quarter of the work.
            x = nnx.relu(max_pool(x, 2) if number in self.pooled else x)
        return self.output(x.mean((1, 2)))


def cnn(
    classes: int,
    *,
    key: jax.Array,
    channels: int = 3,
    widths: Sequence[int] = (32, 64, 128),
    dtype: DTypeLike = jnp.float32,
) -> Model:
    """For each width a 3×3 convolution, BatchNorm, ReLU and 2×2 max pooling; then a mean and a dense layer."""
    require_size("classes", classes)
    require_size("channels", channels)
    stages = tuple((width,) for width in counts("widths", widths, fewest=1))
    return build(ConvNet, int(classes), int(channels), stages, key=key, dtype=dtype)


def vgg(
    classes: int, *, key: jax.Array, depth: int = 11, channels: int = 3, width: int = 64, dtype: DTypeLike = jnp.float32
) -> Model:
    """VGG-11, 13, 16 or 19 as used on CIFAR: with BatchNorm and one dense layer. `width` is the first stage's."""
    for name, value in {"classes": classes, "depth": depth, "channels": channels, "width": width}.items():
        require_size(name, value)
    require_choice("depth", depth, _VGG)
    stages = tuple((int(width) * min(2**stage, 8),) * count for stage, count in enumerate(_VGG[depth]))
    return build(ConvNet, int(classes), int(channels), stages, key=key, dtype=dtype)
