"""Continuing token ids, with a key-value cache."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.limits import require_memory
from jaxunlearn.lm.inference.routing import router_of
from jaxunlearn.lm.inference.sampling import Sampler, seeded
from jaxunlearn.lm.transformer.decoder import Transformer
from jaxunlearn.lm.transformer.tokens import cache_length, checked, packed, require_finite
from jaxunlearn.nets.attention import Cache, Past

_CPU_CACHE_BYTES = 2**31
_MOST_ROWS = 64
# A GPU waits for the host whenever a loop asks whether to go on, so it takes this many tokens between questions.
_STRIDE = 8


def most_rows(model: Transformer, length: int) -> int:
    """How many sequences of this length fit the memory that we allow a cache."""
    # A share of the whole and not of what is free, since the batches decide what a seed samples.
    allowed = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0) // 4 or _CPU_CACHE_BYTES
    return max(allowed // (_token_bytes(model) * length), 1)


def _token_bytes(model: Transformer) -> int:
    config = model.config
    return 2 * config.layers * config.groups * config.head_size * model.dtype.itemsize


def continued(
    model: Transformer, prompts: Sequence[Any], count: int, sampler: Sampler, seed: int, ends: Sequence[int] = ()
) -> np.ndarray:
    """`count` ids after each prompt. Those that follow one of `ends` mean nothing."""
    config, key, prompts = model.config, seeded(seed), [checked(model.config, each) for each in prompts]
    lengths = np.array([len(each) for each in prompts], np.int32)
    if not prompts:
        return np.zeros((0, count), np.int32)
    if (longest := int(lengths.max())) + count > config.context:
        raise InputError(
            f"A prompt of {longest:,} tokens and {count:,} new ones do not fit this model's context of "
            f"{config.context:,}. Shorten the prompt or lower max_new_tokens."
        )
    if (router := router_of(model)) is None:
        return _by_network(model, prompts, count, sampler, key, ends)
    shards, new = np.array([router.after_each(each)[-1] for each in prompts]), np.zeros((len(prompts), count), np.int32)
    for shard in np.unique(shards).tolist():
        member, own = cast(Any, model).member(shard), [prompts[row] for row in np.flatnonzero(shards == shard)]
        drawing = sampler.for_rows(shards == shard), jax.random.fold_in(key, shard)
        new[shards == shard] = _by_network(member, own, count, *drawing, ends)
    return new


def _by_network(
    model: Transformer, prompts: Sequence[Any], count: int, sampler: Sampler, key: jax.Array, ends: Sequence[int]
) -> np.ndarray:
    # Once a sequence passes LongRoPE's switch, its cached keys have the wrong frequencies, so it is read again.
    switch, lengths = model.config.steady_context, np.array([len(each) for each in prompts], np.int32)
    before = np.where(lengths <= switch, np.minimum(switch + 1 - lengths, count), count)
    new = np.zeros((len(prompts), count), np.int32)
    new[:, : before.max()] = _batched(model, prompts, int(before.max()), sampler, key, ends)
    unfinished = np.flatnonzero(before < count).tolist()
    if again := [row for row in unfinished if not np.isin(new[row, : before[row]], ends).any()]:
        longer = [np.append(prompts[row], new[row, : before[row]]) for row in again]
        drawing = sampler.for_rows(again), jax.random.fold_in(key, len(prompts))
        rest = _batched(model, longer, count - int(before[again].min()), *drawing, ends)
        for row, tokens in zip(again, rest, strict=True):
            new[row, before[row] :] = tokens[: count - before[row]]
    return new


def _batched(
    model: Transformer, prompts: Sequence[Any], count: int, sampler: Sampler, key: jax.Array, ends: Sequence[int]
) -> np.ndarray:
    config, lengths = model.config, np.array([len(each) for each in prompts], np.int32)
    room = batches.bucket(int(count))
    require_memory(f"The cache for {count:,} new tokens", _token_bytes(model) * room, "Lower max_new_tokens.")
    new, stop = np.zeros((len(prompts), count), np.int32), (np.int32(count), np.array(ends or [-1], np.int32))
    most = min(_MOST_ROWS, most_rows(model, cache_length(int(lengths.max())) + room))
    size, order = min(most, batches.bucket(len(prompts), least=1)), np.argsort(lengths, kind="stable")
    for number, span in enumerate(batches.spans(len(prompts), size)):
        rows = order[span]
        width = 1 if lengths.max() == 1 else min(cache_length(int(lengths[rows].max())), config.context)
        batch = batches.pad((packed([prompts[row] for row in rows], width), lengths[rows]), size)
        own = sampler.for_rows(batches.pad(rows, size))
        chosen = _generate(model, room, batch, stop, own, jax.random.fold_in(key, number))
        new[rows] = np.asarray(chosen)[: len(rows), :count]
    return require_finite(config, new)


@partial(jax.jit, static_argnums=1)
def _generate(model: Transformer, room: int, batch: Any, stop: Any, sampler: Sampler, key: Any) -> Any:
    """The prompts are padded on the right. A row of length 0 is all padding."""
    (tokens, lengths), (count, ends) = batch, stop
    network, config, (rows, width) = model.decoder(), model.config, tokens.shape
    last, each, seen = jnp.maximum(lengths - 1, 0), jnp.arange(rows), None
    if sampler.repetition_penalty is not None:
        real = jnp.arange(width)[None] < lengths[:, None]
        seen = jnp.zeros((rows, config.vocabulary), bool).at[each[:, None], tokens].max(real)

    def unfinished(state: Any) -> jax.Array:
        at, new, *_ = state
        return (at < count) & ~(jnp.isin(new, ends).any(1) | (lengths == 0)).all()

    def advance(state: Any) -> Any:
        at, new, caches, seen = state
        latest = jnp.where(at > 0, new[:, at - 1], tokens[:, 0])
        seen = None if seen is None else seen.at[each, latest].set(True)
        pasts = [Past(own, jnp.zeros_like(last)) for own in caches]
        logits, caches = network.step(latest, last + at, pasts, lengths)
        return at + 1, new.at[:, at].set(sampler(logits, jax.random.fold_in(key, at), seen)), caches, seen

    def stride(state: Any) -> Any:
        """Tokens past `count` are never read, and those past `room` are not even written."""
        return advance(state) if on_cpu else jax.lax.fori_loop(0, _STRIDE, lambda _, state: advance(state), state)

    on_cpu = jax.default_backend() == "cpu"
    new = jnp.full((rows, room), -2, jnp.int32)  # no id, and not the -1 of "never stop"
    if width == 1:  # the loop can read such prompts itself, which halves the program
        empty = Cache.empty(rows, config.groups, room, config.head_size, model.dtype)
        return jax.lax.while_loop(unfinished, stride, (jnp.int32(0), new, [empty] * config.layers, seen))[1]
    features, caches = network.read(tokens, lengths=lengths)
    first = sampler(network.logits(features[each, last]), jax.random.fold_in(key, 0), seen)
    start = jnp.int32(1), new.at[:, 0].set(first), [own.paged(width + room) for own in caches], seen
    return jax.lax.while_loop(unfinished, stride, start)[1]
