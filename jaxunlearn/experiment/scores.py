"""How one model compares with the retrained one. A figure that would mean nothing is left out, with the reason."""

import dataclasses
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn import metrics

from jaxunlearn import audit
from jaxunlearn.core.dataset import Dataset
from jaxunlearn.core.request import Change
from jaxunlearn.experiment.models import Linear, ModelKind
from jaxunlearn.experiment.split import stream

FEWEST_ATTACKED = 10
MOST_SCORED = 5000


class NotComputed(NamedTuple):
    reason: str


class Score(NamedTuple):
    figures: dict[str, Any]
    holdout_losses: np.ndarray


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Runs a model over the holdout rows, and over samples of the retain and forget rows that all models share."""

    kind: ModelKind
    change: Change
    holdout: Dataset
    reference: Any
    seed: int

    @cached_property
    def retain(self) -> Dataset:
        return self._sample(self.change.retain)

    @cached_property
    def forget(self) -> Dataset:
        return self._sample(self.change.forget)

    def __call__(self, model: Any) -> Score:
        predicted, losses = self.kind.predictions_and_losses(model, self.holdout)
        forget_predicted, forget_losses = self.kind.predictions_and_losses(model, self.forget)
        figures = self._closeness(model) | self._utility(predicted)
        if self.kind.classifies:
            figures["retain_accuracy"] = self._retain_accuracy(model)
            figures["forget_accuracy"] = float(np.mean(forget_predicted == self.forget.y))
            figures |= self._by_class(predicted) if self.change.classes else {}
        return Score(figures | {"attack": self._attack(forget_losses, losses)}, losses)

    def _sample(self, data: Dataset) -> Dataset:
        if len(data) <= MOST_SCORED:
            return data
        return data[np.sort(stream(self.seed, "scores").choice(len(data), MOST_SCORED, replace=False))]

    def _closeness(self, model: Any) -> dict[str, Any]:
        both = ("distance", "residual")
        if not isinstance(self.kind, Linear):
            return dict.fromkeys(both, NotComputed("the model is a network, which has no one optimum"))
        if not np.array_equal(getattr(model, "classes", ()), getattr(self.reference, "classes", ())):
            return dict.fromkeys(both, NotComputed("the model's classes are not the retrained model's"))
        return {"distance": self._distance(model), "residual": self.kind.residual(model, self.change.after)}

    def _distance(self, model: Any) -> float | NotComputed:
        ours, theirs = (_flat(each.params) for each in (model, self.reference))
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

    def _retain_accuracy(self, model: Any) -> float | NotComputed:
        if not len(self.retain):
            return NotComputed("the request touches every row")
        return float(np.mean(np.asarray(model.predict(self.retain.x)) == self.retain.y))

    def _by_class(self, predicted: np.ndarray) -> dict[str, float | NotComputed]:
        right, gone = predicted == self.holdout.y, np.isin(self.holdout.y, self.change.classes)
        return {
            key: float(right[rows].mean()) if rows.any() else NotComputed("no holdout row has such a class")
            for key, rows in {"forgotten_class_accuracy": gone, "other_class_accuracy": ~gone}.items()
        }

    def _attack(self, forget: np.ndarray, unseen: np.ndarray) -> dict[str, Any] | NotComputed:
        if len(self.change.replacement) or self.change.columns:
            return NotComputed("corrected rows and revoked columns leave their rows in training")
        if self.change.classes:
            # Against other classes the attack would tell labels apart, not members.
            if not np.isin(self.change.forget.y, self.change.classes).all():
                return NotComputed("the request mixes whole classes with other rows")
            unseen = unseen[np.isin(self.holdout.y, self.change.classes)]
        if min(len(forget), len(unseen)) < FEWEST_ATTACKED:
            return NotComputed(f"it needs {FEWEST_ATTACKED} forget rows and as many holdout rows like them")
        losses = np.concatenate([forget, unseen])
        if np.isnan(losses).any():
            return NotComputed("some of the model's losses are NaN")
        if not np.isfinite(losses).any():
            return NotComputed("the model no longer has the class, so every loss is infinite")
        attack = audit.loss_attack(forget, unseen, seed=self.seed)
        return {"accuracy": float(attack.accuracy), "auc": float(attack.auc)}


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
