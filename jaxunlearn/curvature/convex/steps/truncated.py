"""Truncated Newton steps, for the last digits of a problem whose whole inverse Hessian is too dear.

Near the optimum the objective is all but quadratic, where conjugate gradients need fewer passes than L-BFGS, and less
work between them. Their products only steer, so they may be rounded to float32. The gradient never is.
"""

from collections.abc import Callable

import numpy as np

from jaxunlearn.curvature.convex.bounds import norm
from jaxunlearn.curvature.convex.losses import squared
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.steps.walk import NEAR, Preconditioner, Walk, dot
from jaxunlearn.curvature.convex.threads import one_blas_thread

# The share of the gradient that a solve may leave: at most, and at least if its products are in float32.
LOOSEST, _FLOAT32_FINEST = 0.05, 1e-4
# What the last solve leaves must sink well under the rounding noise, or it would still lean towards the erased row.
_LAST = 0.005
# A solve that would leave less than this distance may reach the gradient's rounding error, which takes a pass to learn.
_NOISY = 1e-13


def close_in(walk: Walk, precondition: Preconditioner, passes: int, max_steps: int, left: float) -> np.ndarray | None:
    """The last step, from a stationary `walk.point`; or None if progress ended or a limit was reached first.

    Args:
        left: The distance that seems to be left, relative to the weights.
    """
    objective, limit = walk.objective, walk.work.passes + passes
    dtype, finest = (np.float32, _FLOAT32_FINEST) if _suits_float32(objective) else (np.float64, 0.0)
    size = 1.0  # of the last step
    while walk.work.passes < limit and walk.work.steps < max_steps:
        # A step that is short beside all the weights can be long for the few sparse rows that it bears on.
        if (size if objective.parts[0].entries else size**2) >= NEAR:
            times = objective.product(walk.point.theta, dtype)
        slope, last = norm(walk.point.gradient), left < NEAR and walk.is_stationary()
        # A solve is wasted beyond Newton's own error, which is none for ridge, and beyond the gradient's rounding.
        share = max(0.0 if objective.form.terms is squared else left, finest)
        noise = walk.rounding_error() / 2 if share * left < _NOISY else None
        step = _solve(walk, times, precondition, limit, _LAST if last else LOOSEST, share, noise)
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
    return _solve(walk, walk.objective.product(walk.point.theta), precondition, walk.work.passes + passes, _LAST, _LAST)


def _solve(
    walk: Walk,
    times: Callable[[np.ndarray], np.ndarray],
    precondition: Preconditioner,
    limit: int,
    most: float,
    enough: float,
    noise: np.ndarray | None = None,
) -> np.ndarray:
    """Conjugate gradients, until at most the share `most` of the gradient is left, and more would be of no use.

    That is so at the share `enough`, or once every entry is under `noise`. The entries' rounding errors differ by many
    orders, so a test of the norm alone, such as SciPy's, would stop too soon for the rare columns.
    """
    # At unit length, nothing underflows in float32.
    scale, unshifted = norm(walk.point.gradient) or 1.0, walk.objective.unshifted
    residual, step = walk.point.gradient / -scale, np.zeros(walk.point.theta.shape)
    direction, earlier, loudest = np.zeros(step.shape), 1.0, 0.0 if noise is None else norm(noise) / scale
    with one_blas_thread():
        for _ in range(max(limit - walk.work.passes, 1)):
            left = norm(residual)
            if left <= most and (left <= enough or (left <= loudest and (scale * np.abs(residual) <= noise).all())):
                break
            steered = unshifted(precondition(residual))
            energy = dot(residual, steered)
            direction *= energy / earlier
            direction += steered
            change = unshifted(times(direction))
            walk.work.passes += 1
            if not (curvature := dot(direction, change)) > 0 or not energy > 0:
                break
            step += energy / curvature * direction
            residual -= energy / curvature * change
            earlier = energy
    return scale * step


def _suits_float32(objective: Objective) -> bool:
    """It halves the time of dense products with many outputs, which are bound by arithmetic."""
    return objective.form.coupled and not objective.parts[0].entries and 1e-6 < np.max(objective.extent) < 1e6
