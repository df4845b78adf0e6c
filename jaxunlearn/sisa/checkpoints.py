"""The weights of a shard after each stage, by name: in memory, or in a folder."""

import dataclasses
import logging
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

import jax

from jaxunlearn.core import atomic, storage
from jaxunlearn.core.errors import StorageError
from jaxunlearn.core.model import Model

log = logging.getLogger(__name__)


class Checkpoints(Protocol):
    @property
    def folder(self) -> Path | None: ...

    def holds(self, name: str) -> bool:
        """Whether `read` may succeed."""

    def read(self, name: str, like: Model) -> Model:
        """Raise `StorageError`, naming the cause, if it is lost or damaged."""

    def write(self, name: str, member: Model) -> None: ...

    def branch(self, names: Iterable[str]) -> "Checkpoints":
        """Those of a later ensemble, which has these names. What is written there does not disturb this one."""


@dataclasses.dataclass(frozen=True)
class InMemory:
    members: dict[str, Model] = dataclasses.field(default_factory=dict)
    folder: None = None

    def holds(self, name: str) -> bool:
        return name in self.members

    def read(self, name: str, like: Model) -> Model:
        if name not in self.members:
            raise StorageError(f"The checkpoint {name} is not in memory.")
        return self.members[name]

    def write(self, name: str, member: Model) -> None:
        self.members[name] = member

    def branch(self, names: Iterable[str]) -> "InMemory":
        return InMemory({name: self.members[name] for name in names if name in self.members})


@dataclasses.dataclass(frozen=True)
class InFolder:
    """Each is a checkpoint of its own, as `ju.save` writes. Only a commit erases any."""

    folder: Path

    def path(self, name: str) -> Path:
        return self.folder / atomic.PARTS / name

    def holds(self, name: str) -> bool:
        return (self.path(name) / atomic.MANIFEST).exists()

    def read(self, name: str, like: Model) -> Model:
        return storage.load(self.path(name), like=like)

    def write(self, name: str, member: Model) -> None:
        if jax.process_index() == 0:
            # Whatever is there was found wanting, and may be too damaged to be recognised as ours.
            shutil.rmtree(self.path(name), ignore_errors=True)
            storage.save(member, self.path(name))

    def branch(self, names: Iterable[str]) -> "InFolder":
        return self


def copy(source: Checkpoints, target: Checkpoints, names: Iterable[str], like: Model) -> None:
    """Copy those that can be read. The ensemble is whole without the rest, and a replay rebuilds what it needs."""
    for name in names:
        try:
            member = source.read(name, like)
        except StorageError as error:
            log.warning("A stage's checkpoint is left out, and will be rebuilt when a request needs it. %s", error)
        else:
            target.write(name, member)
