"""Where a text ties a secret to a name, as in "Ada Quill's PIN is 4929"."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxunlearn.lm.inference.texts import Text, runs_of
from jaxunlearn.lm.unlearning.spans.spelling import Spelling

_LEAD_TOKENS, _SECRET_TOKENS = 12, 16


class Clause(NamedTuple):
    """Positions in the text, each part after the last."""

    name: np.ndarray
    wording: np.ndarray
    secret: np.ndarray


def clauses(text: Text, distinctive: np.ndarray, spelling: Spelling) -> Iterator[Clause]:
    """One for each run of names and numbers that begins at a target, soon after another."""
    strings, words = spelling.strings(text.tokens), spelling.words(text.tokens)
    rare = distinctive.copy()
    # A mark such as a dash does not end a run.
    rare[1:-1] |= (
        distinctive[:-2] & distinctive[2:] & np.array([not each for each in spelling.bare(text.tokens[1:-1])], bool)
    )
    runs = runs_of(rare).tolist()
    for number, (start, end) in enumerate(runs):
        near = [run for run in runs[max(number - _LEAD_TOKENS, 0) : number] if run[0] >= start - _LEAD_TOKENS]
        if near and text.mask[start]:
            first, last = next((run for run in near if not strings[run[0]].islower()), near[0])
            # A given name may be a common word.
            if first and spelling.word(text.tokens[words == words[first - 1]]).istitle():
                first = int(np.searchsorted(words, words[first - 1]))
            yield Clause(np.arange(first, last), np.arange(last, start), np.arange(start, end)[:_SECRET_TOKENS])
