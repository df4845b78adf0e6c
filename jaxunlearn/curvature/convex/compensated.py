"""Sums and products at twice the precision of float64, as pairs of arrays whose sum is the value.

They rest on the error-free transformations of Knuth (sums), Dekker (products) and Rump, Ogita and Oishi (long sums).
This is NumPy, since XLA may fuse or reorder the operations that they depend on.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxunlearn.core.spans import spans

_CACHE_SIZED = 1 << 15


class Wide(NamedTuple):
    high: np.ndarray
    low: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Wide":
        return cls(values, np.zeros_like(values))

    def plus(self, values: np.ndarray) -> "Wide":
        high, low = _two_sum(self.high, values)
        return _two_sum(high, low + self.low)


def product(matrix: Any, operand: Wide) -> Wide:
    """A COO matrix times the columns of `operand`."""
    (rows, columns), values, count = matrix.coords, matrix.data, matrix.shape[0]
    highs, lows = np.zeros((2, operand.high.shape[1], count))
    for high, low, vector, remainder in zip(highs, lows, operand.high.T, operand.low.T, strict=True):
        # Rounded to the last bit of a power of two above their total size, a row's terms add up with no error.
        sizes = np.bincount(rows, np.abs(values * vector[columns]), count)
        grids = np.ldexp(4.0, np.frexp(sizes)[1])
        for span in spans(len(values), _CACHE_SIZED):
            terms, errors = _two_product(values[span], vector[columns[span]])
            coarse = (grids[rows[span]] + terms) - grids[rows[span]]
            np.add.at(high, rows[span], coarse)
            np.add.at(low, rows[span], (terms - coarse) + errors + values[span] * remainder[columns[span]])
    return _two_sum(highs.T, lows.T)


def _two_sum(first: np.ndarray, second: np.ndarray) -> Wide:
    total = first + second
    part = total - first
    return Wide(total, (first - (total - part)) + (second - part))


def _two_product(first: np.ndarray, second: np.ndarray) -> Wide:
    (a, b), (c, d), rounded = _halves(first), _halves(second), first * second
    return Wide(rounded, ((a * c - rounded) + a * d + b * c) + b * d)


def _halves(values: np.ndarray) -> Wide:
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return Wide(high, values - high)


def by_short_runs(factors: np.ndarray, numbers: np.ndarray, run: int = 256) -> np.ndarray:
    """factors @ numbersᵀ, where no running sum is long enough for its rounding errors to pile up."""
    runs, left = divmod(numbers.shape[1], run)
    first, second = (each[:, left:].reshape(len(each), runs, run) for each in (factors, numbers))
    sums = first.transpose(1, 0, 2) @ second.transpose(1, 2, 0)
    # NumPy sums pairwise only along a contiguous axis.
    return np.ascontiguousarray(sums.transpose(1, 2, 0)).sum(axis=2) + factors[:, :left] @ numbers[:, :left].T
