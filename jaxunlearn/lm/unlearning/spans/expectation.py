"""Where a model that never saw a text would be: read from a reference model, or else estimated from unseen text."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

import numpy as np

from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.lm.unlearning.spans.estimate import token_losses
from jaxunlearn.lm.unlearning.spans.guess import NgramModel, counted
from jaxunlearn.lm.unlearning.spans.passage import Passage, search_cost
from jaxunlearn.lm.unlearning.spans.prior import prior_of
from jaxunlearn.lm.unlearning.spans.spelling import Spelling

# A model loses this share of the guess's surprise. Memorised or very plain unseen texts cannot take it lower.
_LEAST_SHARE, _MOST_SHARE = 0.5, 0.65
# A token that is expected to lose less is an ordinary word, unless it is a digit that the guess does not foresee.
_ORDINARY = 3.0
# Its rank need not cost more than this share of a token's loss, or put it beyond about the seventeenth place.
_SEARCH_SHARE, _MOST_SEARCH = 0.5, 3.5
# A word that the prior finds so surprising tells this text from others of its kind.
_DISTINCTIVE, _SHORTEST_NAME = 11.0, 4
# A name or a code is part of a form if so many other texts hold it, and this share of them.
_FORM_TEXTS, _FORM_SHARE = 8, 0.2


class Expectation:
    """
    Args:
        general: Text of any kind, over which the model's mean prediction is the guess's prior.
        unseen: On these the model's loss is set beside the guess's.
        others: The texts in which the guess counts.
    """

    def __init__(
        self,
        original: Outputs,
        reference: Outputs | None,
        general: Sequence[Text],
        unseen: Sequence[Text],
        forget: Sequence[Text],
        others: Sequence[Text],
    ) -> None:
        self.spelling, self._reference = Spelling(original.model.tokenizer), reference
        self._prior = prior_of(original, general, self.spelling)
        self._share = _LEAST_SHARE
        if unseen and reference is None:
            guess = NgramModel(others, self._prior)
            ordinary = np.concatenate([~self.distinctive(text.tokens)[text.mask] for text in unseen])
            lost = -np.concatenate(original.likelihoods(unseen)) @ ordinary
            guessed = np.concatenate([guess.surprise(text.tokens)[text.mask] for text in unseen]) @ ordinary
            self._share = float(np.clip(lost / max(guessed, 1), _LEAST_SHARE, _MOST_SHARE))
        self._names = {name for text in forget for name in self._names_in(text.tokens)}
        self._guess = NgramModel(self._without_secrets(others, forget), self._prior, self._common_wording)

    def passages(self, texts: Sequence[Text]) -> list[Passage]:
        found = self.refined([self.estimated(text) for text in texts])
        # One token says too little of which text is coming, and models give the first position a role of its own.
        return [Passage(text, loss * (text.places > 1), search * (text.places > 1)) for text, loss, search in found]

    def refined(self, passages: Sequence[Passage]) -> list[Passage]:
        """With the reference's own figures, if there is one."""
        if self._reference is None:
            return list(passages)
        texts, found = [passage.text for passage in passages], []
        for text, scores in zip(texts, self._reference.scores(texts), strict=True):
            loss = -scores.log_likelihood
            found.append(Passage(text, loss, np.minimum(_search(loss), _SEARCH_SHARE * search_cost(scores))))
        return found

    def distinctive(self, tokens: np.ndarray) -> np.ndarray:
        """Which tokens belong to names, numbers and other rare words."""
        words, ordinary = self.spelling.words(tokens), self.spelling.is_special(tokens)
        rare = np.bincount(words, -np.log(self._prior[tokens])) > _DISTINCTIVE
        return (rare | (np.bincount(words, self.spelling.digits(tokens)) > 0))[words] & ~ordinary

    def _without_secrets(self, texts: Sequence[Text], forget: Sequence[Text]) -> list[Text]:
        """Those with no reply or marked span of the forget texts, nor any name or code but those of a form."""
        parts = {_spelt(part.tokens[part.mask]) for text in forget for part in text.stretches()}
        texts, own = counted(texts), {each for text in forget for each in self._names_and_codes(text.tokens)}
        shared = [own & self._names_and_codes(text.tokens) for text in texts]
        holders, least = Counter(chain.from_iterable(shared)), max(_FORM_TEXTS, _FORM_SHARE * len(texts))
        return [
            text
            for text, names, whole in zip(texts, shared, (_spelt(text.tokens) for text in texts), strict=True)
            if all(holders[name] >= least for name in names) and not any(part in whole for part in parts)
        ]

    def _common_wording(self, tokens: np.ndarray) -> np.ndarray:
        """The ordinary words of a text that shares no name or number with the forget texts."""
        return ~self.distinctive(tokens) & self._names.isdisjoint(self._names_in(tokens))

    def _names_and_codes(self, tokens: np.ndarray) -> set[str]:
        codes = ("".join(self.spelling.bare(tokens[own])) for own in self.spelling.codes(tokens))
        return self._names_in(tokens) | {code for code in codes if len(code) >= _SHORTEST_NAME}

    def _names_in(self, tokens: np.ndarray) -> set[str]:
        """With its numbers. A short one turns up by chance, and so does a lone word such as "Ticket" or "Monday"."""
        rare, places, found = self.distinctive(tokens), self.spelling.by_word(tokens), set()
        words = ["", *(self.spelling.word(tokens[own]) for own in places), ""]
        for own, before, word, after in zip(places, words, words[1:], words[2:], strict=False):
            is_name = before.istitle() or after.istitle() or (len(own) > 1 and before.isalnum())
            if (
                rare[own[0]]
                and len(word) >= _SHORTEST_NAME
                and (not word.isalpha() or (is_name and not word.islower()))
            ):
                found.add(word)
        return found

    def estimated(self, text: Text) -> Passage:
        tokens, spelling = text.tokens, self.spelling
        found = token_losses(spelling, tokens, self._guess.surprise(tokens), self.distinctive(tokens), self._share)
        loss, in_number = (each[text.mask] for each in found)
        loss[spelling.is_special(tokens[text.mask])] = 0
        # A reply or a marked span of ordinary words alone still has a part that tells the most.
        stretch = np.cumsum(np.diff(text.places, prepend=-1) > 1) - 1
        most = np.maximum.reduceat(loss, np.flatnonzero(np.diff(stretch, prepend=-1)))[stretch]
        loss *= (loss >= np.minimum(_ORDINARY, 2 / 3 * most)) | in_number
        return Passage(text, loss, _search(loss))


def _spelt(tokens: np.ndarray) -> bytes:
    return tokens.astype(np.int32).tobytes()


def _search(loss: np.ndarray) -> np.ndarray:
    return np.minimum(_SEARCH_SHARE * loss, _MOST_SEARCH)
