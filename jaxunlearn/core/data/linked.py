"""Streamed rows that are known by their hashes, from a saved Dataset or a model in memory, without being read again.

Such hashes are taken on trust only until a row is read, and `Table` refuses it then if it differs. So whatever is
computed is computed from the right rows, or not at all.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxunlearn.core.data import batches, packing, raw
from jaxunlearn.core.data.batches import Batch, Columns
from jaxunlearn.core.data.dataset import Dataset, all_of, sample_of, with_view
from jaxunlearn.core.data.fingerprint import Fingerprint
from jaxunlearn.core.data.hashing import hash_rows
from jaxunlearn.core.data.inputs import Inputs, as_rows, is_source
from jaxunlearn.core.data.stream import Stream
from jaxunlearn.core.data.table import Hashes
from jaxunlearn.core.errors import InputError, StorageError

# The position of a row that a request added, which the source does not hold.
_ADDED = -1


def recognised(data: Dataset, trained_on: Fingerprint | None, revoked: Columns) -> Dataset:
    """`data` with the hashes and the revoked columns of a model that seems to be trained on it; or else as it is."""
    table, selection, *_ = data.view
    if trained_on is None or trained_on.each is None or table.inputs.stream is None or data.partial:
        return data
    same_columns = set(data.revoked) == set(revoked)
    if len(data) != trained_on.rows or not set(data.revoked) <= set(revoked) or not len(data):
        return data
    if same_columns and ("fingerprint" in vars(data) or table.hashes.known[selection.rows].all()):
        return data
    values, ids = (column[trained_on.each.selection.rows] for column in trained_on.each[:2])
    known = table.hashes.known[selection.rows] & same_columns
    if not np.array_equal(ids, data.ids) or (table.hashes.values[selection.rows] != values)[known].any():
        return data
    batches.require_columns(sample_of(data), revoked)
    hashes, inputs = Hashes.unknown(table.count), dataclasses.replace(table.inputs, revoked=tuple(sorted(revoked)))
    hashes.learn(selection.rows, values)
    linked = with_view(data, table.with_inputs(inputs, dataclasses.replace(hashes, inherited=True)), selection)
    linked.view.prepared.clear()  # it may hold rows that were never compared with these hashes
    if linked.fingerprint != trained_on:  # other labels or weights
        return data
    # The same rows in another order are valid, but only a whole pass can show that. One odd row is left to its reader.
    tried = np.linspace(0, len(data) - 1, 3).astype(np.intp)
    return linked if (hash_rows(inputs.read(selection.positions[tried])) == values[tried]).sum() >= 2 else data


def stays_in_source(data: Dataset) -> bool:
    """Whether its inputs are left out of a checkpoint by default."""
    stream = data.view.table.inputs.stream
    return stream is not None and (stream.positions is not None or stream.access == "records")


def export_linked(data: Dataset) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """As `export_rows`, with a position and a hash for each row, and inputs only for those corrected or added."""
    table, selection, *_ = data.view
    if (stream := table.inputs.stream) is None:
        raise InputError("inputs=False is for a Dataset over a source or a memory map, but these rows are in memory.")
    hashes, corrected = table.x_hashes(selection.rows), np.flatnonzero(table.inputs.edits.holds(selection.positions))
    settings, arrays = packing.packed(table, selection, data.read(corrected), partial=data.partial)
    settings["source"] = {"length": stream.length, "access": stream.access, "fields": list(stream.fields)}
    positions, streamed = np.full(len(data), _ADDED), selection.positions < len(stream)
    positions[streamed] = stream.located(selection.positions[streamed])
    return settings, arrays | {"positions": positions, "hashes": hashes, "corrected": corrected}


def restore_linked(
    settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], source: Any, threads: int | None
) -> Dataset:
    saved, corrections = settings["source"], packing.stored_x(settings, arrays)
    stream = Stream(source if is_source(source) else _as_arrays(source), threads=threads, fields=tuple(saved["fields"]))
    stream.positions = _positions(arrays["positions"], saved["length"], stream.length)
    # Any record that could show these may have been erased since.
    blank = raw.blank(settings["x"]) if raw.is_raw(corrections) else _blank_row(corrections)
    stream.access, stream.first = "batches" if stream.is_array else saved["access"], (blank, {})
    inputs = dataclasses.replace(Inputs.streaming(stream), revoked=tuple(settings["revoked"]))
    if len(arrays["corrected"]):
        inputs = inputs.with_rows(arrays["corrected"], batches.as_batch(corrections))
    table = packing.unpacked(settings, arrays, inputs)
    hashes = Hashes(arrays["hashes"], np.ones(table.count, bool), inherited=True)
    return all_of(table.with_inputs(inputs, hashes), partial=settings["partial"])


def _as_arrays(source: Any) -> Batch:
    if batches.is_sparse(rows := as_rows(source)):
        raise InputError("source must be a source or a memory map, not a sparse matrix. Pass the one that was saved.")
    return rows


def _positions(saved: np.ndarray, then: int, now: int) -> np.ndarray:
    if now >= then:
        return saved
    added = saved == _ADDED
    if now in (len(saved), (~added).sum()):  # it was written again, with only these rows
        return np.where(added, _ADDED, saved.argsort().argsort() - added.sum())
    raise StorageError(
        f"The source has {now:,} records, but had {then:,} when these {len(saved):,} rows were saved. Pass one that "
        "has each record in its old place, or one that has just these rows, in their old order."
    )


def _blank_row(like: Batch) -> Batch:
    if batches.is_sparse(like):
        return type(like)((1, like.shape[1]), dtype=like.dtype)
    return batches.pad(batches.take(like, slice(0, 0)), 1)
