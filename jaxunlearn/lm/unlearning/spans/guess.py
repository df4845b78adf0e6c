"""A guess at each token that nothing memorised can reach.

It is a model of n-grams, counted in other texts and in the text's own earlier tokens. Being a probability distribution,
it cannot make a random secret cheap.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from jaxunlearn.lm.inference.texts import Text

Gram: TypeAlias = tuple[int, ...]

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
    """N-grams of rising order, each backed by the one before as in Witten-Bell smoothing, and the first by `prior`.

    An n-gram counts from the second text that holds it, so that a stray copy of a secret does not excuse it. One text
    is enough for an n-gram that ends on one of its `common` tokens.
    """

    def __init__(
        self, others: Sequence[Text], prior: np.ndarray, common: Callable[[np.ndarray], np.ndarray] = np.zeros_like
    ) -> None:
        self._prior, self._counts, holders, trusted = prior, _Counts(), Counter[Gram](), set[Gram]()
        for text in counted(others):
            tokens = text.tokens.tolist()
            holders.update({gram for at in range(len(tokens)) for gram in _grams(tokens, at)})
            trusted.update(gram for at in np.flatnonzero(common(text.tokens)).tolist() for gram in _grams(tokens, at))
        for gram, texts in holders.items():
            if count := texts - (gram not in trusted):
                self._counts.add(gram, count)

    def surprise(self, tokens: np.ndarray) -> np.ndarray:
        """−log of its chance of each token."""
        ids, known, own, chances = tokens.tolist(), self._counts, _Counts(), []
        for at, chance in enumerate(self._prior[tokens].tolist()):
            for gram in _grams(ids, at):
                if kinds := known.kinds[gram[:-1]] + own.kinds[gram[:-1]]:
                    total = known.totals[gram[:-1]] + own.totals[gram[:-1]]
                    chance = (known.grams[gram] + own.grams[gram] + kinds * chance) / (total + kinds)
                own.add(gram, 1)
            chances.append(chance)
        return -np.log(chances)


def counted(texts: Sequence[Text]) -> Sequence[Text]:
    """An even sample, if there are too many to count."""
    return texts[:: 1 + sum(len(text.tokens) for text in texts) // _COUNTED_TOKENS]


def _grams(tokens: list[int], at: int) -> Iterator[Gram]:
    """Those that end at this position, the shortest first."""
    return (tuple(tokens[at - before : at + 1]) for before in range(min(at, _CONTEXT) + 1))
