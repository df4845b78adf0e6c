"""A network's dense and convolutional layers, read from its traced program, so that any model function will do."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.models import jaxprs
from jaxunlearn.core.models.jaxprs import Equation, Program
from jaxunlearn.core.models.model import Model, sample_inputs

# These change an array's type or its place, and not its values.
_CASTS = ("convert_element_type", *jaxprs.PLACEMENTS)


class Layer(NamedTuple):
    """
    Attributes:
        leaf: The kernel's place among the leaves of the weights.
        position: The layer's place in the program.
        axes: The kernel's axes in the order (inputs, window..., outputs).
        side: Which operand of the `product` is the layer's input. The other is its kernel.
    """

    leaf: int
    position: int
    axes: tuple[int, ...]
    product: Equation
    side: int

    @property
    def convolves(self) -> bool:
        return self.product.name == "conv_general_dilated"

    def as_matrix(self, kernel: Any) -> Any:
        """Inputs by outputs."""
        return kernel.transpose(self.axes).reshape(-1, kernel.shape[self.axes[-1]])

    def as_kernel(self, matrix: Any, shape: tuple[int, ...]) -> Any:
        inverse = sorted(range(len(self.axes)), key=self.axes.__getitem__)
        return matrix.reshape([shape[axis] for axis in self.axes]).transpose(inverse)

    def rows(self, inputs: jax.Array) -> jax.Array:
        """The layer's inputs as the rows that `as_matrix` multiplies: patches, for a convolution."""
        settings = self.product.settings
        if not self.convolves:
            (axis,) = settings["dimension_numbers"][0][self.side]
            return jnp.moveaxis(inputs, axis, -1).reshape(-1, inputs.shape[axis])
        numbers, shape = settings["dimension_numbers"], self.product.operands[1].shape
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
        forward: The program in which they were found.
    """

    layers: list[Layer]
    last_uses: dict[int, int]
    forward: Program

    @classmethod
    def of(cls, model: Model, x: Batch) -> "Network":
        program = jaxprs.forward(model, x)
        weights, _, inputs = program.arguments
        from_inputs = program.reached(inputs)
        # Which leaf each value is a mere cast or transpose of, and with which order of axes.
        sources = {value: (leaf, tuple(range(len(value.shape)))) for leaf, value in enumerate(weights)}
        layers: dict[int, Layer] = {}
        last_uses: dict[int, int] = {}
        for position, equation in enumerate(program.equations):
            used = {at: sources[value] for at, value in enumerate(equation.operands) if value in sources}
            if equation.name in (*_CASTS, "transpose") and used:
                leaf, axes = used[0]
                permutation = equation.settings.get("permutation", range(len(axes)))
                sources[equation.results[0]] = leaf, tuple(axes[axis] for axis in permutation)
                continue
            last_uses |= {leaf: position for leaf, _ in used.values()}
            if equation.name in jaxprs.PRODUCTS and len(used) == 1:
                ((at, (leaf, axes)),) = used.items()
                # Equinox has the kernel on the left, but so has a power iteration.
                if (at or equation.operands[1] in from_inputs) and (spec := _kernel_axes(equation, at)):
                    axes = tuple(axes[axis] for axis in spec)
                    layers.setdefault(leaf, Layer(leaf, position, axes, equation, 1 - at))
        return cls(list(layers.values()), last_uses, program)

    def inputs(self, model: Model, x: Batch) -> list[jax.Array]:
        """What enters each layer."""
        values = [layer.product.operands[layer.side] for layer in self.layers]
        return self.forward.tap(values, model.params, model.state, x)

    def gains(self, count: int) -> set[int]:
        """Of the first `count` leaves, those whose first use is to multiply, as a normalisation's scale does."""
        sources = dict(zip(self.forward.inputs, range(count), strict=False))
        first_uses: dict[int, str] = {}
        for equation in self.forward.equations:
            for leaf in [sources[value] for value in equation.operands if value in sources]:
                if equation.name in (*_CASTS, "reshape", "broadcast_in_dim", "squeeze"):
                    sources[equation.results[0]] = leaf
                else:
                    first_uses.setdefault(leaf, equation.name)
        return {leaf for leaf, use in first_uses.items() if use in ("mul", "div")}

    def buffers(self) -> set[int]:
        """The leaves that reach the outputs only through `stop_gradient`, which is how Equinox holds an array fixed."""
        used, trained = set(self.forward.outputs), set(self.forward.outputs)
        for equation in reversed(self.forward.equations):
            if not used.isdisjoint(equation.results):
                used.update(equation.operands)
            if equation.name != "stop_gradient" and not trained.isdisjoint(equation.results):
                trained.update(equation.operands)
        return {leaf for leaf, value in enumerate(self.forward.arguments[0]) if value in used and value not in trained}

    def from_layer(self, layer: Layer) -> list[int]:
        """The leaves of that layer and of all that come after it."""
        return [leaf for leaf, position in self.last_uses.items() if position >= layer.position]


def _kernel_axes(product: Equation, side: int) -> tuple[int, ...] | None:
    """In the order (inputs, window..., outputs), if the operand on that side is the kernel of a plain layer."""
    numbers = product.settings["dimension_numbers"]
    if product.name == "conv_general_dilated":
        outputs, *inputs = numbers.rhs_spec
        return (*inputs, outputs) if side and product.settings["feature_group_count"] == 1 else None
    summed, batched = (axes[side] for axes in numbers)
    is_dense = len(product.operands[side].shape) == 2 and len(summed) == 1 and not batched
    return (summed[0], 1 - summed[0]) if is_dense else None


def network_of(model: Model, data: Dataset, rows: int = 1) -> Network:
    """Traced for batches of `rows` rows like those of `data`."""
    return Network.of(model, batches.pad(sample_inputs(model, data), rows))
