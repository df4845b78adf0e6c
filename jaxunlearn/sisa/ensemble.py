"""The model that `fit` returns, and how it is stored."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.checkpoint import storage
from jaxunlearn.core.data.batches import Batch, is_traced
from jaxunlearn.core.data.dataset import Dataset, require_dataset
from jaxunlearn.core.data.keys import among
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, UnsupportedError, require_count
from jaxunlearn.core.history import History
from jaxunlearn.core.method import Outcome
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.leaves import export_leaves
from jaxunlearn.core.models.model import Model, Source, aligned_rows
from jaxunlearn.core.models.pytree import PROVENANCE
from jaxunlearn.core.processes import failing_together, is_first
from jaxunlearn.sisa.checkpoints import Checkpoints
from jaxunlearn.sisa.combine import TRAINED_AS_ONE, Combination, Combined, is_active
from jaxunlearn.sisa.joint.cache import Cache
from jaxunlearn.sisa.joint.features import Head
from jaxunlearn.sisa.layout import Layout
from jaxunlearn.sisa.lineage import KIND, Lineage
from jaxunlearn.sisa.loading import restored
from jaxunlearn.sisa.profiles import routing_of
from jaxunlearn.training.digests import fixed_digest
from jaxunlearn.training.placement import untyped

_ROSTER, _PROFILES = "roster", "profiles"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ensemble(Model):
    """One model for each shard, made by `fit`. Every leaf of `params` and `state` has a leading shard axis.

    For a classifier, `logits` gives the logarithm of the mean probability, or of the share of the votes.
    `state` has the shards' own under "members", and under "empty" a 1 for each shard without rows. The
    frozen base of LoRA adapters is there just once, without that axis. A joint head is under "head", and its bias has
    no such axis either.

    An ensemble of scikit-learn estimators has `classes` and predicts labels. Its `params` hold only their digests.

    An ensemble of a language model's adapters is a language model too, with `generate` and `tokenizer`. Each prompt
    goes to the one shard whose rows, as counted under "profiles", it is most like.
    """

    forward: Combined
    _member_structure: Any
    lineage: Lineage | None = dataclasses.field(default=None, metadata=PROVENANCE)

    kind: ClassVar[str] = KIND
    is_network: ClassVar[bool] = False

    @property
    def shards(self) -> int:
        """How many shards there are, empty ones included."""
        return len(self.state["empty"])

    @property
    def slices(self) -> int:
        """How many slices each shard has."""
        return lineage_of(self).layout.slices

    @property
    def route(self) -> int | str | None:
        """The position or key in x of the number that chooses each row's shard; None if all the shards answer."""
        return None if self.forward.route is None else self.forward.route.column

    @property
    def active(self) -> tuple[int, ...]:
        """The shards that have rows, and so take part in predictions."""
        if is_traced(self.state):
            raise UnsupportedError('Inside jit, which shards have rows is an array. Use ensemble.state["empty"].')
        return tuple(np.flatnonzero(is_active(np.asarray(self.state["empty"]))).tolist())

    def member(self, shard: int) -> Model:
        """One shard's own model."""
        require_count("shard", shard, least=0)
        if shard >= self.shards:
            raise InputError(f"shard must be below {self.shards}, not {shard}.")
        leaves = jax.tree.leaves(frozen.map_others(lambda leaf: leaf[shard], (self.params, self.state["members"])))
        # A language model's member may become the base of another fit, which must know what it can have seen.
        seen = self.history.tunings if self.is_language else ()
        history = History(revoked=self.revoked, earlier=seen).reading(self.history.schema)
        return jax.tree.unflatten(self._member_structure, leaves).replace(history=history)

    def placement(self, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
        """The shard and the slice of each row, both from 0."""
        require_dataset("data", data)
        placed = lineage_of(self).layout.place(aligned_rows(self, data))
        return placed.shards, placed.slices

    def predict(self, x: Any) -> Any:
        """As `Model.predict`, with ties to the lowest class. If the loss sets no known task, the mean output."""
        try:
            return super().predict(x)
        except UnsupportedError:
            return self.logits(x)  # of a loss that is not known, only the mean can have been taken

    def to_sklearn(self) -> Any:
        """If its shards are scikit-learn estimators, one fitted estimator that predicts as the ensemble does."""
        raise UnsupportedError("These shards are networks. Only an ensemble of estimators can become an estimator.")

    def to_nnx(self) -> Any:
        """Raises, since an ensemble is many modules: see `member`."""
        raise UnsupportedError("An ensemble is many modules. Use ensemble.member(shard).to_nnx().")

    def to_equinox(self) -> Any:
        """Raises, since an ensemble is many modules: see `member`."""
        raise UnsupportedError("An ensemble is many modules. Use ensemble.member(shard).to_equinox().")

    def alternatives(self, change: Change | None) -> str:
        return "ju.sisa.Replay(), with all the training rows"

    def own_rows(self, data: Dataset, earlier_size: int) -> Dataset | None:
        lineage = lineage_of(self)
        if not (lineage.loaded and earlier_size in lineage.earlier_sizes):
            return None
        return data[among(lineage.layout.place(data).digests, lineage.roster)]

    def replaced_by(self, retrain: Callable[[], Outcome], change: Change, *, commit: bool, by_recipe: bool) -> Outcome:
        old = lineage_of(self)
        if commit:
            with failing_together(old.mesh):
                old.require_current()
                if by_recipe:
                    _require_no_folder(old)
        if not isinstance(new := (outcome := retrain()).model, Ensemble):
            if commit:
                _require_no_folder(old)
            return outcome
        lineage = lineage_of(new).after(old, len(change.before), [*lineage_of(new).saved_in, *old.folders])
        return dataclasses.replace(outcome, model=new.replace(lineage=lineage), commit=write if commit else None)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        require_unedited(self)
        known, own = lineage_of(self), self.replace(state=frozen.hollow(self.state["members"]))
        settings, arrays = export_leaves(own)
        settings |= {"fixed": fixed} if (fixed := fixed_digest(self)) else {}
        settings |= dataclasses.asdict(known.layout) | {
            "late": [f"{value:016x}" for value in known.layout.late],
            # A release that knows no routes, or no joint head, must fail to open it, and not take the mean.
            _combination_key(known.layout, "head" in self.state): self.forward.aggregate,
            "active": list(self.active),
            "names": known.names,
            "identity": known.identity,
            "made_with": dict(known.made_with),
            "token": known.token,
            "earlier_sizes": sorted(known.earlier_sizes),
        }
        if "head" in self.state:
            settings["cache"] = known.cache and dataclasses.asdict(known.cache)
            arrays |= {f"head.{name}": np.asarray(array) for name, array in self.state["head"]._asdict().items()}
        if _PROFILES in self.state:
            arrays[_PROFILES] = np.asarray(self.state[_PROFILES])
        return settings, arrays | ({_ROSTER: np.sort(known.roster)} if known.earlier_sizes else {})

    def write_parts(self, folder: Path) -> list[str]:
        known = lineage_of(self)
        known.claim(folder)
        known.checkpoints.copy_to(folder, known.stage_names, known.members.template)
        known.checkpoints.copy_bytes_to(folder, known.cache_names)
        return known.all_names

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], history: History, source: Source
    ) -> Self:
        late = tuple(int(value, 16) for value in settings["late"])
        layout = Layout(settings["shards"], settings["slices"], settings["seed"], late, settings.get("route"))
        like = lineage_of(source.like).members if isinstance(source.like, Ensemble) else source.like
        members, whole = restored(settings, arrays, history, source, like)
        lineage = Lineage(
            members,
            layout,
            tuple(map(tuple, settings["names"])),
            Checkpoints(source.folder),
            settings["made_with"],
            ancestors=frozenset(),
            roster=arrays.get(_ROSTER, np.zeros(0, np.uint64)),
            earlier_sizes=frozenset(settings.get("earlier_sizes", ())),
            loaded=True,
            cache=Cache.from_json(settings["cache"]) if settings.get("cache") else None,
        )
        head = Head(*(arrays[f"head.{name}"] for name in Head._fields)) if "joint" in settings else None
        combination = settings[_combination_key(layout, head is not None)]
        ensemble = ensemble_of(lineage, combination, settings["active"], whole, head, arrays.get(_PROFILES))
        return cast(Self, ensemble.replace(history=history))


class RoutedEnsemble(Ensemble):
    """Its shards' family makes one model of them, which answers in its place and lends it its other members."""

    is_language: ClassVar[bool] = True

    @cached_property
    def joined(self) -> Any:
        members, profiles = {shard: self.member(shard) for shard in self.active}, np.asarray(self.state[_PROFILES])
        routing = routing_of(members[self.active[0]])
        assert routing is not None
        return routing.joined(members, {shard: profiles[shard] for shard in members})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "joined":
            raise AttributeError(name)
        return getattr(self.joined, name)

    def logits(self, x: Any) -> Any:
        return self.joined.logits(x)

    def predict(self, x: Any) -> Any:
        return self.joined.predict(x)

    def packer(self, data: Dataset, batch_size: int) -> NoReturn:
        raise UnsupportedError(TRAINED_AS_ONE)

    def targets(self, data: Dataset) -> Any:
        return self.joined.targets(data)

    def class_labels(self, data: Dataset) -> np.ndarray | None:
        return self.joined.class_labels(data)

    def check_inputs(self, batch: Batch) -> None:
        self.joined.check_inputs(batch)

    def chunk_scores(self, batch: Batch, targets: np.ndarray, size: int) -> tuple[Any, Any]:
        return self.joined.chunk_scores(batch, targets, size)


def ensemble_of(
    lineage: Lineage, aggregate: Combination, active: Any, stack: Model, head: Head | None, profiles: np.ndarray | None
) -> Ensemble:
    template = lineage.members.template
    # A leaf, so that a request that empties a shard keeps the tree's structure; a float, to allow arithmetic on trees.
    empty = jnp.asarray(np.isin(np.arange(lineage.layout.shards), active, invert=True).astype(np.float32))
    state = {"members": stack.state, "empty": empty} | ({"head": jax.tree.map(jnp.asarray, head)} if head else {})
    state |= {} if profiles is None else {_PROFILES: jnp.asarray(profiles)}
    return (Ensemble if profiles is None else RoutedEnsemble)(
        params=stack.params,
        state=state,
        loss=template.loss,
        forward=Combined(template.forward, aggregate, lineage.layout.router),
        reader=template.reader,
        _member_structure=jax.tree.structure(template),
        lineage=dataclasses.replace(lineage, weights=tuple(jax.tree.leaves((stack.params, state)))),
    )


def lineage_of(ensemble: Ensemble) -> Lineage:
    if ensemble.lineage is None:
        raise UnsupportedError(
            "An ensemble that is inside jit, grad or vmap, or came out of one, predicts but does not know its rows "
            "or its checkpoints. Use the one from ju.sisa.fit, ju.unlearn or ju.load."
        )
    return ensemble.lineage


def require_unedited(ensemble: Ensemble) -> None:
    pairs = zip(jax.tree.leaves(ensemble), lineage_of(ensemble).weights, strict=True)
    if not all(now is then or np.array_equal(untyped(now), untyped(then)) for now, then in pairs):
        raise InputError(
            "The ensemble's weights were changed after training, so a shard may know the rows of others. "
            "Unlearn from the ensemble as it was fitted."
        )


def write(ensemble: Ensemble) -> None:
    """Replace the ensemble in each of its folders."""
    known = lineage_of(ensemble)
    with failing_together(known.mesh), ExitStack() as stack:
        folders = known.folders if is_first(known.mesh) else []
        # What an unfinished fit wrote is kept, so that it can resume.
        for folder in folders if known.ancestors is not None else ():
            stack.enter_context(Checkpoints(folder).undone_on_failure(known.all_names))
        if folders:
            known.require_current()  # before a folder that has gone is made again
        for folder in folders:
            storage.save(ensemble, folder)


def _combination_key(layout: Layout, joint: bool) -> str:
    return "joint" if joint else "routed" if layout.router else "aggregate"


def _require_no_folder(lineage: Lineage) -> None:
    for folder in lineage.folders:
        raise UnsupportedError(
            f"{folder} would still open as the ensemble that saw the rows, since only an ensemble can replace it. Use "
            "ju.Retrain(lambda data, seed: ju.sisa.fit(recipe, data, ...)); or pass commit=False to ju.Retrain, and "
            "delete the folder yourself."
        )
