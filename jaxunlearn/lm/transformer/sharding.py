"""Weights and optimiser state split over devices, so that each device holds only its share."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxunlearn.core.models.model import PyTree
from jaxunlearn.training.loop import flat_mesh

_AXIS = "rows"
# Gathering a smaller array costs more than keeping a copy on every device.
_LEAST_VALUES = 2**10


def shardings(tree: PyTree, mesh: Mesh) -> PyTree:
    """A sharding for each leaf, real or abstract. It depends only on the shape, so moments lie with their weights.

    A large leaf is split along its longest axis that the number of devices divides. Any other is replicated.
    """
    flat = flat_mesh(mesh, _AXIS)

    def sharding(leaf: Any) -> NamedSharding:
        shape = np.shape(leaf)
        axes = [axis for axis, length in enumerate(shape) if length % flat.size == 0]
        if not axes or math.prod(shape) < _LEAST_VALUES:
            return NamedSharding(flat, PartitionSpec())
        return NamedSharding(flat, PartitionSpec(*[None] * max(axes, key=shape.__getitem__), _AXIS))

    return jax.tree.map(sharding, tree)
