"""What the searches of all families share. The caller keeps the loop, so a trial may be a call or an exchange."""

import dataclasses
from collections.abc import Iterator, Sequence


@dataclasses.dataclass
class Budget:
    """The work that a search may do, in optimiser steps or federated rounds."""

    max_steps: int
    spent: int = 0

    @property
    def left(self) -> int:
        return self.max_steps - self.spent

    def take(self, steps: int) -> int:
        """Spend as many of `steps` as are left, and say how many that is."""
        steps = min(steps, self.left)
        self.spent += steps
        return steps


class Bisection:
    """Yields the strengths to try in a search for the weakest that is enough.

    >>> search, tried = Bisection([1, 2, 4, 8, 16, 32, 64]), []
    >>> for strength in search:
    ...     tried.append(strength)
    ...     search.tell(too_weak=strength < 3)
    >>> tried
    [8, 2, 4]

    Args:
        strengths: In rising order.
    """

    def __init__(self, strengths: Sequence[float]) -> None:
        self._left = strengths

    def __iter__(self) -> Iterator[float]:
        while self._left:
            yield self._left[len(self._left) // 2]

    def tell(self, *, too_weak: bool) -> None:
        """Say how the last strength did. Every trial needs this."""
        middle = len(self._left) // 2
        self._left = self._left[middle + 1 :] if too_weak else self._left[:middle]
