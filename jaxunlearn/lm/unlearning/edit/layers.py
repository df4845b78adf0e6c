"""The layers that an edit changes: the last matrix of the MLP, in a few of the later blocks."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxunlearn.core.data import batches
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.core.shards import any_split
from jaxunlearn.lm.lora.adding import attached, base_weights, factors_of, has_adapter, plain
from jaxunlearn.lm.lora.forward import Path
from jaxunlearn.lm.lora.stacking import can_stack
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.nets import lora

_MOST_BLOCKS = 5
# Up to this part of the width, factors on every block cost less than a program that spells out each block.
_NARROW = 4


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
        """Of the same shapes however often it is edited. Only `returned` makes it fit to hand to the user."""
        if not has_adapter(self.original):
            return self.original.replace(params=self._weights(), credit=None)
        if not self._edits_base:
            return self._in_adapter(self.changes)
        factors, edited = factors_of(self.original), list(map(path_of, self.changes))
        # Those of the edited blocks become zeros, in the first block's shape if it has any.
        for path in filter(factors.__contains__, edited):
            a, b, scale = factors.get(path_of(0), factors[path])
            factors[path] = a, jnp.zeros_like(b), scale
        return attached(plain(self.original, self._weights()), factors)

    def returned(self, model: Any) -> LanguageModel:
        """`model` is one of ours, with any history. An adapter takes the change, and its base stays as it is."""
        if not self._edits_base:
            return model
        new, old = (flatten_dict(base_weights(each)) for each in (model, self.original))
        changes = {block: new[*path_of(block), "weight"] - old[*path_of(block), "weight"] for block in self.changes}
        return self._in_adapter(changes).replace(history=model.history)

    def working(self, bases: Mapping[int, np.ndarray]) -> tuple[LanguageModel, tuple[bool, ...]]:
        """The model with those as an adapter's first factors, and a flag for each leaf that is a second factor."""
        own = {
            path_of(block): (basis, np.zeros((len(self.changes[block]), len(basis)), np.float32), 1.0)
            for block, basis in bases.items()
        }
        factors, config = factors_of(self.original) | own, self.original.config
        if self._edits_base and not any_split(self.changes) and can_stack(self.model):
            factors |= _alike(factors, range(min(bases), config.layers), config.width // _NARROW)
        model = attached(plain(self.original, self._weights()), factors)
        flags = {path: path[:-1] in own and path[-1] == lora.FACTORS[1] for path in flatten_dict(model.params)}
        return model, tuple(jax.tree.leaves(unflatten_dict(flags)))

    def after(self, working: LanguageModel) -> Self:
        factors = factors_of(working)
        changes = {block: lora.merged(change, *factors[path_of(block)]) for block, change in self.changes.items()}
        return dataclasses.replace(self, changes=changes)

    @property
    def _edits_base(self) -> bool:
        """Whether a copy of a few of the base's matrices holds the change until the end, with no loss to rounding.

        The blocks then stay alike and can run as one loop, whose programs take far less memory to compile.
        """
        return has_adapter(self.original) and self.original.dtype == jnp.float32

    def _in_adapter(self, changes: Mapping[int, jax.Array]) -> LanguageModel:
        own = {path_of(block): (change, jnp.eye(len(change)), 1.0) for block, change in changes.items()}
        return attached(plain(self.original, base_weights(self.original)), factors_of(self.original) | own)

    def _weights(self) -> PyTree:
        weights: dict[Any, Any] = flatten_dict(base_weights(self.original))
        for block, change in self.changes.items():
            weight = weights[*path_of(block), "weight"]
            weights[*path_of(block), "weight"] = (weight + change).astype(weight.dtype)
        return unflatten_dict(weights)


def _alike(factors: Mapping[Path, Any], blocks: range, most: int) -> dict[Path, Any]:
    """Factors of one rank and scale for those blocks' last matrices, or none if that rank would be over `most`."""
    given = {path: factors[path] for path in map(path_of, blocks) if path in factors}
    if (rank := max(len(a) for a, _, _ in given.values())) > most:
        return {}
    a, b, _ = next(iter(given.values()))
    found = dict.fromkeys(map(path_of, blocks), (a, b, 0.0)) | given
    return {
        path: (*jax.device_put([batches.pad(np.asarray(a), rank), batches.pad(scale * np.asarray(b).T, rank).T]), 1.0)
        for path, (a, b, scale) in found.items()
    }
