"""The columns that a Dataset and all its views share, with the indexes that make a request cheap."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxunlearn.core.data import batches, raw
from jaxunlearn.core.data.batches import Batch, Columns
from jaxunlearn.core.data.hashing import hash_rows, mix
from jaxunlearn.core.data.inputs import Inputs, cast_like
from jaxunlearn.core.data.keys import Index, as_keys, as_values, is_text
from jaxunlearn.core.data.mixed import Header, Mixed
from jaxunlearn.core.data.schema import Schema
from jaxunlearn.core.errors import InputError, SourceError, listed

# Besides x.
COLUMNS = ("y", "ids", "subjects", "weights", "clients")


@dataclasses.dataclass(eq=False)
class Hashes:
    """A hash of each row's x, as far as they are known. Tables with the same inputs share them.

    Attributes:
        inherited: They came from a checkpoint or a model, and this source's rows have yet to be compared with them.
    """

    values: np.ndarray
    known: np.ndarray
    inherited: bool = False
    # Rises whenever more become known.
    version: int = 0

    @classmethod
    def unknown(cls, count: int) -> "Hashes":
        return cls(np.zeros(count, np.uint64), np.zeros(count, bool))

    def learn(self, positions: np.ndarray | slice, values: np.ndarray) -> None:
        self.values[positions], self.known[positions] = values, True
        self.version += 1

    def copy(self) -> "Hashes":
        return Hashes(self.values.copy(), self.known.copy(), self.inherited)

    def extended(self, values: np.ndarray) -> "Hashes":
        known = np.concatenate([self.known, np.ones(len(values), bool)])
        return Hashes(np.concatenate([self.values, values]), known, self.inherited, version=1)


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
        self.hashes = Hashes.unknown(self.count)
        if raw.is_raw(inputs.source):
            raw.require_valid(inputs.source, self.ids, "x")
        elif inputs.stream is None:
            _refuse_rows(np.concatenate([not_finite(batch) for batch in inputs.scan()]), self.ids, "x")
        if inputs.stream is not None:
            # Its rows are checked when they are first read.
            inputs.stream.ids = self.ids

    def x_hashes(self, positions: np.ndarray | slice) -> np.ndarray:
        """Streamed rows are read for this only if they are asked for, and only once."""
        hashes = self.hashes
        if self.inputs.stream is None:
            if not hashes.version:
                hashes.learn(slice(None), np.concatenate([hash_rows(batch) for batch in self.inputs.scan()]))
        elif not hashes.known[positions].all():
            wanted = self.inputs.positions(positions)
            for _ in self._scan(wanted[~hashes.known[wanted]]):
                pass  # reading them is what hashes them
        return hashes.values[positions]

    def content(self, positions: np.ndarray | slice) -> np.ndarray:
        """A hash of each of those rows' x and y."""
        return self.x_hashes(positions) + self._y_hashes[positions]

    @property
    def by_content(self) -> Index:
        """Only rows that have been hashed are in their right places."""
        if vars(self).get("_indexed_at") != self.hashes.version:
            self._by_content, self._indexed_at = Index(self.hashes.values + self._y_hashes), self.hashes.version
        return self._by_content

    def prepare(self) -> None:
        """Build the indexes now, so that the first request is as quick as later ones."""
        _ = self.by_content.repeated, [index.spellings for index in self.indexes.values()]

    def read(self, positions: np.ndarray | slice) -> Batch:
        batch = self.inputs.read(positions)
        return batch if self.inputs.stream is None else self._checked(self.inputs.positions(positions), batch)

    def read_each(self, parts: Sequence[np.ndarray]) -> Iterator[Batch]:
        """`map(read, parts)` for streamed rows, reading ahead."""
        return (self._checked(parts[number], batch) for number, batch in enumerate(self.inputs.read_each(parts)))

    def digest(self, positions: np.ndarray | slice, *, inputs: bool = True) -> int:
        """A sum over those rows, so that it ignores their order and follows a request in the request's own time."""
        hashes = self.content(positions) if inputs else self._y_hashes[positions]
        if self.weights is not None:
            hashes = hashes + hash_rows(self.weights[positions] - 1, "weights")
        return int(mix(mix(hashes + np.uint64(1))).sum())

    def with_inputs(self, inputs: Inputs, hashes: Hashes) -> "Table":
        return self._edited(inputs=inputs, hashes=hashes)

    def with_header(self, header: Header | None) -> "Table":
        """With other categories, which changes no hash or index."""
        if header is self.inputs.header:
            return self
        table = copy.copy(self)
        table.inputs = dataclasses.replace(self.inputs, header=header)
        return table

    def with_x(self, positions: np.ndarray, x: Batch) -> "Table":
        self.x_hashes(positions)
        inputs, hashes = self.inputs.with_rows(positions, x), self.hashes.copy()
        hashes.learn(positions, hash_rows(inputs.read(positions)))
        return self._indexed_anew(self.with_inputs(inputs, hashes), positions)

    def with_y(self, positions: np.ndarray, y: Batch) -> "Table":
        def placed(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            labels = old.astype(np.result_type(old, new))
            labels[positions] = new
            labels.flags.writeable = False
            return labels

        y, hashes = jax.tree.map(cast_like, y, self.y), self._y_hashes.copy()
        hashes[positions] = hash_rows(y, "y")
        return self._indexed_anew(self._edited(y=jax.tree.map(placed, self.y, y), _y_hashes=hashes), positions)

    def with_added(self, x: Batch, columns: Mapping[str, Any]) -> "Table":
        """With more rows at the end, which have the same columns and perhaps weights. The old inputs are not copied.

        An id may be here twice afterwards, since rows that have left keep their places.
        """
        positions, columns = self.count + np.arange(batches.row_count(x)), dict(columns)
        self.x_hashes(positions[:0])  # rows in memory are hashed all at once or not at all
        inputs, old = self.inputs.with_rows(positions, x), {name: getattr(self, name) for name in COLUMNS}
        if self.weights is None and columns["weights"] is not None:
            old["weights"] = np.ones(self.count)
        y = columns["y"] = jax.tree.map(cast_like, columns["y"], self.y)
        x_hashes = hash_rows(inputs.read(positions))
        y_hashes = np.zeros_like(x_hashes) if y is None else hash_rows(y, "y")
        table = self._edited(
            inputs=inputs,
            count=inputs.count,
            hashes=self.hashes.extended(x_hashes),
            _y_hashes=np.concatenate([self._y_hashes, y_hashes]),
            indexes={name: index.extended(columns[name]) for name, index in self.indexes.items()},
            weightless=self.weightless + (0 if columns["weights"] is None else int((columns["weights"] == 0).sum())),
            **{name: jax.tree.map(_joined, old[name], columns[name]) for name in COLUMNS},
        )
        if vars(self).get("_indexed_at") == self.hashes.version:
            vars(table).update(_by_content=self.by_content.extended(x_hashes + y_hashes), _indexed_at=1)
        return table

    def with_clients(self, positions: np.ndarray, clients: np.ndarray) -> "Table":
        column = np.zeros(self.count, clients.dtype)
        column[positions] = clients
        column.flags.writeable = False
        return self._edited(clients=column)

    def without_columns(self, columns: Columns, rows: np.ndarray | slice) -> tuple["Table", np.ndarray]:
        """The table with those columns revoked, and the positions of the rows that this alters.

        Of streamed rows it looks only at `rows`, and forgets the others' hashes.
        """
        columns = tuple(sorted(set(columns) - set(self.inputs.revoked)))
        if not columns:
            return self, np.zeros(0, np.intp)
        hashes, altered = Hashes.unknown(self.count), [np.zeros(0, np.intp)]
        hashes.inherited = self.hashes.inherited
        for positions, part in self._columns(columns, rows):
            hashes.learn(positions, self.x_hashes(positions) - (share := hash_rows(part, columns=columns)))
            filled = share != 0 if isinstance(part, Mixed) else batches.rows_where(lambda values: values != 0, part)
            altered.append(positions[filled])
        inputs = dataclasses.replace(self.inputs, revoked=tuple(sorted({*self.inputs.revoked, *columns})))
        return self.with_inputs(inputs, hashes), np.concatenate(altered)

    def _columns(self, columns: Columns, rows: np.ndarray | slice) -> Iterator[tuple[np.ndarray, Batch]]:
        if self.inputs.stream is None:
            start = 0
            for part in self.inputs.scan_columns(columns):
                yield np.arange(start, start := start + batches.row_count(part)), part
            return
        for positions, batch in self._scan(self.inputs.positions(rows)):
            yield positions, batches.take_columns(batch, columns)

    def _scan(self, positions: np.ndarray) -> Iterator[tuple[np.ndarray, Batch]]:
        """Those streamed rows, in the source's order and a bounded amount at a time."""
        positions = np.sort(positions)
        parts = [positions[span] for span in batches.spans(len(positions), self.inputs.scan_rows)]
        return zip(parts, self.read_each(parts), strict=True)

    def _checked(self, positions: np.ndarray, batch: Batch) -> Batch:
        """Streamed rows cannot be frozen, so they are hashed when first read, and checked at every later read."""
        known, hashes = self.hashes.known[positions], hash_rows(batch)
        if (changed := known & (hashes != self.hashes.values[positions])).any():
            raise SourceError(
                f"The rows with ids {listed(np.unique(self.ids[positions[changed]]))} have changed in their source "
                "since they were first read. A source must always give the same rows: restore them, or train on a new "
                "Dataset."
            )
        if not known.all():
            require_finite(batch, self.ids[positions], "x")
            self.hashes.learn(positions, hashes)
        return batch

    @cached_property
    def _y_hashes(self) -> np.ndarray:
        return np.zeros(self.count, np.uint64) if self.y is None else hash_rows(self.y, "y")

    def _indexed_anew(self, table: "Table", positions: np.ndarray) -> "Table":
        """A copy of this table in which those rows differ. It inherits the index of contents, if that is built."""
        if vars(self).get("_indexed_at") == self.hashes.version:
            index = self.by_content.replaced(positions, table.content(positions))
            vars(table).update(_by_content=index, _indexed_at=table.hashes.version)
        return table

    def _edited(self, **columns: Any) -> "Table":
        table = copy.copy(self)
        vars(table).update(columns, _by_content=None, _indexed_at=None)
        return table


def _joined(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    column = np.concatenate([old, new])
    column.flags.writeable = False
    return column


def as_targets(y: Any) -> Batch:
    if batches.is_several(y):
        return batches.as_several(y, lambda part: as_values(part, "labels"), "y")
    return as_values(y, "labels")


def form_of(column: Batch) -> Any:
    """What two columns must share to be joined."""
    return jax.tree.map(lambda part: (part.shape[1:], is_text(part)), column)


def require_finite(batch: Batch, ids: np.ndarray, name: str) -> None:
    """Or, of raw rows, that each is a text or each an image."""
    if raw.is_raw(batch):
        raw.require_valid(batch, ids, name)
    _refuse_rows(not_finite(batch), ids, name)


def not_finite(batch: Batch) -> np.ndarray:
    if isinstance(batch, Mixed):
        return batch.infinite()  # in a DataFrame, NaN is a missing value
    return batches.rows_where(
        lambda values: np.zeros(values.shape, bool) if values.dtype.kind in "biuUO" else ~np.isfinite(values), batch
    )


def _refuse_rows(broken: np.ndarray, ids: np.ndarray, name: str) -> None:
    if broken.any():
        raise InputError(f"{name} holds NaN or infinity in the rows with ids {listed(ids[broken])}. Fill or drop them.")


def _as_weights(weights: Any) -> np.ndarray:
    values = as_values(weights, "weights")
    if values.ndim != 1 or values.dtype.kind == "U":
        raise InputError("weights must be one number a row.")
    return values.astype(np.float64)
