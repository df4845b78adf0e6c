"""A linear request beside the refits that a user could run instead: ours, and scikit-learn's quickest."""

import copy
import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

import jaxunlearn as ju
from jaxunlearn.experiment.timing import measure, timed

# Solvers that factor a matrix over all the weights are not tried beyond this many.
_MOST_FACTORED = 4000
# A solver that cannot reach the distance that we prove is given this one.
_LOOSEST = 1e-6


def race(data: ju.Dataset, request: ju.Request, repeats: int, *, warm: bool = False, **settings: Any) -> dict[str, Any]:
    """`settings` go to `ju.linear.fit`. Every refit must come as near to a fresh fit's weights as we guarantee."""
    model = ju.linear.fit(data, **settings)
    unlearn = apart(partial(ju.unlearn, model, data, request), repeats)
    result = unlearn.value
    x, y = result.data.x, result.data.y
    # A new Dataset, since the request's own already has its rows on the device.
    ours = apart(lambda: ju.linear.fit(ju.Dataset(x, y), cache=False, **settings), repeats)
    optimum, accuracy = _weights(ours.value.to_sklearn()), result.guarantee.tolerance
    figures = {
        "request": unlearn.as_json() | result.diagnostics,
        "tolerance": accuracy,
        "distance": _distance(result.model.to_sklearn(), optimum),
        "our refit": ours.as_json(),
    }
    for name in ("cold refit", "warm refit")[: 1 + warm]:
        start = (model if name == "warm refit" else ours.value).to_sklearn()
        wanted = {"max_iter": 10_000, "warm_start": name == "warm refit"}
        start.set_params(**{key: value for key, value in wanted.items() if key in start.get_params()})
        figures[name] = _quickest(start, x, y, optimum, accuracy, repeats)
    return figures


def speed_up(figures: dict[str, Any]) -> float:
    """Of the request over the quicker refit from scratch."""
    return quicker_refit(figures) / figures["request"]["median"]


def quicker_refit(figures: dict[str, Any]) -> float:
    return min(figures[name]["median"] for name in ("our refit", "cold refit") if figures[name])


def apart(call: Callable[[], Any], repeats: int) -> Any:
    # BLAS threads spin for a while after their work, and would slow whichever side ran next.
    time.sleep(0.3)
    return measure({"call": lambda _: call()}, repeats=repeats)["call"]


def _quickest(
    start: Any, x: Any, y: np.ndarray, optimum: np.ndarray, accuracy: float, repeats: int
) -> dict[str, Any] | None:
    """The best solver at the loosest tolerance that will do, both picked with hindsight; None if none gets near."""

    def fit(settings: dict[str, Any]) -> Any:
        with warnings.catch_warnings(action="ignore"):
            return copy.deepcopy(start).set_params(**settings).fit(x, y)

    best, chosen = (True, math.inf), None
    for solver in _solvers(start, x):
        for tol in (1e-7, 1e-9, 1e-11, 1e-13, 1e-15):
            seconds, estimator = timed(partial(fit, settings := solver | {"tol": tol}))
            distance = _distance(estimator, optimum)
            if distance <= _LOOSEST and (distance > accuracy, seconds) < best:
                best, chosen = (distance > accuracy, seconds), settings
            if distance <= accuracy or (False, seconds) > best:
                break
    if chosen is None:
        return None
    timing = apart(partial(fit, chosen), repeats)
    return timing.as_json() | {"settings": chosen, "distance": _distance(timing.value, optimum)}


def _solvers(estimator: Any, x: Any) -> list[dict[str, Any]]:
    kind, sparse = type(estimator).__name__, scipy.sparse.issparse(x)
    if kind == "LinearSVC":
        return [{"dual": x.shape[0] < x.shape[1]}]
    if kind == "LinearRegression":
        return [{}]
    if kind in ("Ridge", "RidgeClassifier"):
        return [{"solver": name} for name in (("lsqr", "sparse_cg") if sparse else ("cholesky",))]
    factored = ["newton-cholesky"] * (estimator.coef_.size <= _MOST_FACTORED)
    return [{"solver": name} for name in ("newton-cg" if kind == "LogisticRegression" else "lbfgs", *factored)]


def _weights(estimator: Any) -> np.ndarray:
    weights = np.column_stack([np.atleast_2d(estimator.coef_), np.atleast_1d(estimator.intercept_)])
    # A softmax's intercepts are free to shift together.
    if len(weights) > 1 and hasattr(estimator, "predict_proba"):
        weights[:, -1] -= weights[:, -1].mean()
    return weights


def _distance(estimator: Any, optimum: np.ndarray) -> float:
    return float(np.linalg.norm(_weights(estimator) - optimum) / np.linalg.norm(optimum))
