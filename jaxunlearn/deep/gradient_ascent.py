"""Raise the loss on the forget rows."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.deep.base import DeepMethod, Setting
from jaxunlearn.deep.job import Job, Trial, sgd
from jaxunlearn.deep.objectives import still_known
from jaxunlearn.deep.search import by_edits, log_range
from jaxunlearn.training.feed import Rows

_STEPS = 8


def ascent_loss(model: Model, rows: tuple[Rows, ...], key: jax.Array, given: Any) -> tuple[jax.Array, PyTree]:
    """Minus the loss, in evaluation mode: BatchNorm would subtract what a batch of forget rows has in common."""
    (forget,) = rows
    losses = model.loss(model.apply(model.params, model.state, forget.x)[0], forget.y)
    return -forget.mean(jnp.where(still_known(losses, forget), losses, 0)), model.state


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientAscent(DeepMethod):
    """Gradient ascent on the forget rows. With no retain rows it needs validation rows or a learning rate.

    The search bisects on the rate of a few steps, which leave each row alone once it is forgotten, then repairs.
    The fixed recipe is plain SGD with no such limit, and can wreck the model.
    """

    learning_rate: float | None = None
    epochs: int | None = None

    _recipe: ClassVar = {"learning_rate": Setting(1e-4), "epochs": Setting(5)}
    _needs_remaining_rows: ClassVar = False

    def _fixed(self, job: Job, learning_rate: float, epochs: int) -> Model:
        feed = job.forget_feed(bounded=False, batch_size=job.batch_size)
        rates = np.full(epochs * feed.steps_per_epoch, learning_rate)
        return job.descend(job.model, ascent_loss, [feed], rates, sgd(0.0))

    def _search(self, job: Job) -> Trial:
        feed = job.forget_feed(bounded=True, batch_size=job.batch_size)

        def ascend(model: Model, strength: float) -> Model:
            rate = job.natural_rate * log_range(0.01, 30, strength)
            return job.descend(model, ascent_loss, [feed], np.full(_STEPS, rate))

        return by_edits(job, lambda model: lambda strength: ascend(model, strength))
