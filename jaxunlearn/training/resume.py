"""Checkpoints of an unfinished training run."""

import dataclasses
import hashlib
import os
from pathlib import Path

import jax
import numpy as np

from jaxunlearn.core import atomic, storage
from jaxunlearn.core.errors import StorageError
from jaxunlearn.core.model import Model
from jaxunlearn.training.feed import Feed
from jaxunlearn.training.loop import Carry


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    folder: Path
    model: Model
    # Resuming on other rows would bring back the ones that were forgotten, so the run must be the same.
    run: str

    @classmethod
    def of(cls, path: str | os.PathLike[str], model: Model, feed: Feed, steps: int) -> "Checkpoints":
        atomic.require_kind(folder := atomic.folder_at(path), Model._saved_as)
        data = feed.data
        digest = hashlib.sha256(repr((data._fingerprint, feed.seed, feed.batch_size, steps)).encode())
        for array in (data._table.content[data._rows], *jax.tree.leaves(model.params)):
            digest.update(np.asarray(array).tobytes())
        return cls(folder, model, digest.hexdigest())

    def save(self, carry: Carry, steps: int) -> None:
        storage.save(self._packed(carry, steps), self.folder)

    def resumed(self, carry: Carry) -> tuple[Carry, int]:
        """The saved carry and its step count, or `carry` and 0 if there is no checkpoint."""
        if not (self.folder / atomic.MANIFEST).exists():
            return carry, 0
        saved = storage.load(self.folder, like=self._packed(carry, 0))
        if saved.state["run"] != self.run:
            raise StorageError(
                f"{self.folder} holds a run with other rows, initial weights, seed, epochs or batch size. "
                "Delete it or choose another folder."
            )
        return saved.params, saved.state["steps"]

    def _packed(self, carry: Carry, steps: int) -> Model:
        state = {"run": self.run, "steps": steps}
        return Model(params=carry, state=state, loss=self.model.loss, _forward=self.model._forward)
