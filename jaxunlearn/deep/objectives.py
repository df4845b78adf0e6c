"""Pieces that the methods' objectives share."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxunlearn.core.data import batches
from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.training.feed import Rows
from jaxunlearn.training.recipe import MeanLoss

remaining_loss = MeanLoss()


def together(model: Model, first: Rows, second: Rows, key: jax.Array | None) -> tuple[Any, Any, PyTree]:
    """Outputs for two batches run as one; in training mode if there is a key.

    On a batch of one class alone, BatchNorm would subtract that very class.
    """
    x = jax.tree.map(lambda *parts: jnp.concatenate(parts), first.x, second.x)
    outputs, state = model.apply(model.params, model.state, x, key=key, train=key is not None)
    cut = len(first.weights)
    return batches.take(outputs, slice(0, cut)), batches.take(outputs, slice(cut, None)), state


def still_known(losses: jax.Array, forget: Rows) -> jax.Array:
    """Which forget rows are under their ceiling. Pushing on the others would only damage the model."""
    return jax.lax.stop_gradient(losses) < forget.extra
