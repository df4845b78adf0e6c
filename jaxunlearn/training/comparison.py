"""Whether two models are the same: in the form of their weights, in their bits, and in what they compute."""

from typing import Any

import jax
import numpy as np

from jaxunlearn.core import shards
from jaxunlearn.core.data.hashing import hash_weights
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.models.model import Model
from jaxunlearn.training.placement import untyped

OTHER_FUNCTION = "The model's outputs are not those that its weights should give, so it holds something else too."
_COMPARED_ROWS = 32


def same_form(first: Any, second: Any) -> bool:
    """Whether two trees have arrays of the same shapes under the same names."""
    ours, theirs = (
        [(path, np.shape(leaf)) for path, leaf in jax.tree.leaves_with_path(each)] for each in (first, second)
    )
    return ours == theirs


def same_bits(first: Any, second: Any) -> bool:
    """Of two trees of arrays."""
    return same_form(first, second) and all(map(_same_array, jax.tree.leaves(first), jax.tree.leaves(second)))


def same_weights(first: Model, second: Model) -> bool:
    return same_bits((first.params, first.state), (second.params, second.state))


def same_function(first: Model, second: Model, change: Change) -> bool:
    """Of two models with equal weights. Each training may make new functions, so those are told by their outputs."""
    if first.revoked != second.revoked:
        return False
    if (type(first), first.forward, first.reader) == (type(second), second.forward, second.reader):
        return True
    samples = [rows[:_COMPARED_ROWS] for rows in (change.forget, change.after) if len(rows)]
    ours, theirs = ([model.logits(rows) for rows in samples] for model in (first, second))
    return same_form(ours, theirs) and all(
        np.allclose(np.asarray(a, np.float64), np.asarray(b, np.float64), rtol=1e-6, atol=1e-6, equal_nan=True)
        for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)
    )


def _same_array(first: Any, second: Any) -> bool:
    if shards.spans_processes(first) or shards.spans_processes(second):
        return shards.equal(untyped(first), untyped(second))  # a hash would see only this process's part
    return first is second or hash_weights(first) == hash_weights(second)
