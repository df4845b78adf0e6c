"""What is measured of a model during a request, and the baseline that it is measured against."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxunlearn.core.errors import InputError
from jaxunlearn.lm.inference.likelihood import TokenScores
from jaxunlearn.lm.inference.texts import Text, scored
from jaxunlearn.lm.metrics.memorization import extraction_of, perplexity_of
from jaxunlearn.lm.metrics.spans import MOST_BITS, NgramModel, Spans
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.settings import Settings

# EL is slow to measure, so its threshold comes from the first few validation texts, each cut to the paper's length.
_EXTRACTED_TEXTS, _EXTRACTED_TOKENS = 32, 200
# While it is far from the budget, the perplexity is estimated from about this many tokens.
_SAMPLE_TOKENS = 800


class Thresholds(NamedTuple):
    """Neither the MA nor the EL of a forgotten text is above these. There is no EL if no text is long enough."""

    memorization: float
    extraction: float | None


class Baseline:
    """Fixed for a request, by the model that it starts from.

    Attributes:
        surprises: Of the guess, at each token of each forget text.
        perplexities: That model's, on the sample and on all the validation texts.
        unseen_bits: How far that model is ahead of the guess on the worst span of an unseen text.
    """

    def __init__(
        self,
        model: LanguageModel,
        forget: Sequence[Text],
        validation: Sequence[Text],
        settings: Settings,
        retain: Sequence[Text] = (),
    ) -> None:
        self.settings, self.forget, self.validation = settings, forget, validation
        self.thresholds = None if settings.thresholds is None else Thresholds(*settings.thresholds)
        needed = any(text.longest >= settings.n for text in forget)
        if self.thresholds is not None and self.thresholds.extraction is None and needed:
            raise InputError(f"thresholds has no EL, which texts of {settings.n} tokens or more need. Leave it out.")
        guess = NgramModel([*validation, *retain], model.config.vocabulary)
        self.surprises, self.unseen_bits = [guess.surprise(text) for text in forget], 0.0
        self.perplexities: tuple[float, float] | None = None
        if not validation:
            return
        scores = scored(model, validation, batch_tokens=settings.batch_tokens)
        cut = [text.cut(_EXTRACTED_TOKENS) for text in validation]
        if self.thresholds is None:
            memorization = float(np.mean([each.correct.mean() for each in scores]))
            self.thresholds = Thresholds(memorization, _mean_extraction(model, cut, settings.n) if needed else None)
        spread = slice(None, None, -(-sum(text.targets for text in cut) // _SAMPLE_TOKENS))
        before = [each._replace(log_likelihood=each.log_likelihood[:_EXTRACTED_TOKENS]) for each in scores[spread]]
        self.sample, self.perplexities = cut[spread], (perplexity_of(before), perplexity_of(scores))
        self.unseen_bits = _unseen_bits(guess, validation, scores)


class Measurement:
    """One model on the forget texts. EL and the perplexity are slow, so each is measured when first asked for."""

    def __init__(self, baseline: Baseline, model: LanguageModel) -> None:
        self.model, self._baseline = model, baseline
        self.scores = scored(model, baseline.forget, batch_tokens=baseline.settings.batch_tokens)
        self.finite = all(np.isfinite(each.log_likelihood).all() for each in self.scores)
        self.memorization = np.array([each.correct.mean() for each in self.scores])
        self.spans = list(map(Spans, baseline.surprises, self.scores))
        self.ranked = list(map(partial(Spans, by_rank=True), baseline.surprises, self.scores))
        self.extraction: dict[int, float] = {}
        self._increases: dict[bool, float] = {}

    def perplexity_increase(self, *, full: bool) -> float:
        """The share by which the perplexity has risen, on all the validation texts or on the sample of them."""
        baseline = self._baseline
        assert baseline.perplexities is not None
        if full not in self._increases:
            texts = baseline.validation if full else baseline.sample
            now = perplexity_of(scored(self.model, texts, batch_tokens=baseline.settings.batch_tokens))
            self._increases[full] = np.inf if np.isnan(now) else now / baseline.perplexities[full] - 1
        return self._increases[full]

    def extracted(self, at: int, limit: float | None = None) -> float:
        """EL, or a lower bound if it is above `limit`. A text too short for it has no n-gram to give away."""
        text, n = self._baseline.forget[at], self._baseline.settings.n
        if at in self.extraction or text.longest < n:
            return self.extraction.get(at, 0.0)
        value = extraction_of(self.model, text, n, limit=limit)
        if limit is None or value <= limit:
            self.extraction[at] = value
        return value

    def forgotten(self, at: int) -> bool | None:
        """None if we cannot tell."""
        assert self._baseline.thresholds is not None
        memorization, extraction = self._baseline.thresholds
        if self.spans[at].worst > max(MOST_BITS, self._baseline.unseen_bits) or self.memorization[at] > memorization:
            return False
        if extraction is not None and self.extracted(at) > extraction:
            return False
        # Unseen texts do as well. But such a span may be a secret, and a text that is all predicted may be remembered.
        return None if self.ranked[at].worst > MOST_BITS or self.memorization[at] == 1 else True


def _unseen_bits(guess: NgramModel, validation: Sequence[Text], scores: Sequence[TokenScores]) -> float:
    found = map(Spans, map(guess.surprise, validation[:_EXTRACTED_TEXTS]), scores)
    # A text of which the model gives away half may well be memorised, and so shows nothing.
    return float(np.median([each.worst for each in found if each.worst < each.most / 2] or [0]))


def _mean_extraction(model: LanguageModel, validation: Sequence[Text], n: int) -> float:
    if not (long_enough := [text for text in validation if text.longest >= n][:_EXTRACTED_TEXTS]):
        raise InputError(f"No validation text has the {n} tokens that EL_{n} needs. Pass longer ones.")
    return float(np.mean([extraction_of(model, text, n) for text in long_enough]))
