"""Minimise the objective by L-BFGS, preconditioned with the best curvature at hand.

A stale inverse Hessian is a poor step (repeating it can diverge) but a very good preconditioner. Without one the
Hessian's diagonal serves. Once the steps have cost as much as the exact curvature would, that is computed instead.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxunlearn.core.errors import SolverError
from jaxunlearn.linear.inverse import MAX_BYTES, Inverse, hessian_bytes
from jaxunlearn.linear.objective import Objective

Preconditioner = Callable[[np.ndarray], np.ndarray]

# The relative error that "exact" stands for by default.
PROMISED = 1e-6
# A certified model pays for whatever gradient a solve leaves, so its solves go nearly to rounding error.
TIGHT = 1e-11

_MEMORY = 20
_LINE_STEPS = 100
# An estimate of the distance left must be this many times under the tolerance; a bound need not be.
_MARGIN = 10.0


class Minimum(NamedTuple):
    theta: np.ndarray
    # The distance to the optimum relative to the weights: a bound where rounding allows one, else an estimate.
    error: float
    steps: int
    passes: int
    hessians: int
    inverse: Inverse | None


class _Point(NamedTuple):
    theta: np.ndarray
    value: float
    gradient: np.ndarray


@dataclasses.dataclass
class ConjugateGradient:
    """H⁻¹ at one point, for a Hessian too large to hold."""

    objective: Objective
    theta: np.ndarray
    rtol: float
    converged: bool = False
    products: int = 0

    def __call__(self, gradient: np.ndarray) -> np.ndarray:
        from scipy.sparse.linalg import LinearOperator, cg

        times, size = self.objective.product(self.theta), gradient.size
        diagonal = self.objective.diagonal(self.theta)
        # As in `Objective.hessian`, a softmax's common shift is made as stiff as the rest.
        scale, stiffness = 1 / np.sqrt(diagonal), diagonal.mean(axis=0) * self.objective.form.coupled

        def scaled(vector: np.ndarray) -> np.ndarray:
            self.products += 1
            vector = scale * vector.reshape(scale.shape)
            return (scale * (times(vector) + stiffness * vector.mean(axis=0))).ravel()

        operator = LinearOperator((size, size), scaled, dtype=np.float64)
        solution, unfinished = cg(operator, (scale * gradient).ravel(), rtol=self.rtol, maxiter=min(50 * size, 20_000))
        self.converged = not unfinished
        return scale * solution.reshape(scale.shape) * self.objective.live


def minimise(
    objective: Objective,
    theta: np.ndarray,
    *,
    tolerance: float,
    max_steps: int = 2000,
    inverse: Inverse | None = None,
    matrix_free: bool = False,
) -> Minimum:
    matrix_free = matrix_free or hessian_bytes(objective, theta) > MAX_BYTES
    passes = hessians = 0

    def evaluate(theta: np.ndarray) -> _Point:
        nonlocal passes
        passes += 1
        return _Point(theta, *objective(theta))

    point = evaluate(objective.settle(theta))
    if not np.isfinite(point.gradient).all() or not math.isfinite(point.value):
        raise SolverError("The loss overflows float64: the features or targets are too large. Rescale them.")
    if inverse is None:
        # The whole diagonal would scatter the eigenvalues that sit together at l2; a little of it evens out scales.
        diagonal = objective.penalty[0] + 0.01 * objective.diagonal(point.theta)
        precondition: Preconditioner = lambda gradient: gradient * objective.live / diagonal  # noqa: E731
    else:
        inverse = inverse.restricted(objective.live)
        precondition = partial(inverse, roughly=True)

    pairs: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_MEMORY)
    patience = 100 if matrix_free else _hessian_cost(objective, theta)
    # Where the optimum is zero no relative error can be met, so a trace of the starting weights counts as zero.
    least_size = 1e-8 * _norm(theta) + 1e-100
    exact, best_exact, steps = False, math.inf, 0
    while True:
        bound = _bound(objective, point, inverse is not None, least_size)
        if not objective.free_intercept:
            # No curvature is below l2, so this step is longer than the true one, and saves computing that.
            error = max(bound, _in_loss(objective, point, point.gradient / objective.penalty.min(), least_size))
            if error <= tolerance:
                break
        direction = -objective.unshifted(_two_loop(point.gradient, pairs, precondition, rescale=inverse is None))
        estimate = _estimate(objective, point, direction, least_size)
        if exact and not (isinstance(precondition, ConjugateGradient) and not precondition.converged):
            error = estimate
            # Newton steps that no longer shrink are rounding noise.
            at_floor, best_exact = best_exact / 2 < error < 1e-4, min(best_exact, error)
        else:
            error, at_floor = max(estimate, bound), False
        if error <= tolerance or at_floor or steps == max_steps:
            break

        following = _line_search(evaluate, point, direction)
        if following is None and exact:
            break
        if following is not None:
            pairs.append((following.theta - point.theta, following.gradient - point.gradient))
            point = following
        steps, patience = steps + 1, patience - 1
        exact = following is None or patience == 0 or estimate < 1e-13
        if exact:
            pairs.clear()
            if matrix_free:
                passes += getattr(precondition, "products", 0)
                precondition, patience = ConjugateGradient(objective, point.theta, 1e-9 if estimate < 1e-3 else 1e-3), 1
            else:
                precondition = inverse = Inverse.at(objective, point.theta)
                hessians, patience = hessians + 1, _hessian_cost(objective, theta)
    passes += getattr(precondition, "products", 0)
    return Minimum(point.theta, error, steps, passes, hessians, inverse)


def _two_loop(
    gradient: np.ndarray, pairs: deque[tuple[np.ndarray, np.ndarray]], precondition: Preconditioner, *, rescale: bool
) -> np.ndarray:
    factors = []
    for step, change in reversed(pairs):
        factors.append(_dot(step, gradient) / _dot(step, change))
        gradient = gradient - factors[-1] * change
    direction = precondition(gradient)
    if rescale and pairs:
        step, change = pairs[-1]
        direction = direction * (_dot(step, change) / _dot(change, precondition(change)))
    for (step, change), factor in zip(pairs, reversed(factors), strict=True):
        direction = direction + (factor - _dot(change, direction) / _dot(step, change)) * step
    return direction


def _line_search(evaluate: Callable[[np.ndarray], _Point], start: _Point, direction: np.ndarray) -> _Point | None:
    """A point where the slope has flattened and the value has not risen, or None if rounding hides every one.

    Near the optimum the value changes by less than its rounding error, so the search steers by the slope.
    """
    first = _dot(start.gradient, direction)
    if not first < 0:
        return None
    ceiling = start.value + 1e-11 * abs(start.value)
    low, low_slope, high, high_slope, length = 0.0, first, math.inf, math.inf, 1.0
    for _ in range(_LINE_STEPS):
        point = evaluate(start.theta + length * direction)
        if np.array_equal(point.theta, start.theta):
            return None
        slope = _dot(point.gradient, direction)
        if abs(slope) <= -0.9 * first and point.value <= ceiling:
            return point if _dot(point.theta - start.theta, point.gradient - start.gradient) > 0 else None
        if short := slope < 0 and point.value <= ceiling:
            low, low_slope = length, slope
        else:
            high, high_slope = length, slope if slope > 0 else math.inf
        if high == math.inf:
            length *= 4
        elif short:
            # Before a kink or a steep wall, interpolation falls short every time.
            length = (low + high) / 2
        else:
            length = low + (high - low) * min(max(low_slope / (low_slope - high_slope), 0.1), 0.5)
    return None


def _estimate(objective: Objective, point: _Point, direction: np.ndarray, least_size: float) -> float:
    """The next step's relative size, both in the weights and in the loss, which sees features of any scale."""
    in_weights = _MARGIN * _norm(direction) / max(_norm(point.theta), least_size)
    return max(in_weights, _in_loss(objective, point, direction, least_size))


def _in_loss(objective: Objective, point: _Point, direction: np.ndarray, least_size: float) -> float:
    magnitude = abs(point.value - _dot(objective.tilt, point.theta)) + objective.penalty[0] * least_size**2
    return math.sqrt(abs(_dot(point.gradient, direction)) / max(magnitude, 1e-300))


def _bound(objective: Objective, point: _Point, has_inverse: bool, least_size: float) -> float:
    """‖θ − θ*‖ ≤ ‖∇‖ / l2 by strong convexity. It holds even where a stale inverse still sees deleted rows."""
    if not objective.free_intercept:
        return _norm(point.gradient) / objective.penalty.min() / max(_norm(point.theta), least_size)
    # With the intercept at its optimum the bound holds for the coefficients; moving it there adds this much slope.
    distance = (_norm(point.gradient[:, :-1]) + objective.radius * _norm(point.gradient[:, -1])) / objective.penalty[0]
    # The intercept follows the coefficients. A step through an inverse shows by how much; a diagonal one does not.
    in_intercept = 0.0 if has_inverse else distance * objective.radius / max(_norm(point.theta), least_size)
    return max(distance / max(_norm(point.theta[:, :-1]), least_size), in_intercept)


def _hessian_cost(objective: Objective, theta: np.ndarray) -> int:
    """About how many passes an inverse costs. Counted in operations, not seconds, so that results repeat."""
    count, size, _ = objective.hessian_shape(theta)
    sparse = objective.parts[0].host is not None
    rows = sum(len(part.weights) for part in objective.parts)
    entries = sum(part.host.nnz for part in objective.parts) if sparse else rows * theta.shape[1]
    # A dense matrix product does some 16 operations in the time that a pass spends on one entry.
    gram = entries**2 / rows * len(theta) * size / theta.shape[1] if sparse else rows * count * size**2 / 16
    one_pass = entries * len(theta) + count * size**2 / 4 + 1e5
    return int(np.clip((gram + count * size**3 / 32) / one_pass, 6, 200))


def _dot(first: np.ndarray | float, second: np.ndarray) -> float:
    return float((first * second).sum())


def _norm(values: np.ndarray) -> float:
    return math.sqrt(_dot(values, values))
