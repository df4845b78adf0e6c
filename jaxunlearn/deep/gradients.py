"""Gradients over many rows, in evaluation mode and at least float32.

Each is a list of leaves, which are on the host unless they are sharded.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxunlearn.core import shards
from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.models.model import Model, PyTree, sample_inputs
from jaxunlearn.training.feed import Rows
from jaxunlearn.training.loop import widened
from jaxunlearn.training.programs import loops_well

Leaves = list[Any]

_CHUNK_ROWS = 128
_PER_ROW_VALUES = 1 << 24


def leaves_of(model: Model) -> Leaves:
    return jax.tree.leaves(widened(model.params))


def is_vector(leaf: np.ndarray) -> bool:
    """Whether it has the shape of a bias or a gain. Equinox gives a convolution's bias further axes of length 1."""
    return leaf.shape[:1] == (leaf.size,)


def with_leaves(model: Model, leaves: Leaves) -> Model:
    """`model` with these weights, in its own dtypes."""
    old, structure = jax.tree.flatten(model.params)
    new = [leaf if leaf is like else shards.like(leaf, like) for leaf, like in zip(leaves, old, strict=True)]
    return model.replace(params=jax.tree.unflatten(structure, new))


def outputs_at(leaves: Leaves, model: Model, rows: Rows) -> Any:
    return model.apply(with_leaves(model, leaves).params, model.state, rows.x)[0]


def summed_loss(outputs: Any, model: Model, rows: Rows) -> jax.Array:
    return rows.mean(model.loss(outputs, rows.y))


def loss_at(leaves: Leaves, model: Model, rows: Rows) -> jax.Array:
    return summed_loss(outputs_at(leaves, model, rows), model, rows)


def chunks(model: Model, data: Dataset, size: int = _CHUNK_ROWS, scale: float | np.ndarray = 1.0) -> Iterator[Rows]:
    """The rows in batches of one shape, weighted by the data's weights times `scale`."""
    weights = (np.ones(len(data)) if data.weights is None else data.weights) * scale
    return _chunks(model, data, np.arange(len(data)), model.targets(data), weights, size) if len(data) else iter(())


def summed_gradient(model: Model, data: Dataset) -> Leaves:
    return _summed(_add_gradient, model, chunks(model, data))


def squared_gradient(
    model: Model, data: Dataset, positions: np.ndarray, targets: PyTree, weights: np.ndarray, size: int
) -> Leaves:
    """Σ weight · (one row's gradient)², for the rows at `positions`, at most `size` at a time."""
    size = int(np.clip(_PER_ROW_VALUES // sum(map(np.size, jax.tree.leaves(model.params))), 1, size))
    size = size if loops_well(model, sample_inputs(model, data)) else 1
    return _summed(_add_squares, model, _chunks(model, data, positions, targets, weights, size))


def _summed(add: Callable[..., Leaves], model: Model, parts: Iterator[Rows]) -> Leaves:
    leaves = leaves_of(model)
    total = list(map(shards.zeros, leaves))
    for rows in parts:
        total = jax.block_until_ready(add(total, leaves, model, rows))
    return shards.fetched(total)


def _chunks(
    model: Model, data: Dataset, positions: np.ndarray, targets: PyTree, weights: np.ndarray, size: int
) -> Iterator[Rows]:
    for span in batches.spans(len(positions), size):
        # Filled up with real rows of no weight: a row of zeros could make a NaN, which no weight masks.
        slots = np.resize(np.arange(span.start, span.stop), size)
        x = model.inputs(data.read(positions[slots]), data.ids[positions[slots]])
        yield Rows(x, batches.take(targets, slots), batches.pad(weights[span], size).astype(np.float32))


@jax.jit
def _add_gradient(total: Leaves, leaves: Leaves, model: Model, rows: Rows) -> Leaves:
    return optax.tree.add(total, jax.grad(loss_at)(leaves, model, rows))


@jax.jit
def _add_squares(total: Leaves, leaves: Leaves, model: Model, rows: Rows) -> Leaves:
    def one(row: tuple[Any, PyTree]) -> Leaves:
        x, y = jax.tree.map(lambda part: part[None], row)
        return jax.grad(loss_at)(leaves, model, Rows(x, y, jnp.ones(1)))

    if len(rows.weights) == 1:
        squares = [rows.weights[0] * part**2 for part in one(batches.take((rows.x, rows.y), 0))]
    else:
        squares = [jnp.tensordot(rows.weights, part**2, 1) for part in jax.vmap(one)((rows.x, rows.y))]
    return optax.tree.add(total, squares)
