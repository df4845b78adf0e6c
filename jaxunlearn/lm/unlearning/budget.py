"""The perplexity budget, read on validation texts that the run neither trains on nor steers by."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import scipy.special

from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.training.judge import Check

_STEERING_EVERY = 4
_TEXT_TOKENS, _FIRST_TOKENS, _FIRST_TEXTS = 128, 1024, 12


class Allowance:
    """
    Attributes:
        steering: The validation texts that the run may use.
    """

    def __init__(self, original: Outputs, validation: Sequence[Text], limit: float | None) -> None:
        texts = sorted(validation, key=lambda text: hashlib.sha256(text.tokens.tobytes()).digest())
        self.steering = texts[_STEERING_EVERY - 1 :: _STEERING_EVERY]
        self._held_out = [text.cut(_TEXT_TOKENS) for at, text in enumerate(texts, 1) if at % _STEERING_EVERY]
        self._original, self._limit = original, math.inf if limit is None else limit

    def check(self, model: LanguageModel) -> Check:
        """The share by which the perplexity has risen. More texts are read until it is clearly within the limit."""
        now, counts = Outputs(model, self._original.shape), np.array([text.targets for text in self._held_out])
        count = max(np.searchsorted(np.cumsum(counts), _FIRST_TOKENS) + 1, _FIRST_TEXTS)
        while True:
            texts, tokens = self._held_out[:count], counts[:count]
            before, after = (np.array(list(map(np.sum, each.likelihoods(texts)))) for each in (self._original, now))
            rise = float((before - after).sum() / tokens.sum())
            error = math.inf
            if len(texts) > 1:
                error = np.std(before - after - rise * tokens, ddof=1) / math.sqrt(len(texts)) / tokens.mean()
                error *= scipy.special.stdtrit(len(texts) - 1, 0.95) / 1.5
            check = Check("perplexity_increase", math.expm1(rise), self._limit, math.exp(rise) * error)
            if count >= len(counts) or check._replace(error=3 * check.error).surely_met:
                return check
            count *= 3
