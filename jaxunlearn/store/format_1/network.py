"""The network of a SISA store of format 1. Its stored models depend on every constant here."""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxunlearn.nets.perceptron import Mlp
from jaxunlearn.tables.arrow import pa, positions_in, to_numpy

# Inputs of the network for each column, whatever its kind.
_WIDTH = 16
_HIDDEN = 64
_FREQUENCIES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
# A cell's code: missing, a number, or from _CATEGORY on, a category's hash.
_MISSING, _NUMBER, _CATEGORY = 0, 1, 1 << _WIDTH


def compact(features: Any, known: dict[str, tuple[str, ...]]) -> dict[str, np.ndarray]:
    """A code and a number for each cell. A category that is not `known` counts as missing."""
    shape = (features.num_rows, features.num_columns)
    codes, numbers = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    for at, name in enumerate(features.column_names):
        column = features[name].combine_chunks()
        if pa.types.is_floating(column.type):
            codes[:, at] = to_numpy(column.is_valid(), bool) * _NUMBER
            numbers[:, at] = np.arcsinh(to_numpy(column, np.float64))
        else:
            categories = known.get(name, ())
            codes[:, at] = np.array([*map(_hashed, categories), _MISSING])[positions_in(column, categories)]
    return {"codes": codes, "numbers": numbers}


def _hashed(category: str) -> int:
    return _CATEGORY + int.from_bytes(hashlib.sha256(category.encode()).digest()[: _WIDTH // 8], "big")


class TableNetwork(nnx.Module):
    """A category enters as the signs of its hash's bits; a number as waves and ramps over asinh(x), at many scales."""

    def __init__(self, columns: int, classes: int, dtype: np.dtype, rngs: nnx.Rngs) -> None:
        self.mlp = Mlp((columns * _WIDTH, _HIDDEN, classes), 0.0, dtype, rngs)

    def __call__(self, x: dict[str, jax.Array]) -> jax.Array:
        codes, t = x["codes"][..., None], x["numbers"][..., None]
        bits = (codes >> jnp.arange(_WIDTH).reshape(1, 1, -1) & 1) - 0.5
        angles = t * jnp.array(_FREQUENCIES).reshape(1, 1, -1)
        ramps = [jnp.clip(t / 8, -4, 4), jnp.tanh(t), jnp.tanh(16 * t), jnp.tanh(256 * t)]
        waves = jnp.concatenate([jnp.sin(angles) / 2, jnp.cos(angles) / 2, *ramps], axis=-1)
        inputs = jnp.where(codes >= _CATEGORY, bits, jnp.where(codes == _NUMBER, waves, 0))
        return self.mlp(inputs.reshape(len(inputs), -1))
