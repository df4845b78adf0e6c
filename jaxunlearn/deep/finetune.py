"""Go on training without the forgotten rows: the baseline of the NeurIPS 2023 challenge."""

import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np

from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.deep.base import TrainingMethod, setting
from jaxunlearn.deep.problem import Problem, Training
from jaxunlearn.deep.steps import joint_outputs
from jaxunlearn.training.feed import Rows
from jaxunlearn.training.recipe import MeanLoss


def corrected_loss(model: Model, rows: tuple[Rows, ...], key: jax.Array, given: Any) -> tuple[jax.Array, PyTree]:
    """Corrected rows get a fifth of every batch, however few they are."""
    remaining, corrected = rows
    outputs, corrected_outputs, state = joint_outputs(model, remaining, corrected, key)
    loss = remaining.mean(model.loss(outputs, remaining.y))
    return 0.8 * loss + 0.2 * corrected.mean(model.loss(corrected_outputs, corrected.y)), state


def finetuning(problem: Problem, **options: Any) -> Training:
    """The recipes just shuffle corrected rows in, but a search's short rounds would hardly see them."""
    feed, corrected = problem.feed(problem.change.after), problem.change.replacement
    if problem.searching and len(corrected):
        return Training(corrected_loss, [feed, problem.feed(corrected, side=True)], **options)
    return Training(MeanLoss(), [feed], **options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finetune(TrainingMethod):
    """Train on the data after the request. It serves every kind of request.

    The fixed recipe is the challenge's starting kit: SGD, with a cosine that steps once an epoch.
    """

    learning_rate: float | None = setting(0.1)
    epochs: int | None = setting(5)
    weight_decay: float | None = setting(5e-4, zero=True)

    _corrects: ClassVar = True

    def _training(self, problem: Problem) -> Training:
        return finetuning(problem, weight_decay=problem.settings.weight_decay)

    def _schedule(self, epochs: int, steps_per_epoch: int) -> np.ndarray:
        return np.repeat((1 + np.cos(np.pi * np.arange(epochs) / epochs)) / 2, steps_per_epoch)
