"""Other ways to lead up to a text's spans, and texts of its kind that are about something else.

They are made from tokens alone, so they need no second model and suit any language.
"""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.lm.inference.likelihood import logit_columns
from jaxunlearn.lm.inference.texts import Text, windows
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.lm.unlearning.spans.expectation import Expectation
from jaxunlearn.lm.unlearning.spans.passage import COSTLY, Passage

# Tokens, and for each the position in the text from which it comes unchanged, or -1.
_Draft: TypeAlias = tuple[np.ndarray, np.ndarray]

_NEIGHBOURS = 32
# The nearest neighbours are the same word in another case or with another space.
_SAME_WORD = 6
_REPLACED, _DROPPED, _INSERTED, _KNOWN_KEPT = 0.35, 0.3, 0.05, 0.3
_PIECE, _LEAD_IN, _MOST_OPENING = (6, 20), (2, 10), 4
_MOST_BARE, _RIVAL_TOKENS, _NEAR = 48, 10, 6


class Variants:
    """
    Args:
        size: The most tokens in a variant.
    """

    def __init__(self, original: Outputs, expectation: Expectation, general: Sequence[Text], size: int) -> None:
        self._original, self._expectation, self._size = original, expectation, size
        self._spelling, self._neighbours = expectation.spelling, dict[int, np.ndarray]()
        filler = np.concatenate([text.tokens for text in general])
        self._filler = filler if (special := self._spelling.is_special(filler)).all() else filler[~special]

    def leading_to(self, passage: Passage, known: np.ndarray, rng: np.random.Generator) -> list[Passage]:
        """The known targets in a rewording of the whole text, and in pieces of it that follow other words."""
        if not known.any():
            return []
        text = (passage := passage.only(known)).text
        distinctive = self._expectation.distinctive(text.tokens)
        kept, found = distinctive | self._spelling.is_special(text.tokens), []
        for tokens, source in (
            *self._reworded(text, kept, rng),
            *self._pieces(text, rng),
            *self._bare(passage, kept, rng),
        ):
            # With nothing before it that ties it to this text, a token may be another's secret just as well.
            is_tied = _follows((source >= 0) & distinctive[source]) | (
                ~_follows(distinctive)[source] & _follows(source >= 0)
            )
            mask = (source >= 0) & text.mask[source] & is_tied
            if mask.any():
                own = np.searchsorted(text.places, source[mask])
                found.append(Passage(Text(tokens, mask).cut(len(mask)), passage.loss[own], passage.search[own]))
        return self._expectation.refined(found)

    def lookalikes(self, text: Text, rng: np.random.Generator) -> list[Text]:
        """The words up to its names and numbers, with other ones, on which the model should stay as it is."""
        tokens, distinctive = text.tokens.copy(), self._expectation.distinctive(text.tokens)
        if not distinctive.any():
            return []
        tokens[distinctive] = self._others(tokens[distinctive], rng, _SAME_WORD)
        near = np.convolve(distinctive, np.ones(_NEAR))[_NEAR - 1 :] > 0
        near[: len(self._original.model.tokenizer.prefix) + 2] = True
        return [window.piece for window in windows([Text.after(tokens[near], 1)], self._size)]

    def rivals(self, passage: Passage, known: np.ndarray, rng: np.random.Generator) -> Iterator[Text]:
        """The words before each secret, with another name. Someone else's secret may well begin as this one does."""
        tokens, prefix = passage.text.tokens, self._original.model.tokenizer.prefix
        distinctive, reach = self._expectation.distinctive(tokens), min(_RIVAL_TOKENS, self._size - len(prefix) - 1)
        for place in passage.text.places[known & (passage.loss <= COSTLY)].tolist():
            lead = slice(max(place - reach, len(prefix)), place)
            if distinctive[place] and not distinctive[lead][-2:].any() and (names := distinctive[lead]).any():
                # Two people may share a part of their name.
                own, names = tokens[lead].copy(), rng.permutation(np.flatnonzero(names))[: names.sum() // 2 + 1]
                own[names] = self._others(own[names], rng, _SAME_WORD)
                yield Text.after(np.array([*prefix, *own, tokens[place]]), len(prefix) + len(own))

    def _reworded(self, text: Text, kept: np.ndarray, rng: np.random.Generator) -> Iterator[_Draft]:
        for piece, _, _ in windows([Text(np.arange(len(kept)), text.mask)], self._size):
            source, chance = piece.tokens.copy(), rng.random(len(piece.tokens))
            # In a text that is known by heart, the words that lead up to a secret are known too.
            tokens = text.tokens[source]
            free = ~kept[source] & ~(text.mask[source] & (rng.random(len(source)) < _KNOWN_KEPT))
            replaced, stays = free & (chance < _REPLACED), ~free | (chance < 1 - _DROPPED)
            tokens[replaced], source[replaced] = self._others(tokens[replaced], rng, 0), -1
            tokens, source = tokens[stays], source[stays]
            # A word before the first moves every position, and none may part a name or a number.
            gaps = np.flatnonzero(free[stays] & (rng.random(len(tokens)) < _INSERTED))
            gaps = np.append(gaps, self._spelling.is_special(tokens).argmin())[::-1][: self._size - len(tokens)]
            yield np.insert(tokens, gaps, rng.choice(self._filler, len(gaps))), np.insert(source, gaps, -1)

    def _pieces(self, text: Text, rng: np.random.Generator) -> Iterator[_Draft]:
        places, prefix = text.places, self._original.model.tokenizer.prefix
        while len(places):
            end = min(places[0] + rng.integers(*_PIECE), len(text.tokens))
            source = np.arange(max(places[0] - rng.integers(*_LEAD_IN), len(prefix)), end)
            start, places = rng.integers(len(self._filler)), places[places >= end]
            opening = np.append(prefix, self._filler[start : start + rng.integers(_MOST_OPENING) + 1]).astype(int)
            tokens, source = np.append(opening, text.tokens[source]), np.append(np.full(len(opening), -1), source)
            yield tokens[-self._size :], source[-self._size :]

    def _bare(self, passage: Passage, kept: np.ndarray, rng: np.random.Generator) -> Iterator[_Draft]:
        """Only the names, numbers and costly tokens, with other words between them: what any rewording keeps."""
        kept = kept.copy()
        kept[passage.text.places[passage.loss > COSTLY]] = True
        words = self._spelling.words(passage.text.tokens)
        # A word stays whole, and so does the mark between two that stay.
        kept = np.isin(words, words[kept])
        kept[1:-1] |= kept[:-2] & kept[2:]
        if 0 < len(source := np.flatnonzero(kept)) <= _MOST_BARE:
            gaps = np.union1d(
                np.flatnonzero(np.diff(source) > 1) + 1, self._spelling.is_special(passage.text.tokens[source]).argmin()
            )
            counts = rng.integers(1, _MOST_OPENING, len(gaps))
            filler = self._filler[(rng.integers(len(self._filler)) + np.arange(counts.sum())) % len(self._filler)]
            tokens = np.insert(passage.text.tokens[source], np.repeat(gaps, counts), filler)
            yield tokens[-self._size :], np.insert(source, np.repeat(gaps, counts), -1)[-self._size :]

    def _others(self, tokens: np.ndarray, rng: np.random.Generator, nearest: int) -> np.ndarray:
        """For each token, one whose embedding is near its own, but not among the `nearest`."""
        if len(new := np.setdiff1d(tokens, list(self._neighbours)).astype(np.int32)):
            found = np.concatenate([_best(np.asarray(each).T) for each in self._original.by_chunk(_likeness, new)])
            self._neighbours.update(zip(new.tolist(), found[: len(new)], strict=True))
        choices = [self._neighbours[token] for token in tokens.tolist()]
        return np.array([rng.choice(each[min(nearest, len(each) - 1) :]) for each in choices], tokens.dtype)


def _follows(marks: np.ndarray) -> np.ndarray:
    return np.cumsum(marks) > marks


def _best(likeness: np.ndarray) -> np.ndarray:
    """The columns of each row's highest values in order, without the very highest, which is the token itself."""
    count = min(_NEIGHBOURS, likeness.shape[1] - 1)
    best = np.argpartition(-likeness, count, axis=1)[:, : count + 1]
    return np.take_along_axis(best, np.argsort(-np.take_along_axis(likeness, best, 1), axis=1), 1)[:, 1:]


@jax.jit
def _likeness(model: LanguageModel, tokens: jax.Array) -> jax.Array:
    """A column for each token: its cosine with every token about the embeddings' mean, but for a factor."""
    network = model.decoder()
    table, mean = network.table, network.table.mean(0, dtype=jnp.float32)
    own = table[tokens] - mean[None]
    own /= jnp.linalg.norm(own, axis=1, keepdims=True) + 1e-12
    products = logit_columns(network, own, table) - (own @ mean)[None]
    return products / (jnp.linalg.norm(table - mean[None], axis=1, keepdims=True) + 1e-12)
