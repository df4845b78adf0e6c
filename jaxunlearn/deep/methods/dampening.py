"""Selective synaptic dampening (Foster et al., 2024): shrink the weights that the forget rows lean on most."""

import dataclasses
from itertools import compress
from typing import ClassVar

import jax
import numpy as np
import optax

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.model import Model
from jaxunlearn.deep.base import EditingMethod, setting
from jaxunlearn.deep.gradients import Leaves, leaves_of, squared_gradient
from jaxunlearn.deep.problem import Problem
from jaxunlearn.deep.search import Edit, log_range

_SEARCH_ROWS = 256


def importance(model: Model, data: Dataset, batch_size: int) -> Leaves:
    """The mean square of each row's own gradient. The square of a batch's mean would depend on the batch size."""
    weights = np.ones(len(data)) if data.weights is None else data.weights
    weights = weights / (weights.sum() or 1.0)
    return squared_gradient(model, data, np.arange(len(data)), model.targets(data), weights, batch_size)


def dampened(weights: Leaves, ratios: Leaves, alpha: float, scale: float) -> Leaves:
    """Where I_forget > α · I_all, multiply the weight by min(1, λ · I_all / I_forget)."""
    factors = [np.where(ratio > alpha, np.minimum(1, scale / np.maximum(ratio, 1e-30)), 1) for ratio in ratios]
    return optax.tree.mul(weights, factors)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dampening(EditingMethod):
    """Where a weight is α times more important to the forget rows than to all rows, shrink it.

    Attributes:
        alpha: The selection threshold. The ratio cannot exceed rows / forget rows, so the fixed recipe takes the
            published 10 or half the way to that bound, whichever is less.
        scale: The paper's λ; smaller shrinks more.
    """

    alpha: float | None = setting(10.0)
    scale: float | None = setting(1.0, zero=True, search=0.1)

    _works_on_host: ClassVar = True

    def _edit(self, problem: Problem, model: Model) -> Edit:
        settings = problem.settings
        rows = [problem.affordable(each, _SEARCH_ROWS) for each in (problem.deleted, problem.change.after)]
        pairs = zip(*(importance(model, each, settings.batch_size) for each in rows), strict=True)
        share = len(problem.deleted) / len(problem.change.before)
        ratios = [own / np.maximum(share * own + (1 - share) * rest, 1e-30) for own, rest in pairs]
        free = np.concatenate([ratio.ravel() for ratio in compress(ratios, problem.trainable)])
        alpha, weights = self.alpha or min(settings.alpha, (1 + 1 / share) / 2), jax.device_get(leaves_of(model))
        if not problem.searching and free.max() <= alpha:
            raise InputError(f"alpha {alpha:g} selects no weight: the largest ratio is {free.max():.3g}. Lower alpha.")
        return Edit(
            lambda alpha: problem.edited(model, dampened(weights, ratios, alpha, settings.scale)),
            alpha,
            lambda strength: np.quantile(free, 1 - log_range(1e-4, 0.5, strength)),
        )
