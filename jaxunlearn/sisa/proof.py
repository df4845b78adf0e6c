"""The audit's check of an ensemble that claims to be exact: replay shards from fresh weights, writing nothing."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.method import Context
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.verification import NO_EFFECT, Verification
from jaxunlearn.sisa.ensemble import Ensemble, require_unedited
from jaxunlearn.sisa.joint.proof import Kept, joint_fault
from jaxunlearn.sisa.layout import Placed, Stage
from jaxunlearn.sisa.lineage import Lineage
from jaxunlearn.sisa.loop_checks import require_read, typical
from jaxunlearn.sisa.loops import Loop
from jaxunlearn.sisa.profiles import profiles_of
from jaxunlearn.sisa.stages import Members, Trainer
from jaxunlearn.sisa.verification import setup
from jaxunlearn.training.comparison import OTHER_FUNCTION, same_bits, same_form, same_function, same_weights
from jaxunlearn.training.placement import on_host
from jaxunlearn.training.verification import beyond_sight


def verify(original: Ensemble, unlearned: Model, change: Change, context: Context | None) -> Verification:
    if (known := original.lineage) is None or (isinstance(known.members, Loop) and known.members.trainer is None):
        return Verification(None, "The original does not know its recipe or trainer. Pass it to ju.load as recipe=.")
    before, after = known.layout.place(change.before), known.layout.place(change.after)
    roots = [own[0] for own in known.names]
    if before.names(roots) != known.names:
        return Verification(None, "The data's ids or subjects are not those of the fit, so its shards are not known.")
    theirs = unlearned.lineage if isinstance(unlearned, Ensemble) else None
    if theirs is not None and len(change.added):
        late = known.layout.with_newcomers(before, change.after).place(change.after).pruned()
        after = late if late.layout == theirs.layout else after
    if isinstance(known.members, Loop):
        require_read(known.made_with.get("unread", ()), change)
    else:
        members = known.members.vetted(change.before)
        members.held.require_no_deleted_rows(change)
        members = dataclasses.replace(members, pin=members.fingerprint(change.before)) if known.loaded else members
        known = dataclasses.replace(known, members=members)
    touched = [shard for shard, names in enumerate(after.names(roots)) if names != known.names[shard]]
    found = _replayed(original, unlearned, change, known, (before, after), touched)
    # A replay keeps the names of the initial weights, which are hashes of the recipe and the layout.
    return found._replace(other_settings=theirs is None or [own[0] for own in theirs.names] != roots)


def _replayed(
    original: Ensemble,
    unlearned: Model,
    change: Change,
    known: Lineage,
    placements: tuple[Placed, Placed],
    touched: list[int],
) -> Verification:
    before, after = placements
    if not (isinstance(unlearned, Ensemble) and same_form((original.params, original.state), _weights(unlearned))):
        return Verification(False, "The model is not an ensemble of the original's shards and networks.")
    if not frozen.are_equal(original.state, unlearned.state):
        return Verification(False, "The frozen base of the shards is not the original's.")
    if unlearned.active != tuple(after.active.tolist()):
        return Verification(False, "The shards that answer are not those that have rows after the request.")
    if not same_bits(profiles := profiles_of(known.members.template, after), unlearned.state.get("profiles")):
        return Verification(False, "The router's counts are not those of the rows after the request.")
    history = original.history._replace(revoked=change.after.revoked)
    claimed = original.replace(params=unlearned.params, state=unlearned.state, history=history)
    if not same_function(claimed, unlearned, change):
        return Verification(False, OTHER_FUNCTION)

    old, new = (frozen.map_others(on_host, each) for each in (original, claimed))
    kept = [shard for shard in range(old.shards) if same_weights(old.member(shard), new.member(shard))]
    trusted = set(kept).difference(touched) if _is_as_fitted(original) else set()
    for shard in (replayed := [shard for shard in range(old.shards) if shard not in trusted]):
        stale_checkpoint = False
        for number, fresh in enumerate(_stages(known, after, shard)):
            stale_checkpoint |= _holds_another(unlearned.lineage, Stage(shard, number), fresh)
        if not _same_member(fresh, new.member(shard)):
            lost_rows = before.sizes[shard].sum() > after.sizes[shard].sum()
            if shard in kept and lost_rows and isinstance(known.members, Members):
                return Verification(False, "A shard that held forgotten rows still has the original's weights.")
            if reason := _why_unrepeatable(known, unlearned.lineage, old, before, touched):
                return Verification(None, f"A replay here gives other bits, which shows nothing, since {reason}.")
            return Verification(False, "A shard's weights are not those of a replay on the data after the request.")
        if stale_checkpoint:
            return Verification(False, "The model keeps a checkpoint that a replay without the rows does not give.")
    if "head" in new.state and (fault := _head_fault(new, unlearned.lineage, after, known)):
        if reason := _why_unrepeatable(known, unlearned.lineage, old, before, touched):
            return Verification(None, f"A fit of the head here gives other bits, which shows nothing, since {reason}.")
        return Verification(False, fault)
    account = (
        f"{len(replayed):,} of the {old.shards:,} shards were trained again from fresh weights on the data after the "
        "request, and gave the model's weights, bit for bit."
    )
    account += " The request touches no other shard, and those are the original's." if trusted else ""
    if "head" in new.state:
        account += " The joint head and its cache are those of a fresh fit on the features of the remaining rows."
    account += "" if profiles is None else " The router's counts are those of the remaining rows."
    account += NO_EFFECT if len(kept) == old.shards else ""
    return Verification(
        True, account + (beyond_sight(isinstance(known.members, Loop)) if known.members.borrows else "")
    )


def _head_fault(ensemble: Ensemble, theirs: Lineage | None, placed: Placed, known: Lineage) -> str | None:
    members = [ensemble.member(shard) for shard in range(ensemble.shards)]
    kept = None if theirs is None else Kept(theirs.cache, theirs.checkpoints, theirs.all_names)
    return joint_fault(members, ensemble.state["head"], kept, placed, known.mesh)


def _stages(known: Lineage, placed: Placed, shard: int) -> Iterator[Model]:
    """A shard's model after each stage, from no checkpoint. A trainer function has only the last."""
    if isinstance(known.members, Loop):
        yield known.members.member(placed, shard)
        return
    trainer, member = Trainer(known.members, placed, known.mesh), known.members.template
    for number in range(known.layout.slices + 1):
        yield (member := trainer.through([Stage(shard, number)], member))


def _holds_another(theirs: Lineage | None, stage: Stage, fresh: Model) -> bool:
    """A later request would go on from such a checkpoint, and so bring the rows back."""
    if theirs is None or isinstance(theirs.members, Loop) or stage.number > theirs.layout.slices:
        return False
    stored = theirs.checkpoints.sound(theirs.names[stage.shard][stage.number], theirs.members.template)
    return stored is not None and not _same_member(stored, fresh)


def _why_unrepeatable(
    known: Lineage, theirs: Lineage | None, old: Ensemble, before: Placed, touched: list[int]
) -> str | None:
    if (now := setup(known.mesh)) != known.made_with["setup"]:
        return f"the ensemble was fitted with {known.made_with['setup']}, and this is {now}"
    if "mixed" in known.made_with or (theirs is not None and "mixed" in theirs.made_with):
        return "its shards were trained with different versions or devices"
    # The positive control. Where it can be helped, the trainer does not meet the request's rows again.
    shard = typical(before, np.setdiff1d(before.active, touched).tolist() or before.active.tolist())
    *_, again = _stages(known, before, shard)
    return None if _same_member(again, old.member(shard)) else "it does not repeat the original's own shards either"


def _is_as_fitted(ensemble: Ensemble) -> bool:
    try:
        require_unedited(ensemble)
    except InputError:
        return False
    return True


def _weights(model: Model) -> tuple[object, object]:
    return model.params, model.state


def _same_member(first: Model, second: Model) -> bool:
    return same_bits(frozen.hollow(_weights(first)), frozen.hollow(_weights(second)))
