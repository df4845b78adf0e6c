"""The training rows as their encoder sees them, kept so that a request takes out the very numbers that went in.

They are a Dataset of embeddings, whose subjects are hashes of the raw rows. It knows nobody's id or name.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.hashing import hash_rows, mix
from jaxunlearn.core.data.keys import Index
from jaxunlearn.core.data.request import Change, Request
from jaxunlearn.core.errors import RequestError, listed

_SAMPLE, _FEW = 1024, 8


def embedded(data: Dataset, embeddings: np.ndarray, first_id: int = 0) -> Dataset:
    embeddings.flags.writeable = False  # or the Dataset would copy them
    ids = np.arange(first_id, first_id + len(data))
    return Dataset(embeddings, data.y, ids=ids, subjects=_keys(data), weights=_weights(data))


def stand_for(rows: Dataset, data: Dataset) -> bool:
    """Whether they are the embeddings of just these rows, as far as partial data can show."""
    return data.partial or mix(rows.subjects.view(np.uint64)).sum() == mix(_keys(data).view(np.uint64)).sum()


def following(rows: Dataset, change: Change, embed: Callable[[Dataset], np.ndarray]) -> tuple[Change, int]:
    """The same change to the embedded rows, and the number of rows that had to be embedded for it."""
    table, forget, replacement = rows.view.table, change.forget, change.replacement
    gone, requests, count = _positions(rows, forget), [], 0
    if len(gone):
        requests.append(Request.rows(table.ids[gone]))
    if len(replacement):
        embeddings = np.empty((len(replacement), table.inputs.sample.shape[1]), np.float32)
        # A row that only got a new label keeps its embedding.
        old, same = Index(_input_hashes(forget)).find(_input_hashes(replacement))
        embeddings[same] = table.read(gone[old])
        if count := len(new := np.setdiff1d(np.arange(len(replacement)), same)):
            embeddings[new] = embed(replacement[new])
        requests.append(Request.additions(embedded(replacement, embeddings, int(table.ids.max()) + 1), allow_new=True))
    return Request.combine(requests).resolve(rows), count


def known(rows: Dataset, data: Dataset) -> tuple[Dataset, np.ndarray]:
    """A few rows from all over the data, with their embeddings."""
    some = data[np.random.default_rng(0).choice(len(data), min(len(data), _FEW), replace=False)]
    return some, rows.view.table.read(_positions(rows, some))


def scales(rows: Dataset) -> dict[str, np.ndarray]:
    """The embeddings' "centre", and the "spread" of a typical one from it. Each request reads them anew.

    They come from the rows with the lowest hashes, so the rows' order and past have no say. The spread has three
    significant bits, so that it seldom moves.
    """
    positions = np.flatnonzero(rows.weights)
    if len(positions) > _SAMPLE:
        keys = rows.subjects[positions]
        positions = positions[keys <= np.partition(keys, _SAMPLE - 1)[_SAMPLE - 1]]
    x = rows.read(positions[np.argsort(rows.subjects[positions], kind="stable")]).astype(np.float64)
    x -= (centre := x.mean(axis=0))
    distances = np.sqrt(np.einsum("ij,ij->i", x, x))
    fraction, exponent = math.frexp(float(np.median(distances) or distances.max() or 1.0))
    return {"centre": centre, "spread": np.array(math.ldexp(round(8 * fraction) / 8, exponent))}


def export(rows: Dataset) -> dict[str, np.ndarray]:
    """In the order of their hashes, which shows no gap where a row was."""
    order = np.argsort(rows.subjects, kind="stable")
    y = np.array(rows.y[order].tolist())  # text at the width of its own longest label
    return {"embeddings": rows.read(order), "y": y, "keys": rows.subjects[order], "weights": rows.weights[order]}


def restore(arrays: Mapping[str, np.ndarray]) -> Dataset:
    return Dataset(arrays["embeddings"], arrays["y"], subjects=arrays["keys"], weights=arrays["weights"])


def _weights(data: Dataset) -> np.ndarray:
    return np.ones(len(data)) if data.weights is None else data.weights


def _keys(data: Dataset) -> np.ndarray:
    return (data.row_hashes + hash_rows(_weights(data), "weights")).view(np.int64)


def _input_hashes(data: Dataset) -> np.ndarray:
    return data.view.table.x_hashes(data.view.selection.positions)


def _positions(rows: Dataset, data: Dataset) -> np.ndarray:
    """In the table of `rows`, a different one for each row of `data`, which may hold copies."""
    if not len(data):
        return np.zeros(0, np.intp)
    keys = _keys(data)
    distinct, group, wanted = np.unique(keys, return_inverse=True, return_counts=True)
    positions, which = rows.view.table.indexes["subjects"].find(distinct)
    held = rows.view.selection.holds(positions)
    positions, which = positions[held], which[held]
    if (lacking := np.bincount(which, minlength=len(distinct)) < wanted).any():
        raise RequestError(
            f"The model was not trained on the rows with ids {listed(data.ids[lacking[group]])}. Pass them with the "
            "inputs, labels and weights that they had in training, or leave them out if they were forgotten earlier."
        )
    rank = np.arange(len(which)) - which.searchsorted(which)
    found = np.empty(len(keys), np.intp)
    found[np.argsort(group, kind="stable")] = positions[rank < wanted[which]]
    return found
