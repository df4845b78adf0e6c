import numpy as np
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.metrics import roc_auc_score, roc_curve

import jaxunlearn as ju

TIED = st.lists(st.integers(-5, 5), min_size=2, max_size=150)


def test_known_signals():
    assert ju.audit.logit_confidence([[2, 1, 0]], [0]) == pytest.approx(0.686738, abs=1e-6)
    assert ju.audit.logit_confidence(np.log([[0.05, 0.9, 0.05]]), [1]) == pytest.approx(2.197225, abs=1e-6)
    # In float32 or float64 this row's probability is exactly 1.
    assert ju.audit.logit_confidence(np.float32([[[60, 0]], [[0, 60]]]), [0]).tolist() == [[60], [-60]]


def test_known_lira_scores():
    outs = np.array([[-1.0], [0.0], [1.0]])
    assert special.expit(ju.audit.lira([1.5], outs, outs + 2)) == pytest.approx(0.731059, abs=1e-6)
    assert stats.norm.cdf(ju.audit.lira([1.0], outs)) == pytest.approx(0.841345, abs=1e-6)


def test_lira_is_a_ratio_of_densities_over_the_models_on_each_side():
    fitted = np.array([[1.0], [3.0], [5.0], [-0.5], [0.0], [0.5]])
    member = np.arange(6)[:, None] < 3
    found = ju.audit.lira([2.0], np.where(member, np.nan, fitted), np.where(member, fitted, np.nan))
    assert found == pytest.approx(stats.norm.logpdf(2, 3, 2) - stats.norm.logpdf(2, 0, 0.5))


def test_lira_pools_the_spread_around_each_row_not_between_rows():
    outs = np.array([[-1.0, 99.0], [0.0, 100.0], [1.0, 101.0]])
    assert_allclose(ju.audit.lira([2.0, 98.0], outs), [2, -2])


def test_lira_blends_a_rows_own_variance_with_that_of_all_rows():
    # Variances of 1 and 9, each from two degrees of freedom, and their mean of 5 counted sixteen times.
    outs = np.array([[-1.0, -3.0], [0.0, 0.0], [1.0, 3.0]])
    assert_allclose(ju.audit.lira([1.0, 1.0], outs) ** -2, [82 / 18, 98 / 18])


def test_lira_takes_rounding_for_no_difference():
    outs = np.array([[0.0, 2.0]] * 3)
    assert ju.audit.lira(outs[0] + 1e-7, outs).tolist() == [0, 0]


def test_in_rmia_a_row_does_not_outdo_its_equal():
    assert ju.audit.rmia([1.0], [[0.0]], [0.0, 1.0], [[0.0, 0.0]]).tolist() == [0.5]


def test_rmia_equals_its_definition():
    rng = np.random.default_rng(0)
    signals, outs = rng.normal(size=50), rng.normal(size=(3, 50))
    ratio = special.expit(signals) / ((1.4 * special.expit(outs).mean(axis=0) + 0.6) / 2)
    expected = [np.mean([x / z > 1.2 for z in ratio[20:]]) for x in ratio[:20]]
    assert_allclose(ju.audit.rmia(signals[:20], outs[:, :20], signals[20:], outs[:, 20:], a=0.4, gamma=1.2), expected)


@given(TIED, TIED)
def test_auc_and_roc_match_scikit_learn_with_ties(forget, holdout):
    found, members = ju.audit.separation(forget, holdout), np.repeat([1, 0], [len(forget), len(holdout)])
    fpr, tpr, _ = roc_curve(members, forget + holdout, drop_intermediate=False)
    assert found.auc.value == pytest.approx(roc_auc_score(members, forget + holdout))
    assert_allclose(found.roc, np.column_stack([fpr, tpr]))
    for rate, estimate in found.tpr.items():
        assert (estimate is None) == (len(holdout) < 1 / rate)
        if estimate:
            assert estimate.value == pytest.approx(tpr[fpr <= rate + 1e-12].max())
            assert estimate.low <= estimate.value <= estimate.high


def test_the_intervals_are_delongs_and_clopper_and_pearsons():
    rng = np.random.default_rng(0)
    forget, holdout = rng.normal(1, 1, 200), rng.normal(0, 1, 200)
    wins, auc = forget[:, None] > holdout, ju.audit.separation(forget, holdout).auc
    error = np.hypot(stats.sem(wins.mean(axis=0)), stats.sem(wins.mean(axis=1)))
    assert (auc.low, auc.high) == pytest.approx(stats.norm.interval(0.95, wins.mean(), error))
    # With the holdout rows all tied, the threshold is certain.
    tpr = ju.audit.separation([1] * 7 + [-1] * 13, np.zeros(100)).tpr[0.1]
    assert (tpr.low, tpr.high) == pytest.approx(stats.binomtest(7, 20).proportion_ci())
    assert ju.audit.separation([1] * 4, [0] * 50).auc.low == 0.75


def test_a_long_curve_keeps_its_ends_and_its_first_points():
    curve = ju.audit.separation(np.arange(1000) + 0.5, np.arange(1000)).roc
    assert (curve[:3], curve[-1], len(curve) <= 301) == ([(0, 0), (0, 0.001), (0.001, 0.001)], (1, 1), True)


def test_the_intervals_cover_the_truth():
    rng = np.random.default_rng(0)
    found = [ju.audit.separation(rng.normal(1, 1, 100), rng.normal(0, 1, 300)) for _ in range(200)]
    auc, tpr = stats.norm.cdf(2**-0.5), stats.norm.sf(stats.norm.isf(0.01) - 1)
    assert 180 <= sum(each.auc.low <= auc <= each.auc.high for each in found) < 200
    assert sum(each.tpr[0.01].low <= tpr <= each.tpr[0.01].high for each in found) >= 190


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ju.audit.lira([1.0, 2.0], [1.0, 2.0]), r"shape \(models, 2\)"),
        (lambda: ju.audit.lira([np.nan], [[1.0]]), "finite"),
        (lambda: ju.audit.lira([1.0], [[np.nan]]), "at least one model"),
        (lambda: ju.audit.separation([1, np.nan], [1, 2]), "no NaN"),
        (lambda: ju.audit.logit_confidence([[1, 2]], [2]), "0 to 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ju.InputError, match=message):
        call()
