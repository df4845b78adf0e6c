"""A secret that a text repeats. Any model copies it, so what a model knows shows only without the earlier copies."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.unlearning.spans.spelling import Spelling

_MOST_REPEATS = 3
# Fewer characters than this repeat by chance.
_SHORTEST = 4


def without_earlier_copies(text: Text, spelling: Spelling) -> Iterator[Text]:
    """The text with each second copy as its targets and the first left out, then with each third, and so on."""
    bare = np.array(spelling.bare(text.tokens), object)
    copies = _copies(text, bare, spelling)
    for copy in range(1, _MOST_REPEATS + 1):
        stays = (copies < 0) | (copies >= copy)
        mask = (text.mask & (copies == copy))[stays]
        mask[:1] = False
        if len("".join(bare[stays][mask])) >= _SHORTEST:
            yield Text(text.tokens[stays], mask).cut(len(mask))


def _copies(text: Text, bare: np.ndarray, spelling: Spelling) -> np.ndarray:
    """For a repeated word of a code, or a repeated span or reply, how many copies precede it. Otherwise -1."""
    is_code, found = np.zeros(len(bare), bool), np.full(len(bare), -1)
    for own in spelling.codes(text.tokens):
        is_code[own] = True
    words = [
        own for own in spelling.by_word(text.tokens) if is_code[own[0]] and spelling.word(text.tokens[own]).isalnum()
    ]
    for parts in (words, [stretch.places for stretch in text.stretches()]):
        spelt = ["".join(bare[own]) for own in parts]
        counts, seen = Counter(spelt), Counter[str]()
        for own, characters in zip(parts, spelt, strict=True):
            if counts[characters] > 1:
                found[own] = seen[characters]
            seen[characters] += 1
    return found
