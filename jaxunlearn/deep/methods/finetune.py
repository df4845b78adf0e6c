"""Go on training without the forgotten rows: the baseline of the NeurIPS 2023 challenge."""

import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np

from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.deep import mislabelled
from jaxunlearn.deep.base import TrainingMethod, setting
from jaxunlearn.deep.problem import Candidate, Problem, Training
from jaxunlearn.deep.search import by_rounds
from jaxunlearn.deep.steps import joint_outputs
from jaxunlearn.training.feed import Rows
from jaxunlearn.training.quick import QUICK
from jaxunlearn.training.recipe import MeanLoss
from jaxunlearn.training.short import quick_rate

_RELEARNING_EPOCHS, _FEWEST_STEPS = 2, 200
# Factors on the rate, for as long as the old labels still show.
_STRENGTHS = (1, 2, 2)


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


def _relearnt(problem: Problem, training: Training) -> Candidate | None:
    """None unless it gains accuracy: a network that took far longer to train may not recover from such a rate."""
    steps = max(_RELEARNING_EPOCHS * training.feeds[0].steps_per_epoch, _FEWEST_STEPS)
    rates, model = mislabelled.RELEARNING_RATE * quick_rate(np.arange(steps), steps), problem.model
    for strength in _STRENGTHS:
        model = problem.train(model, dataclasses.replace(training, optimizer=QUICK), strength * rates)
        model, evaluation = candidate = problem.candidate(model, thorough=True)
        if not evaluation.lost < 0:
            return None
        if evaluation.forgotten:
            return candidate
    return None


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

    def _search(self, problem: Problem) -> Candidate:
        training, model = self._training(problem), problem.model
        is_pretrained = model.reader is not None or frozen.parts(model.state)
        relearns = not (self.optimizer or self.max_steps or is_pretrained) and mislabelled.are_corrected(problem)
        return (relearns and _relearnt(problem, training)) or by_rounds(problem, training)

    def _schedule(self, epochs: int, steps_per_epoch: int) -> np.ndarray:
        return np.repeat((1 + np.cos(np.pi * np.arange(epochs) / epochs)) / 2, steps_per_epoch)
