"""The curvature of a network's mean loss on some rows, as the solvers take it."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import compress, cycle, islice

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jaxunlearn.core import shards
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.limits import memory
from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.core.models.on_mesh import layout_of
from jaxunlearn.curvature.products import gauss_newton_at, hessian_at
from jaxunlearn.curvature.solvers import Matvec
from jaxunlearn.deep.gradients import Leaves, chunks, leaves_of, loss_at, outputs_at, summed_loss
from jaxunlearn.training.feed import Rows

# For the forward passes that are kept between products.
_MOST_BYTES, _MOST_OF_MEMORY = 2**31, 1 / 8


class SampledCurvature:
    """Multiplies a vector of the trainable weights.

    The vector is one array, for which a solver's steps compile quickly. On a mesh it is a list of leaves, each sharded
    like its weight. A batch's forward pass is the same in every product, so it is kept while there is room. That
    changes no bit.
    """

    def __init__(self, model: Model, rows: Dataset, size: int, trainable: Sequence[bool], gauss_newton: bool) -> None:
        self._batches = jax.device_put(list(chunks(model, rows, size, scale=1 / len(rows))))
        self._linearised = partial(_linearised, gauss_newton, tuple(trainable), model)
        self._like, self._trainable = leaves_of(model), trainable
        self._is_one_array = layout_of(model) is None
        self._zeros = self.flat(list(map(shards.zeros, self._like)))
        self._kept: dict[int, Partial] = {}
        # The processes of a mesh must run the same programs, whatever memory each has.
        self._room = min(_MOST_BYTES, _MOST_OF_MEMORY * memory()) if self._is_one_array else _MOST_BYTES

    def __call__(self, vector: PyTree, chosen: Sequence[int] = ()) -> PyTree:
        """By all the rows, or an estimate from the batches with those numbers."""
        count = len(self._batches)
        chosen = chosen or range(count)
        total = self._zeros
        for number in chosen:
            # Without the wait, the forward passes that are not kept would all be queued, each with its memory.
            total = jax.block_until_ready(_add_product(total, count / len(chosen), self._at(number), vector))
        return total

    def in_turn(self, count: int) -> Matvec:
        """A sampled product that moves on to the next `count` batches at each new key.

        The rows are in random order already. Over a pass, the errors of batches that take turns cancel.
        """
        order = cycle(range(len(self._batches)))
        drawn = lru_cache(maxsize=1)(lambda _: list(islice(order, count)))
        return lambda vector, key: self(vector, drawn(jax.random.key_data(key).tobytes()))

    def flat(self, leaves: Leaves) -> PyTree:
        if not self._is_one_array:
            return list(compress(map(shards.like, leaves, self._like), self._trainable))
        return jax.device_put(np.concatenate([np.ravel(leaf) for leaf in compress(leaves, self._trainable)]))

    def leaves(self, vector: PyTree) -> Leaves:
        """The inverse of `flat`, with zeros for the weights that may not change."""
        if self._is_one_array:
            chosen = list(compress(self._like, self._trainable))
            parts = np.split(np.asarray(vector), np.cumsum([like.size for like in chosen])[:-1])
            vector = [part.reshape(like.shape) for part, like in zip(parts, chosen, strict=True)]
        found = iter(vector)
        return [
            next(found) if free else shards.zeros(like) for like, free in zip(self._like, self._trainable, strict=True)
        ]

    def _at(self, number: int) -> Partial:
        if number in self._kept:
            return self._kept[number]
        times = self._linearised(self._batches[number])
        if (size := sum(leaf.nbytes for leaf in jax.tree.leaves(times))) <= self._room:
            self._kept[number], self._room = times, self._room - size
        return times


@partial(jax.jit, static_argnums=(0, 1))
def _linearised(gauss_newton: bool, trainable: tuple[bool, ...], model: Model, rows: Rows) -> Partial:
    leaves = leaves_of(model)
    free_leaves = list(compress(leaves, trainable))
    weights, unravel = (free_leaves, list) if layout_of(model) else ravel_pytree(free_leaves)

    def whole(weights: PyTree) -> Leaves:
        chosen = iter(unravel(weights))
        return [next(chosen) if free else leaf for leaf, free in zip(leaves, trainable, strict=True)]

    if not gauss_newton:
        return hessian_at(lambda weights: loss_at(whole(weights), model, rows), weights)
    loss = partial(summed_loss, model=model, rows=rows)
    return gauss_newton_at(lambda weights: outputs_at(whole(weights), model, rows), loss, weights)


@jax.jit
def _add_product(total: PyTree, factor: float, times: Partial, vector: PyTree) -> PyTree:
    return jax.tree.map(lambda old, new: old + factor * new, total, times(vector))
