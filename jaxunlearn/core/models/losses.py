"""A model's loss, one value a row, and how it reads the model's outputs."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models import tasks

Loss: TypeAlias = Callable[[Any, Any], jax.Array]


def cross_entropy(outputs: jax.Array, labels: jax.Array) -> jax.Array:
    """Softmax cross-entropy for integer labels, one value a row, in at least float32. One logit is a sigmoid's."""
    if is_single(outputs.shape[1:]) and labels.ndim:
        outputs, labels = paired(outputs), labels.reshape(-1)
    log_probabilities = jax.nn.log_softmax(outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32)))
    return -jnp.take_along_axis(log_probabilities, labels[..., None], axis=-1)[..., 0]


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


def task_of(loss: Loss, shape: tuple[int, ...]) -> tasks.Task | None:
    """For outputs of this shape, which is empty unless they are one array."""
    if not shape:
        return None
    if loss is cross_entropy:
        return "signs" if is_single(shape[1:]) else "classes"
    return _inferred(loss, shape[1:])


@lru_cache(64)
def _inferred(loss: Loss, row_shape: tuple[int, ...]) -> tasks.Task | None:
    with jax.ensure_compile_time_eval():  # `predict` may be called inside the user's jit
        return tasks.infer(partial(row_losses, loss), row_shape)
