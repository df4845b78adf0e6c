"""Running statistics, which a weight update leaves holding the forgotten rows."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core import shards
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.models import frozen, jaxprs
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.models.paths import paths

# Large, so that the momentum survives rounding beside large statistics.
_MARK = 2.0**20
# Nearer to 1, float32 gives the batch's share to less than two digits.
_MOST_MOMENTUM = 1 - 5e-6
_NORMS = "batch_stats/"


def has_statistics(model: Model, x: Batch) -> bool:
    """Whether its state holds anything of the training rows."""
    return bool(_statistics(model, x))


def constant_state(model: Model, x: Batch) -> bool:
    """Whether its state holds arrays other than statistics and keys, such as frozen or quantised weights."""
    leaves = enumerate(jax.tree.leaves(model.state))
    whole = {place for place, leaf in leaves if np.size(leaf) > 1 and _is_whole(jnp.result_type(leaf))}
    return bool(frozen.parts(model.state) or {*whole, *_floats(model, x)} - set(_statistics(model, x)))


class Estimator:
    """Replaces each running average in a model's state by its plain average over some batches.

    A layer updates a statistic to m · old + (1 − m) · batch. From old = 0 that holds nothing of the past, and a
    second call from another value reveals m. So this needs no knowledge of the layers. Equinox's BatchNorm has rules
    of its own, and its adapter has a `blank_state` from which one call gives just the batch's statistics.

    Attributes:
        stale: The paths of state that may hold the forgotten rows but could not be replaced: statistics that a
            training call leaves alone, and state that it changes in some other way.
    """

    def __init__(self, model: Model, batches: Sequence[Batch], key: jax.Array) -> None:
        self._batches, self._key = jax.device_put(list(batches)), key
        names, old, floats = paths(model.state), jax.tree.leaves(model.state), _floats(model, batches[0])
        new = self._step(model, 0) if floats else old
        moving = [place for place in floats if not shards.equal(new[place], old[place])]
        own = [place for place, name in enumerate(names) if name.startswith(_NORMS)] if _can_blank(model) else []
        others = [place for place in moving if place not in own]
        high, low = (self._step(_filled(model, others, value), 0) if others else old for value in (_MARK, 0))
        momenta = {place: (np.asarray(high[place]) - np.asarray(low[place])) / _MARK for place in others}
        averages = {place: m for place, m in momenta.items() if np.ptp(m) < 1e-3 and m.max() < _MOST_MOMENTUM}
        self._shares = {place: 1 - np.median(m) for place, m in averages.items()}
        self._averages = list(self._shares)
        self._shares |= {place: np.float32(1) for place in moving if place in own}
        self._counters = [place for place in own if place not in floats]
        # A cumulative average's share follows from its count, so that must stay as it was when the share was measured.
        scalars = [place for place, leaf in enumerate(old) if not np.ndim(leaf) and "rngs/" not in names[place]]
        self._counts = {place: old[place] for place in scalars if place not in self._shares}
        suspect = {*moving, *_statistics(model, self._batches[0])}
        self.stale = [names[place] for place in sorted(suspect) if place not in self._shares]

    def __call__(self, model: Model) -> Model:
        if not self._shares:
            return model
        leaves, structure = jax.tree.flatten(model.state)
        earlier = [self._counts.get(place, leaf) for place, leaf in enumerate(leaves)]
        blank = _filled(model.replace(state=jax.tree.unflatten(structure, earlier)), self._averages, 0)
        if _can_blank(model):
            blank = blank.replace(state=cast(Any, model.forward).blank_state(blank.state))
        steps = [self._step(blank, turn) for turn in range(len(self._batches))]
        means = _means([{place: step[place] for place in self._shares} for step in steps], self._shares)
        for place, value in (means | {place: steps[0][place] for place in self._counters}).items():
            leaves[place] = value.astype(leaves[place].dtype)
        return model.replace(state=jax.tree.unflatten(structure, leaves))

    def _step(self, model: Model, turn: int) -> list[jax.Array]:
        return shards.readable(_updated(model, self._batches[turn], self._key, turn))


def _is_whole(dtype: Any) -> bool:
    """Of integers and masks, but not of the words of a raw key."""
    return dtype == jnp.bool_ or (jnp.issubdtype(dtype, jnp.integer) and dtype != jnp.uint32)


def _can_blank(model: Model) -> bool:
    return hasattr(model.forward, "blank_state")


def _floats(model: Model, x: Batch) -> list[int]:
    """The places of state that could be an average. A spectral norm's `u` and `sigma` come from the weights alone."""
    named = enumerate(zip(paths(model.state), jax.tree.leaves(model.state), strict=True))
    return [
        place
        for place, (path, leaf) in named
        if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        and (not path.endswith(("/u", "/sigma")) or place in _from_rows(model, x))
    ]


def _statistics(model: Model, x: Batch) -> list[int]:
    """The places of BatchNorm's averages, and of any other state that training computes from the rows."""
    names = paths(model.state)
    others = [place for place, name in enumerate(names) if not name.startswith((_NORMS, "rngs/"))]
    from_rows = _from_rows(model, x) if others else frozenset()
    norms = [place for place in _floats(model, x) if names[place].startswith(_NORMS)]
    return norms + [place for place in others if place in from_rows]


def _from_rows(model: Model, x: Batch) -> frozenset[int]:
    """Read from the program, since a running maximum or a count may stay as it is for any one batch."""
    return _reached(jaxprs.Shapes.of((model, x, jax.random.key(0))))


@lru_cache(maxsize=32)
def _reached(shapes: jaxprs.Shapes) -> frozenset[int]:
    program = jaxprs.flat(partial(_updated, turn=0), *shapes.tree())
    reached = program.reached(program.arguments[1])
    return frozenset(place for place, value in enumerate(program.outputs) if value in reached)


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
