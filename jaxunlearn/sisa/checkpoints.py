"""The weights of a shard after each stage, by name: in memory, or in a folder."""

import contextlib
import dataclasses
import logging
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxunlearn.checkpoint import atomic, storage
from jaxunlearn.checkpoint.manifest import MANIFEST, glance
from jaxunlearn.core.errors import StorageError
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.model import Model

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """In the folder each is a checkpoint of its own, as `ju.save` writes. Only a commit erases any.

    None has a copy of a frozen base or of a reader, which come from the recipe.

    Attributes:
        memory: Those that are held here: all if there is no folder, and a trial's own. None if they go to the folder.
    """

    folder: Path | None
    memory: dict[str, Model] | None = None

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
            wanted = [name for name in self.memory or () if target.sound(name, like) is None]
        else:
            wanted = [name for name in names if not target.holds(name)]
        for name in wanted:
            try:
                member = self.read(name, like)
            except StorageError as error:
                log.warning("A stage's checkpoint is left out, and will be rebuilt when a request needs it. %s", error)
            else:
                target.write(name, member)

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


def _bare(member: Model) -> Model:
    return Model(params=member.params, state=frozen.hollow(member.state), loss=member.loss, forward=member.forward)
