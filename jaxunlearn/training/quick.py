"""An optimiser for a short run from fresh weights, which takes its rates from the weights' own size."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxunlearn.core.models.model import PyTree

# A step moves a weight by about this share of the size that its array started at.
_STEP, _VECTOR_STEP = 0.12, 0.2
# The size that stands in where all weights start at zero.
_USUAL_SIZE = 0.1
_DECAY = 1 / 150
# A short run has no time for the usual 0.9 and 0.999.
_MOMENTUM, _SQUARES = 0.8, 0.95
# Orthogonalising a wider kernel can take longer than the step's gradient.
_MOST_ORTHOGONAL = 128


class QuickState(NamedTuple):
    adam: Any
    # For each array. Zero leaves it alone.
    rates: PyTree


def _init(params: PyTree) -> QuickState:
    sizes = jax.tree.map(lambda leaf: jnp.sqrt(jnp.square(leaf).sum() / max(leaf.size, 1)), params)
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(sizes), strict=True)
    known = jnp.array([jnp.nan, *(jnp.where(size > 0, size, jnp.nan) for leaf, size in pairs if _is_matrix(leaf))])
    usual = jnp.nan_to_num(jnp.nanmedian(known), nan=_USUAL_SIZE)

    def rate(leaf: jax.Array, size: jax.Array) -> jax.Array:
        own = _STEP * jnp.maximum(size, usual / 4) if _is_matrix(leaf) else _VECTOR_STEP * usual
        return own.astype(leaf.dtype)

    return QuickState(_ADAM.init(params), jax.tree.map(rate, params, sizes))


def _update(gradient: PyTree, state: QuickState, params: PyTree) -> tuple[PyTree, QuickState]:
    directions, adam = _ADAM.update(gradient, state.adam)

    def step(leaf: Any, rate: Any, direction: Any, latest: Any, mean: Any, squares: Any) -> jax.Array:
        if (shape := _matrix_shape(leaf.shape)) and min(shape) <= _MOST_ORTHOGONAL:
            ahead = _MOMENTUM * mean + (1 - _MOMENTUM) * latest
            direction = _orthogonal(ahead.reshape(shape)).reshape(leaf.shape)
        # A weight that no row reaches stays as it was drawn.
        return -rate * direction - (_DECAY * ((rate > 0) & (squares > 0)) * leaf if _is_matrix(leaf) else 0)

    updates = jax.tree.map(step, params, state.rates, directions, gradient, adam.mu, adam.nu)
    return updates, QuickState(adam, state.rates)


_ADAM: Any = optax.scale_by_adam(_MOMENTUM, _SQUARES)
# AdamW, with Muon's update (Jordan et al., 2024) for convolutions. Scale its updates by `short.quick_rate`.
QUICK = optax.GradientTransformation(_init, _update)


def _is_matrix(leaf: jax.Array) -> bool:
    return (leaf.ndim > 1 and leaf.shape[0] != leaf.size) or leaf.ndim == 2


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """Of a convolution's kernel, whose window comes first in Flax and last in Equinox. A wrong guess still descends."""
    if len(shape) != 4 or not math.prod(shape):
        return None
    if shape[0] == shape[1] and (shape[2] != shape[3] or shape[0] <= shape[2]):
        return math.prod(shape[:3]), shape[3]
    return shape[0], math.prod(shape[1:])


def _orthogonal(matrix: jax.Array) -> jax.Array:
    """With all singular values near each other, by Newton-Schulz steps, and entries of about size 1."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / (jnp.linalg.norm(matrix) + 1e-12)
    for _ in range(4):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return math.sqrt(max(matrix.shape)) * (x.T if tall else x)
