"""How many references or rows it would take to rule out a large share, by scaling the noise that was measured."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

from jaxunlearn.audit.scoring.rows import Subset
from jaxunlearn.audit.verdict.checks import ORIGINAL, Evidence
from jaxunlearn.audit.verdict.shares import LARGE, RISK, Gaps, objects, overshoots, rules_out, share_left

ADVISED_REFERENCES = 8
_REFERENCE_COUNTS = (ADVISED_REFERENCES, 16, 32, 64)
_GROWTHS = (1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 100)
# The plan leaves this many standard errors for the new data to fall badly.
_SPARE = stats.norm.isf(RISK)

_EXACT = "Use an exact method, which needs no statistics."
_MEMORISED = "To test the method, audit rows that the model has memorised, such as planted ones with wrong labels."


def what_would_settle(evidence: Sequence[Evidence], subset: Subset, references: int, holdout: int) -> str:
    """The advice for a subset that is not cleared, from the evidence on it. There are two references or more."""
    # A check that nearly catches the original will do so with more data.
    telling = [each for each in evidence if each.gap(ORIGINAL) > each.margin and each.p_value(ORIGINAL) <= RISK]
    if not telling:
        if references < ADVISED_REFERENCES:
            return f"Audit again with {ADVISED_REFERENCES} references, for stronger attacks."
        return f"The original shows no signal on {subset.name}, so nothing says how much data would do. {_MEMORISED}"
    sharpest = max(telling, key=lambda each: Gaps.of(each).sharpness)
    # If it has done its part, other checks are in the way.
    others = [each for each in telling if objects(share_left(each))] if rules_out(share_left(sharpest)) else []
    gaps, rows = list(map(Gaps.of, [sharpest, *others])), int(subset.rows.sum())
    past = [Gaps.of(each) for each in telling if overshoots(each, share_left(each))]
    # More references leave the model as it is, so it must then also rule out the large share on the far side.
    standing = gaps + [dataclasses.replace(each, unlearned=-each.unlearned) for each in past]
    for count in (each for each in _REFERENCE_COUNTS if each > references):
        # Some checks use only the first few references.
        counts = [count if each.references == references else each.references for each in standing]
        if all(map(_references_settle, standing, counts)):
            return f"{count} references should settle it for {subset.name}."
    if subset.part == "classes":
        return f"No number of references is likely to settle it for {subset.name}. {_EXACT}"
    count = max(references, ADVISED_REFERENCES)
    for growth in _GROWTHS:
        more = _round_up(growth * rows)
        if all(_rows_settle(each, count, (more / rows, max(more / holdout, 1))) for each in gaps):
            return (
                f"More references alone are unlikely to settle it for {subset.name}. About {more:,} such rows should, "
                f"with {max(holdout, more):,} holdout rows and {count} references: audit several requests together."
            )
    return (
        f"No number of references, nor {_GROWTHS[-1]} times the rows, is likely to settle it for {subset.name}: honest "
        f"retrains differ too much beside what the original holds. {_EXACT} {_MEMORISED}"
    )


def _references_settle(gaps: Gaps, count: int) -> bool:
    """The model and the original stay as they are. Only the references' mean moves, and their spread gets surer."""
    then = dataclasses.replace(gaps, references=count)
    drift = (1 - LARGE) * math.sqrt(max(gaps.between, gaps.scatter) * (1 / gaps.references - 1 / count))
    return LARGE * gaps.original - gaps.unlearned > then.critical * then.error + _SPARE * drift


def _rows_settle(gaps: Gaps, count: int, growths: tuple[float, float]) -> bool:
    """Whether a model that forgot would pass on a larger request. One that did not is then likely to be caught."""
    over_rows = gaps.over_rows / np.reshape(growths[: len(gaps.over_rows)], (-1, 1, 1))
    scatter = gaps.scatter * float(np.trace(over_rows.sum(axis=0)) / (np.trace(gaps.over_rows.sum(axis=0)) or 1))
    # Shared noise never shrinks with rows. A few references often show some by chance, so only what is sure counts.
    freedom = gaps.references - 1
    shared = max(gaps.between * freedom / stats.chi2.isf(RISK, freedom) - gaps.scatter, 0)
    then = dataclasses.replace(gaps, over_rows=over_rows, between=scatter + shared, scatter=scatter, references=count)
    return LARGE * gaps.original > (then.critical + _SPARE) * then.error


def _round_up(count: float) -> int:
    """To two digits."""
    unit = 10 ** max(int(math.log10(count)) - 1, 0)
    return math.ceil(count / unit) * unit
