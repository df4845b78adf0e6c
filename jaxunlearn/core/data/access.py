"""Whether a source's `__getitem__` takes one position or an array of them, found by asking it both ways."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from jaxunlearn.core.data import batches, raw
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.errors import InputError

# "either" is read by record too: `x[i] / x[i].max()` agrees with its batched form on most rows, and not on all.
Access: TypeAlias = Literal["records", "batches", "either"]
Reader: TypeAlias = Callable[[np.ndarray], Batch]


def access_of(name: str, by_array: Reader, by_record: Reader, pair: np.ndarray) -> Access:
    """Much code that was written for one kind of index runs on the other too, and then means something else."""
    together = _tried(by_array, pair)
    if together is None:
        return "records"
    apart, records = [_tried(by_array, pair[at : at + 1]) for at in (0, 1)], _tried(by_record, pair)
    if records is None:
        return "batches"
    # A batch's rows do not depend on their neighbours.
    if not all(_same(alone, batches.take(together, slice(at, at + 1))) for at, alone in enumerate(apart)):
        return "records"
    if _same(records, together):
        return "either"
    if not raw.is_raw(together) and _same(records, jax.tree.map(lambda part: batches.dense(part)[:, None], together)):
        return "batches"  # it takes a lone position for an array of one
    raise InputError(
        f"{name} answers both source[i] and source[array], but differently: its rows are either one or the other, of "
        f"shapes {batches.row_shape(records)} and {batches.row_shape(together)}. Pass batched=False to ju.Dataset if "
        "its __getitem__ is meant for one position, or batched=True if it is meant for an array of them."
    )


def _tried(read: Reader, positions: np.ndarray) -> Batch:
    try:
        return read(positions)
    except Exception:  # the source does not take such an index, and may say so in any way
        return None


def _same(first: Batch, second: Batch) -> bool:
    def equal(a: Any, b: Any) -> bool:
        if raw.is_raw(a) or raw.is_raw(b):
            return a.dtype == b.dtype and a.shape == b.shape and np.array_equal(raw.hashes(a), raw.hashes(b))
        a, b = batches.dense(a), batches.dense(b)
        return np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f")

    structures = {jax.tree.structure(first), jax.tree.structure(second)}
    return len(structures) == 1 and jax.tree.all(jax.tree.map(equal, first, second))
