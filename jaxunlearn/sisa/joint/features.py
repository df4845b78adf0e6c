"""What a shard tells the joint head of a row, and the forward pass through that head."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.models.jaxprs import Equation, Program
from jaxunlearn.core.models.layers import Layer, Network
from jaxunlearn.core.models.losses import cross_entropy
from jaxunlearn.core.models.model import Forward, Model, PyTree

# A feature takes one byte.
LARGEST = 127


class Head(NamedTuple):
    """Its arrays are in float32.

    Attributes:
        centre, gain: (shards, features). They map each feature's range on the shard's own rows to ±`LARGEST`.
        kernel: (shards, features, classes).
        bias: (classes,).
    """

    centre: Any
    gain: Any
    kernel: Any
    bias: Any

    def share(self, shard: Any, own: jax.Array) -> jax.Array:
        """What that shard's features add to the logits."""
        centre, gain, kernel = (jnp.asarray(each)[shard] for each in self[:3])
        return jnp.matmul(scaled(own, centre, gain), kernel, precision="highest")


def scaled(values: Any, centre: Any, gain: Any) -> Any:
    return ((values - centre) * gain).clip(-LARGEST, LARGEST)


def features(forward: Forward, params: PyTree, state: PyTree, x: Batch) -> jax.Array:
    """(rows, features): what enters the output layer, and the outputs if they depend on more than that.

    A model with no hidden layer under a dense output layer has only its outputs.
    """
    member, rows = Model(params=params, state=state, loss=cross_entropy, forward=forward), len(jax.tree.leaves(x)[0])
    network = Network.of(member, x)
    program, layer = network.forward, _output_layer(network, rows)
    if layer is None:
        return forward(params, state, x, None, False)[0].reshape(rows, -1).astype(jnp.float32)
    outputs = program.outputs if _is_bypassed(program, layer.product) else []
    hidden, *others = program.tap([layer.product.operands[layer.side], *outputs], params, state, x)
    parts = [layer.rows(hidden), *others]
    return jnp.concatenate([part.reshape(rows, -1).astype(jnp.float32) for part in parts], axis=1)


def _output_layer(network: Network, rows: int) -> Layer | None:
    program = network.forward
    needed, (weights, _, inputs) = set(program.needed()), program.arguments
    layers = [layer for layer in network.layers if layer.product in needed]
    if not layers or (last := layers[-1]).convolves:
        return None
    hidden = last.product.operands[last.side]
    (axis,) = last.product.settings["dimension_numbers"][0][last.side]
    is_learnt = hidden in program.reached(weights) and hidden in program.reached(inputs)
    return last if is_learnt and hidden.size == rows * hidden.shape[axis] else None


def _is_bypassed(program: Program, product: Equation) -> bool:
    """Whether the inputs reach the outputs by another way too, as in a wide-and-deep network."""
    reached = set(program.arguments[2])
    for equation in program.equations:
        if equation is not product and not reached.isdisjoint(equation.operands):
            reached.update(equation.results)
    return not reached.isdisjoint(program.outputs)
