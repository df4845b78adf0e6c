"""The parts of a pipeline, an unfitted copy of it, and whether such a copy can be fitted from scratch."""

import functools
import inspect
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.linear_model import (
    LogisticRegression,
    LogisticRegressionCV,
    Ridge,
    RidgeClassifier,
    RidgeClassifierCV,
    RidgeCV,
)
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing

from jaxunlearn.checkpoint.estimators import held_by
from jaxunlearn.core.errors import InputError, UnsupportedError

# Each chooses its penalty, and then is the plain estimator.
SELF_TUNING = {LogisticRegressionCV: LogisticRegression, RidgeCV: Ridge, RidgeClassifierCV: RidgeClassifier}


def is_composite(estimator: Any) -> bool:
    return isinstance(estimator, Pipeline) or is_search(estimator) or type(estimator) in SELF_TUNING


def is_search(estimator: Any) -> bool:
    return isinstance(estimator, GridSearchCV.__mro__[1])  # the base of all searches, which has no public name


def is_skipped(step: Any) -> bool:
    return step is None or (isinstance(step, str) and step == "passthrough")


def named(outer: str, name: str) -> str:
    """As `set_params` names a nested step."""
    return f"{outer}__{name}" if outer else name


def inner(estimator: Any) -> Any:
    """A pipeline's last step, or a search's winner or else its estimator; None for anything else."""
    if type(estimator) is Pipeline:
        return estimator.steps[-1][1]
    return getattr(estimator, "best_estimator_", estimator.estimator) if is_search(estimator) else None


def nesting(estimator: Any) -> list[Any]:
    """From the whole down to the linear model."""
    return [estimator, *([] if (part := inner(estimator)) is None else nesting(part))]


def is_tuned(estimator: Any) -> bool:
    return any(is_search(part) or type(part) in SELF_TUNING for part in nesting(estimator))


def transformers(estimator: Any) -> list[Any]:
    """The steps that the rows pass through, in order."""
    pipelines = [each for each in nesting(estimator) if type(each) is Pipeline]
    return [step for each in pipelines for _, step in each.steps[:-1] if not is_skipped(step)]


def selected(sample: Any, columns: Any) -> tuple[int, ...] | int:
    """The positions that a ColumnTransformer's entry takes from rows like these; a number if it takes a vector."""
    if not np.isscalar(columns) and not isinstance(columns, slice) and not len(columns):
        return ()
    positions = np.arange(sample.shape[1])[None]
    found = _safe_indexing(
        type(sample)(positions, columns=sample.columns) if hasattr(sample, "iloc") else positions, columns, axis=1
    )
    found = np.asarray(found)[0]
    return tuple(found.tolist()) if found.ndim else int(found)


def has_unseeded_workers(step: Any) -> bool:
    """Whether it may draw from the global generator of another process."""
    parts = [vars(part) for part in held_by(clone(step)) if isinstance(part, BaseEstimator) or _splits(part)]
    unseeded = any(_may_draw(settings) for settings in parts)
    return unseeded and any(settings.get("n_jobs") not in (None, 1, "deprecated") for settings in parts)


def require_refittable(estimator: Any) -> None:
    """Innermost first, so that the error names the step at fault."""
    try:
        parts = [("", estimator), *estimator.get_params(deep=True).items()]
    except AttributeError as error:
        raise UnsupportedError(
            f"A step cannot be refitted, because its settings cannot be read: {error}. Make its __init__ store each "
            "argument under its own name."
        ) from error
    for name, step in reversed(parts):
        if hasattr(step, "fit") and not isinstance(step, type) and (reason := _obstacle(step)):
            who = f"The step {name!r}, a {type(step).__name__}," if name else f"The {type(step).__name__}"
            raise UnsupportedError(f"{who} cannot be refitted without the rows of a request: {reason}.")


def require_fitted(estimator: Any) -> None:
    for part in nesting(estimator):
        if is_search(part) and not part.refit:
            raise UnsupportedError(f"The {type(part).__name__} has refit=False, and so no model. Fit it with refit.")
        if is_search(part) and not hasattr(part, "best_estimator_"):
            raise InputError(f"The {type(part).__name__} is not fitted. Call its fit method first.")
    if not hasattr(nesting(estimator)[-1], "coef_"):
        raise InputError(f"The {type(estimator).__name__} is not fitted. Call its fit method first.")


def own_lists(estimator: Any) -> Iterator[str]:
    """The settings that spell out words or categories, which a refit therefore keeps."""
    for name, value in estimator.get_params(deep=True).items():
        is_list = isinstance(value, Collection) and not isinstance(value, str)
        if is_list and name.rsplit("__", 1)[-1] in ("vocabulary", "categories"):
            yield name


def _obstacle(step: Any) -> str | None:
    cv = getattr(step, "cv", None)
    if getattr(step, "prefit", False) is True or (isinstance(cv, str) and cv == "prefit"):
        return "it is prefit, so it keeps what it learnt earlier. Give it an unfitted estimator"
    if isinstance(cv, PredefinedSplit) or not (cv is None or isinstance(cv, int | np.integer) or hasattr(cv, "split")):
        return "its cv lists the positions of rows, which a request moves. Use a number, or a splitter such as KFold"
    try:
        if (copy := clone(step)) is step:
            return "it is frozen, so it keeps what it learnt earlier. Put the unfitted estimator in its place"
    except Exception as error:  # a class's constructor may fail in any way
        return f"sklearn.clone fails on it ({str(error).rstrip('.')}). Make its __init__ only store its arguments"
    if (found := next(filter(_is_fitted, _reachable(copy)), None)) is not None:
        return f"it holds a fitted {type(found).__name__}, which keeps what it learnt. Make that a step of its own"
    return None


def _reachable(step: Any) -> Iterator[Any]:
    """All that it holds, and what its functions use from around them."""
    for part in held_by(step):
        yield part
        if inspect.isfunction(part) and not (part.__module__ or "").startswith(("sklearn.", "numpy", "scipy.")):
            around = inspect.getclosurevars(part)
            for each in (*around.nonlocals.values(), *around.globals.values(), *(part.__defaults__ or ())):
                yield getattr(each.func if isinstance(each, functools.partial) else each, "__self__", each)


def _is_fitted(part: Any) -> bool:
    return isinstance(part, BaseEstimator) and any(name.endswith("_") and name[0] != "_" for name in vars(part))


def _splits(part: Any) -> bool:
    return hasattr(type(part), "get_n_splits")


def _may_draw(settings: dict[str, Any]) -> bool:
    if settings.get("solver") in ("lbfgs", "newton-cg", "newton-cholesky") and "hidden_layer_sizes" not in settings:
        return False
    return settings.get("random_state", 0) in (None, "deprecated") and settings.get("shuffle") is not False
