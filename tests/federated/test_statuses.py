"""What is measured of a candidate, and the status that follows, on figures worked out by hand."""

import math

import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.federated.methods.class_pruning import _judged
from jaxunlearn.federated.methods.evaluation import Evaluator, Metrics

PASSING = Metrics(class_accuracy=0.01, accuracy=0.9, drop=0.02, rows=50, on_clients=True, recovered=0.5)


def verdict(learnt=0.9, doubt=None, changed=True, **metrics):
    method = ju.federated.ClassPruning()
    return _judged(method, PASSING._replace(**metrics), np.array([1, learnt]), [doubt], changed=changed)


@pytest.mark.parametrize(
    ("figures", "status", "note"),
    [
        ({}, "ok", ""),
        ({"class_accuracy": 0.011}, "target_not_reached", ""),
        ({"class_accuracy": 0.011, "drop": 0.021}, "utility_lost", ""),
        ({"changed": False}, "target_not_reached", ""),
        ({"changed": False, "drop": 0.5}, "target_not_reached", ""),
        ({"recovered": 0.51}, "unchecked", "only be hidden"),
        ({"recovered": math.nan}, "unchecked", "not measured"),
        ({"class_accuracy": math.nan}, "unchecked", "not measured"),
        ({"rows": 49}, "unchecked", "Too few rows"),
        ({"learnt": 0.01}, "unchecked", "did not know"),
        ({"doubt": "Why not."}, "unchecked", "Why not."),
    ],
)
def test_ok_takes_every_figure(figures, status, note):
    found = verdict(**figures)
    assert found.status == status
    assert note in found.note.get("note", "")


def test_the_worst_forgotten_class_counts_and_a_rare_remaining_one_is_not_lost():
    def report(*correct):
        return ju.federated.Statistics("a", np.array([100, 100, 1000, 10]), np.array(correct), {}, None)

    before, now = report(100, 100, 1000, 10), report(0, 2, 1000, 0)
    evaluator = Evaluator(None, (0, 1), before, None, None, {}, {})
    metrics = evaluator._compared({"a": before}, {"a": now})
    # Over the rows the drop is only 10 in 1,010. Over the classes, each is let off one row.
    assert metrics[:4] == pytest.approx((0.02, 1000 / 1010, (0.9 - 0.001) / 2, 1010))
