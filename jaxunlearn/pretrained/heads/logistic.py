"""A logistic regression on the embeddings, by the solver of the linear models."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import SolverError, require_number
from jaxunlearn.core.limits import require_memory
from jaxunlearn.curvature.convex.labels import Labels, indices
from jaxunlearn.curvature.convex.losses import terms_for
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.parts import Form
from jaxunlearn.curvature.convex.preconditioners.inverse import Inverse
from jaxunlearn.curvature.convex.rows.design import Design
from jaxunlearn.curvature.convex.rows.device import in_float64
from jaxunlearn.curvature.convex.solver import PROMISED, minimise
from jaxunlearn.pretrained.heads.head import Fitted
from jaxunlearn.pretrained.heads.rows import scales


@dataclasses.dataclass(frozen=True, kw_only=True)
class LogisticHead:
    l2: float = 0.05

    def __post_init__(self) -> None:
        require_number("l2", self.l2)

    def require_size(self, rows: int, width: int, classes: int) -> None:
        # The solver keeps some dozens of vectors of the weights' size.
        require_memory(f"A logistic head on {width:,} features", 8 * width * (2 * rows + 64 * classes), "Use fewer.")

    def fit(self, rows: Dataset, labels: Labels) -> Fitted:
        state = scales(rows)
        start = np.zeros((1 if len(labels) == 2 else len(labels), len(state["centre"]) + 1))
        return self._solved(rows, labels, state, start, None)

    def update(self, old: Fitted, change: Change, labels: Labels) -> Fitted:
        if 2 * len(change.retain) < len(change.before) or not set(labels) <= set(old.labels):
            return self.fit(change.after, labels)
        state = scales(change.after)
        theta = by_class(old.params, old.state, state)[indices(old.labels, np.array(labels))]
        theta = theta[1:] - theta[:1] if len(labels) == 2 else theta - theta.mean(axis=0)
        return self._solved(change.after, labels, state, theta, old.solver if labels == old.labels else None)

    def logits(self, params: Any, state: Any, embeddings: np.ndarray) -> np.ndarray:
        return _standardised(embeddings, state) @ np.asarray(params["kernel"]) + np.asarray(params["bias"])

    def export(self, solver: Inverse) -> dict[str, np.ndarray]:
        return {}

    def restore(self, arrays: Mapping[str, np.ndarray], rows: Dataset) -> None:
        return None

    def objective(self, rows: Dataset, labels: Labels, state: Any) -> Objective:
        (x := _standardised(rows.read(), state)).flags.writeable = False  # or the Dataset would copy them
        standard, outputs = Dataset(x, rows.y, weights=rows.weights), 1 if len(labels) == 2 else len(labels)
        parts, extent = Design.of(standard, outputs, inherit=False).parts(standard, partial(indices, labels), outputs)
        penalty, form = np.append(np.full(x.shape[1], self.l2), 0.0), Form(terms_for("logistic", outputs), True)
        return Objective(form, parts, penalty, np.ones(len(penalty), bool), extent=np.append(extent, 1.0))

    @in_float64
    def _solved(self, rows: Dataset, labels: Labels, state: Any, start: np.ndarray, inverse: Inverse | None) -> Fitted:
        minimum = minimise(self.objective(rows, labels, state), start, inverse=inverse)
        if (guarantee := minimum.guarantee(PROMISED)) is None:
            raise SolverError(
                f"After {minimum.work.steps} steps the logistic head cannot be shown to be within {PROMISED:g} of its "
                'optimum. Raise l2, or use head="ridge".'
            )
        theta = np.vstack([-minimum.theta, minimum.theta]) / 2 if len(labels) == 2 else minimum.theta
        params = {"kernel": np.ascontiguousarray(theta[:, :-1].T), "bias": theta[:, -1].copy()}
        return Fitted(params, state, labels, minimum.inverse or inverse, guarantee)


def by_class(params: Any, state: Any, wanted: Any) -> np.ndarray:
    """A row for each class, of weights and then the intercept, for embeddings standardised as `wanted` says."""
    kernel = np.asarray(params["kernel"], np.float64)
    bias = np.asarray(params["bias"]) + _standardised(np.asarray(wanted["centre"]), state) @ kernel
    return np.vstack([kernel * (float(wanted["spread"]) / float(state["spread"])), bias]).T


def _standardised(embeddings: np.ndarray, state: Any) -> np.ndarray:
    """Many encoders put every row far from the origin, which would make the problem badly conditioned."""
    return (embeddings.astype(np.float64) - np.asarray(state["centre"])) / float(state["spread"])
