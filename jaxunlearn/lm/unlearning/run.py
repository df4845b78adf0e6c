"""One request on a language model: push the texts, watch the perplexity, and stop."""

import logging
from typing import Any

import jax
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, SolverError, listed
from jaxunlearn.core.history import Status
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.lm.metrics.spans import MOST_BITS, Spans
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.texts import texts_of
from jaxunlearn.lm.unlearning.judge import Judge, Reading
from jaxunlearn.lm.unlearning.methods import TextMethod
from jaxunlearn.lm.unlearning.updates import Updates
from jaxunlearn.training.loop import progress_bar

log = logging.getLogger(__name__)

# A text is pushed to this share of its limits on MA and on spans, since it drifts back a little while it rests.
_ROOM = 0.9
# A text that is under the MA threshold and still extractable needs this share of the MA that it has.
_TIGHTER = 0.7
_WATCH_EVERY = 2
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


class Run:
    def __init__(self, method: TextMethod, model: LanguageModel, change: Change, context: Context) -> None:
        self.method, self.texts, retain = method, texts_of(model, change.forget), texts_of(model, change.retain)
        self._change, self._progress = change, context.progress
        validation = [] if context.validation is None else texts_of(model, context.validation)
        for name, texts in (("forget", self.texts), ("retain", retain)):
            seen = {text.tokens.tobytes() for text in texts}
            if shared := [at for at, text in enumerate(validation) if text.tokens.tobytes() in seen]:
                raise InputError(
                    f"The validation text at position {listed(shared)} is also a {name} text. Leave it out."
                )
        log.info("Measuring the validation texts")
        self.judge = Judge.of(model, self.texts, validation, method, retain)
        self._updates = Updates(method, model, self.texts, retain, context)
        # The last reading that was within the budget, with a model that no update consumes.
        self._first = self._kept = Reading(self.judge, self._updates.original)
        if not self._first.finite:
            raise InputError("The model's log-likelihoods are not finite. Check its weights, or use float32.")
        self._needed = np.full(len(self.texts), self.judge.thresholds.memorization if self.judge.thresholds else 0.0)
        # Without a budget nothing would end a push by rank, and the status cannot be "ok" anyway.
        self._span_limit, self._by_rank = MOST_BITS, method.max_perplexity_increase is not None
        self._passes = np.zeros(len(self.texts), int)

    def outcome(self) -> Outcome:
        method, reading = self.method, self._first
        chunks = list(batches.spans(len(self.texts), method.chunk or len(self.texts)))
        with progress_bar(len(chunks) * method.steps, "Unlearning", self._progress) as bar:
            for number, chunk in enumerate(chunks):
                if number:
                    if self._over_budget(reading, thorough=True):
                        break
                    self._updates.restart()
                    reading = Reading(self.judge, self._updates.model)
                # With the stop for each text, those of earlier chunks come back in if they rise again.
                reading = self._forget(range(0 if method.stop == "text" else chunk.start, chunk.stop), reading, bar)
        rolled_back = self._over_budget(reading, thorough=True) and reading is not self._kept
        reading = self._kept if rolled_back else reading
        if not reading.finite:
            raise SolverError("The model's log-likelihoods are no longer finite. Lower the learning rate.")
        return Outcome(reading.model, **self._verdict(reading, rolled_back))

    def _forget(self, group: range, reading: Reading, bar: Any) -> Reading:
        method, repairing = self.method, False
        for step in range(method.steps):
            if not reading.finite:
                break
            ready, was_repairing = self._under_threshold(reading, group), repairing
            if ready or repairing or (step and step % _WATCH_EVERY == 0):
                repairing = self._over_budget(reading, thorough=ready)
                if not repairing and method.max_perplexity_increase is not None and reading is not self._first:
                    reading.model, self._kept = self._updates.snapshot(), reading
            if ready and not repairing and self._unextractable(reading, group):
                break
            # Over the budget, only the retain term works, until the perplexity is back.
            weights = {} if repairing else self._weights(reading, group)
            if not weights and not (repairing and method.retain):
                break
            if repairing and not was_repairing:
                self._updates.brake()
            self._updates.take(weights)
            reading = Reading(self.judge, self._updates.model)
            highest, bits = float(reading.memorization[group].max()), self._worst_span(reading, group)
            level = logging.DEBUG if self._progress else logging.INFO
            log.log(
                level, "Step %d%s: MA up to %.2f, spans to %.1f bits", step + 1, " (repair)" * repairing, highest, bits
            )
            bar.set_postfix(highest_ma=highest)
            bar.update()
        return reading

    def _spans(self, reading: Reading) -> list[Spans]:
        return reading.ranked if self._by_rank else reading.spans

    def _worst_span(self, reading: Reading, group: range) -> float:
        return max(self._spans(reading)[at].worst for at in group)

    def _under_threshold(self, reading: Reading, group: range) -> bool:
        excess = reading.memorization[group] - self._needed[group]
        if self.method.stop == "text":
            return bool(excess.max() <= 0 and self._worst_span(reading, group) <= self._span_limit)
        return self.method.stop == "mean" and bool(excess.mean() <= 0)

    def _unextractable(self, reading: Reading, group: range) -> bool:
        assert self.judge.thresholds is not None
        if (limit := self.judge.thresholds.extraction) is None:
            return True
        log.info("Checking that the texts cannot be extracted")
        if self.method.stop == "mean":
            left = limit * len(group)
            return all((left := left - reading.extracted(at, left)) >= 0 for at in group)
        # One failure makes every pass void, so the likeliest come first. A text with n correct tokens in a row has an
        # n-gram that is extracted, and usually fails before anything is generated.
        runs, passed = {at: _longest_run(reading.scores[at].correct) for at in group}, True
        for at in sorted(group, key=lambda at: (runs[at] < self.method.n, self._passes[at], -runs[at])):
            if not passed and runs[at] < self.method.n:
                break
            if reading.extracted(at, limit) > limit:
                self._needed[at], passed = _TIGHTER * reading.memorization[at], False
            else:
                self._passes[at] += 1
            log.debug("Text %d: EL %s", at, reading.extraction.get(at, "above the threshold"))
        return passed

    def _over_budget(self, reading: Reading, *, thorough: bool) -> bool:
        budget = self.method.max_perplexity_increase
        if budget is None or reading is self._first:
            return False
        # The sample is trusted only while it is far from the limit.
        thorough = thorough or reading.increase(thorough=False) > budget / 2
        log.debug("Perplexity %+.1f %%", 100 * (increase := reading.increase(thorough=thorough)))
        if thorough and increase > _SPAN_SHARE * budget:
            self._span_limit, self._by_rank = max(MOST_BITS, self.judge.usual_bits), False
        return increase > budget or not reading.finite

    def _weights(self, reading: Reading, group: range) -> dict[int, np.ndarray]:
        """The slope of the method's loss in each token's log-likelihood."""
        method = self.method
        masks = {at: self._pushed(reading, at) for at in group}
        if not (masks := {at: mask for at, mask in masks.items() if mask.any()}):
            return {}
        pushed = list(masks)
        likelihood = np.array([reading.scores[at].log_likelihood[mask].sum() for at, mask in masks.items()])
        original = np.array([self._first.scores[at].log_likelihood[mask].sum() for at, mask in masks.items()])
        slopes = jax.grad(method._loss)(likelihood, original, np.array([mask.sum() for mask in masks.values()]))
        return {at: slope * masks[at] for at, slope in zip(pushed, np.asarray(slopes), strict=True)}

    def _pushed(self, reading: Reading, at: int) -> np.ndarray:
        """Which of a text's tokens the next update pushes."""
        correct, given_away = reading.scores[at].correct, self._spans(reading)[at].above(_ROOM * self._span_limit)
        under = self.method.stop == "text" and reading.memorization[at] <= _ROOM * self._needed[at]
        if not self.method.focus:
            return np.full(len(correct), given_away.any() or not under)
        return given_away if under else given_away | correct

    def _verdict(self, reading: Reading, rolled_back: bool) -> dict[str, Any]:
        thresholds, places = self.judge.thresholds, range(len(self.texts))
        forgotten = [thresholds and reading.forgotten(at) for at in places]
        unknown = [at for at in places if forgotten[at] and self._shows_nothing(at)]
        forgotten = [None if at in unknown else each for at, each in enumerate(forgotten)]
        increase = None if self.judge.perplexities is None else reading.increase(thorough=True)
        status: Status = "unchecked"
        if self._over_budget(reading, thorough=True):
            status = "utility_lost"
        elif False in forgotten:
            status = "target_not_reached"
        elif all(forgotten) and self.method.max_perplexity_increase is not None:
            status = "ok"
        texts = [
            {
                "id": self._change.forget.ids[at].item(),
                "tokens": self.texts[at].targets,
                "memorization_before": float(self._first.memorization[at]),
                "memorization": float(reading.memorization[at]),
                "span_bits_before": self._first.spans[at].worst,
                "span_bits": reading.spans[at].worst,
                "ranked_span_bits": reading.ranked[at].worst,
                "extraction": reading.extraction.get(at),
                "forgotten": forgotten[at],
            }
            for at in places
        ]
        anchor = "given" if len(self._change.retain) else "written by the original model"
        diagnostics = {
            "steps": self._updates.steps,
            "rolled_back": rolled_back,
            "thresholds": thresholds and thresholds._asdict(),
            "perplexity_before": self.judge.perplexities and self.judge.perplexities[1],
            "perplexity_increase": increase,
            "retain_texts": self.method.retain and anchor,
            "texts": texts,
        }
        if status == "unchecked" and thresholds is not None and not all(forgotten):
            diagnostics["note"] = _NEVER_KNOWN if unknown else _CANNOT_TELL
        return {"status": status, "diagnostics": diagnostics}

    def _shows_nothing(self, at: int) -> bool:
        if not self._updates.steps:
            return True
        return len(self.texts[at].tokens) < _FRAGMENT_TOKENS and self._first.forgotten(at) is True


def _longest_run(correct: np.ndarray) -> int:
    return int(np.diff(np.flatnonzero(~np.pad(correct, 1))).max()) - 1
