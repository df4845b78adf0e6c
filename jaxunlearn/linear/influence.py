"""What a linear model's validation loss would be without each group of rows.

With H the objective's Hessian, and g and C the gradient and curvature of a group's loss, a refit without the group is
about Δ = (H − C)⁻¹ g away (Pregibon, 1981). The validation loss is expanded to second order in Δ, so for ridge both
steps are exact. With other losses they fail for long steps, so the few longest are replaced by real refits.

A group also moves the balanced weights of the other rows, or takes its share of a mean loss's penalty with it. Both
count in g, and the penalty in C too.

The first-order estimate, Δ = H⁻¹ g, needs only one solve for all groups.
"""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError, SolverError, UnsupportedError, listed
from jaxunlearn.curvature.convex.losses import QUADRATIC
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.preconditioners.inverse import MAX_BYTES, Inverse
from jaxunlearn.curvature.convex.rows.device import in_float64
from jaxunlearn.curvature.convex.solver import PROMISED
from jaxunlearn.curvature.convex.span import Span
from jaxunlearn.curvature.convex.steps.conjugate import ConjugateGradient
from jaxunlearn.curvature.convex.unpenalised import minimise_any
from jaxunlearn.linear.class_weights import balanced
from jaxunlearn.linear.model import (
    LinearModel,
    class_factors,
    design_of,
    fresh_inverse,
    is_balanced,
    objective_of,
    objective_on,
    share_of,
    theta_of,
    weighed_rows,
)

# Of rows times the Hessian's entries. A Newton step for each row takes a few times that many operations.
MOST_WORK = 2e11
_CHUNK_VALUES, _LEAST_ROWS = 1 << 17, 256
_RTOL, _MOST_STEPS = 1e-6, 1000
_LONG_STEP, _MOST_REFITS = 0.05, 16
_MOST_INFLATION = 1e10
_MOST_LEVERAGE, _MOST_PIVOTAL = 0.999, 200
_UNSOLVED = "The Hessian is too close to singular for the scores to be trusted. Standardise the features, or raise l2."


@in_float64
def influence(
    model: LinearModel, data: Dataset, validation: Dataset, groups: np.ndarray, advance: Callable[[int], object]
) -> tuple[np.ndarray, str]:
    rises, estimate = (_rises if model.l2 else _least_squares_rises)(model, data, validation, groups, advance)
    weights = np.ones(len(validation)) if validation.weights is None else validation.weights
    if model.labels is not None:
        for label in np.unique(validation.y[weights > 0]):
            # A class leaves the model with its last row, and then has an infinite loss.
            if len(holders := np.unique(groups[data.y == label])) == 1:
                rises[holders] = np.inf
    return -rises / weights.sum(), estimate


def _rises(
    model: LinearModel, data: Dataset, validation: Dataset, groups: np.ndarray, advance: Callable[[int], object]
) -> tuple[np.ndarray, str]:
    """Of the summed validation loss."""
    theta, design = theta_of(model), design_of(model, data)
    objective, target = objective_of(model, data, design), _summed_loss(model, validation)
    (loss, gradient), (count, size, _) = target.loss(theta), objective.hessian_shape(theta)
    stored, chunks = fresh_inverse(model), _chunks(model, objective, data, groups, advance)
    if (len(data) + size) * count * size**2 > MOST_WORK:
        direction = _solved(objective, theta, gradient, stored)
        return np.concatenate([each.slopes_along(direction) for each in chunks]), "first order"
    inverse = _trusted(stored or Inverse.at(objective, theta), objective, theta)
    matrices, curvature = np.asarray(inverse.matrices), target.hessian(theta)
    estimates = (each.estimates(matrices, gradient, curvature) for each in chunks)
    rises, lengths = map(np.concatenate, zip(*estimates, strict=True))
    exact = model.loss_name in QUADRATIC and not is_balanced(model)
    for group in np.argsort(-lengths)[: 0 if exact else _MOST_REFITS]:
        rest = data[groups != group]
        # Without a class's last row, its intercept has no optimum.
        has_optimum = rest.y.any() if model.labels is None else np.isin(model.classes, rest.y).all()
        if lengths[group] > _LONG_STEP and has_optimum:
            rises[group] = target.loss(_refitted(objective_of(model, rest, design), theta, inverse))[0] - loss
    return rises, "newton step"


def _least_squares_rises(
    model: LinearModel, data: Dataset, validation: Dataset, groups: np.ndarray, advance: Callable[[int], object]
) -> tuple[np.ndarray, str]:
    """Without a penalty, a group may be all that tells some columns apart. No step holds for it, so it is refitted."""
    theta, design = theta_of(model), design_of(model, data)
    objective, target = objective_of(model, data, design), _summed_loss(model, validation)
    if model.loss_name != "squared" or (len(data) + theta.shape[1]) * theta.size * theta.shape[1] > MOST_WORK:
        raise UnsupportedError(
            "Without a penalty, only least squares can be scored, and only by a Newton step for each row, which this "
            "model does not allow. Score one with a small penalty instead."
        )
    span = Span.of(objective)
    narrow, lift = dataclasses.replace(objective, live=span.live), span.shortest(np.diag(span.live * 1.0), 0.0)[0]
    inverse = _trusted(Inverse.at(narrow, theta), narrow, theta)
    matrices, (loss, gradient) = lift.T @ np.asarray(inverse.matrices) @ lift, target.loss(theta)
    curvature, found = target.hessian(theta) - np.diag(target.floor), []
    for each in _chunks(model, objective, data, groups, advance):
        leverage = np.bincount(each.group, each.weights * each.x.multiply(each.x @ matrices[0]).sum(axis=1))
        slopes = each.slopes * (leverage < _MOST_LEVERAGE)[each.group, None]
        found.append((dataclasses.replace(each, slopes=slopes).estimates(matrices, gradient, curvature)[0], leverage))
    rises, leverage = map(np.concatenate, zip(*found, strict=True))
    if len(pivotal := np.flatnonzero(leverage >= _MOST_LEVERAGE)) > _MOST_PIVOTAL or len(rises) < 2:
        raise UnsupportedError(
            f"Without a penalty, {len(pivotal):,} of the rows or subjects may each be all that tells some columns "
            "apart, and would each need a refit. Score a model with a small penalty instead."
        )
    for group in pivotal:
        refit = _refitted(objective_of(model, data[groups != group], design), theta, inverse)
        rises[group] = target.loss(refit)[0] - loss
    return rises, "newton step"


def _refitted(objective: Objective, theta: np.ndarray, inverse: Inverse) -> np.ndarray:
    refit = minimise_any(objective, theta, inverse=inverse)
    if not refit.error <= PROMISED:
        raise SolverError(_UNSOLVED)
    return refit.theta


def _summed_loss(model: LinearModel, validation: Dataset) -> Objective:
    if model.labels is not None and (unknown := model.targets(validation) < 0).any():
        labels = listed(np.unique(validation.y[unknown]))
        raise InputError(f"The model does not have the classes {labels}, so its loss on validation is infinite.")
    objective = share_of(model, validation, design_of(model, validation), None)
    return dataclasses.replace(objective, penalty=np.zeros_like(objective.penalty))


def _trusted(inverse: Inverse | None, objective: Objective, theta: np.ndarray) -> Inverse:
    """An inverse that can still steer a solver may have too few digits for a score."""
    if inverse is not None:
        inflation = np.einsum("bii->bi", np.asarray(inverse.matrices)).ravel() * objective.diagonal(theta).ravel()
        if inflation.max() <= _MOST_INFLATION:
            return inverse
    raise SolverError(_UNSOLVED)


def _solved(objective: Objective, theta: np.ndarray, gradient: np.ndarray, stored: Inverse | None) -> np.ndarray:
    if stored is not None:
        return _trusted(stored, objective, theta)(gradient)
    solve = ConjugateGradient.at(objective, theta, rtol=_RTOL**1.5)
    direction = solve(gradient)
    if not solve.converged:
        raise SolverError(_UNSOLVED)
    return direction


@dataclasses.dataclass(frozen=True)
class _Groups:
    """All the rows of a few groups. Arrays like θ have a first axis for the group.

    Attributes:
        x: With a last column of ones for an intercept.
        group: Of each row, from 0.
        slopes: Of each row's weighted loss, by output.
        shares: How much of each of `pulls` leaves the objective's gradient with each group, beside its own rows'.
        penalty: What leaves the penalty of each column with each group.
    """

    x: scipy.sparse.csr_array
    group: np.ndarray
    weights: np.ndarray
    slopes: np.ndarray
    curvature: np.ndarray
    coupled: bool
    shares: np.ndarray
    pulls: np.ndarray
    penalty: np.ndarray

    def slopes_along(self, direction: np.ndarray) -> np.ndarray:
        own = np.bincount(self.group, (self.slopes * (self.x @ direction.T)).sum(axis=1))
        return own + self.shares @ np.tensordot(self.pulls, direction)

    def estimates(self, inverse: np.ndarray, gradient: np.ndarray, curvature: np.ndarray) -> tuple[np.ndarray, ...]:
        """How far each step raises a loss with those derivatives, and the step's squared length in H − C."""
        steps, own = self._newton_steps(inverse)
        return _dot(steps, gradient + _times(curvature, steps) / 2), _dot(steps, own)

    def _newton_steps(self, inverse: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By conjugate gradients for all groups at once. H⁻¹ preconditions them, so each takes a few steps."""
        (rows, width), count = self.x.shape, self.group[-1] + 1
        # Each group has columns of its own, so that one product multiplies every row by its own group's vector.
        columns = self.x.indices + width * np.repeat(self.group, np.diff(self.x.indptr))
        apart = scipy.sparse.csr_array((self.x.data, columns, self.x.indptr), (rows, count * width))

        def summed(slopes: np.ndarray) -> np.ndarray:
            return (apart.T @ slopes).reshape(count, width, -1).mT

        def own_curvature(vectors: np.ndarray) -> np.ndarray:
            change = self.curvature * (apart @ vectors.mT.reshape(count * width, -1))
            if self.coupled:
                change -= self.curvature * change.sum(axis=1, keepdims=True)
            return summed(self.weights[:, None] * change) + self.penalty[:, None] * vectors

        # `product` is H times `direction`, which the same recurrence gives without H.
        gradients = remainder = product = summed(self.slopes) + np.tensordot(self.shares, self.pulls, 1)
        direction = _times(inverse, remainder)
        first = left = _dot(remainder, direction)
        steps = np.zeros_like(direction)
        for _ in range(_MOST_STEPS):
            if not (running := left > _RTOL**2 * first).any():
                return steps, gradients
            image = product - own_curvature(direction)
            if ((stiffness := _dot(direction, image)) <= 0)[running].any():
                break
            rate = _ratio(left, stiffness, running)
            steps, remainder = steps + rate * direction, remainder - rate * image
            turned = _times(inverse, remainder)
            left, before = _dot(remainder, turned), left
            momentum = _ratio(left, before, running)
            direction, product = turned + momentum * direction, remainder + momentum * product
        raise SolverError(_UNSOLVED)


def _chunks(
    model: LinearModel, objective: Objective, data: Dataset, groups: np.ndarray, advance: Callable[[int], object]
) -> Iterator[_Groups]:
    theta, targets = theta_of(model), model.targets(data)
    factors, pulls = class_factors(model, data), _pulls(model, data)
    own_weights = np.ones(len(data)) if data.weights is None else data.weights
    by_rows = model.class_weight is not None and model.class_weight.balance == "rows"
    counted = (np.ones(len(data)) if by_rows else own_weights) * (targets >= 0) if is_balanced(model) else None
    totals = None if counted is None else np.bincount(np.maximum(targets, 0), counted, len(pulls))
    order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)
    starts = np.cumsum(sizes) - sizes
    _, firsts = np.unique(starts // max(_CHUNK_VALUES // theta.size, _LEAST_ROWS), return_index=True)
    for rows in np.split(order, starts[firsts[1:]]):
        x = scipy.sparse.csr_array(data.read(rows).astype(np.float64, copy=False))
        if objective.form.intercept:
            x = scipy.sparse.hstack([x, scipy.sparse.csr_array(np.ones((len(rows), 1)))], "csr")
        group, own = groups[rows] - groups[rows[0]], targets[rows]
        each = None if factors is None else factors[own]
        shares, penalty = np.zeros((group[-1] + 1, len(pulls))), np.zeros((group[-1] + 1, 1))
        if counted is not None and totals is not None:
            np.add.at(shares, (group, own), counted[rows])
            without = balanced(np.where(shares < totals * (1 - 1e-12), totals - shares, 0))
            shares, each = factors - without, without[group, own]
        elif model.mean_loss:
            shares = np.bincount(group, own_weights[rows])[:, None]
            penalty = shares * objective_on(model, [], ()).penalty
        own, weights = weighed_rows(model, own, own_weights[rows], each)
        _, slopes, curvature = objective.form.terms(x @ theta.T, own)
        slopes = weights[:, None] * slopes
        yield _Groups(x, group, weights, slopes, curvature, objective.form.coupled, shares, pulls, penalty)
        advance(len(rows))


def _pulls(model: LinearModel, data: Dataset) -> np.ndarray:
    """The gradient of a unit of each balanced class's weight, or of a unit of a mean loss's penalty."""
    theta = theta_of(model)
    if model.mean_loss:
        return objective_on(model, [], ()).pull(theta)[None]
    if not is_balanced(model):
        return np.zeros((0, *theta.shape))
    if 8 * len(model.classes) * theta.size > MAX_BYTES:
        raise UnsupportedError(
            f"Balanced weights take a gradient for each of the {len(model.classes):,} classes, which would need over "
            "1 GiB. Score a model without class_weight instead."
        )
    design, units = design_of(model, data), np.eye(len(model.classes) + 1, len(model.classes))
    *each, unweighted = (share_of(model, data, design, factors).loss(theta)[1] for factors in units)
    return np.array(each) - unweighted


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Symmetric `matrices`, shaped as `Objective.hessian`, times each group's vector."""
    stacked = vectors.reshape(len(vectors), *matrices.shape[:2]).swapaxes(0, 1)
    return (stacked @ matrices).swapaxes(0, 1).reshape(vectors.shape)


def _dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("gki,gki->g", left, right)


def _ratio(above: np.ndarray, below: np.ndarray, where: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.zeros(len(above)), where=where)[:, None, None]
