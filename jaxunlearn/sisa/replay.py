"""Exact unlearning from an ensemble."""

import dataclasses
from collections.abc import Sequence
from itertools import chain
from typing import Any, ClassVar

import numpy as np

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_choice
from jaxunlearn.core.guarantee import BITWISE, OTHER_ROUNDING
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.processes import failing_together, is_first
from jaxunlearn.core.scratch import is_trial
from jaxunlearn.curvature import ridge
from jaxunlearn.sisa.combine import stack_of
from jaxunlearn.sisa.ensemble import Ensemble, ensemble_of, lineage_of, require_unedited, write
from jaxunlearn.sisa.estimators.ensemble import ShardedEstimator
from jaxunlearn.sisa.estimators.fitting import refitted
from jaxunlearn.sisa.joint.features import Head
from jaxunlearn.sisa.joint.fitting import Earlier, Joint
from jaxunlearn.sisa.joint.tiles import features_digest
from jaxunlearn.sisa.layout import Placed, differing
from jaxunlearn.sisa.lineage import Lineage, identity_of
from jaxunlearn.sisa.loop_checks import repeats, require_read, require_sound, typical
from jaxunlearn.sisa.loops import Loop
from jaxunlearn.sisa.profiles import profiles_of
from jaxunlearn.sisa.stages import Trainer
from jaxunlearn.sisa.verification import replayed_with, setup, verified
from jaxunlearn.training.placement import on_host


@dataclasses.dataclass(frozen=True, kw_only=True)
class Replay:
    """Retrain each shard that the request touches, once, from its last checkpoint that saw none of the rows.

    With the versions and devices of the fit, the result has the bits of a fresh `fit` on the data after the request.
    It uses the seed of the fit, and its mesh unless `ju.unlearn` is given one. `diagnostics` has the "shards", and the
    "stages" and "steps" that were trained. A trainer function or an estimator does a shard in one stage.

    A joint head is solved again, to rounding error, after the features of those shards are renewed. "blocks" is the
    number of shards whose features that took.

    Attributes:
        commit: The result replaces the ensemble in its folder, and every checkpoint that saw the rows is erased. False
            is a trial, which leaves the folder as it is until `ju.sisa.commit(result.model)`.
        late: Added rows of new subjects (or, without subjects, all added rows) go in the last slice, so that only
            one stage is trained. The fresh `fit` with the same bits is then the one that has them in its `late`.
    """

    commit: bool = True
    late: bool = False

    needs: ClassVar[frozenset[str]] = frozenset({"all_rows"})
    serves_additions: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_choice("commit", self.commit, (True, False))
        require_choice("late", self.late, (True, False))

    def check(self, model: Model, change: Change) -> None:
        if not isinstance(model, Ensemble):
            raise UnsupportedError(f"Replay serves an ensemble from ju.sisa.fit. Use {model.alternatives(change)}.")

    def apply(self, model: Ensemble, change: Change, context: Context) -> Outcome:
        known = lineage_of(model)
        mesh = context.mesh or known.mesh
        require_unedited(model)
        roots, seen = [own[0] for own in known.names], known.layout.place(change.before)
        if others := differing(known.names, seen.names(roots)):
            raise InputError(
                f"The ensemble was not trained on these rows with these ids and subjects: shards {listed(others)} "
                "differ. Pass the data of the fit, or of the last result."
            )
        commits = self.commit and not is_trial() and model.history.failure is None
        if isinstance(model, ShardedEstimator):
            return refitted(model, change, context, commits=commits)
        layout = known.layout.with_newcomers(seen, change.after) if self.late and model.slices > 1 else known.layout
        placed = layout.place(change.after).pruned()
        names, now = placed.names(roots), setup(mesh)
        with failing_together(mesh):
            if commits:
                known.require_current(identity_of(names))  # the same request again does no harm

        shards, all_names = differing(known.names, names), list(chain.from_iterable(names))
        members, checkpoints = known.members, known.checkpoints.branch(all_names + known.cache_names, trial=not commits)
        joint = None
        if "head" in model.state:
            # A trial holds its new features in memory, and with half the shards that is most of them.
            held = checkpoints.memory is not None and (checkpoints.folder is None or 2 * len(shards) >= model.shards)
            with failing_together(mesh):
                joint = Joint.of(members.template, placed, in_memory=held)
        if isinstance(members, Loop):
            require_read(known.made_with.get("unread", ()), change)
            last, same_bits, unread = _retrained(model, members, placed, shards, context)
            require_read(unread, change)
            made_with = replayed_with(known, now, same_bits=same_bits)
            made_with["unread"] = sorted({*made_with.get("unread", ()), *unread})
            diagnostics: dict[str, Any] = {"shards": shards, "stages": len(set(shards).intersection(placed.active))}
        else:
            with failing_together(mesh):
                members, made_with = verified(model, members, seen, mesh, now)
                members = members.vetted(change.before)
                members.held.require_no_deleted_rows(change)
                members.require_unseen(change.replacement)
            trainer = Trainer(members, placed, mesh)
            with checkpoints.undone_on_failure(all_names if is_first(mesh) else ()):
                last, diagnostics = trainer.catch_up(shards, names, checkpoints, known.names, progress=context.progress)

        cache = known.cache
        if joint is not None and known.loaded:
            # The checks of a loaded recipe see how it trains, and not how it predicts.
            digest = features_digest(members.template, change.after)
            if made_with.get("features") != digest:
                made_with["features"], cache = digest, None
        known = dataclasses.replace(known, members=members, made_with=made_with)
        lineage = dataclasses.replace(
            known, layout=placed.layout, names=names, checkpoints=checkpoints, roster=placed.digests, mesh=mesh
        ).after(known, len(change.before), known.saved_in)
        before, head = frozen.map_others(on_host, model), None
        models = [last.get(shard) or before.member(shard) for shard in range(model.shards)]
        if joint is not None:
            earlier = None if cache is None else Earlier(before.state["head"], cache, known.checkpoints, seen, shards)
            lineage, head, found = _with_head(lineage, joint, models, earlier, progress=context.progress)
            diagnostics |= found
        profiles = profiles_of(members.template, placed)
        ensemble = ensemble_of(lineage, model.forward.aggregate, placed.active, stack_of(models), head, profiles)
        mixed = known.made_with.get("mixed")
        diagnostics |= {"other_setup": mixed} if mixed else {}
        guarantee = OTHER_ROUNDING if mixed else BITWISE if joint is None else ridge.EXACT
        return Outcome(
            ensemble,
            guarantee=dataclasses.replace(guarantee, rests_on="trainer") if known.members.borrows else guarantee,
            status="ok",
            diagnostics=diagnostics,
            commit=write if commits else None,
        )


def _with_head(
    lineage: Lineage, joint: Joint, members: list[Model], earlier: Earlier | None, *, progress: bool
) -> tuple[Lineage, Head, dict[str, Any]]:
    """The new head with its diagnostics, and the lineage with that head's cache in place of the earlier one."""
    store, written = lineage.checkpoints, lineage.stage_names if is_first(lineage.mesh) else []

    def keep(arrays: Sequence[np.ndarray]) -> list[str]:
        written.extend(names := store.write_bytes(arrays))
        return names

    with store.undone_on_failure(written):
        head, cache, diagnostics = joint.fit(members, keep, lineage.mesh, earlier, progress=progress)
    lineage = dataclasses.replace(lineage, cache=cache)
    return dataclasses.replace(lineage, checkpoints=store.branch(lineage.all_names, trial=False)), head, diagnostics


def _retrained(
    ensemble: Ensemble, loop: Loop, placed: Placed, shards: list[int], context: Context
) -> tuple[dict[int, Model], bool, list[str]]:
    """Those shards' new models; False if a loaded trainer rounds differently; and arrays that it was found to skip."""
    if context.mesh is not None:
        raise UnsupportedError("A trainer function places its own work, so mesh would do nothing. Leave it out.")
    last = loop.members(placed, shards, progress=context.progress)
    if not lineage_of(ensemble).loaded:
        return last, True, []
    # The trainer must not meet the request's rows again, so only an untouched shard can be trained for comparison.
    if untouched := sorted(set(placed.active.tolist()).difference(shards)):
        before = frozen.map_others(on_host, ensemble)
        stored = {shard: before.member(shard) for shard in before.active}
        return last, repeats(loop, placed, typical(placed, untouched), stored), []
    # Nothing is left of the old fit, so this is a new one.
    shard = typical(placed, placed.active.tolist())
    return last, True, require_sound(loop, placed, shard, last[shard])
