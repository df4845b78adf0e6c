"""Minimise the objective to rounding error, and bound the distance that is left.

A looser solve would leak: the gradient that it leaves on the remaining rows points at the erased one.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.curvature.convex.bounds import distances, norm
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.preconditioners.costs import Costs
from jaxunlearn.curvature.convex.preconditioners.head import HeadInverse
from jaxunlearn.curvature.convex.preconditioners.inverse import Inverse
from jaxunlearn.curvature.convex.steps.lbfgs import Lbfgs
from jaxunlearn.curvature.convex.steps.refinement import refine
from jaxunlearn.curvature.convex.steps.walk import Work

# The loosest bound on the relative distance that "exact" may stand for by default.
PROMISED = 1e-6
MAX_STEPS = 5000

_FINEST_CLAIM = 1e-12
# From earlier weights a Hessian leaves a few passes to go, so it is built at once if it costs no more than this many.
CHEAP = 30


class Minimum(NamedTuple):
    """
    Attributes:
        error: A bound on the distance to the optimum, relative to the weights.
    """

    theta: np.ndarray
    error: float
    work: Work
    inverse: Inverse | None

    def guarantee(self, tolerance: float) -> Guarantee | None:
        """Exact to the next power of ten, whose digits say nothing of the solve; None if that is over `tolerance`."""
        if not self.error <= tolerance:
            return None
        power = math.ceil(math.log10(max(self.error, _FINEST_CLAIM)))
        return Guarantee("exact", tolerance=min(float(f"1e{power}"), tolerance))


@np.errstate(all="ignore")  # whatever overflows fails its bound
def minimise(
    objective: Objective,
    theta: np.ndarray,
    *,
    tolerance: float = PROMISED,
    max_steps: int = MAX_STEPS,
    inverse: Inverse | None = None,
    matrix_free: bool = False,
    precise: bool = True,
    cheap: int = CHEAP,
) -> Minimum:
    """With `precise`, what float64 cannot bound is finished at twice the precision.

    From weights that are not zero, a Hessian is built at once if it costs no more than `cheap` passes.
    """
    costs, work = Costs() if matrix_free else Costs.of(objective, theta), Work()
    if inverse is None and theta.any() and (costs.hessian or math.inf) <= cheap:
        inverse, work.hessians = Inverse.at(objective, objective.settle(theta)), 1
    lbfgs = Lbfgs(objective, inverse, costs, work=work)
    optimum = lbfgs.run(theta, max_steps - max_steps // 10)
    point, error = lbfgs.point, math.inf
    if optimum is not None:
        aim = aimed_at(objective, theta, tolerance)
        bounds = distances(objective, point.theta, point.gradient, lbfgs.survey, matrix_free=costs.hessian is None)
        for distance in bounds:
            error = min(error, relative(distance + norm(optimum - point.theta), optimum))
            if error <= aim:
                return Minimum(optimum, error, work, lbfgs.inverse)
    found = Minimum(point.theta if optimum is None else optimum, error, work, lbfgs.inverse)
    if work.steps >= max_steps or not precise:
        return found
    refined, distance = refine(objective, found.theta, work, max_steps, matrix_free=matrix_free)
    error = relative(distance, refined)
    return found._replace(theta=refined, error=error) if error < found.error else found


@np.errstate(all="ignore")
def cached(objective: Objective, theta: np.ndarray) -> Inverse | None:
    """The curvature that is best kept to steer later solves near `theta`."""
    costs = Costs.of(objective, theta)
    if costs.head:
        return HeadInverse.of(objective, theta, lasting=True)
    if costs.hessian is not None and not (costs.blocks and costs.beyond):
        return Inverse.at(objective, theta)
    return Inverse.of_blocks(objective, theta) if costs.blocks else None


def aimed_at(objective: Objective, theta: np.ndarray, tolerance: float = PROMISED) -> float:
    """Rounding error grows with the rows and the weights. A bound beyond this shows bad conditioning."""
    return min(tolerance, _FINEST_CLAIM * (theta.size + sum(len(part.weights) for part in objective.parts)))


def relative(distance: float, theta: np.ndarray) -> float:
    if distance == 0 and not theta.any():
        return 0.0
    # Under this size the squares in a norm underflow.
    return distance / (norm(theta) - distance) if norm(theta) > max(2 * distance, 1e-130) else math.inf
