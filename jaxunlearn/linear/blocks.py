"""Rows on the device in padded blocks, whose few shapes keep the kernels from recompiling.

A pass over sparse rows is bound by memory traffic, so their layout stores as few bytes as it can.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxunlearn.core.data import batches

# Entries summed before each scatter. Rows are short and columns long; both lengths were chosen by timing.
_ROW_RUN, _COLUMN_RUN = 12, 32
_LEAST_RUNS = 1024
_IN_BOUNDS: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}

# It must keep 0 and 1 and respect products, as the square and the absolute value do.
Entrywise = Callable[[Array], Array]


class Dense(NamedTuple):
    x: Array

    def times(self, coef: Array, rows: int) -> Array:
        return self.x @ coef.T

    def transposed_times(self, slopes: Array, columns: int) -> Array:
        return slopes.T @ self.x

    def mapped(self, function: Entrywise) -> "Dense":
        return Dense(function(self.x))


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
        operand = jax.lax.optimization_barrier(jnp.pad(operand, ((1, 0), (0, 0))))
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

    def mapped(self, function: Entrywise) -> "Sparse":
        by_column = self.by_column and self.by_column.mapped(function)
        return Sparse(self.by_row.mapped(function), by_column, function(self.scale))


Block = Dense | Sparse


def to_block(x: Any, rows: int, *, resident: bool) -> Block:
    """`x` padded to `rows`. A resident block is placed on the device and laid out for repeated passes."""
    if not batches.is_sparse(x):
        block = Dense(batches.pad(np.asarray(x, np.float64), rows))
        return jax.device_put(block) if resident else block
    if not resident:
        return Sparse(Runs.of(x, _ROW_RUN, batches.bucket, ones=False))
    firsts = np.append(x.data, 0.0)[x.indptr[:-1]]
    ones = np.array_equal(x.data, np.repeat(firsts, np.diff(x.indptr)))
    by_row, by_column = Runs.of(x, _ROW_RUN, snug, ones=ones), Runs.of(x.tocsc(), _COLUMN_RUN, snug, ones=ones)
    return jax.device_put(Sparse(by_row, by_column, batches.pad(firsts, rows)[:, None] if ones else 1.0))


def snug(count: int) -> int:
    """A power of two while padding is cheap, then a multiple of a sixteenth of one."""
    size = batches.bucket(count)
    return size if size <= 8192 else -(-count // (size // 16)) * (size // 16)
