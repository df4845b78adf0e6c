"""The parts that the networks share. Kernels start at zero, for `build` to fill."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxunlearn.core.errors import InputError
from jaxunlearn.nets.convolution import convolution


class ConvNorm(nnx.Module):
    """A convolution, padded alike on all sides as in PyTorch, and then BatchNorm."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, dtype: np.dtype, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=size // 2,
            use_bias=False,
            param_dtype=dtype,
            kernel_init=nnx.initializers.zeros,
            conv_general_dilated=convolution,
            rngs=rngs,
        )
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, param_dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        # BatchNorm keeps its statistics in float32, and would widen a bfloat16 network from here on.
        return self.norm(self.conv(x)).astype(x.dtype)


def dense(inputs: int, outputs: int, dtype: np.dtype, rngs: nnx.Rngs, *, bias: bool = True) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=bias, param_dtype=dtype, kernel_init=nnx.initializers.zeros, rngs=rngs)


def scaled(images: jax.Array, dtype: np.dtype) -> jax.Array:
    """Integer pixels go from 0..255 to -1..1. Others are the caller's to scale."""
    images = jnp.asarray(images)
    if jnp.issubdtype(images.dtype, jnp.integer):
        images = images.astype(jnp.promote_types(dtype, jnp.float32)) / 127.5 - 1
    return images.astype(dtype)


def pixels(images: jax.Array, first: ConvNorm) -> jax.Array:
    """The images as the first layer takes them."""
    channels = first.conv.in_features
    if images.ndim != 4 or images.shape[-1] != channels:
        raise InputError(
            f"This network takes images of shape (height, width, {channels}), but a row has shape {images.shape[1:]}. "
            "Put the channels last, or build it with other channels=."
        )
    return scaled(images, first.conv.kernel.dtype)
