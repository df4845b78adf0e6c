"""The count, mean, variance and extremes of a numeric column, from sums that are never rounded."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError

# The products of two digits, summed over a block, stay under 2^53, so float64 holds them exactly.
_DIGIT_BITS, _BLOCK = 20, 2**13
_LEAST_EXPONENT = -1074

# A sum of values, the sum of their squares, and the exponent of their unit.
_Sums = tuple[int, int, int]


@dataclasses.dataclass(frozen=True, slots=True)
class Moments:
    """Of float64 values, where NaN is missing.

    A float is a whole number times a power of two, and so is a sum of floats or of their squares. Kept as such, the
    sums can be merged in any order and a part can be taken away, with the bits that the remaining values alone give.

    Attributes:
        count: Of the values that are not missing.
        low, high: The extremes; ∞ and −∞ if there is no value.
        total, squares, exponent: Σx = total · 2^exponent and Σx² = squares · 4^exponent, in lowest terms.
    """

    count: int = 0
    missing: int = 0
    low: float = math.inf
    high: float = -math.inf
    total: int = 0
    squares: int = 0
    exponent: int = 0

    @classmethod
    def of(cls, values: Any) -> "Moments":
        values = np.asarray(values, np.float64)
        known = values[~absent] if (absent := np.isnan(values)).any() else values
        low, high = _extremes(known)
        if low == -math.inf or high == math.inf:
            raise InputError("A column with an infinite value has no mean. Correct the value, or leave it empty.")
        sums = [each for at in range(0, len(known), _BLOCK) for each in _block_sums(known[at : at + _BLOCK])]
        return cls(len(known), len(values) - len(known), low, high, *_added(sums))

    @classmethod
    def merged(cls, parts: Iterable["Moments"]) -> "Moments":
        parts = list(parts)
        return cls(
            sum([each.count for each in parts]),
            sum([each.missing for each in parts]),
            min([each.low for each in parts], default=math.inf),
            max([each.high for each in parts], default=-math.inf),
            *_added([(each.total, each.squares, each.exponent) for each in parts]),
        )

    def minus(self, part: "Moments", remaining: Callable[[], Any]) -> "Moments":
        """Without some of its values. `remaining` gives the others, and is called only if an extreme is taken away."""
        if part.count > self.count or part.missing > self.missing or part.low < self.low or part.high > self.high:
            raise ValueError("These values are not among those that were summed.")
        extremes = self.low, self.high
        if part.count and (part.low == self.low or part.high == self.high):
            extremes = _extremes(np.asarray(remaining(), np.float64))
        sums = _added([(self.total, self.squares, self.exponent), (-part.total, -part.squares, part.exponent)])
        return Moments(self.count - part.count, self.missing - part.missing, *extremes, *sums)

    def filled(self, value: float) -> "Moments":
        """With this in place of each missing value."""
        if not self.missing:
            return self
        one, times = Moments.of([value]), self.missing
        sums = one.total * times, one.squares * times, one.exponent
        filling = Moments(one.count * times, one.missing * times, one.low, one.high, *sums)
        return Moments.merged([dataclasses.replace(self, missing=0), filling])

    @property
    def constant(self) -> bool:
        return self.low == self.high

    @property
    def mean(self) -> float:
        return float(Fraction(self.total, self.count) * Fraction(2) ** self.exponent) if self.count else math.nan

    @property
    def variance(self) -> float:
        """Over `count`, as a scaler takes it. It may overflow or vanish where `deviation` does not."""
        try:
            return float(self._variance) if self.count else math.nan
        except OverflowError:
            return math.inf

    @property
    def deviation(self) -> float:
        """Zero only for a constant column."""
        if not self.count or self.constant:
            return 0.0 if self.count else math.nan
        variance = self._variance
        half = (variance.numerator.bit_length() - variance.denominator.bit_length()) // 2
        return max(math.ldexp(math.sqrt(variance / Fraction(4) ** half), half), math.ulp(0.0))

    @property
    def _variance(self) -> Fraction:
        return Fraction(self.count * self.squares - self.total**2, self.count**2) * Fraction(4) ** self.exponent

    def to_json(self) -> list[Any]:
        if not self.count:
            return [0, self.missing]
        return [self.count, self.missing, self.low, self.high, self.total, self.squares, self.exponent]

    @classmethod
    def from_json(cls, saved: list[Any]) -> "Moments":
        return cls(*saved)


def standardised(values: np.ndarray, mean: Any, deviation: Any, out: np.ndarray | None = None) -> np.ndarray:
    """(values − mean) / deviation, which is infinite only where the true score is too large for a float."""
    # Halving is exact, and keeps the difference of two vast numbers finite.
    unit = np.where(deviation > 1, 0.5, 1.0)
    with np.errstate(over="ignore"):
        return np.divide(np.subtract(np.multiply(values, unit, out), mean * unit, out), deviation * unit, out)


def _extremes(values: np.ndarray) -> tuple[float, float]:
    # Adding zero turns −0.0 into 0.0: which of the two is the least depends on their order.
    return float(np.fmin.reduce(values, initial=np.inf)) + 0.0, float(np.fmax.reduce(values, initial=-np.inf)) + 0.0


def _block_sums(values: np.ndarray) -> list[_Sums]:
    """Each value is cut into short digits, from the top down, until nothing is left of any."""
    digits, exponents, rest = [], [], values
    while largest := max(rest.max(), -rest.min()):
        exponents.append(max(math.frexp(largest)[1] - _DIGIT_BITS, _LEAST_EXPONENT))
        unit = math.ldexp(1.0, exponents[-1])
        with np.errstate(under="ignore"):
            digits.append(np.trunc(rest / unit))
            rest = rest - digits[-1] * unit
    shifts = [each - exponents[-1] for each in exponents]
    total = sum(int(digit.sum()) << shift for digit, shift in zip(digits, shifts, strict=True))
    squares = sum(
        int(digits[first] @ digits[second]) << (shifts[first] + shifts[second] + (first != second))
        for first in range(len(digits))
        for second in range(first + 1)
    )
    return [(total, squares, exponents[-1])] if digits else []


def _added(sums: list[_Sums]) -> _Sums:
    """In lowest terms, as a needlessly fine unit would tell of a tiny value that was once there."""
    exponent = min([each[2] for each in sums], default=0)
    total = sum([each[0] << (each[2] - exponent) for each in sums])
    squares = sum([each[1] << 2 * (each[2] - exponent) for each in sums])
    if not squares:
        return 0, 0, 0
    spare = min(_trailing_zeros(squares) // 2, _trailing_zeros(total or squares))
    return total >> spare, squares >> 2 * spare, exponent + spare


def _trailing_zeros(number: int) -> int:
    return (number & -number).bit_length() - 1
