"""One request on a language model: push the texts, watch the perplexity, and stop."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import SolverError
from jaxunlearn.core.history import drift_of
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.aims import Aim, Aims
from jaxunlearn.lm.unlearning.budget import Allowance
from jaxunlearn.lm.unlearning.measurement import Baseline, Measurement, thresholds_of
from jaxunlearn.lm.unlearning.micro_batches import Weighted
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.lm.unlearning.pace import Pace
from jaxunlearn.lm.unlearning.plan import Planner
from jaxunlearn.lm.unlearning.request import Texts
from jaxunlearn.lm.unlearning.settings import Settings
from jaxunlearn.lm.unlearning.spans.verdict import concluded
from jaxunlearn.lm.unlearning.spans.watch import Watch, reading_shape
from jaxunlearn.lm.unlearning.trainer import Pushed, Trainer
from jaxunlearn.training.loop import progress_bar
from jaxunlearn.training.search import Budget

log = logging.getLogger(__name__)

# Once every text is gone, only doubts are left, and new variants of a long passage never run out of those.
_EXAMINATIONS, _ONCE_PASSED = 8, 4
_EVALUATE_EVERY, _STEERING_TOKENS = 2, 1600
# The search keeps to this share of the budget, since the verdict reads other text and allows for its error.
_STEERED_SHARE = 0.7


class Search:
    def __init__(
        self, settings: Settings, planner: Planner, model: LanguageModel, change: Change, context: Context
    ) -> None:
        self.settings, (self.texts, retain, validation) = settings, Texts.of(model, change, context)
        self._change, self._progress = change, context.progress
        thresholds = thresholds_of(settings, model, self.texts, validation)
        self._trainer = Trainer(settings, model, self.texts, retain, context, planner)
        original = Outputs(self._trainer.original, reading_shape(settings, model, self.texts)[0])
        self._allowance = Allowance(original, validation, settings.max_perplexity_increase, drift_of(model))
        watch = Watch(original, self.texts, retain, self._allowance.steering, seed=context.seed)
        steering = self._allowance.steering or watch.general
        count = np.searchsorted(np.cumsum([text.targets for text in steering]), _STEERING_TOKENS) + 1
        self.baseline = Baseline(watch, thresholds, settings.n, steering[:count])
        # The last measurement that was within the budget, with a model that no update consumes. One in which every
        # text is gone gives way only to another such.
        self._original = self._kept = Measurement(self.baseline, original.model)
        self._aims, self._pace = Aims(settings, self.baseline, can_pull=self._trainer.can_pull), Pace(settings)
        self._examinations, self._has_passed = Budget(_EXAMINATIONS), False
        self._passes = np.zeros(len(self.texts), int)
        self._chunks = list(batches.spans(len(self.texts), settings.chunk or len(self.texts)))
        self._steps = Budget(settings.max_steps or len(self._chunks) * settings.steps)

    def outcome(self) -> Outcome:
        settings, current = self.settings, self._original
        with progress_bar(
            min(self._steps.left, len(self._chunks) * settings.steps), "Unlearning", self._progress
        ) as bar:
            for number, chunk in enumerate(self._chunks):
                if number:
                    if not self._steps.left or self._over_budget(current):
                        break
                    self._trainer.reset_optimizer()
                    current = Measurement(self.baseline, self._trainer.model)
                # With the stop for each text, those of earlier chunks come back in if they rise again.
                current = self._forget(range(0 if settings.stop == "text" else chunk.start, chunk.stop), current, bar)
        rolled_back = current is not self._kept and (
            self._over_budget(current) or (self._has_passed and not self._passes_all(current))
        )
        current = self._kept if rolled_back else current
        if not current.finite:
            raise SolverError("The model's log-likelihoods are no longer finite. Lower the learning rate.")
        return self._judged(current, rolled_back)

    def _forget(self, group: range, current: Measurement, bar: Any) -> Measurement:
        settings, repairing = self.settings, False
        for step in range(min(settings.steps, self._steps.left)):
            if not current.finite:
                break
            ready, was_repairing = self._aims.reached(current, group), repairing
            if ready or repairing or (step and step % _EVALUATE_EVERY == 0):
                repairing = self._over_budget(current)
                if not repairing and settings.max_perplexity_increase is not None and not self._has_passed:
                    self._keep(current)
            if ready and not repairing and self._unextractable(current, group) and self._settled(current, group):
                break
            # Over the budget, only the retain term works, until the perplexity is back.
            aims = [] if repairing else self._aims.take(current, group)
            if not aims and not (repairing and settings.retain):
                break
            if repairing and not was_repairing:
                self._trainer.reset_momentum()
                self._pace.ease()
            current = self._updated(aims, group)
            highest = float(current.memorization[group].max())
            bits = max(self.baseline.watch.passages[at].lead(current.scores[at]) for at in group) / np.log(2)
            level, kind = logging.DEBUG if self._progress else logging.INFO, " (repair)" * repairing
            log.log(level, "Step %d%s: MA up to %.2f, spans to %.1f bits", step + 1, kind, highest, bits)
            bar.set_postfix(highest_ma=highest)
            bar.update(self._steps.take(1))
        return current

    def _updated(self, aims: Sequence[Aim], group: range) -> Measurement:
        pulled = [Weighted(aim.text, aim.pulls) for aim in aims if aim.pulls.any()]
        pushed = [Pushed(aim.text, aim.pushed, aim.scores.log_likelihood) for aim in aims]
        self._trainer.push(pushed, pulled, scale=self._pace.scale, hold=self._pace.hold)
        current = Measurement(self.baseline, self._trainer.model)
        if aims and current.finite:
            moved, after = np.concatenate([aim.moved for aim in aims]), current.scores_of([aim.text for aim in aims])
            sides = (batches.concatenate(each).log_likelihood[moved] for each in ([aim.scores for aim in aims], after))
            self._pace.follow(next(sides), next(sides), self._aims.distance(current, group))
        log.debug("Factors of %.2f on the rate and %.3f on the retain term", self._pace.scale, self._pace.hold)
        return current

    def _keep(self, current: Measurement) -> None:
        if current is not self._original and current is not self._kept:
            current.model, self._kept = self._trainer.snapshot(), current

    def _passes_all(self, current: Measurement) -> bool:
        return current.finite and all(current.further(at).passed for at in range(len(self.texts)))

    def _unextractable(self, current: Measurement, group: range) -> bool:
        assert self.baseline.thresholds is not None
        if (limit := self.baseline.thresholds.extraction) is None:
            return True
        log.info("Checking that the texts cannot be extracted")
        if self.settings.stop == "mean":
            left = limit * len(group)
            return all((left := left - current.extracted(at, left)) >= 0 for at in group)
        # One failure makes every pass void, so the likeliest come first. A text with n correct tokens in a row has an
        # n-gram that is extracted, and usually fails before anything is generated.
        runs, passed = {at: _longest_run(current.scores[at].correct) for at in group}, True
        for at in sorted(group, key=lambda at: (runs[at] < self.settings.n, self._passes[at], -runs[at])):
            if not passed and runs[at] < self.settings.n:
                break
            if current.extracted(at, limit) > limit:
                self._aims.tighten(current, at)
                passed = False
            else:
                self._passes[at] += 1
            log.debug("Text %d: EL %s", at, current.extraction.get(at, "above the threshold"))
        return passed

    def _settled(self, current: Measurement, group: range) -> bool:
        """Whether nothing is left to draw out. If something is, it is pushed from now on."""
        if self.settings.stop != "text" or group.stop < len(self.texts) or not self._examinations.take(1):
            return True
        if not any(each.variants or any(each.drawn) for each in current.findings):
            return self._aims.reached(current, group)  # an examination may add to the spans
        if self._passes_all(current):
            self._keep(current)
            self._has_passed = True
            if self._examinations.spent > _ONCE_PASSED:
                return True
        self._aims.learn_from(current.findings)
        return False

    def _over_budget(self, current: Measurement) -> bool:
        if self.settings.max_perplexity_increase is None or current is self._original:
            return False
        log.debug("Loss on the steering texts %+.3f", current.rise)
        return current.rise > _STEERED_SHARE * self._allowance.left or not current.finite

    def _judged(self, current: Measurement, rolled_back: bool) -> Outcome:
        watch, thresholds = self.baseline.watch, self.baseline.thresholds
        source = "given" if len(self._change.retain) else "written by the original model"
        diagnostics = {
            "steps": self._steps.spent,
            "rolled_back": rolled_back,
            "thresholds": thresholds and thresholds._asdict(),
            "retain_texts": self.settings.retain and source,
            **self._trainer.diagnostics,
        }
        further = list(map(current.further, range(len(self.texts))))
        return concluded(current.model, watch, current.findings, self._allowance, self._change, diagnostics, further)


def _longest_run(correct: np.ndarray) -> int:
    return int(np.diff(np.flatnonzero(~np.pad(correct, 1))).max()) - 1
