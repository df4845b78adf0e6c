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
# The terms that are summed one after another, before their sums are added in pairs.
_RUN = 32


def cuts(rows: int) -> list[slice]:
    """They depend on the number of rows alone, and all but the last seldom move as it grows."""
    size = max(_LEAST_ROWS, -(-rows // (_SHARES * max(1, -(-rows // (_SHARES * _MOST_ROWS))))))
    unit = 1 << (size.bit_length() - 5)
    return list(spans(rows, -(-size // unit) * unit))


@dataclasses.dataclass(frozen=True, eq=False)
class CountBlock:
    """Some rows in CSR form, which may lack the columns that were added after them."""

    matrix: Any

    @cached_property
    def transposed(self) -> Any:
        return self.matrix.T

    @cached_property
    def squared(self) -> "CountBlock":
        return self._with(np.square(self.matrix.data))

    @cached_property
    def absolute(self) -> "CountBlock":
        return self._with(np.abs(self.matrix.data))

    def times(self, operand: np.ndarray) -> np.ndarray:
        return self.matrix @ operand[: self.matrix.shape[1]]

    def sums(self, factors: np.ndarray) -> np.ndarray:
        return self.transposed @ factors

    def fine_sums(self, factors: np.ndarray) -> np.ndarray:
        """`sums` to within a rounding error or two, which a running sum misses if the rows are sorted or alike."""
        runs, used, firsts = self._runs
        sums, total = runs @ factors, np.zeros((self.matrix.shape[1], factors.shape[1]))
        if len(firsts):
            total[used[: len(firsts)]] = np.add.reduceat(sums[: len(sums) - len(used) + len(firsts)], firsts)
        total[used[len(firsts) :]] = sums[len(sums) - len(used) + len(firsts) :]
        return total

    @cached_property
    def _runs(self) -> tuple[Any, np.ndarray, np.ndarray]:
        """The columns cut into short runs; those columns, longest first; and the first run of each that has several."""
        sizes = np.bincount(self.matrix.indices, minlength=self.matrix.shape[1])
        used = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        by_column, counts = self.transposed.tocsr()[used], -(-sizes[used] // _RUN)
        firsts = np.cumsum(counts) - counts
        starts = np.repeat(by_column.indptr[:-1] - _RUN * firsts, counts) + _RUN * np.arange(counts.sum())
        starts = np.append(starts, by_column.nnz).astype(by_column.indices.dtype)
        runs = scipy.sparse.csr_array(
            (by_column.data, by_column.indices, starts), (len(starts) - 1, by_column.shape[1])
        )
        return runs, used, firsts[counts > 1]

    def _with(self, values: np.ndarray) -> "CountBlock":
        if np.array_equal(values, self.matrix.data):
            values = self.matrix.data
        return CountBlock(scipy.sparse.csr_array((values, self.matrix.indices, self.matrix.indptr), self.matrix.shape))


@dataclasses.dataclass(frozen=True, eq=False)
class Counts:
    """Any real values will do. There is a block for each of `cuts`."""

    blocks: tuple[CountBlock, ...]
    shape: tuple[int, int]

    @classmethod
    def of(cls, matrix: Any) -> Self:
        matrix = scipy.sparse.csr_array(matrix)
        return cls(tuple(_block(matrix[span]) for span in cuts(matrix.shape[0])), matrix.shape)

    def appended(self, matrix: Any) -> "Counts":
        """With more rows, whose columns start with these."""
        shape = self.shape[0] + matrix.shape[0], max(self.shape[1], matrix.shape[1])
        after = cuts(shape[0])
        kept = sum(old == new for old, new in zip(cuts(self.shape[0]), after, strict=False))
        if kept == len(after):
            return Counts(self.blocks, shape)
        rest = _stacked([*(block.matrix for block in self.blocks[kept:]), scipy.sparse.csr_array(matrix)], shape[1])
        first = after[kept].start
        blocks = [_block(rest[span.start - first : span.stop - first]) for span in after[kept:]]
        return Counts((*self.blocks[:kept], *blocks), shape)

    @property
    def entries(self) -> int:
        return sum(block.matrix.nnz for block in self.blocks)

    @property
    def matrix(self) -> Any:
        """A copy of all the rows."""
        return _stacked([block.matrix for block in self.blocks], self.shape[1])

    def rows(self, positions: np.ndarray) -> Any:
        order = np.argsort(positions, kind="stable")
        wanted = positions[order]
        pieces = [
            block.matrix[wanted[slice(*wanted.searchsorted([span.start, span.stop]))] - span.start]
            for block, span in zip(self.blocks, cuts(self.shape[0]), strict=True)
        ]
        rows = _stacked(pieces, self.shape[1])
        return rows if np.array_equal(wanted, positions) else rows[np.argsort(order)]

    def row_squares(self, column_scale: np.ndarray | None = None) -> np.ndarray:
        """Each row's squared length, with its columns scaled."""
        squares = np.ones(self.shape[1]) if column_scale is None else np.square(column_scale, dtype=np.float64)
        return np.concatenate([np.zeros(0), *on_threads(lambda block: block.squared.times(squares), self.blocks)])


def _block(matrix: Any) -> CountBlock:
    """`matrix` is used up."""
    narrow = np.int32 if max(matrix.nnz, matrix.shape[1]) < 2**31 else np.int64
    indices, starts = (each.astype(narrow, copy=False) for each in (matrix.indices, matrix.indptr))
    matrix = scipy.sparse.csr_array((matrix.data.astype(np.float64, copy=False), indices, starts), matrix.shape)
    matrix.sum_duplicates()
    return CountBlock(matrix)


def _stacked(matrices: list[Any], width: int) -> Any:
    if not matrices:
        return scipy.sparse.csr_array((0, width))
    wide = [scipy.sparse.csr_array((x.data, x.indices, x.indptr), (x.shape[0], width)) for x in matrices]
    return scipy.sparse.vstack(wide, format="csr")
