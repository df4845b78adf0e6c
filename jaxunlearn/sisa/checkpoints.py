"""The weights of a shard after each stage, and a joint head's cache, by name: in memory, or in a folder."""

import contextlib
import dataclasses
import hashlib
import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxunlearn.checkpoint import atomic, storage
from jaxunlearn.checkpoint.manifest import MANIFEST, glance
from jaxunlearn.core.data.batches import spans
from jaxunlearn.core.errors import StorageError
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.model import Model

log = logging.getLogger(__name__)

_WRITTEN_TOGETHER = 16


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """In the folder each is a checkpoint of its own, as `ju.save` writes. Only a commit erases any.

    None has a copy of a frozen base or of a reader, which come from the recipe. An array of the cache is a file of its
    bare bytes.

    Attributes:
        memory: Those that are held here: all if there is no folder, and a trial's own. None if they go to the folder.
    """

    folder: Path | None
    memory: dict[str, Any] | None = None

    def holds(self, name: str) -> bool:
        """Whether `read` may succeed."""
        stored = self.folder is not None and (self._path(name) / MANIFEST).exists()
        return stored or name in (self.memory or ())

    def read(self, name: str, like: Model) -> Model:
        """Raise `StorageError`, naming the cause, if it is lost or damaged."""
        if self.memory and name in self.memory:
            return self.memory[name]
        own = storage.load(self._path(name), like=_bare(like))
        return like.replace(params=own.params, state=frozen.filled(own.state, frozen.parts(like.state)))

    def sound(self, name: str, like: Model) -> Model | None:
        """The checkpoint, unless it is lost or damaged."""
        try:
            return self.read(name, like)
        except StorageError:
            return None

    def write(self, name: str, member: Model) -> None:
        if self.memory is not None:
            self.memory[name] = member
            return
        path = self._path(name)
        with atomic.locked(path.parents[1]):
            # Whatever is there was found wanting, and may be too damaged to be recognised as ours.
            shutil.rmtree(path, ignore_errors=True)
            storage.save(_bare(member), path)

    def copy_to(self, folder: Path, names: Iterable[str], like: Model) -> None:
        """Copy those that can be read. The ensemble is whole without the rest, and a replay rebuilds what it needs."""
        target = Checkpoints(folder)
        if self.folder == folder:
            # Only a trial has any that are not there yet. It may also have rebuilt one that is there but damaged.
            wanted = [name for name in names if name in (self.memory or ()) and target.sound(name, like) is None]
        else:
            wanted = [name for name in names if not target.holds(name)]
        for name in wanted:
            try:
                member = self.read(name, like)
            except StorageError as error:
                log.warning("A stage's checkpoint is left out, and will be rebuilt when a request needs it. %s", error)
            else:
                target.write(name, member)

    def read_bytes(self, name: str) -> np.ndarray:
        """Those of an array that `write_bytes` named so. Raise `StorageError` if they are lost or damaged."""
        if self.memory and name in self.memory:
            return self.memory[name]
        if (found := self.stored_bytes(name)) is None or name_of_bytes(found) != name:
            raise StorageError(f"{self._file(name)} is {'missing or unreadable' if found is None else 'damaged'}.")
        return found

    def stored_bytes(self, name: str) -> np.ndarray | None:
        """Whatever goes by that name, unchecked."""
        if self.memory and name in self.memory:
            return self.memory[name]
        try:
            return np.fromfile(self._file(name), np.uint8)
        except (OSError, StorageError):
            return None

    def write_bytes(self, arrays: Sequence[np.ndarray]) -> list[str]:
        """Keep the arrays, and return their names. They are not flushed, since they can be checked and made again."""
        flat = [array.reshape(-1).view(np.uint8) for array in arrays]
        names = list(map(name_of_bytes, flat))
        if self.memory is not None:
            self.memory.update(zip(names, flat, strict=True))
            return names
        assert self.folder is not None
        with atomic.locked(self.folder), self.undone_on_failure(names):
            for name, content in zip(names, flat, strict=True):
                if (stored := self.stored_bytes(name)) is None or not np.array_equal(stored, content):
                    self._path(name).mkdir(parents=True, exist_ok=True)
                    self._file(name).write_bytes(content.data)
        return names

    def copy_bytes_to(self, folder: Path, names: Iterable[str]) -> None:
        """As `copy_to`. A request makes the cache again if any of it is missing."""
        target = Checkpoints(folder)
        if self.folder == folder:
            wanted = [name for name in names if name in (self.memory or ())]
        else:
            # What a kill left may be cut short, so only those that the folder's ensemble uses count as there.
            used = set(glance(folder).get("parts", ()))
            wanted = [name for name in names if name not in used or not (folder / atomic.PARTS / name).exists()]
        for span in spans(len(wanted), _WRITTEN_TOGETHER):
            found = map(self.stored_bytes, wanted[span])
            target.write_bytes([content for content in found if content is not None])

    def branch(self, names: Iterable[str], *, trial: bool) -> "Checkpoints":
        """Those of a later ensemble, which has these names. A trial's writes nothing to disk."""
        if self.memory is None:
            return Checkpoints(self.folder, {}) if trial else self
        return Checkpoints(self.folder, {name: self.memory[name] for name in names if name in self.memory})

    @contextlib.contextmanager
    def undone_on_failure(self, names: Iterable[str]) -> Iterator[None]:
        """If the block fails, erase those of these that went to the folder and that its ensemble does not use."""
        try:
            yield
        except BaseException:
            if self.folder and self.memory is None and (used := glance(self.folder).get("parts")):
                for name in set(names).difference(used):
                    shutil.rmtree(self._path(name), ignore_errors=True)
            raise

    def _path(self, name: str) -> Path:
        if self.folder is None:
            raise StorageError(f"The checkpoint {name} is not in memory.")
        return self.folder / atomic.PARTS / name

    def _file(self, name: str) -> Path:
        # Under a name that a commit knows as ours, so that it erases even what a kill has left half written.
        return self._path(name) / f"arrays-{name[:16]}"


def name_of_bytes(array: np.ndarray) -> str:
    return hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()[:32]


def _bare(member: Model) -> Model:
    return Model(params=member.params, state=frozen.hollow(member.state), loss=member.loss, forward=member.forward)
