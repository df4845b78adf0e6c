"""A model's outputs and losses on many rows, in chunks of one compiled size."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxunlearn.core import batches
from jaxunlearn.core.dataset import Dataset
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.keys import is_text
from jaxunlearn.core.model import CHUNK_ROWS, Model, cross_entropy, row_losses


def scored_chunks(model: Model, data: Dataset, size: int = CHUNK_ROWS) -> Iterator[tuple[Any, np.ndarray]]:
    """The outputs and the losses of each `size` rows, on the host."""
    model._check_inputs(data._table.inputs.sample)
    with model._precision():
        targets = model._targets(data)
    if is_text(targets):
        raise InputError(f"The model's loss needs numbers, but the labels are text: {listed(targets)}. Encode them.")
    for span, batch in data._chunks(size):
        with model._precision():
            outputs = model._chunk_outputs(batch, size)
            losses = row_losses(model.loss, outputs, batches.pad(targets[span], size))
        # Fetching each chunk now stops asynchronous dispatch from queueing all the inputs on the device.
        yield batches.take(jax.device_get((outputs, losses)), slice(0, span.stop - span.start))


def is_classifier(model: Model, data: Dataset) -> bool:
    """Whether each label is the index of a logit."""
    with model._precision():
        targets = model._targets(data[:1] if model.loss is cross_entropy else data)
        x = batches.dense(data._table.inputs.sample)
        outputs = jax.eval_shape(_outputs, model._anonymous(), x)
    shape: Any = getattr(outputs, "shape", ())
    if not (len(shape) == 2 and shape[1] > 1 and targets.ndim == 1 and targets.dtype.kind in "biu"):
        return False
    return bool(targets.min() >= 0 and targets.max() < shape[1])


@jax.jit
def _outputs(model: Model, x: Any) -> Any:
    return model.apply(model.params, model.state, x)[0]
