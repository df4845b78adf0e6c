"""What a few calls can show of a trainer: that it repeats itself, uses its rows, and is the one of the fit."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset, sample_of, with_view
from jaxunlearn.core.data.hashing import hash_rows, hash_weights
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, SourceError, UnsupportedError, listed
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


def require_sound(loop: Loop, placed: Placed, shard: int, member: Model) -> list[str]:
    """Train that shard, whose model is `member`, with other values in each array of its rows, and then as it is.

    Returns the names of the arrays that made no difference.
    """
    names = list(_arrays(sample_of(placed.data), placed.data.y))
    unread = [name for name in names if not _is_read(loop, placed, shard, member, name)]
    if all(name in unread for name in names if name.startswith("x")):
        raise InputError(
            f"The trainer gave the same weights when the inputs of shard {shard}'s {placed.sizes[shard].sum():,} rows "
            "were changed, so it does not learn from them, and a request would remove nothing. Train on the x and y of "
            "the Dataset that it is given, not on arrays from outside. If the rows do not fill one batch, use fewer "
            "shards."
        )
    if hash_weights(loop.member(placed, shard)) != hash_weights(member):
        raise InputError(
            f"The trainer gave two different models for the same rows and seed (shard {shard}), so no request could "
            "equal a fresh fit, and one call may pass rows on to the next. Build the model and the optimiser inside "
            "it, and draw all randomness from its seed. On a GPU, set XLA_FLAGS=--xla_gpu_deterministic_ops=true."
        )
    return unread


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


def require_read(unread: Sequence[str], change: Change) -> None:
    """The trainer may take those arrays from outside, where the old values still are."""
    if not unread or not len(new := change.replacement):
        return
    if len(change.added):
        raise UnsupportedError(
            f"The trainer does not read {listed(unread)} from the Dataset that it is given, so it would not learn the "
            "added rows as they are. Fit a new ensemble with a trainer that reads them, or on data without them."
        )
    old = change.forget[np.isin(change.forget.ids, new.ids)]
    for (span, before), (_, after) in zip(old.chunks(_MOST_ALTERED), new.chunks(_MOST_ALTERED), strict=True):
        then, now = _arrays(before, batches.take(old.y, span)), _arrays(after, batches.take(new.y, span))
        if changed := [name for name in unread if (hash_rows(then[name]) != hash_rows(now[name])).any()]:
            raise UnsupportedError(
                f"The request changes {listed(changed)}, which the trainer does not read from the Dataset that it is "
                "given, so the old values would stay in the weights. Delete those rows instead, or fit a new ensemble "
                "with a trainer that reads them."
            )


def _arrays(x: Batch, y: Batch) -> dict[str, Any]:
    """By names such as `y` and `x['image']`."""
    fields = {"x": x, "y": y}
    return {
        field + jax.tree_util.keystr(path): array
        for field, batch in fields.items()
        for path, array in jax.tree.leaves_with_path(batch)
    }


def _is_read(loop: Loop, placed: Placed, shard: int, member: Model, name: str) -> bool:
    rows, seed = given(placed, shard)
    if loop.trainer is None or (altered := _altered(rows, name)).fingerprint == rows.fingerprint:
        return True
    try:
        other = called(loop.trainer, altered, seed, f"shard {shard}")
    except SourceError:
        raise
    except InputError:
        return True  # It managed the real rows, so it has looked at these.
    if not loop.other_leaves(other):
        loop.require_same_program(other)
    return hash_weights(other) != hash_weights(member)


def _altered(rows: Dataset, name: str) -> Dataset:
    """With the same ids and size, but in that one array some rows' values in place of others'."""
    at = np.unique(np.linspace(0, len(rows) - 1, _MOST_ALTERED).astype(np.intp))
    own, others = ((rows.read(each), batches.take(rows.y, each)) for each in (at, at[np.arange(len(at)) // 2]))
    arrays = _arrays(*own) | {name: _arrays(*others)[name]}
    x, y = jax.tree.unflatten(jax.tree.structure(own), arrays.values())
    table, places = rows.view.table, rows.view.selection.positions[at]
    table = table.with_x(places, x) if name.startswith("x") else table.with_y(places, y)
    return with_view(rows, table, rows.view.selection)


def _distance(first: Model, second: Model) -> float:
    pairs = zip(float_leaves(first), float_leaves(second), strict=True)
    return float(np.sqrt(sum(np.sum((np.asarray(a, np.float64) - np.asarray(b, np.float64)) ** 2) for a, b in pairs)))
