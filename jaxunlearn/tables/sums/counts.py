"""How many rows hold each category of a column."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Counts:
    """
    Attributes:
        counts: In sorted order, and only of the categories that some row holds. They must sort, as texts or numbers do.
    """

    counts: Mapping[Any, int] = dataclasses.field(default_factory=dict)
    missing: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "counts", {value: count for value, count in sorted(self.counts.items()) if count})

    @classmethod
    def of(cls, values: Iterable[Any], missing: int = 0) -> "Counts":
        """From the values that are not missing."""
        return cls(Counter(values), missing)

    @classmethod
    def merged(cls, parts: Iterable["Counts"]) -> "Counts":
        counts: dict[Any, int] = {}
        missing = 0
        for part in parts:
            missing += part.missing
            for value, count in part.counts.items():
                counts[value] = counts.get(value, 0) + count
        return cls(counts, missing)

    def minus(self, part: "Counts") -> "Counts":
        if part.missing > self.missing or any(n > self.counts.get(value, 0) for value, n in part.counts.items()):
            raise ValueError("These values are not among those that were counted.")
        counts = {value: count - part.counts.get(value, 0) for value, count in self.counts.items()}
        return Counts(counts, self.missing - part.missing)

    @property
    def values(self) -> tuple[Any, ...]:
        return tuple(self.counts)

    @property
    def most_frequent(self) -> Any:
        """The first in order, if several are; None if there is none."""
        return max(self.counts, key=self.counts.__getitem__, default=None)

    def to_json(self) -> list[Any]:
        return [list(self.counts), list(self.counts.values()), self.missing]

    @classmethod
    def from_json(cls, saved: list[Any]) -> "Counts":
        return cls(dict(zip(saved[0], saved[1], strict=True)), saved[2])
