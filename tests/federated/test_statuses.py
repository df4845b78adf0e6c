"""What is measured of a candidate, and the status that follows, on figures worked out by hand."""

import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.federated.methods.class_pruning import _judged
from jaxunlearn.federated.methods.evaluation import Evaluator, Metrics

PASSING = Metrics(class_accuracy=0.01, accuracy=0.9, drop=0.02, on_clients=True)


def verdict(changed=True, stale=False, **metrics):
    return _judged(ju.federated.ClassPruning(), PASSING._replace(**metrics), changed=changed, stale=stale)


@pytest.mark.parametrize(
    ("figures", "status", "note"),
    [
        ({}, "unchecked", "may relearn them"),
        ({"class_accuracy": 0.011}, "target_not_reached", ""),
        ({"class_accuracy": 0.011, "drop": 0.021}, "utility_lost", ""),
        ({"changed": False}, "target_not_reached", ""),
        ({"changed": False, "drop": 0.5}, "target_not_reached", ""),
        ({"stale": True}, "unchecked", "not renewed"),
    ],
)
def test_pruning_that_meets_every_figure_is_still_unchecked(figures, status, note):
    found = verdict(**figures)
    assert found.status == status
    assert note in found.note.get("note", "")


def test_the_worst_forgotten_class_counts_and_a_rare_remaining_one_is_not_lost():
    def report(*correct):
        return ju.federated.Statistics("a", np.array([100, 100, 1000, 10]), np.array(correct), {}, None)

    before, now = report(100, 100, 1000, 10), report(0, 2, 1000, 0)
    evaluator = Evaluator(None, (0, 1), before, None, {}, {})
    metrics = evaluator._compared({"a": before}, {"a": now})
    # Over the rows the drop is only 10 in 1,010. Over the classes, each is let off one row.
    assert metrics[:3] == pytest.approx((0.02, 1000 / 1010, (0.9 - 0.001) / 2))
