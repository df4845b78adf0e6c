"""Max pooling."""

import jax
from flax import nnx


def max_pool(x: jax.Array, size: int, padding: tuple[int, int]) -> jax.Array:
    """The largest value in each square window, at stride 2."""
    return nnx.max_pool(x, (size, size), (2, 2), (padding, padding))
