"""The least ε that explains an attack's success (Jagielski et al., 2020; Nasr et al., 2021)."""

from typing import Any

import numpy as np
from scipy import stats

from jaxunlearn.audit.scoring.scores import as_numbers
from jaxunlearn.core.errors import InputError, require_number


def epsilon_bound(with_rows: Any, without_rows: Any, *, delta: float = 0.0, confidence: float = 0.95) -> float:
    """A lower bound on ε from an attack's scores: ln((1 − δ − FPR) / FNR), or the same with the two rates swapped.

    The first half of each side's trials chooses the threshold. The second half gives Clopper-Pearson upper bounds on
    the two error rates. A result of 0 proves nothing.

    >>> from jaxunlearn import audit
    >>> round(audit.epsilon_bound([1.0] * 200, [0.0] * 200), 2)
    3.28

    Args:
        with_rows, without_rows: One score for each independent trial, such as a model trained afresh, that had and
            that never had the rows. A higher score says that it had them. The rows of one model are not such trials.
        delta: The δ of the claim to be tested.
        confidence: The chance that the bound is at most the true ε.
    """
    require_number("delta", delta, zero=True, below=1)
    require_number("confidence", confidence, below=1)
    choosing, counting = zip(_halves("with_rows", with_rows), _halves("without_rows", without_rows), strict=True)

    def bounds(ins: np.ndarray, outs: np.ndarray, thresholds: Any) -> np.ndarray:
        missed, passed = (np.sort(side).searchsorted(thresholds, "right") for side in (ins, outs))
        return bound_from_errors(missed, len(ins), len(outs) - passed, len(outs), delta, confidence)

    seen = np.unique(np.concatenate(choosing))
    # Between the scores, where new ones are least likely to fall on the wrong side.
    thresholds = np.append(seen[:-1] / 2 + seen[1:] / 2, seen[-1])
    return float(bounds(*counting, thresholds[bounds(*choosing, thresholds).argmax()]))


def bound_from_errors(missed: Any, ins: int, alarms: Any, outs: int, delta: float, confidence: float) -> np.ndarray:
    """The bound for an attack that missed so many of `ins` trials and raised so many false alarms in `outs`."""
    fnr, fpr = (_upper(*side, (1 - confidence) / 2) for side in ((missed, ins), (alarms, outs)))
    return np.log(np.maximum(1, np.maximum((1 - delta - fpr) / fnr, (1 - delta - fnr) / fpr)))


def _upper(errors: Any, trials: int, tail: float) -> np.ndarray:
    return np.where(errors < trials, stats.beta.isf(tail, errors + 1, np.maximum(trials - errors, 1)), 1.0)


def _halves(name: str, scores: Any) -> list[np.ndarray]:
    values = as_numbers(name, scores)
    if values.ndim != 1 or len(values) < 2 or not np.isfinite(values).all():
        raise InputError(f"{name} must hold one finite score for each of two or more trials, not {scores!r:.60}.")
    return np.split(values, [len(values) // 2])
