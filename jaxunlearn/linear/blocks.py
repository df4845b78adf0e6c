"""Rows on the device in padded blocks, whose few shapes keep the kernels from recompiling."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxunlearn.core import batches

# Entries summed before each scatter. Rows are short and columns long; both lengths were chosen by timing.
_ROW_RUN, _COLUMN_RUN = 12, 32
_LEAST_RUNS = 1024


class Dense(NamedTuple):
    x: Array

    def times(self, coef: Array, rows: int) -> Array:
        return self.x @ coef.T

    def transposed_times(self, slopes: Array, columns: int) -> Array:
        return slopes.T @ self.x

    def squared(self) -> "Dense":
        return Dense(self.x**2)


class Runs(NamedTuple):
    """A sparse matrix with each row cut into runs of equal length.

    XLA scatters one element at a time but fuses gathers, so summing a run first is several times quicker.
    """

    indices: Any
    values: Any
    owners: Any

    @classmethod
    def of(cls, matrix: Any, length: int, size_for: Callable[[int], int]) -> "Runs":
        sizes = np.diff(matrix.indptr)
        runs = -(-sizes // length)
        total = max(_LEAST_RUNS, size_for(int(runs.sum())))
        slots = np.arange(matrix.nnz) + np.repeat((np.cumsum(runs) - runs) * length - matrix.indptr[:-1], sizes)
        # A pass is bound by memory traffic, so narrow indices pay.
        width = matrix.shape[matrix.format == "csr"]
        indices, values = np.zeros(total * length, np.uint16 if width <= 2**16 else np.int32), np.zeros(total * length)
        indices[slots], values[slots] = matrix.indices, matrix.data
        owners = batches.pad(np.repeat(np.arange(len(sizes), dtype=np.int32), runs), total)
        return cls(indices.reshape(total, length), values.reshape(total, length), owners)

    def times(self, operand: Array, rows: int) -> Array:
        options: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
        sums = sum(
            operand.at[self.indices[:, slot]].get(**options) * self.values[:, slot, None]
            for slot in range(self.values.shape[1])
        )
        return jnp.zeros((rows, operand.shape[1])).at[self.owners].add(sums, **options)


class Sparse(NamedTuple):
    by_row: Runs
    # Worth building only for rows that are visited many times.
    by_column: Runs | None

    def times(self, coef: Array, rows: int) -> Array:
        return self.by_row.times(coef.T, rows)

    def transposed_times(self, slopes: Array, columns: int) -> Array:
        if self.by_column is not None:
            return self.by_column.times(slopes, columns).T
        indices, values, owners = self.by_row
        return jnp.zeros((columns, slopes.shape[1])).at[indices].add(values[..., None] * slopes[owners][:, None]).T

    def squared(self) -> "Sparse":
        by_row, by_column = (runs and runs._replace(values=runs.values**2) for runs in self)
        return Sparse(by_row, by_column)  # type: ignore[arg-type]


Block = Dense | Sparse


def to_block(x: Any, rows: int, *, resident: bool) -> Block:
    """`x` padded to `rows`. A resident block is placed on the device and laid out for repeated passes."""
    block: Block
    if not batches.is_sparse(x):
        block = Dense(batches.pad(np.asarray(x, np.float64), rows))
    elif resident:
        block = Sparse(Runs.of(x, _ROW_RUN, snug), Runs.of(x.tocsc(), _COLUMN_RUN, snug))
    else:
        block = Sparse(Runs.of(x, _ROW_RUN, batches.bucket), None)
    return jax.device_put(block) if resident else block


def snug(count: int) -> int:
    """A power of two while padding is cheap, then a multiple of a sixteenth of one."""
    size = batches.bucket(count)
    return size if size <= 8192 else -(-count // (size // 16)) * (size // 16)
