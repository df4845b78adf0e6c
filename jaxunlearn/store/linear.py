"""A store's logistic, SVM and ridge models. A request starts from the earlier weights, in the new preprocessing."""

import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import SolverError
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.curvature.convex.solver import PROMISED
from jaxunlearn.linear.fitting import fit_from
from jaxunlearn.linear.model import theta_of
from jaxunlearn.store.coding import Coding
from jaxunlearn.store.difference import Difference
from jaxunlearn.store.segments import Segments
from jaxunlearn.store.settings import Settings

METHOD = "newton"
GUARANTEE = Guarantee("exact", tolerance=PROMISED)

_LOSSES = {"logistic": "logistic", "svm": "squared_hinge", "ridge": "squared"}
_WEIGHTS = "weights.npy"


class Weights(NamedTuple):
    theta: np.ndarray
    kind: str


def train(
    settings: Settings, segments: Segments, coding: Coding, earlier: tuple[Mapping[str, bytes], Coding] | None
) -> dict[str, bytes]:
    """`earlier` is the files and the preprocessing of the model before this one."""
    rows = segments.rows
    data = Dataset(_inputs(coding, rows.features), coding.targets(rows))
    start = None if earlier is None else _carried(load(settings, earlier[1], earlier[0]).theta, earlier[1], coding)
    try:
        model = fit_from(data, _LOSSES[settings.model], settings.options["l2"], start)
    except SolverError as error:
        raise SolverError(
            f"With l2 = {settings.options['l2']:g}, the model of these rows cannot be shown to be within {PROMISED:g} "
            "of its optimum. Nothing was changed. Fit a new store with a higher l2, on the rows that are to remain."
        ) from error
    np.save(file := io.BytesIO(), theta_of(model))
    return {_WEIGHTS: file.getvalue()}


def load(settings: Settings, coding: Coding, files: Mapping[str, bytes]) -> Weights:
    return Weights(np.load(io.BytesIO(files[_WEIGHTS]), allow_pickle=False), settings.model)


def outputs(model: Weights, coding: Coding, features: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Each row's value or the position of its class, and the probabilities if the model has any."""
    scores = _inputs(coding, features) @ model.theta[:, :-1].T + model.theta[:, -1]
    if model.kind == "ridge":
        return scores[:, 0], None
    scores = np.hstack([np.zeros_like(scores), scores]) if scores.shape[1] == 1 else scores
    return scores.argmax(axis=1), softmax(scores, axis=1) if model.kind == "logistic" else None


def share_retrained(
    settings: Settings, before: tuple[Segments, Coding], after: tuple[Segments, Coding]
) -> float | None:
    """None, as nothing is trained from scratch."""


def difference(stored: Weights, refitted: Weights) -> Difference | None:
    distance, size = np.linalg.norm(stored.theta - refitted.theta), float(np.linalg.norm(refitted.theta))
    if distance <= PROMISED * max(size, 1.0):
        return None
    return Difference(f"its weights are {distance:.2g} from those of a refit")


def _inputs(coding: Coding, features: Any) -> Any:
    encoder = coding.encoder
    return encoder.encode(features, sparse=encoder.width > 3 * len(encoder.positions))


def _carried(earlier: np.ndarray, old: Coding, new: Coding) -> np.ndarray | None:
    """The earlier weights in the new columns. None if they would be no better a start than zero."""
    if old.classes != new.classes:
        return None
    before, after = old.encoder, new.encoder
    theta = np.zeros((len(earlier), after.width + 1))
    theta[:, -1] = earlier[:, -1]
    for name, places in after.positions.items():
        if places and name in after.scales and before.positions[name] and name in before.scales:
            # Both are standardised, so the weight is of the right size even if an extreme value came or went.
            theta[:, places[0]] = earlier[:, before.positions[name][0]]
        known = dict(zip(before.categories.get(name, ()), before.positions[name], strict=False))
        for category, place in zip(after.categories.get(name, ()), places, strict=False):
            theta[:, place] = earlier[:, known[category]] if category in known else 0
    return theta
