"""How one model compares with the retrained one. A figure that would mean nothing is left out, with the reason."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn import metrics

from jaxunlearn import audit
from jaxunlearn.core.dataset import Dataset
from jaxunlearn.core.request import Change
from jaxunlearn.experiment.models import ModelKind

FEWEST_ATTACKED = 10


class NotComputed(NamedTuple):
    reason: str


@dataclasses.dataclass(frozen=True)
class Scorer:
    kind: ModelKind
    change: Change
    holdout: Dataset
    reference: Any
    seed: int

    def __call__(self, model: Any) -> dict[str, Any]:
        return {
            "distance": self._distance(model),
            "residual": self._residual(model),
            **self._utility(model),
            "attack": self._attack(model),
        }

    def _same_classes(self, model: Any) -> bool:
        return np.array_equal(getattr(model, "classes", ()), getattr(self.reference, "classes", ()))

    def _distance(self, model: Any) -> float | NotComputed:
        if not self._same_classes(model):
            return NotComputed("the model's classes are not the retrained model's")
        ours, theirs = (_flat(each.params) for each in (model, self.reference))
        if not theirs.any():
            return NotComputed("the retrained weights are all zero")
        return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))

    def _residual(self, model: Any) -> float | NotComputed:
        if not self._same_classes(model):
            return NotComputed("the model's classes are not the retrained model's")
        return self.kind.residual(model, self.change.after)

    def _utility(self, model: Any) -> dict[str, float | NotComputed]:
        y, predicted = self.holdout.y, np.asarray(model.predict(self.holdout.x))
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

    def _attack(self, model: Any) -> dict[str, Any] | NotComputed:
        forget, unseen = self.change.forget, self.holdout
        if len(self.change.replacement) or self.change.columns:
            return NotComputed("corrected rows and revoked columns leave their rows in training; judge by distance")
        if self.change.classes:
            # Against other classes the attack would tell labels apart, not members.
            if not np.isin(forget.y, self.change.classes).all():
                return NotComputed("the request mixes whole classes with other rows")
            unseen = unseen[np.isin(unseen.y, self.change.classes)]
        if min(len(forget), len(unseen)) < FEWEST_ATTACKED:
            return NotComputed(f"it needs {FEWEST_ATTACKED} forget rows and as many holdout rows like them")
        losses = [audit.per_sample_loss(model, rows) for rows in (forget, unseen)]
        if not any(np.isfinite(each).any() for each in losses):
            return NotComputed("the model no longer has the class, so every loss is infinite")
        attack = audit.loss_attack(*losses, seed=self.seed)
        return {"accuracy": float(attack.accuracy), "auc": float(attack.auc)}


def _flat(params: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)], dtype=np.float64)
