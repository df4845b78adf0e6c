"""Rows that stay outside memory, in a memory map or a user's source, and are read as they are needed."""

import contextlib
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np

from jaxunlearn.core.data import batches, raw, records
from jaxunlearn.core.data.access import Access, access_of
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.records import Fields, Read, RecordError
from jaxunlearn.core.errors import InputError, SourceError, listed, require_choice, require_count

_GRAIN_THREADS, _MOST_THREADS = 4, 256
_MOST_ROWS = 2**40
# The images of a source that are looked at to see whether their sizes differ.
_SIZES_COMPARED = 8
# By the source's identity, since several Datasets may share one.
_turns: "WeakValueDictionary[int, Any]" = WeakValueDictionary()


class Stream:
    """A table's rows in a source. All views and edited copies of the table share it.

    Attributes:
        fields: The entries of each record that are not inputs.
        positions: Where in the source each row is, if the table has only some of its records.
        ids: The rows' ids, for messages, once the table has them.
    """

    def __init__(
        self,
        source: Any,
        *,
        batched: bool | None = None,
        threads: int | None = None,
        fields: Fields = (),
    ) -> None:
        require_choice("batched", batched, (None, True, False))
        if threads is not None:
            require_count("threads", threads, least=0, most=_MOST_THREADS)
        self.source, self.fields = source, fields
        self.positions: np.ndarray | None = None
        self.is_array = isinstance(source, dict | tuple | np.ndarray)
        self.length = batches.row_count(source) if self.is_array else len(source)
        if self.length > _MOST_ROWS:
            raise InputError(f"The source has {self.length:,} rows. Pass it without .repeat(): a Recipe has epochs.")
        self.ids: np.ndarray | None = None
        self._batched, self._threads = batched, threads
        self._turn = _turns.setdefault(id(source), threading.RLock())

    def __len__(self) -> int:
        return self.length if self.positions is None else len(self.positions)

    @cached_property
    def access(self) -> Access:
        if self.is_array or self._batched or hasattr(self.source, "_streamed") or not len(self):
            return "batches"
        if self._batched is not None or self._is_grain:
            return "records"
        with self._turn:
            return access_of(
                type(self.source).__name__,
                lambda rows: self._batch(rows)[0],
                lambda rows: self._records(rows, None)[0],
                np.array([0, len(self) - 1]),
            )

    @cached_property
    def first(self) -> Read:
        """The first row, which shows the form of them all. A loaded Dataset sets this, and need not read it."""
        rows = np.arange(min(len(self), 1))
        with self._turn:
            x, named = self._alone(rows)
            return (raw.batch_of(x) if self._sizes_differ(x) else x), named

    def read(self, parts: Sequence[np.ndarray]) -> Generator[Read, None, None]:
        """The rows at each of those sets of positions in turn. Records are read while the caller works."""
        like, empty = self.first, batches.take(self.first, slice(0, 0))
        if self.access == "batches":
            yield from (self._named_batch(rows, like[0]) if len(rows) else empty for rows in parts)
            return
        threads, stopped = self._thread_count(), threading.Event()
        blocks = [np.array_split(rows, min(len(rows), max(threads, 1))) if len(rows) else [] for rows in parts]

        def block(rows: np.ndarray) -> Read | None:
            with self._turn if threads <= 1 else contextlib.nullcontext():
                return None if stopped.is_set() else self._records(rows, like)

        with contextlib.closing(_ahead(block, [each for own in blocks for each in own], threads)) as done:
            try:
                for own in blocks:
                    pieces = list(islice(done, len(own))) or [empty]
                    yield pieces[0] if len(pieces) == 1 else batches.concatenate(pieces)
            finally:
                stopped.set()

    def _alone(self, rows: np.ndarray) -> Read:
        return self._named_batch(rows, None) if self.access == "batches" else self._records(rows, None)

    def _sizes_differ(self, first: Batch) -> bool:
        """If none of these few images differs, the source is an array, and a later one that does is refused."""
        if self.is_array or raw.is_raw(first) or not (isinstance(first, np.ndarray) and len(first)):
            return False
        others = np.unique(np.linspace(0, len(self) - 1, _SIZES_COMPARED).astype(np.intp))[1:]
        for row in others if raw.is_pixels(first[0]) else ():
            with contextlib.suppress(SourceError):  # it may have been erased, and is refused if it is needed
                other, _ = self._alone(np.array([row]))
                if isinstance(other, np.ndarray) and other.dtype == first.dtype and other.shape != first.shape:
                    return True
        return False

    def located(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.positions is None else self.positions[rows]

    @property
    def _is_grain(self) -> bool:
        # Whoever holds a MapDataset has imported Grain already.
        return isinstance(self.source, getattr(sys.modules.get("grain"), "MapDataset", ()))

    def _thread_count(self) -> int:
        """Only Grain's sources promise to be safe in several threads. One that takes arrays expects the caller's."""
        if self._threads is not None:
            return self._threads
        return _GRAIN_THREADS if self._is_grain else 0 if self.access == "either" else 1

    def _records(self, rows: np.ndarray, like: Read | None) -> Read:
        taken = 0

        def record_at(position: int) -> Any:
            nonlocal taken
            taken += 1
            try:
                return self.source[position]
            except Exception as error:
                raise RecordError(self._failure(error)) from error

        try:
            return records.stacked(record_at, self.located(rows).tolist(), self.fields, like)
        except RecordError as error:
            raise SourceError(f"{self._name(rows[taken - 1])} {error}") from error.__cause__

    def _named_batch(self, rows: np.ndarray, like: Batch) -> Read:
        """A batch that fails is read again in halves, to find the row."""
        try:
            return self._batch(rows, like)
        except RecordError as error:
            fault, suspects = error, rows
        while len(suspects) > 1:
            for half in np.array_split(suspects, 2):
                try:
                    self._batch(half, like)
                except RecordError as error:
                    fault, suspects = error, half
                    break
            else:
                break
        if len(suspects) == 1:
            raise SourceError(f"{self._name(suspects[0])} {fault}") from fault.__cause__
        where = listed(self.located(suspects))
        raise SourceError(f"The source's batch for the positions [{where}] {fault}") from fault.__cause__

    def _batch(self, rows: np.ndarray, like: Batch = None) -> Read:
        try:
            if self.is_array:
                # Gathered and not sliced, so that what was read cannot change with the file.
                answer = batches.take(jax.tree.map(np.asarray, self.source), self.located(rows))
            else:
                answer = self.source[self.located(rows)]
        except Exception as error:
            raise RecordError(self._failure(error)) from error
        x, named = records.separated(answer, self.fields)
        try:
            x = records.as_like(batches.as_batch(x), like)
        except InputError as error:
            raise RecordError(f"is not valid: {error}") from error
        if (count := batches.row_count(x)) != len(rows):
            raise RecordError(f"came as {count:,} rows, not {len(rows):,}. Return one row for each position.")
        if like is not None and raw.is_raw(x) and not raw.is_raw(like):
            raise RecordError("holds texts or images of several sizes, unlike the other rows. Make all alike.")
        if like is not None and (shape := batches.row_shape(x)) != (usual := batches.row_shape(like)):
            raise RecordError(f"has shape {shape}, but the other rows have {usual}. Restore it, or make all alike.")
        return x, {key: records.as_field(values, key) for key, values in named.items()}

    def _failure(self, error: Exception) -> str:
        in_thread = threading.current_thread().name.startswith("grain")
        return (
            f"cannot be read: the source raised {type(error).__name__}: {str(error).rstrip('.')}. Mend the source, "
            "and call again."
        ) + " If it only works in the thread that made it, pass threads=0." * in_thread

    def _name(self, row: int) -> str:
        name = f"Record {self.located(np.array([row]))[0]} of the source"
        return name if self.ids is None else f"{name}, the row with id {listed(self.ids[row : row + 1])},"


def _ahead(read: Callable[[np.ndarray], Any], blocks: list[np.ndarray], threads: int) -> Generator[Any, None, None]:
    """`map(read, blocks)`, with two blocks under way for each thread."""
    if not threads or len(blocks) < 2:
        yield from map(read, blocks)
        return
    import grain

    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    reads = grain.MapDataset.range(len(blocks)).map(lambda number: read(blocks[number]))
    with contextlib.closing(iter(reads.to_iter_dataset(options, allow_nones=True))) as results:
        yield from results
