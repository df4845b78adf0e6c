"""A model's loss on each row."""

import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset, require_dataset
from jaxunlearn.core.errors import require_count
from jaxunlearn.core.models.model import CHUNK_ROWS, Model, require_model
from jaxunlearn.core.models.scoring import scored_chunks


def per_sample_loss(model: Model, data: Dataset, *, chunk_size: int = CHUNK_ROWS) -> np.ndarray:
    """`model.loss` for each row of `data`, in evaluation mode and without the rows' weights.

    A label that a linear model does not have, such as a forgotten class, has a loss of +inf.

    Args:
        model: Any model.
        data: Rows with labels.
        chunk_size: How many rows are on the device at once. Every chunk is padded to this size, so one compiled
            program serves any number of rows.
    """
    require_model(model)
    require_dataset("data", data)
    return np.concatenate([losses for _, losses in scored_chunks(model, data, chunk_rows(chunk_size, data))])


def chunk_rows(chunk_size: int, data: Dataset) -> int:
    """The size to pad chunks to, which is not allowed to outgrow the data."""
    require_count("chunk_size", chunk_size)
    return min(chunk_size, batches.bucket(len(data), CHUNK_ROWS))
