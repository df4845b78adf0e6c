"""The multilayer perceptron."""

import math
from collections.abc import Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxunlearn.core.errors import InputError, require_number
from jaxunlearn.core.models.losses import Loss
from jaxunlearn.core.models.model import Model
from jaxunlearn.nets.building import build, counts
from jaxunlearn.nets.layers import dense, scaled


class Mlp(nnx.Module):
    def __init__(self, sizes: tuple[int, ...], dropout: float, dtype: np.dtype, rngs: nnx.Rngs) -> None:
        self.inputs = sizes[0]
        self.hidden = nnx.List([dense(*pair, dtype, rngs) for pair in pairwise(sizes[:-1])])
        self.dropout = nnx.Dropout(dropout, rngs=rngs if dropout else None)
        self.output = dense(sizes[-2], sizes[-1], dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        if (size := math.prod(x.shape[1:])) != self.inputs:
            raise InputError(
                f"This network takes {self.inputs} values a row, but a row has shape {x.shape[1:]}. "
                f"Build it with sizes that start with {size}."
            )
        dtype = self.output.kernel.dtype
        # Integers in a table are counts or codes, not pixels.
        x = (scaled(x, dtype) if x.ndim > 2 else jnp.asarray(x, dtype)).reshape(len(x), size)
        for layer in self.hidden:
            x = self.dropout(nnx.relu(layer(x)))
        return self.output(x)


def mlp(
    sizes: Sequence[int],
    *,
    key: jax.Array,
    dropout: float = 0.0,
    loss: Loss | None = None,
    dtype: DTypeLike = jnp.float32,
) -> Model:
    """Dense layers with ReLU between them. Rows are flattened; integer rows with several axes are scaled as images.

    Args:
        sizes: The values in a row, the width of each hidden layer, and the outputs.
        dropout: The share of hidden units dropped in training.
        loss: `loss(outputs, y)`, one value a row; by default cross-entropy on logits.
    """
    require_number("dropout", dropout, zero=True, below=1)
    return build(Mlp, counts("sizes", sizes, fewest=2), float(dropout), key=key, dtype=dtype, loss=loss)
