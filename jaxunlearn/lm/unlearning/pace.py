"""The search's factors on the learning rate and on the retain term, from what its steps achieve."""

import math

import numpy as np

from jaxunlearn.lm.unlearning.settings import Settings

# A step should move its tokens' log-odds by this much on average. Unlike a loss, those move while a token is certain.
_LEAST_MOVE, _MOST_MOVE = 0.3, 1.5
_FASTER, _SLOWER = 1.5, 0.5
_LOWEST, _HIGHEST = 0.1, 100.0
_CERTAIN = 1e-6
# The two terms are in balance if this many steps leave over this share of the way to the target.
_PATIENCE, _STALLED = 10, 0.9
_LEAST_HOLD = 1e-3


class Pace:
    """No one setting suits every model. A rate that the user gave is never exceeded, and an optimiser keeps its own.

    Attributes:
        scale, hold: The factors on the learning rate and on the retain term.
    """

    def __init__(self, settings: Settings) -> None:
        adapts = settings.stop == "text" and settings.optimizer is None
        is_ours = adapts and settings.learning_rate is None
        self._limits = _LOWEST if adapts else 1.0, _HIGHEST if is_ours else 1.0
        # Only the budget would show that the model is held too loosely.
        self._least_hold = _LEAST_HOLD if is_ours and settings.max_perplexity_increase is not None else 1.0
        self.scale, self.hold, self._nearest, self._waited = 1.0, 1.0, math.inf, 0

    def follow(self, before: np.ndarray, after: np.ndarray, distance: float) -> None:
        """From those tokens' log-likelihoods on either side of a step, and how far the target then is."""
        move = np.abs(_log_odds(after) - _log_odds(before)).mean()
        factor = _FASTER if move < _LEAST_MOVE else _SLOWER if move > _MOST_MOVE else 1.0
        self.scale = float(np.clip(factor * self.scale, *self._limits))
        self._waited += 1
        if not distance or distance < _STALLED * self._nearest:
            self._nearest, self._waited = distance or math.inf, 0
        elif self._waited >= _PATIENCE:
            self.hold, self._waited = max(_SLOWER * self.hold, self._least_hold), 0

    def ease(self) -> None:
        """Back towards the first settings, since these have cost too much."""
        self.scale = max(_SLOWER * self.scale, min(self.scale, 1.0))
        self.hold, self._waited = min(self.hold / _SLOWER, 1.0), 0


def _log_odds(log_likelihood: np.ndarray) -> np.ndarray:
    bounded = np.minimum(log_likelihood, -_CERTAIN)
    return bounded - np.log(-np.expm1(bounded))
