"""Measures a candidate against the targets and the utility budget."""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.history import Status
from jaxunlearn.core.models.model import Model
from jaxunlearn.deep import targets
from jaxunlearn.deep.probes import Probes
from jaxunlearn.deep.scores import Scores, score
from jaxunlearn.deep.targets import Check, Deleted, standard_error

# A figure counts as met only if it clears its limit by this many standard errors.
_CONFIDENCE = 1.5
# The accuracy that one remaining class may surely lose, however little the mean shows it.
_CLASS_DROP = 0.25


class Goal(NamedTuple):
    max_class_accuracy: float
    max_drop: float
    max_loss_increase: float


@dataclasses.dataclass(frozen=True)
class Reading:
    """
    Attributes:
        doubt: Why these figures, even if they pass, do not confirm the request.
        shortfall: How far the worst part of the target is missed; zero or less if none is.
        forgotten: The target is met with room to spare, so that pushing can stop.
        overshot: Deleted rows are now fitted worse than unseen ones, which gives them away as well.
        cost: The utility lost, as a share of the budget; at most 1 if the budget is kept.
        lost: The same as accuracy or relative loss.
        loss: The mean loss on the utility rows plus that on corrected rows.
    """

    status: Status
    doubt: str | None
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


class Judge:
    def __init__(
        self,
        original: Model,
        probes: Probes,
        goal: Goal,
        known: Callable[[Dataset], Deleted],
        *,
        classifies: bool,
    ) -> None:
        self._original, self._probes, self._goal, self._known = original, probes, goal, known
        self._classifies = classifies

    @property
    def has_utility_rows(self) -> bool:
        return len(self._probes.utility) > 0

    @property
    def has_target(self) -> bool:
        """Whether there is a point at which to stop removing rows."""
        return bool(len(self._probes.class_forget) or (len(self._probes.deleted) and len(self._probes.unseen)))

    def read(self, model: Model) -> Reading:
        scores = self._scores(model)
        checks, overshoot = self._checks(scores)
        lost, error, budget = self._utility(scores["utility"])
        shortfall = max([overshoot, *(check.value - check.limit for check in checks)])
        surely_kept = lost + _CONFIDENCE * error <= budget and not self._harms_a_class(scores["utility"])
        sure = surely_kept and all(check.value + _CONFIDENCE * check.error <= check.limit for check in checks)
        doubt = None if sure else "A figure is too close to its limit to call."
        if not self._original_knew_each_class:
            doubt = "The original model did not predict one of the classes either, so passing shows nothing."
        status: Status = "unchecked" if doubt else "ok"
        if not lost <= budget:
            status = "utility_lost"
        elif shortfall > 0:
            status = "target_not_reached"
        # Of the checks that share a name, the worst comes last.
        figures = {check.name: float(check.value) for check in sorted(checks, key=lambda each: each.value - each.limit)}
        if self.has_utility_rows:
            figures["accuracy_drop" if self._classifies else "loss_increase"] = lost
        return Reading(
            status=status,
            doubt=doubt,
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
    def _utility_before(self) -> Scores:
        return score(self._original, self._probes.utility, classifies=self._classifies)

    @cached_property
    def _deleted(self) -> Deleted:
        return self._known(self._probes.deleted)

    @cached_property
    def _original_knew_each_class(self) -> bool:
        """Otherwise it passes too, and passing shows nothing."""
        before = score(self._original, self._probes.few_of_each_class, classifies=self._classifies)
        return all(each.value > each.limit for each in targets.class_checks("", before, self._goal.max_class_accuracy))

    def _scores(self, model: Model) -> dict[str, Scores]:
        distinct = {id(rows): rows for rows in self._probes}
        scored = {key: score(model, rows, classifies=self._classifies) for key, rows in distinct.items()}
        return {name: scored[id(rows)] for name, rows in self._probes._asdict().items()}

    def _checks(self, scores: dict[str, Scores]) -> tuple[list[Check], float]:
        """The parts of the target, and how far deleted rows overshoot."""
        checks: list[Check] = []
        overshoot = -math.inf
        if len(scores["deleted"].losses) and len(scores["unseen"].losses):
            checks, overshoot = targets.row_checks(scores["deleted"], scores["unseen"], self._deleted)
        for name, figure in (("class_forget", "class_accuracy"), ("class_unseen", "unseen_class_accuracy")):
            checks += targets.class_checks(figure, scores[name], self._goal.max_class_accuracy)
        if len(scores["corrected"].losses) and len(scores["retained"].losses):
            checks += targets.correction_checks(scores["corrected"], scores["retained"])
        return checks, overshoot

    def _utility(self, now: Scores) -> tuple[float, float, float]:
        """What was lost, its standard error, and the budget."""
        if not self.has_utility_rows:
            return 0.0, 0.0, 1.0
        before = self._utility_before
        budget = self._goal.max_drop if self._classifies else self._goal.max_loss_increase
        if not np.isfinite(now.losses).all():
            return math.inf, 0.0, budget
        if self._classifies:
            changes = before.correct.astype(float) - now.correct
        else:
            changes = (now.losses - before.losses) / max(abs(before.losses.mean()), 1e-12)
        # A few rows that all stay the same do not make the figure certain.
        return float(changes.mean()), max(standard_error(changes), 1 / len(changes)), budget

    def _harms_a_class(self, now: Scores) -> bool:
        if not (self._classifies and self.has_utility_rows):
            return False
        _, label, counts = np.unique(now.labels, return_inverse=True, return_counts=True)
        drops = np.bincount(label, self._utility_before.correct.astype(float) - now.correct) / counts
        return bool((drops - 1 / np.sqrt(counts) > max(_CLASS_DROP, self._goal.max_drop)).any())
