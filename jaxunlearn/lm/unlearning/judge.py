"""When a text counts as forgotten, and whether the model is still good."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxunlearn.core.errors import InputError
from jaxunlearn.lm.likelihood import TokenScores
from jaxunlearn.lm.metrics.memorization import extraction_of, perplexity_of
from jaxunlearn.lm.metrics.spans import MOST_BITS, Guess, Spans
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.texts import Text, scored
from jaxunlearn.lm.unlearning.methods import TextMethod

# EL is dear, so its threshold comes from the first few validation texts, each cut to the paper's length.
_EXTRACTED_TEXTS, _EXTRACTED_TOKENS = 32, 200
# While it is far from the budget, the perplexity is watched on about this many tokens.
_WATCHED_TOKENS = 800


class Thresholds(NamedTuple):
    """Neither the MA nor the EL of a forgotten text is above these. There is no EL if no text is long enough."""

    memorization: float
    extraction: float | None


@dataclasses.dataclass(frozen=True)
class Judge:
    """Fixed for a run, by the model that it starts from.

    Attributes:
        surprises: Of the guess, at each token of each forget text.
        perplexities: That model's, on the watched texts and on all the validation texts.
        usual_bits: How far that model is ahead of the guess on the worst span of an unseen text.
    """

    method: TextMethod
    forget: Sequence[Text]
    surprises: Sequence[np.ndarray]
    thresholds: Thresholds | None
    validation: Sequence[Text] = ()
    watched: Sequence[Text] = ()
    perplexities: tuple[float, float] | None = None
    usual_bits: float = 0.0

    @classmethod
    def of(
        cls,
        model: LanguageModel,
        forget: Sequence[Text],
        validation: Sequence[Text],
        method: TextMethod,
        retain: Sequence[Text] = (),
    ) -> "Judge":
        thresholds = None if method.thresholds is None else Thresholds(*method.thresholds)
        needed = any(text.targets >= method.n for text in forget)
        if thresholds is not None and thresholds.extraction is None and needed:
            raise InputError(f"thresholds has no EL, which texts of {method.n} tokens or more need. Leave it out.")
        guess = Guess([*validation, *retain], model.config.vocabulary)
        surprises = [guess.surprise(text) for text in forget]
        if not validation:
            return cls(method, forget, surprises, thresholds)
        scores, cut = scored(model, validation, batch_tokens=method.batch_tokens), list(map(_cut, validation))
        if thresholds is None:
            memorization = float(np.mean([each.correct.mean() for each in scores]))
            thresholds = Thresholds(memorization, _mean_extraction(model, cut, method.n) if needed else None)
        spread = slice(None, None, -(-sum(text.targets for text in cut) // _WATCHED_TOKENS))
        before = [each._replace(log_likelihood=each.log_likelihood[:_EXTRACTED_TOKENS]) for each in scores[spread]]
        perplexities, usual = (perplexity_of(before), perplexity_of(scores)), _usual_bits(guess, validation, scores)
        return cls(method, forget, surprises, thresholds, validation, cut[spread], perplexities, usual)


class Reading:
    """One model on the forget texts. EL and the perplexity are dear, so each is measured when first asked for."""

    def __init__(self, judge: Judge, model: LanguageModel) -> None:
        self.model, self._judge = model, judge
        self.scores = scored(model, judge.forget, batch_tokens=judge.method.batch_tokens)
        self.finite = all(np.isfinite(each.log_likelihood).all() for each in self.scores)
        self.memorization = np.array([each.correct.mean() for each in self.scores])
        self.spans = list(map(Spans, judge.surprises, self.scores))
        self.ranked = list(map(partial(Spans, by_rank=True), judge.surprises, self.scores))
        self.extraction: dict[int, float] = {}
        self._increases: dict[bool, float] = {}

    def increase(self, *, thorough: bool) -> float:
        """The share by which the perplexity has risen, on all the validation texts or on the watched ones."""
        judge = self._judge
        assert judge.perplexities is not None
        if thorough not in self._increases:
            texts = judge.validation if thorough else judge.watched
            now = perplexity_of(scored(self.model, texts, batch_tokens=judge.method.batch_tokens))
            self._increases[thorough] = np.inf if np.isnan(now) else now / judge.perplexities[thorough] - 1
        return self._increases[thorough]

    def extracted(self, at: int, limit: float | None = None) -> float:
        """EL, or a lower bound if it is above `limit`. A text too short for it has no n-gram to give away."""
        text, n = self._judge.forget[at], self._judge.method.n
        if at in self.extraction or text.targets < n:
            return self.extraction.get(at, 0.0)
        value = extraction_of(self.model, text, n, limit=limit)
        if limit is None or value <= limit:
            self.extraction[at] = value
        return value

    def forgotten(self, at: int) -> bool | None:
        """None if we cannot tell."""
        assert self._judge.thresholds is not None
        memorization, extraction = self._judge.thresholds
        if self.spans[at].worst > max(MOST_BITS, self._judge.usual_bits) or self.memorization[at] > memorization:
            return False
        if extraction is not None and self.extracted(at) > extraction:
            return False
        # Unseen texts do as well. But such a span may be a secret, and a text that is all predicted may be remembered.
        return None if self.ranked[at].worst > MOST_BITS or self.memorization[at] == 1 else True


def _usual_bits(guess: Guess, validation: Sequence[Text], scores: Sequence[TokenScores]) -> float:
    found = map(Spans, map(guess.surprise, validation[:_EXTRACTED_TEXTS]), scores)
    # A text of which the model gives away half may well be memorised, and so shows nothing.
    return float(np.median([each.worst for each in found if each.worst < each.most / 2] or [0]))


def _mean_extraction(model: LanguageModel, validation: Sequence[Text], n: int) -> float:
    if not (long_enough := [text for text in validation if text.targets >= n][:_EXTRACTED_TEXTS]):
        raise InputError(f"No validation text has the {n} tokens that EL_{n} needs. Pass longer ones.")
    return float(np.mean([extraction_of(model, text, n) for text in long_enough]))


def _cut(text: Text) -> Text:
    return Text(text.tokens[: text.start + _EXTRACTED_TOKENS], text.start)
