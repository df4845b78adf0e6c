"""An LSTM that predicts the symbol after a window of symbols."""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.jaxprs import is_native
from jaxunlearn.core.models.losses import Loss
from jaxunlearn.core.models.model import Model
from jaxunlearn.nets.building import build, counts, require_size
from jaxunlearn.nets.layers import dense
from jaxunlearn.nets.recurrence import hidden_states

# Beyond this, one-hot rows would take more memory than the gates do.
_FEW_SYMBOLS = 4096


class LstmLayer(nnx.Module):
    """Hochreiter and Schmidhuber (1997), with the gates in the order of Keras: input, forget, cell, output."""

    # Set by `train()` and `eval()`.
    deterministic = False

    def __init__(self, inputs: int, width: int, dtype: np.dtype, rngs: nnx.Rngs) -> None:
        self.input = dense(inputs, 4 * width, dtype, rngs)
        # Forget gates that start open let gradients reach the start of the window (Jozefowicz et al., 2015).
        self.input.bias = nnx.Param(jnp.repeat(jnp.array([0, 1, 0, 0], dtype), width))
        self.recurrent = dense(width, 4 * width, dtype, rngs, bias=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        """The hidden state after each step. Both arrays have the axes (step, row, feature)."""
        kernel = self.recurrent.kernel[...]
        # Not in training, since its gradient rounds differently and a stored ensemble must replay to the same bits.
        if self.deterministic and jax.default_backend() == "cpu" and not is_native():
            return hidden_states(x, self.input.kernel[...], cast(nnx.Param, self.input.bias)[...], kernel)

        def step(state: tuple[jax.Array, jax.Array], gates: jax.Array) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
            cell, hidden = state
            write, keep, candidate, read = jnp.split(gates + hidden @ kernel, 4, axis=-1)
            cell = nnx.sigmoid(keep) * cell + nnx.sigmoid(write) * jnp.tanh(candidate)
            hidden = nnx.sigmoid(read) * jnp.tanh(cell)
            return (cell, hidden), hidden

        # One large product for all steps is quicker than a small one in each.
        gates = self.input(x)
        # Taken from the gates so that, inside `shard_map`, the first state varies over devices as the later ones do.
        zeros = jnp.zeros_like(gates[0, :, : len(kernel)])
        return jax.lax.scan(step, (zeros, zeros), gates)[1]


class Lstm(nnx.Module):
    def __init__(self, symbols: int, embedding: int, widths: tuple[int, ...], dtype: np.dtype, rngs: nnx.Rngs) -> None:
        # Unit variance, which the first layer's kernel is scaled for.
        table = jax.random.uniform(rngs.params(), (symbols, embedding), jnp.float32, -(3**0.5), 3**0.5)
        self.embedding = nnx.Param(table.astype(dtype))
        self.layers = nnx.List([LstmLayer(*pair, dtype, rngs) for pair in pairwise((embedding, *widths))])
        self.output = dense(widths[-1], symbols, dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        if x.ndim != 2 or not x.shape[1] or not jnp.issubdtype(x.dtype, jnp.integer):
            raise InputError(
                f"This network takes a window of integer symbols, but a row is {x.dtype} of shape {x.shape[1:]}. "
                "Number the symbols from 0, and pass an array of shape (rows, window)."
            )
        # Compiled code cannot raise, and plain indexing would read an unknown symbol as a known one.
        table, symbols = jnp.asarray(self.embedding[...]), x.T
        x = table.at[symbols].get(mode="fill", fill_value=np.nan, wrap_negative_indices=False)
        if jax.default_backend() != "cpu" and len(table) <= _FEW_SYMBOLS and not is_native():
            # Its gradient is a product too. The gather's is a scatter, which is serial on a deterministic GPU.
            chosen = jax.nn.one_hot(symbols.astype(jnp.int32), len(table), dtype=table.dtype)
            x = jnp.where(jnp.isnan(x), np.nan, jnp.dot(chosen, table, precision="highest"))
        for layer in self.layers:
            x = layer(x)
        return self.output(x[-1])


def lstm(
    symbols: int,
    *,
    key: jax.Array,
    embedding: int = 64,
    widths: Sequence[int] = (512, 512),
    loss: Loss | None = None,
    dtype: DTypeLike = jnp.float32,
) -> Model:
    """A classifier of the next symbol. The defaults are those of Warnecke et al. (2023): 3.3M weights for 54 symbols.

    A row is a window of any length, of integers from 0 to `symbols - 1`. Any other integer makes its logits NaN.

    Args:
        embedding: The length of each symbol's vector.
        widths: The units in each LSTM layer.
        loss: `loss(outputs, y)`, one value a row; by default cross-entropy on logits.
    """
    require_size("symbols", symbols, least=2)
    require_size("embedding", embedding)
    settings = int(symbols), int(embedding), counts("widths", widths, fewest=1)
    return build(Lstm, *settings, key=key, dtype=dtype, loss=loss)
