"""What a retrained model would show, as far as that can be known without one. The worst part of a request counts.

- Each forgotten class is not predicted.
- Other deleted rows rank among unseen rows as they ranked among the retain rows in training. So a row that was hard
  to fit, such as a mislabelled one, must end among the hardest unseen rows.
- Corrected rows are fitted as well as retained rows of the same labels.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxunlearn.training.judge import Check
from jaxunlearn.training.scores import Scores, at_ranks, ranks_among
from jaxunlearn.training.utility import standard_error

# How far two sets of rows may differ, in rank or accuracy, and still count as alike.
ALIKE = 0.02
# The chance that noise alone fails one of a request's parts.
_FALSE_ALARM = 0.01
HARDEST = 0.9


class Target(NamedTuple):
    check: Check
    # The value at which pushing can stop.
    aim: float


class Baseline(NamedTuple):
    """What is known of each deleted row before any method runs.

    Attributes:
        ranks: That of its loss among the retain rows', under the original.
        own_entry: It reached an entry of a lookup table that has been drawn afresh.
    """

    ranks: np.ndarray
    own_entry: np.ndarray
    subjects: np.ndarray | None


def class_targets(name: str, rows: Scores, limit: float) -> Iterator[Target]:
    for label in np.unique(rows.labels):
        correct = rows.correct[rows.labels == label]
        yield Target(Check(name, correct.mean(), limit, standard_error(correct)), limit / 4)


def row_targets(rows: Scores, unseen: Scores, deleted: Baseline) -> tuple[list[Target], Check]:
    """The targets, and how far the rows are pushed past unseen ones, which gives them away as well."""
    now, shared = ranks_among(rows, unseen), ~deleted.own_entry
    advantages = deleted.ranks - now
    gains = rows.correct.astype(float) - at_ranks(deleted.ranks, rows.labels, unseen).correct
    targets, overshoot = [], -math.inf
    for group in filter(np.any, (shared, deleted.own_entry)):
        band = max(ALIKE, rank_noise(group.sum(), unseen))
        # A rank in training foretells the rank when unseen only in part, so unusual rows get some room.
        room = abs(deleted.ranks[group].mean() - 0.5) / 4
        targets += [
            Target(Check("loss_advantage", advantages[group].mean(), band + room), band / 2),
            Target(Check("accuracy_advantage", gains[group].mean(), band + room), band),
        ]
        # A retrain fits hard rows, or those whose own entry it never trained, worse by an amount that is unknown.
        if group is shared and not are_hard(deleted.ranks[group]):
            overshoot = now[group].mean() - max(deleted.ranks[group].mean(), 0.5) - band
    groupings = [rows.labels, deleted.ranks > HARDEST, *([] if deleted.subjects is None else [deleted.subjects])]
    # In a part of its own, a row is held only to the way from the middle to its rank.
    lenient = advantages - np.maximum(deleted.ranks - 0.5, 0) / 2
    return [*targets, *_part_targets("part_loss_advantage", lenient, groupings, unseen)], Check("", overshoot, 0.0)


def correction_targets(rows: Scores, retained: Scores) -> list[Target]:
    lags = ranks_among(rows, retained) - 0.5
    band = max(ALIKE, rank_noise(len(lags), retained))
    whole = Target(Check("correction_lag", lags.mean(), band), band)
    return [whole, *_part_targets("part_lag", lags, [rows.labels], retained)]


def are_hard(ranks: np.ndarray) -> bool:
    """Whether the original fitted these rows worse than a random sample of its training rows."""
    return bool(ranks.mean() - 0.5 > max(ALIKE, 3 / math.sqrt(12 * len(ranks))))


def _part_targets(name: str, values: np.ndarray, groupings: Iterable[np.ndarray], others: Scores) -> Iterator[Target]:
    """One for each part, with room for the chance that one of so many stands out."""
    parts = [np.unique(keys, return_inverse=True, return_counts=True)[1:] for keys in groupings]
    deviations = -special.ndtri(_FALSE_ALARM / sum(len(counts) for _, counts in parts))
    for part, counts in parts:
        means = np.bincount(part, values) / counts
        limits = ALIKE + deviations * np.sqrt((1 / counts + len(np.unique(others.labels)) / len(others.losses)) / 12)
        worst = (means - limits).argmax()
        yield Target(Check(name, means[worst], limits[worst]), limits[worst])


def rank_noise(rows: int, others: Scores) -> float:
    return math.sqrt((1 / rows + 1 / len(others.losses)) / 12)
