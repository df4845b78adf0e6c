"""The judge and the parts of a search that all families share."""

import math

import pytest

from jaxunlearn.training.judge import Check, judge
from jaxunlearn.training.search import Bisection, Budget

MET, MISSED, CLOSE = Check("a", 0.1, 0.2, 0.06), Check("a", 0.5, 0.2), Check("a", 0.1, 0.2, 0.07)
UNKNOWN = Check("a", math.nan, 0.2)


@pytest.mark.parametrize(
    ("targets", "budgets", "doubts", "status"),
    [
        ([MET, Check.that(True)], [Check("b", 0.2, 0.2)], [None], "ok"),
        ([MET], [MET], [None, "why"], "unchecked"),
        ([MET, CLOSE], [MET], [], "unchecked"),
        ([MET], [CLOSE], [], "unchecked"),
        ([MET, UNKNOWN], [MET], [], "unchecked"),
        ([MET], [Check.that(None)], [], "unchecked"),
        ([], [MET], [], "unchecked"),
        ([MET], [], [], "unchecked"),
        ([UNKNOWN, MISSED, MET], [MET], ["why"], "target_not_reached"),
        ([Check.that(False)], [], [], "target_not_reached"),
        ([MISSED], [MET, MISSED], [], "utility_lost"),
        ([MET], [Check("b", math.inf, 0.2)], [], "utility_lost"),
    ],
)
def test_only_what_was_measured_and_surely_met_is_ok(targets, budgets, doubts, status):
    verdict = judge(targets, budgets, doubts)
    assert verdict.status == status
    assert bool(verdict.note) == (status == "unchecked")


def test_the_worst_part_and_the_first_doubt_are_reported():
    verdict = judge([MISSED, Check("a", 0.6, 0.5), Check.that(True)], [Check("b", 0.0, 1.0)])
    assert verdict.figures == {"a": 0.5, "b": 0.0}
    assert judge([MET], [CLOSE], [None, "one", "two"]).note == {"note": "one"}


@pytest.mark.parametrize("needed", range(8))
def test_bisection_tries_the_weakest_strength_that_is_enough(needed):
    search, tried = Bisection(range(7)), []
    for strength in search:
        tried.append(strength)
        search.tell(too_weak=strength < needed)
    assert len(tried) == 3
    assert min(needed, 6) in tried


def test_a_budget_is_never_overdrawn():
    budget = Budget(10)
    assert [budget.take(6), budget.left, budget.take(6), budget.take(6), budget.spent] == [6, 4, 4, 0, 10]
