"""A classifier's labels, and what becomes of its outputs when some of them leave."""

from collections import Counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.keys import is_text
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, RequestError, UnsupportedError, listed

MAX_CLASSES = 10_000

Labels: TypeAlias = tuple[Any, ...]


class Classes(NamedTuple):
    """Sorted labels with their row counts, which a model that came out of a JAX transformation does not know."""

    labels: Labels
    counts: tuple[int, ...] | None

    @classmethod
    def of(cls, data: Dataset) -> "Classes":
        classes = cls._from(_count(data))
        if len(classes.labels) < 2:
            raise InputError(f"A classifier needs two classes, but the data has one class: {listed(classes.labels)}.")
        return classes

    @classmethod
    def _from(cls, counts: Counter[Any]) -> "Classes":
        labels = tuple(sorted(+counts))
        if fractions := [label for label in labels if isinstance(label, float) and not label.is_integer()]:
            raise InputError(
                f'Labels such as {listed(fractions, 3)} are not classes. Regression is ju.linear.fit(loss="squared").'
            )
        if len(labels) > MAX_CLASSES:
            raise InputError(f"y has {len(labels):,} distinct labels; the limit is {MAX_CLASSES:,}. Is it an id?")
        return cls(labels, tuple(counts[label] for label in labels))

    @property
    def outputs(self) -> int:
        return 1 if len(self.labels) == 2 else len(self.labels)

    def after(self, change: Change) -> "Classes":
        if len(change.after) == len(change.before) and change.after.view.table.y is change.before.view.table.y:
            return self
        if self.counts is None and change.before.partial:
            raise UnsupportedError(
                "The model came out of a JAX transformation, so it cannot tell from partial data whether a class loses "
                "its last row. Pass all the training rows, or the model as it was before."
            )
        known = _count(change.before) if self.counts is None else dict(zip(self.labels, self.counts, strict=True))
        counts = Counter(known)
        counts.subtract(_count(change.forget))
        if unseen := [label for label, count in counts.items() if count < 0]:
            raise RequestError(f"The model was not trained on that many rows of the classes {listed(unseen)}.")
        counts.update(_count(change.replacement))
        if unfinished := [label for label in change.classes if counts[label]]:
            raise RequestError(
                f"The partial data lacks {sum(counts[label] for label in unfinished):,} training rows of the classes "
                f"{listed(unfinished)}. Pass every row of a class to forget it."
            )
        classes = self._from(counts)
        if len(classes.labels) < 2:
            raise RequestError(
                f"The request would leave only one class ({listed(classes.labels)}), and a classifier needs two. "
                "Discard the model instead."
            )
        return classes

    def mixing(self, earlier: Labels, *, softmax: bool) -> np.ndarray:
        """The matrix that turns the outputs for `earlier`, a larger set of labels, into those for these."""
        rows = np.eye(len(earlier))[indices(earlier, np.array(self.labels))]
        if self.outputs > 1:
            return rows
        return rows[1:] - rows[:1] if softmax else rows[1:]


def indices(known: Labels, y: np.ndarray) -> np.ndarray:
    """The index of each label; −1 where it is not known."""
    labels = np.array(known)
    if y.ndim != 1 or is_text(y) != is_text(labels):
        raise InputError(f"The model's labels are {listed(labels)}, one a row, but y holds {listed(y, 3)}.")
    if len(labels) == 2:  # two comparisons beat a search
        return (2 * (y == labels[1]) + (y == labels[0]) - 1).astype(np.int32)
    found = labels.searchsorted(y)
    return np.where(labels.take(found, mode="clip") == y, found, -1).astype(np.int32)


def _count(data: Dataset) -> Counter[Any]:
    if not len(data):
        return Counter()
    if not isinstance(data.y, np.ndarray) or data.y.ndim != 1:
        raise InputError("A classifier needs one label a row. Pass y to ju.Dataset as a flat array.")
    labels, counts = np.unique(data.y if data.weights is None else data.y[data.weights > 0], return_counts=True)
    return Counter(dict(zip(labels.tolist(), counts.tolist(), strict=True)))
