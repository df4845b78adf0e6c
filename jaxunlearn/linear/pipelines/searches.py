"""Searches, and linear models that choose their own penalty. Both are run again at every request."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import sklearn
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from jaxunlearn.core.errors import UnsupportedError
from jaxunlearn.linear.pipelines.job import Job
from jaxunlearn.linear.pipelines.settings import SELF_TUNING, is_search, nesting


def run(search: Any, x: Any, job: Job, name: str) -> None:
    arguments = {}
    if job.data.weights is not None:
        path = [each.steps[-1][0] for each in nesting(search) if type(each) is Pipeline]
        routed = sklearn.get_config()["enable_metadata_routing"]
        arguments["__".join([*(() if routed else path), "sample_weight"])] = job.data.weights.copy()
    if "Group" in type(search.cv).__name__ and job.data.subjects is not None:
        arguments["groups"] = job.data.subjects
    with job.refitting(name or "search", search):
        search.fit(x, job.reading.targets(job.data), **arguments)


def candidates(estimator: Any) -> Iterator[Any]:
    """Unfitted, all that a fitted pipeline's searches have tried, any of which may win next time."""
    for search in filter(is_search, nesting(estimator)):
        for settings in search.cv_results_["params"]:
            yield clone(search.estimator).set_params(**clone(settings, safe=False))


def as_plain(last: Any) -> Any:
    """A new estimator with the objective that the last step has, or has chosen."""
    if type(last) not in SELF_TUNING:
        return clone(last)
    if getattr(last, "refit", True) is not True:
        raise UnsupportedError(
            f"A {type(last).__name__} with refit=False averages its folds, and so minimises nothing. Fit it with refit."
        )
    plain = SELF_TUNING[type(last)]()
    known = plain.get_params()
    settings = {name: value for name, value in last.get_params().items() if name in known}
    if hasattr(last, "l1_ratios") and not isinstance(last.l1_ratios, str | None):
        settings["l1_ratio"] = max(last.l1_ratios)
    # Versions differ in which of the two they have, and in whether they give one for each class.
    chosen = {name: np.unique(getattr(last, f"{name}_")) for name in ("alpha", "C") if f"{name}_" in vars(last)}
    for name, values in chosen.items():
        value = float(values[0]) if len(values) == 1 else getattr(last, f"{name}_")
        settings[name] = value
        if name == "C" and "alpha" in known:
            settings = {key: each for key, each in settings.items() if key != "C"} | {"alpha": 1 / value}
    return plain.set_params(**settings)
