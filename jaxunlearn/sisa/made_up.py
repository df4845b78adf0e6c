"""Rows that have the form of the training rows, and none of their values."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset, sample_of
from jaxunlearn.core.models.model import Model

Form: TypeAlias = Mapping[str, Any]


def form_of(data: Dataset, model: Model) -> Form:
    """As JSON. The number of classes is the model's, since that of the rows could tell of a forgotten one."""
    labels = model.class_labels(data)
    return {
        "x": _described(sample_of(data)),
        "y": _described(data.y),
        "sparse": batches.is_sparse(sample_of(data)),
        "classes": None if labels is None else len(labels),
        "columns": [name for name in ("subjects", "weights") if getattr(data, name) is not None],
    }


def made_up(form: Form, count: int) -> Dataset:
    """Floats are from 0 to 1, integers are 0 or 1, and labels take the classes in turn."""
    x, y = _drawn(form["x"], count), _drawn(form["y"], count)
    if form["classes"]:
        y = (np.arange(count) % form["classes"]).astype(y.dtype)
    if form["sparse"]:
        from scipy import sparse

        x = sparse.csr_matrix(x)
    columns = {"subjects": np.arange(count) // 2, "weights": np.ones(count)}
    given: dict[str, Any] = {name: columns[name] for name in form["columns"]}
    return Dataset(x, y, **given)


def _described(batch: Batch) -> Any:
    if batches.is_several(batch):
        return batches.like_parts(batch, {key: _described(part) for key, part in batches.parts_of(batch).items()})
    return None if batch is None else " ".join(map(str, (batch.dtype.name, *batch.shape[1:])))


def _drawn(described: Any, count: int) -> Batch:
    if described is None:
        return None
    if not isinstance(described, str):
        parts = batches.parts_of(described).items()
        return batches.like_parts(described, {key: _drawn(part, count) for key, part in parts})
    dtype, *shape = described.split()
    values = np.random.default_rng(0).random((count, *map(int, shape)), np.float32)
    return (values if jnp.issubdtype(jnp.dtype(dtype), jnp.floating) else values.round()).astype(dtype)
