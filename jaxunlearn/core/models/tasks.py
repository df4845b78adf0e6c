"""What a model's outputs stand for. Their shape cannot say, so it is read off the outputs that the loss rewards."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

# The last axis holds a logit for each class; each output is the logit of a yes or no; each estimates its target.
Task: TypeAlias = Literal["classes", "signs", "values"]
# From rows of outputs and of targets to a loss for each.
Losses: TypeAlias = Callable[[np.ndarray, np.ndarray], Any]
_Shape: TypeAlias = tuple[int, ...]

_ROUNDING = 1e-5


def infer(losses: Losses, shape: _Shape) -> Task | None:
    """The task that the loss sets for outputs of this shape a row; None if it is none of them."""
    for task, test in _tests(shape):
        # Under the integers too, since a loss may index with its targets.
        for dtype in (np.float32, np.int32):
            try:
                if test(partial(_table, losses, dtype)):
                    return task
                break
            except Exception:  # the loss does not take such targets, and may say so in any way
                continue
    return None


def _tests(shape: _Shape) -> Iterator[tuple[Task, Callable[[Any], bool]]]:
    several = bool(shape) and shape[-1] > 1
    # A single output may come with or without an axis of its own, and so may its target.
    for targets in [shape] if several else [shape, shape[:-1] if shape else (1,)]:
        yield "values", partial(_rewards_values, shape, targets)
        yield "signs", partial(_rewards_signs, shape, targets)
    if several:
        for targets in (shape[:-1], (*shape[:-1], 1)):
            yield "classes", partial(_rewards_labels, shape, targets)
        yield "classes", partial(_rewards_one_hot, shape)


def _table(losses: Losses, dtype: type, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The loss of each of the outputs, with a row for each of the targets."""
    each_output, each_target = np.concatenate([outputs] * len(targets)), targets.repeat(len(outputs), 0)
    with warnings.catch_warnings(action="ignore"):  # they would be about targets that the user never passed
        values = losses(each_output.astype(np.float32), each_target.astype(dtype))
    return np.asarray(values, np.float64).reshape(len(targets), len(outputs))


def _filled(values: Any, shape: _Shape) -> np.ndarray:
    return np.stack([np.broadcast_to(value, shape) for value in values])


def _rewards_values(shape: _Shape, targets: _Shape, table: Any) -> bool:
    # At 3, which is neither a label nor a probability.
    ((under, less, right, more, over),) = table(_filled([0.03, 2.5, 3, 3.5, 300], shape), _filled([3], targets))
    return bool(right <= less and right <= more and right + _ROUNDING * abs(right) < np.minimum(under, over))


def _rewards_signs(shape: _Shape, targets: _Shape, table: Any) -> bool:
    # Past 0 and 1 on either side, where a loss on probabilities is flat or undefined.
    no, yes = table(_filled([-1.5, -0.5, 0.5, 1.5], shape), _filled([0, 1], targets))
    return all(wrong > close > right >= sure for wrong, close, right, sure in (no[::-1], yes))


def _peaks(shape: _Shape, rest: float = 0.1) -> tuple[np.ndarray, np.ndarray]:
    """A few labels, and outputs that name each: valid as logits and as probabilities."""
    labels = np.unique([0, 1, shape[-1] - 1])
    return labels, _filled(np.where(labels[:, None] == np.arange(shape[-1]), 0.9, rest / (shape[-1] - 1)), shape)


def _favours_diagonal(losses: np.ndarray) -> bool:
    # Not for every label, since one may have no weight.
    gains, rounding = losses - np.diag(losses)[:, None], _ROUNDING * np.abs(losses).max()
    return bool((gains >= -rounding).all() and (gains > rounding).any())


def _rewards_labels(shape: _Shape, targets: _Shape, table: Any) -> bool:
    labels, peaks = _peaks(shape)
    return _favours_diagonal(table(peaks, _filled(labels, targets)))


def _rewards_one_hot(shape: _Shape, table: Any) -> bool:
    """A multi-label loss also rewards the label's output. But a softmax ignores a shift, and a likelihood the rest."""
    peaks = _peaks(shape)[1]
    plain, shifted, thinned = (table(each, peaks > 0.5) for each in (peaks, peaks + 1, _peaks(shape, 0.01)[1]))
    exclusive = np.allclose(plain, shifted, 1e-4, 0) or np.allclose(np.diag(plain), np.diag(thinned), 1e-6, 0)
    return _favours_diagonal(plain) and exclusive
