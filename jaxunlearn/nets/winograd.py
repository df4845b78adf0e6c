"""A 3×3 convolution with a third fewer products: Winograd's F(2, 3) down the rows (Lavin and Gray, 2016)."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxunlearn.core.models.jaxprs import is_native
from jaxunlearn.nets.convolution import convolution

# On a smaller map, combining the kernel's rows costs more than it saves.
_FEWEST_ROWS = 14


def winograd(x: jax.Array, kernel: jax.Array, strides: Any, padding: Any, **options: Any) -> jax.Array:
    """In place of `convolution`, for a 3×3 kernel at stride 1 with a padding of 1. It takes a quarter less on a CPU."""

    def plain(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return convolution(x, kernel, strides, padding, **options)

    @jax.custom_jvp
    def paired(x: jax.Array, kernel: jax.Array) -> jax.Array:
        rows, height, width, _ = x.shape
        lines = jnp.pad(x, ((0, 0), (1, 1 + height % 2), (0, 0), (0, 0))).reshape(rows, -1, 2, *x.shape[2:])
        # Two lines of the result need four of the input, and only four products with a kernel of one line.
        a, b, c, d = lines[:, :-1, 0], lines[:, :-1, 1], lines[:, 1:, 0], lines[:, 1:, 1]
        top, middle, bottom = jnp.split(kernel, 3)
        kernels = top, (top + middle + bottom) / 2, (top - middle + bottom) / 2, bottom
        p, q, r, s = (
            convolution(*pair, strides, ((0, 0), (1, 1)), **options)
            for pair in zip((a - c, b + c, c - b, b - d), kernels, strict=True)
        )
        return jnp.stack([p + q + r, q - r - s], 2).reshape(rows, -1, width, kernel.shape[3])[:, :height]

    # Gradients take the plain form, which is tuned for them.
    paired.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    suits = jax.default_backend() == "cpu" and not is_native() and x.shape[1] >= _FEWEST_ROWS and x.size
    return (paired if suits else plain)(x, kernel)
