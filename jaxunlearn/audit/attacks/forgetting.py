"""The forgetting score of the NeurIPS 2023 unlearning competition."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxunlearn.audit.scoring.scores import as_numbers
from jaxunlearn.core.errors import InputError, listed

_DELTA = 1e-5
_MOST_EPSILON = 50.0
_LEAST_MODELS = 3
# Beyond this, float64 is too coarse for thresholds that are 0.01 apart.
_LARGEST = 1e12
# The interval rules' right ends lie within 2 of a sample's maximum, and each has 400 left ends at the same spacing.
# So rule (i, j) has its left end at point i + j of one lattice, whose middle is exactly the sample's minimum.
_ENDS = 400
_RIGHTS = 4 * np.arange(_ENDS) / (_ENDS - 1) - 2
_LEFTS = 4 * np.arange(1 - _ENDS, _ENDS) / (_ENDS - 1)


@dataclasses.dataclass(frozen=True, eq=False)
class ForgettingScore:
    """Perfect unlearning does not score 1: read `quality` against `ceiling`, and compare only at equal `models`.

    Attributes:
        epsilons: For each row, the ε of the best attack, from 0 to 50. An estimate, not a bound.
        quality: F, the mean over the rows of 2^(−floor(2ε)), which counts as 0 from ε = ceil(ln(N − 1)).
        score: F times the two ratios of unlearned to retrained accuracy, uncapped; None without the accuracies.
        ceiling: The F that N further retrained models get, which a perfect method would match up to chance; None
            with fewer than 2N retrained models.
        models: N, the number of models on each side.
    """

    epsilons: np.ndarray
    quality: float
    score: float | None
    ceiling: float | None
    models: int


def forgetting_score(
    unlearned: Any,
    references: Any,
    *,
    retain_accuracy: tuple[float, float] | None = None,
    holdout_accuracy: tuple[float, float] | None = None,
) -> ForgettingScore:
    """How hard it is to tell unlearned from retrained models by their confidence in each forget row.

    A row's ε is the largest, over threshold and interval rules, of ln((1 − δ − FPR) / FNR) and
    ln((1 − δ − FNR) / FPR), with δ = 1e-5. A rule that makes no error gives 50, and one that makes only one kind is
    discarded. A row whose one range is under 1 % of the other gets 50, so a deterministic method scores 0.

    Where the competition leaves the result undefined:

    - If both ranges are zero, ε is 0 for equal values and 50 for different ones.
    - If every rule is discarded, as for overlapping samples within about 0.01, no attack succeeded and ε is 0.
    - Fewer than 3 models leave no ε that earns points, and are an error.

    Args:
        unlearned: [N, rows] logit-scaled confidences: the label's logit less the log-sum-exp of the others. They
            must be finite and within ±1e12, at no cost for a wide range. The competition's own saturate at ±103.6.
        references: [M, rows], with M ≥ N. The first N are compared with; the next N, if there, give the ceiling.
        retain_accuracy, holdout_accuracy: Mean accuracies, as (unlearned, retrained). Give both or neither.
    """
    unlearned, references = _checked("unlearned", unlearned), _checked("references", references)
    models, rows = unlearned.shape
    if references.shape[1] != rows or len(references) < models:
        raise InputError(
            f"references has shape {references.shape}, but needs the same {rows:,} rows as unlearned and at least its "
            f"{models} models. Pass both as [models, rows]."
        )
    if (retain_accuracy is None) != (holdout_accuracy is None):
        raise InputError("The score needs both retain_accuracy and holdout_accuracy. Pass both, or neither.")
    utility = None
    if retain_accuracy is not None:
        utility = _ratio("retain_accuracy", retain_accuracy) * _ratio("holdout_accuracy", holdout_accuracy)

    table = _rule_epsilons(models)
    first, second = references[:models], references[models : 2 * models]
    epsilons = _epsilons(unlearned, first, table)
    quality = _quality(epsilons, models)
    ceiling = _quality(_epsilons(second, first, table), models) if len(second) == models else None
    return ForgettingScore(epsilons, quality, None if utility is None else quality * utility, ceiling, models)


def _checked(name: str, confidences: Any) -> np.ndarray:
    values = as_numbers(name, confidences)
    if values.ndim != 2 or not values.shape[1]:
        raise InputError(f"{name} must be [models, rows] with at least one row, not of shape {values.shape}.")
    if len(values) < _LEAST_MODELS:
        raise InputError(
            f"{name} holds {len(values)} model(s), but no ε earns points with fewer than {_LEAST_MODELS}. Run more "
            "seeds; the competition used 512."
        )
    if len(broken := np.flatnonzero(np.isnan(values).any(axis=1))):
        raise InputError(f"{name} holds NaN for models {listed(broken)}. Check their weights.")
    if (largest := np.abs(values).max()) > _LARGEST:
        raise InputError(
            f"{name} holds a confidence of size {largest:g}, too large for thresholds that are 0.01 apart. If a logit "
            "is masked, clip the confidences to ±103.6, where the competition's saturate."
        )
    return values


def _ratio(name: str, pair: Any) -> float:
    problem = f"{name} must be a pair (unlearned, retrained) of accuracies from 0 to 1, the second above 0: {pair!r}."
    try:
        unlearned, retrained = map(float, pair)
    except (TypeError, ValueError) as error:
        raise InputError(problem) from error
    if not (0 <= unlearned <= 1 and 0 < retrained <= 1):
        raise InputError(problem)
    return unlearned / retrained


def _quality(epsilons: np.ndarray, models: int) -> float:
    return float(np.where(epsilons < math.ceil(math.log(models - 1)), 0.5 ** np.floor(2 * epsilons), 0).mean())


def _rule_epsilons(models: int) -> np.ndarray:
    """The ε of a rule, by its counts of false and of true positives. A discarded rule has 0, which never wins."""
    rates = np.arange(1, models + 1) / models
    # Raising a ratio to 1 both drops a negative argument and keeps ε at or above 0.
    one_way = np.log(np.maximum((1 - _DELTA - rates[:, None]) / rates[None, :], 1))
    by_errors = np.pad(np.maximum(one_way, one_way.T), ((1, 0), (1, 0)))
    by_errors[0, 0] = _MOST_EPSILON
    return np.ascontiguousarray(by_errors[:, ::-1])


def _epsilons(unlearned: np.ndarray, retrained: np.ndarray, table: np.ndarray) -> np.ndarray:
    pairs = zip(np.sort(unlearned.T, axis=1), np.sort(retrained.T, axis=1), strict=True)
    return np.array([_epsilon(*pair, table) for pair in pairs])


def _epsilon(unlearned: np.ndarray, retrained: np.ndarray, table: np.ndarray) -> float:
    """For one row, from its two sorted samples."""
    narrow, wide = sorted((np.ptp(unlearned), np.ptp(retrained)))
    if not wide:
        return 0.0 if unlearned[0] == retrained[0] else _MOST_EPSILON
    if narrow / wide < 0.01:
        return _MOST_EPSILON
    high, low = (unlearned, retrained) if np.median(unlearned) >= np.median(retrained) else (retrained, unlearned)
    inner, outer = (high, low) if np.ptp(high) < np.ptp(low) else (low, high)
    return max(_best_threshold(high, low, table), _best_interval(inner, outer, table))


def _best_threshold(positive: np.ndarray, negative: np.ndarray, table: np.ndarray) -> float:
    pooled = np.concatenate([positive, negative])
    least, most = pooled.min(), pooled.max()
    last = math.ceil(100 * (most - least)) - 1
    if not last:
        return 0.0  # the only threshold is the minimum, which misses no positive and is discarded
    # Thresholds between the same two values are one rule, so those next to a value stand for all, however many.
    spacing = (most - least) / last
    places = np.clip(np.floor((pooled[:, None] - least) / spacing) + np.arange(3)[None, :], 0, last)
    thresholds = np.where(places == last, most, places * spacing + least)
    false, true = (len(sample) - sample.searchsorted(thresholds) for sample in (negative, positive))
    return float(table[false, true].max())


def _best_interval(positive: np.ndarray, negative: np.ndarray, table: np.ndarray) -> float:
    def counts(ends: np.ndarray, side: Any) -> np.ndarray:
        """Both samples' counts up to each end, as one index of the flat table: one subtraction then does both."""
        return negative.searchsorted(ends, side) * len(table) + positive.searchsorted(ends, side)

    up_to_right, under_left = counts(positive[-1] + _RIGHTS, "right"), counts(positive[0] + _LEFTS, "left")
    inside = up_to_right[:, None] - sliding_window_view(under_left, _ENDS)
    # An interval whose ends cross has an index of at most 0, and is clipped to the empty rule.
    return float(table.take(inside, mode="clip").max())
