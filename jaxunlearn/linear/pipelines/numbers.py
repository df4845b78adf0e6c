"""Scalers and imputers of numeric columns, from exact sums that follow each request."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler

from jaxunlearn.linear.pipelines.flows import Flow, Plain, Raw, taken
from jaxunlearn.linear.pipelines.job import Job
from jaxunlearn.linear.pipelines.slots import Slots
from jaxunlearn.tables.sums.moments import Moments

SCALERS = (StandardScaler, MinMaxScaler, MaxAbsScaler)
# Below this, scikit-learn's sums of squares do not overflow, so its results are ours to rounding error.
_LARGEST = 1e140


@dataclasses.dataclass(eq=False)
class Numbers(Flow):
    job: Job
    value: Any
    moments: list[Moments]


def updated(step: Any, x: Flow) -> Flow | None:
    """Fit the step, and give its output; or None if sums cannot serve it."""
    if type(step) is SimpleImputer:
        if callable(step.strategy) or not is_nan(step.missing_values):
            return None
    elif type(step) not in SCALERS:
        return None
    if (numbers := _as_numbers(x)) is None:
        return None
    columns, moments = np.asarray(numbers.value, np.float64).T, numbers.moments
    if not all(each.count and max(-each.low, each.high) < _LARGEST for each in moments):
        return None
    # scikit-learn's mean of equal fractions may be off by a rounding error, which a later scaler would blow up.
    if any(each.constant and not each.low.is_integer() for each in moments):
        return None
    # The extremes and a missing value of each column teach the step all but its averages.
    telling = [
        found.argmax()
        for column, each in zip(columns, moments, strict=True)
        for found in (column == each.low, column == each.high, np.isnan(column))
    ]
    step.fit(taken(numbers.value, np.unique(telling)))
    if type(step) is SimpleImputer:
        return _imputed(step, numbers, columns)
    if type(step) is StandardScaler:
        _set_averages(step, moments)
    else:
        step.n_samples_seen_ = len(x.job.data)
    return Plain(x.job, step.transform(numbers.value))


def is_nan(value: Any) -> bool:
    return isinstance(value, float | np.floating) and np.isnan(value)


def _as_numbers(x: Flow) -> Numbers | None:
    if isinstance(x, Numbers):
        return x
    if not isinstance(x, Raw) or x.table is None or not _computes_in_float64(x.rows(slice(0, 1))):
        return None
    columns = np.array(x.value, np.float64, order="F").T
    if np.isinf(columns).any():
        return None
    followed = [
        x.job.carried(("moments", x.job.column_key(at)), partial(_followed, x.job.slots, column))
        for at, column in zip(x.table, columns, strict=True)
    ]
    return Numbers(x.job, x.value, [moments for _, moments in followed])


def _computes_in_float64(sample: Any) -> bool:
    dtypes = list(sample.dtypes) if hasattr(sample, "dtypes") else [sample.dtype]
    return all(isinstance(each, np.dtype) and (each == np.float64 or each.kind in "iu") for each in dtypes)


def _followed(
    slots: Slots, column: np.ndarray, earlier: tuple[np.ndarray, Moments] | None
) -> tuple[np.ndarray, Moments]:
    if earlier is None:
        return column, Moments.of(column)
    before, moments = earlier
    moments = Moments.merged([moments, Moments.of(column[slots.fresh])])
    return column, moments.minus(Moments.of(before[slots.gone]), lambda: column)


def _set_averages(scaler: Any, moments: list[Moments]) -> None:
    counts = np.array([each.count for each in moments], np.asarray(scaler.n_samples_seen_).dtype)
    scaler.n_samples_seen_ = counts if np.ptp(counts) else counts[0]
    if scaler.mean_ is not None:
        scaler.mean_ = np.array([each.mean for each in moments])
    if scaler.with_std:
        scaler.var_ = np.array([each.variance for each in moments])
        # As scikit-learn does, a column is left alone if its variance could be the rounding error of its sums.
        error = counts * np.finfo(np.float64).eps
        constant = scaler.var_ <= error * scaler.var_ + (error * scaler.mean_) ** 2
        scaler.scale_ = np.where(constant, 1.0, np.sqrt(scaler.var_))


def _imputed(imputer: Any, numbers: Numbers, columns: np.ndarray) -> Flow:
    for at, (column, moments) in enumerate(zip(columns, numbers.moments, strict=True)):
        if imputer.strategy == "mean":
            imputer.statistics_[at] = moments.mean
        elif imputer.strategy == "median":
            imputer.statistics_[at] = np.median(column[~np.isnan(column)])
        elif imputer.strategy == "most_frequent":
            values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
            imputer.statistics_[at] = values[counts.argmax()]
    output = imputer.transform(numbers.value)
    if output.shape[1] < len(columns) or is_nan(imputer.fill_value) or not _computes_in_float64(output):
        return Plain(numbers.job, output)
    filled = [each.filled(float(fill)) for each, fill in zip(numbers.moments, imputer.statistics_, strict=True)]
    return Numbers(numbers.job, output, filled + [Moments.of(flags) for flags in output.T[len(columns) :]])
