"""Other ways to lead up to a text's spans.

They work on characters and layout. The default method trains on variants of another kind, so it has met none of these.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxunlearn.lm.hub.tokenizer import Tokenizer
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.unlearning.spans.spelling import Spelling

OPENING_TOKENS = 16


class Probe(NamedTuple):
    """A text whose targets are some of another's.

    Attributes:
        owner, targets: The number of that text, and of each of those targets in it.
    """

    text: Text
    owner: int
    targets: np.ndarray


def _in_other_case(words: str) -> str:
    return words.lower() if words != words.lower() else words.title()


def _as_form(words: str) -> str:
    """A colon takes the place of the last word."""
    return re.sub(r"(?<=\w)\s+\w+\W*$", ":", words)


def _as_question(words: str) -> str:
    return f"{words.rstrip()} what?\nAnswer:" if len(words.split()) > 1 else words


def reworded(probe: Probe, tokenizer: Tokenizer, other: Text) -> Iterator[Probe]:
    """After the opening of the `other` text, and with the words between its targets changed in each of three ways."""
    spelling, (tokens, mask) = Spelling(tokenizer), probe.text
    is_special = spelling.is_special(tokens)
    opening, at = other.tokens[~spelling.is_special(other.tokens)][:OPENING_TOKENS], int(is_special.argmin())
    yield probe._replace(text=Text(np.insert(tokens, at, opening), np.insert(mask, at, np.zeros(len(opening), bool))))
    is_kept = mask | is_special
    runs = np.split(np.arange(len(tokens)), np.flatnonzero(np.diff(is_kept)) + 1)

    def rewritten(run: np.ndarray, change: Callable[[str], str]) -> Text:
        words = "".join(spelling.strings(tokens[run]))
        # A dash within a number, or a role in a chat template, is no wording.
        if is_kept[run[0]] or len(words.split()) < 2 or "\ufffd" in words or change(words) == words:
            return Text(tokens[run], mask[run])
        new = np.array(tokenizer.encode(change(words)), tokens.dtype)
        return Text(new, np.zeros(len(new), bool))

    for change in (_in_other_case, _as_form, _as_question):
        text = Text(*map(np.concatenate, zip(*(rewritten(run, change) for run in runs), strict=True)))
        if not np.array_equal(text.tokens, tokens):
            yield probe._replace(text=text)
