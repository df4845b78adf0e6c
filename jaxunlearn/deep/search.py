"""How a method finds its own strength: push, measure, adjust, and mend what the push broke."""

import math
from collections.abc import Callable

import jax
import numpy as np

from jaxunlearn.core.models.model import Model
from jaxunlearn.deep.job import Job, Trial
from jaxunlearn.deep.objectives import remaining_loss
from jaxunlearn.training.loop import widened

# push(model, rates) -> model: one round of a method, at a learning rate for each step.
Push = Callable[[Model, np.ndarray], Model]
# edit(strength) -> model, stronger as its argument goes from 0 to 1.
Edit = Callable[[float], Model]

_FIRST_ROUND, _GROWTH = 30, 1.4
_LEAST_STEPS, _MOST_EPOCHS = 800, 2
_MOST_EDITS, _BISECTIONS = 3, 6
# The accuracy, or relative loss, that a short repair can be expected to win back.
REPAIRABLE = 0.25
# In utility budgets.
_HEAVY_COST = 5


def by_rounds(job: Job, push: Push, *, start: Model | None = None) -> Trial:
    """Repeat `push`, which also trains on remaining rows, in lengthening rounds.

    Its rate rises while utility holds, until the target is met.

    Args:
        start: Where to begin, if not at the job's model.
    """
    search = _Search(job, start)
    rate, steps = job.natural_rate, _FIRST_ROUND
    if len(job.change.replacement):
        # A correction has no point at which to stop, so it gets a whole epoch before the first look, at a rate that
        # can undo what was memorised.
        rate, steps = 3 * rate, max(search.epoch, 200)
    while search.has_steps(steps):
        before = search.current
        search.spend(steps)
        trial = search.look(push(before.model, _annealed(rate, steps)))
        if trial.reading.overshot and not before.reading.overshot:
            trial = search.between(before, trial)
        if trial.reading.lost > max(before.reading.lost, 0) + REPAIRABLE:
            rate /= 4
            continue
        search.current = trial
        if trial.reading.forgotten:
            search.repair(push, min(rate, job.natural_rate))
            if search.current.reading.forgotten:
                break
        elif trial.reading.kept:
            rate *= 2
        elif trial.reading.lost > 0.9 * before.reading.lost > 0 and not before.reading.kept:
            rate /= 2
        steps = min(round(steps * _GROWTH), max(search.epoch, 200))
    return search.result()


def by_edits(job: Job, prepare: Callable[[Model], Edit]) -> Trial:
    """Bisect for the weakest edit that meets the target, and repair it. If the repair undoes it, edit again."""
    search = _Search(job)
    for turn in range(1, _MOST_EDITS + 1):
        edit, before = prepare(search.current.model), search.current
        job.diagnostics["edits"] = turn
        if len(job.change.replacement) and not len(job.deleted):
            search.current = search.lowest_loss(edit)
            if search.current is before:
                break
            continue
        search.current = search.weakest(edit)
        if len(job.change.after):
            search.repair(None, job.natural_rate)
        if search.current.reading.forgotten or not search.current.reading.kept:
            break
    return search.result()


def log_range(low: float, high: float, strength: float) -> float:
    return low * (high / low) ** strength


class _Search:
    """The state of a search: the current trial, the best so far, and the steps left."""

    def __init__(self, job: Job, start: Model | None = None) -> None:
        self._job, self._feed = job, job.feed(job.change.after) if len(job.change.after) else None
        self.epoch = self._feed.steps_per_epoch if self._feed else 1
        self._steps_left = max(_LEAST_STEPS, _MOST_EPOCHS * self.epoch)
        self._leaders: list[Trial] = []
        self._untouched = job.trial(job.model)
        self.current = self._untouched if start is None else job.trial(start)
        job.rebuilt = self.current.reading.cost > _HEAVY_COST
        job.diagnostics["repair_steps"] = 0

    def has_steps(self, steps: int) -> bool:
        return self._steps_left >= steps

    def spend(self, steps: int) -> None:
        self._steps_left -= steps

    def look(self, model: Model) -> Trial:
        """Measure quickly, and thoroughly too if this could be the end."""
        trial = self._job.trial(model)
        if trial.reading.forgotten and trial.reading.kept:
            trial = self._job.verdict(trial.model)
        self._leaders = sorted([trial, *self._leaders], key=_rank)[:3]
        return trial

    def repair(self, push: Push | None, rate: float) -> None:
        """Train on remaining rows until the utility budget is surely kept."""
        assert self._feed is not None
        self._job.rebuilt |= self.current.reading.cost > _HEAVY_COST
        steps = _FIRST_ROUND
        while not self._mended and self.has_steps(steps):
            before, rates = self.current, _annealed(rate, steps)
            model = (
                push(before.model, rates)
                if push
                else self._job.descend(before.model, remaining_loss, [self._feed], rates)
            )
            trial = self.look(model)
            self.spend(steps)
            self._job.diagnostics["repair_steps"] += steps
            if trial.reading.lost < before.reading.lost:
                self.current, steps = trial, round(steps * _GROWTH**2)
            elif before.reading.kept:
                break
            else:
                rate /= 3

    @property
    def _mended(self) -> bool:
        reading = self.current.reading
        return reading.surely_kept or (reading.kept and not reading.forgotten)

    def weakest(self, edit: Edit) -> Trial:
        """The weakest edit that meets the target or, failing that, the strongest whose damage can be borne."""
        judge, low, high = self._job.judge, 0.0, 1.0
        bearable, enough = self.current, None
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            trial = self._job.trial(edit(middle))
            if judge.has_target and len(self._job.change.after):
                too_much = not trial.reading.lost <= REPAIRABLE
            else:
                too_much = not trial.reading.cost <= (1 if judge.has_target else 0.5)
            if too_much:
                high = middle
            elif judge.has_target and (trial.reading.forgotten or trial.reading.overshot):
                high, enough = middle, trial
            else:
                low, bearable = middle, trial
        return self.look((enough or bearable).model)

    def lowest_loss(self, edit: Edit) -> Trial:
        """The edit that best fits corrected and utility rows together, or the current trial if none helps."""
        trials = [self._job.trial(edit(strength)) for strength in np.linspace(0, 1, 9)]
        gains = [each for each in trials if each.reading.kept and each.reading.loss < self.current.reading.loss]
        if not gains:
            return self.current
        best = min(gains, key=lambda each: each.reading.loss)
        self.look(best.model)
        return best

    def between(self, before: Trial, after: Trial) -> Trial:
        """The point on the way from one trial to the next at which the target is just met."""
        start, end = (jax.tree.leaves(widened(trial.model.params)) for trial in (before, after))

        def edit(share: float) -> Model:
            return self._job.edited(after.model, [a + share * (b - a) for a, b in zip(start, end, strict=True)])

        return self.weakest(edit)

    def result(self) -> Trial:
        """The best trial. If none is within the budget and nearer the target, the weights stay as they were."""
        for trial in self._leaders:
            if (
                _rank(trial)[:2] <= _rank(self._untouched)[:2]
                and (verdict := self._job.verdict(trial.model)).reading.kept
            ):
                return verdict
        return self._job.verdict(self._untouched.model)


def _rank(trial: Trial) -> tuple[bool, float, bool, bool]:
    reading = trial.reading
    shortfall = max(reading.shortfall, 0) if math.isfinite(reading.lost) else math.inf
    return not reading.kept, shortfall, not reading.surely_kept, not reading.done


def _annealed(peak: float, steps: int) -> np.ndarray:
    """A short rise, which a fresh Adam needs, then a fall to nothing, so that each round ends settled."""
    progress = (np.arange(steps) + 0.5) / steps
    return peak * np.minimum(progress / 0.15, (1 - progress) / 0.85)
