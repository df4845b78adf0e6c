"""To and from scikit-learn's estimators."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxunlearn.core import batches
from jaxunlearn.core.dataset import Dataset
from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_choice
from jaxunlearn.linear.design import Design
from jaxunlearn.linear.fitting import untrained, with_cache
from jaxunlearn.linear.model import LinearModel
from jaxunlearn.linear.objective import in_float64

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator


@in_float64
def from_sklearn(estimator: "BaseEstimator", data: Dataset, *, cache: bool = True) -> LinearModel:
    """Adopt a fitted `LogisticRegression`, `Ridge` or `LinearSVC`, with its weights as they are.

    Args:
        data: All the rows that it was fitted on, with its `sample_weight` as `weights`.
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

    objective = model._objective(data, Design.of(data, len(model._theta), inherit=False))
    untrained_value, _ = objective.loss(model._theta)
    intercept = np.resize(estimator.intercept_, np.shape(model.intercept)).astype(np.float64)
    model = model.replace(params={"coef": coef.astype(np.float64).reshape(model.coef.shape), "intercept": intercept})
    if hasattr(estimator, "feature_names_in_"):
        model = model.replace(_feature_names=tuple(map(str, estimator.feature_names_in_)))
    if objective.loss(model._theta)[0] > untrained_value * (1 + 1e-9):
        raise InputError(
            "The estimator fits this data worse than no model at all, so it was not trained on it. Pass the rows "
            "exactly as the estimator saw them, after any scaling."
        )
    return with_cache(model, objective) if cache else model


def to_sklearn(model: LinearModel) -> "BaseEstimator":
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.svm import LinearSVC

    settings: dict[str, Any] = {"fit_intercept": model.intercept_l2 is not None}
    liblinear = {"intercept_scaling": math.sqrt(model.l2 / model.intercept_l2)} if model.intercept_l2 else {}
    # scikit-learn 1.10 renames LogisticRegression's C to alpha = 1 / C.
    strength = {"alpha": model.l2} if "alpha" in LogisticRegression().get_params() else {"C": 1 / model.l2}
    if model.loss_name == "squared":
        estimator = Ridge(alpha=model.l2, **settings)
    elif model.loss_name == "squared_hinge":
        estimator = LinearSVC(C=1 / model.l2, **settings, **liblinear)
    elif liblinear and len(model.classes) == 2:
        estimator = LogisticRegression(solver="liblinear", **strength, **settings, **liblinear)
    else:
        estimator = LogisticRegression(**strength, **settings)
    # The estimator cannot mask its inputs, so revoked columns get zero coefficients.
    coef = batches.zero_columns(np.atleast_2d(model.coef), model.revoked)
    estimator.coef_, estimator.intercept_ = coef.reshape(model.coef.shape).copy(), model.intercept.copy()
    estimator.n_features_in_ = coef.shape[1]
    if model._feature_names is not None:
        estimator.feature_names_in_ = np.array(model._feature_names, object)
    if model.classes is not None:
        estimator.classes_ = model.classes
    return estimator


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
