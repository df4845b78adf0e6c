"""A model's loss on each row."""

import numpy as np

from jaxunlearn.core import batches
from jaxunlearn.core.dataset import Dataset, require_dataset
from jaxunlearn.core.errors import InputError, listed, require_count
from jaxunlearn.core.keys import is_text
from jaxunlearn.core.model import CHUNK_ROWS, Model, row_losses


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
            chunk = row_losses(model.loss, outputs, batches.pad(targets[span], chunk_size))
            # Fetching each chunk now stops asynchronous dispatch from queueing all the inputs on the device.
            losses.append(np.asarray(chunk)[: span.stop - span.start])
    return np.concatenate(losses)
