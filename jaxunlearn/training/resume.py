"""Checkpoints of an unfinished training run."""

import hashlib
import logging
import os

import jax

from jaxunlearn.checkpoint import atomic, storage
from jaxunlearn.checkpoint.manifest import MANIFEST
from jaxunlearn.core import shards
from jaxunlearn.core.errors import StorageError
from jaxunlearn.core.models.model import Model, precision_scope
from jaxunlearn.core.models.on_mesh import layout_of, placed
from jaxunlearn.core.processes import from_all
from jaxunlearn.training.digests import StepDigests, digest_of
from jaxunlearn.training.feed import Feed
from jaxunlearn.training.loop import Carry, Descent

log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, path: str | os.PathLike[str], model: Model, feed: Feed, steps: int, descent: Descent) -> None:
        self.folder, self.model = atomic.folder_at(path), model
        atomic.require_kind(self.folder, Model.kind)
        digest = hashlib.sha256(repr((feed.data.fingerprint, feed.seed, feed.batch_size, steps)).encode())
        for array in (feed.data.row_hashes, *jax.tree.leaves(model.params)):
            for block in shards.blocks(array):
                digest.update(block.tobytes())
        # Resuming on other rows would bring back the ones that were forgotten, so the run must be the same.
        self.run, step = digest.hexdigest(), StepDigests()(descent, model, feed)
        # What a step computes, and its first state, where an optimiser may keep settings. Empty if that cannot be told.
        with precision_scope(model), placed(model) as own:
            self.recipe = step + digest_of(descent.start(own)) if step else ""
        if (layout := layout_of(own)) and any(map(shards.spans_processes, jax.tree.leaves(model))):
            # Each process has seen only its own shards.
            self.run, self.recipe = ("".join(from_all(layout.mesh, each)) for each in (self.run, self.recipe))

    def save(self, carry: Carry, steps: int) -> None:
        storage.save(self._packed(carry, steps), self.folder)

    def resumed(self, carry: Carry) -> tuple[Carry, int]:
        """The saved carry and its step count, or `carry` and 0 if there is no checkpoint."""
        if not (self.folder / MANIFEST).exists():
            return carry, 0
        try:
            saved = storage.load(self.folder, like=self._packed(carry, 0))
        except StorageError as error:
            raise StorageError(f"This recipe cannot resume from {self.folder}. {error}") from error
        run, _, recipe = saved.state["run"].partition(" ")
        if run != self.run:
            raise StorageError(
                f"{self.folder} holds a run with other rows, initial weights, seed, epochs or batch size. "
                "Delete it or choose another folder."
            )
        if not recipe:
            # It is from release 0.1.0, or its step calls back into Python.
            log.warning("The checkpoint in %s cannot be matched to a recipe, so training starts again.", self.folder)
            return carry, 0
        if recipe != self.recipe:
            raise StorageError(
                f"{self.folder} holds a run with another optimiser, loss, network, augmentation or sharding, or with "
                "versions of JAX, Flax or optax that compute them differently. Delete it or choose another folder."
            )
        return saved.params, saved.state["steps"]

    def _packed(self, carry: Carry, steps: int) -> Model:
        state = {"run": f"{self.run} {self.recipe}", "steps": steps}
        return Model(params=carry, state=state, loss=self.model.loss, forward=self.model.forward)
