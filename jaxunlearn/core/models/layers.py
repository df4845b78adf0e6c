"""A network's dense and convolutional layers, read from its traced program, so that any model function will do."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var, jaxpr_as_fun

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset, sample_of
from jaxunlearn.core.models.model import Model

_NATIVE = ContextVar("native", default=False)


@contextlib.contextmanager
def native() -> Iterator[None]:
    """Have our networks trace plain `lax.conv_general_dilated`. A `jit` that was traced before is unaffected."""
    token = _NATIVE.set(True)
    try:
        yield
    finally:
        _NATIVE.reset(token)


def is_native() -> bool:
    return _NATIVE.get()


def flat_program(model: Model, x: Batch) -> Any:
    """The forward pass as one list of primitives. It takes the leaves of the weights, the state and `x`."""
    with native(), jax.disable_jit():
        return jax.make_jaxpr(lambda params, state, x: model.apply(params, state, x)[0])(model.params, model.state, x)


def tap(program: Any, variables: list[Any], model: Model, x: Batch) -> list[jax.Array]:
    """The values that those variables of a `flat_program` take."""
    info = program.jaxpr.debug_info._replace(result_paths=None)
    tapped = program.replace(jaxpr=program.jaxpr.replace(outvars=variables, debug_info=info))
    return jaxpr_as_fun(tapped)(*jax.tree.leaves((model.params, model.state, x)))


class Layer(NamedTuple):
    """
    Attributes:
        leaf: The kernel's place among the leaves of the weights.
        position: The layer's place in the program.
        axes: The kernel's axes in the order (inputs, window..., outputs).
    """

    leaf: int
    position: int
    axes: tuple[int, ...]
    equation: Any

    @property
    def convolves(self) -> bool:
        return self.equation.primitive.name == "conv_general_dilated"

    def as_matrix(self, kernel: Any) -> Any:
        """Inputs by outputs."""
        return kernel.transpose(self.axes).reshape(-1, kernel.shape[self.axes[-1]])

    def as_kernel(self, matrix: Any, shape: tuple[int, ...]) -> Any:
        inverse = sorted(range(len(self.axes)), key=self.axes.__getitem__)
        return matrix.reshape([shape[axis] for axis in self.axes]).transpose(inverse)

    def fan_in(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // shape[self.axes[-1]]

    def rows(self, inputs: jax.Array) -> jax.Array:
        """The layer's inputs as the rows that `as_matrix` multiplies: patches, for a convolution."""
        settings = self.equation.params
        if not self.convolves:
            (((axis,), _), _) = settings["dimension_numbers"]
            return jnp.moveaxis(inputs, axis, -1).reshape(-1, inputs.shape[axis])
        numbers, shape = settings["dimension_numbers"], self.equation.invars[1].aval.shape
        patches = jax.lax.conv_general_dilated_patches(
            inputs,
            [shape[axis] for axis in numbers.rhs_spec[2:]],
            dimension_numbers=numbers,
            **{name: settings[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")},
        )
        axis = numbers.out_spec[1]
        return jnp.moveaxis(patches, axis, -1).reshape(-1, patches.shape[axis])


class Network(NamedTuple):
    """
    Attributes:
        layers: In the order of the forward pass. Grouped convolutions, and layers inside a loop, are left out.
        last_uses: For each leaf of the weights, the last place in the program that uses it.
        program: The `flat_program` in which they were found.
    """

    layers: list[Layer]
    last_uses: dict[int, int]
    program: Any

    @classmethod
    def of(cls, model: Model, x: Batch) -> "Network":
        traced = flat_program(model, x)
        count = len(jax.tree.leaves(model.params))
        # Which leaf each variable is a mere cast or transpose of, and with which order of axes.
        sources = {var: (leaf, tuple(range(var.aval.ndim))) for leaf, var in enumerate(traced.jaxpr.invars[:count])}
        layers: dict[int, Layer] = {}
        last_uses: dict[int, int] = {}
        for position, equation in enumerate(traced.jaxpr.eqns):
            used = [sources.get(var) if isinstance(var, Var) else None for var in equation.invars]
            if equation.primitive.name in ("convert_element_type", "transpose") and used[0]:
                leaf, axes = used[0]
                permutation = equation.params.get("permutation", range(len(axes)))
                sources[equation.outvars[0]] = leaf, tuple(axes[axis] for axis in permutation)
                continue
            last_uses |= {source[0]: position for source in used if source}
            if len(used) == 2 and used[1] and not used[0] and (spec := _kernel_axes(equation)):
                leaf, axes = used[1]
                layers.setdefault(leaf, Layer(leaf, position, tuple(axes[axis] for axis in spec), equation))
        return cls(list(layers.values()), last_uses, traced)

    def inputs(self, model: Model, x: Batch) -> list[jax.Array]:
        """What enters each layer."""
        return tap(self.program, [layer.equation.invars[0] for layer in self.layers], model, x)

    def gains(self, count: int) -> set[int]:
        """Of the first `count` leaves, those whose first use is to multiply, as a normalisation's scale does."""
        sources = dict(zip(self.program.jaxpr.invars, range(count), strict=False))
        first_uses: dict[int, str] = {}
        for equation in self.program.jaxpr.eqns:
            for leaf in [sources[var] for var in equation.invars if isinstance(var, Var) and var in sources]:
                if equation.primitive.name in ("convert_element_type", "reshape", "broadcast_in_dim", "squeeze"):
                    sources[equation.outvars[0]] = leaf
                else:
                    first_uses.setdefault(leaf, equation.primitive.name)
        return {leaf for leaf, use in first_uses.items() if use in ("mul", "div")}

    def from_layer(self, layer: Layer) -> list[int]:
        """The leaves of that layer and of all that come after it."""
        return [leaf for leaf, position in self.last_uses.items() if position >= layer.position]


def _kernel_axes(equation: Any) -> tuple[int, ...] | None:
    settings = equation.params
    if equation.primitive.name == "conv_general_dilated" and settings["feature_group_count"] == 1:
        outputs, *inputs = settings["dimension_numbers"].rhs_spec
        return (*inputs, outputs)
    if equation.primitive.name == "dot_general" and equation.invars[1].aval.ndim == 2:
        (_, summed), (_, batched) = settings["dimension_numbers"]
        return (summed[0], 1 - summed[0]) if len(summed) == 1 and not batched else None
    return None


def network_of(model: Model, data: Dataset, rows: int = 1) -> Network:
    """Traced for batches of `rows` rows like those of `data`."""
    return Network.of(model, batches.pad(batches.dense(sample_of(data)), rows))
