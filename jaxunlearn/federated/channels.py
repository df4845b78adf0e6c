"""A network's channels, read from its traced program: what each emits, and which weights silence it."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.errors import UnsupportedError
from jaxunlearn.core.models.jaxprs import PRODUCTS, Program, Shapes, Value
from jaxunlearn.core.models.layers import Layer, Network
from jaxunlearn.core.models.model import precision_scope
from jaxunlearn.federated.model import FederatedModel
from jaxunlearn.federated.weights import leaves_of


class Channels(NamedTuple):
    """The outputs of one layer.

    Attributes:
        name: The kernel's path in `params`.
        arrays: The path and channel axis of the kernel, the bias, and any normalisation's weights and statistics.
    """

    name: str
    width: int
    arrays: tuple[tuple[str, int], ...]


class Architecture(NamedTuple):
    """
    Attributes:
        output: The last layer, if it has an output for each class.
        activations: `activations(model, x)` gives the logits, and each convolution's mean ReLU for each row.
    """

    classes: int
    convolutions: tuple[Channels, ...]
    output: Channels | None
    activations: Callable[[FederatedModel, Batch], tuple[jax.Array, list[jax.Array]]]


def architecture(model: FederatedModel, inputs: Batch, rows: int = 1) -> Architecture:
    """For batches of `rows` rows like `inputs`."""
    x = jax.tree.map(lambda part: np.broadcast_to(np.zeros((), part.dtype), (rows, *part.shape[1:])), inputs)
    with precision_scope(model):
        return _traced(Shapes.of((model, x)))


def no_rows(inputs: Batch) -> Batch:
    """A batch with the form of `inputs`, that shares no memory with it."""
    return jax.tree.map(lambda part: np.zeros((0, *part.shape[1:]), part.dtype), batches.dense(inputs))


@lru_cache(maxsize=32)
def _traced(shapes: Shapes) -> Architecture:
    model, x = shapes.tree()
    network = Network.of(model, x)
    program, names = network.forward, dict(zip(network.forward.inputs, leaves_of(model), strict=False))
    if len(program.outputs) != 1 or len(shape := program.outputs[0].shape) != 2:
        raise UnsupportedError(
            "Forgetting a class needs a network that gives one logit for each class. Use ju.federated.Retrain()."
        )
    flowing, sources = program.reached(program.arguments[-1]), program.sources()

    def channels(layer: Layer) -> Channels:
        kernel, axis = program.inputs[layer.leaf], layer.axes[-1]
        width = kernel.shape[axis]
        acting = {leaf for value in _acting(program, layer, flowing) for leaf in sources[value]}
        vectors = [
            (name, leaf.shape.index(width))
            for leaf, name in names.items()
            if leaf in acting and leaf.size == width and width in leaf.shape
        ]
        return Channels(names[kernel].removeprefix("params/"), width, ((names[kernel], axis), *vectors))

    needed = set(program.needed())
    layers = [layer for layer in network.layers if layer.product in needed]
    last = channels(layers[-1]) if layers else None
    output = last if last and last.width == shape[1] else None
    convolutions = [layer for layer in layers[: -1 if output else None] if layer.convolves]
    weights = {value for value, leaves in sources.items() if leaves and value not in flowing}
    emitted = [_with_bias(program, layer, weights) for layer in convolutions]

    @jax.jit
    def activations(model: FederatedModel, x: Batch) -> tuple[jax.Array, list[jax.Array]]:
        logits, *maps = program.tap([*program.outputs, *emitted], model, x)
        means = []
        for layer, values in zip(convolutions, maps, strict=True):
            values = values.reshape(layer.product.results[0].shape)
            by_row = values.transpose(layer.product.settings["dimension_numbers"].out_spec)
            # A network may fold several frames of a row into its batch axis.
            by_row = by_row.reshape(len(logits), -1, by_row.shape[1], by_row[0, 0].size)
            means.append(jax.nn.relu(by_row).mean((1, 3), dtype=jnp.float32))
        return logits, means

    return Architecture(shape[1], tuple(map(channels, convolutions)), output, activations)


def _acting(program: Program, layer: Layer, flowing: set[Value]) -> set[Value]:
    """What acts on a layer's output before it enters another layer or is merged with another branch.

    Args:
        flowing: The values that depend on the network's inputs.
    """
    own, acting = set(layer.product.results), set[Value]()
    for equation in program.equations[layer.position + 1 :]:
        if (used := flowing.intersection(equation.operands)) and used <= own and equation.name not in PRODUCTS:
            own.update(equation.results)
            acting.update(set(equation.operands) - used)
    return acting


def _with_bias(program: Program, layer: Layer, weights: set[Value]) -> Value:
    """The convolution's output as its module returns it."""
    (product,) = (value,) = layer.product.results
    for equation in program.equations:
        if value in equation.operands:
            (value, *_), name = equation.results, equation.name
            if name == "add" and weights.intersection(equation.operands):
                return value
            # Equinox adds and drops an axis of length 1 in between.
            if name not in ("reshape", "squeeze") or {*value.shape, 1} != {*product.shape, 1}:
                break
    return product
