"""Adopting an estimator that scikit-learn has fitted."""

from typing import TYPE_CHECKING

import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.schema import column_order
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.curvature.convex.bounds import norm
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.preconditioners.costs import Costs
from jaxunlearn.curvature.convex.preconditioners.inverse import Inverse
from jaxunlearn.curvature.convex.rows.device import in_float64
from jaxunlearn.curvature.convex.rows.scaled import scaled_objective
from jaxunlearn.curvature.convex.steps.lbfgs import Lbfgs
from jaxunlearn.curvature.convex.steps.walk import Point
from jaxunlearn.curvature.convex.unpenalised import minimise_any
from jaxunlearn.linear.estimators import Origin, minimised_by
from jaxunlearn.linear.fitting import untrained, with_cache
from jaxunlearn.linear.model import LinearModel, design_of, objective_of, theta_of

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

# How far above its minimum an adopted estimator's objective may be, as a share of the loss with no features: in
# general, and where the solver met its own tolerance.
_NEAR, _STOPPED_EARLY = 1e-3, 0.05
# Enough to show that weights are far off, if not to finish the solve.
_STEPS = 100


@in_float64
def adopt(estimator: "BaseEstimator", data: Dataset, *, cache: bool) -> LinearModel:
    model = as_model(estimator, data)
    objective = objective_of(model, data, design_of(model, data, inherit=False))
    model = with_cache(model, objective) if cache else model
    require_near_optimum(model, objective, estimator.tol)
    return model


def as_model(estimator: "BaseEstimator", data: Dataset) -> LinearModel:
    """With its weights, which are checked only for their shape."""
    model = untrained(data, *minimised_by(estimator))
    if estimator.n_features_in_ != model.coef.shape[-1]:
        raise InputError(f"The estimator has {estimator.n_features_in_} features, the data {model.coef.shape[-1]}.")
    if model.classes is not None and model.classes.tolist() != estimator.classes_.tolist():
        raise InputError(
            f"The estimator has the classes {listed(estimator.classes_)}, the data {listed(model.classes)}."
        )
    coef = batches.dense(estimator.coef_)
    if coef.size != model.coef.size:
        raise InputError(f"The estimator has coefficients of shape {coef.shape}; the data needs {model.coef.shape}.")

    origin, coef = Origin.of(estimator), coef.astype(np.float64).reshape(model.coef.shape)
    if (order := column_order(data.schema.x, origin.feature_names, "x")) is not None:
        coef = coef[..., np.argsort(order)]
    intercept = np.resize(estimator.intercept_, np.shape(model.intercept)).astype(np.float64)
    return model.replace(
        params={"coef": coef, "intercept": intercept},
        history=model.history.reading(data.schema._replace(x=data.schema.x or origin.feature_names)),
        origin=origin,
    )


@np.errstate(all="ignore")
def require_near_optimum(
    model: LinearModel, objective: Objective, tol: float, optimum: np.ndarray | None = None
) -> None:
    """A request goes on to the optimum, so from far away it would change the model by far more than its rows did."""

    def lowest(objective: Objective, start: np.ndarray, inverse: Inverse | None) -> Point:
        lbfgs = Lbfgs(objective, inverse, Costs() if inverse is None else Costs.of(objective, start))
        lbfgs.point = lbfgs.evaluate(start)
        # With balanced classes the best intercepts are zero, where every step would only follow rounding error.
        if start.any() or not lbfgs.is_stationary():
            lbfgs.run(start, _STEPS)
        return lbfgs.point

    theta, zero = theta_of(model), np.zeros(theta_of(model).shape)
    # The first column stands for them all, and is masked.
    columns = [0, -1] if objective.form.intercept else [0]
    (value, gradient), plain = objective(theta), lowest(_featureless(objective, columns), zero[:, columns], None)
    without_features = zero.copy()
    without_features[:, columns] = plain.theta
    # The second term is for targets that are all the same.
    scale = plain.value + 1e-20 * objective(zero)[0] + 1e-300
    if optimum is not None:
        share = (value - objective(optimum)[0]) / scale
    elif model.l2:
        share = (value - lowest(objective, theta, model.inverse).value) / scale
    else:  # which also refuses rows that have no optimum
        share = (value - objective(minimise_any(objective, theta, inverse=model.inverse).theta)[0]) / scale
    # scikit-learn's solvers stop on the gradient, either for each row or against its size at the start.
    total = sum(float(part.weights.sum()) for part in objective.parts)
    first = norm(objective(without_features if objective.free_intercept else zero)[1])
    stopped = min(np.abs(gradient).max() / total, norm(gradient) / (first or 1)) <= 10 * max(tol, 1e-4)
    if not share <= (_STOPPED_EARLY if stopped else _NEAR):
        raise InputError(
            f"The estimator's weights are far from the optimum of this data (by {share:.2%} of the loss of a model "
            "with no features), so a request would change them by more than its rows explain. If it was not trained on "
            "it, pass the rows as it saw them, after any scaling, with any sample_weight as weights=. If its solver "
            "did not converge, fit it again with a higher max_iter or a lower tol, or use ju.linear.fit."
        )


def _featureless(objective: Objective, columns: list[int]) -> Objective:
    """On the same targets, so that a pass costs nothing for the features."""
    targets = np.concatenate([part.targets for part in objective.parts])
    weights = np.concatenate([part.weights for part in objective.parts])
    blank, live = np.zeros((len(weights), 1)), np.array(columns) < 0
    return scaled_objective(objective.form, [blank], targets, weights, objective.penalty[columns], live)
