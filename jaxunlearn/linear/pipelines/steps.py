"""Fitting a pipeline up to its last step: from counts and sums where that is exact, and else by scikit-learn."""

import dataclasses
from typing import Any

import numpy as np
import sklearn
from sklearn.base import BaseEstimator, clone
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import Normalizer, OneHotEncoder

from jaxunlearn.linear.pipelines import categories, numbers, searches, words
from jaxunlearn.linear.pipelines.flows import Flow, Plain, Raw, Stack
from jaxunlearn.linear.pipelines.job import Job, blaming
from jaxunlearn.linear.pipelines.settings import SELF_TUNING, is_search, is_skipped, named, selected

# Sums round differently from scikit-learn's passes. After these steps that stays rounding error, whereas after one
# that ranks, bins or clusters, it could decide a tie.
_SMOOTH = (*numbers.SCALERS, TfidfTransformer, Normalizer)


@dataclasses.dataclass(frozen=True)
class Route:
    """
    Attributes:
        rounding: Whether a step's output may differ from scikit-learn's by rounding error.
        sums: Whether counts and sums may be used at all.
    """

    name: str = ""
    rounding: bool = True
    sums: bool = True

    def to(self, name: str, later: Any = ()) -> "Route":
        return Route(named(self.name, name), self.rounding and all(map(_is_smooth, later)), self.sums)


def fit_steps(estimator: Any, job: Job, *, sums: bool = True) -> Flow:
    """Fit an unfitted pipeline or search in place, apart from its linear model, and give the rows which that sees."""
    # Frames between the steps are scikit-learn's to name.
    return _fit_to_last(estimator, Raw(job), Route(sums=sums and sklearn.get_config()["transform_output"] == "default"))


def _fit_to_last(estimator: Any, x: Flow, route: Route) -> Flow:
    if type(estimator) is Pipeline:
        *steps, (name, last) = estimator.steps
        after = [last] if _is_tuned(last) else []
        return _fit_to_last(last, _fit_in_turn(steps, x, route, after), route.to(name))
    if is_search(estimator) or type(estimator) in SELF_TUNING:
        # The winner is fitted again below, and so needs rows that no step has changed in place.
        searches.run(estimator, x.rows(slice(None)) if isinstance(x, Raw) else x.value.copy(), x.job, route.name)
    if is_search(estimator):
        estimator.best_estimator_ = clone(estimator.best_estimator_)
        return _fit_to_last(estimator.best_estimator_, x, route)
    return x


def _fit_in_turn(steps: list[tuple[str, Any]], x: Flow, route: Route, after: list[Any]) -> Flow:
    for at, (name, step) in enumerate(steps):
        if not is_skipped(step):
            x = _fit(step, x, route.to(name, [*(later for _, later in steps[at + 1 :]), *after]))
    return x


def _fit(step: Any, x: Flow, route: Route) -> Flow:
    if type(step) is Pipeline:
        return _fit_in_turn(step.steps, x, route, [])
    if route.sums and getattr(step, "_sklearn_output_config", {}).get("transform", "default") == "default":
        with blaming(route.name, step):
            if (output := _composed(step, x, route)) is not None:
                return output
            if (output := _updated(step, x, route)) is not None:
                x.job.updated.append(route.name)
                return output
    value, y = x.rows(slice(None)) if isinstance(x, Raw) else x.value, x.job.reading.targets(x.job.data)
    with x.job.refitting(route.name, step):
        # Not always the same as fit and then transform: a TargetEncoder's leaves each row's own fold out.
        if hasattr(step, "fit_transform"):
            return Plain(x.job, step.fit_transform(value, y))
        return Plain(x.job, step.fit(value, y).transform(value))


def _updated(step: Any, x: Flow, route: Route) -> Flow | None:
    same_bits = type(step) is OneHotEncoder or (type(step) is SimpleImputer and step.strategy != "mean")
    if not (route.rounding or same_bits):
        return None
    return numbers.updated(step, x) or categories.updated(step, x) or words.updated(step, x, route.name)


def _is_smooth(step: Any) -> bool:
    if type(step) is Pipeline:
        return all(_is_smooth(each) for _, each in step.steps)
    return is_skipped(step) or type(step) in _SMOOTH or (type(step) is SimpleImputer and step.strategy == "mean")


def _is_tuned(last: Any) -> bool:
    return type(last) in (Pipeline, *SELF_TUNING) or is_search(last)


def _composed(step: Any, x: Flow, route: Route) -> Flow | None:
    if type(step) is FeatureUnion and isinstance(x, Raw) and "passthrough" not in dict(step.transformer_list).values():
        own = [(name, each) for name, each in step.transformer_list if each != "drop"]
        parts = [_weighed(step, name, _fit(each, Raw(x.job, x.columns), route.to(name))) for name, each in own]
        return Stack(x.job, parts, any(part.entries is not None for part in parts)) if parts else None
    if type(step) is ColumnTransformer and isinstance(x, Raw) and x.table is not None:
        # Any other function may choose the columns by their values.
        by_value = any(callable(each) and type(each) is not make_column_selector for *_, each in step.transformers)
        return None if by_value else _fit_columns(step, x, x.table, route)
    return None


class _StandIn(BaseEstimator):
    def fit(self, x: Any, y: Any = None) -> "_StandIn":
        return self

    def transform(self, x: Any) -> np.ndarray:
        return np.zeros((1, 1))


def _fit_columns(step: Any, x: Raw, table: tuple[int, ...], route: Route) -> Flow:
    """scikit-learn works out the columns from one row, with stand-ins for the transformers."""
    sample, settings = x.rows(slice(0, 1)), step.get_params(deep=False)
    given = {name: each for name, each, _ in step.transformers} | {"remainder": step.remainder}
    stand_ins = {name: each if isinstance(each, str) else _StandIn() for name, each in given.items()}
    step.transformers = [(name, stand_ins[name], columns) for name, _, columns in step.transformers]
    step.remainder, step.n_jobs, step.verbose, step.transformer_weights = stand_ins["remainder"], None, False, None
    vars(step.fit(sample)).update(settings)
    step._remainder = ("remainder", step.remainder, step._remainder[2])  # noqa: SLF001 (it holds the stand-in)

    fitted, parts = [], {}
    for name, transformer, columns in step.transformers_:
        chosen = selected(sample, columns)
        if not isinstance(given[name], str):
            transformer = given[name] if chosen == () else clone(given[name])
        if chosen != () and given[name] != "drop":
            own = Raw(x.job, table[chosen] if isinstance(chosen, int) else tuple(table[at] for at in chosen))
            output = own if given[name] == "passthrough" else _fit(transformer, own, route.to(name))
            parts[name] = _weighed(step, name, output)
        fitted.append((name, transformer, columns))

    step.transformers_, start = fitted, 0
    for name, part in parts.items():
        step.output_indices_[name] = slice(start, start := start + part.width)
    rows, entries = len(x.job.data), [part.entries for part in parts.values()]
    stored = sum(rows * part.width if own is None else own for part, own in zip(parts.values(), entries, strict=True))
    step.sparse_output_ = any(own is not None for own in entries) and stored / (rows * start) < step.sparse_threshold
    return Stack(x.job, list(parts.values()), step.sparse_output_)


def _weighed(step: Any, name: str, part: Flow) -> Flow:
    weight = (step.transformer_weights or {}).get(name)
    return part if weight is None else part.times(weight)
