"""What a model that stands still gives at the targets of texts, computed once for each text."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.lm.inference.likelihood import TokenScores, scores_after
from jaxunlearn.lm.inference.texts import Text, window_size, windows
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.transformer.decoder import Stream
from jaxunlearn.lm.unlearning import step
from jaxunlearn.lm.unlearning.micro_batches import Shape, Tokens, packed

# Of host memory. The features of further texts are computed each time that they are needed.
_MOST_KEPT_BYTES = 2**30

_features = jax.jit(partial(step.features, frozen=True), static_argnums=2)


class Outputs:
    def __init__(self, model: LanguageModel, shape: Shape, depth: int | None = None) -> None:
        self.model, self.shape, self._depth = model, shape, depth
        self._features: dict[bytes, np.ndarray] = {}
        self._likelihoods: dict[bytes, np.ndarray] = {}

    def features(self, pieces: Sequence[Text]) -> np.ndarray:
        """At the targets of texts that each fit a window, end to end. Activations, if there is a `depth`."""
        config = self.model.config
        none = np.zeros((0, config.embedding if self._depth is None else config.width), np.float32)
        found = np.concatenate([none, *_remembered(self._features, pieces, self._read)])
        excess = sum(each.nbytes for each in self._features.values()) - _MOST_KEPT_BYTES
        while excess > 0:
            excess -= self._features.popitem()[1].nbytes
        return found

    def likelihoods(self, texts: Sequence[Text]) -> list[np.ndarray]:
        """The log-likelihood of each target of each text."""
        return _remembered(self._likelihoods, texts, self._score)

    def scores(self, texts: Sequence[Text]) -> list[TokenScores]:
        """Of each target of each text, in windows that fit the shape."""
        if not texts:
            return []
        pieces = [each.piece for each in windows(texts, min(window_size(self.model), self.shape.length + 1))]
        labels = np.concatenate([piece.tokens[piece.mask] for piece in pieces]).astype(np.int32)
        found = batches.concatenate(jax.device_get(list(self.by_chunk(_scores, self.features(pieces), labels))))
        edges = np.cumsum([0, *(text.targets for text in texts)])
        return [batches.take(found, slice(*own)) for own in pairwise(edges)]

    def by_chunk(self, kernel: Callable[..., Any], *rows: np.ndarray) -> Iterator[Any]:
        """`kernel(model, *chunk)` for as many rows at a time as have room for their logits. The last is padded."""
        for span in batches.spans(len(rows[0]), self.shape.chunk):
            yield kernel(self.model, *batches.pad(batches.take(rows, span), self.shape.chunk))

    def streams(self, tokens: Tokens, depth: int) -> Stream:
        """Of each micro-batch."""
        found = np.zeros((len(tokens.ids), tokens.ids[0].size, self.model.config.width), np.float32)
        for batch in range(tokens.count):
            found[batch] = _features(self.model, batches.take(tokens[:-1], batch), depth)
        return Stream(found, depth)

    def remember(self, text: Text, likelihoods: np.ndarray) -> None:
        self._likelihoods[text.key] = likelihoods

    def remember_features(self, piece: Text, features: np.ndarray) -> None:
        self._features.setdefault(piece.key, features)

    def _read(self, pieces: Sequence[Text]) -> list[np.ndarray]:
        (tokens, homes), found = packed(pieces, self.shape), dict[int, np.ndarray]()
        for batch in range(tokens.count):
            outputs = np.asarray(_features(self.model, batches.take(tokens[:-1], batch), self._depth))
            found |= {at: outputs[places] for at, (home, places) in enumerate(homes) if home == batch}
        return [found[at] for at in range(len(pieces))]

    def _score(self, texts: Sequence[Text]) -> list[np.ndarray]:
        return [each.log_likelihood for each in self.scores(texts)]


@jax.jit
def _scores(model: LanguageModel, features: jax.Array, labels: jax.Array) -> TokenScores:
    return batches.take(scores_after(model.decoder(), features[None], labels[None]), 0)


def _remembered(
    known: dict[bytes, np.ndarray], texts: Sequence[Text], compute: Callable[[Any], list[np.ndarray]]
) -> list[np.ndarray]:
    keys = [text.key for text in texts]
    if new := {key: text for key, text in zip(keys, texts, strict=True) if key not in known}:
        known.update(zip(new, compute(list(new.values())), strict=True))
    return [known[key] for key in keys]
