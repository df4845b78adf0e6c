"""Continuing a prompt with a key-value cache, and the ways to choose each token."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_count, require_number
from jaxunlearn.core.limits import MOST_WIDTH, require_memory
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.lm.transformer.attention import Past
from jaxunlearn.lm.transformer.config import Config
from jaxunlearn.lm.transformer.decoder import filled
from jaxunlearn.lm.transformer.tokens import cache_length, checked, likeliest, require_finite

if TYPE_CHECKING:
    from jaxunlearn.lm.model import LanguageModel

_CACHE_BYTES = 2**31
_MOST_ROWS = 64


@dataclasses.dataclass(frozen=True)
class DpDecoding:
    """Differentially private decoding (Majmudar et al., 2022): sample from λ p + (1 − λ) / |V|.

    It changes no weight, so it protects nothing from someone who holds the model.

    Attributes:
        weight: λ, from 0 (uniform) to 1 (plain sampling).
    """

    weight: float

    def __post_init__(self) -> None:
        _require_weight(self.weight)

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
class LogitMixing:
    """What Jang et al. (2023) ran as DP decoding: sample from λ z + (1 − λ) mean(z).

    That is sampling at temperature 1 / λ, and it has no ε.

    Attributes:
        weight: λ, from 0 (uniform) to 1 (plain sampling).
    """

    weight: float

    def __post_init__(self) -> None:
        _require_weight(self.weight)

    def logits(self, z: Any) -> jax.Array:
        """The mixed logits, in float32."""
        z = jnp.asarray(z, jnp.float32)
        return self.weight * z + (1 - self.weight) * z.mean(-1, keepdims=True)


Decoding: TypeAlias = DpDecoding | LogitMixing


def _require_weight(weight: Any) -> None:
    if isinstance(weight, bool) or not isinstance(weight, numbers.Real) or not 0 <= float(weight) <= 1:
        raise InputError(f"weight must be a number from 0 to 1, not {weight!r}.")


@partial(jax.tree_util.register_dataclass, data_fields=["temperature"], meta_fields=["decoding", "top_k", "top_p"])
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Chooses the next token; greedily if `temperature` is None."""

    temperature: Any
    decoding: Decoding | None
    top_k: int | None = None
    top_p: float | None = None

    @classmethod
    def of(cls, temperature: float, decoding: Decoding | None) -> Self:
        require_number("temperature", temperature, zero=True)
        if decoding is not None and not isinstance(decoding, Decoding):
            raise InputError(f"decoding must be ju.lm.DpDecoding(weight), LogitMixing(weight) or None: {decoding!r}.")
        # Neither mixture moves the argmax, so they must be sampled.
        return cls(np.float32(temperature or 1) if temperature or decoding else None, decoding)

    def __call__(self, logits: jax.Array, key: jax.Array) -> jax.Array:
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


def most_rows(model: "LanguageModel", length: int) -> int:
    """How many sequences of this length fit the memory that we allow a cache."""
    return max(_CACHE_BYTES // (_token_bytes(model) * length), 1)


def _token_bytes(model: "LanguageModel") -> int:
    config = model.config
    return 2 * config.layers * config.groups * config.head_size * model.params["embedding"].dtype.itemsize


def plain(model: "LanguageModel") -> "LanguageModel":
    """With none of the checkpoint's settings that change the choice of a token."""
    return model.replace(_generation=model._generation.plain)


def generate(model: "LanguageModel", prompt: Any, count: int, sampler: Sampler, seed: int) -> Any:
    require_count("max_new_tokens", count, most=MOST_WIDTH)
    settings = model._generation
    if refused := settings.refused + settings.refused_in_sampling * (sampler.temperature is not None):
        raise UnsupportedError(
            f"The model's generation settings hold {listed(refused, len(refused))}, which transformers would apply "
            "and which are not implemented. Pass plain=True to generate from the weights alone."
        )
    sampler = dataclasses.replace(sampler, top_k=settings.top_k, top_p=settings.top_p)
    if isinstance(prompt, str):
        return generate(model, [prompt], count, sampler, seed)[0]
    if isinstance(prompt, np.ndarray) and prompt.dtype.kind in "OU":
        prompt = prompt.tolist()
    is_list = isinstance(prompt, list | tuple)
    if is_list and all(isinstance(each, str) for each in prompt):
        # Without a token for that, the end of an earlier text is how a model knows that a new one starts.
        opening = _ends(model)[:1] if settings.bos_id is None else [settings.bos_id]
        rows = [checked(model.config, model.tokenizer._joined(text)[0] or opening) for text in prompt]
        new = _continued(model, rows, count, sampler, seed, _ends(model)).tolist()
        return [_text(model, row.tolist(), ids) for row, ids in zip(rows, new, strict=True)]
    if is_list and all(np.ndim(each) == 1 for each in prompt):
        return _continued(model, [checked(model.config, row) for row in prompt], count, sampler, seed, [])
    tokens = checked(model.config, prompt)
    new = _continued(model, list(np.atleast_2d(tokens)), count, sampler, seed, [])
    return new[0] if tokens.ndim == 1 else new


def _ends(model: "LanguageModel") -> list[int]:
    return [end for end in dict.fromkeys((model.tokenizer.eos_id, *model._generation.ends)) if end is not None]


def before_end(model: "LanguageModel", tokens: list[int]) -> list[int]:
    return tokens[: min((tokens.index(end) for end in _ends(model) if end in tokens), default=None)]


def _text(model: "LanguageModel", prompt: list[int], new: list[int]) -> str:
    decode, new = model.tokenizer.decode, before_end(model, new)
    # Decoded alone, the continuation would lose its first space in a SentencePiece vocabulary.
    before, whole = decode(prompt), decode(prompt + new)
    return whole[len(before) :] if whole.startswith(before) else decode(new)


def _continued(
    model: "LanguageModel", prompts: Sequence[np.ndarray], count: int, sampler: Sampler, seed: int, ends: list[int]
) -> np.ndarray:
    config, key = model.config, seeded(seed)
    lengths = np.array([len(each) for each in prompts], np.int32)
    if not prompts:
        return np.zeros((0, count), np.int32)
    if (longest := int(lengths.max())) + count > config.context:
        raise InputError(
            f"A prompt of {longest:,} tokens and {count:,} new ones do not fit this model's context of "
            f"{config.context:,}. Shorten the prompt or lower max_new_tokens."
        )
    room = batches.bucket(int(count))
    require_memory(f"The cache for {count:,} new tokens", _token_bytes(model) * room, "Lower max_new_tokens.")
    new = np.zeros((len(prompts), count), np.int32)
    most = min(_MOST_ROWS, most_rows(model, cache_length(longest) + room))
    size, order = min(most, batches.bucket(len(prompts), least=1)), np.argsort(lengths, kind="stable")
    for number, span in enumerate(batches.spans(len(prompts), size)):
        rows = order[span]
        tokens = np.zeros((size, min(cache_length(int(lengths[rows].max())), config.context)), np.int32)
        for padded, row in zip(tokens, rows, strict=False):
            padded[: lengths[row]] = prompts[row]
        job = _Job(tokens, batches.pad(lengths[rows], size), np.int32(count), np.array(ends or [-1], np.int32))
        chosen = _generate(config, room, model.params, job, sampler, jax.random.fold_in(key, number))
        new[rows] = np.asarray(chosen)[: len(rows), :count]
    return require_finite(config, new)


class _Job(NamedTuple):
    """Prompts padded on the right. A row of length 0 is all padding."""

    tokens: Any
    lengths: Any
    wanted: Any
    ends: Any


@partial(jax.jit, static_argnums=(0, 1))
def _generate(config: Config, room: int, params: PyTree, job: _Job, sampler: Sampler, key: jax.Array) -> jax.Array:
    network, (rows, width) = filled(config, params), job.tokens.shape
    features, caches = network.read(job.tokens)
    last = jnp.maximum(job.lengths - 1, 0)
    first = sampler(network.logits(features[jnp.arange(rows), last]), jax.random.fold_in(key, 0))

    def unfinished(state: Any) -> jax.Array:
        at, new, _ = state
        return (at < job.wanted) & ~(jnp.isin(new, job.ends).any(1) | (job.lengths == 0)).all()

    def advance(state: Any) -> Any:
        at, new, caches = state
        logits, caches = network.step(new[:, at - 1], last + at, [Past(own, jnp.zeros_like(last)) for own in caches])
        return at + 1, new.at[:, at].set(sampler(logits, jax.random.fold_in(key, at))), caches

    new = jnp.full((rows, room), -2, jnp.int32).at[:, 0].set(first)  # no id, and not the -1 of "never stop"
    return jax.lax.while_loop(unfinished, advance, (jnp.int32(1), new, [own.paged(width + room) for own in caches]))[1]
