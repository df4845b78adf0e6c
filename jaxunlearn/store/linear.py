"""A store's logistic, SVM and ridge models. A request starts from the earlier weights, in the new preprocessing."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxunlearn.checkpoint import storage
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import SolverError
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.curvature.convex.solver import PROMISED
from jaxunlearn.linear.fitting import fit_from
from jaxunlearn.linear.model import LinearModel, theta_of
from jaxunlearn.store.coding import Coding
from jaxunlearn.store.difference import Difference
from jaxunlearn.store.rows import Rows
from jaxunlearn.store.settings import Settings

METHOD = "newton"
GUARANTEE = Guarantee("exact", tolerance=PROMISED)

_LOSSES = {"logistic": "logistic", "svm": "squared_hinge", "ridge": "squared"}


def train(
    settings: Settings, rows: Rows, coding: Coding, folder: Path | None, earlier: tuple[Path, Coding] | None
) -> LinearModel:
    """`earlier` is the folder and the preprocessing of the model before this one."""
    data = Dataset(_inputs(coding, rows.features), coding.targets(rows))
    start = None if earlier is None else _carried(*earlier, coding)
    try:
        model = fit_from(data, _LOSSES[settings.model], settings.options["l2"], start)
    except SolverError as error:
        raise SolverError(
            f"With l2 = {settings.options['l2']:g}, the model of these rows cannot be shown to be within {PROMISED:g} "
            "of its optimum. Nothing was changed. Fit a new store with a higher l2, on the rows that are to remain."
        ) from error
    if folder is not None:
        storage.save(model, folder)
    return model


def load(settings: Settings, coding: Coding, folder: Path) -> LinearModel:
    return storage.load(folder)


def outputs(model: LinearModel, coding: Coding, features: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Each row's value or the position of its class, and the probabilities if the model has any."""
    x = Dataset(_inputs(coding, features))
    if model.loss_name != "logistic":
        return model.predict(x), None
    probabilities = model.probabilities(x)
    return probabilities.argmax(axis=1), probabilities


def share_retrained(settings: Settings, before: tuple[Rows, Coding], after: tuple[Rows, Coding]) -> float | None:
    """None, as nothing is trained from scratch."""


def difference(stored: LinearModel, refitted: LinearModel) -> Difference | None:
    distance, size = np.linalg.norm(theta_of(stored) - theta_of(refitted)), float(np.linalg.norm(theta_of(refitted)))
    if distance <= PROMISED * max(size, 1.0):
        return None
    return Difference(f"its weights are {distance:.2g} from those of a refit")


def _inputs(coding: Coding, features: Any) -> Any:
    encoder = coding.encoder
    return encoder.encode(features, sparse=encoder.width > 3 * len(encoder.positions))


def _carried(folder: Path, old: Coding, new: Coding) -> np.ndarray | None:
    """The earlier weights in the new columns. None if they would be no better a start than zero."""
    if old.classes != new.classes:
        return None
    before, after = old.encoder, new.encoder
    theta = np.zeros((len(earlier := theta_of(storage.load(folder))), after.width + 1))
    theta[:, -1] = earlier[:, -1]
    for name, places in after.positions.items():
        if places and name in after.scales and before.positions[name] and name in before.scales:
            # Both are standardised, so the weight is of the right size even if an extreme value came or went.
            theta[:, places[0]] = earlier[:, before.positions[name][0]]
        known = dict(zip(before.categories.get(name, ()), before.positions[name], strict=False))
        for category, place in zip(after.categories.get(name, ()), places, strict=False):
            theta[:, place] = earlier[:, known[category]] if category in known else 0
    return theta
