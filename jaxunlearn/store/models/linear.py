"""A store's logistic, SVM and ridge models. Each is a bare array, so that neither a request nor an answer loads JAX."""

import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxunlearn.core.errors import StorageError
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.curvature.convex.solver import PROMISED
from jaxunlearn.store.data.segments import Segments
from jaxunlearn.store.difference import Difference
from jaxunlearn.store.models.coding import Coding
from jaxunlearn.store.models.objective import shape_of
from jaxunlearn.store.models.optimum import optimum
from jaxunlearn.store.settings import Settings

METHOD = "newton"
GUARANTEE = Guarantee("exact", tolerance=PROMISED)
_WEIGHTS = "weights.npy"


class Linear(NamedTuple):
    """
    Attributes:
        theta: A row for each output: a coefficient for each encoded column, and then the intercept.
    """

    theta: np.ndarray
    logistic: bool


def train(
    settings: Settings, segments: Segments, coding: Coding, earlier: tuple[Mapping[str, bytes], Coding] | None
) -> dict[str, bytes]:
    """`earlier` is the files and the preprocessing of the model before this one."""
    start = earlier and (load(settings, earlier[1], earlier[0]).theta, earlier[1])
    return files_of(optimum(settings, list(segments), coding, start))


def files_of(theta: np.ndarray) -> dict[str, bytes]:
    np.save(file := io.BytesIO(), np.ascontiguousarray(theta, "<f8"), allow_pickle=False)
    return {_WEIGHTS: file.getvalue()}


def load(settings: Settings, coding: Coding, files: Mapping[str, bytes]) -> Linear:
    problem = f"The store's {_WEIGHTS} is not a float64 array of shape {shape_of(coding)}. Restore a backup."
    try:
        theta = np.lib.format.read_array(io.BytesIO(files[_WEIGHTS]), allow_pickle=False)
    except (KeyError, ValueError, MemoryError) as error:
        raise StorageError(problem) from error
    if theta.shape != shape_of(coding) or theta.dtype != "<f8":
        raise StorageError(problem)
    return Linear(theta, settings.model == "logistic")


def outputs(model: Linear, coding: Coding, features: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Each row's value or the position of its class, and the probabilities if the model has any."""
    encoder = coding.encoder
    x = encoder.encode(features, sparse=encoder.width > 3 * (len(encoder.positions) + sum(encoder.embeddings.values())))
    z = x @ model.theta[:, :-1].T + model.theta[:, -1]
    if coding.classes is None:
        return z[:, 0], None
    if len(model.theta) == 1:
        z = np.column_stack([np.zeros(len(z)), z])
    if not model.logistic:
        return z.argmax(axis=1), None
    odds = np.exp(z - z.max(axis=1, keepdims=True))
    return z.argmax(axis=1), odds / odds.sum(axis=1, keepdims=True)


def share_retrained(
    settings: Settings, before: tuple[Segments, Coding], after: tuple[Segments, Coding]
) -> float | None:
    """None, as nothing is trained from scratch."""


def difference(stored: Linear, refitted: Linear) -> Difference | None:
    distance, size = np.linalg.norm(stored.theta - refitted.theta), float(np.linalg.norm(refitted.theta))
    if distance <= PROMISED * max(size, 1.0):
        return None
    return Difference(f"its weights are {distance:.2g} from those of a refit")
