"""All that an `Encoder` needs to know of some rows. The summaries of a table's parts merge into that of the whole."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from jaxunlearn.core.errors import InputError
from jaxunlearn.tables.arrow import contiguous, pa, pc, to_numpy
from jaxunlearn.tables.sums.counts import Counts
from jaxunlearn.tables.sums.moments import Moments
from jaxunlearn.tables.sums.vocabulary import Vocabulary
from jaxunlearn.tables.texts import vocabulary_of

Kind: TypeAlias = Literal["numbers", "dates", "times", "categories", "terms", "vectors"]

_SUMS: dict[str, Any] = {"categories": Counts, "terms": Vocabulary, "vectors": Counts}


class Summed(NamedTuple):
    """
    Attributes:
        sums: Of the values that are not missing. Nothing is fitted to vectors, so only their widths are counted.
    """

    kind: Kind
    sums: Any


@dataclasses.dataclass(frozen=True)
class Summary:
    """
    Attributes:
        columns: In order. None for one with no values, as its type could tell of a row that has gone.
    """

    rows: int
    columns: dict[str, Summed | None]

    @classmethod
    def of(cls, features: Any) -> "Summary":
        """From a pyarrow Table, with columns of the types that `kind_of` knows."""
        return cls(features.num_rows, {name: _summed(name, features[name]) for name in features.column_names})

    @classmethod
    def merged(cls, parts: Sequence["Summary"]) -> "Summary":
        columns = {name: _merged(name, [part.columns[name] for part in parts]) for name in parts[0].columns}
        return cls(sum(part.rows for part in parts), columns)

    def to_json(self) -> dict[str, Any]:
        columns = [[name, *([each.kind, each.sums.to_json()] if each else [])] for name, each in self.columns.items()]
        return {"rows": self.rows, "columns": columns}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Summary":
        return cls(saved["rows"], {name: _restored(*rest) if rest else None for name, *rest in saved["columns"]})


def kind_of(name: str, column: Any) -> Kind:
    held = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if pa.types.is_list(held) or pa.types.is_fixed_size_list(held):
        return "terms" if pa.types.is_list(held) else "vectors"
    kinds: dict[Any, Kind] = {pa.float64(): "numbers", pa.timestamp("us"): "dates", pa.time64("us"): "times"}
    if held in (pa.string(), pa.large_string()):
        return "categories"
    if held not in kinds:
        raise InputError(f"Column {name!r} must hold float64 numbers, dates, times or text, not {column.type}.")
    return kinds[held]


def numbers(name: str, column: Any) -> np.ndarray:
    """float64, with NaN where missing. A date is its seconds since 1970, and a time of day its seconds since 0:00."""
    if column.null_count == len(column):
        return np.full(len(column), np.nan)
    if (kind := kind_of(name, column)) in ("dates", "times"):
        return to_numpy(column.cast(pa.int64()), np.float64, np.nan) / 1e6
    if kind != "numbers":
        raise InputError(f"Column {name!r} must hold float64 numbers, not {column.type}.")
    if np.isinf(values := to_numpy(column, np.float64, np.nan)).any():
        raise InputError(f"Column {name!r} has an infinite value. Correct it, or leave it empty.")
    return values


def counts_of(column: Any) -> Counts:
    """Of the categories that are not missing."""
    values, counts = pc.value_counts(contiguous(column).drop_null()).flatten()
    return Counts(dict(zip(values.to_pylist(), counts.to_pylist(), strict=True)))


def _summed(name: str, column: Any) -> Summed | None:
    if column.null_count == len(column):
        return None
    if (kind := kind_of(name, column)) == "categories":
        return Summed(kind, counts_of(column))
    if kind == "terms":
        return Summed(kind, vocabulary_of(column))
    if kind == "vectors":
        bits = 8 if pa.types.is_uint8(column.type.value_type) else 1
        return Summed(kind, Counts({bits * column.type.list_size: len(column) - column.null_count}))
    moments = dataclasses.replace(Moments.of(numbers(name, column)), missing=0)
    return Summed(kind, moments) if moments.count else None


def _merged(name: str, parts: list[Summed | None]) -> Summed | None:
    filled = [each for each in parts if each]
    if len(kinds := {each.kind for each in filled}) > 1:
        raise InputError(f"Column {name!r} would hold both {' and '.join(sorted(kinds))}. Give it values of one kind.")
    return Summed(filled[0].kind, type(filled[0].sums).merged([each.sums for each in filled])) if filled else None


def _restored(kind: Kind, saved: Any) -> Summed:
    return Summed(kind, _SUMS.get(kind, Moments).from_json(saved))
