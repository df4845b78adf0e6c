"""NegGrad+ (Kurmanji et al., 2023): descend on the retain rows while ascending on the forget rows."""

import dataclasses
from typing import ClassVar

import jax

from jaxunlearn import objectives
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import UnsupportedError
from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.deep.base import TrainingMethod, setting
from jaxunlearn.deep.problem import Problem, Training
from jaxunlearn.deep.steps import joint_outputs, losses_and_weights
from jaxunlearn.training.feed import Rows


def neg_grad_loss(model: Model, rows: tuple[Rows, ...], key: jax.Array, alpha: jax.Array) -> tuple[jax.Array, PyTree]:
    retain, forget = rows
    outputs, forget_outputs, state = joint_outputs(model, retain, forget, key)
    pushed, forget_weights = losses_and_weights(model, forget_outputs, forget)
    kept, weights = losses_and_weights(model, outputs, retain)
    loss = objectives.neg_grad_plus(kept, pushed, alpha=alpha, retain_weights=weights, forget_weights=forget_weights)
    return loss, state


@dataclasses.dataclass(frozen=True, kw_only=True)
class NegGradPlus(TrainingMethod):
    """Minimise α · loss(retain) − (1 − α) · loss(forget).

    The search leaves each forget row alone once it is forgotten. The fixed recipe does not, so it is unbounded.
    """

    learning_rate: float | None = setting(0.01)
    epochs: int | None = setting(10)
    alpha: float | None = setting(0.95, below=1, search=0.8)

    _corrects: ClassVar = True

    def check(self, model: Model, change: Change) -> None:
        super().check(model, change)
        if len(change.forget) == len(change.replacement):
            raise UnsupportedError(f"ju.deep.NegGradPlus needs rows to delete. Use {model.alternatives(change)}.")

    def _training(self, problem: Problem) -> Training:
        feeds = [problem.feed(problem.change.after), problem.forget_feed()]
        return Training(neg_grad_loss, feeds, problem.settings.alpha)
