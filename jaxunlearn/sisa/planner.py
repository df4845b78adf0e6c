"""What shards and slices will save, before anything is trained. Requests are taken to fall on rows at random."""

import bisect
import dataclasses
import math
from decimal import Decimal, localcontext

import numpy as np

from jaxunlearn.core.errors import require_count, require_number
from jaxunlearn.sisa.layout import require_sizes, stage_epochs


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `plan` returns.

    Attributes:
        shards_hit: The expected number of shards that a request touches.
        all_hit: The chance that it touches them all.
        cost: Its expected work, as a share of training one model on all the rows.
        speedup: 1 / cost, on one device and with no overhead.
        retrain_from: The request size from which replay saves less than `least_saving`, so that retraining one model,
            which is more accurate, wins. None if replay always saves more.
        checkpoints: How many copies of the model's weights are stored, the ensemble's own included. With a
            trainer function there are only those, one a shard.
        storage_bytes: Their size, if `model_bytes` was given.
    """

    shards_hit: float
    all_hit: float
    cost: float
    speedup: float
    retrain_from: int | None
    checkpoints: int
    storage_bytes: int | None


def plan(
    shards: int,
    slices: int = 1,
    rows: int = 1,
    *,
    epochs: int | None = None,
    model_bytes: int | None = None,
    least_saving: float = 0.1,
) -> Plan:
    """The expected cost of a request, the storage, and the point where retraining wins.

    Args:
        rows: The size of a request: its rows or, where the data has subjects, its subjects.
        epochs: The recipe's, to allow for the rounding of each stage's epochs.
        model_bytes: The size of one model's weights and state.
        least_saving: The share of a retrain that replay must save to be worth it.
    """
    require_sizes(shards, slices)
    require_count("rows", rows)
    require_number("least_saving", least_saving, below=1)
    for name, value in (("epochs", epochs), ("model_bytes", model_bytes)):
        if value is not None:
            require_count(name, value)
    seen = np.arange(1, slices + 1) / slices
    work = seen * (2 / (slices + 1) if epochs is None else np.array(stage_epochs(epochs, slices)) / epochs)

    def cost(size: int) -> float:
        # A stage is replayed unless every row of the request misses the slices that it has seen.
        return float(work @ (1 - (1 - seen / shards) ** size))

    sizes = range(1, 50 * shards * slices)
    first = bisect.bisect_left(sizes, True, key=lambda size: cost(size) > 1 - least_saving)
    checkpoints = shards * (slices + 2)
    return Plan(
        shards_hit=shards * (1 - (1 - 1 / shards) ** rows),
        all_hit=_all_hit(int(shards), int(rows)),
        cost=cost(rows),
        speedup=1 / cost(rows),
        retrain_from=sizes[first] if first < len(sizes) else None,
        checkpoints=checkpoints,
        storage_bytes=None if model_bytes is None else checkpoints * model_bytes,
    )


def _all_hit(shards: int, rows: int) -> float:
    """By inclusion and exclusion, whose terms cancel far beyond the precision of a float."""
    missed = shards * (1 - 1 / shards) ** rows
    # The chance is at most exp(-missed), and no term exceeds missed ** j / j!.
    if rows < shards or missed > 50:
        return 0.0
    with localcontext(prec=80):
        terms = ((-1) ** j * math.comb(shards, j) * (1 - Decimal(j) / shards) ** rows for j in range(min(shards, 300)))
        return float(sum(terms))
