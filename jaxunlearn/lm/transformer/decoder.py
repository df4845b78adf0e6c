"""One decoder for every family. It has no dropout.

Matrix products take the type of the weights. The residual stream, norms, softmax and logits are float32.
"""

import dataclasses
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from jaxunlearn.core.models import flax_models
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.lm.transformer.config import Config
from jaxunlearn.lm.transformer.rolled import can_roll, rolled
from jaxunlearn.nets.attention import Cache, Past, soft_capped
from jaxunlearn.nets.linear import Linear, projected, zeros
from jaxunlearn.nets.transformer import Block, Norm

_FEW_BLOCKS = 8


class Transformer(Protocol):
    """A pytree with a decoder's shape and its weights, as a `LanguageModel` is."""

    @property
    def config(self) -> Config: ...

    @property
    def dtype(self) -> Any: ...

    def decoder(self) -> "Decoder": ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stream:
    """The residual stream after `depth` blocks, with a row for each token."""

    values: Any
    depth: int = dataclasses.field(metadata={"static": True})


def _through(block: Block, x: jax.Array, positions: jax.Array, past: Past | None, ends: Any, lengths: Any) -> Any:
    return block(x, positions, past, ends, lengths=lengths)


# A block that keeps only its input for the backward pass.
_recomputed = jax.custom_vjp(_through)


def _recomputed_pullback(inputs: Any, slopes: Any) -> Any:
    block, x, *rest = inputs
    # XLA's CPU backend undoes jax.checkpoint. Only a true dependence makes it wait until the slope has arrived.
    return jax.vjp(_through, block, x + 0 * slopes[0][0, 0], *rest)[1](slopes)


_recomputed.defvjp(lambda *inputs: (_through(*inputs), inputs), _recomputed_pullback)


class Decoder(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.config = config
        narrow = config.embedding != config.width
        self.embedding = zeros(config.vocabulary, config.embedding)
        self.positions = None if any(config.rotaries) else zeros(config.context + config.position_offset, config.width)
        self.project_in = Linear(config.embedding, config.width, bias=False) if narrow else None
        layers = zip(config.scales, config.windows, config.rotaries, strict=True)
        self.blocks = nnx.List([Block(config, *layer) for layer in layers])
        self.norm = Norm(config) if config.final_norm else None
        self.project_out = Linear(config.width, config.embedding, bias=False) if narrow else None
        self.head = None if config.tied else zeros(config.vocabulary, config.embedding)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.logits(self.read(tokens)[0])

    def read(
        self,
        tokens: jax.Array,
        *,
        positions: Any = None,
        ends: Any = None,
        lengths: Any = None,
        remat: bool = False,
        depth: int | None = None,
        after: Stream | None = None,
    ) -> tuple[jax.Array, list[Cache]]:
        """The features of whole sequences [rows, tokens], and each layer's keys and values.

        Args:
            positions, ends: For rows that hold several texts: each token's place in its own, and the first column
                that does not see it.
            lengths: Of the rows without their padding, if that may take them past `config.steady_context`.
            depth: Run only this many blocks, and give the residual stream that leaves the last of them.
            after: Go on from this, and leave out the blocks that it has passed.
        """
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape) if positions is None else positions
        return self._features(tokens, positions, [None] * self.config.layers, remat, ends, lengths, depth, after)

    def step(
        self, tokens: jax.Array, positions: jax.Array, pasts: Sequence[Past], lengths: Any = None
    ) -> tuple[jax.Array, list[Cache]]:
        """The logits after one more token a row, and each layer's cache with that token in it.

        `lengths` are those with which the cache was read, so that LongRoPE keeps to the frequencies that it holds.
        """
        features, caches = self._features(tokens[:, None], positions[:, None], pasts, remat=False, lengths=lengths)
        return self.logits(features[:, 0]), caches

    @property
    def table(self) -> jax.Array:
        """The output layer's weights. A product with them must go through `capped`."""
        return (self.embedding if self.head is None else self.head)[...]

    def logits(self, features: jax.Array) -> jax.Array:
        table = self.table
        products = projected(features.reshape(-1, table.shape[1]), table, jnp.float32)
        return self.capped(products).reshape(*features.shape[:-1], -1)

    def capped(self, products: jax.Array) -> jax.Array:
        """The logits, from products of features with `table` in any layout."""
        return soft_capped(products, self.config.logit_cap)

    def _embedded(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        # Padding may be any number, and a NaN in its place would spread through its zero weights.
        x = jnp.take(self.embedding[...], tokens.ravel(), axis=0, mode="clip")
        x = (x if self.project_in is None else self.project_in(x)).astype(jnp.float32)
        if self.config.scaled_embedding:  # the factor is rounded to the type of the weights, as it was in training
            x = x * jnp.asarray(self.config.width**0.5, self.embedding.dtype).astype(x.dtype)
        if self.positions is not None:
            rows = positions.ravel() + self.config.position_offset
            x = x + jnp.take(self.positions[...], rows, axis=0, mode="clip").astype(x.dtype)
        return x

    def _features(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        pasts: Sequence[Past | None],
        remat: bool,
        ends: Any = None,
        lengths: Any = None,
        depth: int | None = None,
        after: Stream | None = None,
    ) -> tuple[jax.Array, list[Cache]]:
        x, first = (self._embedded(tokens, positions), 0) if after is None else (after.values, after.depth)
        blocks, caches = list(self.blocks)[first:depth], list[Cache]()
        # The few blocks that a short model has left would not repay the loop's copy of each one's weights.
        if pasts[0] is None and (after is None or len(blocks) > _FEW_BLOCKS) and can_roll(blocks):
            x, caches = rolled(blocks, x, lambda block, x: _through(block, x, positions, None, ends, lengths), remat)
        else:
            for block, past in zip(blocks, pasts, strict=False):
                x, kept = (_recomputed if remat else _through)(block, x, positions, past, ends, lengths)
                caches.append(kept)
        if depth is not None:
            return x.reshape(*tokens.shape, -1), caches
        x = x if self.norm is None else self.norm(x)
        x = x if self.project_out is None else self.project_out(x)
        return x.reshape(*tokens.shape, -1), caches


@cache
def abstract(config: Config) -> tuple[flax_models.Nnx, PyTree]:
    """The forward function and the shapes of its weights. Nothing is allocated."""
    forward, shapes, _ = flax_models.from_nnx(nnx.eval_shape(lambda: Decoder(config)), None, None)
    return forward, shapes
