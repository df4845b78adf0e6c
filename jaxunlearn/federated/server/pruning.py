"""The server's edits: TF-IDF channel pruning (Wang et al., 2022), and a class's output weights."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.errors import InputError, RequestError, UnsupportedError, listed, require_count, require_number
from jaxunlearn.core.models.model import Model
from jaxunlearn.federated.channels import Architecture, architecture
from jaxunlearn.federated.messages import Statistics, classes_to_forget
from jaxunlearn.federated.model import FederatedModel, Pruned, as_federated, record_of, with_record
from jaxunlearn.federated.server.aggregation import check_statistics
from jaxunlearn.federated.weights import weights_of, with_weights


def tf_idf(activations: Any, target: int) -> np.ndarray:
    """How much each channel of a layer speaks for one class, from the mean activations A (U classes by channels).

        TF_j = A[target, j] / Σ_k A[target, k]
        IDF_j = ln((1 + U) / (1 + #{u : A[u, j] ≥ mean_k A[u, k]}))

    The score is their product. A layer that the class never activates scores zero.
    """
    means = np.asarray(activations, np.float64)
    require_count("target", target, least=0)
    if means.ndim != 2 or target >= len(means):
        raise InputError(f"activations must be classes by channels, with a row {target}; not of shape {means.shape}.")
    frequency = means[target] / (means[target].sum() or 1.0)
    classes_using = (means >= means.mean(axis=1, keepdims=True)).sum(axis=0)
    return frequency * np.log((1 + len(means)) / (1 + classes_using))


def prune(model: Model, statistics: Statistics, classes: Any, *, ratio: float) -> FederatedModel:
    """Silence, for each class in turn, the share `ratio` of all channels that has the highest TF-IDF scores.

    A channel's kernel, bias and normalisation become zero, and every later federated step keeps them so. Scores are
    multiplied by their layer's width, or narrow layers would take every place. A layer always keeps one channel.

    Args:
        statistics: The `aggregate` of the clients' statistics for this model.
    """
    require_number("ratio", ratio, zero=True, below=1)
    targets, model = classes_to_forget(classes), as_federated(model)
    check_statistics(model, statistics, activations=True)
    require_convolutions(parts := architecture(model, statistics.inputs))
    require_held(statistics, targets)
    # A class that nobody holds would count as one that uses every channel.
    seen = np.flatnonzero(statistics.rows)
    layers = [statistics.activations[layer.name][seen] for layer in parts.convolutions]
    scores = [np.hstack([each.shape[1] * tf_idf(each, row) for each in layers]) for row in seen.searchsorted(targets)]
    return _without_highest(model, parts, scores, ratio)


def prune_at_random(model: FederatedModel, inputs: Batch, turns: int, ratio: float, seed: int) -> FederatedModel:
    """The control for `prune`: as many channels, whatever they do."""
    parts, rng = architecture(model, inputs), np.random.default_rng(seed)
    scores = rng.random((turns, sum(layer.width for layer in parts.convolutions)))
    return _without_highest(model, parts, scores, ratio)


def reset_outputs(model: FederatedModel, inputs: Batch, classes: Sequence[int]) -> FederatedModel:
    """Give those classes the mean output weights of the others. Unlike zero, a mean is never above all its parts.

    Classes that were hidden before are reset again, or they would keep a share of a class that has gone since.
    """
    parts, weights, record = architecture(model, inputs), weights_of(model), record_of(model)
    assert parts.output is not None
    hidden = sorted({*classes, *record.hidden})
    others = np.setdiff1d(np.arange(parts.classes), [*hidden, *record.forgotten])
    if len(others) == 1 and len(parts.output.arrays) != 2:
        raise UnsupportedError("One class would remain, and without a plain output bias the others would tie with it.")
    for path, axis in parts.output.arrays:
        weights[path] = weights[path].copy()
        by_class = np.moveaxis(weights[path], axis, 0)
        is_bias = path != parts.output.arrays[0][0]
        by_class[hidden] = by_class[others].mean(axis=0) - (is_bias and len(others) == 1)
    return with_weights(with_record(model, hidden=tuple(hidden)), weights)


def require_convolutions(parts: Architecture) -> None:
    if not parts.convolutions:
        raise UnsupportedError(
            "Channel pruning needs a convolution, and this network has none, apart from any that are grouped, are "
            "inside a loop or remat, or have a computed kernel. Use ju.federated.Retrain() or, if the rows may be "
            "pooled, ju.federated.Pooled(ju.deep.Finetune())."
        )


def require_held(statistics: Statistics, classes: Sequence[int]) -> None:
    if missing := [label for label in classes if label not in np.flatnonzero(statistics.rows)]:
        raise RequestError(f"No client that answered holds the classes {listed(missing)}. Ask more clients.")


def _without_highest(model: FederatedModel, parts: Architecture, turns: Iterable[Any], ratio: float) -> FederatedModel:
    """Each turn has a score for each channel of each convolution, in order."""
    layers = parts.convolutions
    gone = {layer.name: set(model.pruned.get(layer.name, ())) for layer in layers}
    places = [(layer, channel) for layer in layers for channel in range(layer.width)]
    for scores in turns:
        left = max(1, round(ratio * len(places))) if ratio else 0
        for at in np.argsort(-scores, kind="stable"):
            layer, channel = places[at]
            if left and channel not in gone[layer.name] and len(gone[layer.name]) < layer.width - 1:
                gone[layer.name].add(channel)
                left -= 1
    pruned = [Pruned(layer.name, tuple(sorted(gone[layer.name])), layer.arrays) for layer in layers if gone[layer.name]]
    return with_weights(with_record(model, pruned=pruned), weights_of(model))
