"""The layers that an edit changes: the last matrix of the MLP, in a few of the later blocks."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxunlearn.core.models.model import PyTree
from jaxunlearn.lm.lora.adding import attached, base_weights, factors_of, has_adapter, plain
from jaxunlearn.lm.lora.forward import Path
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.nets import lora

_MOST_BLOCKS = 5


def edited_blocks(layers: int) -> tuple[int, ...]:
    """An edit of the first blocks does least for its harm, and leaving them out shortens the backward pass."""
    return tuple(np.unique(np.linspace(layers // 4, layers - 1, _MOST_BLOCKS).round().astype(int)).tolist())


def path_of(block: int) -> Path:
    return "blocks", block, "down"


@dataclasses.dataclass(frozen=True)
class Edited:
    """`changes` has, for each edited block, what the edit and any adapter add to the base's matrix, in float32."""

    original: LanguageModel
    changes: Mapping[int, jax.Array]

    @classmethod
    def of(cls, model: LanguageModel) -> Self:
        weights, factors, changes = flatten_dict(base_weights(model)), factors_of(model), {}
        for block in edited_blocks(model.config.layers):
            zeros = jnp.zeros_like(weights[*path_of(block), "weight"], jnp.float32)
            changes[block] = lora.merged(zeros, *factors[path_of(block)]) if path_of(block) in factors else zeros
        return cls(model, changes)

    @property
    def model(self) -> LanguageModel:
        """Of the same shapes however often it is edited. An adapter takes the change, and its base stays as it is."""
        if not has_adapter(self.original):
            return self.original.replace(params=self._weights(), credit=None)
        own = {path_of(block): (change, jnp.eye(len(change)), 1.0) for block, change in self.changes.items()}
        return attached(plain(self.original, base_weights(self.original)), factors_of(self.original) | own)

    def working(self, bases: Mapping[int, np.ndarray]) -> tuple[LanguageModel, tuple[bool, ...]]:
        """The model with those as an adapter's first factors, and a flag for each leaf that is a second factor."""
        own = {
            path_of(block): (basis, np.zeros((len(self.changes[block]), len(basis)), np.float32), 1.0)
            for block, basis in bases.items()
        }
        model = attached(plain(self.original, self._weights()), factors_of(self.original) | own)
        flags = {path: path[:-1] in own and path[-1] == lora.FACTORS[1] for path in flatten_dict(model.params)}
        return model, tuple(jax.tree.leaves(unflatten_dict(flags)))

    def after(self, working: LanguageModel) -> Self:
        factors = factors_of(working)
        changes = {block: lora.merged(change, *factors[path_of(block)]) for block, change in self.changes.items()}
        return dataclasses.replace(self, changes=changes)

    def _weights(self) -> PyTree:
        weights: dict[Any, Any] = flatten_dict(base_weights(self.original))
        for block, change in self.changes.items():
            weight = weights[*path_of(block), "weight"]
            weights[*path_of(block), "weight"] = (weight + change).astype(weight.dtype)
        return unflatten_dict(weights)
