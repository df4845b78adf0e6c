"""Residual networks (He et al., 2016)."""

from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxunlearn.core.errors import require_choice
from jaxunlearn.core.models.model import Model
from jaxunlearn.nets.building import build, require_size
from jaxunlearn.nets.layers import ConvNorm, dense, pixels
from jaxunlearn.nets.pooling import average_pool, max_pool


class Block(nnx.Module):
    """Two convolutions and a shortcut, or three if it is a bottleneck.

    Args:
        narrow: The width inside a bottleneck, whose stride is in its 3×3 convolution, as in torchvision.
        shortcut: What changes the shortcut's shape: "pad" (the paper's option A, which has no weights), "project",
            or "average" and then project (He et al., 2019).
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        stride: int,
        dtype: np.dtype,
        rngs: nnx.Rngs,
        *,
        narrow: int | None = None,
        shortcut: str = "project",
    ) -> None:
        self.added, self.averages = outputs - inputs, shortcut == "average" and stride > 1
        self.first = ConvNorm(inputs, *((narrow, 1, 1) if narrow else (outputs, 3, stride)), dtype, rngs)
        self.second = ConvNorm(narrow or outputs, narrow or outputs, 3, stride if narrow else 1, dtype, rngs)
        self.third = ConvNorm(narrow, outputs, 1, 1, dtype, rngs) if narrow else None
        projects = (self.added or stride > 1) and shortcut != "pad"
        self.shortcut = ConvNorm(inputs, outputs, 1, 1 if self.averages else stride, dtype, rngs) if projects else None

    def __call__(self, x: jax.Array) -> jax.Array:
        residual = self.second(nnx.relu(self.first(x)))
        if self.third is not None:
            residual = self.third(nnx.relu(residual))
        if self.shortcut is not None:
            x = self.shortcut(average_pool(x) if self.averages else x)
        elif self.added:
            x = jax.lax.slice(x, (0, 0, 0, 0), x.shape, (1, 2, 2, 1))
            x = jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, self.added)))
        return nnx.relu(x + residual)


class ResNet(nnx.Module):
    """The paper's ImageNet design (four stages, a stem that shrinks the image), or its CIFAR design (three)."""

    def __init__(
        self, classes: int, channels: int, width: int, blocks: int, imagenet: bool, dtype: np.dtype, rngs: nnx.Rngs
    ) -> None:
        self.imagenet = imagenet
        self.stem = ConvNorm(channels, width, *((7, 2) if imagenet else (3, 1)), dtype, rngs)
        widths = [width] + [width * 2**stage for stage in range(4 if imagenet else 3) for _ in range(blocks)]
        block = partial(Block, dtype=dtype, rngs=rngs, shortcut="project" if imagenet else "pad")
        # A block that widens also halves the map.
        self.blocks = nnx.List([block(inputs, outputs, outputs // inputs) for inputs, outputs in pairwise(widths)])
        self.output = dense(widths[-1], classes, dtype, rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.stem(pixels(images, self.stem))
        # Pooling commutes with ReLU, and leaves it a quarter of the work.
        x = nnx.relu(max_pool(x, 3) if self.imagenet else x)
        for block in self.blocks:
            x = block(x)
        return self.output(x.mean((1, 2)))


def resnet18(
    classes: int, *, key: jax.Array, channels: int = 3, width: int = 64, dtype: DTypeLike = jnp.float32
) -> Model:
    """ResNet-18 in torchvision's shape: a 7×7 stem at stride 2, then max pooling. `width` is the first stage's."""
    for name, value in {"classes": classes, "channels": channels, "width": width}.items():
        require_size(name, value)
    return build(ResNet, int(classes), int(channels), int(width), 2, True, key=key, dtype=dtype)


def cifar_resnet(
    classes: int, *, key: jax.Array, depth: int = 20, channels: int = 3, width: int = 16, dtype: DTypeLike = jnp.float32
) -> Model:
    """The paper's ResNet-20, 32, 44 or 56 for CIFAR, whose shortcuts have no weights. `width` is the first stage's."""
    for name, value in {"classes": classes, "depth": depth, "channels": channels, "width": width}.items():
        require_size(name, value)
    require_choice("depth", depth, (20, 32, 44, 56))
    return build(ResNet, int(classes), int(channels), int(width), int(depth) // 6, False, key=key, dtype=dtype)
