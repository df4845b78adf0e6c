"""A walk towards the optimum: where it stands, what it has cost, and whether rounding error is all that is left."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxunlearn.curvature.convex.bounds import norm, rounding_error
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.parts import Survey

Preconditioner = Callable[[np.ndarray], np.ndarray]

# A relative step under this is near enough to rounding error to ask whether that is all there is.
NEAR = 1e-9
_LINE_STEPS = 100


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
class Walk:
    objective: Objective
    work: Work = dataclasses.field(default_factory=Work, kw_only=True)
    point: Point = dataclasses.field(init=False)
    _surveyed: tuple[np.ndarray, Survey] | None = dataclasses.field(default=None, init=False)

    def size(self, step: np.ndarray) -> float:
        return norm(step) / max(norm(self.point.theta), 1e-300)

    def advance(self, step: np.ndarray) -> bool:
        """Move along `step`, unless rounding hides every better point there."""
        self.work.steps += 1
        following = _line_search(self.evaluate, self.point, step, 4 if self.size(step) < NEAR else _LINE_STEPS)
        self.point = following or self.point
        return following is not None

    @property
    def survey(self) -> Survey:
        """Of `point`, or of weights whose outputs are all but the same."""
        theta = self.point.theta
        at, survey = self._surveyed or (None, None)
        if survey is None or not (at is theta or self.objective.movement(theta - at) <= survey.reach / 4):
            self._surveyed = theta, (survey := self.objective.survey(theta))
            self.work.passes += 1
        return survey

    def evaluate(self, theta: np.ndarray) -> Point:
        self.work.passes += 1
        value, gradient = self.objective(theta)
        return Point(theta, value, self.objective.unshifted(gradient) * self.objective.live)

    def is_stationary(self) -> bool:
        return bool((np.abs(self.point.gradient) <= self.rounding_error()).all())

    def rounding_error(self) -> np.ndarray:
        return rounding_error(self.objective, self.point.theta, self.survey)

    def finished(self, step: np.ndarray) -> np.ndarray | None:
        # The last step is taken too. A row of little influence may hide in a gradient that passes for rounding error.
        theta = self.objective.settle(self.point.theta + step)
        # Even the faintest weight on a column that no row bears on would show that an erased row used it.
        theta = np.where(self.survey.magnitude == 0, self.objective.rest, theta)
        return theta if self.objective.movement(theta - self.point.theta) <= self.survey.reach / 4 else None


def _line_search(
    evaluate: Callable[[np.ndarray], Point], start: Point, direction: np.ndarray, tries: int
) -> Point | None:
    """A point where the slope has flattened and the value has not risen, or None if rounding hides every one.

    Near the optimum the value changes by less than its rounding error, so the search steers by the slope.
    """
    first = dot(start.gradient, direction)
    if not first < 0:
        return None
    ceiling = start.value + 1e-11 * abs(start.value)
    low, low_slope, high, high_slope, length = 0.0, first, math.inf, math.inf, 1.0
    for _ in range(tries):
        point = evaluate(start.theta + length * direction)
        if np.array_equal(point.theta, start.theta):
            return None
        slope = dot(point.gradient, direction)
        if abs(slope) <= -0.9 * first and point.value <= ceiling:
            return point if dot(point.theta - start.theta, point.gradient - start.gradient) > 0 else None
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


def dot(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.einsum("ij,ij->", first, second))  # np.vdot would wake BLAS threads
