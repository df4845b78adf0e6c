"""Rows with stable ids."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxunlearn.core import batches
from jaxunlearn.core.batches import Batch, Columns
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.keys import Index
from jaxunlearn.core.selection import Selection
from jaxunlearn.core.table import Table


class Fingerprint(NamedTuple):
    """Identifies a collection of rows by their contents and weights, whatever their order, ids or storage."""

    rows: int
    digest: int

    def after(self, removed: "Fingerprint", added: "Fingerprint") -> "Fingerprint":
        return Fingerprint(self.rows - removed.rows + added.rows, (self.digest - removed.digest + added.digest) % 2**64)


class Dataset:
    """Training rows with stable ids. Immutable; `data[rows]` and the results of requests are views.

    Args:
        x: An array, memory map, SciPy sparse matrix, dict of arrays, or a source with `__len__` and a
            `__getitem__` that takes an integer array. It is not copied, so do not change it afterwards.
        y: Labels (numbers or text) or regression targets.
        ids: Unique integers or strings, 0..n-1 by default. They stay the same across requests.
        subjects: Whose row each one is.
        weights: A non-negative weight for each row's loss.
        clients: Who holds each row in a simulated federation. See `ju.federated.partition`.
        partial: These are only some of the training rows, perhaps just the ones to forget.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        *,
        ids: Any = None,
        subjects: Any = None,
        weights: Any = None,
        clients: Any = None,
        partial: bool = False,
    ) -> None:
        self._table = Table(x, y, ids, subjects, weights, clients)
        self._selection = Selection(self._table.count)
        self._partial = bool(partial)
        # What a family has prepared from these rows, such as a copy on the device. Later views inherit it.
        self._prepared: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._selection)

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} rows{', partial' if self.partial else ''})"

    def __getitem__(self, rows: Any) -> "Dataset":
        """A view of some rows, chosen by position: a slice, a mask or distinct indices."""
        try:
            positions = np.atleast_1d(self._selection.positions[rows])
        except IndexError as error:
            raise InputError(f"Cannot take those positions from {len(self):,} rows: {error}") from error
        if positions.ndim != 1:
            raise InputError(f"Choose rows with a slice, a mask or a flat list of positions, not {rows!r}.")
        if len(repeated := Index(positions).repeated()):
            raise InputError(f"A view cannot hold a row twice, as it would ids {listed(self._table.ids[repeated])}.")
        return self._view(self._table, Selection.of(self._table.count, positions))

    __iter__ = None

    @cached_property
    def x(self) -> Any:
        """The inputs. A view gathers them on first use; a view of streamed rows is itself a source."""
        inputs = self._table.inputs
        if self._selection.is_everything and not len(inputs.replaced) and not inputs.revoked:
            return inputs.source
        return _Source(self) if inputs.streamed else self._read(slice(None))

    @cached_property
    def y(self) -> Any:
        """The labels or targets, or None. Like the other columns, it is read-only."""
        return self._column(self._table.y)

    @cached_property
    def ids(self) -> np.ndarray:
        """Each row's id."""
        return self._column(self._table.ids)

    @cached_property
    def subjects(self) -> Any:
        """Whose row each one is, or None."""
        return self._column(self._table.subjects)

    @cached_property
    def weights(self) -> Any:
        """The weight of each row's loss, or None."""
        return self._column(self._table.weights)

    @cached_property
    def clients(self) -> Any:
        """Who holds each row, or None."""
        return self._column(self._table.clients)

    @property
    def partial(self) -> bool:
        """Whether these are only some of the training rows."""
        return self._partial

    @property
    def revoked(self) -> Columns:
        """The columns that requests have set to zero."""
        return self._table.inputs.revoked

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return Fingerprint(len(self), self._table.digest(self._rows) if len(self) else 0)

    @property
    def _rows(self) -> np.ndarray | slice:
        return slice(None) if self._selection.is_everything else self._selection.positions

    def _column(self, column: np.ndarray | None) -> Any:
        if column is None:
            return None
        values = column[self._rows]
        values.flags.writeable = False
        return values

    def _read(self, rows: np.ndarray | slice) -> Batch:
        return self._table.inputs.read(rows if self._selection.is_everything else self._selection.positions[rows])

    def _chunks(self, size: int) -> Iterator[tuple[slice, Batch]]:
        """The inputs in memory, at most `size` rows at a time, each with the span of rows that it covers."""
        return ((span, self._read(span)) for span in batches.spans(len(self), size))

    def _view(self, table: Table, selection: Selection) -> "Dataset":
        view = object.__new__(Dataset)
        view._table, view._selection, view._partial = table, selection, self._partial
        view._prepared = dict(self._prepared)
        return view

    def _revoking(self, columns: Columns) -> "Dataset":
        if set(columns) <= set(self.revoked):
            return self
        batches.require_columns(self._table.inputs.sample, columns)
        return self._view(self._table.without_columns(columns)[0], self._selection)


class _Source:
    # Tells `Inputs` to read these rows in batches, although NumPy can convert them.
    _streamed = True

    def __init__(self, data: Dataset) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, rows: np.ndarray | slice | int) -> Batch:
        if isinstance(rows, slice):
            return self._data._read(rows)
        positions = self._data._selection.positions[rows]
        batch = self._data._table.inputs.read(np.atleast_1d(positions))
        return batch if np.ndim(positions) else batches.take(batch, 0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(batches.dense(self[:]), dtype, copy=copy)


def require_dataset(name: str, value: Any) -> None:
    if not isinstance(value, Dataset):
        raise InputError(f"{name} must be a Dataset, not {type(value).__name__}. Wrap arrays in ju.Dataset(x, y).")


def overlap(data: Dataset, other: Dataset) -> np.ndarray:
    """The ids of the rows that both hold with equal contents. Default ids alone would collide."""
    positions, which = data._table.by_id.find(other.ids)
    same = data._table.content[positions] == other._table.content[other._rows][which]
    return other.ids[which[same & data._selection.holds(positions)]]
