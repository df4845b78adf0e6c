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
from jaxunlearn.nets.rotary import Rotary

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
        norm_from_one: Whether a norm multiplies by 1 plus its weight.
        head_norms: Whether each head's query and key have a norm.
        output_norms: Whether each branch ends in a norm of its own.
        parallel: Whether both branches read the block's input.
        fused_attention: Whether one layer gives the queries, the keys and the values, in that order. A layer that a
            checkpoint fuses stays so, since an adapter for it has one pair of factors.
        fused_by_head: Whether that order holds within each head instead.
        fused_gate: Whether one layer gives the gate, and then what it multiplies.
        score_cap: The c in c · tanh(scores / c), if a causal block caps its attention scores.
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
    gated: bool = False
    rms_norm: bool = False
    norm_first: bool = True
    affine_norm: bool = True
    norm_from_one: bool = False
    head_norms: bool = False
    output_norms: bool = False
    parallel: bool = False
    fused_attention: bool = False
    fused_by_head: bool = False
    fused_gate: bool = False
    score_cap: float | None = None
    query_bias: bool = True
    output_bias: bool = True
    mlp_bias: bool = True
    layer_scale: bool = False

    def __post_init__(self) -> None:
        for name in ("width", "inner", "heads", "groups", "head_size"):
            require_count(name, getattr(self, name), most=MOST_WIDTH)
        require_number("epsilon", self.epsilon, zero=True)
        if self.score_cap is not None:
            require_number("The cap on attention scores", self.score_cap)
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

    def __init__(self, config: BlockConfig, width: int | None = None) -> None:
        self.config, width = config, width or config.width
        self.scale = zeros(width) if config.affine_norm else None
        self.bias = zeros(width) if config.affine_norm and not config.rms_norm else None

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x if self.config.rms_norm else x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.config.epsilon)
        if self.scale is not None:
            scale = self.scale[...].astype(x.dtype)[None]
            x = x * (1 + scale if self.config.norm_from_one else scale)
        return x if self.bias is None else x + self.bias[...].astype(x.dtype)[None]


class Block(nnx.Module):
    """
    Args:
        scale: The factor on the attention scores; by default 1/√(head size).
        window: How many tokens a causal block attends to, the current one included; None is all.
        rotary: None if positions are learned.
    """

    def __init__(
        self, config: BlockConfig, scale: float | None = None, window: int | None = None, rotary: Rotary | None = None
    ) -> None:
        self.config, self.window, self.rotary = config, window, rotary
        self.score_scale = config.head_size**-0.5 if scale is None else scale
        width, attended, shared = config.width, config.heads * config.head_size, config.groups * config.head_size
        self.attention_norm, self.mlp_norm = Norm(config), Norm(config)
        fused = config.fused_attention
        self.query_key_value = Linear(width, attended + 2 * shared, config.query_bias) if fused else None
        self.query, self.key, self.value = (
            None if fused else Linear(width, size, config.query_bias) for size in (attended, shared, shared)
        )
        self.query_norm = Norm(config, config.head_size) if config.head_norms else None
        self.key_norm = Norm(config, config.head_size) if config.head_norms else None
        self.output = Linear(attended, width, config.output_bias)
        self.gate_up = Linear(width, 2 * config.inner, config.mlp_bias) if config.fused_gate else None
        self.gate = Linear(width, config.inner, config.mlp_bias) if config.gated and not config.fused_gate else None
        self.up = None if config.fused_gate else Linear(width, config.inner, config.mlp_bias)
        self.down = Linear(config.inner, width, config.mlp_bias)
        self.attention_output_norm = Norm(config) if config.output_norms else None
        self.mlp_output_norm = Norm(config) if config.output_norms else None
        self.attention_scale = zeros(width) if config.layer_scale else None
        self.mlp_scale = zeros(width) if config.layer_scale else None

    def __call__(
        self,
        x: jax.Array,
        positions: jax.Array,
        past: Past | None,
        mask: jax.Array | None = None,
        lone: bool = False,
        lengths: jax.Array | None = None,
    ) -> tuple[jax.Array, Cache]:
        """`x` has a row for each token, as plain matrices give the quickest products. `positions` is [rows, tokens].

        With `lone`, a block that is not causal gives only each row's first token. In one that is, `mask` holds the
        `ends` of packed texts. `lengths` are for `Rotary`.
        """
        first = self.config.norm_first
        attended, kept = self._attend(self.attention_norm(x) if first else x, positions, past, mask, lone, lengths)
        given = x[:: positions.shape[1]] if lone else x
        x = given + _ended(attended, self.attention_output_norm, self.attention_scale, x.dtype)
        x = x if first else self.attention_norm(x)
        read = given if self.config.parallel else x
        x = x + _ended(self._mlp(self.mlp_norm(read) if first else read), self.mlp_output_norm, self.mlp_scale, x.dtype)
        return (x if first else self.mlp_norm(x)), kept

    def _attend(
        self,
        x: jax.Array,
        positions: jax.Array,
        past: Past | None,
        mask: jax.Array | None,
        lone: bool,
        lengths: jax.Array | None,
    ) -> tuple[jax.Array, Cache]:
        config, window = self.config, self.window
        queries, keys, values = (part.reshape(*positions.shape, -1, config.head_size) for part in self._projections(x))
        queries, keys = _by_head(self.query_norm, queries), _by_head(self.key_norm, keys)
        if self.rotary is not None:
            queries, keys = (self.rotary(part, positions, lengths) for part in (queries, keys))
        queries = queries.reshape(*positions.shape, config.groups, -1, config.head_size) * self.score_scale
        if not config.causal:
            mixed, kept = bidirectional(queries[:, :1] if lone else queries, keys, values, mask)
        elif mask is not None:
            mixed, kept = packed(queries, keys, values, window, positions, mask, config.score_cap)
        elif past is None:
            mixed, kept = causal(queries, keys, values, window, config.score_cap)
        else:
            mixed, kept = cached(queries, keys, values, window, positions[:, 0], past, config.score_cap)
        return self.output(mixed.reshape(-1, config.heads * config.head_size)), kept

    def _projections(self, x: jax.Array) -> Iterable[jax.Array]:
        """The queries, the keys and the values."""
        if self.query_key_value is None:
            return (layer(x) for layer in (self.query, self.key, self.value) if layer is not None)
        config, fused = self.config, self.query_key_value(x)
        if config.fused_by_head:
            return jnp.split(fused.reshape(len(x), config.heads, -1), 3, -1)
        return jnp.split(fused.reshape(len(x), -1, config.head_size), [config.heads, config.heads + config.groups], 1)

    def _mlp(self, x: jax.Array) -> jax.Array:
        # Computing it again in the backward pass is quicker than keeping its several wide intermediates.
        activation = jax.checkpoint(ACTIVATIONS[self.config.activation])
        if self.gate_up is not None:
            gate, up = jnp.split(self.gate_up(x), 2, -1)
            return self.down(activation(gate) * up)
        assert self.up is not None
        return self.down(activation(self.up(x)) if self.gate is None else activation(self.gate(x)) * self.up(x))


def encoded(blocks: Iterable[Block], x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """`x`, [rows, tokens, width], after blocks that are not causal. `mask`, [rows, tokens], is false for padding."""
    positions, flat = jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2]), x.reshape(-1, x.shape[2])
    for block in blocks:
        flat, _ = block(flat, positions, None, mask)
    return flat.reshape(x.shape)


def _ended(x: jax.Array, norm: Norm | None, scale: Any, dtype: Any) -> jax.Array:
    """A branch's output, as it joins the residual stream."""
    x = x if norm is None else norm(x.astype(dtype))
    return (x if scale is None else x * scale[...][None]).astype(dtype)


def _by_head(norm: Norm | None, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x.reshape(-1, x.shape[-1]).astype(jnp.float32)).reshape(x.shape).astype(x.dtype)
