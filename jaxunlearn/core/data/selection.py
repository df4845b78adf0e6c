"""Which rows of a table a view holds."""

import dataclasses
from functools import cached_property

import numpy as np

from jaxunlearn.core.data.keys import among


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """Some rows in a given order, less those dropped since. Dropping k rows costs O(k), whatever the total."""

    total: int
    chosen: np.ndarray | None = None
    dropped: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.intp))
    _members: np.ndarray | None = None

    @classmethod
    def of(cls, total: int, positions: np.ndarray) -> "Selection":
        return cls(total, positions, _members=np.sort(positions))

    def __len__(self) -> int:
        return (self.total if self.chosen is None else len(self.chosen)) - len(self.dropped)

    @property
    def is_everything(self) -> bool:
        return self.chosen is None and not len(self.dropped)

    @cached_property
    def positions(self) -> np.ndarray:
        if self.chosen is None:
            return np.delete(np.arange(self.total), self.dropped)
        return self.chosen[~among(self.chosen, self.dropped)]

    @property
    def rows(self) -> np.ndarray | slice:
        """The same as an index, which copies nothing if they are all the rows."""
        return slice(None) if self.is_everything else self.positions

    def holds(self, positions: np.ndarray) -> np.ndarray:
        held = ~among(positions, self.dropped)
        return held if self._members is None else held & among(positions, self._members)

    def extended(self, total: int) -> "Selection":
        """With the rows that the table has gained, at the end."""
        if total == self.total:
            return self
        if self.chosen is None or self._members is None:
            return dataclasses.replace(self, total=total)
        chosen, members = (np.append(own, np.arange(self.total, total)) for own in (self.chosen, self._members))
        return Selection(total, chosen, self.dropped, members)

    def without(self, positions: np.ndarray) -> "Selection":
        """Drop rows, which must be distinct and held."""
        if not len(positions):
            return self
        return dataclasses.replace(self, dropped=np.sort(np.concatenate([self.dropped, positions]), kind="stable"))
