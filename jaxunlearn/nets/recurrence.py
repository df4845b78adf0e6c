"""An LSTM layer's loop, in the form that a CPU evaluates and differentiates most quickly.

Arrays have the axes (step, row, feature), and the gates are in the order input, forget, cell, output.
"""

from typing import Any

import jax
import jax.numpy as jnp


@jax.custom_jvp
def hidden_states(x: jax.Array, kernel: jax.Array, bias: jax.Array, recurrent: jax.Array) -> jax.Array:
    """The hidden state after each step. The gates of one step stay in the cache, which those of all would not."""
    return _forward(x, kernel, bias, recurrent)[0]


def _forward(x: jax.Array, kernel: jax.Array, bias: jax.Array, recurrent: jax.Array) -> tuple[jax.Array, Any, Any]:
    """Also the hidden state before each step, and each step's derivatives. `jit` drops those if they are not used."""

    def step(state: tuple[jax.Array, jax.Array], inputs: jax.Array) -> tuple[Any, Any]:
        old_cell, old_hidden = state
        write, keep, candidate, read = jnp.split(inputs @ kernel + bias + old_hidden @ recurrent, 4, axis=-1)
        write, keep, read = map(jax.nn.sigmoid, (write, keep, read))
        candidate = jnp.tanh(candidate)
        cell = keep * old_cell + write * candidate
        squashed = jnp.tanh(cell)
        hidden = read * squashed
        # Of the cell in three gates and in the old cell, and of the hidden state in the fourth gate and in the cell.
        of_cell = candidate * write * (1 - write), old_cell * keep * (1 - keep), write * (1 - candidate**2), keep
        of_hidden = hidden * (1 - read), read * (1 - squashed**2)
        return (cell, hidden), (hidden, old_hidden, (of_cell, of_hidden))

    # Taken from the gates so that, inside `shard_map`, the first state varies over devices as the later ones do.
    zeros = jnp.zeros_like((x[0] @ kernel + bias)[:, : len(recurrent)])
    return jax.lax.scan(step, (zeros, zeros), x)[1]


@hidden_states.defjvp
def _hidden_states_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    """The weights' tangents enter before the loop, so that their gradient is one large product and not one a step."""
    (x, kernel, _, recurrent), (x_dot, kernel_dot, bias_dot, recurrent_dot) = primals, tangents
    hidden, earlier, derivatives = _forward(*primals)
    inputs = jnp.concatenate([x, earlier, jnp.ones_like(x[..., :1])], axis=-1)
    weights_dot = jnp.concatenate([kernel_dot, recurrent_dot, bias_dot[None]])
    from_weights = (inputs.reshape(-1, len(weights_dot)) @ weights_dot).reshape(*x.shape[:2], -1)

    def step(state: tuple[jax.Array, jax.Array], given: Any) -> tuple[Any, jax.Array]:
        (cell_dot, hidden_dot), (gates_dot, inputs_dot, (of_cell, of_hidden)) = state, given
        write, keep, candidate, read = jnp.split(gates_dot + inputs_dot @ kernel + hidden_dot @ recurrent, 4, axis=-1)
        cell_dot = of_cell[0] * write + of_cell[1] * keep + of_cell[2] * candidate + of_cell[3] * cell_dot
        hidden_dot = of_hidden[0] * read + of_hidden[1] * cell_dot
        return (cell_dot, hidden_dot), hidden_dot

    zeros = jnp.zeros_like(hidden[0])
    return hidden, jax.lax.scan(step, (zeros, zeros), (from_weights, x_dot, derivatives))[1]
