"""Selective synaptic dampening (Foster et al., 2024): shrink the weights that the forget rows lean on most."""

import dataclasses
from typing import ClassVar

import jax
import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.model import Model
from jaxunlearn.deep.base import DeepMethod, Setting
from jaxunlearn.deep.gradients import Leaves, leaves_of, squared_gradient
from jaxunlearn.deep.job import Job, Trial
from jaxunlearn.deep.search import Edit, by_edits, log_range

_SEARCH_ROWS = 256


def importance(model: Model, data: Dataset, batch_size: int) -> Leaves:
    """The mean square of each row's own gradient. The square of a batch's mean would depend on the batch size."""
    weights = np.ones(len(data)) if data.weights is None else data.weights
    weights = weights / (weights.sum() or 1.0)
    return jax.device_get(squared_gradient(model, data, np.arange(len(data)), model.targets(data), weights, batch_size))


def dampened(job: Job, model: Model, ratios: Leaves, alpha: float, scale: float) -> Model:
    """Where I_forget > α · I_all, multiply the weight by min(1, λ · I_all / I_forget)."""
    factors = [np.where(ratio > alpha, np.minimum(1, scale / np.maximum(ratio, 1e-30)), 1) for ratio in ratios]
    return job.edited(
        model, [leaf * factor for leaf, factor in zip(jax.device_get(leaves_of(model)), factors, strict=True)]
    )


def _ratios(job: Job, model: Model, forget: Dataset, retain: Dataset) -> Leaves:
    share = len(job.deleted) / len(job.change.before)
    pairs = zip(importance(model, forget, job.batch_size), importance(model, retain, job.batch_size), strict=True)
    return [own / np.maximum(share * own + (1 - share) * rest, 1e-30) for own, rest in pairs]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dampening(DeepMethod):
    """Where a weight is α times more important to the forget rows than to all rows, shrink it.

    Attributes:
        alpha: The selection threshold. The ratio cannot exceed rows / forget rows, so the fixed recipe takes the
            published 10 or half the way to that bound, whichever is less.
        scale: The paper's λ; smaller shrinks more.
    """

    alpha: float | None = None
    scale: float | None = None

    _recipe: ClassVar = {"alpha": Setting(10.0), "scale": Setting(1.0, zero=True)}

    def _fixed(self, job: Job, alpha: float, scale: float) -> Model:
        ratios = _ratios(job, job.model, job.deleted, job.change.after)
        if self.alpha is None:
            alpha = min(alpha, (1 + len(job.change.before) / len(job.deleted)) / 2)
        if (largest := max(ratio.max() for ratio, free in zip(ratios, job.trainable, strict=True) if free)) <= alpha:
            raise InputError(f"alpha {alpha:g} selects no weight: the largest ratio is {largest:.3g}. Lower alpha.")
        return dampened(job, job.model, ratios, alpha, scale)

    def _search(self, job: Job) -> Trial:
        def prepare(model: Model) -> Edit:
            ratios = _ratios(
                job, model, job.sample(job.deleted, _SEARCH_ROWS), job.sample(job.change.after, _SEARCH_ROWS)
            )
            flat = np.concatenate([ratio.ravel() for ratio, free in zip(ratios, job.trainable, strict=True) if free])
            return lambda strength: dampened(
                job, model, ratios, np.quantile(flat, 1 - log_range(1e-4, 0.5, strength)), 0.1
            )

        return by_edits(job, prepare)
