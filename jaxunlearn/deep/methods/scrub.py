"""SCRUB (Kurmanji et al., 2023): follow the original model on the retain rows, and move away from it on the others."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jaxunlearn import objectives
from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.deep.base import TrainingMethod, setting
from jaxunlearn.deep.problem import Problem, Training
from jaxunlearn.deep.steps import joint_outputs, losses_and_weights
from jaxunlearn.training.feed import Rows


class Teacher(NamedTuple):
    model: Model
    temperature: float
    alpha: float
    gamma: float

    def tilted(self, forget: Rows) -> jax.Array:
        """At the original weights the divergence has no gradient. This gives it one, away from the row's label."""
        logits = self.model.logits(forget.x)
        return logits + jax.nn.one_hot(forget.y, logits.shape[1])

    def loss(self, model: Model, outputs: jax.Array, retain: Rows, **rest: Any) -> jax.Array:
        losses, weights = losses_and_weights(model, outputs, retain)
        rest |= {"temperature": self.temperature, "alpha": self.alpha, "gamma": self.gamma, "retain_weights": weights}
        return objectives.scrub(losses, outputs, self.model.logits(retain.x), **rest)


def scrub_loss(model: Model, rows: tuple[Rows, ...], key: jax.Array, teacher: Teacher) -> tuple[jax.Array, PyTree]:
    """The forget term is weighted by its share of the batch."""
    retain, forget = rows
    outputs, logits, state = joint_outputs(model, retain, forget, key)
    tilted, weights = teacher.tilted(forget), losses_and_weights(model, logits, forget)[1] / 4
    loss = teacher.loss(model, outputs, retain, forget_logits=logits, forget_teacher=tilted, forget_weights=weights)
    return loss, state


def max_step(model: Model, rows: tuple[Rows, ...], key: jax.Array, teacher: Teacher) -> tuple[jax.Array, PyTree]:
    logits, state = model.apply(model.params, model.state, rows[0].x)
    tilted, (_, weights) = teacher.tilted(rows[0]), losses_and_weights(model, logits, rows[0])
    return -objectives.distillation(logits, tilted, temperature=teacher.temperature, weights=weights), state


def min_step(model: Model, rows: tuple[Rows, ...], key: jax.Array, teacher: Teacher) -> tuple[jax.Array, PyTree]:
    outputs, state = model.apply(model.params, model.state, rows[0].x, key=key, train=True)
    return teacher.loss(model, outputs, rows[0]), state


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scrub(TrainingMethod):
    """Minimise γ · loss(retain) + α · KL(retain) − KL(forget), with the original model as the teacher.

    The fixed recipe alternates passes over the two sets, the forget pass only in the first `forget_epochs`.
    The search takes both in one step, and leaves each forget row alone once it is forgotten.
    Unlike the paper, the teacher's logit for a forget row's label is raised by 1, and no pass inherits momentum.
    """

    learning_rate: float | None = setting(5e-4)
    epochs: int | None = setting(3)
    forget_epochs: int | None = setting(2)
    temperature: float | None = setting(4.0)
    alpha: float | None = setting(0.001, zero=True)
    gamma: float | None = setting(0.99, zero=True)

    _needs_classifier: ClassVar = True

    def _training(self, problem: Problem) -> Training:
        teacher = Teacher(problem.model, problem.settings.temperature, problem.settings.alpha, problem.settings.gamma)
        return Training(scrub_loss, [problem.feed(problem.change.after), problem.forget_feed()], teacher)

    def _run_recipe(self, problem: Problem) -> Model:
        """The paper minimises the loss's two parts in turn."""
        model, settings = problem.model, problem.settings
        teacher = Teacher(model, settings.temperature, settings.alpha, settings.gamma)
        for epoch in range(settings.epochs):
            passes = [(max_step, problem.forget_feed()), (min_step, problem.feed(problem.change.after))]
            for objective, feed in passes[epoch >= settings.forget_epochs :]:
                rates = np.full(feed.steps_per_epoch, settings.learning_rate)
                model = problem.train(model, Training(objective, [feed], teacher), rates)
        return model
