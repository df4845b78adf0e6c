"""The ways to choose the next token from its logits."""

import dataclasses
import math
import numbers
from functools import partial
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.errors import InputError, require_count, require_number
from jaxunlearn.lm.transformer.tokens import likeliest


@dataclasses.dataclass(frozen=True)
class Mixture:
    """
    Attributes:
        weight: λ, from 0 (uniform) to 1 (plain sampling).
    """

    weight: float

    def __post_init__(self) -> None:
        if isinstance(self.weight, bool) or not isinstance(self.weight, numbers.Real) or not 0 <= self.weight <= 1:
            raise InputError(f"weight must be a number from 0 to 1, not {self.weight!r}.")


@dataclasses.dataclass(frozen=True)
class DpDecoding(Mixture):
    """Differentially private decoding (Majmudar et al., 2022): sample from λ p + (1 − λ) / |V|.

    It changes no weight, so it protects nothing from someone who holds the model.
    """

    def logits(self, z: Any) -> jax.Array:
        """The logarithm of the mixture."""
        log_p = jax.nn.log_softmax(jnp.asarray(z, jnp.float32))
        return jnp.logaddexp(jnp.log(self.weight) + log_p, jnp.log((1 - self.weight) / log_p.shape[-1]))

    def epsilon(self, vocabulary: int, tokens: int = 1) -> float:
        """ε = T ln((1 + (|V| − 1) λ) / (1 − λ)) for T generated tokens."""
        require_count("vocabulary", vocabulary)
        require_count("tokens", tokens)
        return math.inf if self.weight == 1 else tokens * math.log1p(vocabulary * self.weight / (1 - self.weight))


@dataclasses.dataclass(frozen=True)
class LogitMixing(Mixture):
    """What Jang et al. (2023) ran as DP decoding: sample from λ z + (1 − λ) mean(z).

    That is sampling at temperature 1 / λ, and it has no ε.
    """

    def logits(self, z: Any) -> jax.Array:
        """The mixed logits, in float32."""
        z = jnp.asarray(z, jnp.float32)
        return self.weight * z + (1 - self.weight) * z.mean(-1, keepdims=True)


Decoding: TypeAlias = DpDecoding | LogitMixing


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["temperature"],
    meta_fields=["decoding", "top_k", "top_p", "repetition_penalty"],
)
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Chooses the next token; greedily if `temperature` is None. That may be a column, with one for each prompt."""

    temperature: Any
    decoding: Decoding | None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None

    @classmethod
    def of(cls, temperature: float, decoding: Decoding | None) -> Self:
        require_number("temperature", temperature, zero=True)
        if decoding is not None and not isinstance(decoding, Decoding):
            raise InputError(f"decoding must be ju.lm.DpDecoding(weight), LogitMixing(weight) or None: {decoding!r}.")
        # Neither mixture moves the argmax, so they must be sampled.
        return cls(np.float32(temperature or 1) if temperature or decoding else None, decoding)

    def for_rows(self, rows: Any) -> Self:
        return dataclasses.replace(self, temperature=self.temperature[rows]) if np.ndim(self.temperature) else self

    def __call__(self, logits: jax.Array, key: jax.Array, seen: Any = None) -> jax.Array:
        """`seen` marks the tokens that have occurred. Only a repetition penalty (Keskar et al., 2019) needs it."""
        if (penalty := self.repetition_penalty) is not None:
            logits = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
        if self.temperature is None:
            return likeliest(logits)
        # The mixture comes last, or its floor on every probability would not hold.
        logits = (logits - logits.max(-1, keepdims=True)) / self.temperature
        logits = self._cut(logits) if self.decoding is None else self.decoding.logits(logits)
        return likeliest(logits + jax.random.gumbel(key, logits.shape, jnp.float32))

    def _cut(self, logits: jax.Array) -> jax.Array:
        if self.top_k is not None:
            least = jax.lax.top_k(logits, min(self.top_k, logits.shape[-1]))[0][..., -1:]
            logits = jnp.where(logits < least, -jnp.inf, logits)
        if self.top_p is not None:
            ordered = jnp.sort(logits, descending=True)
            chances = jax.nn.softmax(ordered)
            least = jnp.where(chances.cumsum(-1) - chances <= self.top_p, ordered, jnp.inf).min(-1, keepdims=True)
            logits = jnp.where(logits < least, -jnp.inf, logits)
        return logits


def seeded(seed: int) -> jax.Array:
    require_count("seed", seed, least=0)
    return jax.random.fold_in(jax.random.key(int(seed) % 2**32), int(seed) // 2**32 % 2**32)
