"""SCRUB (Kurmanji et al., 2023): follow the original model on the retain rows, and move away from it on the others."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.deep.base import DeepMethod, Setting
from jaxunlearn.deep.job import Job, Trial, sgd
from jaxunlearn.deep.objectives import still_known, together
from jaxunlearn.deep.search import by_rounds
from jaxunlearn.training.feed import Rows


class Teacher(NamedTuple):
    model: Model
    temperature: float = 4.0
    alpha: float = 0.001
    gamma: float = 0.99

    def logits(self, rows: Rows) -> jax.Array:
        return self.model.apply(self.model.params, self.model.state, rows.x)[0]

    def divergence(self, taught: jax.Array, outputs: jax.Array) -> jax.Array:
        """T² · KL(teacher ‖ student) at temperature T, one value a row."""
        teacher, student = (jax.nn.log_softmax(z.astype(jnp.float32) / self.temperature) for z in (taught, outputs))
        return self.temperature**2 * (jnp.exp(teacher) * (teacher - student)).sum(axis=1)

    def retain_loss(self, model: Model, outputs: jax.Array, retain: Rows) -> jax.Array:
        kept = self.divergence(self.logits(retain), outputs)
        return retain.mean(self.gamma * model.loss(outputs, retain.y) + self.alpha * kept)

    def forget_loss(self, model: Model, outputs: jax.Array, forget: Rows) -> jax.Array:
        # At the original weights the divergence has no gradient. Tilting the teacher towards the label gives it one,
        # which points away from that label.
        away = self.divergence(self.logits(forget) + jax.nn.one_hot(forget.y, outputs.shape[1]), outputs)
        return -forget.mean(jnp.where(still_known(model.loss(outputs, forget.y), forget), away, 0))


def max_step(model: Model, rows: tuple[Rows, ...], key: jax.Array, teacher: Teacher) -> tuple[jax.Array, PyTree]:
    outputs, state = model.apply(model.params, model.state, rows[0].x)
    return teacher.forget_loss(model, outputs, rows[0]), state


def min_step(model: Model, rows: tuple[Rows, ...], key: jax.Array, teacher: Teacher) -> tuple[jax.Array, PyTree]:
    outputs, state = model.apply(model.params, model.state, rows[0].x, key=key, train=True)
    return teacher.retain_loss(model, outputs, rows[0]), state


def both_steps(model: Model, rows: tuple[Rows, ...], key: jax.Array, teacher: Teacher) -> tuple[jax.Array, PyTree]:
    retain, forget = rows
    outputs, forget_outputs, state = together(model, retain, forget, key)
    return teacher.retain_loss(model, outputs, retain) + teacher.forget_loss(model, forget_outputs, forget) / 4, state


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scrub(DeepMethod):
    """Minimise γ · loss(retain) + α · KL(retain) − KL(forget), with the original model as the teacher.

    The fixed recipe alternates passes over the two sets, the forget pass only in the first `forget_epochs`.
    The search takes both in one step, and leaves each forget row alone once it is forgotten.
    Unlike the paper, the teacher's logit for a forget row's label is raised by 1, and no pass inherits momentum.
    """

    learning_rate: float | None = None
    epochs: int | None = None
    forget_epochs: int | None = None
    temperature: float | None = None
    alpha: float | None = None
    gamma: float | None = None

    _recipe: ClassVar = {
        "learning_rate": Setting(5e-4),
        "epochs": Setting(3),
        "forget_epochs": Setting(2),
        "temperature": Setting(4.0),
        "alpha": Setting(0.001, zero=True),
        "gamma": Setting(0.99, zero=True),
    }
    _needs_classifier: ClassVar = True

    def _fixed(self, job: Job, learning_rate: float, epochs: int, forget_epochs: int, **weights: float) -> Model:
        model, teacher = job.model, Teacher(job.model, **weights)
        for epoch in range(epochs):
            passes = [(max_step, job.forget_feed(bounded=False)), (min_step, job.feed(job.change.after))]
            for objective, feed in passes[epoch >= forget_epochs :]:
                rates = np.full(feed.steps_per_epoch, learning_rate)
                model = job.descend(model, objective, [feed], rates, sgd(5e-4), given=teacher)
        return model

    def _search(self, job: Job) -> Trial:
        feeds, teacher = [job.feed(job.change.after), job.forget_feed(bounded=True)], Teacher(job.model)
        return by_rounds(job, lambda model, rates: job.descend(model, both_steps, feeds, rates, given=teacher))
