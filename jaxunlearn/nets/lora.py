"""Low-rank adapters (Hu et al., 2022): a linear layer's weight W acts as W + (alpha / rank) · B A.

The names, shapes, scaling and initial values are PEFT's. The sum is never formed, so W gets no gradient and no copy.
"""

from collections.abc import Collection
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx

from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.flax_models import Nnx
from jaxunlearn.core.models.frozen import Frozen
from jaxunlearn.nets.linear import Linear, product

FACTORS = ("lora_A", "lora_B")


class LoraLinear(nnx.Module):
    """A `Linear` with an adapter, whose factors are [rank, inputs] and [outputs, rank]."""

    def __init__(self, base: Linear, a: jax.Array, b: jax.Array, scale: float) -> None:
        self.base, self.scale, self.lora_A, self.lora_B = base, scale, nnx.Param(a), nnx.Param(b)

    def __call__(self, x: jax.Array) -> jax.Array:
        y, low = self.base(x), self.scale * product("ni,ri->nr", x, self.lora_A[...])
        return y + product("nr,or->no", low, self.lora_B[...]).astype(y.dtype)


def require_key(key: Any) -> None:
    is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and not key.ndim
    if not (is_typed or (getattr(key, "shape", None), getattr(key, "dtype", None)) == ((2,), "uint32")):
        raise InputError(f"key must be one JAX key, such as jax.random.key(0), not {key!r}.")


def initial(shape: tuple[int, ...], rank: int, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The factors of a new adapter for a weight of that shape. Their product is zero."""
    (outputs, inputs), bound = shape, shape[1] ** -0.5
    return jax.random.uniform(key, (rank, inputs), jnp.float32, -bound, bound), jnp.zeros((outputs, rank), jnp.float32)


def merged(weight: jax.Array, a: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    """In float32, since bfloat16 would round a small change away."""
    return weight.astype(jnp.float32) + scale * product("or,ri->oi", b, a)


def adapt(module: nnx.Module, rank: int, alpha: float, key: jax.Array) -> None:
    """Give an adapter to each `Linear` in the module."""
    for number, (_, parent, name) in enumerate(places(module, Linear)):
        layer = getattr(parent, name)
        factors = initial(layer.weight.shape, rank, jax.random.fold_in(key, number))
        setattr(parent, name, LoraLinear(layer, *factors, alpha / rank))


def adapters(module: nnx.Module) -> dict[str, LoraLinear]:
    """By path, as in "blocks/0/query"."""
    return {path: getattr(parent, name) for path, parent, name in places(module, LoraLinear)}


def merge(module: nnx.Module) -> None:
    """Put the plain layers back, with their adapters added to their weights."""
    for _, parent, name in places(module, LoraLinear):
        layer = getattr(parent, name)
        layer.base.weight = nnx.Param(merged(layer.base.weight[...], layer.lora_A[...], layer.lora_B[...], layer.scale))
        setattr(parent, name, layer.base)


class Adapted(Nnx):
    """The forward pass of a module whose base is frozen in the model's state. It has no training mode."""

    @classmethod
    def of(cls, module: nnx.Module, also: Collection[str] = ()) -> tuple["Adapted", Any, Any]:
        """With the weights and the state. The weights are the adapters, and the module's attributes named in `also`."""
        graph, *groups = nnx.split(module, lambda path, _: path[-1] in FACTORS or path[0] in also, ...)
        params, base = map(nnx.to_pure_dict, cast(Any, groups))
        return cls(graph, graph, (), ()), params, {"base": Frozen(base)}

    def module(self, params: Any, state: Any, *, train: bool = False) -> Any:
        return nnx.merge(self.evaluating, params, state["base"].value, copy=True)

    def __call__(self, params: Any, state: Any, x: Any, key: Any, train: bool) -> tuple[Any, Any]:
        return super().__call__(params, state, x, None, False)


def places(module: nnx.Module, kind: type) -> list[tuple[str, nnx.Module, str]]:
    """The path, the parent and the attribute of each module of that kind."""
    return [
        ("/".join(map(str, (*path, name))), parent, name)
        for path, parent in nnx.iter_graph(module)
        if isinstance(parent, nnx.Module)
        for name, child in sorted(vars(parent).items())
        if isinstance(child, kind)
    ]
