"""One decoder for GPT-2, GPT-Neo, OPT and Llama. It has no dropout.

Matrix products take the type of the weights. The residual stream, norms, softmax and logits are float32.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from jaxunlearn.core.models import flax_models
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.lm.transformer.attention import Cache, Past, cached, causal, product
from jaxunlearn.lm.transformer.config import ACTIVATIONS, Config

# Up to this many rows, a product's time goes on reading the weights and not on arithmetic.
_FEW_ROWS = 48


class Transformer(Protocol):
    """A decoder's shape with its weights, as a `LanguageModel` has them."""

    @property
    def config(self) -> Config: ...

    @property
    def params(self) -> PyTree: ...


def projected(x: jax.Array, weight: jax.Array, dtype: Any) -> jax.Array:
    """[rows, inputs] times a weight of [outputs, inputs]."""
    if len(x) > _FEW_ROWS or jax.default_backend() != "cpu":
        return product("ni,oi->no", x, weight, dtype)
    return projected_columns(x, weight, dtype).T


def projected_columns(x: jax.Array, weight: jax.Array, dtype: Any) -> jax.Array:
    """The transpose of `projected`: [outputs, rows]."""
    if jax.default_backend() != "cpu":
        return product("ni,oi->on", x, weight, dtype)
    # The CPU's kernel repacks its right operand at every call, so that should be the small one. Without the
    # barriers, XLA would fold the transposes and swap the operands back.
    columns = jax.lax.optimization_barrier(x.astype(weight.dtype).T)
    return jax.lax.optimization_barrier(product("oi,in->on", weight, columns, dtype))


def _weight(*shape: int) -> Any:
    return nnx.Param(jnp.zeros(shape, jnp.float32))


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        self.weight = _weight(outputs, inputs)
        self.bias = _weight(outputs) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.weight[...]
        y = projected(x, weight, weight.dtype)
        return y if self.bias is None else y + self.bias[...][None]


class Norm(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.config = config
        self.scale = _weight(config.width) if config.affine_norm else None
        self.bias = _weight(config.width) if config.affine_norm and not config.rms_norm else None

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x if self.config.rms_norm else x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.config.epsilon)
        x = x if self.scale is None else x * self.scale[...].astype(x.dtype)[None]
        return x if self.bias is None else x + self.bias[...].astype(x.dtype)[None]


class Block(nnx.Module):
    def __init__(self, config: Config, layer: int) -> None:
        self.config, self.layer = config, layer
        width, attended, shared = config.width, config.heads * config.head_size, config.groups * config.head_size
        self.attention_norm, self.mlp_norm = Norm(config), Norm(config)
        self.query = Linear(width, attended, config.query_bias)
        self.key = Linear(width, shared, config.query_bias)
        self.value = Linear(width, shared, config.query_bias)
        self.output = Linear(attended, width, config.output_bias)
        self.gate = Linear(width, config.inner, config.mlp_bias) if config.gated else None
        self.up = Linear(width, config.inner, config.mlp_bias)
        self.down = Linear(config.inner, width, config.mlp_bias)

    def __call__(self, x: jax.Array, positions: jax.Array, past: Past | None) -> tuple[jax.Array, Cache]:
        """`x` has a row for each token, as plain matrices give the quickest products. `positions` is [rows, tokens]."""
        first = self.config.norm_first
        attended, kept = self._attend(self.attention_norm(x) if first else x, positions, past)
        x = x + attended.astype(x.dtype)
        x = x if first else self.attention_norm(x)
        x = x + self._mlp(self.mlp_norm(x) if first else x).astype(x.dtype)
        return (x if first else self.mlp_norm(x)), kept

    def _attend(self, x: jax.Array, positions: jax.Array, past: Past | None) -> tuple[jax.Array, Cache]:
        config, window = self.config, self.config.windows[self.layer]
        queries, keys, values = (
            layer(x).reshape(*positions.shape, -1, config.head_size) for layer in (self.query, self.key, self.value)
        )
        if config.frequencies:
            queries, keys = (_rotated(part, positions, config.frequencies) for part in (queries, keys))
        queries = queries.reshape(*positions.shape, config.groups, -1, config.head_size) * config.scales[self.layer]
        if past is None:
            mixed, kept = causal(queries, keys, values, window)
        else:
            mixed, kept = cached(queries, keys, values, window, positions[:, 0], past)
        return self.output(mixed.reshape(len(x), -1)), kept

    def _mlp(self, x: jax.Array) -> jax.Array:
        # Computing it again in the backward pass is quicker than keeping its several wide intermediates.
        activation = jax.checkpoint(ACTIVATIONS[self.config.activation])
        return self.down(activation(self.up(x)) if self.gate is None else activation(self.gate(x)) * self.up(x))


@jax.custom_vjp
def _recomputed(block: Block, x: jax.Array, positions: jax.Array, past: Past | None) -> tuple[jax.Array, Cache]:
    """A block that keeps only its input for the backward pass."""
    return block(x, positions, past)


def _recomputed_pullback(inputs: Any, slopes: Any) -> Any:
    block, x, *rest = inputs
    # XLA's CPU backend undoes jax.checkpoint. Only a true dependence makes it wait until the slope has arrived.
    return jax.vjp(Block.__call__, block, x + 0 * slopes[0][0, 0], *rest)[1](slopes)


_recomputed.defvjp(lambda *inputs: (Block.__call__(*inputs), inputs), _recomputed_pullback)


class Decoder(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.config = config
        projected = config.embedding != config.width
        self.embedding = _weight(config.vocabulary, config.embedding)
        self.positions = None if config.frequencies else _weight(config.context + config.position_offset, config.width)
        self.project_in = Linear(config.embedding, config.width, bias=False) if projected else None
        self.blocks = nnx.List([Block(config, layer) for layer in range(config.layers)])
        self.norm = Norm(config) if config.final_norm else None
        self.project_out = Linear(config.width, config.embedding, bias=False) if projected else None
        self.head = None if config.tied else _weight(config.vocabulary, config.embedding)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.logits(self.read(tokens)[0])

    def read(self, tokens: jax.Array, *, remat: bool = False) -> tuple[jax.Array, list[Cache]]:
        """The features of whole sequences [rows, tokens], and each layer's keys and values."""
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        return self._features(tokens, positions, [None] * self.config.layers, remat)

    def step(self, tokens: jax.Array, positions: jax.Array, pasts: Sequence[Past]) -> tuple[jax.Array, list[Cache]]:
        """The logits after one more token a row, and each layer's cache with that token in it."""
        features, caches = self._features(tokens[:, None], positions[:, None], pasts, remat=False)
        return self.logits(features[:, 0]), caches

    @property
    def table(self) -> jax.Array:
        """The output layer's weights."""
        return (self.embedding if self.head is None else self.head)[...]

    def logits(self, features: jax.Array) -> jax.Array:
        table = self.table
        return projected(features.reshape(-1, table.shape[1]), table, jnp.float32).reshape(*features.shape[:-1], -1)

    def _features(
        self, tokens: jax.Array, positions: jax.Array, pasts: Sequence[Past | None], remat: bool
    ) -> tuple[jax.Array, list[Cache]]:
        # Padding may be any number, and a NaN in its place would spread through its zero weights.
        x = jnp.take(self.embedding[...], tokens.ravel(), axis=0, mode="clip")
        x = (x if self.project_in is None else self.project_in(x)).astype(jnp.float32)
        if self.positions is not None:
            rows = positions.ravel() + self.config.position_offset
            x = x + jnp.take(self.positions[...], rows, axis=0, mode="clip").astype(x.dtype)
        caches = []
        for block, past in zip(self.blocks, pasts, strict=True):
            x, kept = (_recomputed if remat else Block.__call__)(block, x, positions, past)
            caches.append(kept)
        x = x if self.norm is None else self.norm(x)
        x = x if self.project_out is None else self.project_out(x)
        return x.reshape(*tokens.shape, -1), caches


def _rotated(x: jax.Array, positions: jax.Array, frequencies: tuple[float, ...]) -> jax.Array:
    angles = positions.astype(jnp.float32)[:, :, None, None] * jnp.array(frequencies, jnp.float32)[None, None, None]
    (first, second), cos, sin = jnp.split(x.astype(jnp.float32), 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


@cache
def abstract(config: Config) -> tuple[flax_models.Nnx, PyTree]:
    """The forward function and the shapes of its weights. Nothing is allocated."""
    forward, shapes, _ = flax_models.from_nnx(nnx.eval_shape(lambda: Decoder(config)), None, None)
    return forward, shapes


def filled(config: Config, params: PyTree) -> Decoder:
    return abstract(config)[0].module(params, {})
