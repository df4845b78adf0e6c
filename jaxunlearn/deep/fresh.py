"""Fresh weights for a network whose recipe is unknown. They follow from its shapes and its program alone."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxunlearn.core import shards
from jaxunlearn.core.models.layers import Layer, Network
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.models.paths import paths
from jaxunlearn.deep.gradients import Leaves, is_vector

# By name too, since the program does not show a gain that is used inside a loop.
_GAINS = ("scale", "gamma")


def fresh_weights(model: Model, network: Network, rng: np.random.Generator) -> Leaves:
    """Biases and adapters start at 0, gains at 1, and the rest at random. Each is sharded as the model's is."""
    leaves, layers = jax.tree.leaves(model.params), {layer.leaf: layer for layer in network.layers}
    gains = network.gains(len(leaves))

    def draw(place: int, name: str) -> Callable[..., Any]:
        leaf = leaves[place]
        if name == "lora_b":
            return np.zeros
        if name in _GAINS or (place not in layers and (np.ndim(leaf) < 2 or is_vector(leaf))):
            return np.ones if place in gains or name in _GAINS else np.zeros
        bound = math.sqrt(3 * _variance(leaf.shape, layers.get(place)))
        return partial(rng.uniform, -bound, bound)

    names = [path.rpartition("/")[2].lower() for path in paths(model.params)]
    return [shards.filled(leaves[place], draw(place, name)) for place, name in enumerate(names)]


def _variance(shape: tuple[int, ...], layer: Layer | None) -> float:
    size = max(math.prod(shape), 1)
    if layer is not None:
        return (2 if layer.convolves else 1) * shape[layer.axes[-1]] / size
    # Such as a lookup table, or else attention's kernels and a grouped convolution's.
    return 0.1 / max(min(shape), 1) if len(shape) == 2 else max(shape[0], shape[-1]) / size
