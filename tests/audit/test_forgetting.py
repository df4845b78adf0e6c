import math
import statistics
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxunlearn as ju
from jaxunlearn.audit.attacks.forgetting import _quality, _rule_epsilons, forgetting_score

RAMP = np.arange(8.0)[:, None]


def rule_epsilon(fpr, fnr):
    if fpr == 0 or fnr == 0:
        return 50 if fpr == fnr else 0
    return max([0] + [math.log(ratio) for ratio in ((1 - 1e-5 - fpr) / fnr, (1 - 1e-5 - fnr) / fpr) if ratio > 0])


def naive_epsilon(unlearned, retrained):
    """Every rule, one at a time. The values are multiples of 1/64, so the intervals are exact in whole numbers."""
    count = len(unlearned)
    positive, negative = unlearned, retrained
    if statistics.median(unlearned) < statistics.median(retrained):
        positive, negative = negative, positive
    ranges = [max(sample) - min(sample) for sample in (positive, negative)]
    if max(ranges) == 0:
        return 0 if unlearned == retrained else 50
    if min(ranges) / max(ranges) < 0.01:
        return 50
    errors, pooled = set(), positive + negative
    for threshold in np.linspace(min(pooled), max(pooled), math.ceil(100 * (max(pooled) - min(pooled)))):
        errors.add((sum(value >= threshold for value in negative), sum(value < threshold for value in positive)))

    if ranges[0] >= ranges[1]:
        positive, negative = negative, positive
    unit = 64 * 399
    positive, negative = (np.array([int(Fraction(value) * unit) for value in side]) for side in (positive, negative))
    around = np.arange(400) * (4 * unit // 399) - 2 * unit
    for right in positive.max() + around:
        lefts = (right - np.ptp(positive) + around)[:, None]
        false, true = (((lefts <= side) & (side <= right)).sum(axis=1) for side in (negative, positive))
        errors.update(zip(false.tolist(), (count - true).tolist(), strict=True))
    return max(rule_epsilon(false / count, missed / count) for false, missed in errors)


@st.composite
def samples(draw):
    count, step = draw(st.integers(3, 14)), draw(st.sampled_from([1 / 64, 1 / 8, 1 / 2, 1]))
    values = st.lists(st.integers(-6, 6), min_size=count, max_size=count)
    stretch, shift = draw(st.sampled_from([1, 1, 3])), draw(st.integers(-3, 3))
    pair = [(value * stretch + shift) * step for value in draw(values)], [value * step for value in draw(values)]
    return pair[:: draw(st.sampled_from([1, -1]))]


@given(samples())
def test_matches_trying_every_rule(pair):
    (epsilon,) = forgetting_score(*(np.array(side)[:, None] for side in pair)).epsilons
    assert epsilon == pytest.approx(naive_epsilon(*pair), abs=1e-9)


def test_matches_trying_every_rule_on_many_models():
    rng = np.random.default_rng(0)
    unlearned, retrained = np.round(64 * rng.normal(0, [[[0.3, 1, 4, 0.05]], [[1, 1, 1, 0.05]]], (2, 40, 4))) / 64
    expected = [naive_epsilon(*pair) for pair in zip(unlearned.T.tolist(), retrained.T.tolist(), strict=True)]
    np.testing.assert_allclose(forgetting_score(unlearned, retrained).epsilons, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("models", "false", "missed", "epsilon", "points"),
    [
        (20, 2, 4, 2.079429, 1 / 16),
        (20, 5, 5, 1.098599, 1 / 4),
        (20, 6, 6, 0.847284, 1 / 2),
        (20, 10, 10, 0, 1),
        (20, 0, 0, 50, 0),
        (20, 0, 6, 0, 1),
        (512, 1, 1, 6.236360, 2**-12),
    ],
)
def test_known_rules(models, false, missed, epsilon, points):
    found = _rule_epsilons(models)[false, models - missed]
    assert found == pytest.approx(epsilon, abs=1e-5)
    assert _quality(np.array([found]), models) == points


def test_known_shifts():
    shifts = np.array([[0, 1.5, 2.5, 20]])
    result = forgetting_score(RAMP + shifts, RAMP + 0 * shifts, retain_accuracy=(0.98, 1), holdout_accuracy=(0.76, 0.8))
    np.testing.assert_allclose(result.epsilons, [0, 1.098586, 1.386274, 50], atol=1e-5)
    assert (result.quality, result.ceiling, result.models) == (0.375, None, 8)
    assert result.score == pytest.approx(0.349125)


def test_no_points_from_the_last_bin_on():
    assert _quality(np.array([1.99, 2.0]), 8) == 1 / 16


def test_the_ceiling_uses_the_next_models_and_no_more():
    result = forgetting_score(RAMP, np.concatenate([RAMP, RAMP + 1.5, RAMP + 20]))
    assert (result.quality, result.ceiling, result.score) == (1, 1 / 4, None)
    assert forgetting_score(RAMP, np.concatenate([RAMP, RAMP[:7]])).ceiling is None


@pytest.mark.parametrize(
    ("unlearned", "retrained", "epsilon"),
    [
        (0 * RAMP + 3, RAMP, 50),
        (0.009 * RAMP + 2.97, RAMP, 50),
        (0 * RAMP, 0 * RAMP, 0),
        (0 * RAMP + 1, 0 * RAMP, 50),
        (1e-4 * RAMP, 1e-4 * RAMP + 1e-4, 0),
        (1e9 * (RAMP + 1.5), 1e9 * RAMP, 1.098586),
    ],
    ids=["deterministic", "nearly so", "equal constants", "different constants", "all discarded", "enormous range"],
)
def test_edge_cases(unlearned, retrained, epsilon):
    assert forgetting_score(unlearned, retrained).epsilons[0] == pytest.approx(epsilon, abs=1e-5)


@pytest.mark.parametrize(
    ("unlearned", "retrained", "settings", "message"),
    [
        (RAMP[:2], RAMP, {}, "fewer than 3"),
        (RAMP, RAMP[:5], {}, "at least its 8 models"),
        (RAMP, np.zeros((8, 2)), {}, "same 1 rows"),
        (RAMP[:, 0], RAMP, {}, r"shape \(8,\)"),
        (RAMP[:, :0], RAMP[:, :0], {}, "at least one row"),
        ([["a"]], RAMP, {}, "array of numbers"),
        (RAMP, np.where(RAMP == 5, np.nan, RAMP), {}, "NaN for models 5"),
        (RAMP - np.inf, RAMP, {}, "clip"),
        (RAMP * 1e300, RAMP, {}, "clip"),
        (RAMP, RAMP, {"retain_accuracy": (1, 1)}, "both"),
        (RAMP, RAMP, {"retain_accuracy": (1, 0), "holdout_accuracy": (1, 1)}, "retain_accuracy must"),
        (RAMP, RAMP, {"retain_accuracy": (1, 1), "holdout_accuracy": 0.9}, "holdout_accuracy must"),
    ],
)
def test_bad_input(unlearned, retrained, settings, message):
    with pytest.raises(ju.InputError, match=message):
        forgetting_score(unlearned, retrained, **settings)
