"""Imputers and one-hot encoders of categories, from a code for each cell.

Cells with one code are equal. So a step need only see one row of each code, and what it does to that row holds for all.
"""

import dataclasses
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from jaxunlearn.curvature.convex.rows import scaled
from jaxunlearn.linear.pipelines.flows import Flow, Raw, Slab
from jaxunlearn.linear.pipelines.job import Job
from jaxunlearn.linear.pipelines.numbers import is_nan
from jaxunlearn.tables.sums.counts import Counts

# Stands for NaN, which equals no key.
_MISSING = object()


@dataclasses.dataclass(frozen=True, eq=False)
class _Coded:
    """One column. A value keeps its code for as long as `space` is the same object."""

    codes: np.ndarray
    known: dict[Any, int]
    space: object

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.known))

    @cached_property
    def examples(self) -> np.ndarray:
        """A row of each code that some row has."""
        rows = np.zeros(len(self.known), np.intp)
        rows[self.codes] = np.arange(len(self.codes))
        return rows[self.counts > 0]


@dataclasses.dataclass(eq=False)
class Categories(Flow):
    job: Job
    columns: list[_Coded]
    rows: Callable[[Any], Any]

    @cached_property
    def value(self) -> Any:
        return self.rows(slice(None))

    @cached_property
    def examples(self) -> np.ndarray:
        return np.unique(np.concatenate([column.examples for column in self.columns]))


class _Indicators(NamedTuple):
    """One column's share of a one-hot matrix: for each code, the output that it sets, or -1."""

    column: _Coded
    outputs: np.ndarray


@dataclasses.dataclass(eq=False)
class OneHot(Flow):
    job: Job
    shares: list[_Indicators]
    like: Any
    weight: float | None = None

    @cached_property
    def value(self) -> Any:
        matrix = _ones(self._outputs, self.width, self.like.dtype)
        matrix = type(self.like)(matrix) if scipy.sparse.issparse(self.like) else matrix.toarray()
        return matrix if self.weight is None else matrix * self.weight

    @property
    def width(self) -> int:
        return self.like.shape[1]

    @property
    def entries(self) -> int | None:
        if not scipy.sparse.issparse(self.like):
            return None
        return sum(int(column.counts[outputs >= 0].sum()) for column, outputs in self.shares)

    @property
    def names(self) -> None:
        return None

    def times(self, weight: float) -> Flow:
        exact = self.weight is None and self.like.dtype == np.float64
        return dataclasses.replace(self, weight=weight) if exact else super().times(weight)

    def slabs(self) -> list[Slab]:
        keys = np.zeros(self.width, np.intp)
        for number, (_, outputs) in enumerate(self.shares):
            codes = np.flatnonzero(outputs >= 0)
            keys[outputs[codes]] = codes * len(self.shares) + number
        counts = scaled.Counts.of(_ones(self.job.slots.spread(self._outputs + 1) - 1, self.width, np.float64))
        group = scaled.Scaled(counts, None, None if self.weight is None else np.full(self.width, float(self.weight)))
        return [Slab(group, np.arange(self.width), self.width, tuple(each.space for each, _ in self.shares), keys)]

    @property
    def _outputs(self) -> np.ndarray:
        return np.column_stack([outputs[column.codes] for column, outputs in self.shares])


def updated(step: Any, x: Flow) -> Flow | None:
    """Fit the step, and give its output; or None if codes cannot serve it."""
    imputes = type(step) is SimpleImputer and step.strategy in ("most_frequent", "constant")
    if not (type(step) is OneHotEncoder or (imputes and is_nan(step.missing_values))):
        return None
    if (categories := _as_categories(x)) is None:
        return None
    return _imputed(step, categories) if imputes else _one_hot(step, categories)


def _as_categories(x: Flow) -> Categories | None:
    if isinstance(x, Categories):
        return x
    if not isinstance(x, Raw) or x.table is None:
        return None
    columns = [x.job.carried(("codes", x.job.column_key(at)), partial(_followed, x.job, at)) for at in x.table]
    return Categories(x.job, columns, x.rows)


def _followed(job: Job, column: int, earlier: _Coded | None) -> _Coded:
    rows = np.arange(len(job.data)) if earlier is None else job.slots.fresh
    earlier = earlier or _Coded(np.zeros(1, np.int32), {}, object())
    codes, known = earlier.codes.take(job.slots.source, mode="clip"), earlier.known
    if len(rows):
        known, values = dict(known), job.reading.rows(job.data, rows, column).tolist()
        keys = (_MISSING if type(value) is not str and is_nan(value) else value for value in values)
        codes[rows] = [known.setdefault(key, len(known)) for key in keys]
    return _Coded(codes, known, earlier.space)


def _imputed(imputer: Any, x: Categories) -> Flow | None:
    sample = x.rows(x.examples)
    if imputer.strategy == "most_frequent":
        modes = [_mode(column, cells, x.examples) for column, cells in zip(x.columns, _cells(sample), strict=True)]
        if any(mode is None for mode in modes):
            return None
        imputer.fit(sample).statistics_[:] = modes
    elif any(map(is_nan, imputer.fit(sample).statistics_)):  # it drops an empty column
        return None
    flagged = [x.columns[at] for at in imputer.indicator_.features_] if imputer.add_indicator else []
    return Categories(x.job, x.columns + flagged, lambda rows: imputer.transform(x.rows(rows)))


def _cells(sample: Any) -> list[list[Any]]:
    return [getattr(sample, "iloc", sample)[:, at].tolist() for at in range(sample.shape[1])]


def _mode(column: _Coded, cells: list[Any], rows: np.ndarray) -> Any:
    """None unless the known values are all texts or all numbers, and there are some."""
    by_code = {code: cell for code, cell in zip(column.codes[rows].tolist(), cells, strict=True) if not is_nan(cell)}
    if not any(all(isinstance(cell, kind) for cell in by_code.values()) for kind in (str, int | float)):
        return None
    return Counts.merged(Counts({cell: int(column.counts[code])}) for code, cell in by_code.items()).most_frequent


def _one_hot(encoder: Any, x: Categories) -> Flow:
    groups_rare = encoder.min_frequency is not None or encoder.max_categories is not None
    sample = x.rows(x.examples)
    like = encoder.fit(x.value if groups_rare else sample).transform(sample)
    widths = np.array([len(each) for each in encoder.categories_])
    if groups_rare:
        widths -= [0 if rare is None else len(rare) - 1 for rare in encoder.infrequent_categories_]
    if encoder.drop_idx_ is not None:
        widths -= [dropped is not None for dropped in encoder.drop_idx_]
    rows, outputs = like.nonzero()
    owners, shares = np.cumsum(widths).searchsorted(outputs, "right"), []
    for number, column in enumerate(x.columns):
        by_code = np.full(len(column.known), -1, np.int32)
        by_code[column.codes[x.examples[rows[owners == number]]]] = outputs[owners == number]
        shares.append(_Indicators(column, by_code))
    return OneHot(x.job, shares, like[:1])


def _ones(outputs: np.ndarray, width: int, dtype: Any) -> Any:
    """A one in each row at each of its outputs but -1."""
    present = outputs >= 0
    starts = np.append(0, np.cumsum(present.ravel())[outputs.shape[1] - 1 :: outputs.shape[1]]).astype(np.int32)
    return scipy.sparse.csr_array((np.ones(starts[-1], dtype), outputs[present], starts), (len(outputs), width))
