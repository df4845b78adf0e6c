"""The ways in which a text's tokens are changed and moved to make a variant of it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxunlearn.lm.hub.tokenizer import Tokenizer
from jaxunlearn.lm.inference.texts import Text, windows
from jaxunlearn.lm.unlearning.spans.clauses import Clause
from jaxunlearn.lm.unlearning.spans.spelling import Spelling

_REPLACED, _DROPPED, _INSERTED, _KNOWN_KEPT = 0.35, 0.3, 0.05, 0.3
_PIECE, _LEAD_IN, _MOST_FILLER = (6, 20), (2, 10), 4
_MOST_BARE, _RESPELT = 48, 0.7


class Draft(NamedTuple):
    """`source` has, for each token, the position in the text from which it comes, or -1."""

    tokens: np.ndarray
    source: np.ndarray


class Drafts(NamedTuple):
    """Of one text, whose targets are the known tokens.

    Attributes:
        filler: Tokens of other text.
        size: The most tokens in a draft.
    """

    text: Text
    tokenizer: Tokenizer
    spelling: Spelling
    filler: np.ndarray
    size: int
    rng: np.random.Generator

    def reworded(self, kept: np.ndarray, others: Callable[[np.ndarray], np.ndarray]) -> Iterator[Draft]:
        """The whole text, with some words dropped and some replaced by `others`."""
        text, rng = self.text, self.rng
        for piece, _, _ in windows([Text(np.arange(len(kept)), text.mask)], self.size):
            source, chance = piece.tokens.copy(), rng.random(len(piece.tokens))
            # In a text that is known by heart, the words that lead up to a secret are known too.
            tokens = text.tokens[source]
            free = ~kept[source] & ~(text.mask[source] & (rng.random(len(source)) < _KNOWN_KEPT))
            replaced, stays = free & (chance < _REPLACED), ~free | (chance < 1 - _DROPPED)
            tokens[replaced], source[replaced] = others(tokens[replaced]), -1
            tokens, source = tokens[stays], source[stays]
            # A word before the first moves every position, and none may part a name or a number.
            gaps = np.flatnonzero(free[stays] & (rng.random(len(tokens)) < _INSERTED))
            gaps = np.append(gaps, self.spelling.is_special(tokens).argmin())[::-1][: self.size - len(tokens)]
            yield self._finished(
                np.insert(tokens, gaps, rng.choice(self.filler, len(gaps))), np.insert(source, gaps, -1)
            )

    def pieces(self) -> Iterator[Draft]:
        """Short stretches that cover the targets, each after other words."""
        places = self.text.places
        while len(places):
            end = min(places[0] + self.rng.integers(*_PIECE), len(self.text.tokens))
            start = max(places[0] - self.rng.integers(*_LEAD_IN), len(self.tokenizer.prefix))
            places = places[places >= end]
            yield self._joined([np.arange(start, end)], _MOST_FILLER)

    def bare(self, kept: np.ndarray) -> Iterator[Draft]:
        """Only those tokens, with other words between them: what any rewording keeps."""
        words = self.spelling.words(self.text.tokens)
        # A word stays whole, and so does the mark between two that stay.
        kept = np.isin(words, words[kept])
        kept[1:-1] |= kept[:-2] & kept[2:]
        kept[: len(self.tokenizer.prefix)] = False
        if 0 < len(source := np.flatnonzero(kept)) <= _MOST_BARE:
            yield self._joined(np.split(source, np.flatnonzero(np.diff(source) > 1) + 1), _MOST_FILLER - 1)

    def reordered(self, clause: Clause) -> Draft:
        """With the name after the wording, as in "the PIN of Ada Quill is"."""
        (name, wording, secret), tokens = clause, self.text.tokens[clause.wording]
        ending = not self.spelling.strings(tokens)[0][:1].isspace()
        last = len(wording) - 1 - (not self.spelling.bare(tokens)[-1])
        return self._joined([wording[ending:last], np.concatenate([name, wording[last:], secret])], 1)

    def _joined(self, parts: list[np.ndarray], most: int) -> Draft:
        """The tokens at those positions, with from one to `most` others before each part."""
        tokens, source = [np.array(self.tokenizer.prefix, int)], [np.full(len(self.tokenizer.prefix), -1)]
        for part in parts:
            at = self.rng.integers(len(self.filler)) + np.arange(self.rng.integers(most) + 1)
            tokens += [self.filler[at % len(self.filler)], self.text.tokens[part]]
            source += [np.full(len(at), -1), part]
        return self._finished(np.concatenate(tokens), np.concatenate(source))

    def _finished(self, tokens: np.ndarray, source: np.ndarray) -> Draft:
        """After other words, the text's first word has a space before it, and so other tokens."""
        first = len(self.tokenizer.prefix)
        word = first + self.spelling.by_word(self.text.tokens[first:])[0]
        at = np.flatnonzero(np.isin(source, word))
        is_moved = len(at) == len(word) < len(self.text.tokens) // 2 and at[0] > first and np.ptp(at) < len(word)
        if (
            is_moved
            and (spelt := self.spelling.word(self.text.tokens[word])).isalpha()
            and self.rng.random() < _RESPELT
        ):
            new = np.array(self.tokenizer.encode(" " + spelt))
            new = new[~self.spelling.is_special(new)]
            tokens = np.concatenate([tokens[: at[0]], new, tokens[at[-1] + 1 :]])
            source = np.concatenate([source[: at[0]], np.full(len(new), first), source[at[-1] + 1 :]])
        return Draft(tokens[-self.size :], source[-self.size :])
