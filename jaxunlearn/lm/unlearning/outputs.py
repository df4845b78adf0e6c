"""What a model that stands still gives at the targets of texts, computed once for each text."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.lm.inference.likelihood import log_softmax, logit_columns, selected
from jaxunlearn.lm.inference.texts import Text, window_size, windows
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning import step
from jaxunlearn.lm.unlearning.micro_batches import Shape, packed

# Of host memory. The features of further texts are computed each time that they are needed.
_MOST_KEPT_BYTES = 2**30

_features = jax.jit(step.features, static_argnums=2)


class Outputs:
    def __init__(self, model: LanguageModel, shape: Shape, depth: int | None = None) -> None:
        self._model, self._shape, self._depth = model, shape, depth
        self._features: dict[bytes, np.ndarray] = {}
        self._likelihoods: dict[bytes, np.ndarray] = {}

    def features(self, pieces: Sequence[Text]) -> np.ndarray:
        """At the targets of texts that each fit a window, end to end. Activations, if there is a `depth`."""
        config = self._model.config
        none = np.zeros((0, config.embedding if self._depth is None else config.width), np.float32)
        found = np.concatenate([none, *_remembered(self._features, pieces, self._read)])
        excess = sum(each.nbytes for each in self._features.values()) - _MOST_KEPT_BYTES
        while excess > 0:
            excess -= self._features.popitem()[1].nbytes
        return found

    def likelihoods(self, texts: Sequence[Text]) -> list[np.ndarray]:
        """The log-likelihood of each target of each text."""
        return _remembered(self._likelihoods, texts, self._score)

    def remember(self, text: Text, likelihoods: np.ndarray) -> None:
        self._likelihoods[_key(text)] = likelihoods

    def _read(self, pieces: Sequence[Text]) -> list[np.ndarray]:
        (tokens, homes), found = packed(pieces, self._shape), {}
        for batch in range(tokens.count):
            outputs = np.asarray(_features(self._model, batches.take(tokens[:-1], batch), self._depth))
            found |= {at: outputs[places] for at, (home, places) in enumerate(homes) if home == batch}
        return [found[at] for at in range(len(pieces))]

    def _score(self, texts: Sequence[Text]) -> list[np.ndarray]:
        pieces, size = [each.piece for each in windows(texts, window_size(self._model))], self._shape.chunk
        rows = np.concatenate(self._read(pieces)), np.concatenate([piece.tokens[piece.places] for piece in pieces])
        chunks = (batches.pad(batches.take(rows, span), size) for span in batches.spans(len(rows[1]), size))
        found = np.concatenate([_likelihoods(self._model, *chunk) for chunk in chunks])
        return np.split(found, np.cumsum([text.targets for text in texts]))[:-1]


@jax.jit
def _likelihoods(model: LanguageModel, features: jax.Array, labels: jax.Array) -> jax.Array:
    network = model.decoder()
    return selected(log_softmax(logit_columns(network, features, network.table)), labels)


def _remembered(
    known: dict[bytes, np.ndarray], texts: Sequence[Text], compute: Callable[[Any], list[np.ndarray]]
) -> list[np.ndarray]:
    keys = list(map(_key, texts))
    if new := {key: text for key, text in zip(keys, texts, strict=True) if key not in known}:
        known.update(zip(new, compute(list(new.values())), strict=True))
    return [known[key] for key in keys]


def _key(text: Text) -> bytes:
    return (2 * text.tokens.astype(np.int64) + text.mask).tobytes()
