"""L-BFGS, preconditioned with the best curvature at hand, until the gradient is no larger than its rounding error.

A stale inverse Hessian is a poor step (repeating it can diverge) but a very good preconditioner. Without one, a
softmax's blocks, the head of wide sparse rows or the Hessian's diagonal serve, and truncated Newton steps finish. Once
the steps have cost as much as the exact curvature would, that is computed instead.
"""

import dataclasses
import math
from collections import deque
from typing import NamedTuple

import numpy as np

from jaxunlearn.core.errors import SolverError
from jaxunlearn.curvature.convex.bounds import EPSILON, norm
from jaxunlearn.curvature.convex.preconditioners.costs import Costs
from jaxunlearn.curvature.convex.preconditioners.head import HeadInverse
from jaxunlearn.curvature.convex.preconditioners.inverse import Inverse
from jaxunlearn.curvature.convex.steps.conjugate import ConjugateGradient
from jaxunlearn.curvature.convex.steps.truncated import LOOSEST, close_in, last_step
from jaxunlearn.curvature.convex.steps.walk import NEAR, Point, Preconditioner, Walk, dot

_MEMORY = 20
# How often the exact curvature may fail to lower the objective before float64 is taken to have no more to give.
_FUTILE = 4
# A relative move past which the curvature has changed enough to pay for new blocks.
_FAR = 0.15
# Truncated Newton takes over after a relative step this short, if there are passes enough to spare for it.
_SHORT, _SPARE = 1e-2, 50
# How much a stale inverse may magnify the gradient's rounding noise in the last step.
_MOST_LEAN = 30


class _Pair(NamedTuple):
    step: np.ndarray
    change: np.ndarray
    curvature: float


@dataclasses.dataclass
class Lbfgs(Walk):
    """One solve. `run` moves `point`, and replaces `inverse` whenever it builds a newer one."""

    inverse: Inverse | None
    costs: Costs
    _pairs: deque[_Pair] = dataclasses.field(default_factory=lambda: deque(maxlen=_MEMORY), init=False)

    def run(self, theta: np.ndarray, max_steps: int) -> np.ndarray | None:
        """The optimum to rounding error, which is one tiny step from `point`; or None if that was not reached."""
        objective, work, pairs = self.objective, self.work, self._pairs
        self.point = self.evaluate(objective.settle(theta))
        if not np.isfinite(self.point.gradient).all() or not math.isfinite(self.point.value):
            raise SolverError("The loss overflows float64: the features or targets are too large. Rescale them.")
        precondition, patience = self._first_preconditioner(), self.costs.hessian or 500
        # A diagonal gains little in each step, so it takes several to tell that the gains have ended.
        sizes: deque[float] = deque(maxlen=5 if self._is_crude else 1)
        exact, futile, earlier_value, gain, worst_gain = False, 0, math.inf, 0.0, 0.0
        while futile < _FUTILE:
            if not exact and self._is_outworn and sizes and sizes[-1] > NEAR:
                self.inverse, sizes = None, deque(maxlen=5)
            crude = not exact and self._is_crude
            if crude and self._blocks_are_due(bool(sizes) and sizes[-1] < _SHORT) and (blocks := self._new_blocks()):
                self.inverse, work.hessians = blocks, work.hessians + 1
                precondition = self._first_preconditioner()
            if crude and patience >= _SPARE and (left := self._distance_left(sizes, precondition)) is not None:
                if (last := close_in(self, precondition, patience + self.costs.beyond, max_steps, left)) is not None:
                    return self.finished(last)
                patience = 1
                pairs.clear()
                sizes.clear()
            # A stale inverse that gains little is likely to be wrong in scale, as after many rows have gone.
            worst_gain = max(worst_gain, gain)
            rescale = crude or (worst_gain > 0.1 and not exact)
            step = -objective.unshifted(_two_loop(self.point.gradient, pairs, precondition, rescale=rescale))
            size = self.size(step)
            gain = size / (sizes[-1] or 1) if sizes else 0.0
            stalled = size < NEAR and len(sizes) == sizes.maxlen and size > sizes[0] / 2
            # At the present gain, the step after this one would be lost in rounding.
            spent = size <= 4 * EPSILON or (not crude and gain > 0 and size * gain <= EPSILON / 4)
            if (stalled or size == 0 or (spent and self.inverse is not None)) and self.is_stationary():
                return self._finish(step, precondition, 0.0 if exact or crude else worst_gain)
            # Towards an optimum of zero the weights would shrink for ever.
            if work.steps >= max_steps or norm(self.point.theta) < EPSILON**2 * norm(theta):
                return None

            before = self.point
            if moved := self.advance(step):
                self._remember(before, size)
                sizes.append(size)
            elif size < NEAR and self.is_stationary():
                return self._finish(step, precondition, 0.0 if exact or crude else worst_gain)
            elif exact and not pairs:
                return None
            patience -= 1
            nearly_done = 0 < gain < 0.5 and size * gain ** (self.costs.hessian or 0) < EPSILON
            if not moved or (patience <= 0 and not nearly_done):
                if (renewed := self._exact_preconditioner()) is None:
                    return None
                futile += self.point.value >= earlier_value - 1e-12 * abs(earlier_value)
                precondition, exact, earlier_value = renewed, True, self.point.value
                patience, sizes = self.costs.hessian or 1, deque(maxlen=1)
                pairs.clear()
        return None

    def _distance_left(self, sizes: deque[float], precondition: Preconditioner) -> float | None:
        """Relative to the weights, if it seems short. A head's step is a fair measure of it, and costs no pass."""
        if sizes:
            return LOOSEST if sizes[-1] < _SHORT else None
        if self.work.steps or not isinstance(self.inverse, HeadInverse):
            return None
        return size if (size := self.size(precondition(self.point.gradient))) < _SHORT else None

    def _finish(self, step: np.ndarray, precondition: Preconditioner, staleness: float) -> np.ndarray | None:
        """A stale inverse errs along the erased rows, where bad conditioning can lift its error above the noise."""
        inherited = None if self.work.hessians else self.inverse  # one that this solve built never saw them
        if inherited is not None and min(staleness, 1) * math.sqrt(inherited.condition) > _MOST_LEAN:
            step = last_step(self, precondition, _SPARE)
        return self.finished(step)

    @property
    def _is_crude(self) -> bool:
        return self.inverse is None or self.inverse.blocks_at is not None

    @property
    def _is_outworn(self) -> bool:
        """Whether a whole inverse has steered for longer than new blocks would cost, and is too dear to renew."""
        blocks = self.costs.blocks
        return not self._is_crude and blocks is not None and self.costs.beyond > 0 and self.work.steps == 3 * blocks

    def _remember(self, before: Point, size: float) -> None:
        step, change = self.point.theta - before.theta, self.point.gradient - before.gradient
        pair = _Pair(step, change, dot(step, change))
        # A pair that rounding has spoilt would bend later steps towards itself, and so towards the erased row.
        if size >= NEAR or pair.curvature > dot(np.abs(step), self.rounding_error()):
            self._pairs.append(pair)

    def _blocks_are_due(self, closing_in: bool) -> bool:
        """Whenever the steps have cost as much as new blocks would, and the weights have left the old ones behind.

        A head is cheap beside the last digits, so it is also due before those.
        """
        if self.costs.blocks is None or (self.work.steps % self.costs.blocks and not (closing_in and self.costs.head)):
            return False
        theta = self.point.theta
        if self.inverse is None:
            return bool(theta.any())
        return self.inverse.blocks_at is not None and norm(theta - self.inverse.blocks_at) > _FAR * norm(theta)

    def _new_blocks(self) -> Inverse | None:
        if not self.costs.head:
            return Inverse.of_blocks(self.objective, self.point.theta)
        lasting = isinstance(self.inverse, HeadInverse) and self.inverse.lasting
        return HeadInverse.of(self.objective, self.point.theta, lasting=lasting)

    def _first_preconditioner(self) -> Preconditioner:
        self._pairs.clear()
        if self.inverse is not None:
            inverse = self.inverse = self.inverse.restricted(self.objective.live)
            return lambda gradient: inverse(gradient, roughly=True)
        # The whole diagonal would scatter the eigenvalues that sit together at l2; a little of it evens out scales.
        diagonal = self.objective.penalty[0] + 0.01 * self.objective.diagonal(self.point.theta)
        return lambda gradient: gradient / diagonal

    def _exact_preconditioner(self) -> Preconditioner | None:
        if self.costs.hessian is not None:
            self.work.hessians += 1
            self.inverse = Inverse.at(self.objective, self.point.theta)
            return self.inverse
        solver = ConjugateGradient.at(self.objective, self.point.theta, 1e-4)

        def solve(gradient: np.ndarray) -> np.ndarray:
            step = solver(gradient)
            self.work.passes, solver.products = self.work.passes + solver.products, 0
            return step

        return solve


def _two_loop(gradient: np.ndarray, pairs: deque[_Pair], precondition: Preconditioner, *, rescale: bool) -> np.ndarray:
    factors = []
    for step, change, curvature in reversed(pairs):
        factors.append(dot(step, gradient) / curvature)
        gradient = gradient - factors[-1] * change
    direction = precondition(gradient)
    if rescale and pairs:
        _, change, curvature = pairs[-1]
        direction = direction * (curvature / dot(change, precondition(change)))
    for (step, change, curvature), factor in zip(pairs, reversed(factors), strict=True):
        direction = direction + (factor - dot(change, direction) / curvature) * step
    return direction
