"""The joint head's normal equations. Its features are bytes, so every sum is exact, in any order."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.linalg import lapack

from jaxunlearn.core.data.batches import spans
from jaxunlearn.curvature import ridge
from jaxunlearn.sisa.joint.features import LARGEST

# So many products of two bytes add up to less than 2²⁴, which float32 holds. It multiplies twice as fast as float64.
_CHUNK_ROWS = 1024
# A weighted row keeps this many steps in each unit, which makes it a row of the size that `ridge` allows.
_STEPS = 256
# As a share of a row's mean squared distance from the mean. It was chosen on validation rows.
_L2 = 0.02
# As a share of the trace: the least with which `ridge` can prove its solution.
_LEAST_L2 = 3e-8


class Sums:
    """The Gram matrix of each shard's features and of `constant_and_targets`, while some of its columns are made anew.

    Rows come as a tile of bytes for each of those, and with the square roots of their weights, which are at most 1.
    """

    def __init__(self, packed: np.ndarray | None, renewed: np.ndarray, width: int, classes: int) -> None:
        """`packed` is the triangle that `solved` gave before, and `renewed` a mask of the shards."""
        self._renewed, self._classes = np.append(renewed, packed is None), classes
        self._new = self._renewed.repeat([width] * len(renewed) + [1 + classes])
        size, new = len(self._new), int(self._new.sum())
        self._gram = np.zeros((size, size), order="F") if packed is None else lapack.dtpttr(size, packed)[0]
        self._across, self._within = np.zeros((new, size - new)), np.zeros((new, new))

    def amend(self, tiles: Sequence[np.ndarray], factors: np.ndarray, sign: int) -> None:
        """Add rows to the sums among the columns that are kept, or with a `sign` of −1 take them out."""
        for rows in _chunks(tiles, factors):
            self._gram = ridge.added(self._gram, rows.astype(np.float64), sign)

    def add(self, tiles: Sequence[np.ndarray], factors: np.ndarray) -> None:
        """Add rows to the sums of the new columns, which need every row."""
        kept, new = ([tiles[at] for at in np.flatnonzero(mask)] for mask in (~self._renewed, self._renewed))
        others = _chunks(kept, factors)
        for rows in _chunks(new, factors) if new else ():
            self._within += rows.T @ rows
            if kept:
                self._across += rows.T @ next(others)

    def solved(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """The weights, whose last row is the constant's, and the upper triangle of the sums. It is the last call."""
        gram, new, kept, split = self._gram, self._new, ~self._new, -self._classes
        gram[np.ix_(new, new)] = self._within
        gram[np.ix_(new, kept)], gram[np.ix_(kept, new)] = self._across, self._across.T
        del self._gram, self._within, self._across
        packed = lapack.dtrttp(gram)[0]
        packed += 0.0  # turns any −0.0 that a row left into 0.0
        gram, moments = gram[:split, :split].copy(order="F"), gram[:split, split:].copy(order="F")
        trace = gram.trace()
        spread = trace - np.square(gram[:, -1]).sum() / gram[-1, -1]
        solver = ridge.Ridge.of_sums(gram, moments, max(_L2 * spread / rows, _LEAST_L2 * trace))
        return solver.weights(ridge.sharpness(self._classes) / LARGEST), packed


def constant_and_targets(labels: np.ndarray, classes: int) -> np.ndarray:
    return np.column_stack([np.ones(len(labels), bool), labels[:, None] == np.arange(classes)]) * np.int8(LARGEST)


def _chunks(tiles: Sequence[np.ndarray], factors: np.ndarray) -> Iterator[np.ndarray]:
    for span in spans(len(factors), _CHUNK_ROWS) if len(factors) else ():
        rows = np.concatenate([tile[span] for tile in tiles], axis=1, dtype=np.float32)
        yield rows if (factors[span] == 1).all() else np.rint(rows * (_STEPS * factors[span, None])) / _STEPS
