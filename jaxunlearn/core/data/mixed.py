"""Rows of mixed columns, held as one NumPy vector a column. Nothing here needs pandas."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from jaxunlearn.core.data import cells
from jaxunlearn.core.errors import RequestError, listed

# Above this, a float64 no longer holds every integer.
MOST_EXACT = 2**53
_BLANKS = {"text": "", "date": cells.EPOCH, "any": ""}


@dataclasses.dataclass(frozen=True)
class Column:
    """What a DataFrame knows of a column besides its values.

    Attributes:
        dtype: The pandas dtype of its values or, if it is categorical, of its categories.
        holds: The NumPy dtype of its numbers, times or durations; or else "text", "date" or "any".
    """

    name: str | int
    dtype: str
    holds: str
    categories: tuple[Any, ...] | None = None
    ordered: bool = False

    @property
    def is_numeric(self) -> bool:
        return self.holds not in _BLANKS and np.dtype(self.holds).kind in "biuf"

    @property
    def stored(self) -> np.dtype:
        """The dtype of its vector. Times are in UTC. In a vector of objects, NaN is the dtype's own missing value."""
        native = self.dtype == self.holds or self.holds.startswith(("datetime", "timedelta"))
        return np.dtype(self.holds if native and self.categories is None else object)

    @cached_property
    def codes(self) -> dict[Any, int]:
        return {category: code for code, category in enumerate(self.categories or ())}

    def blanks(self, count: int) -> np.ndarray:
        """What it holds once it is revoked."""
        if not self.stored.hasobject:
            return np.zeros(count, self.stored)
        blank = np.zeros((), self.holds).item() if self.is_numeric else _BLANKS.get(self.holds, "")
        return np.full(count, blank, object)

    def revoked(self) -> "Column":
        if self.categories is None:
            return self
        fits = self.is_numeric or self.holds in ("text", "date")
        column = self if fits else dataclasses.replace(self, dtype="object", holds="text")
        return dataclasses.replace(column, categories=tuple(column.blanks(1)))

    def without(self, gone: Collection[Any]) -> "Column":
        if not gone:
            return self
        return dataclasses.replace(self, categories=tuple(each for each in self.categories or () if each not in gone))

    def joined(self, other: "Column") -> "Column":
        """With the categories of both."""
        if other is self or self.categories is None or other.categories is None:
            return self
        if not (new := [each for each in other.categories if each not in self.codes]):
            return self
        if self.ordered:
            if not other.ordered or tuple(each for each in other.categories if each in self.codes) != self.categories:
                raise RequestError(
                    f"The categories of column {self.name!r} are ordered, so the place of the new {listed(new)} is "
                    f"unknown. Pass an ordered categorical column with these and {listed(self.categories)}."
                )
            return dataclasses.replace(self, categories=other.categories)
        categories = [*self.categories, *new]
        in_order = self.holds != "any" and list(self.categories) == sorted(self.categories)
        return dataclasses.replace(self, categories=tuple(sorted(categories) if in_order else categories))

    def to_json(self) -> list[Any]:
        categories = None if self.categories is None else list(map(cells.written, self.categories))
        return [self.name, self.dtype, self.holds, categories, self.ordered]

    @classmethod
    def from_json(cls, entry: list[Any]) -> "Column":
        name, dtype, holds, categories, ordered = entry
        return cls(name, dtype, holds, None if categories is None else tuple(map(cells.parsed, categories)), ordered)


Header: TypeAlias = tuple[Column, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Mixed:
    """A batch that is indexed as a matrix is: `[rows]` or `[:, columns]`. Its vectors are never written to."""

    header: Header
    vectors: tuple[np.ndarray, ...]

    ndim = 2

    @classmethod
    def of_matrix(cls, matrix: np.ndarray, header: Header) -> "Mixed":
        """The columns of numbers that were made into one matrix."""

        def vector(column: Column, values: np.ndarray) -> np.ndarray:
            with np.errstate(invalid="ignore", over="ignore"):
                own = values.astype(column.holds)
            if own.dtype.kind != "f" and (lost := own != values).any():
                raise misfit(column, values[lost])
            return own.astype(column.stored, copy=False)

        return cls(header, tuple(map(vector, header, matrix.T)))

    @classmethod
    def concatenated(cls, parts: Sequence["Mixed"]) -> "Mixed":
        header = parts[0].header
        for part in parts[1:]:
            header = joined(header, part.header)
        return cls(header, tuple(map(np.concatenate, zip(*(part.vectors for part in parts), strict=True))))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.vectors[0]), len(self.vectors)

    def __getitem__(self, index: Any) -> "Mixed":
        if not isinstance(index, tuple):
            return Mixed(self.header, tuple(vector[index] for vector in self.vectors))
        rows, columns = index
        return Mixed(tuple(self.header[at] for at in columns), tuple(self.vectors[at][rows] for at in columns))

    def under(self, header: Header) -> "Mixed":
        return Mixed(header, self.vectors)

    def blanked(self, positions: Iterable[Any]) -> "Mixed":
        header, vectors = list(self.header), list(self.vectors)
        for at in positions:
            header[at] = header[at].revoked()
            vectors[at] = header[at].blanks(len(vectors[at]))
        return Mixed(tuple(header), tuple(vectors))

    def bits(self) -> Iterable[np.ndarray]:
        """For each column, 64 bits a row that depend on its value and not on its dtype."""
        return map(_bits, self.vectors)

    def infinite(self) -> np.ndarray:
        """Mask of the rows that hold an infinite number."""
        found = np.zeros(self.shape[0], bool)
        for column, vector in zip(self.header, self.vectors, strict=True):
            if column.holds.startswith("float") and column.categories is None:
                found |= np.isinf(vector) if vector.dtype != object else _is_infinite(vector).astype(bool)
        return found

    def obstacle(self) -> str | None:
        """Why these rows are no matrix of numbers, if they are not."""
        for column, vector in zip(self.header, self.vectors, strict=True):
            if column.categories is not None:
                return f"column {column.name!r} is categorical"
            if not column.is_numeric:
                return f"column {column.name!r} holds {'text' if column.holds == 'text' else column.dtype}"
            if (vector.dtype == object and not set(map(type, vector)) <= cells.NUMBERS) or (vector != vector).any():
                return f"column {column.name!r} has missing values"
            if column.holds.endswith("int64") and ((vector > MOST_EXACT) | (vector < -MOST_EXACT)).any():
                return f"column {column.name!r} has integers that a float would round"
        return None

    def packed(self) -> dict[str, np.ndarray]:
        """Its vectors as arrays of numbers."""
        arrays = dict[str, np.ndarray]()
        for at, vector in enumerate(self.vectors):
            if vector.dtype == object:
                arrays |= {f"{at}.{key}": part for key, part in cells.packed(vector).items()}
            else:
                arrays[str(at)] = vector.view(np.int64) if vector.dtype.kind in "mM" else vector
        return arrays

    @classmethod
    def unpacked(cls, header: Header, arrays: Mapping[str, np.ndarray]) -> "Mixed":
        def vector(at: int, column: Column) -> np.ndarray:
            if not column.stored.hasobject:
                return arrays[str(at)].view(column.stored).copy()
            return cells.unpacked({key: arrays[f"{at}.{key}"] for key in ("bytes", "ends", "codes")})

        return cls(header, tuple(vector(*each) for each in enumerate(header)))


def joined(header: Header, other: Header) -> Header:
    return header if other is header else tuple(map(Column.joined, header, other))


def in_order(header: Header | None, order: Sequence[int] | None) -> Header | None:
    return header if header is None or order is None else tuple(header[at] for at in order)


def matrix_header(matrix: np.ndarray, names: Sequence[str | int] | None) -> Header:
    return tuple(Column(name, matrix.dtype.name, matrix.dtype.name) for name in names or range(matrix.shape[1]))


def misfit(column: Column, values: Iterable[Any]) -> RequestError:
    kind = "text" if column.holds == "text" else column.holds if column.dtype == "object" else column.dtype
    return RequestError(
        f"Column {column.name!r} holds {kind}, which these new values do not fit: {listed(list(values))}. Convert "
        "them, or make the whole Dataset with a dtype for that column that holds them."
    )


_is_infinite = np.frompyfunc(lambda cell: type(cell) is float and abs(cell) == np.inf, 1, 1)


def _bits(vector: np.ndarray) -> np.ndarray:
    if vector.dtype == object:
        return cells.bits(vector)
    if vector.dtype.kind not in "mM":
        # Adding zero turns -0.0 into 0.0, and NaN has many patterns.
        return np.where(vector != vector, np.nan, vector.astype(np.float64) + 0.0).view(np.uint64)
    # Nanoseconds, which may wrap around.
    tick = np.timedelta64(1, np.datetime_data(vector.dtype)[0]) // np.timedelta64(1, "ns")  # type: ignore[call-overload]
    return np.where(np.isnat(vector), np.float64(np.nan).view(np.uint64), vector.view(np.uint64) * np.uint64(tick))
