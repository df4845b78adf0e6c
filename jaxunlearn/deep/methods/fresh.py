"""Fresh weights for a network whose recipe is unknown. They follow from its shapes and its program alone."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core import shards
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.models.layers import Layer, Network, network_of
from jaxunlearn.core.models.model import Model, sample_inputs
from jaxunlearn.core.models.paths import paths
from jaxunlearn.core.scratch import constants
from jaxunlearn.deep.gradients import Leaves, is_vector
from jaxunlearn.training.statistics import constant_state

# By name too, since the program does not show a gain that is used inside a loop.
_GAINS = ("scale", "gamma")


def fresh_weights(model: Model, network: Network, rng: np.random.Generator) -> Leaves:
    """Biases and adapters start at 0, gains at 1, and the rest at random. Each is sharded as the model's is.

    Buffers stay, since no training could bring them back.
    """
    leaves, layers = jax.tree.leaves(model.params), {layer.leaf: layer for layer in network.layers}
    gains, buffers = network.gains(len(leaves)), network.buffers()

    def draw(place: int, name: str) -> Callable[..., Any]:
        leaf = leaves[place]
        if name == "lora_b":
            return np.zeros
        if name in _GAINS or (place not in layers and (np.ndim(leaf) < 2 or is_vector(leaf))):
            return np.ones if place in gains or name in _GAINS else np.zeros
        bound = math.sqrt(3 * _variance(leaf.shape, layers.get(place)))
        return partial(rng.uniform, -bound, bound)

    names = [path.rpartition("/")[2].lower() for path in paths(model.params)]
    return [
        leaf if place in buffers else shards.filled(leaf, draw(place, name))
        for place, (leaf, name) in enumerate(zip(leaves, names, strict=True))
    ]


def has_fixed_arrays(model: Model, rows: Dataset) -> bool:
    """Whether anything that could hold rows or old weights outlasts `fresh_weights` and new statistics."""
    network = network_of(model, rows)
    closed_over = (array for program in network.forward.programs() for array in program.constants.values())
    in_code = constants(model, rows) or any(map(_may_be_quantised, closed_over))
    return bool(in_code or network.buffers() or constant_state(model, sample_inputs(model, rows)))


def _may_be_quantised(array: Any) -> bool:
    """As weights or pixels may be. Indices are wider, and a mask has two values."""
    is_narrow = jnp.issubdtype(array.dtype, jnp.integer) and array.dtype.itemsize < 4
    if array.ndim < 2 or not (is_narrow or jnp.issubdtype(array.dtype, jnp.floating)):
        return False
    return shards.is_split(array) or len(np.unique(array)) > 2


def _variance(shape: tuple[int, ...], layer: Layer | None) -> float:
    size = max(math.prod(shape), 1)
    if layer is not None:
        return (2 if layer.convolves else 1) * shape[layer.axes[-1]] / size
    # Such as a lookup table, or else attention's kernels and a grouped convolution's.
    return 0.1 / max(min(shape), 1) if len(shape) == 2 else max(shape[0], shape[-1]) / size
