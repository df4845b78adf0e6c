"""One update of a language model, in micro-batches. Every method shares this program.

A method's loss on the forget texts reaches it as a weight for each token: the loss's slope in that token's
log-likelihood. So a loss over whole texts needs no text to fit in one micro-batch, or in one window.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxunlearn.core.models.model import PyTree
from jaxunlearn.lm.inference.likelihood import weighted_sum, with_gradient
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.transformer.tokens import packed


class Shape(NamedTuple):
    """Fixed for a request, so that it compiles once however many texts are resting."""

    batches: int
    rows: int
    length: int


class MicroBatches(NamedTuple):
    """
    Attributes:
        weights: For each token after the first.
        count: How many of the micro-batches hold anything. A loop skips the rest.
    """

    tokens: Any
    weights: Any
    count: Any

    @classmethod
    def of(cls, pieces: Sequence[Text], weights: Sequence[np.ndarray], shape: Shape) -> Self:
        """`weights` has a value for each target of each piece."""
        count = shape.batches * shape.rows
        aligned = [np.pad(values, (piece.start - 1, 0)) for piece, values in zip(pieces, weights, strict=True)]
        return cls(
            packed([piece.tokens for piece in pieces], count, shape.length).reshape(shape),
            packed(aligned, count, shape.length - 1, np.float32).reshape(shape.batches, shape.rows, -1),
            np.int32(-(-len(pieces) // shape.rows)),
        )


class Batch(NamedTuple):
    forget: MicroBatches
    retain: MicroBatches | None = None
    teacher: PyTree = None


@dataclasses.dataclass(frozen=True)
class Objective:
    """Σ weight · log-likelihood over the forget tokens, plus the same or, with a teacher, KL over the retain ones."""

    remat: bool

    def __call__(self, model: Any, rows: Any, key: jax.Array, batch: Batch) -> tuple[jax.Array, PyTree]:
        loss = partial(weighted_sum, model.config, remat=self.remat)
        terms = [(loss, batch.forget)]
        if batch.retain is not None:
            terms.append((partial(loss, teacher=batch.teacher), batch.retain))
        value, gradient = accumulated(terms, jax.lax.stop_gradient(model.params))
        return with_gradient(model.params, value, gradient), model.state


def accumulated(terms: Sequence[tuple[Callable[..., jax.Array], MicroBatches]], params: PyTree) -> tuple[Any, PyTree]:
    """The sum and its gradient. Each micro-batch is differentiated at once, so only its activations are ever held."""

    def add(loss: Callable[..., jax.Array], batch: MicroBatches, at: Any, total: Any) -> Any:
        return optax.tree.add(total, jax.value_and_grad(loss)(params, batch.tokens[at], batch.weights[at]))

    total = optax.tree.zeros_like((0.0, params), jnp.float32)
    if len(terms[0][1].tokens) == 1:
        # Outside a loop XLA drops the zeros, which are as large as the weights.
        total, terms = add(*terms[0], 0, total), terms[1:]
    for loss, batch in terms:
        total = jax.lax.fori_loop(0, batch.count, partial(add, loss, batch), total)
    return total
