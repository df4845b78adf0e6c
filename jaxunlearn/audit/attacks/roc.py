"""How well scores tell members from other rows. A higher score always means a member."""

from typing import Any

import numpy as np
from scipy import stats

from jaxunlearn.audit.reporting.figures import Estimate, Separation
from jaxunlearn.audit.scoring.scores import as_numbers
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.ranks import placements

RATES = (0.001, 0.01, 0.1)
_TAIL = 0.025
_MOST_POINTS = 300


def separation(forget_scores: Any, holdout_scores: Any) -> Separation:
    """The AUC, the true-positive rates at low false-positive rates, and the ROC curve of any attack's scores.

    Args:
        forget_scores, holdout_scores: One score a row, higher for a row that looks trained on.
    """
    forget, holdout = _checked("forget_scores", forget_scores), _checked("holdout_scores", holdout_scores)
    rates = {rate: _tpr(forget, holdout, rate) if rate * len(holdout) >= 1 else None for rate in RATES}
    return Separation(_auc(forget, holdout), rates, _curve(forget, holdout))


def caught(forget: np.ndarray, holdout: np.ndarray, false_positives: int) -> np.ndarray:
    """The forget rows above the lowest threshold that lets through at most that many holdout rows."""
    if false_positives >= len(holdout):
        return np.ones(len(forget), bool)
    return forget > np.sort(holdout)[-false_positives - 1]


def _checked(name: str, scores: Any) -> np.ndarray:
    values = as_numbers(name, scores)
    if values.ndim != 1 or len(values) < 2 or np.isnan(values).any():
        raise InputError(f"{name} must hold one score for each of two or more rows, and no NaN; not {values.shape}.")
    return values


def _auc(forget: np.ndarray, holdout: np.ndarray) -> Estimate:
    """With DeLong's variance."""
    sides = placements(forget, holdout), placements(holdout, forget)
    auc = float(sides[0].mean())
    reach = stats.norm.isf(_TAIL) * np.sqrt(sum(side.var(ddof=1) / len(side) for side in sides))
    # That variance is zero when the sides do not overlap, however few the rows.
    reach = float(max(reach, 1 / min(len(forget), len(holdout))))
    return Estimate(auc, max(auc - reach, 0.0), min(auc + reach, 1.0))


def _tpr(forget: np.ndarray, holdout: np.ndarray, rate: float) -> Estimate:
    """The threshold is uncertain too, so each end is Clopper and Pearson's at that end of the threshold's range."""
    strictest, loosest = stats.binom.interval(1 - 2 * _TAIL, len(holdout), rate)
    low, value, high = (
        int(caught(forget, holdout, int(allowed)).sum()) for allowed in (strictest, rate * len(holdout), loosest)
    )
    count = len(forget)
    return Estimate(
        value / count,
        float(stats.beta.ppf(_TAIL, low, count - low + 1)) if low else 0.0,
        float(stats.beta.isf(_TAIL, high + 1, count - high)) if high < count else 1.0,
    )


def _curve(forget: np.ndarray, holdout: np.ndarray) -> list[tuple[float, float]]:
    thresholds = np.unique(np.concatenate([forget, holdout]))[::-1]
    if len(thresholds) > _MOST_POINTS:
        # Dense where false positives are few, which is the part that a log scale shows.
        thresholds = thresholds[np.unique(np.geomspace(1, len(thresholds), _MOST_POINTS).round().astype(int)) - 1]
    fpr, tpr = ((len(side) - np.sort(side).searchsorted(thresholds)) / len(side) for side in (holdout, forget))
    return [(0.0, 0.0), *zip(fpr.tolist(), tpr.tolist(), strict=True)]
