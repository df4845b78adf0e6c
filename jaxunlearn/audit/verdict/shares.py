"""The share of the original's signal that is left in a model, with Fieller's (1954) interval for a ratio.

A model holds the share s if its gap to the references, less s times the original's, is zero but for noise. The
interval is every s for which that is plausible, so it widens of itself as the original's own gap grows uncertain.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from scipy import stats

from jaxunlearn.audit.reporting.figures import Check, Share
from jaxunlearn.audit.verdict.checks import REFERENCES, ROW_FREEDOM, Evidence, judged

# A pass must rule out this share.
LARGE = 0.5
# The chance that an end of the interval is on the wrong side.
RISK = 0.05
_TINY = 1e-30


@dataclasses.dataclass(frozen=True)
class Gaps:
    """How far the model and the original are from the references on one check, and the noise in that.

    Attributes:
        over_rows: For each side of the figure (forget rows, then any holdout rows), the covariance of the two gaps.
        between: The variance of the figure between references.
        scatter: The part of `between` that comes from each row varying on its own, which `over_rows` counts already.
        row_freedom: The degrees of freedom of `over_rows`.
    """

    unlearned: float
    original: float
    over_rows: np.ndarray
    between: float
    scatter: float
    references: int
    row_freedom: int

    @classmethod
    def of(cls, evidence: Evidence) -> Self:
        """It takes two references or more."""
        values = evidence.values if evidence.unscaled is None else evidence.unscaled
        references = values[REFERENCES]
        unlearned, original = values[:2] - references.mean()
        if evidence.sides:
            over_rows = np.stack(list(map(_covariance, evidence.sides)))
            scatter, freedom = sum(map(_scatter, evidence.sides)), min(side.shape[1] for side in evidence.sides) - 1
        else:
            over_rows, scatter = np.diag(np.square(evidence.errors))[None], evidence.errors[0] ** 2
            freedom = ROW_FREEDOM
        return cls(unlearned, original, over_rows, references.var(ddof=1), scatter, len(references), max(freedom, 1))

    @property
    def shared(self) -> float:
        """The variance by which a retrain moves all the rows as one."""
        return max(self.between - self.scatter, 0)

    @property
    def covariance(self) -> np.ndarray:
        """Of the two gaps. Each has the noise of its own training, and both have that of the references' mean."""
        return self.over_rows.sum(axis=0) + self.shared * (np.eye(2) + 1 / self.references)

    @property
    def error(self) -> float:
        """The standard error of the model's gap less the large share of the original's."""
        weights = np.array([1, -LARGE])
        return math.sqrt(max(weights @ self.covariance @ weights, 0))

    @property
    def critical(self) -> float:
        """Student's quantile, with Satterthwaite's degrees of freedom: few where the references' spread decides."""
        from_retrains = max(self.between, self.scatter, _TINY) * (1 + LARGE**2 + (1 - LARGE) ** 2 / self.references)
        freedom = (self.references - 1) * max(self.error**2 / from_retrains, 1) ** 2
        return float(stats.t.isf(RISK, min(freedom, self.row_freedom)))

    @property
    def sharpness(self) -> float:
        """How well the check tells a retrain from the large share. The audited model has no say in it."""
        retrain = max(self.between, self.scatter) * (1 + (1 - LARGE) ** 2 / self.references)
        return float(LARGE * self.original / math.sqrt(retrain + LARGE**2 * self.covariance[1, 1] + _TINY))

    def interval(self) -> tuple[float, float] | None:
        """None if the original's gap could be zero, when no share is ruled out."""
        gaps = np.array([self.unlearned, self.original])
        (constant, linear), (_, square) = np.outer(gaps, gaps) - self.critical**2 * self.covariance
        if square <= 0:
            return None
        reach = math.sqrt(max(linear**2 - square * constant, 0))
        return float((linear - reach) / square), float((linear + reach) / square)


def judged_with_shares(evidence: Sequence[Evidence], alpha: float) -> list[Check]:
    return [
        dataclasses.replace(check, share=share, sharpness=Gaps.of(each).sharpness)
        if check.detects_original and (share := share_left(each))
        else check
        for check, each in zip(judged(evidence, alpha), evidence, strict=True)
    ]


def share_left(evidence: Evidence) -> Share | None:
    """None if it has no bounds, as with one reference, which says nothing of the noise between retrains."""
    if len(evidence.values[REFERENCES]) < 2 or not (interval := (gaps := Gaps.of(evidence)).interval()):
        return None
    value = float(gaps.unlearned / gaps.original)
    return Share(value, min(interval[0], value), max(interval[1], value), evidence.name, evidence.title)


def rules_out(share: Share | None) -> bool:
    return share is not None and share.high < LARGE


def objects(share: Share | None) -> bool:
    """Whether a check other than the sharpest stands in the way of a pass, since a model can hide from one attack.

    One that barely catches the original could rule out the large share for no model, however honest. It is enough
    if such a check shows no sign of any signal, at a level that makes no allowance for the number of checks.
    """
    return share is None or not (rules_out(share) or (share.low <= 0 and share.value < LARGE))


def overshoots(evidence: Evidence, share: Share | None) -> bool:
    """Whether an attack finds the rows fitted worse than by a retrain, perhaps by the large share.

    Rows that were pushed too far cancel rows that were kept, so the other checks may then miss a signal.
    """
    is_two_sided = evidence.part == "rows" and evidence.below is not None
    return is_two_sided and share is not None and share.high < 0 and share.low <= -LARGE


def deciding(catching: Sequence[Check]) -> Check:
    """Of the checks that catch the original on some rows, the one that must rule out the large share for a pass."""
    sharpest = max(catching, key=lambda check: check.sharpness)
    if not rules_out(sharpest.share):
        return sharpest
    return max((check for check in catching if objects(check.share)), key=most_left, default=sharpest)


def most_left(check: Check) -> float:
    return check.share.high if check.share else math.inf


def _covariance(side: np.ndarray) -> np.ndarray:
    rows = side.shape[1]
    return np.cov(side[:2] - side[REFERENCES].mean(axis=0), ddof=min(1, rows - 1)) / rows


def _scatter(side: np.ndarray) -> float:
    """From the residuals of a two-way layout of references by rows."""
    references, rows = side[REFERENCES], side.shape[1]
    centred = references - references.mean(axis=1, keepdims=True)
    return float(centred.var(axis=0, ddof=1).sum()) / (rows * max(rows - 1, 1))
