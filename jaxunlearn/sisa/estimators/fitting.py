"""Fitting an estimator on every shard, and again on those that a request hits."""

import dataclasses

from jaxunlearn.checkpoint.estimators import export_estimator
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import UnsupportedError
from jaxunlearn.core.guarantee import BITWISE
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.sisa.checkpoints import Checkpoints
from jaxunlearn.sisa.ensemble import lineage_of, write
from jaxunlearn.sisa.estimators.ensemble import ShardedEstimator, Shards, ensemble_of
from jaxunlearn.sisa.estimators.rows import require_usable
from jaxunlearn.sisa.estimators.shards import fit_shard, fit_shards, names_of, typical_shard
from jaxunlearn.sisa.estimators.template import Template
from jaxunlearn.sisa.layout import Placed, differing
from jaxunlearn.sisa.lineage import Lineage, identity_of


def fitted(template: Template, placed: Placed, store: Checkpoints, *, progress: bool) -> ShardedEstimator:
    require_usable(placed.data, classifies=template.classifies)
    if store.folder is not None:
        export_estimator(template.estimator)  # raises, before any work, if it could not be saved
    shards = range(placed.layout.shards)
    members = fit_shards(template, placed, shards, twice=typical_shard(placed, shards), progress=progress)
    names = names_of(template, placed)
    lineage = Lineage(template, placed.layout, names, store, {}, ancestors=None, roster=placed.digests)
    return ensemble_of(lineage, Shards.of(members, placed.data))


def refitted(model: ShardedEstimator, change: Change, context: Context, *, commits: bool) -> Outcome:
    """It has the bits of a fresh fit here and now: after an upgrade, say, every shard's name has changed."""
    if context.mesh is not None:
        raise UnsupportedError("An estimator runs on the host, so mesh would do nothing. Leave it out.")
    known, template = lineage_of(model), model.template
    require_usable(change.after, classifies=template.classifies)
    placed = known.layout.place(change.after)
    names = names_of(template, placed)
    if commits:
        known.require_current(identity_of(names))  # the same request again does no harm
    shards = differing(known.names, names)
    kept = {at: shard for at, shard in model.forward.fitted.items() if at not in shards}
    # The user's own code may have been edited since it was saved.
    is_doubted = known.loaded and bool(template.foreign)
    if is_doubted and (sample := typical_shard(placed, list(kept))) is not None:
        is_doubted = fit_shard(template, placed, sample).digest != kept[sample].digest
        shards, kept = (list(range(model.shards)), {}) if is_doubted else (shards, kept)
    twice = typical_shard(placed, shards) if is_doubted else None
    new = fit_shards(template, placed, shards, twice=twice, progress=context.progress)

    store = known.checkpoints.branch((), trial=not commits)
    lineage = dataclasses.replace(known, names=names, checkpoints=store, roster=placed.digests)
    diagnostics = {"shards": shards, "stages": len(new)}
    repeating = [at for at, shard in sorted(new.items()) if shard.repeats]
    return Outcome(
        ensemble_of(lineage.after(known, len(change.before), known.saved_in), Shards.of(kept | new, change.after)),
        guarantee=dataclasses.replace(BITWISE, rests_on="trainer") if template.foreign else BITWISE,
        status="ok",
        diagnostics=diagnostics | ({"rows_repeated_in": repeating} if repeating else {}),
        commit=write if commits else None,
    )
