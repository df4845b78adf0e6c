"""Attacks that judge each row against what other models make of that same row."""

from typing import Any

import numpy as np
from scipy import special

from jaxunlearn.audit.scoring.scores import as_numbers
from jaxunlearn.core.errors import InputError, require_number

# A row's own variance is noisy with few models, so the variance of all rows counts as this many more.
_POOLED_MODELS = 16
# Differences under this share of the signals' own spread are rounding, as between two solves of a convex problem.
_RESOLUTION = 1e-4


def lira(signals: Any, outs: Any, ins: Any = None) -> np.ndarray:
    """The likelihood-ratio attack (Carlini et al., 2022). Higher means a member.

    Offline, it gives z = (φ − μ_out) / σ_out, of which the paper's score is the normal CDF. With `ins` it gives
    ln N(φ; μ_in, σ_in²) − ln N(φ; μ_out, σ_out²), of which the chance of membership is the sigmoid. That is U-LiRA
    (Hayes et al., 2024) if `ins` are from models that trained on the row and then unlearned it.

    Args:
        signals: The target model's `logit_confidence` for each row.
        outs, ins: Models by rows: the same from models trained without and with each row. NaN marks a model that
            is on the other side for that row.
    """
    signals = _signals("signals", signals)
    deviations, scale = _standardised(signals, _by_model("outs", outs, signals))
    if ins is None:
        return deviations
    inside, inside_scale = _standardised(signals, _by_model("ins", ins, signals))
    return (deviations**2 - inside**2) / 2 + np.log(scale / inside_scale)


def rmia(
    signals: Any, outs: Any, population: Any, population_outs: Any, *, a: float = 0.3, gamma: float = 1.0
) -> np.ndarray:
    """The offline robust attack (Zarifzadeh et al., 2024): the share of population rows that each row outdoes.

    Row x outdoes row z if ratio(x) / ratio(z) > γ, where ratio = p / (((1 + a) p_out + (1 − a)) / 2).

    Args:
        signals, outs: As in `lira`.
        population, population_outs: The same for rows that no model was trained on.
    """
    require_number("a", a, zero=True)
    require_number("gamma", gamma)
    if a > 1:
        raise InputError(f"a must be between 0 and 1, not {a!r}.")
    signals, population = _signals("signals", signals), _signals("population", population)
    own = rmia_ratio(signals, _by_model("outs", outs, signals), a)
    others = np.sort(rmia_ratio(population, _by_model("population_outs", population_outs, population), a))
    return others.searchsorted(own - np.log(gamma)) / len(others)


def rmia_ratio(signals: np.ndarray, outs: np.ndarray, a: float = 0.3) -> np.ndarray:
    """The logarithm of the ratio. For one target model it ranks rows as RMIA does, with fewer ties."""
    return special.log_expit(signals) - np.log(((1 + a) * np.nanmean(special.expit(outs), axis=0) + 1 - a) / 2)


def _standardised(signals: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, freedom = np.nanmean(others, axis=0), (~np.isnan(others)).sum(axis=0) - 1
    squares = np.nansum((others - mean) ** 2, axis=0)
    pooled = squares.sum() / max(freedom.sum(), 1)
    least = _RESOLUTION * (mean.std() or 1.0)
    scale = np.maximum(np.sqrt((squares + _POOLED_MODELS * pooled) / (freedom + _POOLED_MODELS)), least)
    return np.where(np.abs(signals - mean) > least, signals - mean, 0) / scale, scale


def _signals(name: str, values: Any) -> np.ndarray:
    values = as_numbers(name, values)
    if values.ndim != 1 or not len(values) or not np.isfinite(values).all():
        raise InputError(f"{name} must hold one finite number a row, as from ju.audit.logit_confidence.")
    return values


def _by_model(name: str, values: Any, signals: np.ndarray) -> np.ndarray:
    values = as_numbers(name, values)
    if values.shape[1:] != signals.shape:
        raise InputError(f"{name} must have shape (models, {len(signals)}), not {values.shape}.")
    if np.isinf(values).any() or np.isnan(values).all(axis=0).any():
        raise InputError(f"{name} must hold a number for each row from at least one model, and no infinity.")
    return values
