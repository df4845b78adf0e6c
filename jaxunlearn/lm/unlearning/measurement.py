"""What the search measures of a model, and the baseline that it is measured against."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxunlearn.core.errors import InputError
from jaxunlearn.lm.inference.likelihood import TokenScores
from jaxunlearn.lm.inference.texts import Text, scored
from jaxunlearn.lm.metrics.memorization import extraction_of
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.lm.unlearning.settings import Settings
from jaxunlearn.lm.unlearning.spans.verdict import Further
from jaxunlearn.lm.unlearning.spans.watch import Finding, Watch, is_finite

log = logging.getLogger(__name__)

# EL is slow to measure, so its threshold comes from the first few validation texts, each cut to the paper's length.
_EXTRACTED_TEXTS, _EXTRACTED_TOKENS = 32, 200


class Thresholds(NamedTuple):
    """Neither the MA nor the EL of a forgotten text is above these. There is no EL if nothing needs it."""

    memorization: float
    extraction: float | None


def thresholds_of(
    settings: Settings, model: LanguageModel, forget: Sequence[Text], validation: Sequence[Text]
) -> Thresholds | None:
    """Those that are given, and for the rest the means over the validation texts."""
    n, (memorization, extraction) = settings.n, settings.thresholds or (None, None)
    if memorization is None:
        if not validation:
            return None
        scores = scored(model, validation, batch_tokens=settings.batch_tokens)
        memorization = float(np.mean([each.correct.mean() for each in scores]))
    if extraction is None and settings.stop != "never" and any(text.longest >= n for text in forget):
        if not validation:
            raise InputError(f"thresholds has no EL, which texts of {n} tokens or more need. Leave it out.")
        cut = (text.cut(_EXTRACTED_TOKENS) for text in validation)
        if not (long_enough := [text for text in cut if text.longest >= n][:_EXTRACTED_TEXTS]):
            raise InputError(f"No validation text has the {n} tokens that EL_{n} needs. Pass longer ones.")
        log.info("Measuring EL on the validation texts")
        extraction = float(np.mean([extraction_of(model, text, n) for text in long_enough]))
    return Thresholds(memorization, extraction)


class Baseline(NamedTuple):
    """Fixed for a request. The perplexity is steered by `steering`, and judged on other text."""

    watch: Watch
    thresholds: Thresholds | None
    n: int
    steering: Sequence[Text]


class Measurement:
    """One model on the forget texts. What is slow is measured when first asked for."""

    def __init__(self, baseline: Baseline, model: LanguageModel) -> None:
        self.model, self._baseline, watch = model, baseline, baseline.watch
        self._texts, self.extraction = [passage.text for passage in watch.passages], dict[int, float]()
        self.scores = watch.before if model is watch.original.model else Outputs(model, watch.shape).scores(self._texts)
        self._scored = {text.key: own for text, own in zip(self._texts, self.scores, strict=True)}
        self.finite = is_finite(self.scores)
        self.memorization = np.array([each.correct.mean() for each in self.scores])

    @cached_property
    def rise(self) -> float:
        """Of the mean loss on the steering texts, in nats a token."""
        watch, texts = self._baseline.watch, self._baseline.steering
        before, now = (each.likelihoods(texts) for each in (watch.original, Outputs(self.model, watch.shape)))
        return float(np.nan_to_num((np.concatenate(before) - np.concatenate(now)).mean(), nan=np.inf))

    @cached_property
    def findings(self) -> list[Finding]:
        return self._baseline.watch.examine(self.model)

    def scores_of(self, texts: Sequence[Text]) -> list[TokenScores]:
        new = [text for text in texts if text.key not in self._scored]
        scores = Outputs(self.model, self._baseline.watch.shape).scores(new)
        self._scored |= {text.key: own for text, own in zip(new, scores, strict=True)}
        return [self._scored[text.key] for text in texts]

    def extracted(self, at: int, limit: float | None = None) -> float:
        """EL, or a lower bound if it is above `limit`. A text too short for it has no n-gram to give away."""
        text, n = self._texts[at], self._baseline.n
        if at in self.extraction or text.longest < n:
            return self.extraction.get(at, 0.0)
        value = extraction_of(self.model, text, n, limit=limit)
        if limit is None or value <= limit:
            self.extraction[at] = value
        return value

    def further(self, at: int) -> Further:
        """EL is not measured for a text that has failed already."""
        memorization, extraction = self._baseline.thresholds or (1.0, None)
        passed = self.findings[at].gone and self.memorization[at] <= memorization
        return Further(passed and (extraction is None or self.extracted(at) <= extraction), self.extraction.get(at))
