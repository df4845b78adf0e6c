"""Newton's method at twice the precision, for problems whose float64 gradient cannot place the optimum.

Such are columns that sit far from zero, or nearly repeat each other, beside a penalty that is tiny for their scale.
It is several times slower than L-BFGS on the device, and runs only when that cannot bound its own result.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from jaxunlearn.curvature.convex import losses
from jaxunlearn.curvature.convex.bounds import EPSILON, norm
from jaxunlearn.curvature.convex.compensated import Wide
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.parts import REACH
from jaxunlearn.curvature.convex.preconditioners.inverse import MAX_BYTES
from jaxunlearn.curvature.convex.steps.conjugate import ConjugateGradient
from jaxunlearn.curvature.convex.steps.precise import Problem
from jaxunlearn.curvature.convex.steps.walk import Work

# The effect of rounding is the largest of this many random trials, times the margin.
_TRIALS, _MARGIN = 4, 10.0
_MOST_CONDITION = 0.1 / EPSILON


def refine(
    objective: Objective, theta: np.ndarray, work: Work, max_steps: int, *, matrix_free: bool
) -> tuple[np.ndarray, float]:
    """The optimum, from a start at `theta`, and a bound on its distance from the true one."""
    x, targets, weights = _on_host(objective)
    centre = _exact_offsets(x) if objective.free_intercept else np.zeros(x.shape[1])
    x.data -= centre[x.indices]
    x.eliminate_zeros()
    used = np.unique(x.indices)
    start, noise = theta.copy(), np.broadcast_to(objective.noise, theta.shape)
    start[:, -1] += theta @ centre
    x, centre, penalty, terms = x[:, used], centre[used], objective.penalty[used], objective.form.terms

    def uncentred(values: np.ndarray) -> np.ndarray:
        return np.column_stack([values[:, :-1], values[:, -1] - values @ centre])

    optimum, distances = np.array(np.broadcast_to(objective.rest, theta.shape)), []
    groups = [np.arange(len(theta))] if objective.form.coupled else np.arange(len(theta))[:, None]
    for outputs in groups if len(used) else ():
        own, block = targets, np.ix_(outputs, used)
        if len(groups) > 1:
            own = losses.for_one_output(terms, targets, outputs[0])
        problem = Problem(terms, x, own, weights, penalty, noise[block])
        found, errors, spill = _newton(problem, start[block], work, max_steps, 0 if matrix_free else MAX_BYTES)
        optimum[block] = uncentred(found)
        rounding = EPSILON * (norm(found) + norm(np.abs(found) @ np.abs(centre)) * math.sqrt(len(used)))
        unseen = spill[0] * (1 + norm(centre)) + spill[1]
        distances.append(max(norm(uncentred(error)) for error in errors) + unseen + rounding)
    return objective.settle(optimum), math.hypot(*distances)


def _newton(
    problem: Problem, start: np.ndarray, work: Work, max_steps: int, max_bytes: int
) -> tuple[np.ndarray, list[np.ndarray], tuple[float, float]]:
    """The optimum; errors as large as it may have; and bounds on the rest, in the coefficients and the intercepts."""
    zero = np.zeros(start.shape)
    iterative, with_blocks = 8 * start.size**2 > max_bytes, 8 * start.size * start.shape[1] <= max_bytes
    if not problem.gradient(problem.at(problem.outputs(Wide.of(zero))).slope, problem.noise).any():
        return zero, [zero], (0.0, 0.0)
    theta = Wide.of(start if problem.value(start) < problem.value(zero) else zero)
    solve: Any
    built_for, earlier = None, math.inf
    while work.steps < max_steps:
        work.steps, work.passes = work.steps + 1, work.passes + 1
        z = problem.outputs(theta)
        _, slope, curvature = problem.at(z)
        pull = problem.penalty * theta.high + problem.noise
        gradient = problem.gradient(slope, pull)
        if built_for is None or not _alike(curvature, built_for):
            if iterative:
                solve, condition = problem.iterative(curvature, with_blocks=with_blocks), 1.0
            else:
                solve, condition = problem.factored(curvature)
            built_for, work.hessians = curvature, work.hessians + (not iterative)
        step = -solve(gradient)
        if not np.isfinite(step).all():
            break
        move, decrement = problem.outputs(Wide.of(step)), -(gradient * step).sum()

        # Where a step leaves the curvature as it was, the objective is a quadratic, and the step is the error.
        if not _alike(problem.at(z.plus(move.high).plus(move.low)).curvature, curvature):
            length = _line_search(_slope_along(problem, z, move.high, pull, step))
            theta, earlier = theta.plus(length * step), math.inf
            if not length:
                break
        elif 0 < decrement < earlier / 4:
            theta, earlier = theta.plus(step), decrement
        elif condition < _MOST_CONDITION:
            rng, spill = np.random.default_rng(0), (0.0, 0.0)
            if isinstance(solve, ConjugateGradient):
                spill = problem.by_penalty(_MARGIN * (gradient + solve.times(step)), curvature)
            trials = [solve(problem.gradient_error(theta.high, z, rng)) for _ in range(_TRIALS)]
            return theta.plus(step).high, [_MARGIN * error for error in (step, *trials)], spill
        else:
            break
    return theta.high, [zero], (math.inf, math.inf)


def _alike(curvature: np.ndarray, other: np.ndarray) -> bool:
    return np.allclose(curvature, other, rtol=REACH, atol=1e-300)


def _slope_along(
    problem: Problem, z: Wide, move: np.ndarray, pull: np.ndarray, step: np.ndarray
) -> Callable[[float], float]:
    first, second = (pull * step).sum(), (problem.penalty * step**2).sum()
    return lambda length: (problem.at(z.plus(length * move)).slope * move).sum() + first + length * second


def _line_search(slope: Callable[[float], float]) -> float:
    """Just past the minimum, so that a row which the hinge stopped it at has curvature in the next step."""
    if not (first := slope(0.0)) < 0:
        return 0.0
    low, high = 0.0, 1.0
    while slope(high) < 0:
        low, high = high, 4 * high
    while slope(high) > -first / 100:
        middle = (low + high) / 2 if low else high / 16
        if not low < middle < high:
            break
        low, high = (middle, high) if slope(middle) < 0 else (low, middle)
    return high


def _on_host(objective: Objective) -> tuple[Any, np.ndarray, np.ndarray]:
    """The rows that have weight, in CSR form with a column for each of θ's; their targets; and their weights."""
    blocks, targets, weights = [], [], []
    for part in objective.parts:
        rows = np.flatnonzero(np.asarray(part.weights))
        blocks.append(scipy.sparse.csr_array(part.rows(rows, objective.form.intercept)))
        targets.append(np.asarray(part.targets)[rows])
        weights.append(np.asarray(part.weights)[rows])
    x = scipy.sparse.vstack(blocks, format="csr")
    x.data[~objective.live[x.indices]] = 0
    return x, np.concatenate(targets), np.concatenate(weights)


def _exact_offsets(x: Any) -> np.ndarray:
    """What can be taken from each coefficient's column with no rounding, as from values within a factor of two."""
    least, most = x.min(axis=0).toarray().ravel(), x.max(axis=0).toarray().ravel()
    offsets = np.where((least > 0) & (most <= 2 * least), least, np.where((most < 0) & (least >= 2 * most), most, 0))
    return np.append(offsets[:-1], 0.0)
