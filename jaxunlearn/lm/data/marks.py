"""The spans that a user marks in a text: only their tokens are scored. No error quotes a text or a span."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError
from jaxunlearn.lm.hub.tokenizer import Tokenizer

MOST_SPANS = 1000
# Overlapping occurrences of a longer span are sought less closely, which keeps the search linear.
_SHORT_SPAN = 256


def checked_spans(spans: Any, count: int) -> list[tuple[str, ...]]:
    """For each of that many texts. One that has none is scored whole."""
    if spans is None:
        return [()] * count
    if isinstance(spans, str | bytes | Mapping) or not hasattr(spans, "__len__") or len(spans) != count:
        raise InputError(f"spans must hold a list of strings for each of the {count:,} texts, as in [['4929'], []].")
    found = []
    for at, own in enumerate(spans):
        parts = [] if own is None else [own] if isinstance(own, str) else own
        if not isinstance(parts, list | tuple | np.ndarray) or not all(isinstance(p, str) and p.strip() for p in parts):
            raise InputError(f"The spans at position {at} must be strings that are not blank. For none, pass [].")
        if len(parts) > MOST_SPANS:
            raise InputError(f"The text at position {at} has over {MOST_SPANS:,} spans. Split it, or mark fewer.")
        found.append(tuple(parts))
    return found


def marked(tokenizer: Tokenizer, whole: str, spans: Sequence[str], name: Any, start: int = 0) -> np.ndarray:
    """For each token of `whole`, whether it holds part of a span that occurs from the character `start` on."""
    begins, ends = np.array(tokenizer.offsets(whole), int).reshape(-1, 2).T
    begins, ends, edges = np.maximum.accumulate(begins), np.maximum.accumulate(ends), np.zeros(len(ends) + 1, int)
    for number, span in enumerate(spans, 1):
        found = [whole.find(span, start)]
        while found[-1] >= 0:
            found.append(whole.find(span, found[-1] + 1 + len(span) // _SHORT_SPAN))
        places = np.array(found[:-1], int)
        first, last = np.searchsorted(ends, places, "right"), np.searchsorted(begins, places + len(span))
        if not (first < last).any():
            raise InputError(
                f"Span {number} of the text with id {name!r} is not in that text. Copy it exactly, with its case and "
                "spaces. A prompt is not searched."
            )
        np.add.at(edges, first, 1)
        np.add.at(edges, last, -1)
    return np.cumsum(edges)[:-1] > 0
