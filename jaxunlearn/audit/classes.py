"""What a model's outputs still show of a forgotten class."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from jaxunlearn.audit.checks import REFERENCES, UNLEARNED, Evidence, aucs, row_errors
from jaxunlearn.audit.distances import RESOLUTION, outputs, row_gaps, with_outputs
from jaxunlearn.audit.figures import Check, Figure
from jaxunlearn.audit.sample import Roles
from jaxunlearn.audit.scores import Scores, stacked

_MARGIN = 0.01
_PROBIT_MARGIN = 0.25
_LEAST_AUC = 1e-3
# A retrain that shares the original's seed moves less than the references do, but never a thousand times less.
_UNMOVED = 1e-3


def recognition(models: Sequence[Scores], roles: Roles) -> Evidence:
    """Less the rate on other rows, so that a broken model that names the class for everything does not know it."""
    sides = [np.isin(stacked(models, "forget", "predicted")[:, roles.in_class], roles.classes).astype(float)]
    if roles.remaining.any():
        sides.append(-1.0 * np.isin(stacked(models, "holdout", "predicted")[:, roles.remaining], roles.classes))
    title = "how much more often the forgotten classes are predicted for their own rows than for others"
    values = np.sum([side.mean(axis=1) for side in sides], axis=0)
    return Evidence("class_recognition", title, "classes", values, row_errors(*sides), _MARGIN)


def detection(models: Sequence[Scores], roles: Roles) -> Evidence:
    """A class that never comes first can still be read off its own logit, whether that is unusually high or low."""

    def log_probability(model: Scores, group: str, rows: np.ndarray) -> np.ndarray:
        own = getattr(model.groups, group).outputs[rows][:, np.isin(np.asarray(model.classes), roles.classes)]
        return own.max(axis=1, initial=-np.inf)

    sides = (("forget", roles.in_class), ("holdout", roles.remaining))
    values, errors = aucs(
        *(np.stack([log_probability(each, *side) for each in with_outputs(models)]) for side in sides)
    )
    title = "the AUC with which the forgotten classes' own probability picks out their rows"
    # On the probit scale, since an AUC near 0 or 1 has no room to stand out.
    probits = stats.norm.ppf(np.clip(values, _LEAST_AUC, 1 - _LEAST_AUC))
    slope = stats.norm.pdf(probits[REFERENCES].mean())
    return Evidence(
        "class_detection",
        title,
        "classes",
        probits,
        np.divide(errors, slope).tolist(),
        _PROBIT_MARGIN,
        below="over_forgotten",
        shown=Figure.of(values.tolist()),
    )


def masking(models: Sequence[Scores], roles: Roles) -> Check:
    """Silencing a logit, in any way, leaves the odds among the other classes exactly as they were."""
    probabilities = outputs(with_outputs(models), "forget", roles.in_class, without=roles.classes)
    changes = np.array([row_gaps(probabilities[1], each).mean() for each in probabilities])
    return unmoved("output_change", "how far the odds among the other classes moved from the original's", changes)


def unmoved(name: str, title: str, changes: np.ndarray) -> Check:
    """A leak if retraining changes something that the method left as it was."""
    least = changes[REFERENCES].min()
    failed = least > 10 * RESOLUTION and changes[UNLEARNED] <= max(_UNMOVED * least, RESOLUTION / 10)
    return Check(name, title, "classes", Figure.of(changes.tolist()), "leak" if failed else None)
