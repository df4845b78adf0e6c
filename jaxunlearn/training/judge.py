"""The one judge of "ok". A family measures its targets and budgets; this turns them into a status."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxunlearn.core.history import Status

# A figure counts as met only if it clears its limit by this many standard errors.
CONFIDENCE = 1.5
_TOO_CLOSE = "A figure is too close to its limit to call."
_UNMEASURED = "The target or the utility was not measured."


class Check(NamedTuple):
    """A figure that must not be above its limit.

    Attributes:
        name: Under which the figure is reported; empty for one that is not.
        value: NaN if it could not be measured, which neither passes nor fails.
        error: The value's standard error.
    """

    name: str
    value: float
    limit: float
    error: float = 0.0

    @classmethod
    def that(cls, holds: bool | None) -> "Check":
        """For a finding that is no number. None means that we cannot tell."""
        return cls("", math.nan if holds is None else float(not holds), 0.0)

    @property
    def excess(self) -> float:
        """How far the limit is missed; 0 if it is not."""
        return float(self.value - self.limit) if self.value > self.limit else 0.0

    @property
    def surely_met(self) -> bool:
        return bool(self.value + CONFIDENCE * self.error <= self.limit)


class Verdict(NamedTuple):
    """
    Attributes:
        note: For a result's diagnostics: why it is "unchecked", if it is.
        figures: The value of each named check; the worst, of those that share a name.
    """

    status: Status
    note: dict[str, str]
    figures: dict[str, float]


def judge(targets: Sequence[Check], budgets: Sequence[Check], doubts: Iterable[str | None] = ()) -> Verdict:
    """A broken budget outweighs a missed target. "ok" takes at least one of each, all surely met, and no doubt.

    Args:
        doubts: Reasons why passing would show nothing, the weightiest first. None stands for no reason.
    """
    checks, doubt = [*targets, *budgets], next(filter(None, doubts), None)
    if not targets or not budgets or any(math.isnan(check.value) for check in checks):
        doubt = doubt or _UNMEASURED
    elif not all(check.surely_met for check in checks):
        doubt = doubt or _TOO_CLOSE
    worst_last = sorted(checks, key=lambda check: (math.isnan(check.value), check.value - check.limit))
    figures = {check.name: float(check.value) for check in worst_last if check.name}
    if any(check.excess for check in checks):
        return Verdict("utility_lost" if any(check.excess for check in budgets) else "target_not_reached", {}, figures)
    return Verdict("unchecked", {"note": doubt}, figures) if doubt else Verdict("ok", {}, figures)
