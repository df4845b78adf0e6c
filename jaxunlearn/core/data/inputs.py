"""The user's `x`, never changed, seen through the corrections, additions and revocations made since."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxunlearn.core.data import batches, frames, raw, tokens
from jaxunlearn.core.data.batches import Batch, Columns
from jaxunlearn.core.data.edits import Edits
from jaxunlearn.core.data.mixed import Header, Mixed, joined, matrix_header
from jaxunlearn.core.data.stream import Stream
from jaxunlearn.core.errors import InputError, RequestError

# On a CPU, JAX reads memory that starts at a multiple of this in place, and copies any other.
_ALIGNMENT = 64
_SCAN_VALUES, _SCAN_RECORDS = 1 << 22, 1 << 14
_SCAN_RAW = {"texts": 1024, "images": 32, None: 1}


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    source: Any
    count: int
    stream: Stream | None = None
    # The rows after the source's last are all in here.
    edits: Edits = dataclasses.field(default_factory=Edits)
    revoked: Columns = ()
    # Of a DataFrame, even one that is held as a matrix. Requests change its categories.
    header: Header | None = None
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
        x, header = (x, x.header) if isinstance(x, Mixed) else frames.as_columns(x)
        if isinstance(x, Mixed):
            return cls(x, batches.row_count(x), header=header)
        x = as_rows(x)
        if raw.has_files(x):
            stream = Stream(_frozen(x))
            stream.first = raw.blank("images"), {}  # the first file may be erased like any other
            return cls.streaming(stream)
        x = x if borrowed else jax.tree.map(_frozen, x)
        if any(isinstance(part, np.memmap) for part in jax.tree.leaves(x)):
            return cls.streaming(Stream(x))
        return cls(x, batches.row_count(x), header=header)

    @classmethod
    def streaming(cls, stream: Stream) -> "Inputs":
        return cls(stream.source, len(stream), stream)

    @cached_property
    def sample(self) -> Batch:
        """The first row, which shows the form, shape and dtype of them all."""
        return self._held(slice(0, min(self.count, 1))) if self.stream is None else self.stream.first[0]

    @property
    def is_mixed(self) -> bool:
        return isinstance(self.source, Mixed)

    @property
    def scan_rows(self) -> int:
        """As many rows as take a bounded amount of memory."""
        if batches.is_sparse(self.source) or self.is_mixed:
            return max(self.count, 1)
        if raw.is_raw(self.sample):
            return max(self.count, 1) if self.stream is None else _SCAN_RAW[raw.kind_of(self.sample)]
        width = sum(math.prod(part.shape[1:]) for part in jax.tree.leaves(self.sample))
        return int(np.clip(_SCAN_VALUES // max(width, 1), 1, _SCAN_VALUES if self.stream is None else _SCAN_RECORDS))

    def read(self, rows: np.ndarray | slice) -> Batch:
        if self.stream is not None:
            (batch,) = self.read_each([self.positions(rows)])
            return batch
        if not self.edits:
            return self._shown(self._held(rows))
        positions = self.positions(rows)
        return self._edited(positions, self._held(positions[~self.edits.holds(positions)]))

    def read_columns(self, rows: np.ndarray | slice, columns: Sequence[int]) -> Batch:
        """`read(rows)[:, columns]`, which of mixed rows gathers no other column."""
        if not self.is_mixed or self.header is None:
            return self.read(rows)[:, columns]
        revoked = tuple(place for place, at in enumerate(columns) if at in self.revoked)
        edits, header = self.edits.map(lambda run: run[:, columns]), tuple(self.header[at] for at in columns)
        return Inputs(self.source[:, columns], self.count, None, edits, revoked, header).read(rows)

    def read_each(self, parts: Sequence[np.ndarray]) -> Iterator[Batch]:
        """`map(read, parts)`. A corrected row is not read from its source, which need no longer hold it."""
        if self.stream is None:
            yield from map(self.read, parts)
            return
        wanted = [rows[~self.edits.holds(rows)] for rows in parts] if self.edits else parts
        for number, (stored, _) in enumerate(self.stream.read(wanted)):
            yield self._edited(parts[number], stored)

    def positions(self, rows: np.ndarray | slice) -> np.ndarray:
        return np.arange(*rows.indices(self.count)) if isinstance(rows, slice) else rows

    def scan(self) -> Iterator[Batch]:
        """Every row in order, a bounded amount at a time."""
        return (self.read(span) for span in batches.spans(self.count, self.scan_rows))

    def conform(self, rows: Batch, what: str, header: Header | None = None) -> Batch:
        """Corrected or added rows in this data's own form and dtype. Widening the dtype would alter every other row.

        Args:
            header: That of the DataFrame which they came from.
        """
        if not self.is_mixed and isinstance(rows, Mixed):
            cause = rows.obstacle() or "they are part of a DataFrame of mixed columns"
            raise RequestError(f"The data is no DataFrame, so {what} rows must be numbers, but {cause}. Pass an array.")
        if self.is_mixed and raw.is_raw(rows):
            raise RequestError(
                f"The data is a DataFrame, but the {what} rows are {raw.kind_of(rows)}. Pass a DataFrame."
            )
        if raw.is_raw(self.sample) or raw.is_raw(rows):
            rows = _in_raw_form(rows, self.sample, what)
        if tokens.are_tokens(self.sample) and tokens.are_tokens(rows):
            rows = tokens.widened(rows, tokens.width_of(self.sample))
        expected, given = batches.row_shape(self.sample), batches.row_shape(rows)
        if expected != given:
            raise RequestError(f"Each {what} row must have shape {expected}, as in the data, not {given}.")
        if raw.is_raw(rows):
            return rows
        if self.is_mixed and self.header is not None:
            if not isinstance(rows, Mixed):
                rows = Mixed.of_matrix(matrix := batches.dense(rows), header or matrix_header(matrix, None))
            return frames.conformed(rows, self.header, self.revoked)
        rows = type(self.sample)(rows) if batches.is_sparse(self.sample) else batches.dense(rows)
        return _rounded(jax.tree.map(lambda part, like: _in_dtype(part, like, what), rows, self.sample), self.header)

    def as_mixed(self, names: Sequence[str | int] | None) -> "Inputs":
        """With room for missing values, if these are a DataFrame's numbers. Their hashes stay the same."""
        if self.is_mixed or self.stream is not None or (self.header is None and names is None):
            return self
        header = self.header or matrix_header(self.source, names)
        split = partial(Mixed.of_matrix, header=header)
        return dataclasses.replace(self, source=split(self.source), edits=self.edits.map(split), header=header)

    def widened(self, width: int) -> "Inputs":
        """With room for texts of that many tokens, if these are texts in memory."""
        if self.stream is not None or not 0 < tokens.width_of(self.sample) < width:
            return self
        wider = partial(tokens.widened, width=width)
        return dataclasses.replace(self, source=jax.tree.map(_frozen, wider(self.source)), edits=self.edits.map(wider))

    def with_rows(self, positions: np.ndarray, rows: Batch) -> "Inputs":
        """With those rows replaced, or added if they follow the last."""
        count = max(self.count, int(positions.max(initial=-1)) + 1)
        header = self.header
        if isinstance(rows, Mixed) and header is not None:
            header, rows = joined(header, rows.header), rows.under(self.source.header)
        return dataclasses.replace(self, count=count, edits=self.edits.with_rows(positions, rows), header=header)

    def scan_columns(self, columns: Columns) -> Iterator[Batch]:
        """As `scan`, for just these columns, none of which is revoked yet."""
        if self.is_mixed:
            yield self.read_columns(slice(None), list(map(int, columns)))
            return
        if not batches.is_sparse(self.source):
            for batch in dataclasses.replace(self, revoked=()).scan():
                yield batches.take_columns(batch, columns)
            return
        if not self._transposed:
            self._transposed.append(self.source.tocsc())
        source = self._transposed[0][:, list(columns)].tocsr()
        yield from Inputs(source, self.count, None, self.edits.map(lambda run: run[:, list(columns)])).scan()

    def _held(self, rows: np.ndarray | slice) -> Batch:
        whole = isinstance(rows, slice) and rows.indices(self.count) == (0, self.count, 1)
        return self.source if whole else batches.take(self.source, rows)

    def _edited(self, positions: np.ndarray, batch: Batch) -> Batch:
        """The rows at those positions, from a batch of the ones that were never edited."""
        if (edited := self.edits.holds(positions)).any():
            batch = batches.interleaved([batch, self.edits.read(positions[edited])], edited)
        return self._shown(batch)

    def _shown(self, batch: Batch) -> Batch:
        return batches.zero_columns(batch.under(self.header) if self.is_mixed else batch, self.revoked)


def is_source(x: Any) -> bool:
    is_array = hasattr(x, "__array__") and not hasattr(x, "_streamed")
    if is_array or isinstance(x, Mixed | Mapping | list | tuple | str | bytes) or batches.is_sparse(x):
        return False
    return hasattr(x, "__len__") and hasattr(x, "__getitem__")


def as_rows(x: Any) -> Batch:
    """Anything but a source."""
    if not (hasattr(x, "__array__") or isinstance(x, Mapping | list | tuple) or batches.is_sparse(x)):
        raise InputError(
            "x must be an array, a SciPy sparse matrix, a dict or tuple of arrays, a list of texts or images, or a "
            f"source with __len__ and __getitem__, not {type(x).__name__}."
        )
    return batches.as_batch(x, open_files=False)


def _frozen(part: Any) -> Any:
    if isinstance(part, np.memmap):
        return part
    if raw.is_raw(part):  # a private copy already
        part.flags.writeable = False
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


def _in_raw_form(rows: Batch, like: Batch, what: str) -> Batch:
    """Images of one size may be raw or one array. All else must be of the data's kind already."""

    def holds_pixels(batch: Batch) -> bool:
        return isinstance(batch, np.ndarray) and len(batch) > 0 and all(map(raw.is_pixels, batch))

    wanted, given = (raw.kind_of(each) or "numbers" for each in (like, rows))
    if wanted == given or not batches.row_count(rows):
        return rows if wanted == given else batches.take(like, slice(0, 0))
    if wanted == "images" and holds_pixels(rows):
        return raw.batch_of(rows)
    if given == "images" and holds_pixels(like):
        if holds_pixels(rows) and {row.shape for row in rows} == {like.shape[1:]}:
            return np.stack(rows.tolist())
        raise RequestError(
            f"The data is one array of images of shape {like.shape[1:]}, so each {what} row must be an array or a PIL "
            "image of that shape. For images of any size, make the Dataset from PIL images or files."
        )
    raise RequestError(f"The data holds {wanted}, but the {what} rows are {given}. Pass {wanted}.")


def _in_dtype(rows: Any, like: Any, what: str) -> Any:
    cast = cast_like(rows, like)
    # Integer pixels run to 255, and floats are on a scale that only their owner knows.
    other_scale = like.ndim > 2 and rows.dtype == np.uint8 and like.dtype.kind not in "biu"
    if cast.dtype != like.dtype or other_scale:
        raise RequestError(
            f"The {what} rows are {rows.dtype}, and are not on the scale or within the range of the data's "
            f"{like.dtype}. Convert them to {like.dtype}, or make the whole Dataset of a dtype that holds them."
        )
    return cast


def _rounded(rows: Batch, header: Header | None) -> Batch:
    """A DataFrame's column of narrow floats may lie in a matrix of wider ones."""
    narrow = {at: each.holds for at, each in enumerate(header or ()) if each.holds in ("float16", "float32")}
    for at, dtype in narrow.items():
        if rows.dtype != dtype:
            rows[:, at] = _in_dtype(rows[:, at], np.zeros(0, dtype), "new")
    return rows


def cast_like(values: Any, like: Any) -> Any:
    """`values` in the dtype of `like`, unless that would truncate or overflow them."""
    if like.dtype.kind == "U":
        return values
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(like.dtype)
    if like.dtype.kind in "biu":
        return cast if (cast != values).sum() == 0 else values
    return values if batches.rows_where(np.isinf, cast).any() else cast
