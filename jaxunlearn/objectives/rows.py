"""How every objective averages over its rows."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def weighted_mean(values: jax.Array, weights: jax.Array | None) -> jax.Array:
    """mean(weights · values). Not divided by the weights' sum, so leaving a row out puts no more force on the rest."""
    if weights is None:
        return jnp.mean(values)
    weights, values = alike(weights=weights, losses=values)
    return jnp.mean(weights * jnp.where(weights != 0, values, 0))


def alike(**named: ArrayLike) -> list[jax.Array]:
    """As arrays of one shape. A column beside a vector would broadcast to a wrong mean, in silence."""
    arrays = {name: jnp.asarray(each) for name, each in named.items()}
    if len({each.shape for each in arrays.values()}) > 1:
        shapes = " and ".join(f"{name} {each.shape}" for name, each in arrays.items())
        raise ValueError(f"There is a value for each row, so the shapes must be equal, but they are {shapes}.")
    return list(arrays.values())
