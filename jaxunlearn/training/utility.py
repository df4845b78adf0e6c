"""What a network has lost beside the original, on the same rows."""

import math

import numpy as np

from jaxunlearn.training.judge import Check
from jaxunlearn.training.scores import Scores

MAX_DROP, MAX_LOSS_INCREASE = 0.02, 0.1
# The accuracy that one remaining class may surely lose, however little the mean shows it.
_CLASS_DROP = 0.25
CLASS_HARMED = "One of the remaining classes has lost far more accuracy than the mean shows."
UNMEASURED = (
    "The rows are gone, but a short training may cost accuracy. It takes validation rows, of all the classes that "
    "remain, to show that it did not."
)


def standard_error(values: np.ndarray) -> float:
    return float(values.std() / math.sqrt(len(values)))


def utility_lost(before: Scores, now: Scores, max_drop: float, max_loss_increase: float, *, classifies: bool) -> Check:
    """The accuracy, or relative loss, that was lost. With no rows it is 0 and has no name."""
    if not len(now.losses):
        return Check("", 0.0, 1.0)
    if classifies:
        name, budget, changes = "accuracy_drop", max_drop, before.correct.astype(float) - now.correct
    else:
        name, budget = "loss_increase", max_loss_increase
        changes = (now.losses - before.losses) / max(abs(before.losses.mean()), 1e-12)
    if not (np.isfinite(now.losses).all() and np.isfinite(changes).all()):
        return Check(name, math.inf, budget)
    # A few rows that all stay the same do not make the figure certain.
    return Check(name, float(changes.mean()), budget, max(standard_error(changes), 1 / len(changes)))


def harms_a_class(before: Scores, now: Scores, max_drop: float) -> bool:
    _, label, counts = np.unique(now.labels, return_inverse=True, return_counts=True)
    drops = np.bincount(label, before.correct.astype(float) - now.correct) / counts
    return bool((drops - 1 / np.sqrt(counts) > max(_CLASS_DROP, max_drop)).any())


def covers(sample: np.ndarray, labels: np.ndarray) -> bool:
    """Whether rows with the first labels can speak for rows with the second."""
    # A fair sample misses about as large a share of the rows' labels as it holds labels just once.
    seen, counts = np.unique(sample, return_counts=True)
    return bool(np.isin(labels, seen, invert=True).mean() <= (counts == 1).sum() / counts.sum() + 0.05)
