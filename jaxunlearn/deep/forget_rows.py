"""The deleted rows of a request: where each stood in training, and how far and how often it is pushed."""

import dataclasses
from functools import cached_property

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.models.model import Model
from jaxunlearn.deep.targets import HARDEST, Baseline, are_hard
from jaxunlearn.training.feed import Feed
from jaxunlearn.training.scores import Scores, at_ranks, ranks_among, score

_FEWEST_RETAINED = 64


@dataclasses.dataclass(frozen=True, eq=False)
class SingleRows:
    """Deleted rows whose class remains.

    Attributes:
        start: The original, with the lookup entries that only forget rows reached drawn afresh.
        retained: A sample of the retain rows.
    """

    rows: Dataset
    retained: Dataset
    original: Model
    start: Model
    classifies: bool

    def baseline(self, rows: Dataset) -> Baseline:
        """For some of these rows."""
        order = self.rows.ids.argsort()
        positions = order[self.rows.ids.searchsorted(rows.ids, sorter=order)]
        return Baseline(self._ranks[positions], self.own_entry[positions], rows.subjects)

    def ceilings(self, unseen: Dataset, chance: float) -> np.ndarray:
        """The loss of the unseen row of the same rank, or else that of a guess."""
        if not len(unseen) or not len(self.rows):
            return np.full(len(self.rows), chance)
        losses = at_ranks(self._ranks, self._before.labels, self._score(self.original, unseen)).losses
        if self.classifies and are_hard(self._ranks):
            # A good model gets even its hardest unseen rows right, which a retrain would not do for wrong labels.
            return np.where(self._ranks > HARDEST, np.maximum(losses, chance), losses)
        return losses

    @cached_property
    def own_entry(self) -> np.ndarray:
        if self.start is self.original:
            return np.zeros(len(self.rows), bool)
        return self._score(self.start, self.rows).losses != self._before.losses

    @cached_property
    def _ranks(self) -> np.ndarray:
        enough = len(self.retained) >= _FEWEST_RETAINED
        return ranks_among(self._before, self._score(self.original, self.retained) if enough else self._before)

    @cached_property
    def _before(self) -> Scores:
        return self._score(self.original, self.rows)

    def _score(self, model: Model, rows: Dataset) -> Scores:
        return score(model, rows, classifies=self.classifies)


@dataclasses.dataclass(eq=False)
class BalancedFeed(Feed):
    """Draws from each part equally often, so that a small class is pushed as hard as a large one."""

    parts: np.ndarray = dataclasses.field(kw_only=True)

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        positions, weights = super()._shuffle(epoch)
        _, part, counts = np.unique(self.parts, return_inverse=True, return_counts=True)
        odds = 1 / (len(counts) * counts[part])
        drawn = np.random.default_rng([*self.seed, epoch]).choice(len(part), positions.shape, p=odds)
        return drawn, np.full_like(weights, 1 / weights.shape[1])
