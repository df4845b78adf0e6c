"""What an iterative solve returns."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxunlearn.core.models.model import PyTree
from jaxunlearn.curvature import trees


class Solution(NamedTuple):
    """An answer to (H + damping · I) v = b, and whether to trust it. No field is ever NaN.

    Attributes:
        value: v, shaped and typed like b. After a failure it is the last sound iterate, which may be zero.
        residual: ‖b − (H + damping · I) v‖ / ‖b‖; an estimate if H was sampled.
        steps: the products with H that the iteration took, apart from those that found the scale.
        converged: the residual is within `rtol`.
        diverged: the iteration blew up, or met a value that is not finite.
        negative_curvature: H + damping · I is not positive along some direction. Add damping, or use Gauss-Newton.
        scale: the scale that LiSSA used; None for conjugate gradients.
    """

    value: PyTree
    residual: jax.Array
    steps: jax.Array
    converged: jax.Array
    diverged: jax.Array
    negative_curvature: jax.Array
    scale: jax.Array | None = None


@jax.jit
def rescaled(solution: Solution, length: jax.Array, b: PyTree) -> Solution:
    """The solution for b, from the one for b / ‖b‖."""
    value = trees.cast_like(optax.tree.scale(length, solution.value), b)
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(value)]).all()
    return solution._replace(
        value=optax.tree.where(finite, value, optax.tree.zeros_like(value)),
        residual=jnp.where(finite, solution.residual, 1),
        converged=solution.converged & finite,
        diverged=solution.diverged | ~finite,
    )
