"""Linear layers that skip the padding at the end of a batch, so that one program serves batches however full.

A short request fills a micro-batch or two, and a third of a CPU's time would go on the rest of the last.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxunlearn.lm.transformer.decoder import Decoder
from jaxunlearn.lm.transformer.rolled import can_roll
from jaxunlearn.nets.linear import Linear, projected
from jaxunlearn.nets.lora import places

PADDING_ID = -1
_PARTS = 4
# A smaller layer takes longer to compile in parts than its padding does to run.
_LEAST_WEIGHTS = 2**20


def trim(network: Decoder, ids: jax.Array) -> None:
    """For reading `ids` alone. The blocks' own matrices then get no gradient, though their adapters do."""
    if jax.default_backend() != "cpu" or ids.size % _PARTS or can_roll(list(network.blocks)):
        return
    part = jnp.where(ids.ravel() == PADDING_ID, 0, jnp.arange(ids.size)).max() // (ids.size // _PARTS)
    for _, parent, name in places(network.blocks, Linear):
        if (layer := getattr(parent, name)).weight.size >= _LEAST_WEIGHTS:
            setattr(parent, name, _Trimmed(layer, part))


class _Trimmed(nnx.Module):
    def __init__(self, layer: Linear, part: jax.Array) -> None:
        self.layer, self.part = layer, nnx.Variable(part)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = _product(x, self.layer.weight[...], self.part[...])
        return y if self.layer.bias is None else y + self.layer.bias[...][None]


@jax.custom_vjp
@jax.jit
def _product(x: jax.Array, weight: jax.Array, part: jax.Array) -> jax.Array:
    return _up_to(part, lambda rows: projected(rows, weight, weight.dtype), x)


@jax.jit
def _pullback(kept: Any, slopes: jax.Array) -> tuple[jax.Array, None, None]:
    no_rows, weight, part = kept

    def pulled(rows: jax.Array) -> jax.Array:
        x = jnp.zeros((len(rows), weight.shape[1]), no_rows.dtype)
        return jax.vjp(lambda x: projected(x, weight, weight.dtype), x)[1](rows)[0]

    return _up_to(part, pulled, slopes), None, None


_product.defvjp(lambda x, *others: (_product(x, *others), (x[:0], *others)), _pullback)


def _up_to(part: jax.Array, function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`function` of the rows up to the end of that part, and zeros after them."""

    def first(count: int) -> jax.Array:
        return jnp.pad(function(x[:count]), ((0, len(x) - count), (0, 0)))

    return jax.lax.switch(part, [partial(first, len(x) // _PARTS * (at + 1)) for at in range(_PARTS)])
