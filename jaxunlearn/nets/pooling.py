"""Pooling from reshapes. On a CPU, the gradient of XLA's own max pooling takes a sixth of a ResNet-18 step."""

import jax
import jax.numpy as jnp


def max_pool(x: jax.Array, size: int) -> jax.Array:
    """The largest value in each window of 2×2, or of 3×3 with a padding of 1, at stride 2. Odd maps round up.

    As in PyTorch, the first of equal values gets the whole gradient.
    """
    return _halved(_halved(x, 2, size), 1, size)


def average_pool(x: jax.Array) -> jax.Array:
    """The mean of each window of 2×2. Odd maps round up, and their last windows hold fewer values."""
    x = jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)), "edge")
    return x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1).mean((2, 4))


def _halved(x: jax.Array, axis: int, size: int) -> jax.Array:
    if x.shape[axis] == 1:
        return x
    x = _padded(x, axis, 0, x.shape[axis] % 2)
    # A reshape, because the gradient of a strided slice is slow.
    pairs = x.reshape(*x.shape[:axis], x.shape[axis] // 2, 2, *x.shape[axis + 1 :])
    even, odd = (part.squeeze(axis + 1) for part in jnp.split(pairs, 2, axis + 1))
    best = _larger(even, odd)
    return best if size == 2 else _larger(_padded(odd, axis, 1, -1), best)


def _padded(x: jax.Array, axis: int, before: int, after: int) -> jax.Array:
    widths = [(before, after, 0) if number == axis else (0, 0, 0) for number in range(x.ndim)]
    return jax.lax.pad(x, jnp.array(-jnp.inf, x.dtype), widths) if before or after else x


def _larger(first: jax.Array, second: jax.Array) -> jax.Array:
    # Unlike `maximum`, it does not split the gradient of a tie. A NaN must still come through.
    return jnp.where((first >= second) | jnp.isnan(first), first, second)
