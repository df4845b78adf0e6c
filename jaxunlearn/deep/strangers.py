"""Whether a key's entry in a lookup table was all that a model remembered of that key's rows.

One user's few rows cannot say. So everyone's rows are given the erased key, whose entry is now fresh. If the model then
fits its training rows no better than unseen ones, its other weights do not remember rows.
"""

import jax
import numpy as np

from jaxunlearn.core import batches
from jaxunlearn.core.dataset import Dataset
from jaxunlearn.core.model import CHUNK_ROWS
from jaxunlearn.deep.forget_rows import Singles
from jaxunlearn.deep.scores import ranks_among, score
from jaxunlearn.deep.targets import ALIKE, rank_noise

# With more, the rows would lose what they could be remembered by.
_MOST_KEY_COLUMNS = 2
_FEWEST_ROWS = 100


def entries_held_the_rows(singles: Singles, after: Dataset, unseen: Dataset) -> bool | None:
    """None if the rows have keys of their own, but the other rows are too few to tell."""
    if not len(singles.rows) or not singles.own_entry.all():
        return False
    erased = _columns(singles.rows._read(slice(None)))
    keys = _key_columns(erased, after)
    if not 0 < sum(map(len, keys)) <= _MOST_KEY_COLUMNS:
        return False
    if min(len(singles.retained), len(unseen)) < _FEWEST_ROWS:
        return None

    def as_strangers(rows: Dataset) -> Dataset:
        leaves, structure = jax.tree.flatten(batches.dense(rows._read(slice(None))))
        leaves = [np.array(leaf, order="C") for leaf in leaves]
        for leaf, own, columns in zip(leaves, erased, keys, strict=True):
            leaf.reshape(len(leaf), -1)[:, columns] = own[0, columns]
        return Dataset(jax.tree.unflatten(structure, leaves), rows.y)

    seen, others = (
        score(singles.start, as_strangers(rows), classifies=singles.classifies) for rows in (singles.retained, unseen)
    )
    return bool(0.5 - ranks_among(seen, others).mean() <= ALIKE + 2 * rank_noise(len(seen.losses), others))


def _key_columns(erased: list[np.ndarray], after: Dataset) -> list[np.ndarray]:
    """In each array of the inputs, the columns of whole numbers in which no remaining row has an erased row's value."""
    keys = [np.flatnonzero((own % 1 == 0).all(axis=0)) for own in erased]
    for _, batch in after._chunks(CHUNK_ROWS):
        for number, (own, others) in enumerate(zip(erased, _columns(batch), strict=True)):
            # One row rules out most columns at once.
            columns = keys[number][(others[:, keys[number]] != own[0, keys[number]]).all(axis=0)]
            keys[number] = np.array([at for at in columns if not np.isin(others[:, at], own[:, at]).any()], int)
    return keys


def _columns(batch: batches.Batch) -> list[np.ndarray]:
    return [np.asarray(leaf).reshape(len(leaf), -1) for leaf in jax.tree.leaves(batches.dense(batch))]
