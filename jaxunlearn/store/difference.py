"""How a store's model differs from a new fit."""

from typing import Any, NamedTuple


class Difference(NamedTuple):
    """It is not `conclusive` if other versions or hardware may be the cause."""

    reason: str
    conclusive: bool = True


def of_bits(stored: tuple[list[Any], str], refitted: tuple[list[Any], str]) -> Difference | None:
    """Between two models that should have the same bits. Each is its arrays, and what it was trained with."""
    (ours, then), (theirs, now) = stored, refitted
    if all(a.shape == b.shape and (a == b).all() for a, b in zip(ours, theirs, strict=True)):
        return None
    advice = "" if then == now else f". It was trained with {then}, and bits need not repeat with {now}"
    return Difference(f"its weights are not those of a refit{advice}", conclusive=then == now)
