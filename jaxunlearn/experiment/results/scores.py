"""A model's line in the results: the audit's main figures, and its distance from the retrain of the same seed.

A figure that would mean nothing is left out, with the reason.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn import metrics

from jaxunlearn import linear
from jaxunlearn.audit.reporting.report import Report
from jaxunlearn.core.data.request import Change
from jaxunlearn.experiment.config.models import ModelKind


class NotComputed(NamedTuple):
    reason: str


def utility(kind: ModelKind, change: Change, y: np.ndarray, predicted: np.ndarray, report: Report) -> dict[str, Any]:
    """From the holdout rows' labels and predictions, and from the audit."""
    if not kind.classifies:
        absent = NotComputed("the model is a regression")
        return {"accuracy": absent, "macro_f1": absent, "rmse": float(np.sqrt(np.mean((y - predicted) ** 2)))}
    figures = {
        "accuracy": float(np.mean(y == predicted)),
        # The classes are fixed by the holdout rows, so that every model is averaged over the same ones.
        "macro_f1": float(metrics.f1_score(y, predicted, labels=np.unique(y), average="macro", zero_division=0)),
        "rmse": NotComputed("the model is a classifier"),
        "retain_accuracy": _accuracy(report, "retain", "the request touches every row"),
        "forget_accuracy": _accuracy(report, "forget", "the request touches no row"),
    }
    if change.classes:
        figures["forgotten_class_accuracy"] = _accuracy(report, "forgotten_class", "no holdout row has such a class")
        figures["other_class_accuracy"] = _accuracy(report, "holdout", "no holdout row has such a class")
    return figures


def closeness(kind: ModelKind, change: Change, model: Any, retrained: Any) -> dict[str, Any]:
    """To the retrain, not to the references: there may be none, and a certified model's have other noise."""
    both = ("distance", "residual")
    if kind.family not in ("linear", "pretrained"):
        return dict.fromkeys(both, NotComputed("the model is a network, which has no one optimum"))
    if not np.array_equal(getattr(model, "classes", ()), getattr(retrained, "classes", ())):
        return dict.fromkeys(both, NotComputed("the model's classes are not the retrained model's"))
    ours, theirs = _flat(model.params), _flat(retrained.params)
    distance: Any = NotComputed("the retrained weights are all zero")
    if theirs.any():
        distance = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
    if kind.family == "pretrained":
        return {"distance": distance, "residual": NotComputed("it is measured only for linear models")}
    return {"distance": distance, "residual": linear.gradient_residual(model, change.after)}


def _accuracy(report: Report, group: str, otherwise: str) -> float | NotComputed:
    figure = report.utility.get(f"{group}_accuracy")
    return NotComputed(otherwise) if figure is None or figure.unlearned is None else figure.unlearned


def attack(report: Report, holdout_losses: np.ndarray) -> dict[str, Any] | NotComputed:
    # The audit ranks such rows last, so a wrecked model would seem to hide its rows perfectly.
    if np.isnan(holdout_losses).any():
        return NotComputed("some of the model's losses are NaN")
    if report.loss_attack_accuracy is None:
        sentence = report.not_computed["attacks"]
        return NotComputed(sentence[0].lower() + sentence[1:].removesuffix("."))
    return {"accuracy": report.loss_attack_accuracy.unlearned, "auc": report.attacks["loss"].unlearned.auc.value}


def relative(
    figures: dict[str, Any], original: dict[str, Any], retrained: dict[str, Any], *, repairs: bool
) -> dict[str, Any]:
    """The figures that compare one model's with the original's and the retrain's."""
    found = {}
    if (others := figures.get("other_class_accuracy")) is not None:
        absent = isinstance(others, NotComputed)
        found["other_class_drop"] = others if absent else original["other_class_accuracy"] - others
    if repairs:
        found["recovered"] = recovered_share(original["accuracy"], figures["accuracy"], retrained["accuracy"])
    return found


def recovered_share(poisoned: float, after: float, retrained: float) -> float | NotComputed:
    """The share of the accuracy lost to poisoning that a repair won back (Warnecke et al., 2023)."""
    if retrained <= poisoned:
        return NotComputed("the retrain is no more accurate than the poisoned model")
    return (after - poisoned) / (retrained - poisoned)


def _flat(params: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)], dtype=np.float64)
