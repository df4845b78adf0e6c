"""Warnecke et al. (2023), the first-order update."""

import dataclasses
from types import SimpleNamespace
from typing import ClassVar

import jax
import numpy as np
import optax

from jaxunlearn.core.models.model import Model
from jaxunlearn.deep.base import EditingMethod, Setting
from jaxunlearn.deep.gradients import Leaves, leaves_of, norm, summed_gradient
from jaxunlearn.deep.problem import Problem
from jaxunlearn.deep.search import Edit, log_range

_SEARCH_ROWS = 1024


def gradient_change(problem: Problem, model: Model) -> Leaves:
    """G = Σ∇loss(replacement) − Σ∇loss(forget); zero for layers that may not change."""
    forget = problem.affordable(problem.change.forget, _SEARCH_ROWS)
    replacement = problem.change.replacement[np.isin(problem.change.replacement.ids, forget.ids)]
    new, old = (jax.device_get(summed_gradient(model, rows)) for rows in (replacement, forget))
    return optax.tree.mul(optax.tree.sub(new, old), list(problem.trainable))


def step_along(problem: Problem, model: Model, direction: Leaves, size: float) -> Edit:
    """θ − size · direction. A search tries steps from a ten-thousandth of the weights' length to the whole of it."""
    start, direction = jax.device_get((leaves_of(model), direction))
    unit = norm(start) / (norm(direction) or 1.0)

    def stepped(size: float) -> Model:
        return problem.edited(model, optax.tree.sub(start, optax.tree.scale(size, direction)))

    return Edit(stepped, size, lambda strength: unit * log_range(1e-4, 1, strength))


@dataclasses.dataclass(frozen=True)
class FirstOrder(EditingMethod):
    """θ − rate · G, where G is the summed gradient of the replacement rows less that of the forget rows.

    It serves every kind of request. With no retain rows it needs validation rows or a rate.
    """

    rate: float | None = None

    _recipe: ClassVar = {"rate": Setting(2e-5)}
    _corrects: ClassVar = True
    _needs_remaining_rows: ClassVar = False

    def _edit(self, problem: Problem, model: Model, settings: SimpleNamespace) -> Edit:
        return step_along(problem, model, gradient_change(problem, model), settings.rate)
