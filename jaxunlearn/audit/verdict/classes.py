"""What a model's outputs still show of each forgotten class. In a pool, a large class would hide a small one."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

from jaxunlearn.audit.reporting.figures import Check, Figure
from jaxunlearn.audit.scoring.rows import FEWEST_ROWS, Roles, Subset
from jaxunlearn.audit.scoring.scores import Scores, stacked
from jaxunlearn.audit.verdict.checks import REFERENCES, UNLEARNED, Evidence, aucs, row_errors
from jaxunlearn.audit.verdict.distances import RESOLUTION, outputs, row_gaps, with_outputs

_MARGIN = 0.01
# No retrain names a class that it never saw this often, unless the references or the other rows show that it does.
MOST_NAMED = 0.05
_PROBIT_MARGIN = 0.25
_LEAST_AUC = 1e-3
# A retrain that shares the original's seed moves less than the references do, but never a thousand times less.
_UNMOVED = 1e-3


def class_checks(models: Sequence[Scores], roles: Roles) -> tuple[list[Evidence], list[Check]]:
    """The tests and the rules. That a class is still predicted shows on a single row; the others need more."""
    if not (subsets := [each for each in roles.subsets if each.part == "classes"]):
        return [], []
    forget, holdout = stacked(models, "forget", "predicted"), stacked(models, "holdout", "predicted")
    evidence, rules = [], []
    for each in subsets:
        evidence.append(_recognition(forget[:, each.rows], holdout[:, roles.remaining], each))
        if each.rows.sum() >= FEWEST_ROWS:
            evidence += [_detection(models, roles, each)] if roles.remaining.sum() >= FEWEST_ROWS else []
            rules.append(_masking(models, roles, each))
    return evidence, rules


def _recognition(own: np.ndarray, others: np.ndarray, subset: Subset) -> Evidence:
    """Less the rate on other rows, so that a broken model that names the class for everything does not know it."""
    sides = [sign * (side == subset.label) for sign, side in ((1.0, own), (-1.0, others)) if side.size]
    rates = [side.mean(axis=1) for side in sides]
    errors, rows = row_errors(*sides), sum(1 / side.shape[1] for side in sides)
    for model, error in enumerate(errors):
        # A few rows say little of their own spread, so it is held to that of rows which are named by chance.
        chance = max(rates[0][REFERENCES].mean(), -rates[-1][model])
        least, most = (math.sqrt(rate * rows) for rate in (chance, max(chance, MOST_NAMED)))
        errors[model] = min(max(error, least), most)
    title = f"how much more often {subset.name} is predicted for its own rows than for others"
    values = np.sum(rates, axis=0)
    return Evidence("class_recognition", title, "classes", values, errors, _MARGIN, subset=subset.name, sides=sides)


def _detection(models: Sequence[Scores], roles: Roles, subset: Subset) -> Evidence:
    """A class that never comes first can still be read off its own logit, whether that is unusually high or low."""

    def log_probabilities(group: str, rows: np.ndarray) -> np.ndarray:
        own = (getattr(each.groups, group).outputs[:, each.classes == subset.label] for each in with_outputs(models))
        return np.stack([column[rows].max(axis=1, initial=-np.inf) for column in own])

    values, sides = aucs(log_probabilities("forget", subset.rows), log_probabilities("holdout", roles.remaining))
    title = f"the AUC with which the probability of {subset.name} picks out its rows"
    # On the probit scale, since an AUC near 0 or 1 has no room to stand out.
    probits = stats.norm.ppf(np.clip(values, _LEAST_AUC, 1 - _LEAST_AUC))
    slope = stats.norm.pdf(probits[REFERENCES].mean())
    return Evidence(
        "class_detection",
        title,
        "classes",
        probits,
        np.divide(row_errors(*sides), slope).tolist(),
        _PROBIT_MARGIN,
        below="over_forgotten",
        shown=Figure.of(values),
        subset=subset.name,
        unscaled=values,
        sides=sides,
    )


def _masking(models: Sequence[Scores], roles: Roles, subset: Subset) -> Check:
    """Silencing a logit, in any way, leaves the odds among the other classes exactly as they were."""
    probabilities = outputs(with_outputs(models), "forget", subset.rows, without=roles.classes)
    changes = np.array([row_gaps(probabilities[1], each).mean() for each in probabilities])
    title = f"how far the odds among the other classes moved from the original's, on {subset.name}"
    return unmoved("output_change", title, changes, subset.name)


def unmoved(name: str, title: str, changes: np.ndarray, subset: str) -> Check:
    """A leak if retraining changes something that the method left as it was."""
    least = changes[REFERENCES].min()
    failed = least > 10 * RESOLUTION and changes[UNLEARNED] <= max(_UNMOVED * least, RESOLUTION / 10)
    return Check(name, title, "classes", Figure.of(changes), "leak" if failed else None, subset=subset)
