"""Running statistics, which a weight update leaves holding the forgotten rows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.batches import Batch
from jaxunlearn.core.model import Model
from jaxunlearn.core.paths import paths

# Large, so that m survives rounding beside large statistics.
_MARK = 2.0**20


def has_statistics(model: Model) -> bool:
    return any(_is_statistic(model))


class Estimator:
    """Replaces each running mean and variance by its average over some batches.

    A layer updates a statistic to m · old + (1 − m) · batch. From old = 0 that holds nothing of the past, and a
    second call from another value reveals m. So this needs no knowledge of the layers.
    """

    def __init__(self, model: Model, batches: Sequence[Batch], key: jax.Array) -> None:
        self._batches, self._key = jax.device_put(list(batches)), key
        flags, model = _is_statistic(model), model._anonymous()
        self._places = [place for place, flag in enumerate(flags) if flag]
        # A layer that is frozen in training never saw the rows, and the layers after it depend on its values.
        marked = self._step(_filled(model, self._places, _MARK), 0)
        self._places = [
            at for at, value in zip(self._places, marked, strict=True) if (np.asarray(value) != _MARK).any()
        ]
        high, low = (jax.device_get(self._step(_filled(model, self._places, value), 0)) for value in (_MARK, 0))
        self._shares = [1 - np.median(first - second) / _MARK for first, second in zip(high, low, strict=True)]

    def __call__(self, model: Model) -> Model:
        blank = _filled(model._anonymous(), self._places, 0)
        steps = [self._step(blank, turn) for turn in range(len(self._batches))]
        leaves, structure = jax.tree.flatten(model.state)
        for place, mean in zip(self._places, _means(steps, self._shares), strict=True):
            leaves[place] = mean.astype(leaves[place].dtype)
        return model.replace(state=jax.tree.unflatten(structure, leaves))

    def _step(self, model: Model, turn: int) -> list[jax.Array]:
        leaves = _updated(model, self._batches[turn], self._key, turn)
        return [leaves[place] for place in self._places]


def _is_statistic(model: Model) -> list[bool]:
    return [path.startswith("batch_stats/") and path.endswith(("/mean", "/var")) for path in paths(model.state)]


def _filled(model: Model, places: list[int], value: float) -> Model:
    leaves, structure = jax.tree.flatten(model.state)
    for place in places:
        leaves[place] = np.full(leaves[place].shape, value, jnp.promote_types(leaves[place].dtype, jnp.float32))
    return model.replace(state=jax.tree.unflatten(structure, leaves))


@jax.jit
def _updated(model: Model, x: Batch, key: jax.Array, turn: int) -> list[Any]:
    return jax.tree.leaves(model.apply(model.params, model.state, x, key=jax.random.fold_in(key, turn), train=True)[1])


@jax.jit
def _means(steps: list[list[jax.Array]], shares: list[Any]) -> list[jax.Array]:
    return jax.tree.map(lambda share, *values: sum(values) / len(values) / share, shares, *steps)
