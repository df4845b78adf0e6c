"""What a call or two can show of a trainer: that it repeats itself, uses its rows, and is the one of the fit."""

from collections.abc import Sequence

import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset, with_view
from jaxunlearn.core.data.hashing import hash_weights
from jaxunlearn.core.errors import InputError, SourceError
from jaxunlearn.core.models.model import Model
from jaxunlearn.sisa.layout import Placed
from jaxunlearn.sisa.loops import Loop, called, given
from jaxunlearn.training.probe import float_leaves

_MOST_ALTERED = 1024
# The share of what sets a shard's weights apart that another setup's rounding may account for.
_ROUNDING = 2e-3


def typical(placed: Placed, shards: Sequence[int]) -> int:
    """The one of middling size. The smallest may have too few rows for a single batch."""
    return int(sorted(shards, key=lambda shard: placed.sizes[shard].sum())[len(shards) // 2])


def require_sound(loop: Loop, placed: Placed, shard: int, member: Model) -> None:
    """Train that shard, whose model is `member`, twice more: with other values in its rows, and then as it is."""
    _require_rows_used(loop, placed, shard, member)
    if hash_weights(loop.member(placed, shard)) != hash_weights(member):
        raise InputError(
            f"The trainer gave two different models for the same rows and seed (shard {shard}), so no request could "
            "equal a fresh fit, and one call may pass rows on to the next. Build the model and the optimiser inside "
            "it, and draw all randomness from its seed. On a GPU, set XLA_FLAGS=--xla_gpu_deterministic_ops=true."
        )


def repeats(loop: Loop, placed: Placed, shard: int, stored: dict[int, Model]) -> bool:
    """Raises unless the trainer gives that shard's stored model to rounding. False if it rounds differently."""
    again = loop.member(placed, shard)
    if hash_weights(again) == hash_weights(stored[shard]):
        return True
    # Shards that start from the same pretrained weights are far nearer to each other than to zero.
    others = [loop.template, *(member for other, member in stored.items() if other != shard)]
    if _distance(again, stored[shard]) <= _ROUNDING * min(_distance(other, stored[shard]) for other in others):
        return False
    raise InputError(
        "The trainer given to ju.load trains differently from the one that fitted this ensemble: it does not repeat "
        f"shard {shard}. Load it with the trainer of the fit, and pass rows of the same dtype. If they are the same, "
        "an upgrade or another device has changed what they compute: use "
        "ju.Retrain(lambda data, seed: ju.sisa.fit(trainer, data, ...))."
    )


def _require_rows_used(loop: Loop, placed: Placed, shard: int, member: Model) -> None:
    rows, seed = given(placed, shard)
    if loop.trainer is None or (altered := _altered(rows)).fingerprint == rows.fingerprint:
        return
    try:
        other = called(loop.trainer, altered, seed, f"shard {shard}")
    except SourceError:
        raise
    except InputError:
        return  # It managed the real rows, so it has looked at these.
    if hash_weights(other) == hash_weights(member):
        raise InputError(
            f"The trainer gave the same weights when the values of shard {shard}'s {len(rows):,} rows were changed, so "
            "it does not learn from them, and a request would remove nothing. Train on the x and y of the Dataset "
            "that it is given, not on arrays from outside. If the rows do not fill one batch, use fewer shards."
        )
    if not loop.other_leaves(other):
        loop.require_same_program(other)


def _altered(rows: Dataset) -> Dataset:
    """With the same ids and size, but some rows' values in place of others'."""
    at = np.unique(np.linspace(0, len(rows) - 1, _MOST_ALTERED).astype(np.intp))
    sources, places = at[np.arange(len(at)) // 2], rows.view.selection.positions[at]
    table = rows.view.table.with_x(places, rows.read(sources))
    if rows.y is not None:
        table = table.with_y(places, batches.take(rows.y, sources))
    return with_view(rows, table, rows.view.selection)


def _distance(first: Model, second: Model) -> float:
    pairs = zip(float_leaves(first), float_leaves(second), strict=True)
    return float(np.sqrt(sum(np.sum((np.asarray(a, np.float64) - np.asarray(b, np.float64)) ** 2) for a, b in pairs)))
