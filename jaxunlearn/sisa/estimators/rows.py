"""A Dataset's rows as an estimator takes them."""

from typing import Any

import numpy as np

from jaxunlearn.core.data import batches, raw
from jaxunlearn.core.data.dataset import Dataset, frame_of, is_frame, sample_of
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.models.scoring import only_y
from jaxunlearn.curvature.convex.labels import MAX_CLASSES


def inputs_of(data: Dataset) -> Any:
    if is_frame(data):
        return frame_of(data)
    batch = data.read()
    return batch.tolist() if raw.is_raw(batch) else batch


def own_inputs(data: Dataset, *, keep_categories: bool) -> Any:
    """A column's set of categories comes from all the rows, so it is cut to the shard's own, unless it matters."""
    x = inputs_of(data)
    if is_frame(data) and not keep_categories:
        for name in x.select_dtypes("category"):
            x[name] = x[name].cat.remove_unused_categories()
    return x


def classes_of(data: Dataset) -> np.ndarray:
    return np.unique(data.y if data.weights is None else data.y[data.weights > 0])


def form_of(data: Dataset, *, keep_categories: bool) -> list[Any]:
    """All that a shard's arguments take from the other rows. If it changes, every shard is fitted again."""
    if is_frame(data):
        dtypes = frame_of(data, slice(0, 1)).dtypes
        x: list[Any] = [(name, str(dtype)) for name, dtype in dtypes.items()]
        sets = [dtype for dtype in dtypes if dtype.name == "category"]
        x += [
            (each.ordered, each.categories.tolist() if keep_categories else str(each.categories.dtype)) for each in sets
        ]
    else:
        x = [batches.is_sparse(sample_of(data)), sample_of(data).dtype.name]
    return [x, "text" if data.y.dtype.kind == "U" else data.y.dtype.name, list(data.revoked)]


def require_usable(data: Dataset, *, classifies: bool) -> None:
    if not is_frame(data) and batches.is_several(sample_of(data)):
        raise InputError("An estimator takes one matrix, DataFrame or list of texts, but x is several. Join them.")
    y = only_y(data)
    if not classifies:
        if y.dtype.kind == "U" or y.ndim > 2:
            raise InputError(f"A regressor takes a vector or matrix of numbers as y, not {listed(y, 3)}.")
        return
    if y.ndim != 1:
        raise InputError(f"A classifier's shards take one label a row, but y has shape {y.shape}. Make it flat.")
    labels = classes_of(data)
    if labels.dtype.kind == "f" and len(fractions := labels[labels % 1 != 0]):
        raise InputError(f"Labels such as {listed(fractions, 3)} are not classes. Use a regressor.")
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise InputError(
            f"A classifier needs from 2 to {MAX_CLASSES:,} classes, but the rows would have {len(labels):,}: "
            f"{listed(labels)}. Check y or, if a request leaves just one, discard the model."
        )
