"""The user's `x`, never changed, seen through the corrections and revocations made since."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch, Columns
from jaxunlearn.core.data.keys import among
from jaxunlearn.core.errors import InputError, RequestError

# On a CPU, JAX reads memory that starts at a multiple of this in place, and copies any other.
_ALIGNMENT = 64
_SCAN_VALUES = 1 << 22


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    source: Any
    count: int
    streamed: bool
    replaced: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.intp))
    replacements: Batch = None
    revoked: Columns = ()
    # Shared by every edited copy: a sparse source by columns, built at the first revocation.
    _transposed: list[Any] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, x: Any, *, borrowed: bool = False) -> "Inputs":
        """Rows in memory are copied if anyone could change them, unless they are `borrowed` for a single call."""
        is_array = hasattr(x, "__array__") and not hasattr(x, "_streamed")
        if is_array or isinstance(x, Mapping | list | tuple) or batches.is_sparse(x):
            x = batches.as_batch(x)
            streamed = any(isinstance(part, np.memmap) for part in jax.tree.leaves(x))
            return cls(x if borrowed else jax.tree.map(_frozen, x), batches.row_count(x), streamed)
        if isinstance(x, str | bytes) or not (hasattr(x, "__len__") and hasattr(x, "__getitem__")):
            raise InputError(
                "x must be an array, a SciPy sparse matrix, a dict or tuple of arrays, or a source with __len__ and a "
                f"batched __getitem__, not {type(x).__name__}."
            )
        return cls(x, len(x), streamed=True)

    @cached_property
    def sample(self) -> Batch:
        """The first row, which shows the form, shape and dtype of them all."""
        return self._stored(slice(0, min(self.count, 1)))

    def read(self, rows: np.ndarray | slice) -> Batch:
        batch = self._stored(rows)
        if len(self.replaced):
            positions = np.arange(*rows.indices(self.count)) if isinstance(rows, slice) else rows
            edited = among(positions, self.replaced)
            newer = batches.take(self.replacements, self.replaced.searchsorted(positions[edited]))
            order = np.arange(len(positions))
            order[edited] = len(positions) + np.arange(edited.sum())
            batch = batches.take(batches.concatenate([batch, newer]), order)
        return batches.zero_columns(batch, self.revoked)

    def scan(self) -> Iterator[Batch]:
        """Every row in order, a bounded amount at a time."""
        if batches.is_sparse(self.source):
            step = max(self.count, 1)
        else:
            width = sum(math.prod(part.shape[1:]) for part in jax.tree.leaves(self.sample))
            step = max(1, _SCAN_VALUES // max(width, 1))
        return (self.read(span) for span in batches.spans(self.count, step))

    def conform(self, rows: Batch) -> Batch:
        """Corrected rows in this data's own form and dtype. Widening the dtype would alter every other row."""
        expected, given = batches.row_shape(self.sample), batches.row_shape(rows)
        if expected != given:
            raise RequestError(f"Each corrected row must have shape {expected}, as in the data, not {given}.")
        rows = type(self.sample)(rows) if batches.is_sparse(self.sample) else batches.dense(rows)
        return jax.tree.map(_in_dtype, rows, self.sample)

    def replace_rows(self, positions: np.ndarray, rows: Batch) -> "Inputs":
        if len(self.replaced):
            positions = np.concatenate([positions, self.replaced])
            rows = batches.concatenate([rows, self.replacements])
        replaced, newest = np.unique(positions, return_index=True)
        return dataclasses.replace(self, replaced=replaced, replacements=batches.take(rows, newest))

    def scan_columns(self, columns: Columns) -> Iterator[Batch]:
        """As `scan`, for just these columns, none of which is revoked yet."""
        if not batches.is_sparse(self.source):
            for batch in dataclasses.replace(self, revoked=()).scan():
                yield {key: batch[key] for key in columns} if batches.is_several(batch) else batch[:, list(columns)]
            return
        if not self._transposed:
            self._transposed.append(self.source.tocsc())
        source = self._transposed[0][:, list(columns)].tocsr()
        replacements = self.replacements[:, list(columns)] if len(self.replaced) else None
        yield from Inputs(source, self.count, False, self.replaced, replacements).scan()

    def _stored(self, rows: np.ndarray | slice) -> Batch:
        if not self.streamed:
            whole = isinstance(rows, slice) and rows.indices(self.count) == (0, self.count, 1)
            return self.source if whole else batches.take(self.source, rows)
        positions = np.arange(*rows.indices(self.count)) if isinstance(rows, slice) else rows
        if isinstance(self.source, dict | tuple | np.ndarray):
            # Gathered and not sliced, so that what was read cannot change with the file.
            return batches.take(jax.tree.map(np.asarray, self.source), positions)
        if self.count and not len(positions):
            return batches.take(self.sample, slice(0, 0))
        try:
            returned = self.source[positions]
        except TypeError as error:
            name = type(self.source).__name__
            raise InputError(f"A source's __getitem__ must take an array of positions; {name} said: {error}") from error
        batch = batches.as_batch(returned)
        if batches.row_count(batch) != len(positions):
            raise InputError(f"Asked for {len(positions)} rows, the source returned {batches.row_count(batch)}.")
        return batch


def _frozen(part: Any) -> Any:
    if isinstance(part, np.memmap):
        return part
    if batches.is_sparse(part):
        arrays = [own if _is_fixed(own) else own.copy() for own in (part.data, part.indices, part.indptr)]
        for own in arrays:
            own.flags.writeable = False
        return type(part)(tuple(arrays), shape=part.shape)
    if _is_fixed(part):
        return part
    memory = np.empty(part.nbytes + _ALIGNMENT, np.uint8)
    copy = np.ndarray(part.shape, part.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    copy[...] = part
    copy.flags.writeable = memory.flags.writeable = False
    return copy


def _is_fixed(owner: Any) -> bool:
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        owner = owner.base
    return owner is None or isinstance(owner, bytes)


def _in_dtype(rows: Any, like: Any) -> Any:
    cast = cast_like(rows, like)
    # Integer pixels run to 255, and floats are on a scale that only their owner knows.
    other_scale = like.ndim > 2 and rows.dtype == np.uint8 and like.dtype.kind not in "biu"
    if cast.dtype != like.dtype or other_scale:
        raise RequestError(
            f"The corrected rows are {rows.dtype}, and are not on the scale or within the range of the data's "
            f"{like.dtype}. Convert them to {like.dtype}, or make the whole Dataset of a dtype that holds them."
        )
    return cast


def cast_like(values: Any, like: Any) -> Any:
    """`values` in the dtype of `like`, unless that would truncate or overflow them."""
    if like.dtype.kind == "U":
        return values
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(like.dtype)
    if like.dtype.kind in "biu":
        return cast if (cast != values).sum() == 0 else values
    return values if batches.rows_where(np.isinf, cast).any() else cast
