"""The steps of power iteration, which finds the largest curvature from below."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxunlearn.core.models.model import PyTree
from jaxunlearn.curvature import trees


class State(NamedTuple):
    probe: PyTree
    largest: jax.Array
    steps: jax.Array
    running: jax.Array


@jax.jit
def start(like: PyTree) -> State:
    # Random, because any plain pattern is orthogonal to the top direction of some plain matrix.
    flat, unravel = ravel_pytree(trees.widened(like))
    probe, _ = trees.unit(unravel(jax.random.uniform(jax.random.key(0), flat.shape, flat.dtype, -1, 1)))
    return State(probe, jnp.zeros((), flat.dtype), jnp.zeros((), jnp.int32), jnp.array(True))


@jax.jit
def step(state: State, product: PyTree, max_steps: int) -> State:
    direction, length = trees.unit(trees.cast_like(product, state.probe))
    usable = jnp.isfinite(length) & (length > 0)
    return State(
        optax.tree.where(usable, direction, state.probe),
        jnp.where(usable, jnp.maximum(state.largest, length), state.largest),
        state.steps + 1,
        state.steps + 1 < max_steps,
    )
