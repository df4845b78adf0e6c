"""The settings of scikit-learn's estimators, to and from the objectives that they stand for."""

import math
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxunlearn.core.data.schema import Names
from jaxunlearn.core.errors import InputError, UnsupportedError, listed
from jaxunlearn.curvature.convex.labels import Labels
from jaxunlearn.linear.class_weights import ClassWeights

# A model from `fit` becomes the first that has its loss, or without a penalty the last.
_LOSSES = {
    "LogisticRegression": "logistic",
    "LinearSVC": "squared_hinge",
    "RidgeClassifier": "squared_signs",
    "Ridge": "squared",
    "LinearRegression": "squared",
    "PoissonRegressor": "poisson",
    "GammaRegressor": "gamma",
    "TweedieRegressor": None,
}
_TWEEDIE: dict[tuple[float, str], str] = {(0, "identity"): "squared", (1, "log"): "poisson", (2, "log"): "gamma"}
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "penalty": ("l2",),
    "l1_ratio": (0, None),
    "loss": ("squared_hinge",),
    "multi_class": ("ovr",),
    "positive": (False,),
}


class Settings(NamedTuple):
    """All that says which objective a model minimises, apart from the rows. `LinearModel` describes them."""

    loss: str
    l2: float
    intercept_l2: float | None
    class_weight: ClassWeights | None = None
    mean_loss: bool = False


class Origin(NamedTuple):
    """What is kept of an adopted estimator, for the one that is handed back.

    Attributes:
        settings: Those that are not defaults, as far as JSON can hold them.
        kind: The name of its class.
    """

    feature_names: Names = None
    settings: tuple[tuple[str, Any], ...] = ()
    kind: str | None = None

    @classmethod
    def of(cls, estimator: Any) -> "Origin":
        names = tuple(map(str, getattr(estimator, "feature_names_in_", ()))) or None
        defaults, given = type(estimator)().get_params(), estimator.get_params()
        given |= {name: value.item() for name, value in given.items() if isinstance(value, np.generic)}
        plain = {name: value for name, value in given.items() if isinstance(value, str | int | float | None)}
        chosen = tuple((name, value) for name, value in plain.items() if value not in (defaults[name], math.inf))
        return cls(names, chosen, type(estimator).__name__)


def unfitted(objective: Settings, origin: Origin, labels: Labels | None) -> Any:
    """The estimator that comes nearest to minimising this objective."""
    loss, l2, intercept_l2, class_weight, _ = objective
    kinds = [kind for kind, own in _LOSSES.items() if own == loss]
    estimator = _estimators()[origin.kind or kinds[0 if l2 else -1]]()
    # The model may have been saved beside another version of scikit-learn, whose 1.10 renames C to alpha = 1 / C.
    known = estimator.get_params()
    settings = {name: value for name, value in origin.settings if name in known}
    if not settings.keys() & {"C", "alpha"} and settings.get("penalty", "l2") and known.keys() & {"C", "alpha"}:
        settings |= {"alpha": l2} if "alpha" in known else {"C": 1 / l2 if l2 else math.inf}
    if loss == "squared_hinge" and intercept_l2:
        settings.setdefault("intercept_scaling", math.sqrt(l2 / intercept_l2))
    if class_weight is not None and labels is not None:
        settings["class_weight"] = class_weight.setting(labels)
    estimator.set_params(**settings | {"fit_intercept": intercept_l2 is not None})
    if hasattr(estimator, "_get_loss"):
        estimator._base_loss = estimator._get_loss()  # noqa: SLF001 (its `predict` needs what only its `fit` sets)
    if loss == "squared_signs":
        from sklearn.preprocessing import LabelBinarizer

        estimator._label_binarizer = LabelBinarizer(neg_label=-1).fit(np.array(labels))  # noqa: SLF001 (likewise)
    return estimator


def is_supported(estimator: Any) -> bool:
    return _estimators().get(type(estimator).__name__) is type(estimator)


def minimised_by(estimator: Any) -> Settings:
    """The objective that a fitted estimator minimises."""
    kind = type(estimator).__name__
    if not is_supported(estimator):
        advice = "Fit one of those, or use ju.sisa.fit(estimator, data), which takes any"
        *others, last = _LOSSES
        raise UnsupportedError(f"from_sklearn takes a {', '.join(others)} or {last}, not a {kind}. {advice}.")
    # A setting that is being phased out, and was not given, reads "deprecated".
    settings = {name: value for name, value in estimator.get_params().items() if str(value) != "deprecated"}
    if settings.get("penalty", "l2") is None:
        settings |= {"penalty": "l2", "C": math.inf}
    for name, values in _ALLOWED.items():
        if name in settings and settings[name] not in values:
            raise UnsupportedError(
                f"An estimator with {name}={settings[name]!r} has another objective. Refit it with "
                f"{name}={values[0]!r}."
            )
    loss = _LOSSES[kind] or _tweedie_loss(settings["power"], settings["link"])
    if not hasattr(estimator, "coef_"):
        raise InputError(f"The {kind} is not fitted. Call its fit method first.")
    strengths = np.unique(1 / settings["C"] if "C" in settings else settings.get("alpha", 0.0))
    if len(strengths) != 1:
        raise UnsupportedError(f"The estimator needs one l2 penalty, but has {listed(strengths)}. Refit it.")
    if loss == "squared_hinge" and not strengths[0] > 0:
        raise UnsupportedError("A LinearSVC with C=inf need not have one optimum. Refit it with a finite C.")
    l2, intercept_l2 = float(strengths[0]), 0.0 if settings["fit_intercept"] else None
    if settings["fit_intercept"] and (loss == "squared_hinge" or settings.get("solver") == "liblinear"):
        intercept_l2 = l2 / float(settings.get("intercept_scaling", 1)) ** 2
    class_weight = ClassWeights.of(settings.get("class_weight"), _ridge_balance() if "Ridge" in kind else "weights")
    return Settings(loss, l2, intercept_l2, class_weight, loss in ("poisson", "gamma") or kind == "TweedieRegressor")


def _tweedie_loss(power: float, link: str) -> str:
    if (loss := _TWEEDIE.get((power, ("log" if power > 0 else "identity") if link == "auto" else link))) is None:
        raise UnsupportedError(
            f"A TweedieRegressor with power={power!r} and link={link!r} has another objective. Refit it with power=1 "
            "or 2 and the log link, or with power=0 and the identity."
        )
    return loss


@cache
def _ridge_balance() -> Literal["rows", "weights"]:
    """Unlike the others, RidgeClassifier balances without the sample weights. It is asked, in case that is mended."""
    probe = _estimators()["RidgeClassifier"](class_weight="balanced").fit(np.zeros((2, 1)), [0, 1], [1.0, 3.0])
    return "rows" if np.abs(probe.intercept_).max() > 0.25 else "weights"


def _estimators() -> dict[str, Any]:
    from sklearn import linear_model, svm

    return {name: getattr(svm if name == "LinearSVC" else linear_model, name) for name in _LOSSES}
