"""The rows on their way from step to step, in forms that keep what a later step or the solver can reuse."""

import dataclasses
from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jaxunlearn.core.data import batches
from jaxunlearn.core.errors import InputError
from jaxunlearn.curvature.convex.rows.counts import Counts
from jaxunlearn.curvature.convex.rows.scaled import Scaled
from jaxunlearn.linear.pipelines.job import Job


class Slab(NamedTuple):
    """Some columns as the solver takes them, with a row for each slot.

    Attributes:
        outputs: The place of each among the `width` that the last step sees, or -1 if it is not one of them.
        space, keys: Between requests, a column stays the same one if both of these do. No space matches None.
    """

    group: np.ndarray | Scaled
    outputs: np.ndarray
    width: int
    space: Hashable
    keys: np.ndarray


class Flow:
    """`value` is what scikit-learn would pass on. A subclass may not need to build it."""

    job: Job
    value: Any

    @property
    def width(self) -> int:
        return self.value.shape[1]

    @property
    def entries(self) -> int | None:
        """How many values a sparse matrix stores; None for a dense one."""
        return self.value.nnz if batches.is_sparse(self.value) else None

    @property
    def names(self) -> Any:
        """Those of its columns, if it is a frame."""
        return getattr(self.value, "columns", None)

    def times(self, weight: float) -> "Flow":
        return Plain(self.job, self.value * weight)

    def slabs(self) -> list[Slab]:
        matrix, columns = as_matrix(self.value), np.arange(self.width)
        if not batches.is_sparse(matrix):
            return [Slab(self.job.slots.spread(matrix), columns, self.width, self.width, columns)]
        order = np.argsort(self.job.slots.slots, kind="stable")
        starts = np.append(0, np.cumsum(self.job.slots.spread(np.diff(matrix.indptr))))
        matrix = matrix[order]
        matrix = scipy.sparse.csr_array((matrix.data, matrix.indices, starts), (self.job.slots.total, self.width))
        return [Slab(Scaled(Counts.of(matrix)), columns, self.width, None, columns)]


@dataclasses.dataclass(eq=False)
class Plain(Flow):
    job: Job
    value: Any


@dataclasses.dataclass(eq=False)
class Raw(Flow):
    """Some of the Dataset's own columns, or all. They are read only as far as a step needs them."""

    job: Job
    columns: tuple[int, ...] | int | None = None

    @cached_property
    def value(self) -> Any:
        return self.rows(slice(None))

    def rows(self, rows: Any) -> Any:
        return self.job.reading.rows(self.job.data, rows, self.columns)

    @property
    def table(self) -> tuple[int, ...] | None:
        """Its columns, if it is a dense table."""
        if self.job.reading.form in ("texts", "sparse") or isinstance(self.columns, int):
            return None
        return tuple(range(len(self.job.reading.order))) if self.columns is None else self.columns


@dataclasses.dataclass(eq=False)
class Stack(Flow):
    """Side by side."""

    job: Job
    parts: list[Flow]
    sparse: bool

    @cached_property
    def value(self) -> Any:
        values = [part.value for part in self.parts]
        if self.sparse:
            from sklearn.utils import check_array

            checked = [check_array(each, accept_sparse=True, ensure_all_finite=False) for each in values]
            return scipy.sparse.hstack(checked).tocsr()
        return np.hstack([each.toarray() if batches.is_sparse(each) else each for each in values])

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts)

    @property
    def entries(self) -> int | None:
        if not self.sparse:
            return None
        # A sparse stack drops the zeros of its dense parts.
        return sum(int(np.count_nonzero(part.value)) if part.entries is None else part.entries for part in self.parts)

    @property
    def names(self) -> None:
        return None

    def slabs(self) -> list[Slab]:
        return [slab for part in self.parts if part.width for slab in part.slabs()]


def as_matrix(value: Any) -> Any:
    """What the last step is given, in float64."""
    from sklearn.utils import check_array

    try:
        return check_array(value, accept_sparse="csr", dtype=np.float64, ensure_min_samples=0)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The pipeline's steps do not turn these rows into finite numbers: {str(error).splitlines()[0]} Correct "
            "the rows, or fit a pipeline that has a step for such values."
        ) from error


def taken(value: Any, rows: Any) -> Any:
    """A copy of some rows of an array or a frame."""
    return getattr(value, "iloc", value)[rows].copy()
