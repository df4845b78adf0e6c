"""A federated model's arrays as they travel: on the host, and named by their paths."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.models.model import Model, precision_scope
from jaxunlearn.core.models.paths import paths
from jaxunlearn.federated.model import FederatedModel, record_of


def leaves_of(model: Model) -> dict[str, Any]:
    """By their paths, in the order of `jax.tree.leaves`."""
    return dict(zip(paths({"params": model.params, "state": model.state}), jax.tree.leaves(model), strict=True))


def weights_of(model: FederatedModel) -> dict[str, np.ndarray]:
    """What clients and the server exchange: the float arrays, on the host and in at least float32."""

    def widest(path: str, leaf: np.ndarray, dtype: np.dtype) -> np.ndarray:
        if path in model.unrounded and np.array_equal(model.unrounded[path].astype(dtype), leaf):
            return model.unrounded[path]
        return leaf.astype(jnp.promote_types(dtype, jnp.float32), copy=False)

    with precision_scope(model):
        return {
            path: widest(path, np.asarray(leaf), dtype)
            for path, leaf in leaves_of(model).items()
            if jnp.issubdtype(dtype := jnp.result_type(leaf), jnp.floating)
        }


def with_weights(model: FederatedModel, weights: Mapping[str, np.ndarray]) -> FederatedModel:
    """With those arrays in place of its own: in its dtypes, and zero at the pruned channels."""
    masks, leaves, unrounded = masks_of(model), leaves_of(model), {}
    with precision_scope(model):
        for path in filter(weights.__contains__, leaves):
            values = np.where(masks[path], weights[path], 0) if path in masks else weights[path]
            if (dtype := jnp.result_type(leaves[path])).itemsize < 4:
                values = unrounded[path] = np.array(values, np.float32)
            leaves[path] = jax.device_put(np.array(values, dtype))
    return jax.tree.unflatten(jax.tree.structure(model), leaves.values()).replace(unrounded=unrounded)


def masks_of(model: FederatedModel) -> dict[str, np.ndarray]:
    """For each array that pruning has touched, where it may be other than zero."""
    leaves, masks = leaves_of(model), dict[str, np.ndarray]()
    for _, channels, arrays in record_of(model).pruned:
        for path, axis in arrays:
            np.moveaxis(masks.setdefault(path, np.ones(np.shape(leaves[path]), bool)), axis, 0)[list(channels)] = False
    return masks


def mismatched(first: Mapping[str, np.ndarray], second: Mapping[str, np.ndarray]) -> list[str]:
    """The paths that only one has, or at which their shapes differ."""
    ours, theirs = ({path: values.shape for path, values in each.items()} for each in (first, second))
    return [path for path in ours | theirs if ours.get(path) != theirs.get(path)]
