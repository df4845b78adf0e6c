"""Go on training without the forgotten rows: the baseline of the NeurIPS 2023 challenge."""

import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np

from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.deep.base import DeepMethod, Setting
from jaxunlearn.deep.job import Job, Trial, sgd
from jaxunlearn.deep.objectives import remaining_loss, together
from jaxunlearn.deep.search import Push, by_rounds
from jaxunlearn.training.feed import Rows


def corrected_loss(model: Model, rows: tuple[Rows, ...], key: jax.Array, given: Any) -> tuple[jax.Array, PyTree]:
    """Corrected rows get a fifth of every batch, however few they are."""
    remaining, corrected = rows
    outputs, corrected_outputs, state = together(model, remaining, corrected, key)
    loss = remaining.mean(model.loss(outputs, remaining.y))
    return 0.8 * loss + 0.2 * corrected.mean(model.loss(corrected_outputs, corrected.y)), state


def finetuning(job: Job) -> Push:
    corrects = len(job.change.replacement) > 0
    feeds = [job.feed(job.change.after), *([job.side_feed(job.change.replacement)] if corrects else [])]
    objective = corrected_loss if corrects else remaining_loss
    return lambda model, rates: job.descend(model, objective, feeds, rates)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finetune(DeepMethod):
    """Train on the data after the request. It serves every kind of request.

    The fixed recipe is the challenge's starting kit: SGD, with a cosine that steps once an epoch.
    """

    learning_rate: float | None = None
    epochs: int | None = None
    weight_decay: float | None = None

    _recipe: ClassVar = {"learning_rate": Setting(0.1), "epochs": Setting(5), "weight_decay": Setting(5e-4, zero=True)}
    _corrects: ClassVar = True

    def _fixed(self, job: Job, learning_rate: float, epochs: int, weight_decay: float) -> Model:
        feed = job.feed(job.change.after)
        rates = learning_rate * (1 + np.cos(np.pi * np.arange(epochs) / epochs)) / 2
        return job.descend(job.model, remaining_loss, [feed], rates.repeat(feed.steps_per_epoch), sgd(weight_decay))

    def _search(self, job: Job) -> Trial:
        return by_rounds(job, finetuning(job))
