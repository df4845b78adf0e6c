"""A model's loss, one value a row, and how it reads the model's outputs."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.models import tasks

Loss: TypeAlias = Callable[[Any, Any], jax.Array]


def cross_entropy(outputs: jax.Array, labels: jax.Array) -> jax.Array:
    """Softmax cross-entropy for integer labels, one value a row, in at least float32. One logit is a sigmoid's."""
    if is_single(outputs.shape[1:]) and labels.ndim:
        outputs, labels = paired(outputs), labels.reshape(-1)
    log_probabilities = jax.nn.log_softmax(outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32)))
    if jax.default_backend() == "cpu":
        return -jnp.take_along_axis(log_probabilities, labels[..., None], axis=-1)[..., 0]
    # A gather's gradient is a scatter, which a GPU under XLA's deterministic flags runs one element at a time.
    classes = jax.lax.broadcasted_iota(jnp.int32, log_probabilities.shape, log_probabilities.ndim - 1)
    known = jnp.arange(outputs.shape[-1]).at[labels].get(mode="fill", fill_value=-1)
    return jnp.where(known < 0, jnp.nan, -jnp.where(classes == known[..., None], log_probabilities, 0).sum(-1))


def checked_labels(y: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The labels as `cross_entropy` takes them, for outputs of that shape."""
    single = bool(shape) and is_single(shape[1:])
    if not shape or not (is_single(y.shape[1:]) if single else y.shape[1:] == shape[1:-1]):
        raise InputError(
            f"Cross-entropy needs one integer label for each vector of logits, but a row has labels of shape "
            f"{y.shape[1:]} and outputs of shape {shape[1:]}. For a multi-label model, one-hot labels or a "
            "regression, give the model another loss=."
        )
    classes = 2 if single else shape[-1]
    # An index out of range would be clamped or wrapped on the device, in silence.
    if len(unknown := np.setdiff1d(y, np.arange(classes)) if y.dtype.kind != "U" else np.unique(y)):
        remedy = " For a regression, give the model another loss=." if single else ""
        raise InputError(
            f"Cross-entropy on {'one output' if single else f'{classes} outputs'} needs labels 0 to {classes - 1}: "
            f"{listed(unknown)}.{remedy}"
        )
    return (y.ravel() if single else y).astype(np.int32)


@partial(jax.jit, static_argnums=0)
def row_losses(loss: Loss, outputs: Any, targets: Any) -> jax.Array:
    def one(output: Any, target: Any) -> jax.Array:
        # A batch of one, so that neither other rows nor the padding can reach this row's value.
        value = jnp.asarray(loss(*jax.tree.map(lambda part: part[None], (output, target))))
        if value.shape != (1,):
            raise InputError(
                f"loss(outputs, y) must give one value a row, but for one row it gave shape {value.shape}, not (1,). "
                "Reduce over every axis except the first."
            )
        return value[0].astype(jnp.promote_types(value.dtype, jnp.float32))

    return jax.vmap(one)(outputs, targets)


def is_single(row_shape: tuple[int, ...]) -> bool:
    return row_shape in ((), (1,))


def paired(logits: Any) -> Any:
    """A row [0, z] for each logit z, whose softmax is the sigmoid."""
    xp = jnp if isinstance(logits, jax.Array) else np
    return xp.stack([xp.zeros_like(logits.ravel()), logits.ravel()], axis=1)


def softmax(logits: Any) -> Any:
    if batches.is_traced(logits):
        return jax.nn.softmax(logits.astype(jnp.promote_types(logits.dtype, jnp.float32)))
    # In NumPy, which keeps float64 and compiles nothing for each new row count.
    logits = np.asarray(logits, np.float64 if logits.dtype == np.float64 else np.float32)
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def task_of(loss: Loss, outputs: Any) -> tasks.Task | None:
    """What such outputs stand for; None if that is unknown, or they are not one array."""
    if not (shape := getattr(outputs, "shape", ())):
        return None
    if loss is cross_entropy:
        return "signs" if is_single(shape[1:]) else "classes"
    return _inferred(loss, shape[1:])


def correct_rows(loss: Loss, outputs: Any, targets: np.ndarray) -> np.ndarray | None:
    """Whether each row is right, from its outputs and its `targets`; None for a regression or an unknown task.

    A multi-label row is right if all its labels are. A row with a NaN is wrong.
    """
    if not has_answers(loss, outputs, targets):
        return None
    rows = len(targets), math.prod(outputs.shape[1:])
    logits = np.asarray(outputs, np.float64).reshape(rows)
    if task_of(loss, outputs) == "signs":
        right = ((logits > 0) == (targets.reshape(rows) > 0.5)).all(axis=1)
    else:
        right = logits.argmax(axis=1) == (targets.argmax(axis=1) if targets.shape == rows else targets.ravel())
    return right & ~np.isnan(logits).any(axis=1)


def has_answers(loss: Loss, outputs: Any, targets: np.ndarray) -> bool:
    """Whether the outputs are logits, with a label or a like array for each row."""
    if not hasattr(targets, "shape"):
        return False
    if (task := task_of(loss, outputs)) == "signs":
        return math.prod(targets.shape[1:]) == math.prod(outputs.shape[1:])
    return task == "classes" and outputs.ndim == 2 and targets.shape[1:] in ((), (1,), outputs.shape[1:])


@lru_cache(64)
def _inferred(loss: Loss, row_shape: tuple[int, ...]) -> tasks.Task | None:
    with jax.ensure_compile_time_eval():  # `predict` may be called inside the user's jit
        return tasks.infer(partial(row_losses, loss), row_shape)
