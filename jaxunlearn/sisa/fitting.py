"""Fitting an ensemble, and making its state on disk final."""

import dataclasses
import logging
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias, get_args, runtime_checkable

import jax
import numpy as np
from jax.sharding import Mesh

from jaxunlearn.checkpoint import atomic, storage
from jaxunlearn.checkpoint.manifest import glance
from jaxunlearn.core import scratch
from jaxunlearn.core.data.dataset import Dataset, as_whole, require_dataset
from jaxunlearn.core.data.keys import as_keys
from jaxunlearn.core.errors import InputError, StorageError, listed, require_choice
from jaxunlearn.core.limits import require_memory
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.losses import cross_entropy
from jaxunlearn.core.models.model import Model, precision_scope
from jaxunlearn.core.models.scoring import is_classifier
from jaxunlearn.core.processes import failing_together
from jaxunlearn.sisa.checkpoints import Checkpoints
from jaxunlearn.sisa.combine import Aggregate, Combination, stack_of
from jaxunlearn.sisa.ensemble import Ensemble, ensemble_of, lineage_of, write
from jaxunlearn.sisa.estimators.fitting import fitted
from jaxunlearn.sisa.estimators.template import Template
from jaxunlearn.sisa.joint.fitting import Joint, require_joinable
from jaxunlearn.sisa.joint.tiles import features_digest
from jaxunlearn.sisa.layout import Layout, Placed, name_of, require_stages
from jaxunlearn.sisa.lineage import ESTIMATORS, KIND, Lineage, require_present
from jaxunlearn.sisa.loop_checks import require_sound, typical
from jaxunlearn.sisa.loops import Function, Loop
from jaxunlearn.sisa.personal import personal_column
from jaxunlearn.sisa.profiles import profiles_of, routing_of
from jaxunlearn.sisa.routing import checked_column
from jaxunlearn.sisa.stages import Members, Trainer
from jaxunlearn.sisa.verification import lengths, setup
from jaxunlearn.training.digests import digest_of
from jaxunlearn.training.placement import stack_mesh, untyped
from jaxunlearn.training.recipe import Recipe, require_fillable

log = logging.getLogger(__name__)

_Fitted: TypeAlias = tuple[Lineage, Combination, dict[int, Model]]
# How shards like this model are combined. It raises if they cannot be, so it is asked before they are trained.
_Vet: TypeAlias = Callable[[Model], Combination]


@runtime_checkable
class Estimator(Protocol):
    def fit(self, x: Any, y: Any, /) -> Any: ...


def fit(
    recipe: Recipe | Function | Estimator,
    data: Dataset,
    *,
    shards: int,
    slices: int = 1,
    seed: int = 0,
    mesh: Mesh | None = None,
    checkpoints: str | os.PathLike[str] | Checkpoints | None = None,
    late: Any = None,
    aggregate: Aggregate | None = None,
    head: Literal["joint"] | None = None,
    route: int | str | None = None,
    progress: bool = False,
) -> Ensemble:
    """Train one model on each shard of the rows, adding a slice at each stage and keeping a checkpoint after it.

    A row's shard and slice come from a hash of its subject or, if the data has none, of its id. Each stage starts a
    fresh optimiser, and runs 2 · epochs / (slices + 1) epochs, at least one.

    If the recipe builds `ju.lm.with_lora(base, ...)`, the shards are adapters on that one base, and each prompt goes to
    the one whose rows it is most like. Such a fit takes no `aggregate`, `head` or `route`.

    Args:
        recipe: A `Recipe`, or your own loop as a function `(data, seed) -> Model`. That is called with each shard's
            rows, and a few times more to check it. It takes no `slices`, `late` or `mesh`, and its fit does not resume.
            Or a scikit-learn classifier, regressor, pipeline or search, which is cloned and seeded for each shard. That
            takes no `head` or `route` either.
        shards: A request retrains only the shards that it touches. More are quicker, and less accurate.
        slices: It retrains only from the first slice that it touches.
        mesh: Train a shard on each of these devices at once. They may belong to several processes.
        checkpoints: A folder for the ensemble and its checkpoints, which are otherwise kept in memory. A fit that
            was interrupted resumes from it. Reopen it with `ju.load(folder, recipe=recipe)`.
        late: The subjects or, if the data has none, the ids that are likely to ask. They go in the last slice.
        aggregate: "probability" (the default for a classifier) or "vote"; or "mean" of the outputs.
        head: "joint" fits one closed-form head for a classifier, on all rows over every shard's last hidden layer, in
            place of `aggregate`. It is far more accurate, and keeps a byte for each row and feature.
        route: For a model with weights for each person, the column or array of x that has the person's number, by
            position or name. That number then decides the shard, and that shard alone predicts for the person.
            Unless `aggregate` is set, the default is the column that names the subject in every row, if the model
            looks up weights by it.
        progress: Show a progress bar on standard error.
    """
    _require_settings(recipe, data, slices, mesh, late)
    require_stages(shards, slices)
    data = _all_rows(recipe, data)
    require_choice("head", head, (None, "joint"))
    layout = _with_late(Layout(shards, slices, seed), data, late)
    store = _checkpoints(scratch.unless_afresh(checkpoints), ESTIMATORS if isinstance(recipe, Estimator) else KIND)
    commits = not _is_spared(store.folder)
    store = store if commits else store.branch((), trial=scratch.is_trial())
    with failing_together(mesh):
        _require_replaceable(store.folder if commits else None, data)
    if isinstance(recipe, Estimator):
        if head is not None or route is not None:
            raise InputError(f"{'head' if head else 'route'} is for networks, not for an estimator. Leave it out.")
        template = Template.of(recipe, aggregate)
        return _finished(fitted(template, layout.place(data), store, progress=progress), data, commits)
    if route is not None:
        route = checked_column(route, data)
    elif aggregate is None and layout.shards > 1:
        route = personal_column(data, lambda: _some_member(recipe, layout.place(data)))
    if head is not None:
        require_joinable(layout.shards, aggregate, route)
    placed = dataclasses.replace(layout, route=route).place(data).pruned()
    joint: Joint | None = None

    def combination_for(member: Model) -> Combination:
        nonlocal joint
        if routing_of(member) is not None:
            _require_routable(member, placed, aggregate=aggregate, head=head, route=route)
            return "profiles"
        if head is None:
            return _aggregate(aggregate, member, data)
        joint = Joint.of(member, placed, in_memory=store.memory is not None)
        return head

    if isinstance(recipe, Recipe):
        lineage, combination, last = _by_recipe(recipe, placed, store, combination_for, mesh, progress)
    else:
        lineage, combination, last = _by_trainer(recipe, placed, store, combination_for, progress)
    members, weights = [last[shard] for shard in range(layout.shards)], None
    if joint is not None:
        weights, cache, _ = joint.fit(members, store.write_bytes, mesh, None, progress=progress)
        made_with = {**lineage.made_with, "features": features_digest(lineage.members.template, data)}
        lineage = dataclasses.replace(lineage, cache=cache, made_with=made_with)
    profiles = profiles_of(lineage.members.template, placed)
    ensemble = ensemble_of(lineage, combination, placed.active, stack_of(members), weights, profiles)
    return _finished(ensemble, data, commits)


def commit(ensemble: Ensemble) -> None:
    """Make the outcome of a trial final: `ensemble` replaces the one in its folder, whose checkpoints are erased.

    Other requests have done this already. Its folder is the one that it was fitted in, loaded from or first saved in.
    One that was never on disk has nothing to erase: the result of a request holds no checkpoint that saw the rows.
    """
    if not isinstance(ensemble, Ensemble):
        raise InputError(f"commit takes an Ensemble, not {type(ensemble).__name__}. Of a Result, pass .model.")
    with failing_together(lineage_of(ensemble).mesh):
        for folder in lineage_of(ensemble).saved_in:
            require_present(folder)
    write(ensemble)


def _finished(ensemble: Ensemble, data: Dataset, commits: bool) -> Ensemble:
    ensemble = ensemble.trained_on(data)
    if commits:
        write(ensemble)
    return ensemble.replace(lineage=dataclasses.replace(lineage_of(ensemble), ancestors=frozenset()))


def _by_recipe(
    recipe: Recipe, placed: Placed, store: Checkpoints, combination_for: _Vet, mesh: Mesh | None, progress: bool
) -> _Fitted:
    data, layout = placed.data, placed.layout
    members = Members.of(recipe, layout.seed)
    _require_room(members.template, layout.shards * (layout.slices + 2 if store.memory is not None else 2))
    aggregate = combination_for(members.template)
    members = dataclasses.replace(members.vetted(data), pin=members.fingerprint(data))
    made_with: dict[str, Any] = {"fingerprint": members.pin, "setup": setup(mesh), **lengths(recipe)}
    if not members.pin and mesh is not None and mesh.is_multi_process:
        raise InputError("Across processes, a recipe's training step cannot call back into Python.")
    # A recipe that cannot be fingerprinted must not meet the checkpoints of another.
    unique = members.pin or secrets.token_hex(16)
    start = name_of(unique, *made_with.values(), layout.shards, layout.slices, layout.seed, digest_of(members.template))
    names = placed.names([name_of(start, shard) for shard in range(layout.shards)])
    made_with["probe"] = members.probe(data)
    last, _ = Trainer(members, placed, mesh).catch_up(range(layout.shards), names, store, progress=progress)
    lineage = Lineage(members, layout, names, store, made_with, ancestors=None, roster=placed.digests, mesh=mesh)
    return lineage, aggregate, last


def _by_trainer(
    trainer: Function, placed: Placed, store: Checkpoints, combination_for: _Vet, progress: bool
) -> _Fitted:
    # One shard comes first, so that what is wrong shows before the others are paid for.
    shards, shard = range(placed.layout.shards), typical(placed, placed.active.tolist())
    loop, first = Loop.begun(trainer, placed, shard)
    _require_room(first, 2 * len(shards))
    aggregate = combination_for(first)
    unread = require_sound(loop, placed, shard, first)
    last = loop.members(placed, [other for other in shards if other != shard], progress=progress) | {shard: first}
    names = placed.names([secrets.token_hex(16) for _ in shards])
    made_with = {"form": loop.form, "setup": setup(None), "unread": unread}
    return Lineage(loop, placed.layout, names, store, made_with, ancestors=None, roster=placed.digests), aggregate, last


def _some_member(recipe: Recipe | Function, placed: Placed) -> Model:
    if isinstance(recipe, Recipe):
        return Members.of(recipe, placed.layout.seed).template
    return Loop.begun(recipe, placed, typical(placed, placed.active.tolist()))[1]


def _require_settings(recipe: object, data: Dataset, slices: int, mesh: Mesh | None, late: Any) -> None:
    if not (isinstance(recipe, Recipe | Estimator) or callable(recipe)):
        raise InputError(
            "recipe must be a scikit-learn estimator, a ju.Recipe or a function (data, seed) -> Model, not "
            f"{type(recipe).__name__}."
        )
    require_dataset("data", data)
    if not len(data) or (data.weights is not None and not data.weights.any()):
        raise InputError("The data has no rows to train on.")
    scratch.check_rows(data)
    other = "an estimator" if isinstance(recipe, Estimator) else "a trainer function"
    if isinstance(recipe, Recipe):
        require_fillable(recipe, data)
        stack_mesh(mesh)  # raises if it is no mesh
    elif slices != 1 or late is not None:
        raise InputError(
            f"{'late' if slices == 1 else f'slices={slices!r}'} needs a ju.Recipe: {other} starts afresh at "
            "each call, so it cannot go on from a slice's checkpoint. Leave it out, or use more shards."
        )
    elif mesh is not None:
        raise InputError(f"mesh needs a ju.Recipe: {other} places its own work. Use the mesh inside it.")


def _all_rows(recipe: object, data: Dataset) -> Dataset:
    """Texts are always partial, for want of those of pretraining. But these are all the rows of the fine-tuning."""
    if data.partial and not (isinstance(recipe, Recipe) and Members.of(recipe, 0).template.is_language):
        raise InputError(
            "An ensemble is fitted on all its rows, but the data is partial. For the rows of ju.lm.dataset, pass a "
            "ju.Recipe that builds ju.lm.with_lora(base, ...)."
        )
    return as_whole(data) if data.partial else data


def _require_room(member: Model, copies: int) -> None:
    size = sum(untyped(leaf).nbytes for leaf in jax.tree.leaves(frozen.hollow(member)))
    require_memory(f"{copies:,} copies of the model", copies * size, "Use fewer shards, or pass checkpoints=.")


def _require_routable(member: Model, placed: Placed, **choices: Any) -> None:
    if given := [f"{name}={value!r}" for name, value in choices.items() if value is not None]:
        raise InputError(
            f"One shard of a {type(member).__name__} answers each prompt, chosen by its words, so there is no use for "
            f"{' or '.join(given)}. Leave it out."
        )
    routing, shards = routing_of(member), placed.layout.shards
    assert routing is not None
    size = routing.profile(member, placed.data[:1]).nbytes
    require_memory(f"The router of {shards:,} shards", 3 * shards * size, "Use fewer shards.")


def _is_spared(folder: Path | None) -> bool:
    """Whether its ensemble stays, as this fit runs inside a trial, an audit, or a retrain that is yet to commit."""
    if folder is None or not glance(folder):
        return False
    old = scratch.being_retrained()
    return scratch.is_trial() or (isinstance(old, Ensemble) and folder in lineage_of(old).folders)


def _require_replaceable(folder: Path | None, data: Dataset) -> None:
    if folder is None or not (manifest := glance(folder)):
        return
    history = storage.restore_history(manifest["history"])
    if history.guarantee is not None and history.trained_on != data.fingerprint:
        raise StorageError(
            f"The ensemble in {folder} has served requests, and a fit on other rows could bring forgotten ones back. "
            "Open it with ju.load(folder, recipe=recipe), or delete the folder to start again."
        )


def _with_late(layout: Layout, data: Dataset, late: Any) -> Layout:
    layout = Layout(int(layout.shards), int(layout.slices), int(layout.seed))  # NumPy's integers are not JSON
    if late is None:
        return layout
    name, known = ("ids", data.ids) if data.subjects is None else ("subjects", data.subjects)
    keys = np.unique(as_keys(late, "late"))
    if len(keys) and keys.dtype.kind != known.dtype.kind:
        raise InputError(f"late must name {name} of the data, such as {listed(known, 2)}, not {listed(keys, 2)}.")
    # Not an error, since the same list must serve a fit from which some have been forgotten.
    if absent := int(np.sum(~np.isin(keys, known))):
        log.warning("%d of the %d %s in late are not in the data, and are ignored.", absent, len(keys), name)
    return dataclasses.replace(layout, late=tuple(np.unique(layout.hashed(keys)).tolist()))


def _checkpoints(path: str | os.PathLike[str] | Checkpoints | None, kind: str) -> Checkpoints:
    if isinstance(path, Checkpoints):
        return path  # the deletion store keeps them in files of its own
    if path is None:
        return Checkpoints(None, {})
    atomic.require_kind(folder := atomic.folder_at(path), kind)
    return Checkpoints(folder)


def _aggregate(aggregate: Aggregate | None, member: Model, data: Dataset) -> Aggregate:
    with precision_scope(member):
        member.targets(data)
    classifies = member.loss is cross_entropy or is_classifier(member, data)
    if aggregate is None:
        return "probability" if classifies else "mean"
    require_choice("aggregate", aggregate, get_args(Aggregate))
    if classifies == (aggregate == "mean"):
        kind, choices = ("a classifier", '"probability" or "vote"') if classifies else ("no classifier", '"mean"')
        raise InputError(f"The recipe's model is {kind}, so aggregate must be {choices}, not {aggregate!r}.")
    return aggregate
