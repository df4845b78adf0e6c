"""The audit's check of an ensemble of estimators: fit every shard afresh, and compare all that each has learnt."""

from jaxunlearn.checkpoint.estimators import state_digest
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.method import Context
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.verification import NO_EFFECT, Verification
from jaxunlearn.sisa.estimators.ensemble import ShardedEstimator, Shards
from jaxunlearn.sisa.estimators.shards import fit_shard, names_of, typical_shard
from jaxunlearn.sisa.layout import Placed
from jaxunlearn.training.verification import beyond_sight


def verify(original: ShardedEstimator, unlearned: Model, change: Change, context: Context | None) -> Verification:
    if (known := original.lineage) is None:
        return Verification(None, "The original does not know its shards. Use the one from ju.sisa.fit or ju.load.")
    template, (before, after) = original.template, map(known.layout.place, (change.before, change.after))
    if before.names([own[0] for own in known.names]) != known.names:
        return Verification(None, "The data's ids or subjects are not those of the fit, so its shards are not known.")
    if type(unlearned) is not ShardedEstimator:
        return Verification(False, "The model is not an ensemble of estimators.", other_settings=True)
    theirs = unlearned.lineage
    other = theirs is None or theirs.layout != known.layout or unlearned.template.digest != template.digest

    fresh = Shards.of({shard: fit_shard(template, after, shard) for shard in after.active.tolist()}, change.after)
    if _digests(unlearned.forward) != _digests(fresh):
        if not other and (reason := _why_unrepeatable(original, unlearned, before, after)):
            return Verification(None, f"A fit here gives other bits, which shows nothing, since {reason}.")
        account = "A shard's estimator is not that of a fresh fit on the data after the request."
        return Verification(False, account, other_settings=other)
    if unlearned.template.aggregate != template.aggregate or unlearned.revoked != change.after.revoked:
        account = "The shards are combined, or their inputs are read, in another way than after a fresh fit."
        return Verification(False, account, other_settings=True)
    if unlearned.template.digest != template.digest:
        return Verification(False, "The model would refit another estimator than the original.", other_settings=True)
    account = (
        f"All {len(fresh.fitted):,} shards with rows were fitted afresh on the data after the request, and gave the "
        "model's estimators, bit for bit."
    )
    account += NO_EFFECT if _digests(original.forward) == _digests(fresh) else ""
    return Verification(True, account + (beyond_sight(True) if template.foreign else ""), False, bool(template.foreign))


def _digests(shards: Shards) -> list[object]:
    """Taken anew, since what a model has noted of itself counts for nothing."""
    own = {at: state_digest(shard.contents) for at, shard in shards.fitted.items()}
    return [own, shards.targets, shards.names, shards.blanks]


def _why_unrepeatable(
    original: ShardedEstimator, unlearned: ShardedEstimator, before: Placed, after: Placed
) -> str | None:
    template, old = original.template, original.forward.fitted
    assert unlearned.lineage is not None
    # The positive control.
    shard = typical_shard(before, list(old))
    assert shard is not None
    if fit_shard(template, before, shard).digest != state_digest(old[shard].contents):
        return "it does not repeat the original's own shards either"
    roots = ([own[0] for own in names] for names in (unlearned.lineage.names, names_of(template, after)))
    kept = {state_digest(each.contents) for each in old.values()}
    is_all_new = kept.isdisjoint(state_digest(each.contents) for each in unlearned.forward.fitted.values())
    return (
        "the request was served with other versions or threads" if next(roots) != next(roots) and is_all_new else None
    )
