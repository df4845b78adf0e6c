"""The perplexity budget: on validation texts that the run does not steer by, and over all requests since training."""

import hashlib
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from jaxunlearn.core.history import Drift
from jaxunlearn.lm.inference.texts import Text, window_size, windows
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.training.judge import CONFIDENCE, Check

log = logging.getLogger(__name__)

_STEERING_EVERY = 3
# A passage fits any request's micro-batch, so each request scores it with the same context.
_PASSAGE_TOKENS = 128
# Of fewer texts than this, more than the first passage of each is read.
_FEW_TEXTS, _WANTED_PASSAGES = 16, 64
_FIRST_TOKENS, _FIRST_PASSAGES, _MOST_PASSAGES = 1024, 12, 1024
# With fewer, their spread says too little about other text.
_FEWEST_PASSAGES = 3
# Reading stops early only this far inside the limit, in margins, so that looking often does not buy a pass.
_CLEARLY = 3
_MOST_LOSS = 700.0

_NO_LIMIT = "No perplexity budget was set, so the model may have been harmed. Set max_perplexity_increase."
_TOO_FEW = "There is too little validation text to tell how far the perplexity rose. Pass dozens of texts."
_TOO_CLOSE = (
    "The rise in perplexity is within its sampling error of the budget. Pass more validation texts, or allow a higher "
    "max_perplexity_increase."
)


class Reading(NamedTuple):
    """What one model has cost. `drift` is for its record, and `figures` for the diagnostics."""

    checks: list[Check]
    doubt: str | None
    drift: Drift | None
    figures: dict[str, Any]


class Allowance:
    """
    Args:
        past: What earlier requests have cost the original model.

    Attributes:
        steering: The validation text that the run may use: every third passage.
    """

    def __init__(self, original: Outputs, validation: Sequence[Text], limit: float | None, past: Drift | None) -> None:
        self._original, self._limit, self._past = original, limit, past
        passages = _passages(validation, min(_PASSAGE_TOKENS, window_size(original.model)))
        self.steering = passages[_STEERING_EVERY - 1 :: _STEERING_EVERY]
        self._held_out = [each for at, each in enumerate(passages, 1) if at % _STEERING_EVERY][:_MOST_PASSAGES]
        self._tokens = np.array([each.targets for each in self._held_out])
        self._digest = hashlib.sha256(b"".join(map(_digest, self._held_out))).hexdigest()

    @property
    def left(self) -> float:
        """How far the mean loss may still rise, in nats a token."""
        return math.inf if self._limit is None else math.log1p(self._limit) - (self._past.rise if self._past else 0.0)

    def read(self, model: LanguageModel | None) -> Reading:
        """Of a model, or with None of the original. More is read until the rise is clearly within the limit."""
        if not self._held_out:
            figures = dict.fromkeys(("perplexity_before", "perplexity_increase", "perplexity_error"))
            return Reading([], _NO_LIMIT, self._past, figures | {"perplexity_requests": 0})
        log.info("Measuring the perplexity")
        now, past = self._original if model is None else Outputs(model, self._original.shape), self._past
        count = max(int(np.searchsorted(np.cumsum(self._tokens), _FIRST_TOKENS)) + 1, _FIRST_PASSAGES)
        found = []
        if past and past.texts == self._digest and len(past.losses) <= len(self._held_out):
            found.append(self._since(past, now))
            count = 3 * len(past.losses) if len(past.losses) < len(self._held_out) else 0
        while count and not (found and self._check(found[-1], _CLEARLY).surely_met):
            losses = tuple(self._losses(self._original, count).tolist())
            start = (past.rise, past.error) if past else (0.0, 0.0)
            found.append(self._since(Drift(self._digest, losses, *start, *start, past.requests if past else 0), now))
            count = 3 * count if count < len(self._held_out) else 0
        return self._reading(min(reversed(found), key=lambda each: each.error))

    def _since(self, start: Drift, now: Outputs) -> Drift:
        """A paired comparison. Errors add up in full, since two requests may well harm the same texts."""
        tokens = self._tokens[: len(start.losses)]
        changes = np.nan_to_num(self._losses(now, len(tokens)) - start.losses, nan=math.inf)
        changes = np.minimum(changes, _MOST_LOSS * tokens)
        rise, error = float(changes.sum() / tokens.sum()), math.inf if changes.any() else 0.0
        if len(tokens) >= _FEWEST_PASSAGES:
            error = float(np.std(changes - rise * tokens, ddof=1) / math.sqrt(len(tokens)) / tokens.mean())
            # Widened so that the judge's margin is the one-sided 95 % bound of Student's t.
            error *= float(scipy.special.stdtrit(len(tokens) - 1, 0.95)) / CONFIDENCE
        total = min(start.earlier_rise + rise, _MOST_LOSS)
        return start._replace(rise=total, error=start.earlier_error + error, requests=start.requests + 1)

    def _losses(self, outputs: Outputs, count: int) -> np.ndarray:
        return np.array([-each.sum(dtype=float) for each in outputs.likelihoods(self._held_out[:count])])

    def _check(self, drift: Drift, margins: int = 1) -> Check:
        limit = math.inf if self._limit is None else self._limit
        return Check("perplexity_increase", math.expm1(drift.rise), limit, margins * math.exp(drift.rise) * drift.error)

    def _reading(self, drift: Drift) -> Reading:
        check, is_known = self._check(drift), math.isfinite(drift.error)
        before = sum(drift.losses) / self._tokens[: len(drift.losses)].sum() - drift.earlier_rise
        figures = {
            "perplexity_before": math.exp(min(before, _MOST_LOSS)),
            "perplexity_increase": check.value,
            "perplexity_error": check.error if math.isfinite(check.error) else None,
            "perplexity_requests": drift.requests,
        }
        # A rise of unknown error would leave every later request unchecked, so it counts as its own error.
        kept = drift if is_known else drift._replace(error=drift.earlier_error + abs(drift.rise - drift.earlier_rise))
        if self._limit is None:
            return Reading([], _NO_LIMIT, kept, figures)
        return Reading([check], None if check.surely_met else _TOO_CLOSE if is_known else _TOO_FEW, kept, figures)


def recording(model: LanguageModel, reading: Reading) -> LanguageModel:
    return model.replace(history=model.history._replace(drift=reading.drift))


def _passages(texts: Sequence[Text], size: int) -> list[Text]:
    """Without repeats, in an order that does not depend on the order given."""
    most = 1 if len(texts) >= _FEW_TEXTS else -(-_WANTED_PASSAGES // max(len(texts), 1))
    pieces = (each.piece for text in texts for each in windows([text.cut(most * size)], size)[:most])
    found = {_digest(piece): piece for piece in pieces}
    return [found[key] for key in sorted(found)]


def _digest(text: Text) -> bytes:
    return hashlib.sha256(text.key).digest()
