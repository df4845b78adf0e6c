"""The one transformer block, for decoders and for encoders of texts and images. It has no dropout.

Matrix products take the type of the weights. The residual stream, norms and softmax are float32.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_count, require_number
from jaxunlearn.core.limits import MOST_WIDTH
from jaxunlearn.nets.attention import Cache, Past, bidirectional, cached, causal, packed
from jaxunlearn.nets.linear import Linear, zeros

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    # jax.nn.gelu goes through erfc, which takes nearly three times as long on a CPU.
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_fast": jax.nn.gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}
MOST_LAYERS = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockConfig:
    """Everything in which the blocks of the architectures differ.

    Attributes:
        groups: The number of key and value heads.
        frequencies: Those of the rotary positions; empty if positions are learned.
        layer_scale: Whether each branch is multiplied by a learned vector before it joins the residual stream.
    """

    width: int
    inner: int
    heads: int
    groups: int
    head_size: int
    activation: str
    epsilon: float
    causal: bool = True
    frequencies: tuple[float, ...] = ()
    gated: bool = False
    rms_norm: bool = False
    norm_first: bool = True
    affine_norm: bool = True
    query_bias: bool = True
    output_bias: bool = True
    mlp_bias: bool = True
    layer_scale: bool = False

    def __post_init__(self) -> None:
        for name in ("width", "inner", "heads", "groups", "head_size"):
            require_count(name, getattr(self, name), most=MOST_WIDTH)
        require_number("epsilon", self.epsilon, zero=True)
        if self.heads % self.groups:
            raise InputError(f"{self.heads} heads cannot share {self.groups} key heads evenly.")
        if self.activation not in ACTIVATIONS:
            raise UnsupportedError(
                f"The activation {self.activation!r} is not implemented. Use a model with {listed(ACTIVATIONS, 9)}."
            )


def even_heads(width: int, heads: int) -> dict[str, Any]:
    """The sizes in a `BlockConfig` whose heads share the width, and have a key each."""
    if width % heads:
        raise InputError(f"A width of {width} cannot be split over {heads} heads.")
    return {"width": width, "heads": heads, "groups": heads, "head_size": width // heads}


class Norm(nnx.Module):
    """Of [rows, width]."""

    def __init__(self, config: BlockConfig) -> None:
        self.config = config
        self.scale = zeros(config.width) if config.affine_norm else None
        self.bias = zeros(config.width) if config.affine_norm and not config.rms_norm else None

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x if self.config.rms_norm else x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.config.epsilon)
        x = x if self.scale is None else x * self.scale[...].astype(x.dtype)[None]
        return x if self.bias is None else x + self.bias[...].astype(x.dtype)[None]


class Block(nnx.Module):
    """
    Args:
        scale: The factor on the attention scores; by default 1/√(head size).
        window: How many tokens a causal block attends to, the current one included; None is all.
    """

    def __init__(self, config: BlockConfig, scale: float | None = None, window: int | None = None) -> None:
        self.config, self.window = config, window
        self.score_scale = config.head_size**-0.5 if scale is None else scale
        width, attended, shared = config.width, config.heads * config.head_size, config.groups * config.head_size
        self.attention_norm, self.mlp_norm = Norm(config), Norm(config)
        self.query = Linear(width, attended, config.query_bias)
        self.key = Linear(width, shared, config.query_bias)
        self.value = Linear(width, shared, config.query_bias)
        self.output = Linear(attended, width, config.output_bias)
        self.gate = Linear(width, config.inner, config.mlp_bias) if config.gated else None
        self.up = Linear(width, config.inner, config.mlp_bias)
        self.down = Linear(config.inner, width, config.mlp_bias)
        self.attention_scale = zeros(width) if config.layer_scale else None
        self.mlp_scale = zeros(width) if config.layer_scale else None

    def __call__(
        self, x: jax.Array, positions: jax.Array, past: Past | None, mask: jax.Array | None = None, lone: bool = False
    ) -> tuple[jax.Array, Cache]:
        """`x` has a row for each token, as plain matrices give the quickest products. `positions` is [rows, tokens].

        With `lone`, a block that is not causal gives only each row's first token. In one that is, `mask` holds the
        `ends` of packed texts.
        """
        first = self.config.norm_first
        attended, kept = self._attend(self.attention_norm(x) if first else x, positions, past, mask, lone)
        x = x[:: positions.shape[1]] if lone else x
        x = x + _scaled(attended, self.attention_scale).astype(x.dtype)
        x = x if first else self.attention_norm(x)
        x = x + _scaled(self._mlp(self.mlp_norm(x) if first else x), self.mlp_scale).astype(x.dtype)
        return (x if first else self.mlp_norm(x)), kept

    def _attend(
        self, x: jax.Array, positions: jax.Array, past: Past | None, mask: jax.Array | None, lone: bool
    ) -> tuple[jax.Array, Cache]:
        config, window = self.config, self.window
        queries, keys, values = (
            layer(x).reshape(*positions.shape, -1, config.head_size) for layer in (self.query, self.key, self.value)
        )
        if config.frequencies:
            queries, keys = (_rotated(part, positions, config.frequencies) for part in (queries, keys))
        queries = queries.reshape(*positions.shape, config.groups, -1, config.head_size) * self.score_scale
        if not config.causal:
            mixed, kept = bidirectional(queries[:, :1] if lone else queries, keys, values, mask)
        elif mask is not None:
            mixed, kept = packed(queries, keys, values, window, positions, mask)
        elif past is None:
            mixed, kept = causal(queries, keys, values, window)
        else:
            mixed, kept = cached(queries, keys, values, window, positions[:, 0], past)
        return self.output(mixed.reshape(-1, config.heads * config.head_size)), kept

    def _mlp(self, x: jax.Array) -> jax.Array:
        # Computing it again in the backward pass is quicker than keeping its several wide intermediates.
        activation = jax.checkpoint(ACTIVATIONS[self.config.activation])
        return self.down(activation(self.up(x)) if self.gate is None else activation(self.gate(x)) * self.up(x))


def encoded(blocks: Iterable[Block], x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """`x`, [rows, tokens, width], after blocks that are not causal. `mask`, [rows, tokens], is false for padding."""
    positions, flat = jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2]), x.reshape(-1, x.shape[2])
    for block in blocks:
        flat, _ = block(flat, positions, None, mask)
    return flat.reshape(x.shape)


def _scaled(x: jax.Array, scale: Any) -> jax.Array:
    return x if scale is None else x * scale[...][None]


def _rotated(x: jax.Array, positions: jax.Array, frequencies: tuple[float, ...]) -> jax.Array:
    angles = positions.astype(jnp.float32)[:, :, None, None] * jnp.array(frequencies, jnp.float32)[None, None, None]
    (first, second), cos, sin = jnp.split(x.astype(jnp.float32), 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)
