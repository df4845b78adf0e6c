"""Rows on the device in padded blocks, whose few shapes keep the kernels from recompiling.

A pass over sparse rows is bound by memory traffic, so their layout stores as few bytes as it can.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier

from jaxunlearn.core.data import batches

# Entries summed before each scatter. Both lengths were chosen by timing.
_SHORT_RUN, _LONG_RUN = 12, 32
_LEAST_RUNS = 1024
_IN_BOUNDS: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_transpose = jax.jit(jnp.transpose)

# It must keep 0 and 1 and respect products, as the square and the absolute value do.
Entrywise = Callable[[Array], Array]


class DenseRows(NamedTuple):
    """The rows as the Dataset holds them, which a CPU reads in place."""

    x: Array
    # Each row's squared length.
    squares: Array

    @property
    def columns(self) -> Array:
        return self.x.T

    def times(self, coef: Array, rows: int) -> Array:
        return self.x @ coef.T

    def transposed_times(self, slopes: Array, columns: int) -> Array:
        return slopes.T @ self.x

    def row_squares(self, rows: int, columns: int) -> Array:
        return self.squares

    def mapped(self, function: Entrywise) -> "DenseRows":
        return self._replace(x=function(self.x))


class DenseColumns(NamedTuple):
    """A transposed copy, over which a pass on a CPU takes a third to a half less time.

    The barriers keep XLA from folding the transposes into the products, which are then up to eight times slower.
    """

    columns: Array
    squares: Array

    def times(self, coef: Array, rows: int) -> Array:
        return optimization_barrier(coef @ self.columns).T

    def transposed_times(self, slopes: Array, columns: int) -> Array:
        return optimization_barrier(self.columns @ optimization_barrier(slopes)).T

    def row_squares(self, rows: int, columns: int) -> Array:
        return self.squares

    def mapped(self, function: Entrywise) -> "DenseColumns":
        return self._replace(columns=function(self.columns))


class Runs(NamedTuple):
    """A sparse matrix with each row cut into runs of equal length.

    XLA scatters one element at a time but fuses gathers, so summing a run first is several times quicker.
    """

    # Counted from 1. Padding has index 0, which reads a zero.
    indices: Any
    # None if every entry is 1.
    values: Any
    owners: Any

    @classmethod
    def of(cls, matrix: Any, length: int, size_for: Callable[[int], int], *, ones: bool) -> "Runs":
        sizes = np.diff(matrix.indptr)
        runs = -(-sizes // length)
        total = max(_LEAST_RUNS, size_for(int(runs.sum())))
        slots = np.arange(matrix.nnz) + np.repeat((np.cumsum(runs) - runs) * length - matrix.indptr[:-1], sizes)

        def laid_out(entries: np.ndarray, dtype: Any) -> np.ndarray:
            flat = np.zeros(total * length, dtype)
            flat[slots] = entries
            return flat.reshape(total, length)

        narrow = matrix.shape[matrix.format == "csr"] < 2**16
        return cls(
            laid_out(matrix.indices + 1, np.uint16 if narrow else np.int32),
            None if ones else laid_out(matrix.data, np.float64),
            batches.pad(np.repeat(np.arange(len(sizes), dtype=np.int32), runs), total),
        )

    def times(self, operand: Array, rows: int) -> Array:
        # Without the barrier XLA would redo the padding inside every gather.
        operand = optimization_barrier(jnp.pad(operand, ((1, 0), (0, 0))))
        terms = [operand.at[self.indices[:, slot]].get(**_IN_BOUNDS) for slot in range(self.indices.shape[1])]
        if self.values is not None:
            terms = [term * self.values[:, slot, None] for slot, term in enumerate(terms)]
        return jnp.zeros((rows, operand.shape[1])).at[self.owners].add(sum(terms), **_IN_BOUNDS)

    def mapped(self, function: Entrywise) -> "Runs":
        return self if self.values is None else self._replace(values=function(self.values))


class Sparse(NamedTuple):
    by_row: Runs
    # Worth building only for rows that are visited many times.
    by_column: Runs | None = None
    # A factor for each row. Binary features, normalised or not, then need no values at all.
    scale: Any = 1.0

    def times(self, coef: Array, rows: int) -> Array:
        return self.by_row.times(coef.T, rows) * self.scale

    def transposed_times(self, slopes: Array, columns: int) -> Array:
        if self.by_column is not None:
            return self.by_column.times(slopes * self.scale, columns).T
        indices, values, owners = self.by_row
        shares = values[..., None] * slopes[owners][:, None]
        return jnp.zeros((columns + 1, slopes.shape[1])).at[indices].add(shares, **_IN_BOUNDS)[1:].T

    def row_squares(self, rows: int, columns: int) -> Array:
        return self.mapped(jnp.square).times(jnp.ones((1, columns)), rows)

    def mapped(self, function: Entrywise) -> "Sparse":
        by_column = self.by_column and self.by_column.mapped(function)
        return Sparse(self.by_row.mapped(function), by_column, function(self.scale))


Dense = DenseRows | DenseColumns
Block = Dense | Sparse


def dense_block(x: np.ndarray, rows: int, *, transposed: bool) -> Dense:
    """`x` on the device, padded to `rows`."""
    x = batches.pad(np.asarray(x, np.float64), rows)
    squares = np.einsum("ij,ij->i", x, x)[:, None]
    if not transposed:
        return jax.device_put(DenseRows(x, squares))
    return jax.device_put(DenseColumns(_transpose(x), squares))


def sparse_block(x: Any, rows: int, *, resident: bool) -> Sparse:
    """`x` padded to `rows`. A resident block is placed on the device and laid out for repeated passes."""
    if not resident:
        return Sparse(Runs.of(x, _SHORT_RUN, batches.bucket, ones=False))
    firsts = np.append(x.data, 0.0)[x.indptr[:-1]]
    ones = np.array_equal(x.data, np.repeat(firsts, np.diff(x.indptr)))
    by_row, by_column = (
        Runs.of(matrix, _LONG_RUN if x.nnz > 4 * _LONG_RUN * lines else _SHORT_RUN, snug, ones=ones)
        for matrix, lines in zip((x, x.tocsc()), x.shape, strict=True)
    )
    return jax.device_put(Sparse(by_row, by_column, batches.pad(firsts, rows)[:, None] if ones else 1.0))


def snug(count: int) -> int:
    """A power of two while padding is cheap, then a multiple of a sixteenth of one."""
    size = batches.bucket(count)
    return size if size <= 8192 else -(-count // (size // 16)) * (size // 16)
