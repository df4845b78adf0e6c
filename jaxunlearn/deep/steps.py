"""What connects a model and its batches to the losses of `ju.objectives`."""

from typing import Any

import jax

from jaxunlearn.core.data import batches
from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.core.models.reading import joined
from jaxunlearn.training.feed import Rows


def joint_outputs(model: Model, first: Rows, second: Rows, key: jax.Array) -> tuple[Any, Any, PyTree]:
    """Two batches run as one, in training mode. On a batch of one class alone, BatchNorm would subtract that class."""
    x = joined(first.x, second.x)
    outputs, state = model.apply(model.params, model.state, x, key=key, train=True)
    cut = len(first.weights)
    return batches.take(outputs, slice(0, cut)), batches.take(outputs, slice(cut, None)), state


def losses_and_weights(model: Model, outputs: Any, rows: Rows) -> tuple[jax.Array, jax.Array]:
    """The weights average 1. A forget row at its ceiling has none, since pushing on would only damage the model."""
    losses, weights = model.loss(outputs, rows.y), len(rows.weights) * rows.weights
    rows.mean(losses)  # raises unless there is one for each row
    return losses, weights if rows.extra is None else weights * (losses < rows.extra)
