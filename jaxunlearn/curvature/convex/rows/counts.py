"""A sparse matrix that is laid out once on the host, and to which rows and columns can be added cheaply."""

import dataclasses
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy

from jaxunlearn.core.spans import spans
from jaxunlearn.curvature.convex.threads import on_threads

# Rows are cut into a multiple of this many blocks, which threads share, unless they are few.
_SHARES, _LEAST_ROWS, _MOST_ROWS = 4, 1 << 13, 1 << 16
# SciPy multiplies up to this many vectors more quickly one at a time.
FEW_OUTPUTS = 5
# The terms that are summed one after another, before their sums are added in pairs.
RUN = 32


def cuts(rows: int) -> list[slice]:
    """They depend on the number of rows alone, and all but the last seldom move as it grows."""
    size = max(_LEAST_ROWS, -(-rows // (_SHARES * max(1, -(-rows // (_SHARES * _MOST_ROWS))))))
    unit = 1 << (size.bit_length() - 5)
    return list(spans(rows, -(-size // unit) * unit))


@dataclasses.dataclass(frozen=True, eq=False)
class CountBlock:
    """Some rows, in the order that makes a product quickest. An operand is a vector, or has one in each column.

    Attributes:
        matrix: In CSR form. Its rows are sorted by length, so that the processor can foresee where each one ends.
        order: The row that each of those is.
        places: The inverse of `order`.
        columns: Those that the rows use, which are `matrix`'s. The commonest come first, and stay in the cache.
    """

    matrix: Any
    order: np.ndarray
    places: np.ndarray
    columns: np.ndarray

    @classmethod
    def of(cls, matrix: Any) -> Self:
        order = np.argsort(np.diff(matrix.indptr), kind="stable")
        matrix = matrix[order].astype(np.float64, copy=False)
        matrix.sum_duplicates()
        sizes = np.bincount(matrix.indices, minlength=matrix.shape[1])
        used = np.flatnonzero(sizes)
        # By powers of two alone, which keeps a gather of the rare ones in sequence.
        columns = used[np.argsort(-np.frexp(sizes[used])[1].astype(np.int8), kind="stable")]
        renamed, places = np.zeros(len(sizes), np.int32 if matrix.nnz < 2**31 else np.int64), np.empty_like(order)
        renamed[columns], places[order] = np.arange(len(columns)), np.arange(len(order))
        entries = matrix.data, renamed[matrix.indices], matrix.indptr.astype(renamed.dtype)
        return cls(scipy.sparse.csr_array(entries, (len(order), len(columns))), order, places, columns)

    @cached_property
    def squared(self) -> "CountBlock":
        return self._with(np.square(self.matrix.data))

    @cached_property
    def absolute(self) -> "CountBlock":
        return self._with(np.abs(self.matrix.data))

    def rows(self, positions: np.ndarray | slice, width: int) -> Any:
        """As they were given."""
        x = self.matrix[self.places[positions]]
        indices = self.columns.astype(x.indices.dtype)[x.indices]
        return scipy.sparse.csr_array((x.data, indices, x.indptr), (x.shape[0], width))

    def times(self, weights: np.ndarray) -> np.ndarray:
        return self._taken(self.matrix @ weights.take(self.columns, axis=0, mode="wrap"), self.places)

    def sums(self, factors: np.ndarray) -> np.ndarray:
        """For each of `columns`."""
        return self._transposed @ self._taken(factors, self.order)

    def fine_sums(self, factors: np.ndarray) -> np.ndarray:
        """`sums` to within a rounding error or two, which a running sum misses if the rows are sorted or alike."""
        runs, firsts = self._runs
        sums, single = runs @ self._taken(factors, self.order), runs.shape[0] - (len(self.columns) - len(firsts))
        # NumPy sums pairwise only along a contiguous axis.
        long = np.add.reduceat(np.ascontiguousarray(sums[:single].T), firsts, axis=-1).T
        return np.concatenate([long, sums[single:]])

    def _taken(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return values if self._is_in_order else values.take(rows, axis=0, mode="wrap")

    @cached_property
    def _is_in_order(self) -> bool:
        return bool((np.diff(self.order) > 0).all())

    @cached_property
    def _transposed(self) -> Any:
        return self.matrix.T

    @cached_property
    def _runs(self) -> tuple[Any, np.ndarray]:
        """The columns cut into short runs, and the first run of each column up to the last that has several."""
        by_column = self._transposed.tocsr()
        counts = -(-np.diff(by_column.indptr) // RUN)
        firsts = np.cumsum(counts) - counts
        starts = np.repeat(by_column.indptr[:-1] - RUN * firsts, counts) + RUN * np.arange(counts.sum())
        entries = by_column.data, by_column.indices, np.append(starts, by_column.nnz).astype(by_column.indices.dtype)
        long = np.flatnonzero(counts > 1).max(initial=-1) + 1
        return scipy.sparse.csr_array(entries, (len(starts), by_column.shape[1])), firsts[:long]

    def _with(self, values: np.ndarray) -> "CountBlock":
        if np.array_equal(values, self.matrix.data):
            values = self.matrix.data
        matrix = scipy.sparse.csr_array((values, self.matrix.indices, self.matrix.indptr), self.matrix.shape)
        return dataclasses.replace(self, matrix=matrix)


@dataclasses.dataclass(frozen=True, eq=False)
class Counts:
    """Any real values will do. There is a block for each of `cuts`."""

    blocks: tuple[CountBlock, ...]
    shape: tuple[int, int]

    @classmethod
    def of(cls, matrix: Any) -> Self:
        matrix = scipy.sparse.csr_array(matrix)
        return cls(_blocks(matrix, cuts(matrix.shape[0])), matrix.shape)

    def appended(self, matrix: Any) -> "Counts":
        """With more rows, whose columns start with these."""
        shape = self.shape[0] + matrix.shape[0], max(self.shape[1], matrix.shape[1])
        after, x = cuts(shape[0]), scipy.sparse.csr_array(matrix)
        kept = sum(old == new for old, new in zip(cuts(self.shape[0]), after, strict=False))
        x = scipy.sparse.csr_array((x.data, x.indices, x.indptr), (x.shape[0], shape[1]))
        rest = scipy.sparse.vstack([*(block.rows(slice(None), shape[1]) for block in self.blocks[kept:]), x], "csr")
        return Counts((*self.blocks[:kept], *_blocks(rest, after[kept:])), shape)

    @property
    def entries(self) -> int:
        return sum(block.matrix.nnz for block in self.blocks)

    @property
    def matrix(self) -> Any:
        """A copy of all the rows."""
        return self.rows(np.arange(self.shape[0]))

    def rows(self, positions: np.ndarray) -> Any:
        order = np.argsort(positions, kind="stable")
        wanted = positions[order]
        pieces = [
            block.rows(wanted[slice(*wanted.searchsorted([span.start, span.stop]))] - span.start, self.shape[1])
            for block, span in zip(self.blocks, cuts(self.shape[0]), strict=True)
        ]
        rows = scipy.sparse.vstack(pieces, "csr")
        return rows if np.array_equal(wanted, positions) else rows[np.argsort(order)]

    def row_squares(self, column_scale: np.ndarray | None = None) -> np.ndarray:
        """Each row's squared length, with its columns scaled."""
        squares = np.ones(self.shape[1]) if column_scale is None else np.square(column_scale, dtype=np.float64)
        return np.concatenate(list(on_threads(lambda block: block.squared.times(squares), self.blocks)))


def _blocks(matrix: Any, rows: list[slice]) -> tuple[CountBlock, ...]:
    """`matrix` starts with the first of `rows`."""
    own = [slice(span.start - rows[0].start, span.stop - rows[0].start) for span in rows]
    return tuple(on_threads(lambda span: CountBlock.of(matrix[span]), own))
