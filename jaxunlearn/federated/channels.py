"""A network's channels, read from its traced program: what each emits, and which weights silence it."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.errors import UnsupportedError
from jaxunlearn.core.models.layers import Layer, Network, tap
from jaxunlearn.core.models.model import precision_scope
from jaxunlearn.federated.model import FederatedModel

_PRODUCTS = ("conv_general_dilated", "dot_general")


class Channels(NamedTuple):
    """The outputs of one layer.

    Attributes:
        name: The kernel's path in `params`.
        arrays: The path and channel axis of the kernel, the bias, and any normalisation's weights and statistics.
    """

    name: str
    width: int
    arrays: tuple[tuple[str, int], ...]


class Anatomy(NamedTuple):
    """
    Attributes:
        output: The last layer, if it has an output for each class.
        activations: `activations(model, x)` gives the logits, and each convolution's mean ReLU for each row.
    """

    classes: int
    convolutions: tuple[Channels, ...]
    output: Channels | None
    activations: Callable[[FederatedModel, Batch], tuple[jax.Array, list[jax.Array]]]


def anatomy(model: FederatedModel, inputs: Batch, rows: int = 1) -> Anatomy:
    """For batches of `rows` rows like `inputs`."""
    x = jax.tree.map(lambda part: np.broadcast_to(np.zeros((), part.dtype), (rows, *part.shape[1:])), inputs)
    leaves, structure = jax.tree.flatten((model, x))
    with precision_scope(model):
        return _traced(structure, tuple(jax.ShapeDtypeStruct(np.shape(a), jnp.result_type(a)) for a in leaves))


def no_rows(inputs: Batch) -> Batch:
    """A batch with the form of `inputs`, that shares no memory with it."""
    return jax.tree.map(lambda part: np.zeros((0, *part.shape[1:]), part.dtype), batches.dense(inputs))


@lru_cache(maxsize=32)
def _traced(structure: Any, leaves: tuple[Any, ...]) -> Anatomy:
    model, x = jax.tree.unflatten(structure, leaves)
    network, names = Network.of(model, x), model._paths()
    jaxpr = network.program.jaxpr
    shape = jaxpr.outvars[0].aval.shape
    if len(jaxpr.outvars) != 1 or len(shape) != 2:
        raise UnsupportedError(
            "Forgetting a class needs a network that gives one logit for each class. Use ju.federated.Retrain()."
        )
    sources = _weight_sources(jaxpr, len(names))

    def channels(layer: Layer) -> Channels:
        width = leaves[layer.leaf].shape[layer.axes[-1]]
        vectors = [
            (names[leaf], leaves[leaf].shape.index(width))
            for leaf in _followers(jaxpr, layer, sources)
            if leaves[leaf].size == width and width in leaves[leaf].shape
        ]
        kernel = names[layer.leaf]
        return Channels(kernel.removeprefix("params/"), width, ((kernel, layer.axes[-1]), *vectors))

    needed = _needed(jaxpr)
    layers = [layer for layer in network.layers if layer.equation.outvars[0] in needed]
    last = channels(layers[-1]) if layers else None
    output = last if last and last.width == shape[1] else None
    convolutions = [layer for layer in layers[: -1 if output else None] if layer.convolves]
    variables = [_with_bias(jaxpr, layer, sources) for layer in convolutions]

    @jax.jit
    def activations(model: FederatedModel, x: Batch) -> tuple[jax.Array, list[jax.Array]]:
        logits, *maps = tap(network.program, [*jaxpr.outvars, *variables], model, x)
        means = []
        for layer, values in zip(convolutions, maps, strict=True):
            by_row = values.transpose(layer.equation.params["dimension_numbers"].out_spec)
            # A network may fold several frames of a row into its batch axis.
            by_row = by_row.reshape(len(logits), -1, by_row.shape[1], by_row[0, 0].size)
            means.append(jax.nn.relu(by_row).mean((1, 3), dtype=jnp.float32))
        return logits, means

    return Anatomy(shape[1], tuple(map(channels, convolutions)), output, activations)


def _variables(equation: Any) -> list[Var]:
    return [atom for atom in equation.invars if isinstance(atom, Var)]


def _needed(jaxpr: Any) -> set[Var]:
    """The variables that the logits depend on. An auxiliary head's are not among them."""
    needed = set(jaxpr.outvars)
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            needed.update(_variables(equation))
    return needed


def _weight_sources(jaxpr: Any, count: int) -> dict[Var, frozenset[int]]:
    """For each variable that does not depend on the inputs, the model's leaves that it is computed from."""
    sources = {var: frozenset({leaf}) for leaf, var in enumerate(jaxpr.invars[:count])}
    sources |= dict.fromkeys(jaxpr.constvars, frozenset())
    for equation in jaxpr.eqns:
        if all(var in sources for var in _variables(equation)):
            leaves = frozenset[int]().union(*(sources[var] for var in _variables(equation)))
            sources |= dict.fromkeys(equation.outvars, leaves)
    return sources


def _followers(jaxpr: Any, layer: Layer, sources: dict[Var, frozenset[int]]) -> list[int]:
    """The leaves that act on a layer's output before it enters another layer or is merged with another branch."""
    own, leaves = set(layer.equation.outvars), set[int]()
    for equation in jaxpr.eqns[layer.position + 1 :]:
        flowing = {var for var in _variables(equation) if var not in sources}
        if flowing and flowing <= own and equation.primitive.name not in _PRODUCTS:
            own.update(equation.outvars)
            leaves.update(*(sources.get(var, ()) for var in _variables(equation)))
    return sorted(leaves)


def _with_bias(jaxpr: Any, layer: Layer, sources: dict[Var, frozenset[int]]) -> Var:
    """The convolution's output as its module returns it."""
    (product,) = layer.equation.outvars
    first = next((equation for equation in jaxpr.eqns if product in _variables(equation)), None)
    adds_bias = first and first.primitive.name == "add" and any(sources.get(var) for var in _variables(first))
    return first.outvars[0] if first and adds_bias else product
