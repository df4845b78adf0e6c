"""Adopting a fitted pipeline, once it is shown that a refit on the data gives it again."""

import contextlib
import copy
from typing import Any

import numpy as np
import scipy.sparse

from jaxunlearn.core.data.dataset import Dataset, require_dataset
from jaxunlearn.core.errors import InputError, UnsupportedError
from jaxunlearn.core.history import History
from jaxunlearn.curvature.convex.rows.device import in_float64
from jaxunlearn.curvature.convex.solver import cached
from jaxunlearn.curvature.convex.unpenalised import minimise_any
from jaxunlearn.linear.model import LinearModel, theta_of, with_theta
from jaxunlearn.linear.pipelines.comparison import first_difference
from jaxunlearn.linear.pipelines.flows import Flow, Plain, as_matrix
from jaxunlearn.linear.pipelines.job import Job, blaming
from jaxunlearn.linear.pipelines.last_step import Problem, settings_of_last, widened
from jaxunlearn.linear.pipelines.model import Fitted, PipelineModel, pipeline_model
from jaxunlearn.linear.pipelines.reading import Reading
from jaxunlearn.linear.pipelines.refit import Prepared
from jaxunlearn.linear.pipelines.searches import as_plain, candidates
from jaxunlearn.linear.pipelines.settings import nesting, require_fitted, require_refittable, transformers
from jaxunlearn.linear.pipelines.slots import Slots
from jaxunlearn.linear.pipelines.steps import fit_steps
from jaxunlearn.linear.scikit import as_model, require_near_optimum
from jaxunlearn.training.estimators import unfitted


@in_float64
def adopt(estimator: Any, data: Dataset, *, cache: bool) -> PipelineModel:
    require_dataset("data", data)
    settings_of_last(estimator)
    require_refittable(estimator)
    require_fitted(estimator)
    for candidate in candidates(estimator):
        settings_of_last(candidate)
        require_refittable(candidate)
    head = _head(nesting(estimator)[-1], data)

    # A refit shows both that one can be made, and that these are the rows and the only arguments of the first fit.
    fresh, x = _refitted(estimator, data)
    job, reading = x.job, x.job.reading
    if found := first_difference(estimator, fresh, whole=False, excused=job.random):
        raise InputError(
            f"The pipeline was not fitted on just these rows: a refit on them gives another {found}. Pass the raw rows "
            "that it was fitted on, in the same order. Of the arguments to fit, only the last step's sample_weight "
            "(as weights=) and a search's groups (as subjects=) can be repeated."
        )
    prepared = _prepared(head, x) if cache else None
    if (seen := _as_seen(estimator, fresh, x) if job.random else x) is not None:
        optimum = theta_of(prepared.solved) if prepared and seen is x else None
        _require_near_optimum(head, seen, getattr(nesting(estimator)[-1], "tol", 1e-4), optimum)
    if prepared is not None:
        prepared.attach(data)
    fitted = Fitted(copy.deepcopy(estimator), head, reading, blanks=reading.blanks(data))
    model = pipeline_model(fitted, History()).trained_on(data)
    names = data.schema.x or (reading.names if reading.form == "frame" else None)
    return model.replace(history=model.history.reading(data.schema._replace(x=names)))


def _refitted(estimator: Any, data: Dataset) -> tuple[Any, Flow]:
    """Nothing records whether the targets were an array or a Series, and a user's own step may need either."""

    def fit(reading: Reading) -> tuple[Any, Flow]:
        return (fresh := unfitted(estimator)), fit_steps(fresh, Job(data, reading, Slots.of(data), seed=0))

    reading = Reading.of(estimator, data)
    try:
        return fit(reading)
    except UnsupportedError:
        if reading.form == "frame" and data.y.ndim == 1:
            with contextlib.suppress(UnsupportedError):
                return fit(reading._replace(series=True))
        raise


def _head(last: Any, data: Dataset) -> LinearModel:
    plain = as_plain(last)
    learnt = ("coef_", "intercept_", "classes_", "n_features_in_", "feature_names_in_")
    for name in (name for name in learnt if hasattr(last, name) and not hasattr(type(plain), name)):
        setattr(plain, name, getattr(last, name))
    if hasattr(last, "_label_binarizer"):
        plain._label_binarizer = last._label_binarizer  # noqa: SLF001 (a ridge classifier's classes are there)
    empty = scipy.sparse.csr_array((len(data), last.n_features_in_))
    return as_model(plain, Dataset(empty, data.y, ids=data.ids, weights=data.weights, partial=data.partial))


def _as_seen(estimator: Any, fresh: Any, x: Flow) -> Flow | None:
    """The rows that the last step was fitted on, where random steps came before it. None if they cannot be had."""
    job = x.job
    ours, theirs = job.reading.rows(job.data), job.reading.rows(job.data)
    with blaming("transform", estimator):
        for step in transformers(fresh):
            ours = step.transform(ours)
        for step in transformers(estimator):
            theirs = step.transform(theirs)
    ours, fitted = (scipy.sparse.csr_array(as_matrix(each)) for each in (ours, x.value))
    # If `transform` is not what `fit_transform` gave, that depended on numbers which were drawn then.
    return Plain(job, theirs) if abs(ours - fitted).max() <= 1e-6 * abs(fitted).max() else None


def _prepared(head: LinearModel, x: Flow) -> Prepared:
    """With the optimum, so that the first request is as quick as later ones."""
    objective, columns = Problem.of(head, x)
    # A random step may make other columns than it did for the user.
    start = theta_of(head if x.width == head.coef.shape[-1] else widened(head, x.width))
    minimum = minimise_any(objective, columns.spread(start))
    inverse = cached(objective, minimum.theta) if head.l2 else minimum.inverse
    return Prepared(x.job.slots, x.job.kept, columns, with_theta(head, minimum.theta, inverse=inverse))


def _require_near_optimum(head: LinearModel, x: Flow, tol: float, optimum: np.ndarray | None) -> None:
    if x.width != head.coef.shape[-1]:
        raise InputError(
            f"The pipeline's last step has {head.coef.shape[-1]:,} features, but its other steps make {x.width:,} of "
            "these rows. Fit the whole pipeline on them."
        )
    objective, columns = Problem.of(head, x)
    require_near_optimum(with_theta(head, columns.spread(theta_of(head))), objective, tol, optimum)
