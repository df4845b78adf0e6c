"""Warnecke et al. (2023), the first-order update."""

import dataclasses
import math
from functools import partial
from typing import ClassVar

import numpy as np
import optax

from jaxunlearn.core import shards
from jaxunlearn.core.models.model import Model
from jaxunlearn.deep.base import EditingMethod, setting
from jaxunlearn.deep.gradients import Leaves, leaves_of, summed_gradient
from jaxunlearn.deep.problem import Problem
from jaxunlearn.deep.search import Edit, log_range

_SEARCH_ROWS = 1024


def gradient_change(problem: Problem, model: Model) -> Leaves:
    """G = Σ∇loss(replacement) − Σ∇loss(forget); zero for layers that may not change."""
    forget = problem.affordable(problem.change.forget, _SEARCH_ROWS)
    replacement = problem.change.replacement[np.isin(problem.change.replacement.ids, forget.ids)]
    new, old = summed_gradient(model, replacement), summed_gradient(model, forget)
    return optax.tree.mul(optax.tree.sub(new, old), list(problem.trainable))


def step_along(problem: Problem, model: Model, direction: Leaves, size: float) -> Edit:
    """θ − size · direction. A search tries steps from a ten-thousandth of the weights' length to the whole of it."""
    start, direction = shards.fetched((leaves_of(model), direction))
    # Not optax's norm, since the squares of a summed gradient can overflow float32.
    weights, step = (math.sqrt(sum(map(shards.sum_of_squares, each))) for each in (start, direction))
    unit = weights / (step or 1.0)
    return Edit(partial(problem.moved, model, start, direction), size, lambda part: unit * log_range(1e-4, 1, part))


@dataclasses.dataclass(frozen=True)
class FirstOrder(EditingMethod):
    """θ − rate · G, where G is the summed gradient of the replacement rows less that of the forget rows.

    It serves every kind of request. With no retain rows it needs validation rows or a rate.
    """

    rate: float | None = setting(2e-5)

    _corrects: ClassVar = True
    _needs_remaining_rows: ClassVar = False

    def _edit(self, problem: Problem, model: Model) -> Edit:
        return step_along(problem, model, gradient_change(problem, model), problem.settings.rate)
