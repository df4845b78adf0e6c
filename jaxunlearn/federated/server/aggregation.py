"""The server's averages, and the checks on what clients send."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import chain
from typing import Any, overload

import jax
import numpy as np

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.models.model import Model
from jaxunlearn.federated.channels import architecture
from jaxunlearn.federated.messages import Statistics, Update
from jaxunlearn.federated.model import FederatedModel, as_federated
from jaxunlearn.federated.weights import weights_of, with_weights

# Far beyond any client, and small enough that no weighted sum overflows.
_MOST_ROWS = 1e15


@overload
def aggregate(model: Model, replies: Iterable[Update]) -> FederatedModel: ...
@overload
def aggregate(model: Model, replies: Iterable[Statistics]) -> Statistics: ...
def aggregate(model: Model, replies: Iterable[Any]) -> FederatedModel | Statistics:
    """Combine the replies of the clients that answered. They are read one at a time.

    Updates give the next model: their mean, weighted by rows, with pruned channels at zero. Statistics give those of
    all the rows together, so a client counts for a class only as far as it holds it.

    Raises:
        InputError: A reply has an array of the wrong shape, or one that is not finite. It names client and array.
    """
    model, rest = as_federated(model), iter(replies if isinstance(replies, Iterable) else [replies])
    if (first := next(rest, None)) is None:
        raise InputError("There is nothing to aggregate: no client answered.")
    if isinstance(first, Statistics):
        layers = bool(first.activations)
        reports = (check_statistics(model, each, activations=layers) for each in chain([first], rest))
        return dataclasses.replace(reduce(add_statistics, reports), client="all")
    expected = weights_of(model)
    if (mean := mean_update(model, (check_update(expected, each) for each in chain([first], rest)))) is None:
        raise InputError("There is nothing to aggregate: no client that answered has any rows.")
    return mean


def mean_update(model: FederatedModel, updates: Iterable[Update]) -> FederatedModel | None:
    """None if no update has rows."""
    # On the host, as JAX and so `optax.tree` would round these sums to float32.
    sums: dict[str, np.ndarray] = {}
    rows = 0.0
    for update in updates:
        rows += update.rows
        for path, values in update.weights.items():
            sums[path] = sums.get(path, 0.0) + np.multiply(values, update.rows, dtype=np.float64)
    return with_weights(model, {path: total / rows for path, total in sums.items()}) if rows else None


def add_statistics(first: Statistics, second: Statistics) -> Statistics:
    """Those of the rows of both."""
    rows = first.rows + second.rows
    ours, theirs = (each.rows[:, None] / np.maximum(rows, 1)[:, None] for each in (first, second))
    means = {layer: ours * own + theirs * second.activations[layer] for layer, own in first.activations.items()}
    return Statistics("all", rows, first.correct + second.correct, means, second.inputs)


def check_update(expected: Mapping[str, np.ndarray], update: Any) -> Update:
    sender = _sender(update, Update)
    if not (isinstance(update.rows, numbers.Real) and 0 <= float(update.rows) < _MOST_ROWS):
        raise InputError(f"{sender} claims {update.rows!r} rows.")
    _check_arrays(sender, update.weights, {path: values.shape for path, values in expected.items()})
    for path, values in expected.items():
        theirs = np.asarray(update.weights[path])
        if theirs.dtype != values.dtype and np.abs(theirs).max(initial=0) > np.finfo(values.dtype).max:
            raise InputError(f"{sender} has values in {path!r} that are too large for {values.dtype}.")
    return update


def check_statistics(model: FederatedModel, statistics: Any, *, activations: bool) -> Statistics:
    sender = _sender(statistics, Statistics)
    try:
        parts = architecture(model, statistics.inputs)
    except Exception as error:  # the user's network, on a form of input that the sender chose
        shape = jax.tree.map(lambda part: np.shape(part)[1:], statistics.inputs)
        raise InputError(f"{sender} is for rows of shape {shape}, which the model does not take: {error}") from error
    arrays = {"rows": statistics.rows, "correct": statistics.correct}
    _check_arrays(sender, arrays, dict.fromkeys(arrays, (parts.classes,)))
    layers = {layer.name: (parts.classes, layer.width) for layer in parts.convolutions if activations}
    _check_arrays(sender, statistics.activations, layers)
    counts = {**arrays, "rows less correct": np.subtract(*arrays.values(), dtype=float), **statistics.activations}
    if negative := [name for name, values in counts.items() if (np.asarray(values) < 0).any()]:
        raise InputError(f"{sender} has negative values in {listed(negative)}.")
    return statistics


def _sender(reply: Any, kind: type) -> str:
    client = getattr(reply, "client", "unnamed")
    if not isinstance(reply, kind):
        raise InputError(f"The reply of client {client!r} is of kind {type(reply).__name__}, not {kind.__name__}.")
    return f"The {'update' if kind is Update else 'report'} of client {client!r}"


def _check_arrays(sender: str, arrays: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
    if missing := [name for name in shapes if name not in arrays]:
        raise InputError(f"{sender} lacks {listed(missing)}.")
    if extra := [name for name in arrays if name not in shapes]:
        raise InputError(f"{sender} has arrays that the model does not: {listed(extra)}.")
    for name, shape in shapes.items():
        values = np.asarray(arrays[name])
        if values.shape != shape:
            raise InputError(f"{sender} has {name!r} in the shape {values.shape}, not {shape}.")
        if values.dtype.kind not in "iuf":
            raise InputError(f"{sender} has {name!r} as {values.dtype}, not as real numbers.")
        if not np.isfinite(values).all():
            raise InputError(f"{sender} has NaN or infinity in {name!r}.")
