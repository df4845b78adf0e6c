"""The model that `fit` returns, and how it is stored."""

import dataclasses
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.checkpoint import storage
from jaxunlearn.core.data.dataset import Dataset, require_dataset
from jaxunlearn.core.data.keys import among
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, StorageError, UnsupportedError, require_count
from jaxunlearn.core.history import History
from jaxunlearn.core.method import Outcome
from jaxunlearn.core.models.model import PROVENANCE, Model, Source
from jaxunlearn.sisa.checkpoints import InFolder, InMemory, copy, sound
from jaxunlearn.sisa.combine import Aggregate, Combined
from jaxunlearn.sisa.layout import Layout
from jaxunlearn.sisa.lineage import KIND, Lineage
from jaxunlearn.sisa.stages import Members
from jaxunlearn.training.stacked import failing_together, is_first, on_host, retyped, stack_mesh, untyped

_ROSTER = "roster"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ensemble(Model):
    """One model for each shard, made by `fit`. Every leaf of `params` and `state` has a leading shard axis.

    For a classifier, `logits` gives the logarithm of the mean probability, or of the share of the votes.
    """

    forward: Combined
    _lineage: Lineage | None = dataclasses.field(default=None, metadata=PROVENANCE)

    kind: ClassVar[str] = KIND
    is_network: ClassVar[bool] = False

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
        return self.forward.active

    def member(self, shard: int) -> Model:
        """One shard's own model."""
        require_count("shard", shard, least=0)
        if shard >= self.shards:
            raise InputError(f"shard must be below {self.shards}, not {shard}.")
        params, state = jax.tree.map(lambda leaf: leaf[shard], (self.params, self.state))
        history = History(revoked=self.revoked).reading(self.history.schema)
        return self._known.members.template.replace(params=params, state=state, history=history)

    def placement(self, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
        """The shard and the slice of each row, both from 0."""
        require_dataset("data", data)
        placed = self._known.layout.place(data)
        return placed.shards, placed.slices

    def predict(self, x: Any) -> Any:
        """As `Model.predict`, with ties to the lowest class. If the loss sets no known task, the mean output."""
        try:
            return super().predict(x)
        except UnsupportedError:
            return self.logits(x)  # of a loss that is not known, only the mean can have been taken

    def to_nnx(self) -> Any:
        """Raises, since an ensemble is many modules: see `member`."""
        raise UnsupportedError("An ensemble is many modules. Use ensemble.member(shard).to_nnx().")

    def alternatives(self, change: Change | None) -> str:
        return "ju.sisa.Replay(), with all the training rows"

    @property
    def _known(self) -> Lineage:
        assert self._lineage is not None
        return self._lineage

    @classmethod
    def _of(cls, lineage: Lineage, aggregate: Aggregate, active: Any, members: list[Model]) -> Self:
        template = lineage.members.template
        params, state = jax.tree.map(_stack, *((member.params, member.state) for member in members))
        forward = Combined(template.forward, aggregate, tuple(map(int, active)))
        return cls(params=params, state=state, loss=template.loss, forward=forward, _lineage=lineage)._sealed()

    def _sealed(self) -> Self:
        return self.replace(_lineage=dataclasses.replace(self._known, weights=tuple(jax.tree.leaves(self))))

    def _require_unedited(self) -> None:
        pairs = zip(jax.tree.leaves(self), self._known.weights, strict=True)
        if not all(now is then or np.array_equal(untyped(now), untyped(then)) for now, then in pairs):
            raise InputError(
                "The ensemble's weights were changed after training, so a shard may know the rows of others. "
                "Unlearn from the ensemble as it was fitted."
            )

    @property
    def folders(self) -> list[Path]:
        return self._known.folders

    def networks(self) -> list[Model]:
        on_hosts = jax.tree.map(on_host, self)
        return [on_hosts.member(shard) for shard in self.active]

    def own_rows(self, data: Dataset, earlier_size: int) -> Dataset | None:
        known = self._known
        if not (known.loaded and earlier_size in known.earlier_sizes):
            return None
        return data[among(known.layout.place(data).digests, known.roster)]

    def require_replaceable(self, *, by_recipe: bool) -> None:
        known = self._known
        with failing_together(stack_mesh(known.mesh)):
            known.require_current()
            if by_recipe and known.folders:
                raise _not_an_ensemble(known.folders[0])

    def handed_over(self, outcome: Outcome, change: Change, *, commit: bool) -> Outcome:
        known, new = self._known, outcome.model
        if not isinstance(new, Ensemble):
            if commit and known.folders:
                raise _not_an_ensemble(known.folders[0])
            return outcome
        lineage = new._known.after(known, len(change.before), [*new._known.saved_in, *known.folders])
        return dataclasses.replace(
            outcome, model=new.replace(_lineage=lineage), commit=Ensemble._commit if commit else None
        )

    def _commit(self) -> None:
        known, mesh = self._known, stack_mesh(self._known.mesh)
        with failing_together(mesh), ExitStack() as stack:
            folders = known.folders if is_first(mesh) else []
            # What an unfinished fit wrote is kept, so that it can resume.
            for folder in folders if known.ancestors is not None else ():
                stack.enter_context(InFolder(folder).undone_on_failure(known.all_names))
            if folders:
                known.require_current()  # before a folder that has gone is made again
            for folder in folders:
                storage.save(self, folder)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        self._require_unedited()
        (settings, arrays), known = storage.export_leaves(self), self._known
        settings |= dataclasses.asdict(known.layout) | {
            "late": [f"{value:016x}" for value in known.layout.late],
            "aggregate": self.forward.aggregate,
            "active": list(self.active),
            "names": known.names,
            "identity": known.identity,
            "made_with": dict(known.made_with),
            "token": known.token,
            "earlier_sizes": sorted(known.earlier_sizes),
        }
        return settings, arrays | ({_ROSTER: np.sort(known.roster)} if known.earlier_sizes else {})

    def write_parts(self, folder: Path) -> list[str]:
        known, target = self._known, InFolder(folder)
        if folder in (folders := known.folders):
            known.require_current()
        elif not folders:
            known.saved_in[:] = [folder]
        source, wanted = known.checkpoints, [name for name in known.all_names if not target.holds(name)]
        if source.folder == folder:
            # Only a trial has any that are not there yet. It may also have rebuilt one that is there but damaged.
            own = source.members if isinstance(source, InMemory) else {}
            wanted = [name for name in own if sound(target, name, known.members.template) is None]
        copy(source, target, wanted, known.members.template)
        return known.all_names

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], history: History, source: Source
    ) -> Self:
        recipe = source.like._known.members.recipe if isinstance(source.like, Ensemble) else source.recipe
        if recipe is None:
            raise StorageError(f"{source.folder} holds a SISA ensemble, which needs its code. Pass recipe= its Recipe.")
        late = tuple(int(value, 16) for value in settings["late"])
        layout = Layout(settings["shards"], settings["slices"], settings["seed"], late)
        members, names = Members.of(recipe, layout.seed), tuple(map(tuple, settings["names"]))
        lineage = Lineage(
            members,
            layout,
            names,
            InFolder(source.folder),
            settings["made_with"],
            ancestors=frozenset(),
            roster=arrays.get(_ROSTER, np.zeros(0, np.uint64)),
            earlier_sizes=frozenset(settings.get("earlier_sizes", ())),
            loaded=True,
        )
        like = cls._of(lineage, settings["aggregate"], settings["active"], [members.template] * layout.shards)
        return storage.restore_leaves(settings, arrays, like, source.folder).replace(history=history)._sealed()


def _not_an_ensemble(folder: Path) -> UnsupportedError:
    return UnsupportedError(
        f"{folder} would still open as the ensemble that saw the rows, since only an ensemble can replace it. Use "
        "ju.Retrain(lambda data, seed: ju.sisa.fit(recipe, data, ...)); or pass commit=False to ju.Retrain, and "
        "delete the folder yourself."
    )


def _stack(*leaves: Any) -> Any:
    whole = np.stack([untyped(leaf) for leaf in leaves])
    # Outside a float64 scope, JAX would narrow a 64-bit array in silence.
    return whole if whole.dtype.itemsize == 8 else retyped(jnp.asarray(whole), leaves[0])
