"""What `optax.tree` lacks. The solvers work in at least float32, because bfloat16 stops counting at 256."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxunlearn.core import shards
from jaxunlearn.core.data.batches import is_traced
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.core.models.paths import paths


def wide_dtype(tree: PyTree) -> jnp.dtype:
    return jnp.result_type(jnp.float32, *jax.tree.leaves(tree))


def widened(tree: PyTree) -> PyTree:
    return jax.tree.map(partial(jnp.asarray, dtype=wide_dtype(tree)), tree)


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    """`tree` in the floating-point types of `like`. Unlike optax's, it takes whole numbers and Python's scalars."""
    return jax.tree.map(lambda leaf, other: jnp.asarray(leaf, jnp.result_type(other, 0.0)), tree, like)


def sharded_like(tree: PyTree, like: PyTree) -> PyTree:
    """The values of `tree`. XLA infers shardings along the flow of data, and would put a constant on every device."""
    if not (is_traced((tree, like)) or shards.any_split(like)):
        return tree
    return jax.tree.map(lambda leaf, other: jnp.where(other != other, leaf, leaf), tree, like)


def zeros_like(tree: PyTree) -> PyTree:
    return sharded_like(optax.tree.zeros_like(tree), tree)


def vdot(first: PyTree, second: PyTree) -> jax.Array:
    """Unlike optax's, it flattens nothing, which would move a sharded leaf."""
    return optax.tree.sum(optax.tree.mul(first, second))


def unit(tree: PyTree) -> tuple[PyTree, jax.Array]:
    """The direction and the length. The direction is zero if the length is zero or not finite."""
    tree = widened(tree)
    # Squares overflow and underflow long before the entries do.
    peak = jnp.max(jnp.stack([jnp.max(jnp.abs(leaf), initial=0) for leaf in jax.tree.leaves(tree)]))
    shrunk = jax.tree.map(lambda leaf: leaf / jnp.where(peak > 0, peak, 1), tree)
    length = optax.tree.norm(shrunk)
    direction = optax.tree.where(length > 0, optax.tree.scale(1 / length, shrunk), optax.tree.zeros_like(tree))
    return direction, peak * length


def require_alike(name: str, tree: PyTree, like_name: str, like: PyTree) -> None:
    """Require the same structure and shapes, where broadcasting would give a wrong answer in silence."""
    structures: list[Any] = [jax.tree.structure(each) for each in (like, tree)]
    if structures[0] != structures[1]:
        raise InputError(f"{name} must have the structure of {like_name}, {structures[0]}, not {structures[1]}.")
    for path, leaf, other in zip(paths(like), jax.tree.leaves(tree), jax.tree.leaves(like), strict=True):
        if jnp.shape(leaf) != jnp.shape(other):
            place = f" at {path!r}" if path else ""
            raise InputError(
                f"{name} must have the shape of {like_name}{place}, {jnp.shape(other)}, not {jnp.shape(leaf)}."
            )
