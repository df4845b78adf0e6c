"""Truncated Newton steps, for the last digits of a problem whose whole inverse Hessian is too dear.

Near the optimum the objective is all but quadratic, where conjugate gradients need fewer passes than L-BFGS, and less
work between them. Their products only steer, so they may be rounded to float32. The gradient never is.
"""

from collections.abc import Callable

import numpy as np

from jaxunlearn.curvature.convex.bounds import norm
from jaxunlearn.curvature.convex.losses import squared
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.threads import one_blas_thread
from jaxunlearn.curvature.convex.walk import NEAR, Preconditioner, Walk

# The share of the gradient that a solve may leave: at most, and at least if its products are in float32.
_LOOSEST, _FLOAT32_FINEST = 0.05, 1e-4
# What the last solve leaves must sink well under the rounding noise, or it would still lean towards the erased row.
_LAST = 0.005


def close_in(walk: Walk, precondition: Preconditioner, passes: int, max_steps: int) -> np.ndarray | None:
    """The last step, from a stationary `walk.point`; or None if progress ended or a limit was reached first."""
    objective, limit = walk.objective, walk.work.passes + passes
    dtype, finest = (np.float32, _FLOAT32_FINEST) if _suits_float32(objective) else (np.float64, 0.0)
    # The last step, and the distance that it seems to have left, relative to the weights.
    size, left = 1.0, _LOOSEST
    while walk.work.passes < limit and walk.work.steps < max_steps:
        if size**2 >= NEAR:
            times = objective.product(walk.point.theta, dtype)
        slope, last = norm(walk.point.gradient), left < NEAR and walk.is_stationary()
        # A solve is wasted beyond Newton's own error, which is none for ridge, and beyond the gradient's rounding.
        share = 0.0 if objective.form.terms is squared else left
        if share**2 < NEAR:
            share = max(share, norm(walk.rounding_error()) / (10 * slope or 1))
        step = _solve(walk, times, precondition, min(max(share, finest), _LAST if last else _LOOSEST), limit)
        if last:
            return step
        size = walk.size(step)
        if not np.isfinite(step).all() or not walk.advance(step):
            return None
        gain = norm(walk.point.gradient) / slope
        if size < NEAR and gain > 0.5 and not walk.is_stationary():
            return None
        left = size * gain
    return None


def last_step(walk: Walk, precondition: Preconditioner, passes: int) -> np.ndarray:
    """From a stationary point, by the remaining rows' own curvature, whatever rows `precondition` was built from."""
    return _solve(walk, walk.objective.product(walk.point.theta), precondition, _LAST, walk.work.passes + passes)


def _solve(
    walk: Walk, times: Callable[[np.ndarray], np.ndarray], precondition: Preconditioner, share: float, limit: int
) -> np.ndarray:
    from scipy.sparse.linalg import LinearOperator, cg

    gradient, unshifted = walk.point.gradient, walk.objective.unshifted

    def counted(vector: np.ndarray) -> np.ndarray:
        walk.work.passes += 1
        return times(vector)

    def operator(function: Preconditioner) -> LinearOperator:
        return LinearOperator(
            (gradient.size,) * 2, lambda flat: unshifted(function(flat.reshape(gradient.shape))).ravel(), dtype=float
        )

    # At unit length, nothing underflows in float32.
    scale, most = norm(gradient) or 1.0, max(limit - walk.work.passes, 1)
    with one_blas_thread():
        solution, _ = cg(
            operator(counted), gradient.ravel() / scale, rtol=share, maxiter=most, M=operator(precondition)
        )
    return -scale * solution.reshape(gradient.shape)


def _suits_float32(objective: Objective) -> bool:
    """It halves the time of dense products with many outputs, which are bound by arithmetic."""
    return objective.form.coupled and not objective.parts[0].entries and 1e-6 < np.max(objective.extent) < 1e6
