"""NegGrad+ (Kurmanji et al., 2023): descend on the retain rows while ascending on the forget rows."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import UnsupportedError
from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.deep.base import DeepMethod, Setting
from jaxunlearn.deep.job import Job, Trial, sgd
from jaxunlearn.deep.objectives import still_known, together
from jaxunlearn.deep.search import by_rounds
from jaxunlearn.training.feed import Rows


def neg_grad_loss(model: Model, rows: tuple[Rows, ...], key: jax.Array, alpha: jax.Array) -> tuple[jax.Array, PyTree]:
    """α · loss(retain) − (1 − α) · loss(forget)."""
    retain, forget = rows
    outputs, forget_outputs, state = together(model, retain, forget, key)
    losses = model.loss(forget_outputs, forget.y)
    ascent = forget.mean(jnp.where(still_known(losses, forget), losses, 0))
    return alpha * retain.mean(model.loss(outputs, retain.y)) - (1 - alpha) * ascent, state


@dataclasses.dataclass(frozen=True, kw_only=True)
class NegGradPlus(DeepMethod):
    """Minimise α · loss(retain) − (1 − α) · loss(forget).

    The search leaves each forget row alone once it is forgotten. The fixed recipe does not, so it is unbounded.
    """

    learning_rate: float | None = None
    epochs: int | None = None
    alpha: float | None = None

    _recipe: ClassVar = {"learning_rate": Setting(0.01), "epochs": Setting(10), "alpha": Setting(0.95, below=1)}
    _corrects: ClassVar = True

    def check(self, model: Model, change: Change) -> None:
        super().check(model, change)
        if len(change.forget) == len(change.replacement):
            raise UnsupportedError(f"ju.deep.NegGradPlus needs rows to delete. Use {model.alternatives(change)}.")

    def _fixed(self, job: Job, learning_rate: float, epochs: int, alpha: float) -> Model:
        feeds = [job.feed(job.change.after), job.forget_feed(bounded=False)]
        rates = np.full(epochs * feeds[0].steps_per_epoch, learning_rate)
        return job.descend(job.model, neg_grad_loss, feeds, rates, sgd(5e-4), given=alpha)

    def _search(self, job: Job) -> Trial:
        feeds = [job.feed(job.change.after), job.forget_feed(bounded=True)]
        return by_rounds(job, lambda model, rates: job.descend(model, neg_grad_loss, feeds, rates, given=0.8))
