"""Rows with stable ids."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxunlearn.core.data import batches, frames, packing, raw
from jaxunlearn.core.data.batches import Batch, Columns
from jaxunlearn.core.data.fields import columns_in_records, fields_named
from jaxunlearn.core.data.fingerprint import Fingerprint, RowHashes
from jaxunlearn.core.data.inputs import Inputs, is_source
from jaxunlearn.core.data.keys import Index, require_all_digits
from jaxunlearn.core.data.mixed import Mixed, in_order, matrix_header
from jaxunlearn.core.data.schema import Schema, column_names, column_order, has_own_ids, require_same_order
from jaxunlearn.core.data.selection import Selection
from jaxunlearn.core.data.table import COLUMNS, Table
from jaxunlearn.core.data.tokens import are_tokens, trimmed
from jaxunlearn.core.errors import InputError, listed


class View(NamedTuple):
    """Where a Dataset's rows are in the table that it shares with the results of requests.

    Attributes:
        prepared: What a family has made of the table, such as a copy on the device. Later views inherit it.
    """

    table: Table
    selection: Selection
    partial: bool
    prepared: dict[str, Any]


class Dataset:
    """Training rows with stable ids. Immutable; `data[rows]` and the results of requests are views.

    Args:
        x: An array, memory map, SciPy sparse matrix, dict or tuple of arrays, list of texts or of images, or a source
            with `__len__` and a `__getitem__` of one record or of an integer array. An image is a PIL image, a uint8
            array, a file's bytes, or a `pathlib.Path`, which is read on demand. An array is copied, unless it is
            read-only. Files and the rows of a memory map or a source must not change, and are refused if they do. A
            DataFrame's columns go by name. For a pipeline, they may hold text, categories, times and missing values.
        y: Labels (numbers or text), regression targets, or a dict or tuple of several. For a source, this and the next
            four may be the key under which each record holds the value.
        ids: Unique integers or strings, 0..n-1 by default. They stay the same across requests. If a DataFrame or
            Series numbers its rows in another way, requests by id need them.
        subjects: Whose row each one is.
        weights: A non-negative weight for each row's loss.
        clients: Who holds each row in a simulated federation. See `ju.federated.partition`.
        partial: These are only some of the training rows, perhaps just the ones to forget.
        batched: Whether the source's `__getitem__` takes an integer array. By default it is asked both ways.
        threads: How many threads read a source's records ahead. With 0, only the caller's reads them.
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
        batched: bool | None = None,
        threads: int | None = None,
    ) -> None:
        columns = {"y": y, "ids": ids, "subjects": subjects, "weights": weights, "clients": clients}
        require_same_order({"x": x, **columns})
        if not is_source(x) and (batched is not None or threads is not None):
            raise InputError(f"batched and threads are for a source, but x is {type(x).__name__}. Leave them out.")
        fields = fields_named(x, columns, batched) if is_source(x) else {}
        inputs = Inputs.of(x, batched=batched, threads=threads, fields=tuple(dict.fromkeys(fields.values())))
        names = Schema(None if fields else column_names(x), column_names(y))
        found, hashes = columns_in_records(inputs, fields)
        positional = ids is None and has_own_ids({"x": x, **columns})
        table = Table(inputs, columns | found, names, positional_ids=positional).with_inputs(inputs, hashes)
        for name in ("ids", "subjects"):
            require_all_digits(getattr(table, name), name)
        self.view = View(table, Selection(table.count), bool(partial), {})

    def __len__(self) -> int:
        return len(self.view.selection)

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} rows{', partial' if self.partial else ''})"

    def __reduce__(self) -> tuple[Any, ...]:
        # A view shares its table with the rows that it has lost, so a pickle or a copy takes what `save` would.
        return restore_rows, export_rows(self)

    def __getitem__(self, rows: Any) -> "Dataset":
        """A view of some rows, chosen by position: a slice, a mask or distinct indices."""
        try:
            positions = np.atleast_1d(self.view.selection.positions[rows])
        except IndexError as error:
            raise InputError(f"Cannot take those positions from {len(self):,} rows: {error}") from error
        if positions.ndim != 1:
            raise InputError(f"Choose rows with a slice, a mask or a flat list of positions, not {rows!r}.")
        if len(repeated := Index(positions).repeated):
            raise InputError(
                f"A view cannot hold a row twice, as it would ids {listed(self.view.table.ids[repeated])}."
            )
        return with_view(self, self.view.table, Selection.of(self.view.table.count, positions))

    __iter__ = None

    @property
    def x(self) -> Any:
        """The inputs. A view gathers them on first use; a view of streamed rows is itself a source.

        Mixed columns come as a DataFrame that is numbered from 0. It is a copy, since pandas cannot freeze one.
        """
        return self._x.copy() if is_mixed(self) else self._x

    @cached_property
    def _x(self) -> Any:
        inputs, stream = self.view.table.inputs, self.view.table.inputs.stream
        untouched = self.view.selection.is_everything and not inputs.edits and not inputs.revoked
        if stream is None:
            return jax.tree.map(_alias, inputs.source) if untouched and not inputs.is_mixed else self.read()
        # Rows that nobody has compared with their hashes yet must not reach a trainer unchecked.
        as_given = untouched and not stream.fields and not self.view.table.hashes.inherited
        return (
            inputs.source
            if as_given and stream.access != "records" and not raw.is_raw(inputs.sample)
            else _Source(self)
        )

    @cached_property
    def y(self) -> Any:
        """The labels or targets, or None. Like the other columns, it is read-only."""
        return self._column(self.view.table.y)

    @cached_property
    def ids(self) -> np.ndarray:
        """Each row's id."""
        return self._column(self.view.table.ids)

    @cached_property
    def subjects(self) -> Any:
        """Whose row each one is, or None."""
        return self._column(self.view.table.subjects)

    @cached_property
    def weights(self) -> Any:
        """The weight of each row's loss, or None."""
        return self._column(self.view.table.weights)

    @cached_property
    def clients(self) -> Any:
        """Who holds each row, or None."""
        return self._column(self.view.table.clients)

    @property
    def partial(self) -> bool:
        """Whether these are only some of the training rows."""
        return self.view.partial

    @property
    def revoked(self) -> Columns:
        """The columns that requests have set to zero."""
        return self.view.table.inputs.revoked

    @property
    def row_hashes(self) -> np.ndarray:
        """A 64-bit hash of each row's x and y."""
        return self.view.table.content(self.view.selection.rows)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """The number of rows, and a hash of them that ignores their order and ids."""
        digest = self.view.table.digest(self.view.selection.rows) if len(self) else 0
        return itemised(Fingerprint(len(self), digest), self)

    @property
    def schema(self) -> Schema:
        """The names of the columns, and whether images have integer pixels."""
        sample = self.view.table.inputs.sample
        images = isinstance(sample, np.ndarray) and sample.ndim > 2
        return self.view.table.names._replace(integer_images=sample.dtype.kind in "iu" if images else None)

    def _column(self, column: Any) -> Any:
        def own(part: np.ndarray) -> np.ndarray:
            values = part[self.view.selection.rows]
            values.flags.writeable = False
            return values

        return jax.tree.map(own, column)

    def read(self, rows: np.ndarray | slice = slice(None)) -> Batch:
        """The inputs at those positions, in memory. Texts, and images of any size, come as a vector of objects."""
        batch = self.view.table.read(_in_table(self, rows))
        return frames.as_frame(batch) if isinstance(batch, Mixed) else batch

    def chunks(self, size: int) -> Iterator[tuple[slice, Batch]]:
        """The inputs in memory, at most `size` rows at a time, each with the span of rows that it covers."""
        table, selection, *_ = self.view
        if table.inputs.stream is None:
            return ((span, self.read(span)) for span in batches.spans(len(self), size))
        spans = list(batches.spans(len(self), size))
        return zip(spans, table.read_each([selection.positions[span] for span in spans]), strict=True)


def _in_table(data: Dataset, rows: np.ndarray | slice) -> np.ndarray | slice:
    table, selection, *_ = data.view
    as_is = selection.is_everything and (isinstance(rows, slice) or table.inputs.stream is None)
    return rows if as_is else selection.positions[rows]


def is_mixed(data: Dataset) -> bool:
    """Whether its rows are held by column, since they are more than a matrix of numbers can hold."""
    return data.view.table.inputs.is_mixed


def is_frame(data: Dataset) -> bool:
    """Whether it came from a DataFrame, or from another table with named columns."""
    table = data.view.table
    return table.inputs.header is not None or (table.names.x is not None and not is_streamed(data))


def frame_of(data: Dataset, rows: np.ndarray | slice = slice(None), columns: Sequence[Any] | None = None) -> Any:
    """A new DataFrame of the rows at those positions, with the names and dtypes that they came with.

    Args:
        columns: The names of the only ones that are wanted.
    """
    if not is_frame(data):
        raise InputError("These rows have no named columns. Make the Dataset from a pandas DataFrame.")
    inputs = data.view.table.inputs
    header, order = inputs.header or matrix_header(inputs.source, data.schema.x), None
    if columns is not None:
        places = {column.name: at for at, column in enumerate(header)}
        if unknown := [name for name in columns if name not in places]:
            raise InputError(f"These columns are not in the data: {listed(unknown)}. It has {listed(places, 20)}.")
        order = [places[name] for name in columns]
        header = tuple(header[at] for at in order)
    if not header:
        return frame_of(data, rows).iloc[:, :0]
    rows = _in_table(data, rows) if isinstance(rows, slice) else data.view.selection.positions[rows]
    batch = inputs.read(rows) if order is None else inputs.read_columns(rows, order)
    return frames.as_frame(batch) if isinstance(batch, Mixed) else frames.matrix_frame(batch, header)


def is_streamed(data: Dataset) -> bool:
    return data.view.table.inputs.stream is not None


def itemised(fingerprint: Fingerprint, data: Dataset) -> Fingerprint:
    """The fingerprint of `data`, with each row's hash."""
    table, selection, *_ = data.view
    return dataclasses.replace(fingerprint, each=RowHashes(table.hashes.values, table.ids, selection))


def is_unread(data: Dataset) -> bool:
    """Whether its fingerprint would take a pass over a source."""
    table, selection, *_ = data.view
    return is_streamed(data) and "fingerprint" not in vars(data) and not table.hashes.known[selection.rows].all()


def outline(data: Dataset) -> Fingerprint:
    """A fingerprint of the labels and weights alone, which reads nothing."""
    return Fingerprint(len(data), data.view.table.digest(data.view.selection.rows, inputs=False))


def sample_of(data: Dataset) -> Batch:
    """A row of inputs, for its form, shape and dtype alone: it may be one that this view has lost."""
    return data.view.table.inputs.sample


def as_whole(data: Dataset) -> Dataset:
    return _showing(data.view._replace(partial=False))


def as_partial(data: Dataset) -> Dataset:
    return _showing(data.view._replace(partial=True))


def with_view(data: Dataset, table: Table, selection: Selection) -> Dataset:
    return _showing(data.view._replace(table=table, selection=selection))


def _showing(view: View) -> Dataset:
    data = object.__new__(Dataset)
    data.view = view._replace(prepared=dict(view.prepared))
    return data


def revoking(data: Dataset, columns: Columns) -> Dataset:
    if set(columns) <= set(data.revoked):
        return data
    batches.require_columns(sample_of(data), columns)
    table, selection, *_ = data.view
    # Streamed rows that have no hash yet need not be read for a new one.
    hashed = selection.positions[table.hashes.known[selection.rows]] if is_streamed(data) else slice(None)
    return with_view(data, table.without_columns(columns, hashed)[0], selection)


def in_column_order(data: Dataset, schema: Schema) -> Dataset:
    """With its columns in the order of the schema, where both have names."""
    names = data.view.table.names
    x, y = column_order(names.x, schema.x, "x"), column_order(names.y, schema.y, "y")
    if x is None and y is None:
        return data
    table, selection, partial, _ = data.view
    rows = packing.read_whole(table, selection, "Put their columns in the model's order.")
    columns, revoked = {name: getattr(data, name) for name in COLUMNS}, data.revoked
    if x is not None:
        rows, names = rows[:, x], names._replace(x=schema.x)
        revoked = tuple(at for at, column in enumerate(x) if column in data.revoked)
    if y is not None:
        columns["y"], names = data.y[:, y], names._replace(y=schema.y)
    inputs = Inputs.of(rows)
    inputs = inputs if inputs.is_mixed else dataclasses.replace(inputs, header=in_order(table.inputs.header, x))
    return revoking(all_of(Table(inputs, columns, names, table.positional_ids), partial=partial), revoked)


def export_rows(data: Dataset) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The JSON settings and the arrays that `restore_rows` takes. They hold nothing of other rows."""
    table, selection, partial, _ = data.view
    x = packing.read_whole(table, selection, "Keep them in their source: ju.save(data, path, inputs=False).")
    return packing.packed(table, selection, trimmed(x) if are_tokens(x) else x, partial=partial)


def restore_rows(settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Dataset:
    table = packing.unpacked(settings, arrays, packing.stored_inputs(settings, arrays))
    return revoking(all_of(table, partial=settings["partial"]), tuple(settings["revoked"]))


def all_of(table: Table, *, partial: bool = False) -> Dataset:
    return _showing(View(table, Selection(table.count), partial, {}))


def borrowed(x: Any) -> Dataset:
    """Inputs that are read once, and so need no copy."""
    return all_of(Table(Inputs.of(x, borrowed=True), {}, Schema(column_names(x))))


def _alias(part: Any) -> Any:
    """SciPy changes a sparse matrix by rebinding its arrays, which being read-only does not prevent."""
    return copy.copy(part) if batches.is_sparse(part) else part


class _Source:
    # Tells `Inputs` to read these rows in batches, although NumPy can convert them.
    _streamed = True

    def __init__(self, data: Dataset) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, rows: np.ndarray | slice | int) -> Batch:
        if isinstance(rows, slice):
            return self._data.read(rows)
        positions = self._data.view.selection.positions[rows]
        batch = self._data.view.table.read(np.atleast_1d(positions))
        return batch if np.ndim(positions) else batches.take(batch, 0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        rows = self[:]
        return np.array(rows if raw.is_raw(rows) else batches.dense(rows), dtype, copy=copy)


def require_dataset(name: str, value: Any) -> None:
    if not isinstance(value, Dataset):
        raise InputError(f"{name} must be a Dataset, not {type(value).__name__}. Wrap arrays in ju.Dataset(x, y).")


def overlap(data: Dataset, other: Dataset) -> np.ndarray:
    """The ids of the rows that both hold with equal contents. Default ids alone would collide."""
    positions, which = data.view.table.indexes["ids"].find(other.ids)
    held = data.view.selection.holds(positions)
    positions, which = positions[held], which[held]
    return other.ids[which[data.view.table.content(positions) == other.row_hashes[which]]]
