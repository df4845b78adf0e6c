"""Attention: causal, for one new token against a key-value cache, or in both directions.

Queries are [rows, tokens, groups, heads in a group, size]; keys and values are [rows, tokens, groups, size].
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxunlearn.nets.linear import product

# A cache is stored in pages of this many tokens, so that a step on a CPU reads only those that are in use.
PAGE = 16
# Finite, so that a row with nothing to attend to yet gives no NaN.
_MASKED = -1e30


class Cache(NamedTuple):
    """One layer's keys and values."""

    keys: jax.Array
    values: jax.Array

    @classmethod
    def empty(cls, rows: int, groups: int, length: int, size: int, dtype: Any) -> Self:
        """Paged: [pages, rows, groups, PAGE, size]."""
        shape = (-(-length // PAGE), rows, groups, PAGE, size)
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def paged(self, length: int) -> "Cache":
        """What `causal` returned, with room for `length` tokens."""

        def pages(part: jax.Array) -> jax.Array:
            part = jnp.pad(part, ((0, 0), (0, 0), (0, length + -length % PAGE - part.shape[2]), (0, 0)))
            return jnp.moveaxis(part.reshape(*part.shape[:2], -1, PAGE, part.shape[3]), 2, 0)

        return Cache(pages(self.keys), pages(self.values))


class Past(NamedTuple):
    """What precedes each row's one new token, in one layer.

    Attributes:
        own: A paged cache of each row's tokens from position `starts` on.
        shared: One sequence, as `causal` returned it, of which each row sees the tokens before `starts`.
    """

    own: Cache
    starts: jax.Array
    shared: Cache | None = None


def soft_capped(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def causal(
    queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None, cap: float | None = None
) -> tuple[jax.Array, Cache]:
    """The attended values, and the keys and values as [rows, groups, tokens, size]."""
    rows, tokens, _, heads, size = queries.shape
    if cap is None and _fuses(values, window):
        flat = queries.reshape(rows, tokens, -1, size).astype(values.dtype)
        mixed = jax.nn.dot_product_attention(flat, keys, values, scale=1.0, is_causal=True, implementation="cudnn")
        return mixed.reshape(queries.shape), Cache(keys.swapaxes(1, 2), values.swapaxes(1, 2))
    at = jnp.arange(tokens)
    return _attended(queries, keys, values, _visible(jnp.tile(at, heads)[:, None] - at, window), cap)


def packed(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    window: int | None,
    positions: jax.Array,
    ends: jax.Array,
    cap: float | None = None,
) -> tuple[jax.Array, Cache]:
    """As `causal`, for rows that hold several texts: token i sees token j only if j ≤ i < `ends[:, j]`."""
    at = jnp.tile(jnp.arange(ends.shape[1]), queries.shape[3])
    visible = (at[None, :, None] >= jnp.arange(ends.shape[1])[None, None]) & (at[None, :, None] < ends[:, None])
    if window is not None:
        visible &= positions[:, at, None] - positions[:, None] < window
    return _attended(queries, keys, values, visible[:, None], cap)


def bidirectional(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array | None
) -> tuple[jax.Array, Cache]:
    """As `causal`, but each token sees those of its row for which `mask`, [rows, tokens], is true."""
    return _attended(queries, keys, values, jnp.ones((), bool) if mask is None else mask[:, None, None])


def _attended(
    queries: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array, cap: float | None = None
) -> tuple[jax.Array, Cache]:
    # On a CPU, jax.nn.dot_product_attention took 1.4 to 1.9 times as long, and 1.3 times with the gradient.
    (rows, tokens, groups, heads, size), keys, values = queries.shape, keys.swapaxes(1, 2), values.swapaxes(1, 2)
    # A group's heads go end to end: with an axis of their own, XLA would copy the scores between layouts many times.
    queries = jnp.moveaxis(queries, 1, 3).reshape(rows, groups, heads * tokens, size)
    weights = _softmax(soft_capped(product("bgqd,bgkd->bgqk", queries, keys), cap), visible)
    mixed = product("bgqk,bgkd->bgqd", weights, values, values.dtype)
    return jnp.moveaxis(mixed.reshape(rows, groups, heads, tokens, size), 3, 1), Cache(keys, values)


@jax.custom_jvp
def _softmax(scores: jax.Array, visible: jax.Array) -> jax.Array:
    """Its derivative needs only its result. JAX's own would keep three arrays of this size for the backward pass."""
    return jax.nn.softmax(jnp.where(visible, scores, _MASKED))


@_softmax.defjvp
def _softmax_slope(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    weights = _softmax(*primals)
    return weights, weights * (tangents[0] - (weights * tangents[0]).sum(-1, keepdims=True))


def _fuses(values: jax.Array, window: int | None) -> bool:
    """Whether cuDNN's kernel serves. It needs 16 bits and an Ampere GPU, and refuses some splits over devices."""
    _, tokens, _, size = values.shape
    fits = values.dtype == jnp.bfloat16 and size % 8 == 0 and size <= 128 and 64 <= tokens <= (window or tokens)
    if not fits or jax.default_backend() != "gpu":
        return False
    device, *others = jax.devices()
    return not others and device.device_kind.startswith("NVIDIA") and float(device.compute_capability) >= 8


def cached(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    window: int | None,
    positions: jax.Array,
    past: Past,
    cap: float | None = None,
) -> tuple[jax.Array, Cache]:
    """The attended values for one token a row, and the rows' own cache with that token in it."""
    query, columns, rows = queries[:, 0], positions - past.starts, jnp.arange(len(queries))
    place = (columns // PAGE, rows, slice(None), columns % PAGE)
    own = Cache(past.own.keys.at[place].set(keys[:, 0]), past.own.values.at[place].set(values[:, 0]))

    def absorb(total: Any, part: Cache, axes: str, visible: jax.Array) -> Any:
        """A softmax taken in parts, which keeps the largest score, the sum of weights and the weighted values."""
        peak, mass, mixed = total
        scores = soft_capped(product(f"bghd,{axes}->bghk", query, part.keys), cap)
        scores = jnp.where(visible[:, None, None], scores, _MASKED)
        higher = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - higher), jnp.exp(peak - higher)
        added = product(f"bghk,{axes}->bghd", weights, part.values)
        return higher, mass * fade + weights.sum(-1, keepdims=True), mixed * fade + added

    def absorb_page(page: jax.Array, total: Any) -> Any:
        visible = _visible(columns[:, None] - (page * PAGE + jnp.arange(PAGE)), window)
        return absorb(total, Cache(own.keys[page], own.values[page]), "bgkd", visible)

    zeros = jnp.zeros((*query.shape[:-1], 1), jnp.float32)
    total = (zeros + _MASKED, zeros, jnp.zeros(query.shape, jnp.float32))
    if past.shared is not None:
        at = jnp.arange(past.shared.keys.shape[2])
        visible = _visible(positions[:, None] - at, window) & (at < past.starts[:, None])
        total = absorb(total, Cache(past.shared.keys[0], past.shared.values[0]), "gkd", visible)
    if jax.default_backend() == "cpu":
        _, mass, mixed = jax.lax.fori_loop(0, columns.max() // PAGE + 1, absorb_page, total)
    else:  # a GPU would wait for the host to test that loop's condition, at every page of every layer
        whole = Cache(*(jnp.moveaxis(part, 0, 2).reshape(*part.shape[1:3], -1, part.shape[4]) for part in own))
        visible = _visible(columns[:, None] - jnp.arange(whole.keys.shape[2]), window)
        _, mass, mixed = absorb(total, whole, "bgkd", visible)
    return (mixed / mass)[:, None], own


def _visible(distances: jax.Array, window: int | None) -> jax.Array:
    return distances >= 0 if window is None else (distances >= 0) & (distances < window)
