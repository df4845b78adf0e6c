"""A client's report on its classes."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset, require_dataset, sample_of
from jaxunlearn.core.errors import UnsupportedError, require_count
from jaxunlearn.core.models.model import Model, aligned_rows, padded_inputs, precision_scope
from jaxunlearn.federated.channels import architecture, no_rows
from jaxunlearn.federated.messages import Statistics, class_numbers, client_name
from jaxunlearn.federated.model import as_federated

# One size for every client, so that all share a program.
_CHUNK_ROWS = 64


def client_statistics(
    model: Model,
    data: Dataset,
    *,
    client: int | str | None = None,
    activations: bool = True,
    without: Sequence[int] = (),
    only: Sequence[int] | None = None,
    max_rows: int = 512,
) -> Statistics:
    """For each class, one client's row count, right answers and mean channel activations.

    Args:
        data: The client's own rows. It may lack any class.
        client: Its name; by default from `data.clients`.
        activations: Leave them out if only the accuracy is wanted.
        without: Rows of other classes are scored as if the model could not predict these.
        only: Look at these classes alone.
        max_rows: Look at no more rows of a class than this.
    """
    require_dataset("data", data)
    require_count("max_rows", max_rows)
    model, inputs = as_federated(model), no_rows(sample_of(data))
    data = aligned_rows(model, data)
    parts = architecture(model, inputs, _CHUNK_ROWS)
    if len(data) and model.class_labels(data) is None:
        raise UnsupportedError(f"Class statistics need integer labels from 0 to {parts.classes - 1}, one a row.")
    name, labels = client_name(data, client), model.targets(data).astype(int)
    wanted = range(parts.classes) if only is None else class_numbers("only", only, parts.classes)
    without = class_numbers("without", without, parts.classes)
    if data.weights is not None:
        labels[data.weights == 0] = -1
    positions = np.sort(np.concatenate([labels[:0], *(np.flatnonzero(labels == each)[:max_rows] for each in wanted)]))
    sums = {layer.name: np.zeros((parts.classes, layer.width)) for layer in parts.convolutions if activations}
    correct, hidden = np.zeros(parts.classes, np.int64), np.isin(np.arange(parts.classes), without)
    for span in batches.spans(len(positions), _CHUNK_ROWS) if len(positions) else ():
        y, x = labels[positions[span]], padded_inputs(model, data.read(positions[span]), _CHUNK_ROWS)
        with precision_scope(model):
            outputs = jax.device_get(parts.activations(model, x))
        logits, means = batches.take(outputs, slice(len(y)))
        logits = np.where(hidden & ~hidden[y, None], -np.inf, logits.astype(np.float64))
        np.add.at(correct, y, (logits.argmax(axis=1) == y) & ~np.isnan(logits).any(axis=1))
        for total, mean in zip(sums.values(), means, strict=False):
            np.add.at(total, y, mean)
    rows = np.bincount(labels[positions], minlength=parts.classes)
    averages = {layer: (total / np.maximum(rows, 1)[:, None]).astype(np.float32) for layer, total in sums.items()}
    return Statistics(name, rows, correct, averages, inputs)
