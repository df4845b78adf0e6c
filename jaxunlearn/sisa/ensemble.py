"""The model that `fit` returns, and how it is stored."""

import dataclasses
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxunlearn.core import atomic, storage
from jaxunlearn.core.dataset import Dataset, require_dataset
from jaxunlearn.core.errors import InputError, StorageError, UnsupportedError, require_count
from jaxunlearn.core.method import Method
from jaxunlearn.core.model import History, Model, Source
from jaxunlearn.core.request import Change
from jaxunlearn.sisa.checkpoints import Checkpoints, InFolder, copy
from jaxunlearn.sisa.combine import Aggregate, Combined
from jaxunlearn.sisa.layout import Layout, Names, name_of
from jaxunlearn.sisa.stages import Members
from jaxunlearn.training.lanes import retyped, untyped


@dataclasses.dataclass(frozen=True, eq=False)
class Lineage:
    """All that a replay needs besides the rows.

    Attributes:
        made_with: The recipe's "fingerprint", "epochs" and "batch_size", and the "setup" that decides the bits: the
            libraries and the device.
        weights: The ensemble's leaves as training left them.
        ancestors: The ensembles that this one may replace in its folder; None for any.
    """

    members: Members
    layout: Layout
    names: Names
    checkpoints: Checkpoints
    made_with: Mapping[str, Any]
    ancestors: frozenset[str] | None
    mesh: Mesh | None = None
    weights: tuple[Any, ...] = ()

    @property
    def identity(self) -> str:
        return name_of(*(own[-1] for own in self.names))

    @property
    def all_names(self) -> list[str]:
        return list(chain.from_iterable(self.names))

    def require_current(self) -> None:
        """Going on from an ensemble that the folder has left behind would bring forgotten rows back."""
        folder = self.checkpoints.folder
        if folder is None or self.ancestors is None:
            return
        if not folder.is_dir():
            raise StorageError(
                f"The ensemble's folder {folder} is gone. If it was moved, load it from where it is now."
            )
        manifest = atomic.glance(folder)
        if manifest and manifest.get("settings", {}).get("identity") not in self.ancestors | {self.identity}:
            raise StorageError(
                f"{folder} has been committed to since this ensemble was made, and may have forgotten rows that this "
                "one still knows. Load it with ju.load(folder, recipe=recipe), and make the request again."
            )


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ensemble(Model):
    """One model for each shard, made by `fit`. Every leaf of `params` and `state` has a leading shard axis.

    For a classifier, `logits` gives the logarithm of the mean probability, or of the share of the votes.
    """

    _forward: Combined
    _lineage: Lineage | None = None

    _saved_as: ClassVar[str] = "sisa"
    _is_network: ClassVar[bool] = False

    @property
    def shards(self) -> int:
        """How many shards there are, empty ones included."""
        return self._known.layout.shards

    @property
    def slices(self) -> int:
        """How many slices each shard has."""
        return self._known.layout.slices

    @property
    def active(self) -> tuple[int, ...]:
        """The shards that have rows, and so take part in predictions."""
        return self._forward.active

    def member(self, shard: int) -> Model:
        """One shard's own model."""
        require_count("shard", shard, least=0)
        if shard >= self.shards:
            raise InputError(f"shard must be below {self.shards}, not {shard}.")
        params, state = jax.tree.map(lambda leaf: leaf[shard], (self.params, self.state))
        history = History(revoked=self.revoked, schema=self._history.schema)
        return self._known.members.template.replace(params=params, state=state, _history=history)

    def placement(self, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
        """The shard and the slice of each row, both from 0."""
        require_dataset("data", data)
        placed = self._known.layout.place(data)
        return placed.shards, placed.slices

    def predict(self, x: Any) -> Any:
        """The class, the lowest of those that tie; or, for a regression, the mean output."""
        return self.logits(x) if self._forward.aggregate == "mean" else super().predict(x)

    def to_nnx(self) -> Any:
        """Raises, since an ensemble is many modules: see `member`."""
        raise UnsupportedError("An ensemble is many modules. Use ensemble.member(shard).to_nnx().")

    def default_method(self, change: Change | None = None) -> Method:
        """`Replay()`."""
        from jaxunlearn.sisa.replay import Replay

        return Replay()

    def _alternatives(self, change: Change | None) -> str:
        return "ju.sisa.Replay(), with all the training rows"

    @property
    def _known(self) -> Lineage:
        assert self._lineage is not None
        return self._lineage

    def _anonymous(self) -> Self:
        return super()._anonymous().replace(_lineage=None)

    @classmethod
    def _of(cls, lineage: Lineage, aggregate: Aggregate, active: Any, members: list[Model]) -> Self:
        template = lineage.members.template
        params, state = jax.tree.map(_stack, *((member.params, member.state) for member in members))
        forward = Combined(template._forward, aggregate, tuple(map(int, active)))
        return cls(params=params, state=state, loss=template.loss, _forward=forward, _lineage=lineage)._sealed()

    def _sealed(self) -> Self:
        return self.replace(_lineage=dataclasses.replace(self._known, weights=tuple(jax.tree.leaves(self))))

    def _require_unedited(self) -> None:
        pairs = zip(jax.tree.leaves(self), self._known.weights, strict=True)
        if not all(now is then or np.array_equal(untyped(now), untyped(then)) for now, then in pairs):
            raise InputError(
                "The ensemble's weights were changed after training, so a shard may know the rows of others. "
                "Unlearn from the ensemble as it was fitted."
            )

    def _export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        self._require_unedited()
        (settings, arrays), known = storage.export_leaves(self), self._known
        settings |= dataclasses.asdict(known.layout) | {
            "late": [f"{value:016x}" for value in known.layout.late],
            "aggregate": self._forward.aggregate,
            "active": list(self.active),
            "names": known.names,
            "identity": known.identity,
            "made_with": dict(known.made_with),
        }
        return settings, arrays

    def _write_parts(self, folder: Path) -> list[str]:
        known = self._known
        if known.checkpoints.folder == folder:
            known.require_current()
        else:
            target = InFolder(folder)
            wanted = [name for name in known.all_names if not target.holds(name)]
            copy(known.checkpoints, target, wanted, known.members.template)
        return known.all_names

    @classmethod
    def _restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], history: History, source: Source
    ) -> Self:
        recipe = source.like._known.members.recipe if isinstance(source.like, Ensemble) else source.recipe
        if recipe is None:
            raise StorageError(f"{source.folder} holds a SISA ensemble, which needs its code. Pass recipe= its Recipe.")
        late = tuple(int(value, 16) for value in settings["late"])
        layout = Layout(settings["shards"], settings["slices"], settings["seed"], late)
        members, names = Members.of(recipe, layout.seed), tuple(map(tuple, settings["names"]))
        lineage = Lineage(members, layout, names, InFolder(source.folder), settings["made_with"], frozenset())
        like = cls._of(lineage, settings["aggregate"], settings["active"], [members.template] * layout.shards)
        return storage.restore_leaves(settings, arrays, like, source.folder).replace(_history=history)._sealed()


def _stack(*leaves: Any) -> Any:
    whole = np.stack([untyped(leaf) for leaf in leaves])
    # Outside a float64 scope, JAX would narrow a 64-bit array in silence.
    return whole if whole.dtype.itemsize == 8 else retyped(jnp.asarray(whole), leaves[0])
