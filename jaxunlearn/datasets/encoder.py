"""Named columns to a matrix, with every statistic taken from the training rows."""

from collections.abc import Mapping

import numpy as np

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.datasets.text import suggestion

MOST_CATEGORIES = 1_000
MOST_VALUES = 2**29


class Encoder:
    """Standardises numbers and one-hot encodes text. A missing value or an unseen category becomes zeros."""

    def __init__(self, training: Mapping[str, np.ndarray]) -> None:
        self._categories: dict[str, np.ndarray] = {}
        self._scales: dict[str, tuple[float, float]] = {}
        self.positions: dict[str, range] = {}
        self.width = 0
        for name, values in training.items():
            if values.dtype.kind == "U":
                self._categories[name] = _categories(name, values)
            else:
                self._scales[name] = _scale(name, values)
            count = len(self._categories[name]) if name in self._categories else 1
            self.positions[name] = range(self.width, self.width + count)
            self.width += count

    def encode(self, columns: Mapping[str, np.ndarray]) -> np.ndarray:
        rows = len(next(iter(columns.values())))
        if rows * self.width > MOST_VALUES:
            raise InputError(
                f"{rows:,} rows of {self.width:,} encoded columns are over the limit of {MOST_VALUES:,} values. "
                "List some columns in data.drop, or use a sparse .npz file."
            )
        return np.hstack([self._block(name, columns[name]) for name in self.positions], dtype=np.float64)

    def encode_value(self, name: str, value: float | str) -> np.ndarray:
        """The entries at `positions[name]` for one value in the table's own units; "" is a missing value."""
        if value == "":
            return np.zeros(len(self.positions[name]))
        if name in self._categories:
            value = str(value)
            if value not in self._categories[name]:
                hint = suggestion(value, self._categories[name].tolist())
                raise InputError(f'No training row has {value!r} in column {name!r}. {hint} To erase it, use "".')
        elif isinstance(value, str):
            raise InputError(f'Column {name!r} holds numbers, not {value!r}. Give a number, or "" to erase it.')
        return self._block(name, np.array([value]))[0]

    def _block(self, name: str, values: np.ndarray) -> np.ndarray:
        if name in self._categories:
            return values[:, None] == self._categories[name]
        mean, deviation = self._scales[name]
        return np.where(np.isnan(values), 0.0, (values - mean) / deviation)[:, None]


def _categories(name: str, values: np.ndarray) -> np.ndarray:
    found = np.unique(values[values != ""])
    if len(found) > MOST_CATEGORIES:
        raise InputError(
            f"Column {name!r} has {len(found):,} different values ({listed(found, 3)}), over the limit of "
            f"{MOST_CATEGORIES:,} categories. Name it as data.id or data.subject, or list it in data.drop."
        )
    return found


def _scale(name: str, values: np.ndarray) -> tuple[float, float]:
    known = values[~np.isnan(values)]
    if not len(known):
        raise InputError(f"Column {name!r} is empty in every training row. List it in data.drop.")
    # A constant column's deviation is rounding error, not always 0.
    return known.mean(), known.std() if np.ptp(known) else 1.0
