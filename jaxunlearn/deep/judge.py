"""Measures a candidate against the target and the utility budget.

The target is what a retrained model would show, as far as that can be known without one:

- A forgotten class is not predicted.
- Other deleted rows are fitted no better, and no worse, than unseen rows of the same labels.
- Corrected rows are fitted as well as retained rows of the same labels.
"""

import dataclasses
import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxunlearn.core import batches
from jaxunlearn.core.dataset import Dataset
from jaxunlearn.core.method import Status
from jaxunlearn.core.model import CHUNK_ROWS, Model
from jaxunlearn.core.ranks import placements
from jaxunlearn.core.scoring import scored_chunks
from jaxunlearn.deep.probes import Probes

# A figure counts as met only if it clears its limit by this many standard errors.
_CONFIDENCE = 1.5
# How far two sets of rows may differ, in AUC or accuracy, and still count as alike.
_ALIKE = 0.02


class Goal(NamedTuple):
    max_class_accuracy: float
    max_drop: float
    max_loss_increase: float


class Scores(NamedTuple):
    losses: np.ndarray
    # All false, with labels of zero, unless the model is a classifier.
    correct: np.ndarray
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class Reading:
    """
    Attributes:
        shortfall: How far the worst part of the target is missed; zero or less if none is.
        forgotten: The target is met with room to spare, so that pushing can stop.
        overshot: Deleted rows are now fitted worse than unseen ones, which gives them away as well.
        cost: The utility lost, as a share of the budget; at most 1 if the budget is kept.
        lost: The same as accuracy or relative loss.
        loss: The mean loss on the utility rows plus that on corrected rows.
    """

    status: Status
    shortfall: float
    forgotten: bool
    overshot: bool
    cost: float
    surely_kept: bool
    lost: float
    loss: float
    figures: dict[str, Any]

    @property
    def kept(self) -> bool:
        return self.cost <= 1

    @property
    def done(self) -> bool:
        return self.forgotten and not self.overshot and self.surely_kept


class _Check(NamedTuple):
    name: str
    value: float
    limit: float
    aim: float
    error: float = 0.0


class Judge:
    def __init__(self, original: Model, probes: Probes, goal: Goal, *, classifies: bool, covered: bool) -> None:
        """`covered` is false if the request has a part that no probe speaks for."""
        self._original, self._probes, self._goal = original, probes, goal
        self._classifies, self._covered = classifies, covered

    @property
    def has_utility_rows(self) -> bool:
        return len(self._probes.utility) > 0

    @property
    def has_target(self) -> bool:
        """Whether there is a point at which to stop removing rows."""
        return bool(len(self._probes.class_forget) or (len(self._probes.deleted) and len(self._probes.unseen)))

    def read(self, model: Model) -> Reading:
        scores = self._scores(model, self._probes)
        checks, overshoot, telling = self._checks(scores)
        lost, error, budget = self._utility(scores["utility"])
        shortfall = max([overshoot, *(check.value - check.limit for check in checks)])
        surely_kept = lost + _CONFIDENCE * error <= budget
        sure = surely_kept and all(check.value + _CONFIDENCE * check.error <= check.limit for check in checks)
        status: Status = "unchecked"
        if not lost <= budget:
            status = "utility_lost"
        elif shortfall > 0:
            status = "target_not_reached"
        elif sure and telling and self._covered:
            status = "ok"
        figures = {check.name: float(check.value) for check in checks}
        if self.has_utility_rows:
            figures["accuracy_drop" if self._classifies else "loss_increase"] = lost
        return Reading(
            status=status,
            shortfall=shortfall,
            forgotten=all(check.value <= check.aim for check in checks),
            overshot=overshoot > 0,
            cost=lost / max(budget, 1e-9),
            surely_kept=surely_kept,
            lost=lost,
            loss=sum(
                float(scores[name].losses.mean()) for name in ("utility", "corrected") if len(scores[name].losses)
            ),
            figures=figures,
        )

    @cached_property
    def _before(self) -> dict[str, Scores]:
        class_forget = self._probes.class_forget
        return self._scores(
            self._original, self._probes._replace(class_forget=class_forget[:CHUNK_ROWS], class_unseen=class_forget[:0])
        )

    def _scores(self, model: Model, probes: Probes) -> dict[str, Scores]:
        distinct = {id(rows): rows for rows in probes}
        scored = {key: score(model, rows, classifies=self._classifies) for key, rows in distinct.items()}
        return {name: scored[id(rows)] for name, rows in probes._asdict().items()}

    def _checks(self, scores: dict[str, Scores]) -> tuple[list[_Check], float, bool]:
        """The parts of the target; how far deleted rows overshoot; and whether passing means anything.

        It means nothing if the original model passes too and the test is blind or coarse.
        """
        checks, overshoot, telling, limit = [], -math.inf, True, self._goal.max_class_accuracy
        for name, figure in (("class_forget", "class_accuracy"), ("class_unseen", "unseen_class_accuracy")):
            if len(correct := scores[name].correct):
                checks.append(_Check(figure, correct.mean(), limit, limit / 4, _standard_error(correct)))
        if len(scores["class_forget"].correct):
            telling = bool(self._before["class_forget"].correct.mean() > limit)
        if len(scores["deleted"].losses) and len(scores["unseen"].losses):
            auc, accuracy, noise = _advantage(scores["deleted"], scores["unseen"])
            band = max(_ALIKE, noise)
            checks += [
                _Check("loss_advantage", auc, band, band / 2),
                _Check("accuracy_advantage", accuracy, band, band),
            ]
            # Rows that were unusually hard from the start are not held against the method.
            first = _advantage(self._before["deleted"], self._before["unseen"])[0]
            overshoot = min(first, 0) - band - auc
            comparable = np.isin(scores["deleted"].labels, scores["unseen"].labels).mean() > 0.5
            telling &= bool(comparable) and (noise <= 2 * _ALIKE or first > band + noise)
        if len(scores["corrected"].losses) and len(scores["retained"].losses):
            auc, _, noise = _advantage(scores["corrected"], scores["retained"])
            band = max(_ALIKE, noise)
            checks.append(_Check("correction_lag", -auc, band, band))
            telling &= -_advantage(self._before["corrected"], self._before["retained"])[0] > band + 2 * noise
        return checks, overshoot, telling

    def _utility(self, now: Scores) -> tuple[float, float, float]:
        """What was lost, its standard error, and the budget."""
        if not self.has_utility_rows:
            return 0.0, 0.0, 1.0
        before = self._before["utility"]
        budget = self._goal.max_drop if self._classifies else self._goal.max_loss_increase
        if not np.isfinite(now.losses).all():
            return math.inf, 0.0, budget
        if self._classifies:
            changes = before.correct.astype(float) - now.correct
        else:
            changes = (now.losses - before.losses) / max(abs(before.losses.mean()), 1e-12)
        # A few rows that all stay the same do not make the figure certain.
        return float(changes.mean()), max(_standard_error(changes), 1 / len(changes)), budget


def score(model: Model, data: Dataset, *, classifies: bool) -> Scores:
    if not len(data):
        return Scores(np.zeros(0), np.zeros(0, bool), np.zeros(0, int))
    parts = [
        (losses.astype(np.float64), outputs.argmax(axis=1) if classifies else np.full(len(losses), -1))
        for outputs, losses in scored_chunks(model, data)
    ]
    losses, predictions = batches.concatenate(parts)
    labels = model._targets(data) if classifies else np.zeros(len(data), int)
    return Scores(losses, predictions == labels, labels)


def _advantage(rows: Scores, others: Scores) -> tuple[float, float, float]:
    """How much better `rows` are fitted than `others` of the same labels: in AUC and accuracy; and the noise."""
    ranks, gains = np.zeros(len(rows.losses)), np.zeros(len(rows.losses))
    for label in np.unique(rows.labels):
        mine, theirs = rows.labels == label, others.labels == label
        theirs = theirs if theirs.any() else ~theirs
        ranks[mine] = 0.5 - placements(rows.losses[mine], others.losses[theirs])
        gains[mine] = rows.correct[mine] - others.correct[theirs].mean()
    return float(ranks.mean()), float(gains.mean()), math.sqrt((1 / len(ranks) + 1 / len(others.losses)) / 12)


def _standard_error(values: np.ndarray) -> float:
    return float(values.std() / math.sqrt(len(values)))
