"""The statistics under the verdict, against values worked by hand and SciPy's tests."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

from jaxunlearn.audit import evaluate_scores
from jaxunlearn.audit.reporting.figures import Check, Figure, Share
from jaxunlearn.audit.scoring.rows import Roles
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict.checks import Evidence, aucs, judged, row_errors, to_references
from jaxunlearn.audit.verdict.classes import unmoved
from jaxunlearn.audit.verdict.decision import decide
from jaxunlearn.audit.verdict.membership import Attacked, _left_out

REFERENCES = [-1.0, 0.0, 1.0]


def evidence(unlearned, original=1e3, **fields):
    given = {"name": "loss", "title": "it", "part": "rows", "errors": [0, 0], "margin": 0.1} | fields
    return Evidence(values=np.array([unlearned, original, *REFERENCES]), **given)


def test_a_gap_must_stand_out_against_both_the_references_and_the_rows():
    expected = stats.ttest_ind([5.0], REFERENCES, alternative="greater").pvalue
    assert evidence(5).p_value(0) == pytest.approx(expected)
    assert evidence(-5).p_value(0) > 0.95
    assert evidence(-5, below="over_forgotten").p_value(0) == pytest.approx(expected)
    assert evidence(-5, above=None, below="utility_lost").p_value(0) == pytest.approx(expected)
    assert evidence(5, errors=[10, 0]).p_value(0) == pytest.approx(stats.t.sf(0.5, 30))
    # An error over rows that bears out the spread counts as three more references.
    spread = np.sqrt(4 / 3)
    assert evidence(5, errors=[spread, 0]).p_value(0) == pytest.approx(stats.t.sf(5 / spread, 5))


def test_a_failure_needs_the_margin_and_its_share_of_alpha():
    def failures(*items, alpha=0.05):
        return [check.failure for check in judged(items, alpha)]

    assert failures(evidence(5)) == ["leak"]  # p = 0.0247
    assert failures(evidence(5, margin=5.1)) == [None]
    assert failures(evidence(5), evidence(0)) == ["leak", None]
    assert failures(evidence(5), evidence(0, below="over_forgotten")) == [None, None]
    assert failures(evidence(-5, below="over_forgotten")) == ["over_forgotten"]


def test_a_check_with_no_direction_is_read_by_the_others():
    blind, pushed = evidence(50, directed=False), evidence(-50, below="over_forgotten")
    wrecked = evidence(-50, part="utility", above=None, below="utility_lost")
    cases = [], [pushed], [pushed, wrecked], [wrecked, evidence(50)]
    found = [judged([blind, *others], 0.05)[0].failure for others in cases]
    assert found == ["leak", "over_forgotten", "utility_lost", "leak"]


@pytest.mark.parametrize(
    ("unlearned", "original", "control"),
    [(0, 50, (True, True)), (49, 50, (True, False)), (0, 1, (False, False)), (0, -50, (False, False))],
)
def test_the_control_is_an_original_that_leaks_and_that_the_model_has_left(unlearned, original, control):
    (check,) = judged([evidence(unlearned, original, below="over_forgotten")], 0.05)
    assert (check.detects_original, check.below_original) == control


def test_errors_over_rows_are_those_of_paired_differences():
    first, second = np.random.default_rng(0).normal(size=(2, 4, 20))
    errors = [stats.sem(side[:2] - side[2:].mean(axis=0), axis=1) for side in (first, second)]
    np.testing.assert_allclose(row_errors(first, second), np.hypot(*errors))
    np.testing.assert_allclose(aucs(first, second)[0], stats.mannwhitneyu(first, second, axis=1).statistic / 400)


def test_a_reference_is_measured_against_the_others_only():
    values = np.array([0.0, 10, 1, 2, 6])
    assert to_references(values, lambda reference, model: reference - model).tolist() == [3, -7, 3, 1.5, -4.5]
    assert _left_out(lambda own, others: others.mean() - own, values).tolist() == [3, -7, 3, 1.5, -4.5]


def test_the_tail_counts_the_rows_above_all_but_one_in_a_hundred():
    holdout = np.tile(np.arange(200.0), (4, 1))
    forget = np.array([[197.5, 198.5, 0, 0], [500, 500, 500, 0], [197, 0, 0, 0], [0, 0, 0, 0]])
    assert dataclasses.astuple(Attacked(forget, holdout).tail("lira_offline").shown)[:3] == (0.5, 0.75, 0)


@pytest.mark.parametrize(("ours", "theirs", "failure"), [(1e-4, 0.5, "leak"), (1e-2, 0.5, None), (0, 1e-5, None)])
def test_what_retraining_moves_must_move(ours, theirs, failure):
    assert unmoved("output_change", "it", np.array([ours, 0, theirs, 20]), "class 1").failure == failure


def test_a_model_that_names_only_the_commonest_class_has_lost_its_utility(verdict_only):
    y = np.repeat([0, 1], [1970, 30])
    right, blank = np.eye(2)[y], np.eye(2)[0 * y]
    original, unlearned, *references = ((right, each) for each in (right, blank, 2 * right, 3 * right))
    report = evaluate_scores(original, unlearned, references=references, labels=(y, y))
    checks = {check.name: (check.figure.unlearned, check.failure) for check in report.checks}
    assert checks["holdout_accuracy"] == (pytest.approx(0.985), None)
    assert checks["balanced_accuracy"] == (pytest.approx(0.5), "utility_lost")


LITTLE = Share(0, -0.1, 0.1, "loss", "the loss attack")
CONTROL = Check("loss", "the loss attack", "rows", Figure(0.5, 0.9, 0.5, 0.01), None, 0.5, True, True, share=LITTLE)
USEFUL = Check("holdout_accuracy", "the accuracy", "utility", Figure(0.9, 0.9, 0.9, 0.0), None, 0.5)


@pytest.mark.parametrize(
    ("control", "useful", "verdict"),
    [
        ({}, {}, "no_leak_detected"),
        ({"detects_original": False}, {}, "inconclusive"),
        ({"share": dataclasses.replace(LITTLE, high=0.5)}, {}, "inconclusive"),
        ({"share": None}, {}, "inconclusive"),
        ({}, {"figure": Figure(0.87, 0.9, 0.9, 0.0)}, "inconclusive"),
        ({}, {"figure": Figure(0.87, 0.9, 0.9, 0.01)}, "no_leak_detected"),
        ({}, {"name": "holdout_loss", "figure": Figure(1.2, 1, 1, 0)}, "inconclusive"),
        ({}, {"name": "other"}, "inconclusive"),
        ({"failure": "leak"}, {"failure": "utility_lost"}, "leak"),
        ({"failure": "over_forgotten"}, {"failure": "utility_lost"}, "utility_lost"),
    ],
)
def test_a_pass_needs_a_control_and_the_utility(control, useful, verdict):
    roles = Roles(np.arange(50), np.ones(50, bool), 100, None, (), {})
    checks = [dataclasses.replace(CONTROL, **control), dataclasses.replace(USEFUL, **useful)]
    assert decide(checks, [], roles, 8, Settings(), None, tied=False).verdict == verdict


@pytest.mark.parametrize(("steps", "verdict"), [(22, "inconclusive"), (44, "no_leak_detected")])
def test_a_class_that_is_relearnt_twice_as_soon_never_passes(steps, verdict):
    roles = Roles(np.arange(50), np.ones(50, bool), 100, None, (), {})
    relearning = Check("relearn_steps", "relearning", "classes", Figure(steps, 0, 59, 21), None, subset="class 0")
    assert decide([CONTROL, USEFUL, relearning], [], roles, 8, Settings(), None, tied=False).verdict == verdict
