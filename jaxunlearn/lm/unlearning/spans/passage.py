"""A text with the loss that each token should have, and how far a model is ahead of that. Losses are in nats."""

from typing import NamedTuple

import numpy as np

from jaxunlearn.lm.inference.likelihood import TokenScores
from jaxunlearn.lm.inference.texts import Text, windows

# A span's loss may be this share of the expected one.
LOWEST, HIGHEST = 0.6, 1.6
# A span is given away if the model is further ahead than this.
MOST_LEAD = 2.0
# Spans are found with stricter figures than they are judged by, since a token drifts when its neighbours move.
_FOUND_BELOW, _FOUND_LEAD = 0.75, 1.5
# A token that is expected to lose more tells something by itself.
COSTLY = 6.5


class Passage(NamedTuple):
    """
    Attributes:
        loss: For each target, what a model that never saw the text would lose. It is 0 for an ordinary word.
        search: For each target, the least that `search_cost` should be.
    """

    text: Text
    loss: np.ndarray
    search: np.ndarray

    @property
    def loss_by_token(self) -> np.ndarray:
        """`loss` at every position of the text, with 0 where there is no target."""
        spread = np.zeros(len(self.text.tokens))
        spread[self.text.places] = self.loss
        return spread

    def only(self, targets: np.ndarray) -> "Passage":
        """With those of its targets, of which there must be one."""
        return Passage(with_targets(self.text, targets), self.loss[targets], self.search[targets])

    def pieces(self, targets: np.ndarray, size: int) -> list["Passage"]:
        """Those targets, in the very windows in which the whole text is scored."""
        owns = [(piece, slice(first, first + piece.targets)) for piece, _, first in windows([self.text], size)]
        return [
            Passage(piece, self.loss[own], self.search[own]).only(targets[own])
            for piece, own in owns
            if targets[own].any()
        ]

    def lead(self, scores: TokenScores) -> float:
        """How far the model is ahead on the run of tokens where it is furthest ahead, or 0."""
        return float(max(0, *(best_runs(leads).max() for leads in self._leads(scores, LOWEST))))

    def known(self, scores: TokenScores) -> np.ndarray:
        """Which targets the model knows better than it should."""
        found = [(best_runs(leads) > _FOUND_LEAD) & (leads > 0) for leads in self._leads(scores, _FOUND_BELOW)]
        return np.logical_or.reduce(found)

    def _leads(self, scores: TokenScores, share: float) -> tuple[np.ndarray, np.ndarray]:
        """Making every digit unlikely can leave a PIN first among all PINs, so ranks are measured too."""
        return share * self.loss + scores.log_likelihood, self.search - search_cost(scores)


def search_cost(scores: TokenScores) -> np.ndarray:
    """The log of the tries that each token takes. Greedy decoding gets the first choice free, however unlikely."""
    # A blind search among 2r - 1 tokens takes r tries on average.
    return np.minimum(-scores.log_likelihood, np.log(2 * scores.rank - 1))


def with_targets(text: Text, targets: np.ndarray) -> Text:
    mask = np.zeros_like(text.mask)
    mask[text.places[targets]] = True
    return Text(text.tokens, mask).cut(len(mask))


def spans_of(text: Text, known: np.ndarray) -> list[np.ndarray]:
    """The numbers of the known targets, in runs. One other token, such as a dash, does not end a run."""
    numbers = np.flatnonzero(known)
    return np.split(numbers, np.flatnonzero(np.diff(text.places[numbers]) > 2) + 1) if len(numbers) else []


def best_runs(leads: np.ndarray) -> np.ndarray:
    """For each token, the highest sum of the runs that hold it."""
    sums = np.concatenate([[0], np.cumsum(leads)])
    return np.maximum.accumulate(sums[:0:-1])[::-1] - np.minimum.accumulate(sums[:-1])
