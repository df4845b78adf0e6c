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
from jaxunlearn.core.models.model import Model

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class InMemory:
    """
    Attributes:
        beneath: For a trial, where the checkpoints are that it did not change.
    """

    members: dict[str, Model] = dataclasses.field(default_factory=dict)
    beneath: "InFolder | None" = None

    @property
    def folder(self) -> Path | None:
        return None if self.beneath is None else self.beneath.folder

    def holds(self, name: str) -> bool:
        """Whether `read` may succeed."""
        return name in self.members or (self.beneath is not None and self.beneath.holds(name))

    def read(self, name: str, like: Model) -> Model:
        """Raise `StorageError`, naming the cause, if it is lost or damaged."""
        if name in self.members:
            return self.members[name]
        if self.beneath is None:
            raise StorageError(f"The checkpoint {name} is not in memory.")
        return self.beneath.read(name, like)

    def write(self, name: str, member: Model) -> None:
        self.members[name] = member

    def branch(self, names: Iterable[str], *, trial: bool) -> "InMemory":
        return InMemory({name: self.members[name] for name in names if name in self.members}, self.beneath)


@dataclasses.dataclass(frozen=True)
class InFolder:
    """Each is a checkpoint of its own, as `ju.save` writes. Only a commit erases any."""

    folder: Path

    def path(self, name: str) -> Path:
        return self.folder / atomic.PARTS / name

    def holds(self, name: str) -> bool:
        return (self.path(name) / MANIFEST).exists()

    def read(self, name: str, like: Model) -> Model:
        return storage.load(self.path(name), like=like)

    def write(self, name: str, member: Model) -> None:
        with atomic.locked(self.folder):
            # Whatever is there was found wanting, and may be too damaged to be recognised as ours.
            shutil.rmtree(self.path(name), ignore_errors=True)
            storage.save(member, self.path(name))

    def branch(self, names: Iterable[str], *, trial: bool) -> "Checkpoints":
        """Those of a later ensemble, which has these names. A trial's writes nothing to disk."""
        return InMemory(beneath=self) if trial else self

    @contextlib.contextmanager
    def undone_on_failure(self, names: Iterable[str]) -> Iterator[None]:
        """If the block fails, erase those of these that the folder's ensemble does not use."""
        try:
            yield
        except BaseException:
            if used := glance(self.folder).get("parts"):
                for name in set(names).difference(used):
                    shutil.rmtree(self.path(name), ignore_errors=True)
            raise


Checkpoints = InMemory | InFolder


def sound(checkpoints: Checkpoints, name: str, like: Model) -> Model | None:
    """The checkpoint, unless it is lost or damaged."""
    try:
        return checkpoints.read(name, like)
    except StorageError:
        return None


def copy(source: Checkpoints, target: Checkpoints, names: Iterable[str], like: Model) -> None:
    """Copy those that can be read. The ensemble is whole without the rest, and a replay rebuilds what it needs."""
    for name in names:
        try:
            member = source.read(name, like)
        except StorageError as error:
            log.warning("A stage's checkpoint is left out, and will be rebuilt when a request needs it. %s", error)
        else:
            target.write(name, member)
