"""What a term of a method's loss does with a chunk of tokens: its weighted sum, and that sum's slopes.

A loss is a pytree, and its settings are leaves, so methods that differ only in those share a compiled program.
"""

import dataclasses
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from jax.tree_util import Partial, register_dataclass

from jaxunlearn.lm.inference.likelihood import log_softmax, selected
from jaxunlearn.objectives.language import rmu
from jaxunlearn.objectives.rows import weighted_mean

# Each is called with (outputs, the original model's or None, labels, weights). Logits are [vocabulary, tokens].
Loss: TypeAlias = "OfLikelihood | Kl | OfLogits | OfActivations | Reversible"
_Slopes: TypeAlias = tuple[jax.Array, jax.Array]


@register_dataclass
@dataclasses.dataclass(frozen=True)
class OfLikelihood:
    """`function(log_likelihood, weights=)` is a mean over the tokens."""

    function: Partial
    compares: ClassVar[bool] = False

    def __call__(self, logits: jax.Array, original: Any, labels: jax.Array, weights: jax.Array) -> _Slopes:
        log_p = log_softmax(logits)
        value, slope = jax.value_and_grad(self.function)(selected(log_p, labels), weights=len(labels) * weights)
        # Written out, since autodiff would fill several more arrays of the logits' size.
        return value, slope[None] * (jax.nn.one_hot(labels, len(logits), dtype=jnp.float32, axis=0) - jnp.exp(log_p))


def _negative_mean(values: jax.Array, weights: jax.Array) -> jax.Array:
    return -weighted_mean(values, weights)


LIKELIHOOD, CROSS_ENTROPY = OfLikelihood(Partial(weighted_mean)), OfLikelihood(Partial(_negative_mean))


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Kl:
    """KL(original ‖ model)."""

    compares: ClassVar[bool] = True

    def __call__(self, logits: jax.Array, original: Any, labels: jax.Array, weights: jax.Array) -> _Slopes:
        log_p, log_q = log_softmax(logits), log_softmax(original)
        return weights @ (jnp.exp(log_q) * (log_q - log_p)).sum(0), weights[None] * (jnp.exp(log_p) - jnp.exp(log_q))


@register_dataclass
@dataclasses.dataclass(frozen=True)
class OfLogits:
    """`function(logits, weights=)` is a mean over the tokens. `takes` may add "original" and "tokens" to those."""

    function: Partial
    takes: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})

    @property
    def compares(self) -> bool:
        return "original" in self.takes

    def __call__(self, logits: jax.Array, original: Any, labels: jax.Array, weights: jax.Array) -> _Slopes:
        others = {name: labels if name == "tokens" else original.T for name in self.takes}
        value, slopes = jax.value_and_grad(self.function)(logits.T, **others, weights=len(labels) * weights)
        return value, slopes.T


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Reversible:
    """A loss of the logits, in which a negative weight makes a token likelier, as it does in `LIKELIHOOD`."""

    loss: Loss

    @property
    def compares(self) -> bool:
        return self.loss.compares

    def __call__(self, logits: jax.Array, original: Any, labels: jax.Array, weights: jax.Array) -> _Slopes:
        value, slopes = self.loss(logits, original, labels, jnp.maximum(weights, 0))
        back, reversed_slopes = LIKELIHOOD(logits, None, labels, jnp.minimum(weights, 0))
        return value + back, slopes + reversed_slopes


@register_dataclass
@dataclasses.dataclass(frozen=True)
class OfActivations:
    """The squared distance of activations, [tokens, width], from `target` or else from the original model's."""

    target: Any = None

    @property
    def compares(self) -> bool:
        return self.target is None

    def __call__(self, hidden: jax.Array, original: Any, labels: jax.Array, weights: jax.Array) -> _Slopes:
        target = original[:, None] if self.compares else self.target
        return jax.value_and_grad(lambda own: rmu(own[:, None], target, weights=len(labels) * weights))(hidden)
