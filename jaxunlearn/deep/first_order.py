"""Warnecke et al. (2023), the first-order update."""

import dataclasses
from typing import ClassVar

import jax
import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.models.model import Model
from jaxunlearn.deep.base import DeepMethod, Setting
from jaxunlearn.deep.gradients import Leaves, leaves_of, norm, summed_gradient
from jaxunlearn.deep.job import Job, Trial
from jaxunlearn.deep.search import Edit, by_edits, log_range

SEARCH_ROWS = 1024


def gradient_change(job: Job, model: Model, forget: Dataset) -> Leaves:
    """G = Σ∇loss(replacement) − Σ∇loss(forget), over these forget rows; zero for layers that may not change."""
    replacement = job.change.replacement[np.isin(job.change.replacement.ids, forget.ids)]
    new, old = (jax.device_get(summed_gradient(model, rows)) for rows in (replacement, forget))
    return [(plus - minus) * free for plus, minus, free in zip(new, old, job.trainable, strict=True)]


def stepped(job: Job, model: Model, direction: Leaves, size: float) -> Model:
    pairs = zip(jax.device_get(leaves_of(model)), jax.device_get(direction), strict=True)
    return job.edited(model, [leaf - size * step for leaf, step in pairs])


def along(job: Job, model: Model, direction: Leaves) -> Edit:
    """Steps from a ten-thousandth of the weights' length up to the whole of it."""
    unit = norm(leaves_of(model)) / (norm(direction) or 1.0)
    return lambda strength: stepped(job, model, direction, unit * log_range(1e-4, 1, strength))


@dataclasses.dataclass(frozen=True)
class FirstOrder(DeepMethod):
    """θ − rate · G, where G is the summed gradient of the replacement rows less that of the forget rows.

    It serves every kind of request. With no retain rows it needs validation rows or a rate.
    """

    rate: float | None = None

    _recipe: ClassVar = {"rate": Setting(2e-5)}
    _corrects: ClassVar = True
    _needs_remaining_rows: ClassVar = False

    def _fixed(self, job: Job, rate: float) -> Model:
        return stepped(job, job.model, gradient_change(job, job.model, job.change.forget), rate)

    def _search(self, job: Job) -> Trial:
        def prepare(model: Model) -> Edit:
            return along(job, model, gradient_change(job, model, job.sample(job.change.forget, SEARCH_ROWS)))

        return by_edits(job, prepare)
