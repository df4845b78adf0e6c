"""A model's outputs and losses on many rows, in chunks of one compiled size."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.keys import is_text
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.models.losses import correct_rows, row_losses
from jaxunlearn.core.models.model import CHUNK_ROWS, Model, aligned_rows, output_shape, precision_scope
from jaxunlearn.core.models.reading import naming_rows


def scored_chunks(model: Model, data: Dataset, size: int = CHUNK_ROWS) -> Iterator[tuple[Any, np.ndarray]]:
    """The outputs and the losses of each `size` rows, on the host."""
    data = aligned_rows(model, data)
    targets = numeric_targets(model, data)
    for span, batch in data.chunks(size):
        with precision_scope(model), naming_rows(model.reader, batch, data, span):
            scores = model.chunk_scores(batch, batches.take(targets, span), size)
        # Fetching each chunk now stops asynchronous dispatch from queueing all the inputs on the device.
        yield batches.take(jax.device_get(scores), slice(0, span.stop - span.start))


def losses_and_correct(model: Model, data: Dataset) -> tuple[np.ndarray, np.ndarray | None]:
    """Each row's loss, in float64, and whether the model gets it right; None where that has no meaning."""
    data = aligned_rows(model, data)
    targets, losses, correct = numeric_targets(model, data), [], []
    for span, (outputs, chunk) in zip(batches.spans(len(data), CHUNK_ROWS), scored_chunks(model, data), strict=True):
        losses.append(chunk)
        # Without labels, as for texts, the targets only stand in for them.
        correct.append(None if data.y is None else correct_rows(model.loss, outputs, batches.take(targets, span)))
    known = [each for each in correct if each is not None]
    return np.concatenate(losses, dtype=np.float64), np.concatenate(known) if known else None


def scores_on_host(model: Model, batch: Batch, targets: np.ndarray, size: int) -> tuple[Any, Any]:
    """`chunk_scores` for a model whose `chunk_outputs` JAX does not trace."""
    outputs = model.chunk_outputs(batch, size)
    return outputs, row_losses(model.loss, outputs, batches.pad(targets, size))


def only_y(data: Dataset) -> np.ndarray:
    if not isinstance(data.y, np.ndarray):
        raise InputError("The data has no targets, or several arrays of them. Pass one array as y to ju.Dataset.")
    return data.y


def numeric_targets(model: Model, data: Dataset) -> Any:
    targets = model.targets(data)
    for labels in filter(is_text, jax.tree.leaves(targets)):
        raise InputError(f"The model's loss needs numbers, but the labels are text: {listed(labels)}. Encode them.")
    return targets


def is_classifier(model: Model, data: Dataset) -> bool:
    """Whether the outputs have a column for each label. For one logit they do not, though it has `class_labels`."""
    labels = model.class_labels(data)
    return labels is not None and output_shape(model, data)[1:] == labels.shape
