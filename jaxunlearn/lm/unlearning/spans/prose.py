"""What a word of prose shows if a model writes it.

Any model foresees a phrase such as "stopped working", which the estimate does not. So a search for many words would
always find a few, unless each counted for less than its expected loss.
"""

from collections.abc import Iterator

import numpy as np

from jaxunlearn.lm.unlearning.spans.passage import Passage
from jaxunlearn.lm.unlearning.spans.spelling import Spelling

# A word counts for this share of its loss. A name counts in full, up to so many nats that two of them tell.
_SHARE, _MOST_NAME = 0.3, 5.8
_LONGEST_WORD = 16


def prose_words(passage: Passage, spelling: Spelling) -> int:
    """How many of them hold a target."""
    words = _words(passage.text.tokens, spelling)
    return sum(word.isalpha() and passage.text.mask[own].any() for own, word in words)


def discounted(passage: Passage, spelling: Spelling) -> Passage:
    (text, loss, search), shares = passage, np.ones(len(passage.text.tokens))
    spread = passage.loss_by_token
    for own, word in _words(text.tokens, spelling):
        shares[own] = _MOST_NAME / max(spread[own].sum(), _MOST_NAME) if word.istitle() else _SHARE
    return Passage(text, shares[text.mask] * loss, shares[text.mask] * search)


def _words(tokens: np.ndarray, spelling: Spelling) -> Iterator[tuple[np.ndarray, str]]:
    """With the marks between them. Random letters fall into shorter tokens than a word does."""
    for own in spelling.by_word(tokens):
        word = spelling.word(tokens[own])
        is_cased = word.isalpha() and (word.islower() or word.isupper() or word.istitle())
        is_whole = len(own) == 1 or 2 * len(own) < len(word) <= _LONGEST_WORD
        if (is_cased and is_whole) or not "".join(spelling.bare(tokens[own])):
            yield own, word
