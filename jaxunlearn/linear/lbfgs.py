"""L-BFGS, preconditioned with the best curvature at hand, until the gradient is no larger than its rounding error.

A stale inverse Hessian is a poor step (repeating it can diverge) but a very good preconditioner. Without one the
Hessian's diagonal serves. Once the steps have cost as much as the exact curvature would, that is computed instead.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxunlearn.core.errors import SolverError
from jaxunlearn.linear.bounds import EPSILON, norm, rounding_error
from jaxunlearn.linear.conjugate import ConjugateGradient
from jaxunlearn.linear.inverse import Inverse
from jaxunlearn.linear.kernels import Survey
from jaxunlearn.linear.objective import Objective

Preconditioner = Callable[[np.ndarray], np.ndarray]
Pairs = deque[tuple[np.ndarray, np.ndarray]]

_MEMORY = 20
_LINE_STEPS = 100
# A relative step under this is near enough to rounding error to ask whether that is all there is.
_NEAR = 1e-9
# How often the exact curvature may fail to lower the objective before float64 is taken to have no more to give.
_FUTILE = 4


class Point(NamedTuple):
    theta: np.ndarray
    value: float
    gradient: np.ndarray


@dataclasses.dataclass
class Work:
    """What a solve has cost."""

    steps: int = 0
    passes: int = 0
    hessians: int = 0


@dataclasses.dataclass
class Lbfgs:
    """One solve. `run` moves `point`, and replaces `inverse` whenever it builds a newer one."""

    objective: Objective
    inverse: Inverse | None
    matrix_free: bool
    work: Work
    point: Point = dataclasses.field(init=False)
    _surveyed: tuple[np.ndarray, Survey] | None = None

    def run(self, theta: np.ndarray, max_steps: int) -> np.ndarray | None:
        """The optimum to rounding error, which is one tiny step from `point`; or None if that was not reached."""
        objective, work = self.objective, self.work
        self.point = self._evaluate(objective.settle(theta))
        if not np.isfinite(self.point.gradient).all() or not math.isfinite(self.point.value):
            raise SolverError("The loss overflows float64: the features or targets are too large. Rescale them.")
        precondition, pairs = self._first_preconditioner(), Pairs(maxlen=_MEMORY)
        patience = 100 if self.matrix_free else _hessian_cost(objective, theta)
        # A diagonal gains little in each step, so it takes several to tell that the gains have ended.
        sizes: deque[float] = deque(maxlen=5 if self.inverse is None else 1)
        exact, futile, earlier_value = False, 0, math.inf
        while futile < _FUTILE:
            point, rescale = self.point, self.inverse is None and not exact
            step = -objective.unshifted(_two_loop(point.gradient, pairs, precondition, rescale=rescale))
            size = norm(step) / max(norm(point.theta), 1e-300)
            stalled = size < _NEAR and len(sizes) == sizes.maxlen and size > sizes[0] / 2
            if (stalled or size <= EPSILON * (0 if self.inverse is None else 4)) and self._is_stationary():
                return self._finished(step)
            # Towards an optimum of zero the weights would shrink for ever.
            if work.steps >= max_steps or norm(point.theta) < EPSILON**2 * norm(theta):
                return None

            following = _line_search(self._evaluate, point, step, 4 if size < _NEAR else _LINE_STEPS)
            work.steps, patience = work.steps + 1, patience - 1
            if following is not None:
                moved, change = following.theta - point.theta, following.gradient - point.gradient
                # A pair that rounding has spoilt would bend later steps towards itself, and so towards the erased row.
                if size >= _NEAR or _dot(moved, change) > _dot(np.abs(moved), self._rounding_error()):
                    pairs.append((moved, change))
                self.point = following
                sizes.append(size)
            elif size < _NEAR and self._is_stationary():
                return self._finished(step)
            elif exact and not pairs:
                return None
            if following is None or patience == 0:
                if (renewed := self._exact_preconditioner()) is None:
                    return None
                futile += self.point.value >= earlier_value - 1e-12 * abs(earlier_value)
                precondition, exact, earlier_value = renewed, True, self.point.value
                patience = 1 if self.matrix_free else _hessian_cost(objective, theta)
                pairs, sizes = Pairs(maxlen=_MEMORY), deque(maxlen=1)
        return None

    @property
    def survey(self) -> Survey:
        """Of `point`, or of weights whose outputs are all but the same."""
        theta = self.point.theta
        at, survey = self._surveyed or (None, None)
        if survey is None or not (at is theta or self.objective.movement(theta - at) <= survey.reach / 4):
            self._surveyed = theta, (survey := self.objective.survey(theta))
            self.work.passes += 1
        return survey

    def _evaluate(self, theta: np.ndarray) -> Point:
        self.work.passes += 1
        value, gradient = self.objective(theta)
        return Point(theta, value, self.objective.unshifted(gradient) * self.objective.live)

    def _is_stationary(self) -> bool:
        return bool((np.abs(self.point.gradient) <= self._rounding_error()).all())

    def _rounding_error(self) -> np.ndarray:
        return rounding_error(self.objective, self.point.theta, self.survey)

    def _finished(self, step: np.ndarray) -> np.ndarray | None:
        # The last step is taken too. A row of little influence may hide in a gradient that passes for rounding error.
        theta = self.objective.settle(self.point.theta + step)
        # Even the faintest weight on a column that no row bears on would show that an erased row used it.
        theta = np.where(self.survey.magnitude == 0, self.objective.rest, theta)
        return theta if self.objective.movement(theta - self.point.theta) <= self.survey.reach / 4 else None

    def _first_preconditioner(self) -> Preconditioner:
        if self.inverse is not None:
            inverse = self.inverse = self.inverse.restricted(self.objective.live)
            return lambda gradient: inverse(gradient, roughly=True)
        # The whole diagonal would scatter the eigenvalues that sit together at l2; a little of it evens out scales.
        diagonal = self.objective.penalty[0] + 0.01 * self.objective.diagonal(self.point.theta)
        return lambda gradient: gradient / diagonal

    def _exact_preconditioner(self) -> Preconditioner | None:
        if not self.matrix_free:
            self.work.hessians += 1
            self.inverse = Inverse.at(self.objective, self.point.theta)
            return self.inverse
        solver = ConjugateGradient.at(self.objective, self.point.theta, 1e-4)

        def solve(gradient: np.ndarray) -> np.ndarray:
            step = solver(gradient)
            self.work.passes, solver.products = self.work.passes + solver.products, 0
            return step

        return solve


def _two_loop(gradient: np.ndarray, pairs: Pairs, precondition: Preconditioner, *, rescale: bool) -> np.ndarray:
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


def _line_search(
    evaluate: Callable[[np.ndarray], Point], start: Point, direction: np.ndarray, tries: int
) -> Point | None:
    """A point where the slope has flattened and the value has not risen, or None if rounding hides every one.

    Near the optimum the value changes by less than its rounding error, so the search steers by the slope.
    """
    first = _dot(start.gradient, direction)
    if not first < 0:
        return None
    ceiling = start.value + 1e-11 * abs(start.value)
    low, low_slope, high, high_slope, length = 0.0, first, math.inf, math.inf, 1.0
    for _ in range(tries):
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


def _dot(first: np.ndarray, second: np.ndarray) -> float:
    return float((first * second).sum())
