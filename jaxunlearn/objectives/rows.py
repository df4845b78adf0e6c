"""How every objective averages over its rows."""

import jax
import jax.numpy as jnp


def weighted_mean(values: jax.Array, weights: jax.Array | None) -> jax.Array:
    """mean(weights · values). Not divided by the weights' sum, so leaving a row out puts no more force on the rest."""
    if weights is None:
        return jnp.mean(values)
    if jnp.shape(weights) != jnp.shape(values):
        raise ValueError(f"The weights have shape {jnp.shape(weights)}, but the rows' losses {jnp.shape(values)}.")
    return jnp.mean(weights * jnp.where(weights != 0, values, 0))
