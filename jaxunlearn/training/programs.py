"""What can be told about a model from its traced program."""

from functools import lru_cache
from typing import NamedTuple

import jax

from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.models.jaxprs import Shapes, trace
from jaxunlearn.core.models.model import Model


def loops_well(model: Model, x: Batch) -> bool:
    """False where XLA's CPU convolution gradient would be 25 to 50 times slower in a compiled loop or under vmap."""
    return jax.default_backend() != "cpu" or not _profile(Shapes.of((model, x))).convolves


def working_values(model: Model, x: Batch) -> int:
    """The weights plus the values that a forward pass computes: a rough measure of a step's memory and work."""
    return _profile(Shapes.of((model, x))).values


class _Profile(NamedTuple):
    convolves: bool
    values: int


@lru_cache(maxsize=64)
def _profile(shapes: Shapes) -> _Profile:
    program = trace(lambda model, x: model.apply(model.params, model.state, x)[0], *shapes.tree())
    values = [*program.inputs, *(value for equation in program.walk() for value in equation.results)]
    return _Profile(
        convolves=any(equation.name == "conv_general_dilated" for equation in program.walk()),
        values=sum(value.size for value in values),
    )
