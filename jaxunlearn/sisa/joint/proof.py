"""The audit's check of a joint head: compute every feature again, and fit afresh, keeping nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxunlearn.core.models.model import Model
from jaxunlearn.core.processes import from_all
from jaxunlearn.sisa.checkpoints import Checkpoints, name_of_bytes
from jaxunlearn.sisa.joint.cache import Cache
from jaxunlearn.sisa.joint.features import Head
from jaxunlearn.sisa.joint.fitting import Joint
from jaxunlearn.sisa.layout import Placed
from jaxunlearn.training.comparison import same_bits

# Two solves, each within 1e-8 of the optimum, before they are rounded to float32.
_SOLVER_ERROR = 2e-8


class Kept(NamedTuple):
    """What an ensemble keeps for later requests. `names` are all those that it uses, of stages and of the cache."""

    cache: Cache | None
    checkpoints: Checkpoints
    names: Sequence[str]


def joint_fault(
    members: Sequence[Model], claimed: Head, kept: Kept | None, placed: Placed, mesh: Mesh | None
) -> str | None:
    """What is wrong with the head over members that are right for these rows, or with what it keeps."""
    joint = Joint.of(members[0], placed, in_memory=False)
    head, cache, _ = joint.fit(members, lambda arrays: list(map(name_of_bytes, arrays)), mesh, None, progress=False)
    if not _same_head(claimed, head):
        return "The joint head is not that of a fresh fit on the remaining rows."
    stale = kept is not None and cache is not None and _keeps_other(kept, cache)
    if any(from_all(mesh, "stale" * stale)):
        return "The features or sums that the joint head keeps are not just those of the remaining rows."
    return None


def _same_head(claimed: Head, fresh: Head) -> bool:
    theirs, ours = (np.append(each.kernel, each.bias) for each in (claimed, fresh))
    # Values that all but agree can still round to neighbours in float32. The bias is rounded twice.
    beyond = np.abs(theirs.astype(np.float64) - ours) - 2 * np.spacing(np.abs(ours))
    close = np.linalg.norm(beyond.clip(min=0)) <= _SOLVER_ERROR * np.linalg.norm(ours)
    return bool(close) and same_bits(claimed[:2], fresh[:2])


def _keeps_other(kept: Kept, fresh: Cache) -> bool:
    """What is lost does no harm, since a request makes it again."""
    if kept.cache not in (None, fresh) or set(kept.checkpoints.memory or ()).difference(kept.names):
        return True
    stored = ((name, kept.checkpoints.stored_bytes(name)) for name in fresh.names)
    return any(content is not None and name_of_bytes(content) != name for name, content in stored)
