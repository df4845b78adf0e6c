"""How a store's model differs from a new fit."""

from typing import NamedTuple


class Difference(NamedTuple):
    """It is not `conclusive` if other versions or hardware may be the cause."""

    reason: str
    conclusive: bool = True
