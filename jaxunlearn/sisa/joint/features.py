"""What a shard tells the joint head of a row, and the forward pass through that head."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.models import jaxprs
from jaxunlearn.core.models.jaxprs import Equation, Program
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
    """(rows, features): what enters the last dense layer, and the outputs unless that layer alone gives them.

    A model with no hidden layer under a dense one has only its outputs.
    """
    if not (rows := len(jax.tree.leaves(x)[0])):  # an empty array does not show its width
        one = jax.tree.map(lambda part: jnp.zeros((1, *part.shape[1:]), part.dtype), x)
        return features(forward, params, state, one)[:0]
    program = jaxprs.forward(Model(params=params, state=state, loss=cross_entropy, forward=forward), x)
    if (layer := _last_dense(program, rows)) is None:
        return forward(params, state, x, None, False)[0].reshape(rows, -1).astype(jnp.float32)
    product, side = layer
    is_output = product.results[0].size == program.outputs[0].size and not _is_bypassed(program, product)
    hidden, *outputs = program.tap([product.operands[side], *([] if is_output else program.outputs)], params, state, x)
    summed = product.settings["dimension_numbers"][0][side]
    parts = [jnp.moveaxis(hidden, summed, range(-len(summed), 0)), *outputs]
    return jnp.concatenate([part.reshape(rows, -1).astype(jnp.float32) for part in parts], axis=1)


def _last_dense(program: Program, rows: int) -> tuple[Equation, int] | None:
    """The last product of a hidden layer and a kernel, and the hidden layer's side, if that has one vector a row.

    A kernel is whatever does not depend on the inputs, so it may be scaled, normalised, tied or fixed.
    """
    weights, _, inputs = program.arguments
    needed, learnt, from_inputs = set(program.needed()), program.reached(weights), program.reached(inputs)
    for product in reversed(program.equations):
        sides = [side for side, operand in enumerate(product.operands) if operand in from_inputs]
        if product.name not in jaxprs.PRODUCTS or product not in needed or len(sides) != 1:
            continue
        if (hidden := product.operands[side := sides[0]]) not in learnt:
            continue
        if product.name != "dot_general":
            return None
        width = math.prod(hidden.shape[axis] for axis in product.settings["dimension_numbers"][0][side])
        return (product, side) if hidden.size == rows * width else None
    return None


def _is_bypassed(program: Program, product: Equation) -> bool:
    """Whether the inputs reach the outputs by another way too, as in a wide-and-deep network."""
    reached = set(program.arguments[2])
    for equation in program.equations:
        if equation is not product and not reached.isdisjoint(equation.operands):
            reached.update(equation.results)
    return not reached.isdisjoint(program.outputs)
