"""Flax modules as pure forward functions. `state` keeps running statistics under "batch_stats" for both APIs."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import flax.core
import jax
from flax import linen, nnx

from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.arguments import MODES, Keywords, mode_keywords, spread

_GROUPS = {"batch_stats": nnx.BatchStat, "rngs": nnx.RngState, "other": ...}


@dataclasses.dataclass(frozen=True)
class Nnx:
    """Equal for modules of equal structure, so that they share compiled programs."""

    evaluating: Any
    training: Any
    eval_kwargs: Keywords
    train_kwargs: Keywords

    @cached_property
    def _hash(self) -> int:
        return hash(self.evaluating)

    def __hash__(self) -> int:
        return self._hash  # every call of a jitted function asks, and a deep network takes milliseconds

    def module(self, params: Any, state: Any, *, train: bool = False) -> Any:
        # Without the copy, BatchNorm would write to variables that belong to an outer trace.
        return nnx.merge(self.training if train else self.evaluating, params, *state.values(), copy=True)

    def __call__(self, params: Any, state: Any, x: Any, key: Any, train: bool) -> tuple[Any, Any]:
        seeded = state if key is None or "rngs" not in state else {**state, "rngs": _reseeded(state["rngs"], key)}
        module = self.module(params, seeded, train=train)
        inputs, named = spread(module.__call__, x)
        outputs = module(*inputs, **named, **dict(self.train_kwargs if train else self.eval_kwargs))
        if not train:
            return outputs, state
        updated = _like(state, _split(module)[2])
        return outputs, updated if seeded is state else {**updated, "rngs": state["rngs"]}


@dataclasses.dataclass(frozen=True)
class Linen:
    evaluating: linen.Module
    training: linen.Module
    eval_kwargs: Keywords
    train_kwargs: Keywords

    def __hash__(self) -> int:
        return hash(type(self.training))  # a module with a list among its fields has no hash

    def __call__(self, params: Any, state: Any, x: Any, key: Any, train: bool) -> tuple[Any, Any]:
        variables, (inputs, named) = {"params": params, **state}, spread(self.training.__call__, x)
        named |= self.train_kwargs if train else self.eval_kwargs
        if not train:
            return self.evaluating.apply(variables, *inputs, **named), state
        # Flax draws any stream that it is not given from "params".
        rngs = None if key is None else {"params": key}
        outputs, updated = self.training.apply(variables, *inputs, rngs=rngs, mutable=list(state), **named)
        return outputs, _like(state, updated)


def from_nnx(module: Any, train_kwargs: Any, eval_kwargs: Any) -> tuple[Nnx, Any, Any]:
    if not isinstance(module, nnx.Module) or not callable(module):
        raise InputError(f"from_nnx takes a callable nnx.Module, not {type(module).__name__}. See also from_linen.")
    copy = nnx.clone(module)
    copy.train()
    training = nnx.graphdef(copy)
    copy.eval()
    evaluating, params, state = _split(copy)
    return Nnx(evaluating, training, *_keywords(module, eval_kwargs, train_kwargs)), params, state


def from_linen(module: Any, variables: Any, train_kwargs: Any, eval_kwargs: Any) -> tuple[Linen, Any, Any]:
    if not isinstance(module, linen.Module):
        raise InputError(f"from_linen takes a linen.Module, not {type(module).__name__}. See also from_nnx.")
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise InputError('variables must be what module.init returns: a dict with "params" and any "batch_stats".')
    state = flax.core.unfreeze(flax.core.freeze(variables))
    modes = _in_mode(module, False), _in_mode(module, True)
    return Linen(*modes, *_keywords(module, eval_kwargs, train_kwargs)), state.pop("params"), state


def _in_mode(module: linen.Module, train: bool) -> linen.Module:
    """A copy with any mode that is a field, not an argument, set."""
    fields: dict[str, Any] = {
        name: value == train for name, value in MODES.items() if isinstance(getattr(module, name, None), bool)
    }
    return module.clone(**fields) if fields else module


def _split(module: Any) -> tuple[Any, Any, dict[str, Any]]:
    graph, params, *groups = nnx.split(module, nnx.Param, *_GROUPS.values())
    state = {name: nnx.to_pure_dict(group) for name, group in zip(_GROUPS, groups, strict=True) if group}
    return graph, nnx.to_pure_dict(params), state


def _keywords(module: Any, eval_kwargs: Any, train_kwargs: Any) -> tuple[Keywords, Keywords]:
    call = module.__call__
    return mode_keywords(call, eval_kwargs, train=False), mode_keywords(call, train_kwargs, train=True)


def _like(state: Any, updated: Any) -> Any:
    """The entries of `updated` that `state` has. A call may add others, such as sown intermediates."""
    return {name: _like(part, updated[name]) for name, part in state.items()} if isinstance(state, Mapping) else updated


def _reseeded(rngs: Any, key: jax.Array) -> Any:
    leaves, structure = jax.tree.flatten(rngs)
    for number, leaf in enumerate(leaves):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaves[number] = jax.random.split(jax.random.fold_in(key, number), leaf.size).reshape(leaf.shape)
    return jax.tree.unflatten(structure, leaves)
