"""When a text counts as forgotten, and whether the model is still good."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxunlearn.core.errors import InputError
from jaxunlearn.lm.memorization import extraction_of, perplexity_of
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.texts import Text, scored

# EL is dear, so its threshold comes from the first few validation texts, each cut to the paper's length.
_EXTRACTED_TEXTS, _EXTRACTED_TOKENS = 32, 200
# The perplexity is watched on this many tokens during a run, and measured on all before the run ends.
_WATCHED_TOKENS = 800


class Thresholds(NamedTuple):
    """A text is forgotten when neither its MA nor its EL is above these."""

    memorization: float
    extraction: float


@dataclasses.dataclass(frozen=True)
class Judge:
    """Fixed for a run, by the model that it starts from.

    Attributes:
        perplexities: That model's, on the watched texts and on all the validation texts.
    """

    thresholds: Thresholds | None
    validation: Sequence[Text]
    watched: Sequence[Text]
    perplexities: tuple[float, float] | None

    @classmethod
    def of(cls, model: LanguageModel, validation: Sequence[Text], given: Thresholds | None, n: int) -> "Judge":
        if not validation:
            return cls(given, (), (), None)
        scores, watched = scored(model, validation), list[Text]()
        for text in validation:
            if sum(each.targets for each in watched) < _WATCHED_TOKENS - _EXTRACTED_TOKENS // 2:
                watched.append(_cut(text))
        before = [each._replace(log_likelihood=each.log_likelihood[:_EXTRACTED_TOKENS]) for each in scores]
        if given is None:
            if not (long_enough := [_cut(text) for text in validation if text.targets >= n][:_EXTRACTED_TEXTS]):
                raise InputError(f"No validation text has the {n} tokens that EL_{n} needs. Pass longer ones.")
            extraction = np.mean([extraction_of(model, text, n) for text in long_enough])
            given = Thresholds(float(np.mean([each.correct.mean() for each in scores])), float(extraction))
        return cls(given, validation, watched, (perplexity_of(before[: len(watched)]), perplexity_of(scores)))

    def increase(self, model: LanguageModel, *, thorough: bool) -> float:
        """The share by which the validation perplexity has risen."""
        assert self.perplexities is not None
        now = perplexity_of(scored(model, self.validation if thorough else self.watched))
        return float(np.nan_to_num(now / self.perplexities[thorough] - 1, nan=np.inf, posinf=np.inf))


def _cut(text: Text) -> Text:
    return Text(text.tokens[: text.start + _EXTRACTED_TOKENS], text.start)
