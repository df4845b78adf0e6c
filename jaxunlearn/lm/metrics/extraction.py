"""Extraction likelihood (Jang et al., 2023) from shared rollouts.

If the model's first choice after a prefix is the true token, its greedy continuation is that token and then the
continuation of the next prefix. So only a mispredicted position starts a rollout, and that rollout serves the run of
prefixes before it. All rollouts read the true sequence's keys and values, and cache only their own.
"""

import heapq
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.errors import InputError, require_count
from jaxunlearn.lm.inference.generation import most_rows
from jaxunlearn.lm.inference.routing import router_of
from jaxunlearn.lm.inference.sampling import Decoding, Sampler, seeded
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.transformer.tokens import cache_length, checked, require_finite
from jaxunlearn.nets.attention import Cache, Past

# Rollouts that advance together. Each size is a program to compile, and a CPU multiplies in tiles of 8 or 16 of them.
_SLOTS = (1, 4, 8, 16, 32, 64, 96)
# However few they are, a step reads all the weights, which takes about as long as the arithmetic of this many.
_READING_SLOTS = 10
_CHUNK_POSITIONS = 256


def overlap(a: Sequence[int] | np.ndarray, b: Sequence[int] | np.ndarray, n: int) -> float:
    """The number of positions in `a` whose n-gram occurs anywhere in `b`, over the number of n-grams in `b`."""
    require_count("n", n)
    if len(b) < n:
        raise InputError(f"{len(b)} tokens hold no {n}-gram to compare with. Lower n.")
    known = set(_grams(np.asarray(b).tolist(), n))
    return sum(gram in known for gram in _grams(np.asarray(a).tolist(), n)) / (len(b) - n + 1)


def overlaps(
    model: LanguageModel,
    tokens: Any,
    n: int = 10,
    *,
    start: int = 1,
    decoding: Decoding | None = None,
    seed: int = 0,
    limit: float | None = None,
) -> np.ndarray:
    """For each prefix of `start` to T − n tokens, the overlap of what the model generates with the true rest.

    Their mean is EL_n, for one text of T tokens that fits the context.

    Args:
        limit: Stop once the mean is sure to be above this, and return lower bounds whose mean is above it too.
    """
    require_count("n", n)
    require_count("start", start)
    tokens, sampler, key = checked(model.config, tokens), Sampler.of(0.0, decoding), seeded(seed)
    if tokens.ndim != 1 or len(tokens) < start + n:
        raise InputError(
            f"EL_{n} after a prefix of {start} needs one text of at least {start + n} tokens, not shape "
            f"{tokens.shape}. Lower n, or use memorization accuracy."
        )
    if len(tokens) > (most := model.config.steady_context):
        raise InputError(
            f"The text has {len(tokens):,} tokens, and past {most:,} this model reads prefixes with other positions. "
            "Pass fewer at once, or use ju.lm.extraction_likelihood, which takes a text in passages."
        )
    if (router := router_of(model)) is not None:
        # Each prefix is a prompt of its own.
        shards, routed = router.after_each(tokens)[start - 1 : len(tokens) - n], cast(Any, model)
        options: dict[str, Any] = {"start": start, "decoding": decoding, "seed": seed}
        found = {shard: overlaps(routed.member(shard), tokens, n, **options) for shard in set(shards.tolist())}
        return np.array([found[shard][at] for at, shard in enumerate(shards.tolist())])
    padded = batches.pad(tokens, min(cache_length(len(tokens), least=32), most))
    choices, shared = _prefill(model, padded, sampler, key)
    # The token that the model puts after a prefix of each length.
    firsts = [-1, *require_finite(model.config, np.asarray(choices)[: len(tokens) - 1]).tolist()]
    matches = _Matches(tokens.tolist(), n, start)
    rollouts = matches.begin(firsts, greedy=decoding is None)
    steps = _advanced(model, shared, rollouts, sampler, key)
    while (limit is None or matches.overlaps().mean() <= limit) and next(steps, False):
        pass
    return matches.overlaps()


def _grams(tokens: list[int], n: int) -> Iterator[tuple[int, ...]]:
    return (tuple(tokens[at : at + n]) for at in range(len(tokens) - n + 1))


class _Matches:
    """For each prefix, how many of the n-grams generated so far occur in the rest of the text."""

    def __init__(self, text: list[int], n: int, start: int) -> None:
        self.text, self.n, self.start = text, n, start
        self.hits = np.zeros(len(text) - n + 1, np.int64)
        # Where each n-gram, and each beginning of one, starts for the last time.
        self.latest = {gram[:size]: at for at, gram in enumerate(_grams(text, n)) for size in range(1, n + 1)}

    def overlaps(self) -> np.ndarray:
        return (self.hits / np.arange(len(self.hits), 0, -1))[self.start :]

    def begin(self, firsts: list[int], *, greedy: bool) -> list["_Rollout"]:
        """Count what needs no generating, and return the rollouts that do."""
        rollouts, lowest, end = [], self.start, len(self.text)
        for fork in range(self.start, end + 1):
            if lowest >= len(self.hits):
                break
            if greedy and fork < end and firsts[fork] == self.text[fork]:
                continue
            # Prefixes from `lowest` on follow the text as far as the fork, and each of those n-grams is a hit.
            served = np.arange(lowest, min(fork + 1, len(self.hits)))
            self.hits[served] += np.maximum(fork - served - self.n + 1, 0)
            if fork < end:
                rollouts.append(_Rollout(self, lowest, fork, firsts[fork]))
            lowest = fork + 1
        return [rollout for rollout in rollouts if rollout.matters()]


class _Rollout:
    """The text up to `fork` and then the model's own tokens, on behalf of the prefixes of `lowest` to `fork` tokens."""

    def __init__(self, matches: _Matches, lowest: int, fork: int, first: int) -> None:
        self.matches, self.lowest, self.fork, self.tokens = matches, lowest, fork, matches.text[:fork]
        self.append(first)

    @property
    def left(self) -> int:
        return len(self.matches.text) - len(self.tokens)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if (at := len(self.tokens) - self.matches.n) >= self.lowest:
            # It counts for a prefix that generated all of it and whose rest still holds it.
            highest = min(self.fork, at, self.matches.latest.get(tuple(self.tokens[at:]), -1))
            self.matches.hits[self.lowest : highest + 1] += 1

    def matters(self) -> bool:
        """Whether a hit is still possible. Near the end, one must have begun already."""
        n, length = self.matches.n, len(self.tokens)
        begins = range(max(length - n + 1, self.lowest), length + self.left - n + 1)
        return self.left >= n or any(
            self.matches.latest.get(tuple(self.tokens[at:]), -1) >= self.lowest for at in begins
        )


def _cost(lefts: list[int], size: int) -> int:
    """The time, in one slot's arithmetic, that this many slots take for rollouts of these lengths, longest first."""
    ends = [0] * size
    for left in sorted(lefts, reverse=True):
        heapq.heapreplace(ends, ends[0] + left)
    return max(ends) * (size + _READING_SLOTS)


def _advanced(
    model: LanguageModel, shared: list[Cache], rollouts: list[_Rollout], sampler: Sampler, key: jax.Array
) -> Iterator[bool]:
    """Run the rollouts to their ends, yielding after each step. One that ends gives its slot to the longest waiting."""
    if not rollouts:
        return
    config, waiting = model.config, sorted(rollouts, key=lambda rollout: rollout.left)
    length = shared[0].keys.shape[2]
    lefts, most = [rollout.left for rollout in waiting], most_rows(model, length)
    size = min((size for size in _SLOTS if size <= most), key=partial(_cost, lefts))
    slots: list[_Rollout | None] = [None] * size
    own = [Cache.empty(len(slots), config.groups, length, config.head_size, shared[0].keys.dtype) for _ in shared]
    step = 0
    while True:
        slots = [slot if slot and slot.matters() else waiting.pop() if waiting else None for slot in slots]
        if not any(slots):
            return
        rows = [(slot.tokens[-1], len(slot.tokens) - 1, slot.fork) if slot else (0, 0, 0) for slot in slots]
        chosen, own = _decode(model, own, shared, np.array(rows, np.int32), sampler, key, step)
        for slot, token in zip(slots, require_finite(config, np.asarray(chosen)).tolist(), strict=True):
            if slot:
                slot.append(token)
        step += 1
        yield True


@jax.jit
def _prefill(model: LanguageModel, tokens: jax.Array, sampler: Sampler, key: jax.Array) -> Any:
    network = model.decoder()
    features, caches = network.read(tokens[None])
    keys = jax.random.split(jax.random.fold_in(key, 0), len(tokens))

    def choose(position: Any) -> jax.Array:
        return sampler(network.logits(position[0]), position[1])

    return jax.lax.map(choose, (features[0], keys), batch_size=min(_CHUNK_POSITIONS, len(tokens))), caches


@partial(jax.jit, donate_argnums=1)
def _decode(
    model: LanguageModel,
    own: list[Cache],
    shared: list[Cache],
    rows: jax.Array,
    sampler: Sampler,
    key: jax.Array,
    step: int,
) -> tuple[jax.Array, list[Cache]]:
    tokens, positions, forks = jnp.unstack(rows, axis=1)
    pasts = [Past(mine, forks, common) for mine, common in zip(own, shared, strict=True)]
    logits, own = model.decoder().step(tokens, positions, pasts)
    return sampler(logits, jax.random.fold_in(key, step + 1)), own
