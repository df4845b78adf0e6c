"""Named columns to a matrix, with every statistic taken from the training rows."""

import dataclasses
import math
from functools import cached_property
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.text import suggestion
from jaxunlearn.tables.arrow import pa, positions_in, to_numpy
from jaxunlearn.tables.categories import Categories

MOST_CATEGORIES = 1_000
MOST_VALUES = 2**30


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Standardises numbers and one-hot encodes text. A missing value or an unseen category becomes zeros.

    Attributes:
        columns: The names, in order. One with no values is in neither of the others.
        scales: The mean and standard deviation of each numeric column. A constant column has deviation 1.
        categories: The sorted values of each text column.
    """

    columns: list[str]
    scales: dict[str, tuple[float, float]]
    categories: dict[str, tuple[str, ...]]

    @classmethod
    def fit(cls, features: Any) -> "Encoder":
        """From a pyarrow Table of float64 and string columns."""
        scales, categories = {}, {}
        for name, column in zip(features.column_names, features.columns, strict=True):
            if _is_text(column):
                if found := _categories(name, column):
                    categories[name] = found
            elif len(known := (values := _numbers(name, column))[~np.isnan(values)]):
                scales[name] = _scale(known)
        return cls(features.column_names, scales, categories)

    @cached_property
    def positions(self) -> dict[str, range]:
        """Where each column is in the matrix. One with no values takes no room."""
        positions, end = {}, 0
        for name in self.columns:
            width = 1 if name in self.scales else len(self.categories.get(name, ()))
            positions[name] = range(end, end := end + width)
        return positions

    @property
    def width(self) -> int:
        return sum(map(len, self.positions.values()))

    def encode(self, features: Any, *, sparse: bool = False) -> Any:
        """A float64 array, or a CSR matrix with sorted indices and no stored zeros."""
        names, rows = [name for name, place in self.positions.items() if place], features.num_rows
        if rows * (width := len(names) if sparse else self.width) > MOST_VALUES:
            raise InputError(
                f"{rows:,} rows of {width:,} encoded columns are over the limit of {MOST_VALUES:,} values. "
                "List some columns under drop, those with many categories first."
            )
        if sparse:
            return self._sparse(features, names)
        matrix, each = np.zeros((rows, width)), np.arange(rows)
        for name in names:
            indices, values = self._entries(features, name)
            matrix[each, indices] = values
        return matrix

    def _sparse(self, features: Any, names: list[str]) -> Any:
        from scipy.sparse import csr_matrix  # slow to import, and not every command needs it

        shape = features.num_rows, len(names)
        indices, values = np.empty(shape, np.int32), np.empty(shape)
        for number, name in enumerate(names):
            indices[:, number], values[:, number] = self._entries(features, name)
        starts = np.arange(shape[0] + 1) * shape[1]
        matrix = csr_matrix((values.ravel(), indices.ravel(), starts), shape=(shape[0], self.width))
        matrix.eliminate_zeros()
        return matrix

    def _entries(self, features: Any, name: str) -> tuple[Any, np.ndarray]:
        """The one position that a column may fill in each row, and the value there."""
        if features.schema.get_field_index(name) < 0:
            raise InputError(f"The table has no column {name!r}. {suggestion(name, features.column_names)}")
        start = self.positions[name].start
        if name in self.scales:
            return start, self._standardised(name, _numbers(name, features[name]))
        codes = self._codes(name, features[name])
        return start + np.maximum(codes, 0), codes >= 0

    def _codes(self, name: str, column: Any) -> np.ndarray:
        if column.null_count == len(column):
            return np.full(len(column), -1)
        if not _is_text(column):
            raise InputError(f"Column {name!r} holds categories, so it must be text, not {column.type}.")
        return positions_in(column, self.categories[name])

    def _standardised(self, name: str, values: np.ndarray) -> np.ndarray:
        mean, deviation = self.scales[name]
        # Halving is exact, and keeps the difference of two vast numbers finite.
        unit = 0.5 if deviation > 1 else 1.0
        with np.errstate(over="ignore"):
            scores = (values * unit - mean * unit) / (deviation * unit)
        if (far := np.isinf(scores)).any():
            raise InputError(f"Column {name!r} has {values[far][0]:g}, too far from its mean of {mean:g} to scale.")
        return np.where(np.isnan(values), 0.0, scores)

    def unseen(self, features: Any) -> dict[str, int]:
        """For each column that has any, how many rows hold a category that no training row did."""
        counts = {
            name: int((self._codes(name, features[name]) < 0).sum()) - features[name].null_count
            for name in self.categories
        }
        return {name: count for name, count in counts.items() if count}

    def encode_value(self, name: str, value: float | str) -> np.ndarray:
        """The entries at `positions[name]` for one value in the table's own units; "" is a missing value."""
        if value == "" or not self.positions[name]:
            return np.zeros(len(self.positions[name]))
        if name in self.scales:
            if isinstance(value, str):
                raise InputError(f'Column {name!r} holds numbers, not {value!r}. Give a number, or "" to erase it.')
            return self._standardised(name, np.array([value], np.float64))
        known, text = self.categories[name], value if isinstance(value, str) else str(value).removesuffix(".0")
        try:
            text = Categories(known, by_value=False).same(text, stored=not isinstance(value, str)) or text
        except InputError as error:
            raise InputError(f"{value!r} for column {name!r} {error}") from None
        if text not in known:
            hint = suggestion(text, known)
            raise InputError(f'No training row has {text!r} in column {name!r}. {hint} To erase it, use "".')
        return np.array([each == text for each in known], np.float64)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Encoder":
        """From what `dataclasses.asdict` gave."""
        scales = {name: (float(mean), float(deviation)) for name, (mean, deviation) in saved["scales"].items()}
        return cls(saved["columns"], scales, {name: tuple(v) for name, v in saved["categories"].items()})


def _is_text(column: Any) -> bool:
    return column.type in (pa.string(), pa.large_string())


def _numbers(name: str, column: Any) -> np.ndarray:
    if column.null_count == len(column):
        return np.full(len(column), np.nan)
    if column.type != pa.float64():
        raise InputError(f"Column {name!r} must hold float64 numbers, not {column.type}.")
    values = to_numpy(column, np.float64, np.nan)
    if np.isinf(values).any():
        raise InputError(f"Column {name!r} has an infinite value. Correct it, or leave it empty.")
    return values


def _categories(name: str, column: Any) -> tuple[str, ...]:
    found = column.unique().drop_null()
    if len(found) > MOST_CATEGORIES:
        raise InputError(
            f"Column {name!r} has {len(found):,} different values (such as {listed(found[:3].to_pylist())}), over the "
            f"limit of {MOST_CATEGORIES:,} categories. Give it as id or subject, or list it under drop."
        )
    return tuple(sorted(found.to_pylist()))


def _scale(values: np.ndarray) -> tuple[float, float]:
    # A constant column's computed deviation would be rounding error, not always 0.
    if values.min() == values.max():
        return float(values[0]), 1.0
    # Dividing by a power of two is exact, and the squares then neither overflow nor vanish.
    _, exponent = math.frexp(np.abs(values).max())
    scaled = np.ldexp(values, -exponent)
    mean = scaled.mean()
    mean += (scaled - mean).mean()
    deviation = math.sqrt(np.square(scaled - mean).mean())
    return math.ldexp(mean, exponent), max(math.ldexp(deviation, exponent), math.ulp(0.0))
