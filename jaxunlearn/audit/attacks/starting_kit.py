"""Membership inference from the loss alone."""

import dataclasses
from typing import Any

import numpy as np

from jaxunlearn.audit.scoring.scores import as_numbers
from jaxunlearn.core.errors import InputError, listed, require_count
from jaxunlearn.core.ranks import placements

_SPLITS = 10
# Each split tests on a tenth of the balanced rows, rounded up, and that must hold a row of each side.
_LEAST_ROWS = 6


@dataclasses.dataclass(frozen=True)
class AttackResult:
    """How well the losses tell forget rows from holdout rows. Compare it with a retrained model's, often near 0.5.

    Attributes:
        accuracy: The cross-validated accuracy of a classifier on equally many rows of each.
        auc: The chance that a forget row has a lower loss than a holdout row, with ties counted as half. Near 1 is a
            leak; near 0 is over-forgetting, which gives the rows away just as well.
    """

    accuracy: float
    auc: float


def loss_attack(forget_losses: Any, holdout_losses: Any, *, seed: int = 0) -> AttackResult:
    """The simple attack of the NeurIPS 2023 unlearning competition's starting kit, and the AUC of -loss.

    The attack is scikit-learn's default logistic regression on the loss, scored over 10 stratified shuffle splits.
    The larger side is sampled down to the smaller for the accuracy; the AUC uses every row. A loss of +inf ranks
    above all others.
    """
    forget, holdout = _checked("forget_losses", forget_losses), _checked("holdout_losses", holdout_losses)
    require_count("seed", seed, least=0, most=2**32 - 1)
    return AttackResult(accuracy=_accuracy(forget, holdout, int(seed)), auc=float(placements(-forget, -holdout).mean()))


def _checked(name: str, losses: Any) -> np.ndarray:
    values = as_numbers(name, losses)
    if values.ndim != 1:
        raise InputError(f"{name} must hold one loss a row, not shape {values.shape}. See ju.audit.per_sample_loss.")
    if len(broken := np.flatnonzero(np.isnan(values) | np.isneginf(values))):
        raise InputError(f"{name} holds NaN or -inf at positions {listed(broken)}. Check the model and its loss.")
    if len(values) < _LEAST_ROWS:
        raise InputError(
            f"{name} has {len(values)} rows, too few to train and test an attack: it needs {_LEAST_ROWS}, and many "
            "more to mean much. Pool several requests, or compare the model with a retrained one."
        )
    return values


def _accuracy(forget: np.ndarray, holdout: np.ndarray, seed: int) -> float:
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedShuffleSplit, cross_val_score
    from threadpoolctl import threadpool_limits

    count, rng = min(len(forget), len(holdout)), np.random.default_rng(seed)
    sides = [side if len(side) == count else rng.choice(side, count, replace=False) for side in (holdout, forget)]
    losses, is_forget = _capped(np.concatenate(sides)), np.repeat([0, 1], count)
    splits = StratifiedShuffleSplit(_SPLITS, random_state=seed)
    # Threads gain nothing on one column, and on a busy machine they make it ten times slower.
    with threadpool_limits(1):
        scores = cross_val_score(LogisticRegression(), losses[:, None], is_forget, cv=splits, error_score="raise")
    return float(scores.mean())


def _capped(losses: np.ndarray) -> np.ndarray:
    """+inf as a value clear of all the finite ones, yet on their scale so that the classifier's solve stays sound."""
    finite = losses[np.isfinite(losses)]
    return np.minimum(losses, finite.max() + max(np.ptp(finite), 10.0) if len(finite) else 0.0)
