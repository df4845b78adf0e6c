"""What a forgotten class's own output still says.

A class that is no longer predicted keeps its pattern in its output weights: its logit still picks out its rows, and a
few steps bring it back. In a retrain that logit is flat, about as low as the least likely of the other classes.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core import shards
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.models.layers import Network, network_of
from jaxunlearn.core.models.model import CHUNK_ROWS, Model
from jaxunlearn.core.models.scoring import scored_chunks
from jaxunlearn.core.ranks import placements
from jaxunlearn.deep.gradients import chunks, leaves_of
from jaxunlearn.deep.problem import Problem

# The AUC with which a class's logit, less the other classes' mean, may pick out its rows. Retrains are mostly under it.
_MOST_DETECTION = 0.8


def with_fresh_units(problem: Problem, model: Model) -> Model | None:
    """With new output weights for the forgotten classes; None unless one trainable layer gives the logits."""
    rows, remaining = problem.ordinary_rows, _remaining_classes(problem)
    network = network_of(model, problem.class_rows)
    if not network.layers or not len(remaining) or not len(rows):
        return None
    head, leaves = network.layers[-1], leaves_of(model)
    # Its columns are chosen by masks, since indexing would gather a sharded kernel.
    kernel = head.as_matrix(shards.fetched(leaves[head.leaf]))
    biases = [leaf for leaf in network.from_layer(head) if leaves[leaf].shape == (problem.class_count,)]
    if kernel.shape[1] != problem.class_count or not all(problem.trainable[leaf] for leaf in (head.leaf, *biases)):
        return None
    kept, gone = (np.isin(np.arange(problem.class_count), each) for each in (remaining, problem.removed_classes))
    centre, offsets = _on_host(kernel.mean(axis=1, where=kept)), {leaf: _on_host(leaves[leaf]) for leaf in biases}

    def with_units(weights: np.ndarray, offset: float) -> Model:
        matrix = shards.module_of(kernel).where(gone, (centre + weights)[:, None], kernel)
        new = {
            leaf: np.where(gone, bias[remaining].mean() + offset / len(biases), bias) for leaf, bias in offsets.items()
        }
        new[head.leaf] = head.as_kernel(matrix, leaves[head.leaf].shape)
        return problem.edited(model, [new.get(at, leaf) for at, leaf in enumerate(leaves)])

    # If another path leads to the logits, it still holds the classes.
    level = _logits(with_units(np.zeros(len(kernel)), 0.0), rows)
    if not np.abs(_relative(level, remaining)[:, problem.removed_classes]).max() <= 0.1 * level[:, remaining].std():
        return None
    features = _on_host(_features(model, next(chunks(model, rows, CHUNK_ROWS)).x)).astype(np.float64)
    logits = (_on_host(features @ kernel) + sum(offsets.values()))[:, remaining]
    depth = max(float((logits.mean(axis=1) - logits.min(axis=1)).mean()), 1.0)
    # Training without a class lowers its weights along the mean features. The bias makes up what that leaves.
    along = features @ (mean := features.mean(axis=0))
    slope = along.mean() / ((along**2).mean() or 1.0)
    result = with_units(-depth * slope * mean, -depth * (1 - slope * along.mean()))
    predicted = np.concatenate([_logits(result, each).argmax(axis=1) for each in (rows, problem.class_rows)])
    return None if np.isin(predicted, problem.removed_classes).any() else result


def picks_out_its_rows(problem: Problem, model: Model) -> bool:
    """Whether any forgotten class's logit still tells its rows from others."""
    if not len(remaining := _remaining_classes(problem)):
        return True
    own, others = (_relative(_logits(model, rows), remaining) for rows in (problem.class_rows, problem.ordinary_rows))
    labels = model.targets(problem.class_rows)
    aucs = [placements(own[labels == label, label], others[:, label]).mean() for label in np.unique(labels)]
    return bool(max(aucs) > _MOST_DETECTION)


def only_the_head_moved(problem: Problem, model: Model) -> bool:
    """Whether there are layers under the output layer, and all are as they were."""
    network = network_of(model, problem.class_rows)
    head = network.from_layer(network.layers[-1]) if network.layers else range(len(problem.trainable))
    pairs = enumerate(zip(*(jax.tree.leaves(each.params) for each in (problem.model, model)), strict=True))
    hidden = [pair for leaf, pair in pairs if leaf not in head]
    return bool(hidden) and all(shards.equal(*pair) for pair in hidden)


def _remaining_classes(problem: Problem) -> np.ndarray:
    after = problem.change.after
    present = np.arange(problem.class_count) if after.partial else problem.outputs_of(after.y)
    return np.setdiff1d(present, problem.removed_classes).astype(int)


def _logits(model: Model, rows: Dataset) -> np.ndarray:
    # By the program that the evaluation has compiled already.
    outputs = np.concatenate([outputs for outputs, _ in scored_chunks(model, rows)])
    return np.asarray(model.class_logits(outputs), np.float64)


def _on_host(small: jax.Array | np.ndarray) -> np.ndarray:
    return np.asarray(shards.readable(small))


def _relative(logits: np.ndarray, remaining: np.ndarray) -> np.ndarray:
    return logits - logits[:, remaining].mean(axis=1, keepdims=True)


@jax.jit
def _features(model: Model, x: Batch) -> jax.Array:
    network = Network.of(model, x)
    return network.layers[-1].rows(network.inputs(model, x)[-1].astype(jnp.float32))
