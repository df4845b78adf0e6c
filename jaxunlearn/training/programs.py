"""What can be told about a model from its traced program."""

from functools import lru_cache
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jaxunlearn.core.batches import Batch
from jaxunlearn.core.model import Model


def loops_well(model: Model, x: Batch) -> bool:
    """False where XLA's CPU convolution gradient would be 25 to 50 times slower in a compiled loop or under vmap."""
    if jax.default_backend() != "cpu":
        return True
    leaves, structure = jax.tree.flatten((model._anonymous(), x))
    return not _convolves(
        structure, tuple(jax.ShapeDtypeStruct(jax.numpy.shape(a), jax.numpy.result_type(a)) for a in leaves)
    )


@lru_cache(maxsize=64)
def _convolves(structure: Any, leaves: tuple[Any, ...]) -> bool:
    def forward(model: Model, x: Batch) -> Any:
        return model.apply(model.params, model.state, x)[0]

    return _holds_convolution(jax.make_jaxpr(forward)(*jax.tree.unflatten(structure, leaves)).jaxpr)


def _holds_convolution(jaxpr: Any) -> bool:
    return any(
        equation.primitive.name == "conv_general_dilated"
        or any(map(_holds_convolution, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )
