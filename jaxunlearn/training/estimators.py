"""Fitting a user's scikit-learn estimator from scratch, so that it knows only its rows and repeats itself."""

import copy
import inspect
from collections.abc import Mapping
from functools import partial
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np

from jaxunlearn.checkpoint.estimators import held_by
from jaxunlearn.checkpoint.estimators.state import is_routing_request, owner_name
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError, UnsupportedError

_FROM_SCRATCH = "so it may know rows that no request could remove. Put it in the pipeline unfitted."


def unfitted(estimator: Any) -> Any:
    """A copy that shares nothing with it, has learnt nothing, and keeps no cache. Raises if there can be none."""
    from sklearn.base import clone

    try:
        fresh = copy.deepcopy(clone(estimator))
    except (TypeError, RuntimeError, AttributeError) as error:
        raise InputError(
            f"The estimator cannot be cloned: {error} Pass an instance whose __init__ only stores its arguments, as "
            "scikit-learn's do."
        ) from error
    for part in held_by(fresh):
        if isinstance(part, type) or not hasattr(part, "__dict__"):
            continue
        _require_from_scratch(part)
        settings = vars(part)
        if is_routing_request(part):
            part.owner = owner_name(part)
        # A generator's draws depend on all that it has drawn before.
        if isinstance(settings.get("random_state"), np.random.RandomState | np.random.Generator):
            part.random_state = None
        # Its files would keep rows after they are erased.
        if _is_estimator(part) and "memory" in settings and type(part).__module__.startswith(("sklearn.", "imblearn.")):
            part.memory = None
    return fresh


def seeded(estimator: Any, seed: int) -> Any:
    """A copy of what `unfitted` gave, with a seed of its own for each step, splitter and score that has none."""
    from sklearn.base import is_classifier
    from sklearn.model_selection import KFold, StratifiedKFold
    from sklearn.preprocessing import TargetEncoder

    own = copy.deepcopy(estimator)
    parts = [part for part in held_by(own) if hasattr(part, "__dict__") and not isinstance(part, type)]
    seeds = np.random.SeedSequence(seed).generate_state(len(parts)) >> 1
    for part, number in zip(parts, seeds.tolist(), strict=True):
        settings = vars(part)
        if settings.get("random_state", 0) is None:
            part.random_state = number
        elif isinstance(part, TargetEncoder) and part.random_state == part.shuffle == "deprecated":
            # It shuffles with NumPy's global generator unless it is given a splitter.
            folds = StratifiedKFold if is_classifier(own) and part.target_type != "continuous" else KFold
            part.cv = folds(part.cv, shuffle=True, random_state=number) if isinstance(part.cv, int) else part.cv
        if inspect.isfunction(score := settings.get("score_func")) and "random_state" in _parameters(score):
            part.score_func = partial(score, random_state=number)
    return own


def own_targets(data: Dataset) -> np.ndarray:
    """Texts at their own width, which would otherwise be that of the longest label that the data ever had."""
    return np.array(data.y.tolist() if data.y.dtype.kind == "U" else data.y)


def blanking_steps(names: list[Any], blanks: Mapping[Any, tuple[Any, str]]) -> list[tuple[str, Any]]:
    """Named steps that put a constant of that dtype in each of those columns of a frame, which may be absent."""
    import pandas as pd
    from sklearn.preprocessing import FunctionTransformer

    # Not one `assign`, because skops loses the keywords of a methodcaller.
    steps = [
        FunctionTransformer(itemgetter([name for name in names if name not in blanks])),
        FunctionTransformer(pd.DataFrame, kw_args={"columns": names}),
        FunctionTransformer(methodcaller("astype", dict.fromkeys(blanks, "object"))),
        FunctionTransformer(methodcaller("fillna", {name: value for name, (value, _) in blanks.items()})),
        FunctionTransformer(methodcaller("infer_objects")),
        FunctionTransformer(methodcaller("astype", {name: dtype for name, (_, dtype) in blanks.items()})),
    ]
    return [(f"revoke_{at}", step) for at, step in enumerate(steps)]


def weight_keyword(estimator: Any) -> str:
    """The argument of its `fit` that takes the rows' weights to its last step."""
    import sklearn
    from sklearn.pipeline import Pipeline

    if sklearn.get_config()["enable_metadata_routing"]:
        return "sample_weight"
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        return f"{name}__{weight_keyword(last)}"
    parameters = _parameters(estimator.fit)
    if "sample_weight" in parameters:
        return "sample_weight"
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        raise UnsupportedError(
            f"The data has weights, but {type(estimator).__name__}.fit takes no sample_weight. Use an estimator that "
            "does, or a Dataset without weights."
        )
    inner = [vars(estimator).get(name) for name in ("estimator", "regressor")]
    return next((weight_keyword(each) for each in inner if each is not None), "sample_weight")


def _require_from_scratch(part: Any) -> None:
    name, settings = type(part).__name__, vars(part)
    if name == "FrozenEstimator":
        raise UnsupportedError(f"The estimator holds a FrozenEstimator, which is never refitted, {_FROM_SCRATCH}")
    if not _is_estimator(part):
        return
    folds = settings.get("cv")
    if settings.get("prefit") is True or (isinstance(folds, str) and folds == "prefit"):
        raise UnsupportedError(f"The estimator's {name} takes a prefit estimator, {_FROM_SCRATCH}")
    if any(key.endswith("_") and not key.startswith("_") and key not in _parameters(type(part)) for key in settings):
        raise UnsupportedError(f"The estimator holds a fitted {name} that cloning does not reset, {_FROM_SCRATCH}")


def _is_estimator(part: Any) -> bool:
    return hasattr(type(part), "fit") and hasattr(type(part), "get_params")


def _parameters(function: Any) -> Any:
    return inspect.signature(function).parameters
