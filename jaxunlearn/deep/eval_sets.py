"""The rows on which a request's target and utility are measured."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.models.model import CHUNK_ROWS
from jaxunlearn.core.ranks import by_turns
from jaxunlearn.training.utility import covers

# Rows in each set while searching, and for the verdict.
QUICK_ROWS, THOROUGH_ROWS = 1024, 5120

Sample = Callable[[Dataset, int], Dataset]


class EvalSets(NamedTuple):
    """Each in random order. Any of them may be empty.

    Attributes:
        utility: `unseen` or, if that is empty, some retain rows. Methods train on those too: left out, rows that
            were memorised would be forgotten, and pass for lost utility.
        class_forget, class_unseen: Forget rows and validation rows of the classes that are gone. The classes take
            turns, so that a small one is never left out.
        deleted, unseen: The other deleted rows, and the validation rows of the classes that remain.
        corrected, retained: Replacement rows, and retain rows to compare them with.
    """

    utility: Dataset
    class_forget: Dataset
    class_unseen: Dataset
    deleted: Dataset
    unseen: Dataset
    corrected: Dataset
    retained: Dataset

    @classmethod
    def of(
        cls, change: Change, deleted: Dataset, gone: np.ndarray, unseen: Dataset, class_unseen: Dataset, sample: Sample
    ) -> "EvalSets":
        in_class = in_classes(deleted, gone)
        # Revoking a feature touches rows without saying what their outputs should become.
        corrected = deleted[:0] if change.columns else change.replacement
        class_forget = balanced(deleted[in_class], THOROUGH_ROWS, sample)
        class_unseen = balanced(class_unseen, THOROUGH_ROWS, sample)
        deleted, unseen, corrected = (sample(part, THOROUGH_ROWS) for part in (deleted[~in_class], unseen, corrected))
        retained = sample(change.retain, THOROUGH_ROWS if len(corrected) else 0)
        pool = change.after if change.columns else change.retain
        utility = unseen if len(unseen) else sample(pool, THOROUGH_ROWS)
        return cls(utility, class_forget, class_unseen, deleted, unseen, corrected, retained)

    def first(self, rows: int) -> "EvalSets":
        cut = {id(part): part[:rows] for part in self}
        return EvalSets(*(cut[id(part)] for part in self))

    @property
    def few_of_each_class(self) -> Dataset:
        rows = self.class_forget
        return rows[: max(CHUNK_ROWS, 8 * len(np.unique(rows.y)))] if len(rows) else rows

    def cover(self, change: Change, *, classifies: bool) -> bool:
        """Whether they speak for the whole request, and for all the rows that the model should still serve."""
        if not len(self.utility) or (len(self.deleted) and not len(self.unseen)):
            return False
        if not classifies or not len(change.after):
            return True
        return covers(self.utility.y, change.after.y)


def balanced(data: Dataset, count: int, sample: Sample) -> Dataset:
    """At most `count` random rows, with the labels taking turns for as long as they have rows."""
    if not len(data):
        return data
    data = sample(data, len(data))
    return data[by_turns(data.y)[:count]]


def in_classes(data: Dataset, classes: np.ndarray) -> np.ndarray:
    return np.isin(data.y, classes) if len(classes) else np.zeros(len(data), bool)
