"""What a step would cost, before it is taken."""

import dataclasses

from jaxunlearn.store.version import Step, Version, learner_for


@dataclasses.dataclass(frozen=True)
class Preview:
    """What a request would do.

    Attributes:
        ids: Of the rows that it touches.
        share_retrained: For SISA, the work that is replayed, as a share of a fit's. None for a linear model.
        seconds: An estimate, from the times on this store's receipts.
    """

    ids: list[str] = dataclasses.field(repr=False)
    rows: int
    rows_left: int
    method: str
    guarantee: str
    share_retrained: float | None
    seconds: float


def preview(version: Version, step: Step) -> Preview:
    learner, (fit, *later) = learner_for(step.settings), version.receipts
    share = version.share_retrained(step)
    # The quickest request so far stands for the part of the cost that every request pays.
    least = min((each.milliseconds for each in later), default=fit.milliseconds if share is None else 0)
    seconds = (least + (share or 0) * max(fit.milliseconds - least, 0)) / 1000
    ids = step.hit.to_pylist()
    return Preview(ids, len(ids), step.segments.count, learner.METHOD, str(learner.GUARANTEE), share, seconds)
