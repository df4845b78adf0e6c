"""Other ways to lead up to a text's spans, and texts of its kind that are about something else.

They are made from tokens alone, so they need no second model and suit any language.
"""

from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.lm.inference.likelihood import logit_columns
from jaxunlearn.lm.inference.texts import Text, windows
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.lm.unlearning.spans.clauses import clauses
from jaxunlearn.lm.unlearning.spans.drafts import Draft, Drafts
from jaxunlearn.lm.unlearning.spans.expectation import Expectation
from jaxunlearn.lm.unlearning.spans.passage import COSTLY, Passage

_NEIGHBOURS = 32
# The nearest neighbours are the same word in another case or with another space.
_SAME_WORD = 6
_NEAR, _MOST_CLAUSES, _TRIES, _LINKS = 6, 2, 4, 5
# The first tokens of a secret may be those of its form, up to this share of its loss.
_FORM_SHARE = 0.3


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
        # Such as "of" and "the".
        kinds, counts = np.unique(self._filler, return_counts=True)
        is_word = np.array([each.isalpha() for each in self._spelling.bare(kinds)])
        self._links = kinds[np.lexsort((-counts, ~is_word))[:_LINKS]]

    def leading_to(self, passage: Passage, known: np.ndarray, rng: np.random.Generator) -> list[Passage]:
        """The known targets after other words, or after the same in another order."""
        if not known.any():
            return []
        text = (passage := passage.only(known)).text
        distinctive = self._expectation.distinctive(text.tokens)
        kept = distinctive | self._spelling.is_special(text.tokens)
        drafts = Drafts(text, self._original.model.tokenizer, self._spelling, self._filler, self._size, rng)
        changed = (
            *drafts.reworded(kept, lambda tokens: self._others(tokens, rng, 0)),
            *drafts.pieces(),
            *drafts.bare(kept | (passage.loss_by_token > COSTLY)),
        )
        found = list(_scored(passage, distinctive, changed))
        own = [each for each in clauses(text, distinctive, self._spelling) if len(each.wording) > 1]
        for at in rng.permutation(len(own))[:_MOST_CLAUSES]:
            # Most random words between its parts make nonsense, so the model chooses.
            tries = [drafts._replace(filler=self._links).reordered(own[at]) for _ in range(_TRIES)]
            secret = passage.only(np.isin(text.places, own[at].secret))
            if tried := list(_scored(secret, distinctive, tries)):
                chances = self._original.likelihoods([each.text for each in tried])
                found.append(tried[np.argmax([each.sum() for each in chances])])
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
        if not known.any():
            return
        passage = passage.only(known)
        text, loss = passage.text, passage.loss_by_token
        for name, wording, secret in clauses(text, self._expectation.distinctive(text.tokens), self._spelling):
            count = max((np.cumsum(loss[secret]) <= _FORM_SHARE * loss[secret].sum()).sum(), loss[secret[0]] <= COSTLY)
            # Two people may share a part of their name.
            own, changed = text.tokens[name].copy(), rng.permutation(len(name))[: len(name) // 2 + 1]
            own[changed] = self._others(own[changed], rng, _SAME_WORD)
            prefix, rest = self._original.model.tokenizer.prefix, text.tokens[np.append(wording, secret[: int(count)])]
            # A lone word has no form, and after a known word this is no longer the beginning.
            if (
                0 < count < len(secret)
                and not loss[wording[-1]]
                and len(tokens := np.array([*prefix, *own, *rest])) <= self._size
            ):
                yield Text.after(tokens, len(tokens) - int(count))

    def _others(self, tokens: np.ndarray, rng: np.random.Generator, nearest: int) -> np.ndarray:
        """For each token, one whose embedding is near its own, but not among the `nearest`."""
        if len(new := np.setdiff1d(tokens, list(self._neighbours)).astype(np.int32)):
            found = np.concatenate([_best(np.asarray(each).T) for each in self._original.by_chunk(_likeness, new)])
            self._neighbours.update(zip(new.tolist(), found[: len(new)], strict=True))
        choices = [self._neighbours[token] for token in tokens.tolist()]
        return np.array([rng.choice(each[min(nearest, len(each) - 1) :]) for each in choices], tokens.dtype)


def _scored(passage: Passage, distinctive: np.ndarray, drafts: Iterable[Draft]) -> Iterator[Passage]:
    """Each draft with those of the passage's targets that it keeps."""
    text = passage.text
    for tokens, source in drafts:
        # With nothing before it that ties it to this text, a token may be another's secret just as well.
        is_tied = _follows((source >= 0) & distinctive[source]) | (
            ~_follows(distinctive)[source] & _follows(source >= 0)
        )
        mask = np.isin(source, text.places) & is_tied & (tokens == text.tokens[source.clip(max=len(text.tokens) - 1)])
        if mask.any():
            own = np.searchsorted(text.places, source[mask])
            yield Passage(Text(tokens, mask).cut(len(mask)), passage.loss[own], passage.search[own])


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
