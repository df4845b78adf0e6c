"""Finding a person's shard from the inputs alone, the same way on the host and under `jit`.

It is a hash and not a list, so it holds nothing of anyone. Stored ensembles depend on it, so the constants are fixed.
"""

import dataclasses
import hashlib
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset, sample_of
from jaxunlearn.core.data.hashing import scrambled
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.models.losses import is_single

# JAX narrows floats to 32 bits, which hold every whole number up to here.
_LARGEST_FLOAT = 2**24
_SCAN_ROWS = 4096


@dataclasses.dataclass(frozen=True)
class Route:
    """
    Attributes:
        column: Where x has the person's number: a position in a matrix or a tuple, or a key of a dict.
    """

    column: int | str
    shards: int
    seed: int

    def __call__(self, x: Batch) -> Any:
        """The shard of each row."""
        self._require_column(x)
        return self._shards(column_of(x, self.column))

    def place(self, data: Dataset) -> np.ndarray:
        """The same for a Dataset. Later views of it read only the rows whose values have changed."""
        table, selection, _, prepared = data.view
        route, hashes, shards = prepared.get(__name__, (None, None, None))
        if route != self or len(shards) != table.count:
            hashes, shards = np.zeros(table.count, np.uint64), np.full(table.count, -1)
        if (stale := (shards[selection.rows] < 0) | (hashes[selection.rows] != data.row_hashes)).any():
            rows, at, hashes, shards = data[stale], selection.positions[stale], hashes.copy(), shards.copy()
            hashes[at], shards[at] = rows.row_hashes, self._read(rows)
            prepared[__name__] = self, hashes, shards
        return shards[selection.rows].copy()

    def _read(self, data: Dataset) -> np.ndarray:
        """Training rows must have numbers that reach the device unchanged."""
        self._require_column(sample_of(data))
        people = read_column(data, self.column)
        if jnp.issubdtype(people.dtype, jnp.floating):
            values = people.astype(np.float64)
            if (wrong := (values % 1 != 0) | (np.abs(values) > _LARGEST_FLOAT)).any():
                raise InputError(
                    f"Column {self.column!r} of x is the route, so it must hold each person's number, but the rows "
                    f"with ids {listed(data.ids[wrong])} have {listed(values[wrong])}. Use integers, or whole floats "
                    f"up to {_LARGEST_FLOAT:,}."
                )
        return self._shards(people)

    def _require_column(self, x: Batch) -> None:
        if self.column not in columns_of(x):
            raise InputError(
                f"The ensemble routes by column {self.column!r} of x, which rows of shape {batches.row_shape(x)} do "
                "not have. Pass rows like those of its fit."
            )

    def _shards(self, people: Any) -> Any:
        # Only the low 32 bits, as JAX may drop the others.
        bits = people.astype(np.int32).astype(np.uint32)
        for salt in np.frombuffer(hashlib.sha256(f"sisa route {self.seed}".encode()).digest()[:8], "<u4"):
            bits = scrambled(bits + salt)
            bits = bits ^ bits >> 16
        return (bits % np.uint32(self.shards)).astype(np.int32)


def columns_of(x: Batch) -> list[Any]:
    """The columns of a matrix, or the arrays of several, that have one value a row. A vector is its own column 0."""
    if batches.is_several(x):
        return [key for key, part in batches.parts_of(x).items() if is_single(part.shape[1:])]
    return list(range(x.shape[1] if x.ndim == 2 else x.ndim == 1 and x.dtype != object))


def column_of(x: Batch, column: Any) -> Any:
    if batches.is_several(x):
        return x[column].reshape(-1)
    return x if x.ndim == 1 else batches.dense(x[:, column : column + 1]).reshape(-1)


def read_column(data: Dataset, column: Any) -> np.ndarray:
    # Copies, or each would keep its whole batch in memory.
    return np.concatenate([column_of(batch, column).copy() for _, batch in data.chunks(_SCAN_ROWS)])


def checked_column(route: Any, data: Dataset) -> int | str:
    """The user's `route`, with a column's name turned into its position."""
    known, names = columns_of(sample_of(data)), data.schema.x or ()
    valid = isinstance(route, str | int | np.integer) and not isinstance(route, bool)
    meant = {at for at, name in enumerate(names) if name == route} if valid else set()
    if len(meant := meant | {column for column in known if valid and column == route}) > 1:
        raise InputError(f"route={route!r} could mean the columns at {listed(sorted(meant))}. Give them text names.")
    if not meant:
        raise InputError(
            f"route must name the column or array of x that has the person's number, one a row, not {route!r}. "
            f"x has {listed(names or known, 20) or 'none such'}."
        )
    return meant.pop()
