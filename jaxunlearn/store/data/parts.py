"""A store's sealed files. One is written once, and serves every later version that lists it."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self, TypeVar

from jaxunlearn.checkpoint import atomic
from jaxunlearn.checkpoint.manifest import checked_bytes

_MOST_THREADS = 8

_T = TypeVar("_T")
_U = TypeVar("_U")


class Part:
    """Its hash is never taken from the disk, so a later receipt cannot vouch for a file that was damaged.

    Attributes:
        folder: The one that it lies in; None if it is yet to be written.
    """

    def __init__(self, name: str, digest: str, folder: Path | None, content: bytes | None = None) -> None:
        self.name, self.digest, self.folder, self._content = name, digest, folder, content

    @classmethod
    def new(cls, content: bytes, ending: str) -> Self:
        return cls(atomic.sealed_name(ending), hashlib.sha256(content).hexdigest(), None, content)

    @property
    def path(self) -> Path:
        assert self.folder is not None
        return self.folder / self.name

    def read(self) -> bytes:
        if self._content is None:
            self._content = checked_bytes(self.path, self.digest)
        return self._content


class Files(Mapping[str, bytes]):
    """Parts by the names that a learner gave them. Each is read when it is asked for."""

    def __init__(self, parts: dict[str, Part]) -> None:
        self.parts = parts

    def __getitem__(self, name: str) -> bytes:
        return self.parts[name].read()

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)

    def replaced(self, contents: Mapping[str, bytes]) -> "Files":
        """Those contents, in the present parts where they are unchanged."""
        new = {name: Part.new(content, name.rpartition(".")[2]) for name, content in contents.items()}
        same = {name: old for name, old in self.parts.items() if name in new and new[name].digest == old.digest}
        return Files(new | same)


def side_by_side(work: Callable[[_T], _U], items: Iterable[_T]) -> list[_U]:
    """On a thread for each core. Reading, hashing and Arrow's kernels all let other threads run."""
    items, cores = list(items), len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if (threads := min(cores or 1, len(items), _MOST_THREADS)) < 2:
        return list(map(work, items))
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
