"""Running statistics, which a weight update leaves holding the forgotten rows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.models.paths import paths

# Large, so that the momentum survives rounding beside large statistics.
_MARK = 2.0**20


def has_statistics(model: Model) -> bool:
    return any(path.startswith("batch_stats/") for path in _candidates(model).values())


class Estimator:
    """Replaces each running average in a model's state by its plain average over some batches.

    A layer updates a statistic to m · old + (1 − m) · batch. From old = 0 that holds nothing of the past, and a
    second call from another value reveals m. So this needs no knowledge of the layers.

    Attributes:
        stale: The paths of state that may hold the forgotten rows but could not be replaced: statistics that a
            training call leaves alone, and state that it changes in some other way.
    """

    def __init__(self, model: Model, batches: Sequence[Batch], key: jax.Array) -> None:
        self._batches, self._key = jax.device_put(list(batches)), key
        names = _candidates(model)
        old = jax.tree.leaves(model.state)
        new = self._step(model, 0) if names else old
        moving = [place for place in names if not np.array_equal(new[place], old[place])]
        high, low = (self._step(_filled(model, moving, value), 0) if moving else old for value in (_MARK, 0))
        momenta = {place: (np.asarray(high[place]) - np.asarray(low[place])) / _MARK for place in moving}
        self._shares = {place: 1 - np.median(m) for place, m in momenta.items() if np.ptp(m) < 1e-3 and m.max() < 1}
        suspect = [place for place, name in names.items() if place in moving or name.startswith("batch_stats/")]
        self.stale = [names[place] for place in suspect if place not in self._shares]

    def __call__(self, model: Model) -> Model:
        if not self._shares:
            return model
        blank = _filled(model, list(self._shares), 0)
        steps = [self._step(blank, turn) for turn in range(len(self._batches))]
        means = _means([{place: step[place] for place in self._shares} for step in steps], self._shares)
        leaves, structure = jax.tree.flatten(model.state)
        for place, mean in means.items():
            leaves[place] = mean.astype(leaves[place].dtype)
        return model.replace(state=jax.tree.unflatten(structure, leaves))

    def _step(self, model: Model, turn: int) -> list[jax.Array]:
        return _updated(model, self._batches[turn], self._key, turn)


def _candidates(model: Model) -> dict[int, str]:
    """The state that could be computed from rows. A spectral norm's `u` and `sigma` come from the weights alone."""
    named = enumerate(zip(paths(model.state), jax.tree.leaves(model.state), strict=True))
    return {
        place: path
        for place, (path, leaf) in named
        if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) and not path.endswith(("/u", "/sigma"))
    }


def _filled(model: Model, places: list[int], value: float) -> Model:
    leaves, structure = jax.tree.flatten(model.state)
    for place in places:
        leaves[place] = np.full(leaves[place].shape, value, jnp.promote_types(leaves[place].dtype, jnp.float32))
    return model.replace(state=jax.tree.unflatten(structure, leaves))


@jax.jit
def _updated(model: Model, x: Batch, key: jax.Array, turn: int) -> list[Any]:
    return jax.tree.leaves(model.apply(model.params, model.state, x, key=jax.random.fold_in(key, turn), train=True)[1])


@jax.jit
def _means(steps: list[dict[int, jax.Array]], shares: dict[int, Any]) -> dict[int, jax.Array]:
    return jax.tree.map(lambda share, *values: sum(values) / len(values) / share, shares, *steps)
