"""What a head is: settings that are fixed beforehand, and the weights that they give for some embedded rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.curvature.convex.labels import Labels


class Fitted(NamedTuple):
    """
    Attributes:
        solver: What makes the next request quick. It may hold forgotten rows, so only `Head.export` may write it.
    """

    params: dict[str, np.ndarray]
    state: dict[str, np.ndarray]
    labels: Labels
    solver: Any
    guarantee: Guarantee | None = None


class Head(Protocol):
    def require_size(self, rows: int, width: int, classes: int) -> None:
        """Raise if that many embeddings of that width are more than the head or the memory can take."""

    def fit(self, rows: Dataset, labels: Labels) -> Fitted: ...

    def update(self, old: Fitted, change: Change, labels: Labels) -> Fitted:
        """As `fit(change.after, labels)`, but sooner."""

    def logits(self, params: Any, state: Any, embeddings: np.ndarray) -> np.ndarray: ...

    def export(self, solver: Any) -> dict[str, np.ndarray]:
        """As much of the solver as is computed from the present rows alone."""

    def restore(self, arrays: Mapping[str, np.ndarray], rows: Dataset) -> Any: ...
