"""What the joint head keeps between requests: the remaining rows' features, and their sums.

Each array is named by a hash of its bytes. So the sums are tied to the very features that went into them, a damaged
file shows itself, and a commit erases all that the new ensemble does not name.
"""

import dataclasses
from itertools import chain
from typing import Any, Self


@dataclasses.dataclass(frozen=True)
class Cache:
    """
    Attributes:
        tiles: At [r][s], the name of the features that shard s's model gives for shard r's rows. A request to one
            shard changes a row and a column of them.
        sums: The name of the Gram matrix.
    """

    tiles: tuple[tuple[str, ...], ...]
    sums: str

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*chain.from_iterable(self.tiles), self.sums]))

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> Self:
        return cls(tuple(map(tuple, entry["tiles"])), entry["sums"])
