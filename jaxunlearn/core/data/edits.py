"""The inputs of rows that requests have corrected or added."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.keys import among

_NONE = np.zeros(0, np.intp)


@dataclasses.dataclass(frozen=True, eq=False)
class Edits:
    """Rows in the order of their arrival, in runs that at least halve in length.

    So there are few runs to read from, and however long a chain of requests is, it copies each row only a few times.

    Attributes:
        positions: The table's rows that are here, sorted.
        slots: For each of those, the place of its newest values in the runs laid end to end.
    """

    positions: np.ndarray = dataclasses.field(default_factory=lambda: _NONE)
    slots: np.ndarray = dataclasses.field(default_factory=lambda: _NONE)
    runs: tuple[Batch, ...] = ()

    def __len__(self) -> int:
        return len(self.positions)

    def holds(self, positions: np.ndarray) -> np.ndarray:
        return among(positions, self.positions)

    def with_rows(self, positions: np.ndarray, rows: Batch) -> "Edits":
        runs, slots = list(self.runs), self.starts[-1] + np.arange(len(positions))
        while runs and batches.row_count(runs[-1]) < 2 * batches.row_count(rows):
            rows = batches.concatenate([runs.pop(), rows])
        distinct, newest = np.unique(np.concatenate([positions, self.positions]), return_index=True)
        return Edits(distinct, np.concatenate([slots, self.slots])[newest], (*runs, rows))

    def read(self, positions: np.ndarray) -> Batch:
        """One or more rows, which must be here."""
        slots, starts = self.slots[self.positions.searchsorted(positions)], self.starts
        run_of = starts.searchsorted(slots, "right") - 1
        parts = [batches.take(self.runs[run], slots[run_of == run] - starts[run]) for run in np.unique(run_of)]
        return parts[0] if len(parts) == 1 else batches.interleaved(parts, run_of)

    def since(self, earlier: "Edits") -> np.ndarray:
        """The positions that were edited after `earlier`, from which these grew."""
        return self.positions[self.slots >= earlier.starts[-1]]

    def map(self, function: Callable[[Batch], Batch]) -> "Edits":
        return dataclasses.replace(self, runs=tuple(map(function, self.runs)))

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *map(batches.row_count, self.runs)])
