"""What a family's attempts to recover forgotten rows find. The audit judges them."""

from typing import NamedTuple

import numpy as np


class Chance(NamedTuple):
    """What luck gives an honest retrain: over a whole audit, an excess of t about `tries` · exp(−t / `scale`) times.

    Attributes:
        floor: No limit is lower.
        tries: For each column, as if every comparison in the audit were like it.
    """

    floor: float
    tries: np.ndarray
    scale: float = 1.0

    def limits(self, alpha: float) -> np.ndarray:
        """For each column, so that luck takes any over its limit in about that share of audits."""
        return np.maximum(self.floor, self.scale * np.log(self.tries / alpha))


class Trial(NamedTuple):
    """One attempt on every model. Arrays are models by rows: the audited model, the original, then the references.

    Attributes:
        name: Trials that differ only in their `setting`, such as a rate and a checkpoint, share it.
        title, setting: They go into reports, so they quote no row.
        rows: For each column, a number that tells its row from the others.
        excess: How far the row's worst part is outside what the references allow. Each of them is set beside the rest.
        chance: It does not depend on the audited model.
        values: The figure that a report shows beside the excess.
        overshoots: An excess is on the far side of the references, and is no sign of knowing the row.
    """

    name: str
    title: str
    setting: str | None
    rows: np.ndarray
    excess: np.ndarray
    chance: Chance
    values: np.ndarray
    overshoots: bool = False
