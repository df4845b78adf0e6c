"""Several texts in each row of a batch, so that little is computed on padding."""

from collections.abc import Iterator, Sequence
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


class Tree(NamedTuple):
    """Texts as one row, which holds only once the tokens with which they begin alike.

    In sorted order, each text adds only the tokens that the one before it lacks. That lays their prefix tree out depth
    first, so the tokens that may see a token are those from it to the end of its branch.

    Attributes:
        positions, parents, ends: For each token: its place in its texts, the column before it in them, and where its
            branch ends.
    """

    tokens: Any
    positions: Any
    parents: Any
    ends: Any


def trees(texts: Sequence[np.ndarray], room: int, least: int = 0) -> Iterator[tuple[Tree, dict[int, np.ndarray]]]:
    """Each with the columns of its texts' tokens. A text that shares fewer than `least` starts a new one."""
    waiting = sorted(range(len(texts)), key=lambda at: texts[at].tolist(), reverse=True)
    while waiting:
        tree, paths, path, used = Tree(*np.zeros((4, room), np.int32)), dict[int, np.ndarray](), np.zeros(0, int), 0
        while waiting:
            tokens = texts[waiting[-1]]
            shared = int(np.cumprod(tree.tokens[path[: len(tokens)]] == tokens[: len(path)]).sum())
            end = used + len(tokens) - shared
            if paths and (end > room or shared < least):
                break
            path, used = np.concatenate([path[:shared], np.arange(used, end)]), end
            tree.tokens[path], tree.positions[path], tree.ends[path] = tokens, np.arange(len(tokens)), end
            tree.parents[path[1:]], paths[waiting.pop()] = path[:-1], path
        yield Tree(*(part[:used] for part in tree)), paths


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
