"""What can be told about a model from its traced program."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params

from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.models.model import Model


def loops_well(model: Model, x: Batch) -> bool:
    """False where XLA's CPU convolution gradient would be 25 to 50 times slower in a compiled loop or under vmap."""
    return jax.default_backend() != "cpu" or not _profile(model, x).convolves


def working_values(model: Model, x: Batch) -> int:
    """The weights plus the values that a forward pass computes: a rough measure of a step's memory and work."""
    return _profile(model, x).values


class _Profile(NamedTuple):
    convolves: bool
    values: int


def _profile(model: Model, x: Batch) -> _Profile:
    leaves, structure = jax.tree.flatten((model, x))
    return _traced(structure, tuple(jax.ShapeDtypeStruct(jax.numpy.shape(a), jax.numpy.result_type(a)) for a in leaves))


@lru_cache(maxsize=64)
def _traced(structure: Any, leaves: tuple[Any, ...]) -> _Profile:
    def forward(model: Model, x: Batch) -> Any:
        return model.apply(model.params, model.state, x)[0]

    equations = list(_equations(jax.make_jaxpr(forward)(*jax.tree.unflatten(structure, leaves)).jaxpr))
    arrays = [*leaves, *(result.aval for equation in equations for result in equation.outvars)]
    return _Profile(
        convolves=any(equation.primitive.name == "conv_general_dilated" for equation in equations),
        values=sum(getattr(array, "size", 0) for array in arrays),
    )


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)
