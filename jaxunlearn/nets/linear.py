"""The matrix products of transformers, which keep float32's precision on every device."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

# Up to this many rows, a product's time goes on reading the weights and not on arithmetic.
_FEW_ROWS = 48


def product(pattern: str, a: jax.Array, b: jax.Array, dtype: Any = jnp.float32) -> jax.Array:
    """An einsum in the type of `b`. Unless the user chose a precision, float32 is not cut to TF32 on a GPU."""
    precision = "highest" if b.dtype == jnp.float32 and jax.default_matmul_precision.value is None else None
    a = a.astype(b.dtype)
    if b.dtype != dtype and jax.default_backend() == "cpu":
        # XLA's CPU runtime has no bfloat16 product with a float32 result for some shapes, and fails when it meets one.
        a, b = a.astype(dtype), b.astype(dtype)
    return jnp.einsum(pattern, a, b, precision=precision, preferred_element_type=dtype)


def projected(x: jax.Array, weight: jax.Array, dtype: Any) -> jax.Array:
    """[rows, inputs] times a weight of [outputs, inputs]."""
    if len(x) > _FEW_ROWS or jax.default_backend() != "cpu":
        return product("ni,oi->no", x, weight, dtype)
    return projected_columns(x, weight, dtype).T


def projected_columns(x: jax.Array, weight: jax.Array, dtype: Any) -> jax.Array:
    """The transpose of `projected`: [outputs, rows]."""
    if jax.default_backend() != "cpu":
        return product("ni,oi->on", x, weight, dtype)
    # The CPU's kernel repacks its right operand at every call, so that should be the small one. Without the
    # barriers, XLA would fold the transposes and swap the operands back.
    columns = _forward_barrier(x.astype(weight.dtype).T)
    return jax.lax.optimization_barrier(product("oi,in->on", weight, columns, dtype))


@jax.custom_jvp
def _forward_barrier(x: jax.Array) -> jax.Array:
    """Its slopes meet none. Held to columns, their product with the weight would take up to four times as long."""
    return jax.lax.optimization_barrier(x)


_forward_barrier.defjvp(lambda primals, tangents: (_forward_barrier(*primals), tangents[0]))


def zeros(*shape: int) -> Any:
    """A weight that a checkpoint will fill."""
    return nnx.Param(jnp.zeros(shape, jnp.float32))


class Linear(nnx.Module):
    """From [rows, inputs] to [rows, outputs], with PyTorch's order of axes."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        self.weight = zeros(outputs, inputs)
        self.bias = zeros(outputs) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.weight[...]
        y = projected(x, weight, weight.dtype)
        return y if self.bias is None else y + self.bias[...][None]
