"""Measures a candidate's targets and utility, for the judge and for the search."""

import dataclasses
import math
from collections.abc import Callable
from functools import cache, cached_property, partial
from types import SimpleNamespace
from typing import NamedTuple

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.models.model import Model
from jaxunlearn.deep.eval_sets import EvalSets
from jaxunlearn.deep.targets import Baseline, Target, class_targets, correction_targets, row_targets
from jaxunlearn.training.judge import Check
from jaxunlearn.training.scores import Scores, score
from jaxunlearn.training.utility import CLASS_HARMED, UNMEASURED, harms_a_class, utility_lost

_NEVER_KNOWN = "The original model did not predict one of the classes either, so passing shows nothing."


class Evaluation(NamedTuple):
    """
    Attributes:
        utility: The accuracy, or relative loss, that was lost. It is 0 and has no name if no rows could measure it.
        doubt: Why these figures, even if they pass, do not confirm the request.
        forgotten: The targets are met with room to spare, so that pushing can stop.
        overshot: Deleted rows are now fitted worse than unseen ones, which gives them away as well.
        loss: The mean loss on the utility rows plus that on corrected rows.
    """

    targets: list[Check]
    utility: Check
    doubt: str | None
    forgotten: bool
    overshot: bool
    surely_kept: bool
    loss: float

    @property
    def lost(self) -> float:
        return self.utility.value

    @property
    def cost(self) -> float:
        """The utility lost, in budgets."""
        return self.lost / max(self.utility.limit, 1e-9)

    @property
    def kept(self) -> bool:
        return self.cost <= 1


class Utility(NamedTuple):
    """What a model has lost, with no regard to the request's targets.

    Attributes:
        doubt: Why that figure, even if it passes, does not show that the model is as good as the old one.
        suffices: More training is not called for.
    """

    check: Check
    doubt: str | None
    suffices: bool

    @property
    def cost(self) -> float:
        """In budgets."""
        return self.check.value / max(self.check.limit, 1e-9)

    @property
    def is_far_short(self) -> bool:
        """By more than two trainings of one recipe differ."""
        return self.check.value - 3 * self.check.error > 2 * self.check.limit


@dataclasses.dataclass
class Evaluator:
    original: Model
    sets: EvalSets
    settings: SimpleNamespace
    baseline_of: Callable[[Dataset], Baseline]
    classifies: bool

    @property
    def has_target(self) -> bool:
        """Whether there is a point at which to stop removing rows."""
        return bool(len(self.sets.class_forget) or (len(self.sets.deleted) and len(self.sets.unseen)))

    def __call__(self, model: Model) -> Evaluation:
        # Two sets may be the same rows, which are then scored once.
        sets, scored = self.sets, cache(partial(score, model, classifies=self.classifies))
        targets: list[Target] = []
        overshoot = Check("", -math.inf, 0.0)
        if len(sets.deleted) and len(sets.unseen):
            targets, overshoot = row_targets(scored(sets.deleted), scored(sets.unseen), self._baseline)
        for name, rows in (("class_accuracy", sets.class_forget), ("unseen_class_accuracy", sets.class_unseen)):
            targets += class_targets(name, scored(rows), self.settings.max_class_accuracy)
        if len(sets.corrected) and len(sets.retained):
            targets += correction_targets(scored(sets.corrected), scored(sets.retained))
        utility, harmed = self._utility(scored(sets.utility))
        return Evaluation(
            targets=[overshoot, *(target.check for target in targets)],
            utility=utility,
            doubt=_NEVER_KNOWN if not self._original_knew_each_class else CLASS_HARMED if harmed else None,
            forgotten=all(check.value <= aim for check, aim in targets),
            overshot=overshoot.excess > 0,
            surely_kept=utility.surely_met and not harmed,
            loss=sum(float(scored(rows).losses.mean()) for rows in (sets.utility, sets.corrected) if len(rows)),
        )

    def utility(self, model: Model, *, covered: bool) -> Utility:
        """`covered` says that there are validation rows, of all the classes that remain."""
        lost, harmed = self._utility(score(model, self.sets.utility, classifies=self.classifies))
        aim = lost.limit / 4
        # Within the aim, or not surely beyond it and surely within the budget. Retain rows get the whole budget.
        near = lost.value <= aim or (lost.surely_met and lost._replace(limit=aim, error=-lost.error).surely_met)
        suffices = (near if len(self.sets.unseen) else not lost.excess) and not harmed
        return Utility(lost, UNMEASURED if not covered else CLASS_HARMED if harmed else None, suffices)

    def _utility(self, now: Scores) -> tuple[Check, bool]:
        before, limits = self._utility_before, self.settings
        lost = utility_lost(before, now, limits.max_drop, limits.max_loss_increase, classifies=self.classifies)
        return lost, harms_a_class(before, now, limits.max_drop)

    @cached_property
    def _utility_before(self) -> Scores:
        return score(self.original, self.sets.utility, classifies=self.classifies)

    @cached_property
    def _baseline(self) -> Baseline:
        return self.baseline_of(self.sets.deleted)

    @cached_property
    def _original_knew_each_class(self) -> bool:
        before = score(self.original, self.sets.few_of_each_class, classifies=self.classifies)
        return all(target.check.excess for target in class_targets("", before, self.settings.max_class_accuracy))
