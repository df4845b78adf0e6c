"""Several texts in each row of a batch, so that little is computed on padding."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np


def first_fit(lengths: Sequence[int], room: int) -> list[tuple[int, int]]:
    """The row and the column of each piece. The longest are placed first, each in the first row that has room."""
    used, found = np.zeros(len(lengths), int), [(0, 0)] * len(lengths)
    for at in np.argsort(np.negative(lengths), kind="stable"):
        row = int(np.argmax(used + lengths[at] <= room))
        found[at] = row, int(used[row])
        used[row] += lengths[at]
    return found


class Packed(NamedTuple):
    """Each array is [rows, length].

    Attributes:
        tokens, positions, ends: As `Decoder.read` takes them. A text's last token predicts nothing, so it is left out.
        targets, weights: The token that follows, and its weight, which is zero unless it is scored.
        count: How many of the rows hold anything.
    """

    tokens: Any
    positions: Any
    ends: Any
    targets: Any
    weights: Any
    count: Any

    @classmethod
    def of(
        cls, pieces: Sequence[tuple[np.ndarray, np.ndarray]], weights: Sequence[Any], rows: int, length: int
    ) -> Self:
        """Each piece is a `Text`. `weights` has a value for each piece, or one for each of its targets."""
        tokens, positions, ends, targets = np.zeros((4, rows, length), np.int32)
        ends[:] = np.arange(1, length + 1)
        factors = np.zeros((rows, length), np.float32)
        places = first_fit([len(own) - 1 for own, _ in pieces], length)
        for (ids, mask), weight, (row, column) in zip(pieces, weights, places, strict=True):
            own = row, slice(column, end := column + len(ids) - 1)
            tokens[own], targets[own] = ids[:-1], ids[1:]
            positions[own], ends[own] = np.arange(end - column), end
            factors[row, column + np.flatnonzero(mask) - 1] = weight
        return cls(tokens, positions, ends, targets, factors, np.int32(len({row for row, _ in places})))
