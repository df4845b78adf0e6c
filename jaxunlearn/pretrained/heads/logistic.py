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
from jaxunlearn.curvature.convex.design import Design
from jaxunlearn.curvature.convex.inverse import Inverse
from jaxunlearn.curvature.convex.kernels import Form
from jaxunlearn.curvature.convex.labels import Labels, indices
from jaxunlearn.curvature.convex.losses import terms_for
from jaxunlearn.curvature.convex.objective import Objective, in_float64
from jaxunlearn.curvature.convex.solver import PROMISED, minimise
from jaxunlearn.pretrained.heads.head import Fitted
from jaxunlearn.pretrained.heads.rows import spread


@dataclasses.dataclass(frozen=True, kw_only=True)
class LogisticHead:
    l2: float = 0.05

    def __post_init__(self) -> None:
        require_number("l2", self.l2)

    def require_size(self, rows: int, width: int, classes: int) -> None:
        # The solver keeps some dozens of vectors of the weights' size.
        require_memory(f"A logistic head on {width:,} features", 8 * width * (2 * rows + 64 * classes), "Use fewer.")

    def fit(self, rows: Dataset, labels: Labels) -> Fitted:
        outputs = 1 if len(labels) == 2 else len(labels)
        return self._solved(rows, labels, np.zeros((outputs, rows.read(slice(0, 1)).shape[1] + 1)), None)

    def update(self, old: Fitted, change: Change, labels: Labels) -> Fitted:
        if 2 * len(change.retain) < len(change.before) or not set(labels) <= set(old.labels):
            return self.fit(change.after, labels)
        theta = np.vstack([old.params["kernel"], old.params["bias"]]).T[indices(old.labels, np.array(labels))]
        theta = theta[1:] - theta[:1] if len(labels) == 2 else theta - theta.mean(axis=0)
        return self._solved(change.after, labels, theta, old.solver if labels == old.labels else None)

    def logits(self, params: Any, state: Any, embeddings: np.ndarray) -> np.ndarray:
        return embeddings @ np.asarray(params["kernel"], np.float64) + np.asarray(params["bias"])

    def export(self, solver: Inverse) -> dict[str, np.ndarray]:
        return {}

    def restore(self, arrays: Mapping[str, np.ndarray], rows: Dataset) -> None:
        return None

    @in_float64
    def _solved(self, rows: Dataset, labels: Labels, start: np.ndarray, inverse: Inverse | None) -> Fitted:
        outputs, width = start.shape
        # Many encoders put every row far from the origin. The intercept is free, so centring keeps the optimum.
        x, scale = rows.read().astype(np.float64), spread(rows)
        x -= (centre := x.mean(axis=0))
        x /= scale
        x.flags.writeable = False
        standard = Dataset(x, rows.y, weights=rows.weights)
        start = np.column_stack([start[:, :-1] * scale, start[:, -1] + start[:, :-1] @ centre])
        parts, extent = Design.of(standard, outputs, inherit=False).parts(standard, partial(indices, labels), outputs)
        penalty = np.append(np.full(width - 1, self.l2), 0.0)
        form = Form(terms_for("logistic", outputs), True)
        objective = Objective(form, parts, penalty, np.ones(width, bool), extent=np.append(extent, 1.0))
        minimum = minimise(objective, start, inverse=inverse)
        if (guarantee := minimum.guarantee(PROMISED)) is None:
            raise SolverError(
                f"After {minimum.work.steps} steps the logistic head cannot be shown to be within {PROMISED:g} of its "
                'optimum. Raise l2, or use head="ridge".'
            )
        theta = np.vstack([-minimum.theta, minimum.theta]) / 2 if outputs == 1 else minimum.theta
        kernel = np.ascontiguousarray(theta[:, :-1].T) / scale
        params = {"kernel": kernel, "bias": theta[:, -1] - centre @ kernel}
        return Fitted(params, {}, labels, minimum.inverse or inverse, guarantee)
