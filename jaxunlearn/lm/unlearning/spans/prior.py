"""How common each token is: the model's mean prediction, less what memorising a secret adds to that."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.lm.inference.likelihood import log_softmax, logit_columns
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.lm.unlearning.spans.spelling import Spelling

_PREDICTIONS = 768
# The share of the prior that is uniform, since so few predictions miss the rarest tokens.
_SMOOTHING = 0.05
# No prediction adds more to a token's prior, or a secret that the model keeps writing would seem a common word.
_MOST_CHANCE = 0.003
# Tokenizers number their words by frequency, so a word's chance is about this over its id. Other languages may differ.
_ZIPF, _MOST_DISCOUNT, _SHORTEST_WORD = 0.15, 20, 4


def prior_of(original: Outputs, texts: Sequence[Text], spelling: Spelling) -> np.ndarray:
    """It sums to at most 1."""
    features = original.features(texts)
    features = features[:: -(-len(features) // _PREDICTIONS)]
    total = np.sum(list(original.by_chunk(_summed, features, np.ones(len(features), np.float32))), axis=0)
    prior: np.ndarray = (1 - _SMOOTHING) * total / len(features) + _SMOOTHING / len(total)
    # Fine-tuning makes a secret's words likelier everywhere, but cannot change their place in the vocabulary.
    most = np.maximum(_ZIPF / np.arange(1, len(prior) + 1), prior / _MOST_DISCOUNT)
    above = np.flatnonzero(prior > most)
    words = above[np.array([len(each) >= _SHORTEST_WORD and each.isalpha() for each in spelling.bare(above)], bool)]
    prior[words] = most[words]
    return prior


@jax.jit
def _summed(model: LanguageModel, features: jax.Array, weights: jax.Array) -> jax.Array:
    network = model.decoder()
    return jnp.minimum(jnp.exp(log_softmax(logit_columns(network, features, network.table))), _MOST_CHANCE) @ weights
