"""One request on a language model: push the texts, watch the perplexity, and stop."""

import logging
from typing import Any

import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, SolverError, listed
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.metrics.spans import MOST_BITS, Spans
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.measurement import Baseline, Measurement
from jaxunlearn.lm.unlearning.plan import Planner
from jaxunlearn.lm.unlearning.settings import Settings
from jaxunlearn.lm.unlearning.trainer import Trainer
from jaxunlearn.training.judge import Check, judge
from jaxunlearn.training.loop import progress_bar
from jaxunlearn.training.search import Budget

log = logging.getLogger(__name__)

# A text is pushed to this share of its limits on MA and on spans, since it drifts back a little while it rests.
_MARGIN = 0.9
# A text that is under the MA threshold and still extractable needs this share of the MA that it has.
_TIGHTER = 0.7
_EVALUATE_EVERY = 2
# Spans that unseen texts have too are mostly ordinary wording, so pushing them gets only this share of the budget.
_SPAN_SHARE = 0.5
_CANNOT_TELL = (
    "The model still favours part of a text, which may be ordinary wording or a secret. Check that it never saw the "
    "validation texts, and allow more steps or a higher max_perplexity_increase."
)
_NEVER_KNOWN = (
    "The original model did not reproduce a text either, so passing shows nothing. If it writes that text after other "
    "words, give those too, as a prompt or as part of the text."
)
# A shorter text may be a secret without the words that bring it out.
_FRAGMENT_TOKENS = 16


class Search:
    def __init__(
        self, settings: Settings, planner: Planner, model: LanguageModel, change: Change, context: Context
    ) -> None:
        self.settings, self.texts, retain = settings, texts_of(model, change.forget), texts_of(model, change.retain)
        self._change, self._progress = change, context.progress
        validation = [] if context.validation is None else texts_of(model, context.validation)
        for name, texts in (("forget", self.texts), ("retain", retain)):
            seen = {text.tokens.tobytes() for text in texts}
            if shared := [at for at, text in enumerate(validation) if text.tokens.tobytes() in seen]:
                raise InputError(
                    f"The validation text at position {listed(shared)} is also a {name} text. Leave it out."
                )
        log.info("Measuring the validation texts")
        self.baseline = Baseline(model, self.texts, validation, settings, retain)
        self._trainer = Trainer(settings, model, self.texts, retain, context, planner)
        # The last measurement that was within the budget, with a model that no update consumes.
        self._original = self._kept = Measurement(self.baseline, self._trainer.original)
        if not self._original.finite:
            raise InputError("The model's log-likelihoods are not finite. Check its weights, or use float32.")
        self._most_memorization = np.full(
            len(self.texts), self.baseline.thresholds.memorization if self.baseline.thresholds else 0.0
        )
        # Without a budget nothing would end a push by rank, and the status cannot be "ok" anyway.
        self._span_limit, self._by_rank = MOST_BITS, settings.max_perplexity_increase is not None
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
                    if not self._steps.left or self._over_budget(current, full=True):
                        break
                    self._trainer.reset_optimizer()
                    current = Measurement(self.baseline, self._trainer.model)
                # With the stop for each text, those of earlier chunks come back in if they rise again.
                current = self._forget(range(0 if settings.stop == "text" else chunk.start, chunk.stop), current, bar)
        rolled_back = self._over_budget(current, full=True) and current is not self._kept
        current = self._kept if rolled_back else current
        if not current.finite:
            raise SolverError("The model's log-likelihoods are no longer finite. Lower the learning rate.")
        return self._judged(current, rolled_back)

    def _forget(self, group: range, current: Measurement, bar: Any) -> Measurement:
        settings, repairing = self.settings, False
        for step in range(min(settings.steps, self._steps.left)):
            if not current.finite:
                break
            ready, was_repairing = self._under_threshold(current, group), repairing
            if ready or repairing or (step and step % _EVALUATE_EVERY == 0):
                repairing = self._over_budget(current, full=ready)
                if not repairing and settings.max_perplexity_increase is not None and current is not self._original:
                    current.model, self._kept = self._trainer.snapshot(), current
            if ready and not repairing and self._unextractable(current, group):
                break
            # Over the budget, only the retain term works, until the perplexity is back.
            masks = {} if repairing else self._token_masks(current, group)
            if not masks and not (repairing and settings.retain):
                break
            if repairing and not was_repairing:
                self._trainer.reset_momentum()
            self._trainer.push(masks, {at: current.scores[at].log_likelihood for at in masks})
            current = Measurement(self.baseline, self._trainer.model)
            highest, bits = float(current.memorization[group].max()), self._worst_span(current, group)
            level, kind = logging.DEBUG if self._progress else logging.INFO, " (repair)" * repairing
            log.log(level, "Step %d%s: MA up to %.2f, spans to %.1f bits", step + 1, kind, highest, bits)
            bar.set_postfix(highest_ma=highest)
            bar.update(self._steps.take(1))
        return current

    def _spans(self, current: Measurement) -> list[Spans]:
        return current.ranked if self._by_rank else current.spans

    def _worst_span(self, current: Measurement, group: range) -> float:
        return max(self._spans(current)[at].worst for at in group)

    def _under_threshold(self, current: Measurement, group: range) -> bool:
        excess = current.memorization[group] - self._most_memorization[group]
        if self.settings.stop == "text":
            return bool(excess.max() <= 0 and self._worst_span(current, group) <= self._span_limit)
        return self.settings.stop == "mean" and bool(excess.mean() <= 0)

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
                self._most_memorization[at], passed = _TIGHTER * current.memorization[at], False
            else:
                self._passes[at] += 1
            log.debug("Text %d: EL %s", at, current.extraction.get(at, "above the threshold"))
        return passed

    def _over_budget(self, current: Measurement, *, full: bool) -> bool:
        budget = self.settings.max_perplexity_increase
        if budget is None or current is self._original:
            return False
        # The sample is trusted only while it is far from the limit.
        full = full or current.perplexity_increase(full=False) > budget / 2
        log.debug("Perplexity %+.1f %%", 100 * (increase := current.perplexity_increase(full=full)))
        if full and increase > _SPAN_SHARE * budget:
            self._span_limit, self._by_rank = max(MOST_BITS, self.baseline.unseen_bits), False
        return increase > budget or not current.finite

    def _token_masks(self, current: Measurement, group: range) -> dict[int, np.ndarray]:
        return {at: mask for at in group if (mask := self._token_mask(current, at)).any()}

    def _token_mask(self, current: Measurement, at: int) -> np.ndarray:
        """Which of a text's tokens the next update pushes."""
        correct, given_away = current.scores[at].correct, self._spans(current)[at].above(_MARGIN * self._span_limit)
        under = self.settings.stop == "text" and current.memorization[at] <= _MARGIN * self._most_memorization[at]
        if not self.settings.focus:
            return np.full(len(correct), given_away.any() or not under)
        return given_away if under else given_away | correct

    def _judged(self, current: Measurement, rolled_back: bool) -> Outcome:
        thresholds, places = self.baseline.thresholds, range(len(self.texts))
        forgotten = [thresholds and current.forgotten(at) for at in places]
        unknown = [at for at in places if forgotten[at] and self._shows_nothing(at)]
        forgotten = [None if at in unknown else each for at, each in enumerate(forgotten)]
        increase = None if self.baseline.perplexities is None else current.perplexity_increase(full=True)
        budgets = []
        if increase is not None and (budget := self.settings.max_perplexity_increase) is not None:
            # On a mesh, even the original's perplexity may differ from the baseline's by rounding.
            budgets.append(Check("perplexity_increase", 0.0 if current is self._original else increase, budget))
        doubt = _NEVER_KNOWN if unknown else _CANNOT_TELL if thresholds and None in forgotten else None
        verdict = judge([Check.that(each) for each in forgotten], budgets, [doubt])
        texts = [
            {
                "id": self._change.forget.ids[at].item(),
                "tokens": self.texts[at].targets,
                "memorization_before": float(self._original.memorization[at]),
                "memorization": float(current.memorization[at]),
                "span_bits_before": self._original.spans[at].worst,
                "span_bits": current.spans[at].worst,
                "ranked_span_bits": current.ranked[at].worst,
                "extraction": current.extraction.get(at),
                "forgotten": forgotten[at],
            }
            for at in places
        ]
        source = "given" if len(self._change.retain) else "written by the original model"
        diagnostics = {
            "steps": self._steps.spent,
            "rolled_back": rolled_back,
            "thresholds": thresholds and thresholds._asdict(),
            "perplexity_before": self.baseline.perplexities and self.baseline.perplexities[1],
            "perplexity_increase": increase,
            "retain_texts": self.settings.retain and source,
            **self._trainer.diagnostics,
            "texts": texts,
        }
        return Outcome(current.model, status=verdict.status, diagnostics=diagnostics | verdict.note)

    def _shows_nothing(self, at: int) -> bool:
        if not self._steps.spent:
            return True
        return len(self.texts[at].tokens) < _FRAGMENT_TOKENS and self._original.forgotten(at) is True


def _longest_run(correct: np.ndarray) -> int:
    return int(np.diff(np.flatnonzero(~np.pad(correct, 1))).max()) - 1
