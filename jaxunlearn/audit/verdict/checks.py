"""The one statistical test behind every verdict: is this model's figure one that an honest retrain would give?

Arrays have a leading model axis throughout: the unlearned model, the original, and then the references.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import stats

from jaxunlearn.audit.reporting.figures import Check, Figure, Part, Verdict
from jaxunlearn.core.ranks import placements

UNLEARNED, ORIGINAL, REFERENCES = 0, 1, slice(2, None)
ROW_FREEDOM = 30
# Where the error over rows bears out the references' spread, it is worth this many more of them.
_BORROWED = 3
_TINY = 1e-12
_CLEARLY = stats.norm.isf(0.05)


@dataclasses.dataclass(frozen=True)
class Evidence:
    """One figure for each model, before it is judged.

    Attributes:
        errors: For the unlearned model and the original, the least standard error of the gap to the references.
        margin: A smaller gap is of no account, however sure.
        above, below: The verdict for a figure above or below the references'; None if that side is harmless.
        directed: False if a figure that is above can come from damage as well as from too little forgetting.
        shown: The figure in the units that a reader expects, if `values` has others.
        unscaled: The figure of which shares are taken, if `values` is on a scale that half of the rows do not halve.
        sides: What each forget row adds to that figure, and then each holdout row, as models by rows. Without them,
            the noise in a share is taken from `errors`.
    """

    name: str
    title: str
    part: Part
    values: np.ndarray
    errors: Sequence[float]
    margin: float
    above: Verdict | None = "leak"
    below: Verdict | None = None
    directed: bool = True
    shown: Figure | None = None
    subset: str | None = None
    unscaled: np.ndarray | None = None
    sides: Sequence[np.ndarray] = ()

    def gap(self, model: int) -> float:
        return float(self.values[model] - self.values[REFERENCES].mean())

    @property
    def spread(self) -> float:
        """The standard error of a new retrain's gap, from the references alone."""
        references = self.values[REFERENCES]
        return float(references.std(ddof=1)) * math.sqrt(1 + 1 / len(references)) if len(references) > 1 else 0.0

    def p_value(self, model: int) -> float:
        """One-sided, towards a side that matters.

        Rows alone miss the noise that they share, and a few references can agree by luck. So the gap must stand out
        against both.
        """
        gap, over_rows, spread = self.gap(model), max(self.errors[model], _TINY), max(self.spread, _TINY)
        gap = abs(gap) if self.above and self.below else gap if self.above else -gap
        freedom = len(self.values[REFERENCES]) - 1 + _BORROWED * min(1, over_rows / spread) ** 2
        return float(max(stats.t.sf(gap / over_rows, ROW_FREEDOM), stats.t.sf(gap / spread, freedom)))

    def failure(self, model: int, level: float) -> Verdict | None:
        if abs(gap := self.gap(model)) <= self.margin or self.p_value(model) > level:
            return None
        return self.above if gap > 0 else self.below


def row_errors(*sides: np.ndarray) -> list[float]:
    """The standard errors of a figure that is a sum of means over rows, each side being models by rows."""
    gaps = [side[:2] - side[REFERENCES].mean(axis=0) for side in sides]
    return np.sqrt(sum(gap.var(axis=1, ddof=min(1, gap.shape[1] - 1)) / gap.shape[1] for gap in gaps)).tolist()


def to_references(items: Sequence[Any] | np.ndarray, distance: Callable[[Any, Any], Any]) -> np.ndarray:
    """Each model's mean `distance(reference, model)` over the references other than itself."""
    references = range(len(items))[REFERENCES]
    means = [[distance(items[other], item) for other in references if other != at] for at, item in enumerate(items)]
    return np.stack([np.mean(each, axis=0) for each in means if each])


def aucs(members: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each model's AUC, and the sides from which its `row_errors` follow (DeLong et al., 1988)."""
    sides = [np.stack(list(map(placements, *pair))) for pair in ((members, others), (others, members))]
    return sides[0].mean(axis=1), sides


def judged(evidence: Sequence[Evidence], alpha: float) -> list[Check]:
    """Every check, at a level that fails an honest retrain on any of them with a chance of about `alpha` at most."""
    level = _level(evidence, alpha)
    directed = {each.failure(UNLEARNED, level) for each in evidence if each.directed and each.part == "rows"}
    lost = any(each.failure(UNLEARNED, level) for each in evidence if each.part == "utility")
    # What the other checks make of it decides how to read one that has no direction.
    damage: Verdict | None = "utility_lost" if lost else "over_forgotten" if "over_forgotten" in directed else None

    def check(each: Evidence) -> Check:
        failure = each.failure(UNLEARNED, level)
        if failure == "leak" and not each.directed and "leak" not in directed:
            failure = damage or failure
        figure = each.shown or Figure.of(each.values)
        p_value, detects, below = each.p_value(UNLEARNED), None, None
        if each.part != "utility":
            detects = each.gap(ORIGINAL) > 0 and each.failure(ORIGINAL, level) is not None
            gained = each.gap(ORIGINAL) - each.gap(UNLEARNED)
            below = bool(gained > _CLEARLY * max(each.errors[UNLEARNED], each.spread))
        return Check(each.name, each.title, each.part, figure, failure, p_value, detects, below, each.subset)

    return [check(each) for each in evidence]


def near_miss(evidence: Sequence[Evidence], alpha: float) -> str | None:
    """A finding on the strongest of the checks that would fail if each had the whole of `alpha`."""
    if not (near := [each for each in evidence if each.failure(UNLEARNED, alpha)]):
        return None
    nearest, level = min(near, key=lambda each: each.p_value(UNLEARNED)), _level(evidence, alpha)
    return (
        f"The nearest to failing is {nearest.title}, with p = {nearest.p_value(UNLEARNED):.2g}. Among this many checks "
        f"an honest retrain often has one that stands out, so it takes p = {level:.2g} or less to fail."
    )


def _level(evidence: Sequence[Evidence], alpha: float) -> float:
    return alpha / max(sum(bool(each.above) + bool(each.below) for each in evidence), 1)
