"""How any method finds its own strength: push, measure, adjust, and mend what the push broke."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import optax

from jaxunlearn.core import shards
from jaxunlearn.core.models.model import Model
from jaxunlearn.deep.gradients import leaves_of
from jaxunlearn.deep.problem import Candidate, Problem, Training
from jaxunlearn.training.recipe import MeanLoss
from jaxunlearn.training.search import Bisection, Budget

_FIRST_ROUND, _GROWTH = 30, 1.4
_LEAST_STEPS, _MOST_EPOCHS = 800, 2
_MOST_EDITS, _STRENGTHS = 3, [step / 64 for step in range(1, 64)]
# The accuracy, or relative loss, that a short repair can be expected to win back.
REPAIRABLE = 0.25
# In utility budgets.
_HEAVY_COST = 5


class Edit(NamedTuple):
    """A change of the weights that one setting makes weaker or stronger.

    Attributes:
        apply: The edited model, for a value of that setting.
        setting: Its value in a fixed recipe.
        scale: Its value for each strength from 0 to 1, among which a search chooses.
    """

    apply: Callable[[Any], Model]
    setting: Any
    scale: Callable[[float], Any]

    def at(self, strength: float) -> Model:
        return self.apply(self.scale(strength))


def by_rounds(problem: Problem, training: Training) -> Candidate:
    """Train in lengthening rounds, at a rate that rises while utility holds, until the target is met."""
    search = _Search(problem, training.start)
    rate, steps = problem.base_rate, _FIRST_ROUND
    if len(problem.change.replacement):
        # A correction has no point at which to stop, so it gets a whole epoch before the first look, at a rate that
        # can undo what was memorised.
        rate, steps = 3 * rate, max(search.epoch, 200)
    while steps := search.afford(steps):
        before, candidate = search.current, search.round(training, rate, steps)
        if candidate.evaluation.overshot and not before.evaluation.overshot:
            candidate = search.between(before.model, candidate.model)
        was, now = before.evaluation, candidate.evaluation
        if now.lost > max(was.lost, 0) + REPAIRABLE:
            training.optimizer_state = None
            # The user's optimiser keeps its own rate, so only a shorter round is gentler.
            rate, steps = (rate / 4, steps) if problem.settings.optimizer is None else (rate, steps // 4)
            continue
        search.current = candidate
        if now.forgotten:
            search.repair(training, min(rate, problem.base_rate))
            if search.current.evaluation.forgotten:
                break
        elif now.kept:
            rate *= 2
        elif now.lost > 0.9 * was.lost > 0 and not was.kept:
            rate /= 2
        steps = min(max(round(steps * _GROWTH), 2), max(search.epoch, 200))
    return search.result()


def by_edits(problem: Problem, prepare: Callable[[Model], Callable[[float], Model]]) -> Candidate:
    """Bisect for the weakest edit that meets the target, and repair it. If the repair undoes it, edit again."""
    search = _Search(problem)
    for turn in range(1, _MOST_EDITS + 1):
        edit, before = prepare(search.current.model), search.current
        problem.diagnostics["edits"] = turn
        if len(problem.change.replacement) and not len(problem.deleted):
            search.current = search.lowest_loss(edit)
            if search.current is before:
                break
            continue
        search.current = search.weakest(edit)
        if search.feed is not None:
            search.repair(Training(MeanLoss(), [search.feed]), problem.base_rate)
        if search.current.evaluation.forgotten or not search.current.evaluation.kept:
            break
    return search.result()


def log_range(low: float, high: float, strength: float) -> float:
    return low * (high / low) ** strength


class _Search:
    """The state of a search: the current candidate, the best so far, and the steps left."""

    def __init__(self, problem: Problem, start: Model | None = None) -> None:
        self._problem, self.feed = problem, problem.feed(problem.change.after) if len(problem.change.after) else None
        self.epoch = self.feed.steps_per_epoch if self.feed else 1
        self._default_budget = Budget(max(_LEAST_STEPS, _MOST_EPOCHS * self.epoch))
        self._leaders: list[Candidate] = []
        self._untouched = problem.candidate(problem.model)
        self.current = self._untouched if start is None else problem.candidate(start)
        problem.rebuilt = self.current.evaluation.cost > _HEAVY_COST
        problem.diagnostics["repair_steps"] = 0

    def afford(self, steps: int) -> int:
        """How long a round of `steps` may be. The user's bound cuts the last one short; the default leaves it out."""
        if self._problem.settings.max_steps is not None:
            return min(steps, self._problem.budget.left)
        return self._default_budget.take(steps) if steps <= self._default_budget.left else 0

    def round(self, training: Training, peak: float, steps: int) -> Candidate:
        """The rate has a short rise, which a fresh Adam needs, then falls to nothing, so that a round ends settled."""
        progress = (np.arange(steps) + 0.5) / steps
        rates = peak * np.minimum(progress / 0.15, (1 - progress) / 0.85)
        return self._look(self._problem.train(self.current.model, training, rates))

    def repair(self, training: Training, rate: float) -> None:
        """Train until the utility budget is surely kept."""
        self._problem.rebuilt |= self.current.evaluation.cost > _HEAVY_COST
        steps = _FIRST_ROUND
        while not self._mended and (steps := self.afford(steps)):
            candidate = self.round(training, rate, steps)
            self._problem.diagnostics["repair_steps"] += steps
            if candidate.evaluation.lost < self.current.evaluation.lost:
                self.current, steps = candidate, round(steps * _GROWTH**2)
            elif self.current.evaluation.kept:
                break
            else:
                rate, training.optimizer_state = rate / 3, None

    def weakest(self, edit: Callable[[float], Model]) -> Candidate:
        """The weakest edit that meets the target or, failing that, the strongest whose damage can be borne."""
        has_target, bearable, enough = self._problem.evaluator.has_target, self.current, None
        for strength in (bisection := Bisection(_STRENGTHS)):
            _, now = candidate = self._problem.candidate(edit(strength))
            is_bearable = now.lost <= REPAIRABLE if has_target and self.feed else now.cost <= (1 if has_target else 0.5)
            is_enough = has_target and (now.forgotten or now.overshot)
            bisection.tell(too_weak=is_bearable and not is_enough)
            if is_bearable:
                bearable, enough = candidate, candidate if is_enough else enough
        return self._look((enough or bearable).model)

    def lowest_loss(self, edit: Callable[[float], Model]) -> Candidate:
        """The edit that best fits corrected and utility rows together, or the current candidate if none helps."""
        tried = (self._problem.candidate(edit(strength)) for strength in np.linspace(0, 1, 9))
        best = min([self.current, *(each for each in tried if each.evaluation.kept)], key=lambda c: c.evaluation.loss)
        if best is not self.current:
            self._look(best.model)
        return best

    def between(self, before: Model, after: Model) -> Candidate:
        """The point on the way from one model to the next at which the target is just met."""
        start, end = shards.fetched((leaves_of(before), leaves_of(after)))
        back = optax.tree.sub(start, end)
        return self.weakest(lambda part: self._problem.moved(after, start, back, part))

    def result(self) -> Candidate:
        """The best candidate. If none is within the budget and nearer the target, the weights stay as they were."""
        for candidate in self._leaders:
            is_nearer = _rank(candidate)[:2] <= _rank(self._untouched)[:2]
            if is_nearer and (confirmed := self._problem.confirmed(candidate.model)).evaluation.kept:
                return confirmed
        return self._problem.confirmed(self._untouched.model)

    def _look(self, model: Model) -> Candidate:
        """Measure quickly, and thoroughly too if this could be the end."""
        candidate = self._problem.candidate(model)
        if candidate.evaluation.forgotten and candidate.evaluation.kept:
            candidate = self._problem.confirmed(candidate.model)
        self._leaders = sorted([candidate, *self._leaders], key=_rank)[:3]
        return candidate

    @property
    def _mended(self) -> bool:
        now = self.current.evaluation
        return now.surely_kept or (now.kept and not now.forgotten)


def _rank(candidate: Candidate) -> tuple[bool, float, bool, bool]:
    now = candidate.evaluation
    shortfall = max(check.excess for check in now.targets) if math.isfinite(now.lost) else math.inf
    return not now.kept, shortfall, not now.surely_kept, not (now.forgotten and now.surely_kept) or now.overshot
