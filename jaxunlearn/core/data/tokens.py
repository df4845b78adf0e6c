"""A language model's rows, padded with zeros to the longest. Their width means nothing, and no hash sees it."""

from collections.abc import Mapping

import numpy as np

from jaxunlearn.core.data.batches import Batch

_FORM = {"tokens": (np.int32, 2), "roles": (np.int8, 2)}


def are_tokens(batch: Batch) -> bool:
    """As `ju.lm.dataset` makes them."""
    return isinstance(batch, Mapping) and {name: (part.dtype, part.ndim) for name, part in batch.items()} == _FORM


def width_of(batch: Batch) -> int:
    """0 for any other rows."""
    return max(part.shape[1] for part in batch.values()) if are_tokens(batch) else 0


def widened(batch: Batch, width: int) -> Batch:
    return {name: np.pad(part, ((0, 0), (0, max(width - part.shape[1], 0)))) for name, part in batch.items()}


def trimmed(batch: Batch) -> Batch:
    """As wide as these rows need, since a forgotten one may have been the longest."""
    width = max(int(np.flatnonzero(part.any(axis=0)).max(initial=0)) for part in batch.values()) + 1
    return {name: part[:, :width] for name, part in batch.items()}
