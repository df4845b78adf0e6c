"""The audit's check of a joint head: compute every feature again, and fit afresh, keeping nothing."""

import numpy as np
from jax.sharding import Mesh

from jaxunlearn.core.processes import from_all
from jaxunlearn.sisa.checkpoints import name_of_bytes
from jaxunlearn.sisa.ensemble import Ensemble
from jaxunlearn.sisa.joint.cache import Cache
from jaxunlearn.sisa.joint.features import Head
from jaxunlearn.sisa.joint.fitting import Joint
from jaxunlearn.sisa.layout import Placed
from jaxunlearn.sisa.lineage import Lineage
from jaxunlearn.training.comparison import same_bits

# Two solves, each within 1e-8 of the optimum, before they are rounded to float32.
_SOLVER_ERROR = 2e-8


def joint_fault(ensemble: Ensemble, theirs: Lineage | None, placed: Placed, mesh: Mesh | None) -> str | None:
    """What is wrong with the head of an ensemble whose shards are right for these rows, or with what it keeps."""
    members = [ensemble.member(shard) for shard in range(ensemble.shards)]
    joint = Joint.of(members[0], placed, in_memory=False)
    head, cache, _ = joint.fit(members, lambda arrays: list(map(name_of_bytes, arrays)), mesh, None, progress=False)
    if not _same_head(ensemble.state["head"], head):
        return "The joint head is not that of a fresh fit on the remaining rows."
    stale = theirs is not None and cache is not None and _keeps_other(theirs, cache)
    if any(from_all(mesh, "stale" * stale)):
        return "The features or sums that the joint head keeps are not just those of the remaining rows."
    return None


def _same_head(claimed: Head, fresh: Head) -> bool:
    theirs, ours = (np.append(each.kernel, each.bias) for each in (claimed, fresh))
    # Values that all but agree can still round to neighbours in float32. The bias is rounded twice.
    beyond = np.abs(theirs.astype(np.float64) - ours) - 2 * np.spacing(np.abs(ours))
    close = np.linalg.norm(beyond.clip(min=0)) <= _SOLVER_ERROR * np.linalg.norm(ours)
    return bool(close) and same_bits(claimed[:2], fresh[:2])


def _keeps_other(theirs: Lineage, fresh: Cache) -> bool:
    """What is lost does no harm, since a request makes it again."""
    if theirs.cache not in (None, fresh) or set(theirs.checkpoints.memory or ()).difference(theirs.all_names):
        return True
    stored = zip(theirs.cache_names, map(theirs.checkpoints.stored_bytes, theirs.cache_names), strict=True)
    return any(content is not None and name_of_bytes(content) != name for name, content in stored)
