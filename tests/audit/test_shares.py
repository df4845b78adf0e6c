"""The share of the signal that is left, on simulated scores in which it is known."""

import re

import numpy as np
import pytest
from scipy import stats

import jaxunlearn as ju
from jaxunlearn.audit.reporting.figures import Check, Figure, Share
from jaxunlearn.audit.scoring.rows import Subset
from jaxunlearn.audit.verdict.checks import Evidence, row_errors
from jaxunlearn.audit.verdict.settling import what_would_settle
from jaxunlearn.audit.verdict.shares import deciding, share_left

pytestmark = pytest.mark.usefixtures("verdict_only")


def means(rows):
    return Evidence("mean", "it", "rows", rows.mean(axis=1), row_errors(rows), 0, sides=[rows])


def test_with_no_noise_between_retrains_each_end_is_where_a_paired_t_test_turns():
    rng = np.random.default_rng(0)
    original = rng.normal(3, 2, 25)
    unlearned = 0.3 * original + rng.normal(size=25)
    share = share_left(means(np.stack([unlearned, original, np.zeros(25), np.zeros(25)])))
    assert share.value == pytest.approx(unlearned.mean() / original.mean())
    for end, side in ((share.low, "greater"), (share.high, "less")):
        assert stats.ttest_rel(unlearned, end * original, alternative=side).pvalue == pytest.approx(0.05)


@pytest.mark.parametrize(("shared", "uneven"), [(0, 0), (0.3, 0), (0, 3), (0.2, 2)])
def test_the_interval_holds_the_true_share_whichever_noise_is_the_larger(shared, uneven):
    rng, misses = np.random.default_rng(0), np.zeros(2)
    for _ in range(400):
        rows = rng.normal(size=100) + rng.normal(size=(10, 100)) + shared * rng.normal(size=(10, 1))
        rows[:2] += [[1.5], [3]] + uneven * rng.normal(size=(2, 100))
        share = share_left(means(rows))
        misses += share.high < 0.5, share.low > 0.5
    assert (misses > 4).all()
    assert (misses < 32).all()


def test_a_share_has_no_bounds_with_one_reference_or_an_original_like_the_references():
    rows = np.random.default_rng(0).normal(size=(6, 50))
    assert share_left(means(rows - rows.mean(axis=1, keepdims=True))) is None
    rows[1] += 5
    assert share_left(means(rows[:3])) is None
    assert share_left(means(rows)).high < 0.2


@pytest.mark.parametrize(
    ("sharp", "blunt", "decides"),
    [
        ((0, -0.1, 0.1), (0.2, -0.2, 0.6), "sharp"),
        ((0, -0.1, 0.1), (0.3, 0.1, 0.6), "blunt"),
        ((0, -0.1, 0.1), (0.5, -0.1, 1.2), "blunt"),
        ((0.3, 0, 0.6), (0, -0.4, 0.4), "sharp"),
    ],
)
def test_the_sharpest_check_decides_unless_another_shows_signal_that_could_be_half(sharp, blunt, decides):
    checks = [
        Check(name, name, "rows", Figure(0, 1), None, share=Share(*share, name, name), sharpness=sharpness)
        for name, share, sharpness in (("blunt", blunt, 2), ("sharp", sharp, 5))
    ]
    assert deciding(checks).name == decides


def audit(seed, *, rows, boost, kept=0.0, references=8, shared=0.0, holdout=400, hidden=False, pushed=0.0):
    """The original fits every forget row better by `boost`, and the audited model a share `kept` of them."""
    rng = np.random.default_rng(seed)
    hardness = rng.normal(2, 3, rows + holdout)

    def signals(share):
        signal = hardness + rng.normal(size=len(hardness))
        signal[: round(share * rows)] += boost
        signal[:rows] += shared * rng.normal()
        return signal

    original, unlearned, *others = map(signals, [1, kept] + [0] * references)
    unlearned[:rows] -= pushed * boost
    if hidden:
        # The losses of an honest retrain, handed out in the order of the model's own.
        unlearned[:rows] = np.sort(signals(0)[:rows])[unlearned[:rows].argsort().argsort()]
    original, unlearned, *others = (np.split(np.logaddexp(0, -each), [rows]) for each in (original, unlearned, *others))
    return ju.audit.evaluate_scores(original, unlearned, references=others)


def test_half_of_the_rows_kept_is_reported_as_half():
    report = audit(0, rows=1000, boost=3, kept=0.5)
    share = report.signal_left
    figure = next(check.figure for check in report.checks if check.name == share.attack)
    gaps = figure.unlearned - figure.references, figure.original - figure.references
    assert share.value == pytest.approx(gaps[0] / gaps[1])
    assert 0.4 < share.low < 0.5 < share.high < 0.6
    assert report.verdict == "leak"
    assert f"{share.value:.0%} of the original's signal is left" in report.findings[-1]


def test_where_the_data_is_too_thin_to_find_half_it_does_not_pass_either():
    verdicts = [audit(seed, rows=30, boost=1, kept=0.5).verdict for seed in range(60)]
    assert verdicts.count("inconclusive") >= 25
    assert verdicts.count("no_leak_detected") <= 4


def test_hiding_from_the_loss_attack_does_not_pass():
    for seed in range(10):
        report = audit(seed, rows=300, boost=5, kept=0.5, hidden=True)
        assert next(check.share.value for check in report.checks if check.name == "loss") < 0.1
        assert report.verdict != "no_leak_detected"


def test_a_model_that_may_be_far_past_a_retrain_is_in_doubt_though_no_check_fails():
    reports = [audit(seed, rows=60, boost=1, pushed=0.5) for seed in range(40)]
    doubted = [report for report in reports if "pushed past a retrain, which can mask" in report.findings[0]]
    assert len(doubted) >= 5
    assert all(report.verdict == "inconclusive" and report.signal_left.high < 0.5 for report in doubted)


def test_the_rows_that_the_advice_asks_for_settle_it():
    then = []
    for seed in range(30):
        report = audit(seed, rows=20, boost=1)
        if asked := re.search(r"About (\d+) such rows should, with (\d+) holdout", " ".join(report.advice)):
            assert report.verdict == "inconclusive"
            then.append(audit(100 + seed, rows=int(asked[1]), boost=1, holdout=int(asked[2])).verdict)
    assert len(then) >= 10
    assert then.count("no_leak_detected") >= 0.75 * len(then)


def test_the_references_that_the_advice_asks_for_settle_it():
    then, given = [], {"rows": 100, "boost": 1.2, "shared": 0.1}
    for seed in range(40):
        report = audit(seed, references=2, **given)
        if asked := re.match(r"(\d+) references should", report.advice[0]):
            then.append(audit(seed, references=int(asked[1]), **given).verdict)
    assert len(then) >= 5
    assert then.count("no_leak_detected") >= 0.75 * len(then)


def test_no_number_is_promised_where_retrains_differ_too_much():
    rows = np.random.default_rng(0).normal(size=(10, 300)) + np.c_[[0, 3, *[-1, 1] * 4]]
    subset = Subset("rows", "the rows", np.ones(300, bool), required=True)
    assert what_would_settle([means(rows)], subset, 8, 1000).startswith("No number of references, nor 100 times")


def test_one_reference_cannot_pass():
    report = audit(0, rows=300, boost=5, references=1)
    assert (report.verdict, report.signal_left) == ("inconclusive", None)
    assert "count=8" in report.advice[0]
    assert "signal_left" in report.not_computed
