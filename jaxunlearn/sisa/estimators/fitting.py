"""Fitting an estimator on every shard, and again on those that a request hits."""

import dataclasses
import logging
from collections.abc import Mapping

from jaxunlearn.checkpoint.estimators import export_estimator
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, UnsupportedError, listed
from jaxunlearn.core.guarantee import BITWISE
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.sisa.checkpoints import Checkpoints
from jaxunlearn.sisa.ensemble import lineage_of, write
from jaxunlearn.sisa.estimators.classes import require_known
from jaxunlearn.sisa.estimators.ensemble import ShardedEstimator, Shards, ensemble_of
from jaxunlearn.sisa.estimators.rows import classes_of, own_inputs, require_usable
from jaxunlearn.sisa.estimators.shards import Shard, fit_shard, fit_shards, has_learnt, names_of, typical_shard
from jaxunlearn.sisa.estimators.template import Template
from jaxunlearn.sisa.layout import Layout, Placed, Stage, differing
from jaxunlearn.sisa.lineage import Lineage, identity_of

log = logging.getLogger(__name__)


def fitted(template: Template, placed: Placed, store: Checkpoints, *, progress: bool) -> ShardedEstimator:
    require_usable(placed.data, classifies=template.classifies)
    if template.classifies:
        require_known(template.estimator, classes_of(placed.data))
    if store.folder is not None:
        export_estimator(template.estimator)  # raises, before any work, if it could not be saved
    shards = range(placed.layout.shards)
    members = fit_shards(template, placed, shards, twice=typical_shard(placed, shards), progress=progress)
    _require_learning(template, placed, members)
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


def _require_learning(template: Template, placed: Placed, members: Mapping[int, Shard]) -> None:
    """A limit such as `min_samples_leaf` can leave a small shard with one answer for every row."""

    def is_constant(shard: Shard, within: Placed, at: int) -> bool:
        x = own_inputs(within.rows(Stage(at, 1)), keep_categories=template.reads_categories)
        return shard.is_single or not has_learnt(shard.estimator, x)

    constant = [at for at, shard in sorted(members.items()) if is_constant(shard, placed, at)]
    if len(constant) == len(members) > 1:
        whole = Layout(1, 1, placed.layout.seed).place(placed.data)
        if not is_constant(fit_shard(template, whole, 0), whole, 0):
            raise InputError(
                f"Each of the {len(members):,} shards, with at most {placed.sizes.max():,} rows, gives one answer for "
                f"every row, though this {type(template.estimator).__name__} learns from all the rows together. Use "
                "fewer shards, or relax a limit such as min_samples_leaf."
            )
    elif len(members) > 1 and (small := [at for at in constant if not members[at].is_single]):
        log.warning("The shards %s give one answer for all their rows. Fewer shards would learn more.", listed(small))
