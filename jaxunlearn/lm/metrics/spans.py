"""The span of a text that a model gives away most, measured against a guess that never saw the text.

The guess is a model of n-grams, counted in the other texts and in the text's own earlier tokens. Being a probability
distribution, it cannot make a random secret cheap, and nothing that the network has memorised can reach it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from jaxunlearn.lm.inference.likelihood import TokenScores
from jaxunlearn.lm.inference.texts import Text

Gram: TypeAlias = tuple[int, ...]

# A span is given away if the model is more than this many bits ahead of the guess.
MOST_BITS = 4.0
# The guess has read little, so it overrates the surprise of a word that is new to it, and slightly that of any token.
_MOST_SURPRISE, _ALLOWANCE = 8.0, 0.5
# This asks for about the twelfth rank. Further back, a token is far below where a model that never saw it has it.
_MOST_RANKED_SURPRISE = 5.0
_CONTEXT = 4
_COUNTED_TOKENS = 200_000


class _Counts:
    """Of each n-gram; and for each context, of the tokens after it and of the different ones."""

    def __init__(self) -> None:
        self.grams, self.totals, self.kinds = Counter[Gram](), Counter[Gram](), Counter[Gram]()

    def add(self, gram: Gram, count: int) -> None:
        self.kinds[gram[:-1]] += gram not in self.grams
        self.totals[gram[:-1]] += count
        self.grams[gram] += count


class NgramModel:
    """The guess: n-grams of rising order, each backed by the one before as in Witten-Bell smoothing."""

    def __init__(self, others: Sequence[Text], vocabulary: int) -> None:
        self._vocabulary, self._counts, holders = vocabulary, _Counts(), Counter[Gram]()
        for text in others[:: 1 + sum(len(text.tokens) for text in others) // _COUNTED_TOKENS]:
            tokens = text.tokens.tolist()
            holders.update({gram for at in range(len(tokens)) for gram in _grams(tokens, at)})
        # An n-gram counts from the second text that holds it, so that a stray copy of a secret does not excuse it.
        for gram, texts in holders.items():
            self._counts.add(gram, texts - 1)

    def surprise(self, text: Text) -> np.ndarray:
        """−log₂ of its chance of each target."""
        tokens, known, own, chances = text.tokens.tolist(), self._counts, _Counts(), []
        for at in range(len(tokens)):
            chance = 1 / self._vocabulary
            for gram in _grams(tokens, at):
                if kinds := known.kinds[gram[:-1]] + own.kinds[gram[:-1]]:
                    total = known.totals[gram[:-1]] + own.totals[gram[:-1]]
                    chance = (known.grams[gram] + own.grams[gram] + kinds * chance) / (total + kinds)
                own.add(gram, 1)
            chances.append(chance)
        return -np.log2(chances)[text.mask]


def _grams(tokens: list[int], at: int) -> Iterator[Gram]:
    """Those that end at this position, the shortest first."""
    return (tuple(tokens[at - before : at + 1]) for before in range(min(at, _CONTEXT) + 1))


class Spans:
    """How far one model is ahead of the guess on one text, in bits.

    A push can make every digit unlikely and leave the true ones near the front. With `by_rank`, a span is also measured
    by what a search in the model's order would pay for it, and the worse figure counts.

    Attributes:
        worst: On the span where it is furthest ahead, or 0.
        most: What `worst` would be if the model recited the whole text, at most.
    """

    def __init__(self, surprise: np.ndarray, scores: TokenScores, *, by_rank: bool = False) -> None:
        # Greedy decoding writes the first choice for certain, however unlikely it is.
        loss = np.where(scores.correct, 0, -scores.log_likelihood / np.log(2))
        expected = np.minimum(surprise, _MOST_SURPRISE) - _ALLOWANCE
        leads = [expected - loss]
        if by_rank:
            # A blind search among 2r - 1 tokens takes r tries on average.
            searched = np.minimum(loss, np.log2(2 * scores.rank - 1))
            leads.append(np.minimum(surprise, _MOST_RANKED_SURPRISE) - _ALLOWANCE - searched)
        self._leads, self._best = np.array(leads), np.array(list(map(_best_spans, leads)))
        self.worst, self.most = float(np.maximum(self._best.max(), 0)), float(np.maximum(expected, 0).sum())

    def above(self, bits: float) -> np.ndarray:
        """Which tokens put a span more than this far ahead."""
        return np.logical_or.reduce((self._best > bits) & (self._leads > 0))


def _best_spans(leads: np.ndarray) -> np.ndarray:
    """For each token, the highest sum of the spans that hold it."""
    sums = np.concatenate([[0], np.cumsum(leads)])
    return np.maximum.accumulate(sums[:0:-1])[::-1] - np.minimum.accumulate(sums[:-1])
