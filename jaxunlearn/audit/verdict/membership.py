"""Every membership attack, on every model of an audit."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import special, stats

from jaxunlearn.audit.attacks.membership import lira, rmia_ratio
from jaxunlearn.audit.attacks.roc import caught, separation
from jaxunlearn.audit.reference_models.shadows import Shadows
from jaxunlearn.audit.reporting.figures import Attack, Exposed, Figure, Verdict, finite
from jaxunlearn.audit.scoring.rows import Roles, Subset
from jaxunlearn.audit.scoring.scores import Scores, stacked
from jaxunlearn.audit.verdict.checks import REFERENCES, UNLEARNED, Evidence, aucs, row_errors

_AUC_MARGIN = 0.01
_TAIL_RATE = 0.01
# On the probit scale: from 1 % of the rows to 2 %.
_TAIL_MARGIN = 0.27
_MOST_EXPOSED = 10

# Each attack's title, and the `below` and `directed` of its Evidence.
# The undirected ones ignore the label or the sign, so a row that was pushed too far scores high as well.
KINDS: dict[str, tuple[str, Verdict | None, bool]] = {
    "loss": ("the loss attack", "over_forgotten", True),
    "confidence": ("the confidence attack", "over_forgotten", False),
    "entropy": ("the entropy attack", "over_forgotten", False),
    "lira_offline": ("offline LiRA", "over_forgotten", True),
    "lira_two_sided": ("two-sided LiRA", None, False),
    "rmia": ("RMIA", "over_forgotten", True),
    "lira_online": ("online LiRA", "over_forgotten", True),
    "u_lira": ("U-LiRA", None, False),
}


@dataclasses.dataclass(frozen=True)
class Attacked:
    """One attack's scores, as models by rows."""

    forget: np.ndarray
    holdout: np.ndarray

    def record(self) -> Attack:
        unlearned, original, *reference = map(separation, self.forget[:3], self.holdout[:3])
        return Attack(unlearned, original, reference[0] if reference else None)

    def auc(self, name: str) -> Evidence:
        (title, below, directed), (values, sides) = KINDS[name], aucs(self.forget, self.holdout)
        title, errors = f"the AUC of {title}", row_errors(*sides)
        return Evidence(name, title, "rows", values, errors, _AUC_MARGIN, "leak", below, directed, sides=sides)

    def within(self, name: str, subset: Subset, roles: Roles) -> Evidence:
        """The AUC for those forget rows alone."""
        evidence = Attacked(self.forget[:, subset.rows[roles.attacked]], self.holdout).auc(name)
        return dataclasses.replace(evidence, title=f"{evidence.title} on {subset.name}", subset=subset.name)

    def tail(self, name: str) -> Evidence:
        """A few rows can be plainly exposed and yet leave the AUC as it was."""
        allowed = int(_TAIL_RATE * self.holdout.shape[1])
        hits, false = (
            np.array([caught(*pair, allowed) for pair in zip(side, self.holdout, strict=True)], float)
            for side in (self.forget, self.holdout)
        )
        rates = hits.mean(axis=1)
        # Small counts are skewed. On the probit scale, a shift in every score moves the figure evenly.
        rows = self.forget.shape[1]
        smoothed = (rates * rows + 0.5) / (rows + 1)
        values = stats.norm.ppf(smoothed)
        typical = max(stats.norm.cdf(values[REFERENCES].mean()), _TAIL_RATE)
        sampling = math.sqrt(typical * (1 - typical) * (1 / rows + 1 / self.holdout.shape[1]))
        error = sampling / stats.norm.pdf(stats.norm.ppf(typical))
        title = f"the share of forget rows that {KINDS[name][0]} catches at 1 % false positives"
        # A holdout row counts by moving the threshold, at the slope that the ROC curve of Gaussian scores has there.
        slopes = stats.norm.pdf(values) / stats.norm.pdf(stats.norm.ppf(_TAIL_RATE))
        tested = Evidence(f"{name}_tail", title, "rows", values, [error] * 2, _TAIL_MARGIN, shown=Figure.of(rates))
        return dataclasses.replace(tested, unscaled=rates, sides=(hits, slopes[:, None] * false))


def attacked(models: Sequence[Scores], roles: Roles, shadows: Shadows | None) -> dict[str, Attacked]:
    count = int(roles.attacked.sum())

    def column(field: str) -> np.ndarray:
        return _side_by_side(models, field, roles, roles.compared)

    scores, signals = {"loss": -column("losses")}, column("signal")
    if roles.labels is not None:
        scores |= {"confidence": column("confidence"), "entropy": -column("entropy")}
    if len(models[REFERENCES]) > 1:
        scores["lira_offline"] = _left_out(lira, signals)
        scores["lira_two_sided"] = np.abs(scores["lira_offline"])
        if roles.labels is not None:
            scores["rmia"] = _left_out(rmia_ratio, signals)
    if shadows is not None:
        signals = _side_by_side(models, "signal", roles, shadows.holdout_rows)
        columns = np.concatenate([roles.attacked, np.ones(len(shadows.holdout_rows), bool)])
        for name, fitted in (("lira_online", shadows.trained), ("u_lira", shadows.unlearned)):
            if fitted is not None:
                outs, ins = (np.where(side, fitted, np.nan)[:, columns] for side in (~shadows.members, shadows.members))
                scores[name] = np.stack([lira(target, outs, ins) for target in signals])
    return {name: Attacked(each[:, :count], each[:, count:]) for name, each in scores.items()}


def most_exposed(models: Sequence[Scores], roles: Roles) -> list[Exposed]:
    """By offline LiRA, weighted by the gain in probability: alone it also ranks high rows that all models get right."""
    unseen = roles.compared if roles.compared.any() else slice(None)
    signals = _side_by_side(models, "signal", roles, unseen)
    deviations = lira(signals[UNLEARNED], signals[REFERENCES])
    gains = special.expit(signals[UNLEARNED]) - special.expit(signals[REFERENCES]).mean(axis=0)
    ranked = deviations if roles.labels is None else deviations * np.abs(gains)
    scores, holdout = np.split(ranked, [roles.attacked.sum()])
    losses, ids = stacked(models, "forget", "losses")[:, roles.attacked], roles.ids[roles.attacked]
    worst = np.argsort(-scores, kind="stable")
    return [
        Exposed(
            id=ids[row].item(),
            deviations=float(deviations[row]),
            holdout_share=float(np.mean(holdout >= scores[row])),
            loss=finite(losses[UNLEARNED, row]),
            reference_loss=finite(losses[REFERENCES, row].mean()),
        )
        for row in worst[deviations[worst] > 0][:_MOST_EXPOSED]
    ]


def _side_by_side(models: Sequence[Scores], field: str, roles: Roles, unseen: np.ndarray | slice) -> np.ndarray:
    return np.hstack(
        [stacked(models, "forget", field)[:, roles.attacked], stacked(models, "holdout", field)[:, unseen]]
    )


def _left_out(attack: Callable[[np.ndarray, np.ndarray], np.ndarray], signals: np.ndarray) -> np.ndarray:
    """The attack on every model. A reference is attacked with the others only, as an honest retrain would be."""
    references = signals[REFERENCES]
    own = [attack(target, references) for target in signals[:2]]
    return np.stack(own + [attack(target, np.delete(references, at, 0)) for at, target in enumerate(references)])
