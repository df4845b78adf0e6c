"""A fixed place for each row that has been encoded, so that a request encodes only the rows that it brings."""

from typing import NamedTuple

import numpy as np

from jaxunlearn.core.data.dataset import Dataset


class Slots(NamedTuple):
    """The rows of one view. A row that leaves keeps its slot, and a corrected one gets a new one.

    Attributes:
        positions, hashes: Each row's place in the Dataset's table, and the hash of its inputs.
        slots: Each row's slot, of `total` in all.
        source: Each row's number in the earlier view, or -1 if it is new.
        gone: The numbers there of the rows that are not here.
    """

    positions: np.ndarray
    hashes: np.ndarray
    slots: np.ndarray
    total: int
    source: np.ndarray
    gone: np.ndarray

    @classmethod
    def of(cls, data: Dataset) -> "Slots":
        return cls(*_identities(data), np.arange(len(data)), len(data), np.full(len(data), -1), np.zeros(0, np.intp))

    @property
    def fresh(self) -> np.ndarray:
        """The rows that are new, in the order of their slots."""
        return np.flatnonzero(self.source < 0)

    def are_of(self, data: Dataset) -> bool:
        return all(map(np.array_equal, (self.positions, self.hashes), _identities(data)))

    def rehashed(self, data: Dataset) -> "Slots":
        """For the same rows with some columns revoked."""
        return self._replace(hashes=_identities(data)[1])

    def following(self, data: Dataset) -> "Slots":
        positions, hashes = _identities(data)
        numbers = np.full(max(positions.max(), self.positions.max()) + 1, -1)
        numbers[self.positions] = np.arange(len(self.positions))
        source = numbers[positions]
        source[self.hashes[source] != hashes] = -1
        fresh, stays, slots = source < 0, np.zeros(len(self.slots), bool), self.slots[source]
        stays[source[~fresh]] = True
        slots[fresh] = np.arange(self.total, total := self.total + int(fresh.sum()))
        return Slots(positions, hashes, slots, total, source, np.flatnonzero(~stays))

    def spread(self, values: np.ndarray) -> np.ndarray:
        """One value for each row becomes one for each slot, with zeros where a row has left."""
        spread = np.zeros((self.total, *values.shape[1:]), values.dtype)
        spread[self.slots] = values
        return spread


def _identities(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    positions = data.view.selection.positions
    return positions, data.view.table.x_hashes(positions)
