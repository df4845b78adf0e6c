"""A model's line in the results: the audit's main figures, and its distance from the retrain of the same seed.

A figure that would mean nothing is left out, with the reason.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn import metrics

from jaxunlearn.audit.reporting.report import Report
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.experiment.config.models import ModelKind
from jaxunlearn.experiment.config.models.linear import Linear


class NotComputed(NamedTuple):
    reason: str


class Score(NamedTuple):
    figures: dict[str, Any]
    holdout_losses: np.ndarray


@dataclasses.dataclass(frozen=True)
class Scorer:
    kind: ModelKind
    change: Change
    holdout: Dataset
    retrained: Any

    def __call__(self, model: Any, report: Report) -> Score:
        predicted, losses = self.kind.predictions_and_losses(model, self.holdout)
        figures = self._closeness(model) | self._utility(predicted)
        if self.kind.classifies:
            figures["retain_accuracy"] = _accuracy(report, "retain", "the request touches every row")
            figures["forget_accuracy"] = _accuracy(report, "forget", "the request touches no row")
        if self.kind.classifies and self.change.classes:
            for key, group in {"forgotten_class": "forgotten_class", "other_class": "holdout"}.items():
                figures[f"{key}_accuracy"] = _accuracy(report, group, "no holdout row has such a class")
        return Score(figures | {"attack": _attack(report, losses)}, losses)

    def _closeness(self, model: Any) -> dict[str, Any]:
        both = ("distance", "residual")
        if not isinstance(self.kind, Linear):
            return dict.fromkeys(both, NotComputed("the model is a network, which has no one optimum"))
        if not np.array_equal(getattr(model, "classes", ()), getattr(self.retrained, "classes", ())):
            return dict.fromkeys(both, NotComputed("the model's classes are not the retrained model's"))
        return {"distance": self._distance(model), "residual": self.kind.residual(model, self.change.after)}

    def _distance(self, model: Any) -> float | NotComputed:
        """Not to the references: there may be none, and a certified model's have other noise."""
        ours, theirs = (_flat(each.params) for each in (model, self.retrained))
        if not theirs.any():
            return NotComputed("the retrained weights are all zero")
        return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))

    def _utility(self, predicted: np.ndarray) -> dict[str, float | NotComputed]:
        y = self.holdout.y
        if not self.kind.classifies:
            absent = NotComputed("the model is a regression")
            return {"accuracy": absent, "macro_f1": absent, "rmse": float(np.sqrt(np.mean((y - predicted) ** 2)))}
        # The classes are fixed by the holdout rows, so that every model is averaged over the same ones.
        macro_f1 = metrics.f1_score(y, predicted, labels=np.unique(y), average="macro", zero_division=0)
        return {
            "accuracy": float(np.mean(y == predicted)),
            "macro_f1": float(macro_f1),
            "rmse": NotComputed("the model is a classifier"),
        }


def _accuracy(report: Report, group: str, otherwise: str) -> float | NotComputed:
    figure = report.utility.get(f"{group}_accuracy")
    return NotComputed(otherwise) if figure is None or figure.unlearned is None else figure.unlearned


def _attack(report: Report, holdout_losses: np.ndarray) -> dict[str, Any] | NotComputed:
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
