"""The settings of scikit-learn's estimators, to and from the objectives that they stand for."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxunlearn.core.data.schema import Names
from jaxunlearn.core.errors import InputError, UnsupportedError, listed


class Origin(NamedTuple):
    """What is kept of an adopted estimator, for the one that is handed back.

    Attributes:
        settings: Those that are not defaults, as far as JSON can hold them.
    """

    feature_names: Names = None
    settings: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, estimator: Any) -> "Origin":
        names = tuple(map(str, getattr(estimator, "feature_names_in_", ()))) or None
        defaults, given = type(estimator)().get_params(), estimator.get_params()
        given |= {name: value.item() for name, value in given.items() if isinstance(value, np.generic)}
        plain = {name: value for name, value in given.items() if isinstance(value, str | int | float | None)}
        return cls(names, tuple((name, value) for name, value in plain.items() if value != defaults[name]))


def unfitted(loss: str, l2: float, intercept_l2: float | None, origin: Origin) -> Any:
    """The estimator that comes nearest to minimising this objective."""
    estimator = _by_loss()[loss]()
    # The model may have been saved beside another version of scikit-learn, whose 1.10 renames C to alpha = 1 / C.
    known = estimator.get_params()
    settings = {name: value for name, value in origin.settings if name in known}
    if not settings.keys() & {"C", "alpha"}:
        settings |= {"alpha": l2} if "alpha" in known else {"C": 1 / l2}
    if loss == "squared_hinge" and intercept_l2:
        settings.setdefault("intercept_scaling", math.sqrt(l2 / intercept_l2))
    return estimator.set_params(**settings | {"fit_intercept": intercept_l2 is not None})


def minimised_by(estimator: Any) -> tuple[str, float, float | None]:
    """The loss, l2 and intercept_l2 that the estimator minimises."""
    loss = {kind: loss for loss, kind in _by_loss().items()}.get(type(estimator))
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
            fix = "sample_weight, and pass the same as weights" if name == "class_weight" else f"{name}={values[0]!r}"
            raise UnsupportedError(
                f"An estimator with {name}={settings[name]!r} has another objective. Refit it with {fix}."
            )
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


def _by_loss() -> dict[str, Any]:
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.svm import LinearSVC

    return {"logistic": LogisticRegression, "squared": Ridge, "squared_hinge": LinearSVC}
