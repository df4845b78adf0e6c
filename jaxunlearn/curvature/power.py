"""The steps of power iteration, which finds the largest curvature from below."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxunlearn.core.data.hashing import scrambled
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.curvature import trees


class State(NamedTuple):
    probe: PyTree
    largest: jax.Array
    steps: jax.Array
    running: jax.Array


@jax.jit
def start(like: PyTree) -> State:
    # Irregular, because any plain pattern is orthogonal to the top direction of some plain matrix.
    (leaves, structure), dtype = jax.tree.flatten(like), trees.wide_dtype(like)
    firsts = np.cumsum([1, *map(np.size, leaves)]).tolist()
    values = [_noise(leaf, first).astype(dtype) / 2.0**31 - 1 for leaf, first in zip(leaves, firsts, strict=False)]
    probe, _ = trees.unit(trees.sharded_like(jax.tree.unflatten(structure, values), like))
    return State(probe, jnp.zeros((), dtype), jnp.zeros((), jnp.int32), jnp.array(True))


def _noise(leaf: jax.Array, first: int) -> jax.Array:
    """From each value's place in the tree, so it is the same however that is cut into leaves or over devices."""
    places = jnp.full_like(leaf, first % 2**32, jnp.uint32)
    for axis, along in enumerate(jnp.indices(leaf.shape, jnp.uint32, sparse=True)):
        places += np.uint32(math.prod(leaf.shape[axis + 1 :]) % 2**32) * along
    return scrambled(places * np.uint32(0x9E3779B9))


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
