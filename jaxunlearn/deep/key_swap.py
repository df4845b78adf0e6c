"""Whether a key's entry in a lookup table was all that a model remembered of that key's rows.

One user's few rows cannot say. So everyone's rows are given the erased key, whose entry is now fresh. If the model then
fits its training rows no better than unseen ones, its other weights do not remember rows. That speaks for the erased
rows only if others share their inputs: an item that one user alone described would keep what they said.
"""

from collections import Counter
from typing import NamedTuple

import jax
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.models.model import CHUNK_ROWS
from jaxunlearn.deep.forget_rows import SingleRows
from jaxunlearn.deep.targets import ALIKE, rank_noise
from jaxunlearn.training.scores import Scores, ranks_among, score

# With more, the rows would lose what they could be remembered by.
_MOST_KEY_COLUMNS = 2
_FEWEST_ROWS = 100
# For each erased row, the remaining rows that must have the same inputs but for the key.
_OUTNUMBERED = 3


class Finding(NamedTuple):
    """
    Attributes:
        held: As far as can be seen, the entries were all.
        doubt: Why that is not sure.
    """

    held: bool
    doubt: str | None = None


def entries_held_the_rows(singles: SingleRows, after: Dataset, unseen: Dataset) -> Finding:
    if not len(singles.rows) or not singles.own_entry.all():
        return Finding(False)
    erased = _columns(singles.rows.read())
    keys = _key_columns(erased, after)
    if not 0 < sum(map(len, keys)) <= _MOST_KEY_COLUMNS:
        return Finding(False)
    if min(len(singles.retained), len(unseen)) < _FEWEST_ROWS:
        return Finding(True, "It takes a hundred or more validation rows to confirm that the rows' entries held them.")

    def with_erased_key(rows: Dataset) -> Scores:
        leaves, structure = jax.tree.flatten(batches.dense(rows.read()))
        leaves = [np.array(leaf, order="C") for leaf in leaves]
        for leaf, own, columns in zip(leaves, erased, keys, strict=True):
            leaf.reshape(len(leaf), -1)[:, columns] = own[0, columns]
        swapped = Dataset(jax.tree.unflatten(structure, leaves), rows.y)
        return score(singles.start, swapped, classifies=singles.classifies)

    seen, others = with_erased_key(singles.retained), with_erased_key(unseen)
    if 0.5 - ranks_among(seen, others).mean() > ALIKE + 2 * rank_noise(len(seen.losses), others):
        return Finding(False)
    if not _are_outnumbered(erased, keys, after):
        return Finding(True, "Few other rows have these rows' inputs, so shared weights may hold them. See ju.audit.")
    return Finding(True)


def _are_outnumbered(erased: list[np.ndarray], keys: list[np.ndarray], after: Dataset) -> bool:
    def without_keys(arrays: list[np.ndarray]) -> list[bytes]:
        parts = [np.delete(array, columns, axis=1) for array, columns in zip(arrays, keys, strict=True)]
        return [b"".join(part.tobytes() for part in row) for row in zip(*parts, strict=True)]

    wanted = Counter({inputs: _OUTNUMBERED * count for inputs, count in Counter(without_keys(erased)).items()})
    return any(not (wanted := wanted - Counter(without_keys(_columns(batch)))) for _, batch in after.chunks(CHUNK_ROWS))


def _key_columns(erased: list[np.ndarray], after: Dataset) -> list[np.ndarray]:
    """In each array of the inputs, the columns of whole numbers in which no remaining row has an erased row's value."""
    keys = [np.flatnonzero((own % 1 == 0).all(axis=0)) for own in erased]
    for _, batch in after.chunks(CHUNK_ROWS):
        for number, (own, others) in enumerate(zip(erased, _columns(batch), strict=True)):
            # One row rules out most columns at once.
            columns = keys[number][(others[:, keys[number]] != own[0, keys[number]]).all(axis=0)]
            keys[number] = np.array([at for at in columns if not np.isin(others[:, at], own[:, at]).any()], int)
    return keys


def _columns(batch: batches.Batch) -> list[np.ndarray]:
    return [np.asarray(leaf).reshape(len(leaf), -1) for leaf in jax.tree.leaves(batches.dense(batch))]
