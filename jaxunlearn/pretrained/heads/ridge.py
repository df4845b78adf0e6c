"""The default head: ridge regression on one-hot labels, over random features of the embeddings."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import require_count, require_number
from jaxunlearn.core.limits import MOST_WIDTH, require_memory
from jaxunlearn.curvature import ridge
from jaxunlearn.curvature.convex.labels import Labels, indices
from jaxunlearn.curvature.random_features import RandomFeatures
from jaxunlearn.curvature.ridge import LARGEST, Ridge, Rows
from jaxunlearn.pretrained.heads.head import Fitted
from jaxunlearn.pretrained.heads.rows import scales

_CHUNK_ROWS, _MANY_CLASSES = 1024, 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class RidgeHead:
    l2: float | None = None
    features: int = 4096
    bandwidth: float = 1.4
    sharpness: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require_number("l2", 1 if self.l2 is None else self.l2)
        require_count("features", self.features, most=MOST_WIDTH)
        require_number("bandwidth", self.bandwidth)
        require_number("sharpness", 1 if self.sharpness is None else self.sharpness)
        require_count("seed", self.seed, least=0)

    def require_size(self, rows: int, width: int, classes: int) -> None:
        ridge.require_size(rows, self.features, classes, "Pass fewer features=.")
        what = f"Mapping embeddings of width {width:,} to {self.features:,} random features"
        require_memory(what, 32 * width * self.features, 'Use a narrower encoder, or head="logistic".')

    def fit(self, rows: Dataset, labels: Labels) -> Fitted:
        drawn = RandomFeatures.draw(rows.read(slice(0, 1)).shape[1], self.features, self.seed)
        state = {**drawn._asdict(), "spread": scales(rows)["spread"]}
        terms = self._rows(state, rows, labels, _unit(rows), 1)
        return self._fitted(
            Ridge.fit(terms, self.features, len(labels), self._penalty(rows, len(labels))), state, labels
        )

    def update(self, old: Fitted, change: Change, labels: Labels) -> Fitted:
        after, count = change.after, len(change.forget) + len(change.replacement)
        unit = _unit(after)
        # The sums serve only while the rows that remain would choose the same scales.
        same_scales = scales(after)["spread"] == old.state["spread"] and unit == _unit(change.before)
        same_penalty = old.solver is not None and old.solver.penalty == self._penalty(after, len(labels))
        if count >= len(after) or not (same_scales and same_penalty):
            return self.fit(after, labels)
        solver = old.solver if labels == old.labels else old.solver.with_outputs(indices(old.labels, np.array(labels)))
        terms = itertools.chain(
            self._rows(old.state, change.forget, labels, unit, -1),
            self._rows(old.state, change.replacement, labels, unit, 1),
        )
        return self._fitted(solver.changed(terms, count), old.state, labels)

    def logits(self, params: Any, state: Any, embeddings: np.ndarray) -> np.ndarray:
        kernel = np.asarray(params["kernel"], np.float64) / LARGEST
        chunks = (embeddings[span] for span in batches.spans(len(embeddings), _CHUNK_ROWS))
        return np.concatenate([ridge.product(self._features(state, chunk), kernel) for chunk in chunks])

    def export(self, solver: Ridge) -> dict[str, np.ndarray]:
        return solver.export()

    def restore(self, arrays: Mapping[str, np.ndarray], rows: Dataset) -> Ridge | None:
        return Ridge.restore(arrays, self._penalty(rows, arrays["moments"].shape[1])) if "gram" in arrays else None

    def _features(self, state: Any, embeddings: np.ndarray) -> np.ndarray:
        return RandomFeatures(state["directions"], state["phases"])(embeddings, self.bandwidth * float(state["spread"]))

    def _rows(self, state: Any, rows: Dataset, labels: Labels, unit: float, sign: int) -> Iterator[Rows]:
        if not len(rows):
            return
        classes, factors = indices(labels, rows.y)[:, None], np.sqrt(rows.weights / unit)[:, None]
        for span, embeddings in rows.chunks(_CHUNK_ROWS):
            features = self._features(state, embeddings)
            if (factors[span] != 1).any():
                features = np.rint(features * factors[span])
            yield Rows(features, np.rint(LARGEST * factors[span]) * (classes[span] == np.arange(len(labels))), sign)

    def _penalty(self, rows: Dataset, classes: int) -> float:
        """`l2` is for features whose squares sum to 1, and weights as they were given."""
        # Few classes lie along few directions, and the others only add noise.
        l2 = self.l2 or (0.25 if classes < _MANY_CLASSES else 0.07)
        return l2 * self.features / 2 * LARGEST**2 / _unit(rows)

    def _fitted(self, solver: Ridge, state: dict[str, np.ndarray], labels: Labels) -> Fitted:
        sharpness = ridge.sharpness(len(labels)) if self.sharpness is None else self.sharpness
        return Fitted({"kernel": solver.weights(sharpness)}, state, labels, solver, ridge.EXACT)


def _unit(rows: Dataset) -> float:
    """The least power of two that no row's weight exceeds."""
    fraction, exponent = math.frexp(rows.weights.max())
    return math.ldexp(1.0, exponent - (fraction == 0.5))
