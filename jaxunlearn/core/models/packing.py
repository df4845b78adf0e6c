"""How a language model takes its training rows: packed end to end, in batches of about as many tokens each."""

from typing import Protocol

import numpy as np

from jaxunlearn.core.data.batches import Batch

_ROUNDS, _CANDIDATES = 8, 16


class Packer(Protocol):
    """Made for one Dataset and batch size."""

    @property
    def sizes(self) -> np.ndarray:
        """The room that each row takes."""

    @property
    def blank(self) -> Batch:
        """A step with no rows, in shapes that depend on none."""

    def __call__(self, positions: np.ndarray, weights: np.ndarray) -> Batch:
        """One step's rows as `Model.packed_loss` takes them, always in the same shapes."""


def balanced(order: np.ndarray, edges: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A shuffle that is cut at `edges`, after the fullest batches have swapped a few rows with the emptiest."""
    order, count = order.copy(), len(edges) - 1
    slots = edges[:-1, None] + np.arange(min(np.diff(edges).min(), _CANDIDATES))
    for _ in range(_ROUNDS if count > 1 else 0):
        totals = np.add.reduceat(sizes[order], edges[:-1])
        ranked = np.argsort(totals, kind="stable")
        light, heavy = ranked[: count // 2], ranked[::-1][: count // 2]
        gaps = totals[heavy] - totals[light]
        moved = sizes[order[slots[heavy]]][:, :, None] - sizes[order[slots[light]]][:, None]
        left = np.abs(gaps[:, None] - 2 * moved.reshape(len(gaps), -1))
        gains, (given, taken) = left.min(axis=1) < gaps, np.divmod(left.argmin(axis=1), slots.shape[1])
        first, second = slots[heavy, given][gains], slots[light, taken][gains]
        order[first], order[second] = order[second], order[first]
    return order
