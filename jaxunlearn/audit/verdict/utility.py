"""What a model can still do, beside what a retrained one can."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from jaxunlearn.audit.reporting.figures import Figure, Histogram
from jaxunlearn.audit.scoring.rows import FEWEST_ROWS, Roles
from jaxunlearn.audit.scoring.scores import WITH_OUTPUTS, Scores, bounded, stacked
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict.checks import ORIGINAL, REFERENCES, Evidence, row_errors, to_references

_AGREEMENT_MARGIN = 0.3
_BINS = 30
_LEAST_LOSS = 1e-6


def utility_figures(models: Sequence[Scores], roles: Roles) -> dict[str, Figure]:
    figures = _means(models, roles, "loss", "losses") if roles.labels is None else {}
    return figures | (_means(models, roles, "accuracy", "correct") if _have_answers(models) else {})


def _have_answers(models: Sequence[Scores]) -> bool:
    """As multi-label models have too, though they have no classes."""
    return all(model.groups.holdout.correct is not None for model in models)


def _means(models: Sequence[Scores], roles: Roles, name: str, field: str) -> dict[str, Figure]:
    holdout = stacked(models, "holdout", field)
    groups = {
        "forget": stacked(models, "forget", field),
        "retain": stacked(models, "retain", field),
        "holdout": holdout[:, roles.remaining],
        "forgotten_class": holdout[:, ~roles.remaining],
    }
    return {f"{group}_{name}": Figure.of(values.mean(axis=1)) for group, values in groups.items() if values.size}


def class_accuracies(models: Sequence[Scores], labels: np.ndarray) -> dict[Any, np.ndarray]:
    """For each label of the holdout rows, every model's accuracy."""
    distinct, group, counts = np.unique(labels, return_inverse=True, return_counts=True)
    right = np.stack([np.bincount(group, correct) for correct in stacked(models, "holdout", "correct")])
    return dict(zip(distinct.tolist(), (right / counts).T, strict=True))


def utility_evidence(models: Sequence[Scores], roles: Roles, settings: Settings) -> list[Evidence]:
    """With no references, a deletion is held to the original's utility. Changed rows may rightly cost some."""
    against = ""
    if not models[REFERENCES]:
        if not roles.deleted.all():
            return []
        models, against = [*models, models[ORIGINAL]], ", with the original in place of references"
    if not roles.remaining.any():
        return []

    def evidence(name: str, title: str, rows: np.ndarray, margin: float, **sides: Any) -> Evidence:
        return Evidence(name, title + against, "utility", rows.mean(axis=1), row_errors(rows), margin, **sides)

    found, sides = [], {"above": None, "below": "utility_lost"}
    if _have_answers(models):
        correct = stacked(models, "holdout", "correct")[:, roles.remaining].astype(float)
        found.append(evidence("holdout_accuracy", "the holdout accuracy", correct, settings.max_drop, **sides))
    if roles.labels is None:
        losses = bounded(stacked(models, "holdout", "losses"))
        margin = settings.max_loss_increase * abs(float(losses[REFERENCES].mean()))
        found.append(evidence("holdout_loss", "the mean holdout loss", losses, margin, above="utility_lost"))
        return found + _agreement(models)
    _, group, counts = np.unique(roles.labels.holdout[roles.remaining], return_inverse=True, return_counts=True)
    # Where one class is most of the rows, a model that predicts nothing else loses little plain accuracy.
    balanced = correct * len(group) / (len(counts) * counts[group])
    title = "the mean of the classes' accuracies"
    return [*found, evidence("balanced_accuracy", title, balanced, settings.max_drop, **sides)]


def _agreement(models: Sequence[Scores]) -> list[Evidence]:
    """Overfitted references can have a higher loss than a constant has. But a constant finds no row easy or hard."""
    signals = stacked(models[: 2 + WITH_OUTPUTS], "holdout", "signal")
    if len(signals[REFERENCES]) < 2 or (rows := signals.shape[1]) < FEWEST_ROWS:
        return []
    ranks = stats.rankdata(signals, axis=1) - (rows + 1) / 2
    ranks /= np.maximum(np.linalg.norm(ranks, axis=1, keepdims=True), 1)
    values = to_references(ranks, np.dot)
    title = "the rank correlation of the holdout losses with the references'"
    errors = [rows**-0.5] * 2
    return [Evidence("loss_agreement", title, "utility", values, errors, _AGREEMENT_MARGIN, None, "utility_lost")]


def histogram(models: Sequence[Scores], roles: Roles) -> Histogram:
    forget, holdout = (stacked(models[:3], group, "losses") for group in ("forget", "holdout"))
    if roles.attacked.any() and roles.compared.any():
        forget, holdout = forget[:, roles.attacked], holdout[:, roles.compared]
    losses = np.hstack([forget, holdout])
    seen = bounded(losses[np.isfinite(losses)])
    low, high = np.quantile(seen, [0.001, 0.999]) if len(seen) else (0.0, 1.0)
    if logarithmic := bool(low >= 0):
        low = max(low, _LEAST_LOSS * min(high, 1.0)) or _LEAST_LOSS
        edges = np.geomspace(low, max(high, 2 * low), _BINS + 1)
    else:
        edges = np.linspace(low, max(high, low + abs(low) / 2), _BINS + 1)

    def counted(values: np.ndarray) -> list[int]:
        return np.histogram(np.clip(values, edges[0], edges[-1]), edges)[0].tolist()

    names = ("unlearned", "original", "reference")
    counts = {n: {"forget": counted(f), "holdout": counted(h)} for n, f, h in zip(names, forget, holdout, strict=False)}
    return Histogram(edges.tolist(), logarithmic, counts)
