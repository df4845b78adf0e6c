"""Whether some weights are an objective's optimum to rounding error, whoever computed them.

It takes two tests. A row that is well fitted moves the weights by less than any distance that can be proved, but it
shows in the gradient. In a badly conditioned problem, weights that are far off can have as small a gradient.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from jaxunlearn.core.errors import SolverError
from jaxunlearn.core.verification import NO_EFFECT, Verification
from jaxunlearn.curvature.convex.bounds import norm, rounding_error
from jaxunlearn.curvature.convex.compensated import Wide, product
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.solver import PROMISED, aimed_at
from jaxunlearn.curvature.convex.span import Span
from jaxunlearn.curvature.convex.unpenalised import minimise_any

# The solver stops at one rounding error, in a sum whose order is not ours, and takes a last step from there.
_GRADIENT_MARGIN, _DISTANCE_MARGIN = 4, 10


@np.errstate(all="ignore")  # whatever overflows fails
def verify_optimum(
    objective: Objective, theta: np.ndarray, original: np.ndarray | None, forgotten: Objective | None
) -> Verification:
    """
    Args:
        original: The weights from before the request, unless they are for other classes.
        forgotten: The loss of the rows that left, if the weights have outputs for them.
    """
    try:
        return _verified(objective, theta, original, forgotten, None if objective.penalty.any() else Span.of(objective))
    except SolverError as error:
        return Verification(None, f"The optimum of the data after the request could not be placed. {error}")


def _verified(
    objective: Objective, theta: np.ndarray, original: np.ndarray | None, forgotten: Objective | None, span: Span | None
) -> Verification:
    if not (excess := _excess(objective, theta, span)) <= _GRADIENT_MARGIN:
        size = f"{excess:.2g} times its rounding error" if math.isfinite(excess) else "far from zero"
        return Verification(
            False, f"The weights are not the optimum of the data after the request: the gradient there is {size}."
        )
    optimum = minimise_any(objective, theta)
    if not optimum.error <= PROMISED:
        return Verification(
            None, "The problem is too badly conditioned to place its optimum. Standardise the features."
        )
    allowed = max(2 * aimed_at(objective, theta), _DISTANCE_MARGIN * optimum.error)

    def distance(weights: np.ndarray) -> float:
        gap = norm(weights - optimum.theta)
        return gap and gap / max(norm(optimum.theta), norm(weights))

    if not (gap := distance(theta)) <= allowed:
        return Verification(
            False,
            f"The weights are {gap:.2g} of their size from the optimum of the data after the request, where rounding "
            f"explains {allowed:.2g}.",
        )
    account = (
        "The weights are the optimum of the original's objective on the data after the request: the gradient is zero "
        f"to rounding error, and the relative distance is at most {gap + optimum.error:.1g}."
    )
    if (
        original is not None
        and distance(original) <= allowed
        and _excess(objective, original, span) <= _GRADIENT_MARGIN
    ):
        account += NO_EFFECT
    elif forgotten is not None and (faint := _faint_rows(forgotten, theta, _rounding(objective, theta, span))):
        account += f" At this precision, {faint:,} of the forgotten rows may make no difference to the weights at all."
    return Verification(True, account)


def _rounding(objective: Objective, theta: np.ndarray, span: Span | None) -> np.ndarray:
    rounding = rounding_error(objective, theta, objective.survey(theta))
    if span is None or np.array_equal(span.live, objective.live):
        return rounding
    # The weights were found on the independent columns, and rounded there too. Each other column's gradient is a
    # combination of theirs, and so is its error.
    rounding = rounding + _rounding(objective, span.onto_live(theta), None)
    rounding[:, span.dependent] = rounding @ np.abs(span.null)
    return rounding


def _excess(objective: Objective, theta: np.ndarray, span: Span | None) -> float:
    """The largest entry of the gradient, in units of its rounding error."""
    gradient, rounding = objective.unshifted(objective(theta)[1]), _rounding(objective, theta, span)
    if not np.isfinite(rounding).all():
        return math.inf

    def largest(values: np.ndarray) -> float:
        return float(np.where(values == 0, 0, np.abs(values) / rounding).max())

    # A long sum of equal terms rounds the same way each time, by up to one error a row. So it is measured if in doubt.
    if _GRADIENT_MARGIN < largest(gradient) < sum(len(part.weights) for part in objective.parts):
        precise = objective.unshifted(_precise_gradient(objective, theta))
        return largest(precise) / max(1.0, largest(gradient - precise))
    return largest(gradient)


def _precise_gradient(objective: Objective, theta: np.ndarray) -> np.ndarray:
    """With the sum over the rows at twice the precision."""
    total = Wide.of(np.zeros(theta.T.shape))
    for x, slopes in _slopes(objective, theta):
        high, low = product(x.tocoo().T, Wide.of(slopes))
        total = total.plus(high).plus(low)
    return total.high.T * objective.live + objective.pull(theta)


def _slopes(objective: Objective, theta: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """For each block, its rows on the host, and their weighted losses' slopes in the outputs."""
    for part in objective.parts:
        if len(rows := np.flatnonzero(weights := np.asarray(part.weights))):
            x = scipy.sparse.csr_array(part.rows(rows, objective.form.intercept))
            terms = objective.form.terms(x @ (theta * objective.live).T, np.asarray(part.targets)[rows])
            yield x, weights[rows, None] * terms.slope


def _faint_rows(forgotten: Objective, theta: np.ndarray, rounding: np.ndarray) -> int:
    """How many of these rows have a gradient so small that it could be kept and pass for rounding error."""
    count, limit = 0, 2 * _GRADIENT_MARGIN * rounding
    for x, slopes in _slopes(forgotten, theta):
        sizes = [(abs(x) * (forgotten.live / np.maximum(own, 1e-300))).max(axis=1).toarray().ravel() for own in limit]
        count += int(np.sum(~(np.abs(slopes) * np.column_stack(sizes) > 1).any(axis=1)))
    return count
