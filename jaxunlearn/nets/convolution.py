"""A convolution whose gradients are quick on a CPU."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_NATIVE = ContextVar("native", default=False)
_NHWC = lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))


@contextlib.contextmanager
def native() -> Iterator[None]:
    """Trace plain `lax.conv_general_dilated` on the kernel as given. A `jit` that was traced before is unaffected."""
    token = _NATIVE.set(True)
    try:
        yield
    finally:
        _NATIVE.reset(token)


def convolution(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: Any = None,
    **options: Any,
) -> jax.Array:
    """`lax.conv_general_dilated`, for `nnx.Conv(conv_general_dilated=ju.nets.convolution)`."""
    if (
        _NATIVE.get()
        or jax.default_backend() != "cpu"
        or lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers) != _NHWC
        or {*(lhs_dilation or ()), *(rhs_dilation or ()), feature_group_count, batch_group_count} != {1}
        or any(value is not None for value in (preferred_element_type, *options.values()))
    ):
        return lax.conv_general_dilated(
            lhs,
            rhs,
            window_strides,
            padding,
            lhs_dilation,
            rhs_dilation,
            dimension_numbers,
            feature_group_count,
            batch_group_count,
            precision,
            preferred_element_type,
            **options,
        )
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(lhs.shape[1:3], rhs.shape[:2], window_strides, padding)
    taps, sizes = [], []
    for size, width, stride, (low, high) in zip(lhs.shape[1:3], rhs.shape, window_strides, padding, strict=False):
        sizes.append((size + low + high - width) // stride + 1)
        taps.append(range(max(0, low - (sizes[-1] - 1) * stride), min(width, low + size)))
    padded = jnp.pad(lhs, ((0, 0), *padding, (0, 0)))
    (down, across), (rows, columns) = window_strides, sizes
    patches = [
        lax.slice(
            padded,
            (0, i, j, 0),
            (len(lhs), i + (rows - 1) * down + 1, j + (columns - 1) * across + 1, lhs.shape[3]),
            (1, down, across, 1),
        )
        for i in taps[0]
        for j in taps[1]
    ]
    kernel = rhs[taps[0].start : taps[0].stop, taps[1].start : taps[1].stop].reshape(-1, rhs.shape[3])
    flat = jnp.concatenate(patches, -1).reshape(-1, len(kernel))
    return jnp.dot(flat, kernel, precision=precision).reshape(len(lhs), rows, columns, -1)
