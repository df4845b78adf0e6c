"""The columns that a Dataset and all its views share, with the indexes that make a request cheap."""

import copy
import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch, Columns
from jaxunlearn.core.data.hashing import hash_rows, mix
from jaxunlearn.core.data.inputs import Inputs, cast_like
from jaxunlearn.core.data.keys import Index, as_keys, as_values
from jaxunlearn.core.data.schema import Schema
from jaxunlearn.core.errors import InputError, listed

# Besides x.
COLUMNS = ("y", "ids", "subjects", "weights", "clients")


class Table:
    """
    Attributes:
        positional_ids: The ids are positions, although the rows came with numbers of their own.
    """

    def __init__(self, inputs: Inputs, columns: Mapping[str, Any], names: Schema, positional_ids: bool = False) -> None:
        self.inputs, self.count, self.names, self.positional_ids = inputs, inputs.count, names, positional_ids
        y, ids, subjects, weights, clients = map(columns.get, COLUMNS)
        self.ids = np.arange(self.count) if ids is None else as_keys(ids, "ids")
        self.y = None if y is None else as_targets(y)
        self.subjects = None if subjects is None else as_keys(subjects, "subjects")
        self.weights = None if weights is None else _as_weights(weights)
        self.clients = None if clients is None else as_keys(clients, "clients")
        for name in COLUMNS:
            for column in jax.tree.leaves(getattr(self, name)):
                if len(column) != self.count:
                    tuples = isinstance(inputs.source, tuple) or isinstance(self.y, tuple)
                    hint = " A tuple of arrays is several inputs or targets: np.stack it if it holds rows." * tuples
                    raise InputError(f"x has {self.count:,} rows but {name} has length {len(column):,}.{hint}")
                column.flags.writeable = False

        self.indexes = {name: Index(keys) for name in ("ids", "subjects") if (keys := getattr(self, name)) is not None}
        if len(repeated := self.indexes["ids"].repeated):
            raise InputError(f"ids must be unique, but these are repeated: {listed(repeated)}.")

        for name, column in (("y", self.y), ("weights", self.weights)):
            if column is not None:
                require_finite(column, self.ids, name)
        if self.weights is not None and (self.weights < 0).any():
            raise InputError(f"weights are negative in the rows with ids {listed(self.ids[self.weights < 0])}.")
        self.weightless = 0 if self.weights is None else int((self.weights == 0).sum())
        # Streamed rows are checked when they are first hashed, which comes before any training or request.
        if not self.inputs.streamed:
            _refuse_rows(np.concatenate([_not_finite(batch) for batch in self.inputs.scan()]), self.ids, "x")

    @cached_property
    def content(self) -> np.ndarray:
        """A hash of each row's x and y."""
        hashes, broken = [], []
        for batch in self.inputs.scan():
            hashes.append(hash_rows(batch))
            if self.inputs.streamed:
                broken.append(_not_finite(batch))
        if broken:
            _refuse_rows(np.concatenate(broken), self.ids, "x")
        return np.concatenate(hashes) + _hash_targets(self.y)

    @cached_property
    def by_content(self) -> Index:
        return Index(self.content)

    def prepare(self) -> None:
        """Build the indexes now, so that the first request is as quick as later ones."""
        _ = self.by_content.repeated, [index.spellings for index in self.indexes.values()]

    def read(self, positions: np.ndarray | slice) -> Batch:
        """Streamed rows cannot be frozen, so once they have been hashed they are checked whenever they are read."""
        batch = self.inputs.read(positions)
        if self.inputs.streamed and "content" in vars(self):
            hashes = hash_rows(batch) + _hash_targets(batches.take(self.y, positions))
            if (changed := hashes != self.content[positions]).any():
                raise InputError(
                    f"The rows with ids {listed(self.ids[positions][changed])} have changed in their source since "
                    "they were first read. A source must always give the same rows: restore it, or train on a new "
                    "Dataset."
                )
        return batch

    def digest(self, positions: np.ndarray | slice) -> int:
        """A sum over those rows, so that it ignores their order and follows a request in the request's own time."""
        hashes = self.content[positions]
        if self.weights is not None:
            hashes = hashes + hash_rows(self.weights[positions] - 1, "weights")
        return int(mix(mix(hashes + np.uint64(1))).sum())

    def with_x(self, positions: np.ndarray, x: Batch) -> "Table":
        inputs = self.inputs.replace_rows(positions, x)
        content = self.content.copy()
        content[positions] += hash_rows(inputs.read(positions)) - hash_rows(self.read(positions))
        return self._edited(inputs=inputs, content=content)

    def with_y(self, positions: np.ndarray, y: Batch) -> "Table":
        def placed(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            labels = old.astype(np.result_type(old, new))
            labels[positions] = new
            labels.flags.writeable = False
            return labels

        y, content = jax.tree.map(cast_like, y, self.y), self.content.copy()
        content[positions] += _hash_targets(y) - _hash_targets(batches.take(self.y, positions))
        return self._edited(y=jax.tree.map(placed, self.y, y), content=content)

    def with_clients(self, positions: np.ndarray, clients: np.ndarray) -> "Table":
        column = np.zeros(self.count, clients.dtype)
        column[positions] = clients
        column.flags.writeable = False
        return self._edited(clients=column)

    def without_columns(self, columns: Columns) -> tuple["Table", np.ndarray]:
        """The table with those columns revoked, and the positions of the rows that this alters."""
        columns = tuple(sorted(set(columns) - set(self.inputs.revoked)))
        if not columns:
            return self, np.zeros(0, np.intp)
        shares, altered = [], []
        for part in self.inputs.scan_columns(columns):
            shares.append(hash_rows(part, columns=columns))
            altered.append(batches.rows_where(lambda values: values != 0, part))
        inputs = dataclasses.replace(self.inputs, revoked=tuple(sorted({*self.inputs.revoked, *columns})))
        edited = self._edited(inputs=inputs, content=self.content - np.concatenate(shares))
        return edited, np.flatnonzero(np.concatenate(altered))

    def _edited(self, **columns: Any) -> "Table":
        table = copy.copy(self)
        vars(table).update(columns)
        vars(table).pop("by_content", None)
        return table


def as_targets(y: Any) -> Batch:
    if batches.is_several(y):
        return batches.as_several(y, lambda part: as_values(part, "labels"), "y")
    return as_values(y, "labels")


def require_finite(batch: Batch, ids: np.ndarray, name: str) -> None:
    _refuse_rows(_not_finite(batch), ids, name)


def _hash_targets(y: Batch) -> Any:
    return np.uint64(0) if y is None else hash_rows(y, "y")


def _not_finite(batch: Batch) -> np.ndarray:
    return batches.rows_where(
        lambda values: np.zeros(values.shape, bool) if values.dtype.kind in "biuU" else ~np.isfinite(values), batch
    )


def _refuse_rows(broken: np.ndarray, ids: np.ndarray, name: str) -> None:
    if broken.any():
        raise InputError(f"{name} holds NaN or infinity in the rows with ids {listed(ids[broken])}. Fill or drop them.")


def _as_weights(weights: Any) -> np.ndarray:
    values = as_values(weights, "weights")
    if values.ndim != 1 or values.dtype.kind == "U":
        raise InputError("weights must be one number a row.")
    return values.astype(np.float64)
