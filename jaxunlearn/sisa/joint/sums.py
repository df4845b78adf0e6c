"""The joint head's normal equations. Its features are bytes, so every sum is exact, in any order."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import compress

import numpy as np
from scipy.linalg import lapack

from jaxunlearn.core.data.batches import spans
from jaxunlearn.curvature import ridge
from jaxunlearn.sisa.joint.features import LARGEST
from jaxunlearn.sisa.joint.tiles import Block

# So many products of two bytes add up to less than 2²⁴, which float32 holds. It multiplies twice as fast as float64.
_CHUNK_ROWS = 1024
# A weighted row keeps this many steps in each unit, which makes it a row of the size that `ridge` allows.
_STEPS = 256
# As a share of a row's mean squared distance from the mean. It was chosen on validation rows.
_L2 = 0.02
# As a share of the trace: the least with which `ridge` can prove its solution.
_LEAST_L2 = 3e-8


class Sums:
    """The Gram matrix of each shard's features, a constant and the one-hot labels, while some columns are made anew."""

    def __init__(
        self, packed: np.ndarray | None, renewed: np.ndarray, width: int, labels: np.ndarray, unit: float
    ) -> None:
        """
        Args:
            packed: The triangle that `solved` gave before, if any of it is kept.
            renewed: A mask of the shards.
            unit: The largest weight of a row.
        """
        self._renewed, self._width, self._labels, self._unit = np.append(renewed, packed is None), width, labels, unit
        self._new = self._renewed.repeat([width] * len(renewed) + [1 + len(labels)])
        size, new = len(self._new), int(self._new.sum())
        self._gram = np.zeros((size, size), order="F") if packed is None else lapack.dtpttr(size, packed)[0]
        self._across, self._within = np.zeros((size - new, new)), np.zeros((new, new))

    def exchange(self, old: Block, new: Block) -> None:
        """In the sums among the kept columns, replace those of a shard's rows that have changed."""
        (before, old_factors), (after, new_factors) = self._terms(old), self._terms(new)
        _, then, now = np.intersect1d(old.rows.ids, new.rows.ids, assume_unique=True, return_indices=True)
        same = old_factors[then] == new_factors[now]
        for first, second in compress(zip(before, after, strict=True), ~self._renewed):
            same &= (first[then] == second[now]).all(axis=1)
        for tiles, factors, stay, sign in ((before, old_factors, then[same], -1), (after, new_factors, now[same], 1)):
            changed = np.delete(np.arange(len(factors)), stay)
            for span in _spans(len(changed)):
                self._gram = ridge.added(self._gram, _weighted(tiles, factors, changed[span]).astype(np.float64), sign)

    def add(self, block: Block, pool: Executor) -> None:
        """Add a shard's rows to the sums of the new columns, which need every row."""
        tiles, factors = self._terms(block)
        kept, new = (list(compress(tiles, mask)) for mask in (~self._renewed, self._renewed))
        across = np.split(self._across, np.cumsum([tile.shape[1] for tile in kept], dtype=int))
        for span in _spans(len(factors)) if new else ():
            rows = _weighted(new, factors, span)
            # A tile at a time, which stays in the processor's cache.
            products = pool.map(partial(_product, rows, factors, span), kept)
            self._within += rows.T @ rows
            for total, product in zip(across, products, strict=False):
                total += product

    def solved(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """The weights, whose last row is the constant's, and the upper triangle of the sums. It is the last call."""
        gram, new, kept, split = self._gram, self._new, ~self._new, -len(self._labels)
        gram[np.ix_(new, new)] = self._within
        gram[np.ix_(kept, new)], gram[np.ix_(new, kept)] = self._across, self._across.T
        del self._gram, self._within, self._across
        packed = lapack.dtrttp(gram)[0]
        packed += 0.0  # turns any −0.0 that a row left into 0.0
        # Zeros in the targets' place leave the solution as it is, and spare a copy of the rest.
        moments = gram[:, split:].copy(order="F")
        gram[:, split:], moments[split:] = 0, 0
        trace, totals = gram.trace(), gram[:split, split - 1]
        spread = trace - np.square(totals).sum() / totals[-1]
        solver = ridge.Ridge.of_sums(gram, moments, max(_L2 * spread / rows, _LEAST_L2 * trace))
        return solver.weights(ridge.sharpness(len(self._labels)) / LARGEST)[:split], packed

    def _terms(self, block: Block) -> tuple[list[np.ndarray], np.ndarray]:
        """Its columns, with zeros for the tiles that it lacks; and the square roots of its weights."""
        rows = block.rows
        blank = np.broadcast_to(np.int8(0), (len(rows), self._width))
        tiles = [block.tiles.get(shard, blank) for shard in range(len(self._renewed) - 1)]
        tiles.append(np.column_stack([np.ones(len(rows), bool), rows.y[:, None] == self._labels]) * np.int8(LARGEST))
        weights = np.ones(len(rows)) if rows.weights is None else rows.weights.astype(np.float64)
        return tiles, np.sqrt(weights / self._unit)


def _product(rows: np.ndarray, factors: np.ndarray, span: slice, tile: np.ndarray) -> np.ndarray:
    return _weighted([tile], factors, span).T @ rows


def _spans(count: int) -> Iterable[slice]:
    return spans(count, _CHUNK_ROWS) if count else ()


def _weighted(tiles: Sequence[np.ndarray], factors: np.ndarray, at: slice | np.ndarray) -> np.ndarray:
    rows = np.concatenate([tile[at] for tile in tiles], axis=1, dtype=np.float32)
    return rows if (factors[at] == 1).all() else np.rint(rows * (_STEPS * factors[at, None])) / _STEPS
