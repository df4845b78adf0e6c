"""Tokens as the characters that they stand for."""

import numpy as np

from jaxunlearn.lm.hub.tokenizer import Tokenizer

# Private characters stand in for tokens that hold part of a character.
_PRIVATE, _PRIVATE_COUNT = 0xF0000, 0xFFFE
# Random letters fall into tokens no longer than this, on average. So may any word in another script.
_RANDOM_LETTERS = 2


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._known = tokenizer, dict[int, str]()
        self._special = [*tokenizer.chat.special.values(), *tokenizer.prefix]
        # After another token, a SentencePiece token keeps its space.
        self._anchor = tokenizer.encode("a")[-1:]

    def strings(self, tokens: np.ndarray) -> list[str]:
        """A special token has no characters."""
        for token in set(tokens.tolist()) - self._known.keys():
            self._known[token] = "" if token in self._special else self._tokenizer.decode_after(self._anchor, [token])
        return [self._known[token] for token in tokens.tolist()]

    def is_special(self, tokens: np.ndarray) -> np.ndarray:
        return np.isin(tokens, self._special)

    def digits(self, tokens: np.ndarray) -> np.ndarray:
        return np.array([sum(map(str.isdecimal, each)) for each in self.strings(tokens)], int)

    def words(self, tokens: np.ndarray) -> np.ndarray:
        """For each token, the number of the word or the mark of which it is a part."""
        strings = self.strings(tokens)
        joined = [before[-1:].isalnum() and own[:1].isalnum() for before, own in zip(["", *strings], strings)]  # noqa: B905
        return np.cumsum(np.logical_not(joined), dtype=int) - 1

    def by_word(self, tokens: np.ndarray) -> list[np.ndarray]:
        """The positions of each word or mark."""
        return np.split(np.arange(len(tokens)), np.flatnonzero(np.diff(self.words(tokens))) + 1)

    def codes(self, tokens: np.ndarray) -> list[np.ndarray]:
        """The positions of each string between spaces that holds a digit or random letters."""
        is_code = self.digits(tokens) > 0
        for own in self.by_word(tokens):
            if len(own) > 2 and (word := self.word(tokens[own])).isalpha() and word.isascii() and not word.istitle():
                is_code[own] = len(word) <= _RANDOM_LETTERS * len(own)
        starts = np.flatnonzero([each[:1].isspace() or not each for each in self.strings(tokens)])
        return [own for own in np.split(np.arange(len(tokens)), starts) if is_code[own].any()]

    def word(self, tokens: np.ndarray) -> str:
        return "".join(self.strings(tokens)).strip()

    def bare(self, tokens: np.ndarray) -> list[str]:
        """Without case, spaces or punctuation, so that a secret is recognised however it is laid out."""
        return [
            chr(_PRIVATE + token % _PRIVATE_COUNT) if "\ufffd" in own else "".join(filter(str.isalnum, own.casefold()))
            for token, own in zip(tokens.tolist(), self.strings(tokens), strict=True)
        ]
