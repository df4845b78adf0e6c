"""A model's loss on each row."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core import batches
from jaxunlearn.core.dataset import Dataset, require_dataset
from jaxunlearn.core.errors import InputError, listed, require_count
from jaxunlearn.core.keys import is_text
from jaxunlearn.core.model import CHUNK_ROWS, Loss, Model


def per_sample_loss(model: Model, data: Dataset, *, chunk_size: int = CHUNK_ROWS) -> np.ndarray:
    """`model.loss` for each row of `data`, in evaluation mode and without the rows' weights.

    A label that a linear model does not have, such as a forgotten class, has a loss of +inf.

    Args:
        model: Any model.
        data: Rows with labels.
        chunk_size: How many rows are on the device at once. Every chunk is padded to this size, so one compiled
            program serves any number of rows.
    """
    if not isinstance(model, Model):
        raise InputError(f"model must be a Model, not {type(model).__name__}. Of a Result, pass .model.")
    require_dataset("data", data)
    require_count("chunk_size", chunk_size)
    model._check_inputs(data._table.inputs.sample)
    losses = []
    with model._precision():
        targets = model._targets(data)
        if is_text(targets):
            raise InputError(
                f"The model's loss needs numbers, but the labels are text: {listed(targets)}. Encode them."
            )
        for span, batch in data._chunks(chunk_size):
            outputs = model._chunk_outputs(batch, chunk_size)
            chunk = _row_losses(model.loss, outputs, batches.pad(targets[span], chunk_size))
            # Fetching each chunk now stops asynchronous dispatch from queueing all the inputs on the device.
            losses.append(np.asarray(chunk)[: span.stop - span.start])
    return np.concatenate(losses)


@partial(jax.jit, static_argnums=0)
def _row_losses(loss: Loss, outputs: Any, targets: jax.Array) -> jax.Array:
    def one(output: Any, target: jax.Array) -> jax.Array:
        # A batch of one, so that neither other rows nor the padding can reach this row's value.
        value = jnp.asarray(loss(jax.tree.map(lambda part: part[None], output), target[None]))
        if value.shape != (1,):
            raise InputError(
                f"loss(outputs, y) must give one value a row, but for one row it gave shape {value.shape}, not (1,). "
                "Reduce over every axis except the first."
            )
        return value[0].astype(jnp.promote_types(value.dtype, jnp.float32))

    return jax.vmap(one)(outputs, targets)
