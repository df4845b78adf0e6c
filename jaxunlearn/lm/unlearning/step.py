"""One update of a language model, in micro-batches. Every method shares this program.

A method's loss on the forget texts reaches it as a weight for each token: the loss's slope in that token's
log-likelihood. So a loss over whole texts needs no text to fit in one micro-batch, or in one window.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxunlearn.core.data import batches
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
        aligned = [np.bincount(piece.places - 1, values) for piece, values in zip(pieces, weights, strict=True)]
        rows = packed([piece.tokens for piece in pieces], shape.length), packed(aligned, shape.length - 1, np.float32)
        tokens, factors = (part.reshape(*shape[:2], -1) for part in batches.pad(rows, shape.batches * shape.rows))
        return cls(tokens, factors, np.int32(-(-len(pieces) // shape.rows)))


@dataclasses.dataclass(frozen=True)
class Objective:
    """Σ weight · log-likelihood over the forget tokens, plus the same or, with a teacher, KL over the retain ones.

    Each micro-batch is differentiated at once, so only its activations are ever held.
    """

    remat: bool

    def __call__(self, model: Any, rows: Any, key: jax.Array, given: Any) -> tuple[jax.Array, PyTree]:
        (forget, retain, teacher), params = given, jax.lax.stop_gradient(model.params)

        def add(batch: MicroBatches, teacher: PyTree, at: Any, total: Any) -> Any:
            def loss(params: PyTree) -> jax.Array:
                own, reference = model.replace(params=params), teacher and model.replace(params=teacher)
                return weighted_sum(own, batch.tokens[at], batch.weights[at], teacher=reference, remat=self.remat)

            return optax.tree.add(total, jax.value_and_grad(loss)(params))

        zeros, push = partial(optax.tree.zeros_like, (0.0, params), jnp.float32), partial(add, forget, None)
        if len(forget.tokens) > 1:
            total = jax.lax.fori_loop(0, forget.count, push, zeros())
        else:
            # Outside a loop XLA drops the zeros, which are as large as the weights. The branch makes the optimiser wait
            # for the whole gradient, or XLA would copy each weight so that it could be updated while still being read.
            total = jax.lax.cond(forget.count > 0, lambda: push(0, zeros()), zeros)
        if retain is not None:
            total = jax.lax.fori_loop(0, retain.count, partial(add, retain, teacher), total)
        return with_gradient(model.params, *total), model.state
