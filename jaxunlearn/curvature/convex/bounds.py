"""Bounds on the distance to the optimum θ*, from the gradient g and a matrix M that the Hessian is no smaller than.

With δ = θ − θ*, convexity gives δᵀMδ ≤ g · δ. Each bound takes for g its computed size plus its rounding error, so a
gradient that merely rounds to zero proves nothing. All but the penalty's own curvature holds only near θ, so a bound
that would let an output move by more than the survey's reach is void.

No bound needs the curvature to have a ceiling. The logistic, Poisson and gamma losses all have |ℓ‴| ≤ ℓ″, so while an
output moves by at most r, its curvature stays within a factor of exp(r), however large it is.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.parts import Survey
from jaxunlearn.curvature.convex.preconditioners.inverse import Inverse

EPSILON = float(np.finfo(np.float64).eps)


def norm(values: np.ndarray) -> float:
    return math.sqrt(np.einsum("i,i", *[np.ravel(values)] * 2))  # np.linalg.norm would wake BLAS threads


def rounding_error(objective: Objective, theta: np.ndarray, survey: Survey) -> np.ndarray:
    """Of each entry of the gradient. One that is no larger is zero for rows that differ in their last bits."""
    coef = theta[:, :-1] if objective.form.intercept else theta
    # A step rounds each weight in proportion to the largest, so a weight near zero cannot be had more finely.
    penalty = objective.penalty * np.maximum(np.abs(theta), np.abs(coef).max())
    return 2 * EPSILON * (survey.magnitude + penalty + np.abs(objective.noise))


def distances(
    objective: Objective, theta: np.ndarray, gradient: np.ndarray, survey: Survey, *, matrix_free: bool
) -> Iterator[float]:
    """Bounds on ‖θ − θ*‖, each dearer and usually tighter than the last."""
    slope = (np.abs(gradient) + rounding_error(objective, theta, survey)) * objective.live
    in_coef, in_intercept = by_penalty(slope, objective.penalty, survey, coupled=objective.form.coupled)
    movement = in_coef * norm(np.asarray(objective.extent)) + in_intercept
    if not objective.free_intercept or movement <= survey.reach / 2:
        yield math.hypot(in_coef, in_intercept)
    if not matrix_free:
        # Every row adds curvature, so the Hessian of the first few is a lower bound too.
        for count in sorted({1, len(objective.parts)}):
            some = dataclasses.replace(objective, parts=objective.parts[:count])
            yield _by_hessian(some, theta, slope, survey.reach / 2)


def by_penalty(slope: np.ndarray, penalty: np.ndarray, survey: Survey, *, coupled: bool) -> tuple[float, float]:
    """Bounds on the distance in the penalised weights, and in free intercepts, that need no Hessian."""
    if not penalty[0] > 0:
        return math.inf, math.inf
    if penalty[-1] > 0:
        return norm(slope / np.sqrt(penalty)) / math.sqrt(penalty.min()), 0.0
    if not (curvature := _intercept_curvature(survey.pairs, coupled)) > 0:
        return math.inf, math.inf
    # How far the intercepts can be off for each unit of √(δᵀHδ): on their own, and by making up for the coefficients.
    leeway = (1 + math.sqrt(survey.trace / penalty[0])) / math.sqrt(curvature)
    energy = norm(slope[:, :-1]) / math.sqrt(penalty[0]) + norm(slope[:, -1]) * leeway
    return energy / math.sqrt(penalty[0]), energy * leeway


def _intercept_curvature(pairs: np.ndarray, coupled: bool) -> float:
    if not coupled:
        return float(pairs.min())
    # diag(p) − p pᵀ is the Laplacian of p pᵀ. Its first eigenvalue is that of the common shift, which `settle` fixes.
    edges = pairs - np.diag(np.diag(pairs))
    values = np.linalg.eigvalsh(np.diag(edges.sum(axis=1)) - edges)
    return float(values[1] - len(values) * EPSILON * values[-1])


def _by_hessian(objective: Objective, theta: np.ndarray, slope: np.ndarray, reach: float) -> float:
    if (inverse := Inverse.at(objective, theta)) is None:
        return math.inf
    matrices = np.asarray(inverse.matrices)
    variances = np.einsum("bii->bi", matrices).reshape(theta.shape) * objective.live
    if objective.free_intercept and variances[:, -1].max() * objective.floor[-1] > 1e-3:
        return math.inf  # the intercept's curvature is the floor's, and not the rows'
    # √(δᵀMδ) ≤ √(gᵀM⁻¹g). The gradient is all rounding by now, so its entries add up as independent errors.
    energy = 2 * norm(slope * np.sqrt(variances))
    largest_eigenvalue = min(variances.sum(), np.abs(matrices).sum(axis=2).max())
    holds = objective.movement(energy * np.sqrt(variances)) <= reach
    return energy * math.sqrt(largest_eigenvalue) if holds else math.inf
