"""To and from scikit-learn's estimators."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.schema import Names, column_order
from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_choice
from jaxunlearn.linear.bounds import norm
from jaxunlearn.linear.design import Design
from jaxunlearn.linear.fitting import untrained, with_cache
from jaxunlearn.linear.inverse import Inverse
from jaxunlearn.linear.lbfgs import Descent, Point, Work
from jaxunlearn.linear.model import LinearModel
from jaxunlearn.linear.objective import Objective, in_float64

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

# How far above its minimum an adopted estimator's objective may be, as a share of the loss with no features: in
# general, and where the solver met its own tolerance.
_NEAR, _STOPPED_EARLY = 1e-3, 0.05
# Enough to show that weights are far off, if not to finish the solve.
_STEPS = 100


@in_float64
def from_sklearn(estimator: "BaseEstimator", data: Dataset, *, cache: bool = True) -> LinearModel:
    """Adopt a fitted `LogisticRegression`, `Ridge` or `LinearSVC`, with its weights as they are.

    Weights that are far from the optimum of `data` are refused.

    Args:
        data: All the rows that it was fitted on, with its `sample_weight` as `weights`. Named columns may be in any
            order, which the model then has too.
        cache: As in `fit`.
    """
    require_choice("cache", cache, (True, False))
    model = untrained(data, *_objective_of(estimator))
    if estimator.n_features_in_ != model.coef.shape[-1]:
        raise InputError(f"The estimator has {estimator.n_features_in_} features, the data {model.coef.shape[-1]}.")
    if model.classes is not None and model.classes.tolist() != estimator.classes_.tolist():
        raise InputError(
            f"The estimator has the classes {listed(estimator.classes_)}, the data {listed(model.classes)}."
        )
    coef = batches.dense(estimator.coef_)
    if coef.size != model.coef.size:
        raise InputError(f"The estimator has coefficients of shape {coef.shape}; the data needs {model.coef.shape}.")

    names, coef = _names_of(estimator), coef.astype(np.float64).reshape(model.coef.shape)
    if (order := column_order(data.schema.x, names, "x")) is not None:
        coef = coef[..., np.argsort(order)]
    intercept = np.resize(estimator.intercept_, np.shape(model.intercept)).astype(np.float64)
    model = model.replace(
        params={"coef": coef, "intercept": intercept},
        history=model.history.reading(data.schema._replace(x=data.schema.x or names)),
        _feature_names=names,
        _estimator_settings=tuple(_own_settings(estimator).items()),
    )
    objective = model._objective(data, Design.of(data, len(model._theta), inherit=False))
    model = with_cache(model, objective) if cache else model
    _require_near_optimum(model, objective, estimator.tol)
    return model


def to_sklearn(model: LinearModel) -> "BaseEstimator":
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.svm import LinearSVC

    estimator = {"logistic": LogisticRegression, "squared": Ridge, "squared_hinge": LinearSVC}[model.loss_name]()
    # The model may have been saved beside another version of scikit-learn, whose 1.10 renames C to alpha = 1 / C.
    known = estimator.get_params()
    settings = {name: value for name, value in model._estimator_settings if name in known}
    if not settings.keys() & {"C", "alpha"}:
        settings |= {"alpha": model.l2} if "alpha" in known else {"C": 1 / model.l2}
    if isinstance(estimator, LinearSVC) and model.intercept_l2:
        settings.setdefault("intercept_scaling", math.sqrt(model.l2 / model.intercept_l2))
    estimator.set_params(**settings | {"fit_intercept": model.intercept_l2 is not None})

    # The estimator cannot mask its inputs, so revoked columns get zero coefficients.
    coef = batches.zero_columns(np.atleast_2d(model.coef), model.revoked)
    names = model._feature_names or model.history.schema.x
    coef = coef[:, column_order(model.history.schema.x, names, "The model") or slice(None)]
    estimator.coef_, estimator.intercept_ = coef.reshape(model.coef.shape).copy(), model.intercept.copy()
    estimator.n_features_in_ = coef.shape[1]
    if names is not None and all(isinstance(name, str) for name in names):
        estimator.feature_names_in_ = np.array(names, object)
    if model.classes is not None:
        estimator.classes_ = model.classes
    return estimator


def _names_of(estimator: Any) -> Names:
    return tuple(map(str, estimator.feature_names_in_)) if hasattr(estimator, "feature_names_in_") else None


def _own_settings(estimator: Any) -> dict[str, Any]:
    """Those that are not defaults, as far as JSON can hold them."""
    defaults, given = type(estimator)().get_params(), estimator.get_params()
    given |= {name: value.item() for name, value in given.items() if isinstance(value, np.generic)}
    return {
        name: value
        for name, value in given.items()
        if isinstance(value, str | int | float | None) and value != defaults[name]
    }


@np.errstate(all="ignore")
def _require_near_optimum(model: LinearModel, objective: Objective, tol: float) -> None:
    """A request goes on to the optimum, so from far away it would change the model by far more than its rows did."""

    def lowest(objective: Objective, start: np.ndarray, inverse: Inverse | None) -> Point:
        descent = Descent(objective, inverse, inverse is None, Work())
        descent.run(start, _STEPS)
        return descent.point

    theta, zero = model._theta, np.zeros(model._theta.shape)
    only_intercept = dataclasses.replace(objective, live=np.arange(theta.shape[1]) >= model.coef.shape[-1])
    (value, gradient), plain = objective(theta), lowest(only_intercept, zero, None)
    # The second term is for targets that are all the same.
    scale = plain.value + 1e-20 * objective(zero)[0] + 1e-300
    share = (value - lowest(objective, theta, model._inverse).value) / scale
    # scikit-learn's solvers stop on the gradient, either for each row or against its size at the start.
    total = sum(float(part.weights.sum()) for part in objective.parts)
    first = norm(objective(plain.theta if objective.free_intercept else zero)[1])
    stopped = min(np.abs(gradient).max() / total, norm(gradient) / (first or 1)) <= 10 * max(tol, 1e-4)
    if not share <= (_STOPPED_EARLY if stopped else _NEAR):
        raise InputError(
            f"The estimator's weights are far from the optimum of this data (by {share:.2%} of the loss of a model "
            "with no features), so a request would change them by more than its rows explain. If it was not trained on "
            "it, pass the rows as it saw them, after any scaling, with any sample_weight as weights=. If its solver "
            "did not converge, fit it again with a higher max_iter or a lower tol, or use ju.linear.fit."
        )


def _objective_of(estimator: Any) -> tuple[str, float, float | None]:
    """The loss, l2 and intercept_l2 that the estimator minimises."""
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.svm import LinearSVC

    loss = {LogisticRegression: "logistic", Ridge: "squared", LinearSVC: "squared_hinge"}.get(type(estimator))
    if loss is None:
        if hasattr(estimator, "named_steps"):
            advice = (
                "Pass pipeline[-1], with pipeline[:-1].transform(x) as the rows. The earlier steps will not forget; "
                "the deletion store (`jaxunlearn fit`) refits its preprocessing too"
            )
        elif hasattr(estimator, "best_estimator_"):
            advice = "Pass its best_estimator_"
        else:
            advice = "Fit one of those, or refit this one without the rows"
        raise UnsupportedError(
            f"from_sklearn takes a LogisticRegression, Ridge or LinearSVC, not a {type(estimator).__name__}. {advice}."
        )
    # A setting that is being phased out, and was not given, reads "deprecated".
    settings = {name: value for name, value in estimator.get_params().items() if str(value) != "deprecated"}
    allowed: dict[str, tuple[Any, ...]] = {
        "penalty": ("l2",),
        "l1_ratio": (0, None),
        "loss": ("squared_hinge",),
        "multi_class": ("ovr",),
        "positive": (False,),
        "class_weight": (None,),
    }
    for name, values in allowed.items():
        if name in settings and settings[name] not in values:
            advice = (
                "Refit it with sample_weight, and pass the same as weights"
                if name == "class_weight"
                else (f"Refit it with {name}={values[0]!r}")
            )
            raise UnsupportedError(f"An estimator with {name}={settings[name]!r} has another objective. {advice}.")
    if not hasattr(estimator, "coef_"):
        raise InputError(f"The {type(estimator).__name__} is not fitted. Call its fit method first.")
    strengths = np.unique(1 / settings["C"] if "C" in settings else settings["alpha"])
    if len(strengths) != 1 or not strengths[0] > 0:
        raise UnsupportedError(f"The estimator needs one l2 penalty above 0, but has {listed(strengths)}. Refit it.")
    l2 = float(strengths[0])
    if not settings["fit_intercept"]:
        return loss, l2, None
    liblinear = loss == "squared_hinge" or settings["solver"] == "liblinear"
    return loss, l2, l2 / float(settings.get("intercept_scaling", 1)) ** 2 if liblinear else 0.0
