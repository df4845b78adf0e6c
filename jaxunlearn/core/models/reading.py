"""How a network that takes raw texts or images, and has names for its classes, meets the rows of a Dataset."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import jax
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError, listed

# Evaluated at once. A long text or a large image takes far more memory than a row of numbers.
PIECE_ROWS = 32


class Reader(Protocol):
    """Turns raw rows into the arrays that a network takes. It can be hashed, compared and pickled."""

    @property
    def labels(self) -> tuple[str, ...] | None:
        """The name of each output, if they have names."""

    @property
    def digest(self) -> str:
        """Equal for readers that give the same arrays and labels, in any process."""

    @property
    def example(self) -> Batch:
        """One made-up raw row."""

    def __call__(self, rows: Batch, ids: Any = None) -> Batch:
        """Their second axes may depend on these rows, but on no others, and may be padded with zeros.

        An error names a row by `ids`, or else by its position.
        """


def columns_of(labels: tuple[str, ...], names: np.ndarray) -> np.ndarray:
    """The output that each of the names stands for. Numbers are outputs already."""
    if names.dtype.kind != "U":
        if doubtful := [name for at, name in enumerate(labels) if name.isdecimal() and int(name) != at]:
            raise InputError(
                f"The model has classes named {listed(doubtful)}, so a number could be a class's name or its column. "
                "Give the labels as text, as y.astype(str) does."
            )
        return names
    distinct, which = np.unique(names, return_inverse=True)
    counts = Counter(labels)
    if unknown := [name for name in distinct.tolist() if name not in counts]:
        raise InputError(
            f"The model has no class named {listed(unknown)}. Its classes are {listed(labels, 20)}. Spell the labels "
            "as it does, or give it a new head with classes=."
        )
    if shared := [name for name in distinct.tolist() if counts[name] > 1]:
        raise InputError(f"Several of the model's classes are named {listed(shared)}. Give the labels as numbers.")
    places = {name: at for at, name in enumerate(labels)}
    return np.array([places[name] for name in distinct.tolist()], np.int32)[which].reshape(names.shape)


@contextlib.contextmanager
def naming_rows(reader: Reader | None, rows: Batch, data: Dataset, span: slice) -> Iterator[None]:
    """Around code that reads those rows of `data` without their ids, so that an error still names the right one."""
    try:
        yield
    except InputError:
        if reader is not None:
            reader(rows, data.ids[span])
        raise


def in_pieces(compute: Callable[..., Any], size: int, rows: np.ndarray, *columns: Any) -> Any:
    """`compute(rows, *columns)` on a few rows at a time, padded to `size`. Texts of like length go together."""
    order = np.argsort([len(row) if isinstance(row, str) else 0 for row in rows], kind="stable")
    pieces = [compute(*batches.take((rows, *columns), order[span])) for span in batches.spans(len(rows), PIECE_ROWS)]
    return batches.pad(batches.take(batches.concatenate(jax.device_get(pieces)), np.argsort(order)), size)


def joined(first: Batch, second: Batch) -> Batch:
    """Two batches of a network's inputs as one. A reader's may differ in length."""

    def join(*parts: jax.Array) -> jax.Array:
        shape = np.max([part.shape for part in parts], axis=0)
        gaps = ([(0, 0), *((0, gap) for gap in (shape - part.shape)[1:])] for part in parts)
        return jax.numpy.concatenate(list(map(jax.numpy.pad, parts, gaps)))

    return jax.tree.map(join, first, second)
