"""The user's `x`, never changed, seen through the corrections and revocations made since."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch, Columns
from jaxunlearn.core.data.keys import among
from jaxunlearn.core.data.stream import Stream
from jaxunlearn.core.errors import InputError, RequestError

# On a CPU, JAX reads memory that starts at a multiple of this in place, and copies any other.
_ALIGNMENT = 64
_SCAN_VALUES, _SCAN_RECORDS = 1 << 22, 1 << 14


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    source: Any
    count: int
    stream: Stream | None = None
    replaced: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.intp))
    replacements: Batch = None
    revoked: Columns = ()
    # Shared by every edited copy: a sparse source by columns, built at the first revocation.
    _transposed: list[Any] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, x: Any, *, borrowed: bool = False, **reading: Any) -> "Inputs":
        """Rows in memory are copied if anyone could change them, unless they are `borrowed` for a single call.

        Args:
            reading: For a source, the keywords of `Stream`.
        """
        if is_source(x):
            return cls.streaming(Stream(x, **reading))
        x = as_rows(x)
        x = x if borrowed else jax.tree.map(_frozen, x)
        if any(isinstance(part, np.memmap) for part in jax.tree.leaves(x)):
            return cls.streaming(Stream(x))
        return cls(x, batches.row_count(x))

    @classmethod
    def streaming(cls, stream: Stream) -> "Inputs":
        return cls(stream.source, len(stream), stream)

    @cached_property
    def sample(self) -> Batch:
        """The first row, which shows the form, shape and dtype of them all."""
        return self._held(slice(0, min(self.count, 1))) if self.stream is None else self.stream.first[0]

    @property
    def scan_rows(self) -> int:
        """As many rows as take a bounded amount of memory."""
        if batches.is_sparse(self.source):
            return max(self.count, 1)
        width = sum(math.prod(part.shape[1:]) for part in jax.tree.leaves(self.sample))
        return int(np.clip(_SCAN_VALUES // max(width, 1), 1, _SCAN_VALUES if self.stream is None else _SCAN_RECORDS))

    def read(self, rows: np.ndarray | slice) -> Batch:
        if self.stream is not None:
            (batch,) = self.read_each([self.positions(rows)])
            return batch
        if not len(self.replaced):
            return batches.zero_columns(self._held(rows), self.revoked)
        positions = self.positions(rows)
        return self._edited(positions, self._held(positions[~among(positions, self.replaced)]))

    def read_each(self, parts: Sequence[np.ndarray]) -> Iterator[Batch]:
        """`map(read, parts)`. A corrected row is not read from its source, which need no longer hold it."""
        if self.stream is None:
            yield from map(self.read, parts)
            return
        wanted = [rows[~among(rows, self.replaced)] for rows in parts] if len(self.replaced) else parts
        for number, (stored, _) in enumerate(self.stream.read(wanted)):
            yield self._edited(parts[number], stored)

    def positions(self, rows: np.ndarray | slice) -> np.ndarray:
        return np.arange(*rows.indices(self.count)) if isinstance(rows, slice) else rows

    def scan(self) -> Iterator[Batch]:
        """Every row in order, a bounded amount at a time."""
        return (self.read(span) for span in batches.spans(self.count, self.scan_rows))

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
                yield batches.take_columns(batch, columns)
            return
        if not self._transposed:
            self._transposed.append(self.source.tocsc())
        source = self._transposed[0][:, list(columns)].tocsr()
        replacements = self.replacements[:, list(columns)] if len(self.replaced) else None
        yield from Inputs(source, self.count, None, self.replaced, replacements).scan()

    def _held(self, rows: np.ndarray | slice) -> Batch:
        whole = isinstance(rows, slice) and rows.indices(self.count) == (0, self.count, 1)
        return self.source if whole else batches.take(self.source, rows)

    def _edited(self, positions: np.ndarray, batch: Batch) -> Batch:
        """The rows at those positions, from a batch of the ones that were never corrected."""
        if (corrected := among(positions, self.replaced)).any():
            newer = batches.take(self.replacements, self.replaced.searchsorted(positions[corrected]))
            order = corrected.argsort(kind="stable").argsort()
            batch = batches.take(batches.concatenate([batch, newer]), order)
        return batches.zero_columns(batch, self.revoked)


def is_source(x: Any) -> bool:
    is_array = hasattr(x, "__array__") and not hasattr(x, "_streamed")
    if is_array or isinstance(x, Mapping | list | tuple | str | bytes) or batches.is_sparse(x):
        return False
    return hasattr(x, "__len__") and hasattr(x, "__getitem__")


def as_rows(x: Any) -> Batch:
    """Anything but a source."""
    if not (hasattr(x, "__array__") or isinstance(x, Mapping | list | tuple) or batches.is_sparse(x)):
        raise InputError(
            "x must be an array, a SciPy sparse matrix, a dict or tuple of arrays, or a source with __len__ and "
            f"__getitem__, not {type(x).__name__}."
        )
    return batches.as_batch(x)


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
