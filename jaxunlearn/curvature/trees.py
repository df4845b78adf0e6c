"""Pytrees as vectors. Sums are taken in at least float32, because bfloat16 stops counting at 256."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.core.models.paths import paths


def wide_dtype(tree: PyTree) -> jnp.dtype:
    return jnp.result_type(jnp.float32, *jax.tree.leaves(tree))


def widened(tree: PyTree) -> PyTree:
    dtype = wide_dtype(tree)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    """`tree` in the floating-point types of `like`."""
    return jax.tree.map(lambda leaf, other: jnp.asarray(leaf, jnp.result_type(other, 0.0)), tree, like)


def zeros(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.zeros_like, tree)


def scaled(factor: Any, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: factor * leaf, tree)


def add(tree: PyTree, factor: Any, other: PyTree) -> PyTree:
    """tree + factor · other."""
    return jax.tree.map(lambda a, b: a + factor * b, tree, other)


def where(condition: jax.Array, tree: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), tree, other)


def dot(tree: PyTree, other: PyTree) -> jax.Array:
    # Not `vdot`, which a GPU may run in TF32.
    sums = jax.tree.map(lambda a, b: jnp.sum(a * b), widened(tree), widened(other))
    return jnp.sum(jnp.stack(jax.tree.leaves(sums)))


def unit(tree: PyTree) -> tuple[PyTree, jax.Array]:
    """The direction and the length. The direction is zero if the length is zero or not finite."""
    tree = widened(tree)
    # Squares overflow and underflow long before the entries do.
    peak = jnp.max(jnp.stack([jnp.max(jnp.abs(leaf), initial=0) for leaf in jax.tree.leaves(tree)]))
    shrunk = jax.tree.map(lambda leaf: leaf / jnp.where(peak > 0, peak, 1), tree)
    length = jnp.sqrt(dot(shrunk, shrunk))
    return where(length > 0, scaled(1 / length, shrunk), zeros(tree)), peak * length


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
