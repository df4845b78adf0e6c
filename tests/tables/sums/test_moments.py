import json
import math
import statistics
from fractions import Fraction

import numpy as np
import pytest

from jaxunlearn.core.errors import InputError
from jaxunlearn.tables.sums.moments import Moments

COLUMNS = {
    "normal": lambda rng, n: rng.normal(3, 2, n),
    "whole": lambda rng, n: rng.integers(-5, 90, n).astype(float),
    "close": lambda rng, n: 1e15 + rng.integers(0, 3, n),
    "vast": lambda rng, n: rng.uniform(-1, 1, n) * 1.79e308,
    "tiny": lambda rng, n: rng.integers(0, 9, n) * 5e-324,
    "every size": lambda rng, n: rng.normal(size=n) * 10.0 ** rng.integers(-320, 300, n),
    "balanced": lambda rng, n: np.resize([-0.75, 0.75, 0.0, -0.0], n),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_the_moments_are_those_of_exact_arithmetic_however_the_rows_are_cut(kind):
    rng = np.random.default_rng(0)
    values = COLUMNS[kind](rng, 200)
    values[rng.random(200) < 0.1] = np.nan
    known = values[~np.isnan(values)].tolist()
    whole = Moments.of(values)
    assert (whole.count, whole.missing, whole.low, whole.high) == (len(known), 200 - len(known), min(known), max(known))
    assert whole.mean == statistics.mean(known)
    assert whole.deviation == pytest.approx(statistics.pstdev(known), rel=3e-16, abs=0)
    for _ in range(5):
        parts = np.split(rng.permutation(values), np.sort(rng.integers(0, 201, 6)))
        saved = json.dumps([Moments.of(each).to_json() for each in parts], allow_nan=False)
        assert repr(Moments.merged(map(Moments.from_json, json.loads(saved)))) == repr(whole)
        rest = np.concatenate(parts[1:])
        assert repr(whole.minus(Moments.of(parts[0]), lambda rest=rest: rest)) == repr(Moments.of(rest))


def test_full_blocks_of_the_largest_digits_are_not_rounded():
    value = np.nextafter(1.0, 0)
    found = Moments.of(np.full(20_001, value))
    assert found.squares * Fraction(4) ** found.exponent == 20_001 * Fraction(value) ** 2
    assert (found.constant, found.mean, found.variance, found.deviation) == (True, value, 0, 0)


@pytest.mark.parametrize("outlier", [1e300, 5e-324, -math.pi])
def test_an_outlier_that_is_taken_away_leaves_no_trace(outlier):
    rest = np.array([1.0, 2.0, 4.0])
    assert Moments.of([*rest, outlier]).minus(Moments.of([outlier]), lambda: rest) == Moments(3, 0, 1, 4, 7, 21, 0)


def test_the_remaining_values_are_read_only_for_an_extreme():
    assert Moments.of([1, 2, 3, np.nan]).minus(Moments.of([2, np.nan]), pytest.fail) == Moments.of([1, 3])


def test_filling_is_that_of_the_values():
    assert Moments.of([1, np.nan, 3, np.nan]).filled(0.1) == Moments.of([1, 0.1, 3, 0.1])


def test_the_edges():
    assert math.isnan(Moments.of([np.nan]).mean)
    assert Moments.of([]) == Moments.merged([])
    vast = Moments.of([-1.7e308, 1.7e308])
    assert (vast.variance, vast.deviation) == (math.inf, 1.7e308)
    with pytest.raises(InputError, match="infinite"):
        Moments.of([1, np.inf])
