"""The optimum of an objective that may have no penalty: of those that tie, the one with the least coefficients.

It is solved for on independent columns alone, where it is unique if it exists, and then spread over all of them.
"""

import dataclasses
import math

import numpy as np

from jaxunlearn.core.errors import SolverError, UnsupportedError
from jaxunlearn.curvature.convex import losses
from jaxunlearn.curvature.convex.bounds import norm
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.preconditioners.inverse import MAX_BYTES, Inverse, hessian_bytes
from jaxunlearn.curvature.convex.solver import MAX_STEPS, PROMISED, Minimum, aimed_at, minimise, relative
from jaxunlearn.curvature.convex.span import Span

# With a Hessian to steer by, a solve that takes more steps than this is running away.
_MOST_STEPS = 200
# A row with less than this share of the most curvature may be far along a ray that has no optimum.
_FLAT = 1e-12
_RUNAWAY = {
    losses.logistic: "the features separate the classes, wholly or for some rows, as when a category has one class",
    losses.softmax: "the features separate two classes, wholly or for some rows, as when a category lacks a class",
    losses.poisson: "the features single out rows whose targets are all 0, as a rare category can",
}


def minimise_any(
    objective: Objective,
    theta: np.ndarray,
    *,
    tolerance: float = PROMISED,
    max_steps: int = MAX_STEPS,
    inverse: Inverse | None = None,
    matrix_free: bool = False,
) -> Minimum:
    """`minimise`, also without a penalty. The inverse that it then returns is for the independent columns alone."""
    if objective.penalty.any():
        return minimise(
            objective, theta, tolerance=tolerance, max_steps=max_steps, inverse=inverse, matrix_free=matrix_free
        )
    if matrix_free or hessian_bytes(objective, theta) > MAX_BYTES:
        raise UnsupportedError(
            "Without a penalty, only the Hessian can show that weights are the optimum, so it may not be ruled out by "
            "matrix_free=True or take over 1 GiB. Give the model a small penalty."
        )
    span = Span.of(objective)
    narrow = dataclasses.replace(objective, live=span.live, extent=np.where(span.live, objective.extent, 0))
    start = narrow.settle(span.onto_live(theta * objective.live))
    if inverse is None or (span.live & ~inverse.built_live).any():
        inverse = Inverse.at(narrow, start)
    solve = _unless_runaway if objective.form.terms in _RUNAWAY else minimise
    found = solve(narrow, start, tolerance=tolerance, max_steps=max_steps, inverse=inverse)
    shortest, distance = span.shortest(found.theta, found.error * norm(found.theta))
    return found._replace(theta=shortest, error=relative(distance, shortest))


def _unless_runaway(
    objective: Objective, theta: np.ndarray, *, tolerance: float, max_steps: int, inverse: Inverse | None
) -> Minimum:
    """The Hessian's bound proves that an optimum exists. That of twice the precision does only if no row is flat."""
    steps = min(max_steps, _MOST_STEPS)
    found = minimise(objective, theta, tolerance=tolerance, max_steps=steps, inverse=inverse, precise=False)
    if found.error > aimed_at(objective, theta, tolerance) and not _has_flat_rows(objective, found.theta):
        refined = minimise(objective, found.theta, tolerance=tolerance, max_steps=steps, inverse=found.inverse)
        found = found if _has_flat_rows(objective, refined.theta) else refined
    if found.error == math.inf and steps == _MOST_STEPS:
        raise SolverError(
            "Without a penalty these rows have no optimum that can be found. The usual cause is that "
            f"{_RUNAWAY[objective.form.terms]}, so that weights grow without end. Give the model a small penalty."
        )
    return found


def _has_flat_rows(objective: Objective, theta: np.ndarray) -> bool:
    pairs = zip(objective.parts, objective.curvatures(theta), strict=True)
    curvature = np.concatenate([np.asarray(own)[np.asarray(part.weights) > 0] for part, own in pairs])
    return not curvature.min() > _FLAT * max(curvature.max(), 1.0)
