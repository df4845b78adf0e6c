"""What someone who holds a model can make of its weights without training."""

import dataclasses
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxunlearn.core.data import batches
from jaxunlearn.lm.lora.adding import merged
from jaxunlearn.lm.lora.forward import projections
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.transformer.decoder import abstract

_BLOCK = 64
_FP4 = np.array([0, 0.0625, 2, 3, 4, 6, 8, 12], np.float32) / 12


def bare(model: LanguageModel, like: LanguageModel) -> LanguageModel:
    """Its weights alone, with any adapter merged and none of its own code. It shares programs with `like` if it can."""
    source = like if model.config == like.config else model
    fields: dict[str, Any] = {field.name: getattr(source, field.name) for field in dataclasses.fields(LanguageModel)}
    fields |= {"params": merged(model).params, "state": {}, "forward": abstract(model.config)[0], "credit": None}
    return LanguageModel(**fields)


def with_ends_of(original: LanguageModel, model: LanguageModel) -> LanguageModel:
    """The model's blocks between the original's embeddings and output layer, if they fit."""
    if model.config != original.config:
        return model
    return model.replace(params=original.params | {"blocks": model.params["blocks"]})


def in_four_bits(model: LanguageModel) -> LanguageModel:
    """With every linear layer but the output layer rounded, as a default 4-bit load by bitsandbytes rounds them."""
    weights: dict[Any, Any] = flatten_dict(model.params)
    for path in projections(model.config):
        weights[*path, "weight"] = rounded_to_fp4(weights[*path, "weight"])
    return model.replace(params=unflatten_dict(weights))


@jax.jit
def rounded_to_fp4(weight: jax.Array) -> jax.Array:
    """Each block of 64 values is scaled by its largest, and each value goes to the nearest that four bits can hold."""
    blocks = batches.pad(weight.ravel().astype(jnp.float32), -(-weight.size // _BLOCK) * _BLOCK).reshape(-1, _BLOCK)
    scale, level = jnp.abs(blocks).max(axis=1, keepdims=True), jnp.zeros_like(blocks)
    for lower, upper in pairwise(_FP4):
        level = jnp.where(jnp.abs(blocks) > scale * (lower + upper) / 2, upper, level)
    return (jnp.sign(blocks) * level * scale).ravel()[: weight.size].reshape(weight.shape).astype(weight.dtype)
