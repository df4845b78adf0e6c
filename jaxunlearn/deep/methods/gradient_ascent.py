"""Raise the loss on the forget rows."""

import dataclasses
from functools import partial
from typing import Any, ClassVar

import jax
import numpy as np

from jaxunlearn import objectives
from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.deep.base import TrainingMethod, setting
from jaxunlearn.deep.problem import Candidate, Problem, Training
from jaxunlearn.deep.search import by_edits, log_range
from jaxunlearn.deep.steps import losses_and_weights
from jaxunlearn.training.feed import Rows

_STEPS, _MOST_STEPS = 8, 100


def ascent_loss(model: Model, rows: tuple[Rows, ...], key: jax.Array, given: Any) -> tuple[jax.Array, PyTree]:
    """Minus the loss, in evaluation mode: BatchNorm would subtract what a batch of forget rows has in common."""
    losses, weights = losses_and_weights(model, model.apply(model.params, model.state, rows[0].x)[0], rows[0])
    return objectives.gradient_ascent(losses, weights=weights), model.state


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientAscent(TrainingMethod):
    """Gradient ascent on the forget rows. With no retain rows it needs validation rows or a learning rate.

    The search bisects on the rate of a few steps, which leave each row alone once it is forgotten, then repairs.
    With your own optimiser it bisects on the number of steps instead, from 1 to 100.
    The fixed recipe is plain SGD with no such limit, and can wreck the model.
    """

    learning_rate: float | None = setting(1e-4)
    epochs: int | None = setting(5)

    _needs_remaining_rows: ClassVar = False

    def _training(self, problem: Problem) -> Training:
        return Training(ascent_loss, [problem.forget_feed(side=False)], weight_decay=0.0)

    def _search(self, problem: Problem) -> Candidate:
        """Nothing in this loss holds the model together, so it is searched like an edit."""
        training = self._training(problem)

        def ascend(model: Model, strength: float) -> Model:
            steps = round(log_range(1, _MOST_STEPS, strength)) if self.optimizer else _STEPS
            rates = np.full(steps, problem.base_rate * log_range(0.01, 30, strength))
            return problem.train(model, dataclasses.replace(training), rates)

        return by_edits(problem, lambda model: partial(ascend, model))
