"""Some of a store's rows, in four files that are made from those rows alone.

"index" has the hashes of the ids, and then those of the subjects. "names" is Parquet, with the ids, subjects and free
texts. "inputs" is Arrow's own format, with the other columns as a solve uses them: it needs no decoding. "sums" has
what the preprocessing is worked out from.
"""

import dataclasses
import json
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np

from jaxunlearn.store.data import index
from jaxunlearn.store.data.parts import Part
from jaxunlearn.store.data.rows import FEATURE, TEXT, Rows
from jaxunlearn.store.data.sums import Sums
from jaxunlearn.store.difference import Difference
from jaxunlearn.store.settings import Settings
from jaxunlearn.tables.arrow import contiguous, from_numpy, pa, pc, pq, to_numpy
from jaxunlearn.tables.summary import numbers

KINDS = ("id", "subject")

_ORDER = b"columns"


@dataclasses.dataclass(frozen=True, eq=False)
class Segment:
    """Each file is read, and its hash checked, on first use.

    Attributes:
        tail: Whether it holds rows that came later, of any subject.
        unicode: The version of Unicode that the index was made with; None if every name is ASCII.
    """

    count: int
    tail: bool
    unicode: str | None
    parts: dict[str, Part]

    @classmethod
    def of(cls, rows: Rows, settings: Settings, *, tail: bool = False) -> Self:
        table, sums = rows.table, Sums.of(rows, settings)
        keys = [rows[kind] for kind in KINDS if kind in table.column_names]
        apart = [name for name in table.column_names if name in KINDS or name.startswith(TEXT)]
        inputs = {name: _compact(contiguous(table[name])) for name in table.column_names if name not in apart}
        parts = {
            "index": Part.new(b"".join(index.hashes(each).tobytes() for each in keys), "index"),
            "names": Part.new(_as_parquet(table.select(apart)), "parquet"),
            "inputs": Part.new(_as_arrow(pa.table(inputs, metadata={_ORDER: json.dumps(table.column_names)})), "arrow"),
            "sums": Part.new(json.dumps(sums.to_json(), separators=(",", ":")).encode(), "json"),
        }
        segment = cls(len(rows), tail, None if all(map(index.is_ascii, keys)) else index.UNICODE, parts)
        vars(segment)["sums"] = sums
        return segment

    @classmethod
    def from_json(cls, entry: dict[str, Any], part: Callable[[str], Part]) -> Self:
        parts = {role: part(name) for role, name in entry["files"].items()}
        return cls(entry["rows"], entry["tail"], entry["unicode"], parts)

    def to_json(self) -> dict[str, Any]:
        files = {role: part.name for role, part in self.parts.items()}
        return {"rows": self.count, "tail": self.tail, "unicode": self.unicode, "files": files}

    def __len__(self) -> int:
        return self.count

    def numbers(self, name: str) -> np.ndarray:
        """An input column, with NaN where it has no value. Unless it has dates, it is a view of the file's bytes."""
        column = self._inputs[FEATURE + name]
        return _values(column, np.float64) if pa.types.is_float64(column.type) else numbers(name, column)

    def categories(self, name: str) -> tuple[list[str], np.ndarray]:
        """The sorted values that an input column has here, and each row's position among them, or −1."""
        return _coded(self._inputs[FEATURE + name])

    def target_numbers(self) -> np.ndarray:
        return _values(self._inputs["target"], np.float64)

    def target_categories(self) -> tuple[list[str], np.ndarray]:
        return _coded(self._inputs["target"])

    @cached_property
    def sums(self) -> Sums:
        return Sums.from_json(json.loads(self.parts["sums"].read()))

    @cached_property
    def inputs(self) -> Rows:
        """Without ids, subjects or free texts, and with the categories as dictionaries."""
        return Rows(pa.Table.from_batches([self._inputs]))

    @property
    def rows(self) -> Rows:
        return Rows(pa.table({name: self.column(name) for name in self._columns}))

    @property
    def none(self) -> Rows:
        """Its columns, with no rows. The names are not read."""
        types = {each.name: each.type for each in self._inputs.schema if not pa.types.is_dictionary(each.type)}
        return Rows(pa.table({name: pa.nulls(0, types.get(name, pa.string())) for name in self._columns}))

    def at(self, places: np.ndarray) -> Rows:
        return Rows(pa.table({name: self.column(name, places) for name in self._columns}))

    def column(self, name: str, places: np.ndarray | None = None) -> Any:
        """One column of `Rows.table`, or its values at some places."""
        apart = name in KINDS or name.startswith(TEXT)
        values = contiguous(self._names[name]) if apart else self._inputs[name]
        values = values if places is None else values.take(from_numpy(places))
        return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values

    def hashes(self, kind: str) -> np.ndarray:
        if self.unicode not in (None, index.UNICODE):
            return index.hashes(self.column(kind))
        return np.frombuffer(self.parts["index"].read(), index.HASH).reshape(-1, self.count)[KINDS.index(kind)]

    def stale(self, settings: Settings) -> Difference | None:
        """What it holds that does not follow from its rows, if anything."""
        if role := self._stale_file(rows := self.rows, settings):
            return Difference(f"{self.parts[role].path} does not follow from the rows of its segment.")
        return rows.difference(settings)

    def _stale_file(self, rows: Rows, settings: Settings) -> str | None:
        if Sums.of(rows, settings) != self.sums:
            return "sums"
        kinds = [kind for kind in KINDS if kind in self._columns]
        if not all(np.array_equal(index.hashes(rows[kind]), self.hashes(kind)) for kind in kinds):
            return "index"
        # Arrow's own comparison would pass over an unused category, and the bytes under a null.
        for name, stored in zip(self._inputs.schema.names, self._inputs.columns, strict=True):
            if _held(stored) != _held(_compact(contiguous(rows.table[name]))):
                return "inputs"
        return None

    @cached_property
    def _inputs(self) -> Any:
        return pa.ipc.open_file(pa.py_buffer(self.parts["inputs"].read())).get_batch(0)

    @cached_property
    def _names(self) -> Any:
        file = pq.ParquetFile(pa.BufferReader(self.parts["names"].read()), page_checksum_verification=True)
        return file.read(use_threads=False)

    @cached_property
    def _columns(self) -> list[str]:
        return json.loads(self._inputs.schema.metadata[_ORDER])


def _compact(column: Any) -> Any:
    """In new buffers. Arrow leaves any bytes under a null, and they may be a value that was erased."""
    present = to_numpy(column.is_valid(), bool) if column.null_count else None
    if pa.types.is_float64(column.type):
        return from_numpy(to_numpy(column, np.float64, np.nan), present)
    if not pa.types.is_string(column.type):
        return column.take(from_numpy(np.arange(len(column)), present))
    coded = pc.dictionary_encode(column)
    order = pc.sort_indices(coded.dictionary)
    ranks = np.full(len(order) + 1, -1, np.min_scalar_type(-len(order) - 1))
    ranks[to_numpy(order, np.int64)] = np.arange(len(order))
    codes = from_numpy(ranks[to_numpy(coded.indices, np.int32, -1)], present)
    return pa.DictionaryArray.from_arrays(codes, coded.dictionary.take(order))


def _values(column: Any, dtype: Any) -> np.ndarray:
    """With what `_compact` put under the nulls."""
    return np.frombuffer(column.buffers()[1], dtype, len(column))


def _coded(column: Any) -> tuple[list[str], np.ndarray]:
    return column.dictionary.to_pylist(), _values(column, f"i{column.type.index_type.byte_width}")


def _held(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        categories, codes = _coded(column)
        return categories, codes.tobytes()
    return _values(column, np.float64).tobytes() if pa.types.is_float64(column.type) else None


def _as_parquet(table: Any) -> bytes:
    sink = pa.BufferOutputStream()
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    pq.write_table(table, sink, compression="zstd", **options)
    return sink.getvalue().to_pybytes()


def _as_arrow(table: Any) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()
