"""A convolution whose gradients are quick on a CPU."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxunlearn.core.models.jaxprs import is_native
from jaxunlearn.nets.products import Window, by_chunk, by_pixel

# Up to this many output pixels, skipping the padding pays for a product each.
_FEW_PIXELS = 4
_NHWC = lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))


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
    """`lax.conv_general_dilated` with quicker gradients on a CPU, for `nnx.Conv(conv_general_dilated=...)`.

    It covers two-dimensional NHWC convolutions of floats, without dilation or groups. Any other, and every one on
    an accelerator, is XLA's own. The results differ only by rounding, and all of JAX's transformations apply.
    """

    def plain(x: jax.Array, kernel: jax.Array) -> jax.Array:
        groups = feature_group_count, batch_group_count
        layout = lhs_dilation, rhs_dilation, dimension_numbers
        return lax.conv_general_dilated(
            x, kernel, window_strides, padding, *layout, *groups, precision, preferred_element_type, **options
        )

    if (
        is_native()
        or jax.default_backend() != "cpu"
        or lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers) != _NHWC
        or {*(lhs_dilation or ()), *(rhs_dilation or ()), feature_group_count, batch_group_count} != {1}
        or any(value is not None for value in (preferred_element_type, *options.values()))
        or not jnp.issubdtype(lhs.dtype, jnp.floating)
        # Empty or mismatched arrays, which lax handles or explains.
        or 0 in lhs.shape + rhs.shape
        or (lhs.dtype, lhs.shape[3], len(window_strides)) != (rhs.dtype, rhs.shape[2], 2)
    ):
        return plain(lhs, rhs)
    pads = (
        lax.padtype_to_pads(lhs.shape[1:3], rhs.shape[:2], window_strides, padding)
        if isinstance(padding, str)
        else padding
    )
    window = Window(tuple(window_strides), tuple((low, high) for low, high in pads), precision)
    height, width = window.outputs(lhs, rhs)
    if min(height, width) < 1 or any(not 0 <= pad < rhs.shape[axis] for axis in (0, 1) for pad in pads[axis]):
        return plain(lhs, rhs)
    if rhs.shape[:2] == (1, 1):
        kept = lax.slice(lhs, (0, 0, 0, 0), lhs.shape, (1, *window.strides, 1))
        return jnp.dot(kept.reshape(-1, lhs.shape[3]), rhs[0, 0], precision=precision).reshape(*kept.shape[:3], -1)
    return by_pixel(lhs, rhs, window) if height * width <= _FEW_PIXELS else _wide(lhs, rhs, window)


def _xla(x: jax.Array, kernel: jax.Array, window: Window, layout: str = "HWIO") -> jax.Array:
    return lax.conv_general_dilated(
        x,
        kernel,
        window.strides,
        window.padding,
        dimension_numbers=("NHWC", layout, "NHWC"),
        precision=window.precision,
    )


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _wide(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    return _xla(x, kernel, window)


@partial(_wide.defjvp, symbolic_zeros=True)
def _wide_jvp(window: Window, primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[jax.Array, jax.Array]:
    """Each term is written for its transpose, the gradient. A `custom_vjp` would rule out forward mode."""
    (x, kernel), (x_dot, kernel_dot) = primals, tangents
    terms = []
    if not isinstance(x_dot, SymbolicZero):
        # Transposed, this kernel is HWIO: inside a compiled loop XLA has quick code for no other layout.
        terms.append(_xla(x_dot, kernel.swapaxes(2, 3), window, "HWOI"))
    if not isinstance(kernel_dot, SymbolicZero):
        terms.append(by_chunk(x, kernel_dot, window))
    return _xla(x, kernel, window), reduce(jnp.add, terms)
