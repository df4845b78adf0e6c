"""A sample of the vocabulary that stands in for all of it while an edit is solved. The checks read all of it.

The logits would otherwise be half of each step. The likely tokens are all in the sample, and each of the others stands
for those that were left out (priority sampling: Duffield et al., 2007).
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass

from jaxunlearn.core.data import batches
from jaxunlearn.lm.inference.likelihood import log_softmax, logit_columns
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.nets.attention import soft_capped
from jaxunlearn.nets.linear import projected_columns

_LEAST_TOKENS, _TOKENS_A_TARGET = 4096, 4
# An edit spreads a prediction, so the tokens that it makes likely are found in a flatter one.
_SHARPNESS = 0.7
# Tokens that no prediction favours are sampled too, or an edit could raise them all unseen.
_EVEN_SHARE = 0.1


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    """Those rows of one model's output layer. `offsets` has the log of how many tokens each stands for."""

    rows: Any
    offsets: Any
    cap: float | None = dataclasses.field(metadata={"static": True})

    def logits(self, features: jax.Array) -> jax.Array:
        """A column for each position, without the offsets."""
        return soft_capped(projected_columns(features, self.rows, jnp.float32), self.cap)

    def log_chances(self, logits: jax.Array, without: Any = None) -> jax.Array:
        """`without` has, for each position, a row that is out of the question."""
        logits = logits + self.offsets[:, None]
        if without is not None:
            logits = jnp.where(jax.nn.one_hot(without, len(logits), dtype=bool, axis=0), -1e9, logits)
        return log_softmax(logits)


@dataclasses.dataclass(frozen=True)
class Shortlist:
    tokens: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, read: Sequence[tuple[Outputs, Sequence[Text]]], rng: np.random.Generator) -> Self:
        """For each model's predictions at the targets of its texts. It holds those targets."""
        targets = np.concatenate([text.tokens[text.mask] for _, texts in read for text in texts])
        vocabulary = read[0][0].model.config.vocabulary
        if (size := batches.bucket(_TOKENS_A_TARGET * len(targets), _LEAST_TOKENS)) >= vocabulary:
            return cls(np.arange(vocabulary), np.zeros(vocabulary, np.float32))
        mass = np.full(vocabulary, _EVEN_SHARE * len(targets) / vocabulary)
        for outputs, texts in read:
            features = outputs.features(texts)
            mass += sum(map(np.asarray, outputs.by_chunk(_mass, features, np.ones(len(features), np.float32))))
        mass[targets] = np.inf
        return cls.sampled(mass, size, rng)

    @classmethod
    def sampled(cls, mass: np.ndarray, size: int, rng: np.random.Generator) -> Self:
        priority = mass / (1 - rng.random(len(mass)))
        order = np.argsort(-priority)
        tokens = np.sort(order[:size])
        return cls(tokens, np.log(np.maximum(priority[order[size]] / mass[tokens], 1)).astype(np.float32))

    def head(self, model: LanguageModel) -> Head:
        return Head(_rows(model, self.tokens.astype(np.int32)), self.offsets, model.config.logit_cap)


@jax.jit
def _rows(model: LanguageModel, tokens: jax.Array) -> jax.Array:
    return model.decoder().table[tokens]


@jax.jit
def _mass(model: LanguageModel, features: jax.Array, weights: jax.Array) -> jax.Array:
    """The first choice counts as certain, and the others as they would be without it."""
    network = model.decoder()
    logits = logit_columns(network, features, network.table)
    is_first = logits == logits.max(0, keepdims=True)
    return jnp.where(is_first, 1, jnp.exp(log_softmax(jnp.where(is_first, -1e9, _SHARPNESS * logits)))) @ weights
