"""One update of a language model, in micro-batches. Every method shares this program.

A method's loss on the forget texts reaches it as a weight for each token: the loss's slope in that token's
log-likelihood. So a loss over whole texts needs no text to fit in one micro-batch, or in one window.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.models.model import PyTree
from jaxunlearn.lm.likelihood import weighted_sum, with_gradient
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.texts import Text, packed

Anchor: TypeAlias = Literal["kl", "loss"]


class Shape(NamedTuple):
    """Fixed for a run, so that it compiles once however many texts are resting."""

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
        tokens = packed(pieces, shape.batches * shape.rows, shape.length)
        spread = np.zeros((len(tokens), shape.length - 1), np.float32)
        for row, (own, start), values in zip(spread, pieces, weights, strict=False):
            row[start - 1 : len(own) - 1] = values
        grouped = (part.reshape(shape.batches, shape.rows, -1) for part in (tokens, spread))
        return cls(next(grouped), next(grouped), np.int32(-(-len(pieces) // shape.rows)))


class Work(NamedTuple):
    forget: MicroBatches
    retain: MicroBatches | None = None
    original: LanguageModel | None = None


@dataclasses.dataclass(frozen=True)
class Objective:
    """Σ weight · log-likelihood over the forget tokens, plus Σ weight · (KL or loss) over the retain tokens."""

    anchor: Anchor | None
    remat: bool

    def __call__(self, model: Any, rows: Any, key: jax.Array, work: Work) -> tuple[jax.Array, PyTree]:
        def forget(params: PyTree, tokens: jax.Array, weights: jax.Array) -> jax.Array:
            return weighted_sum(model.replace(params=params), tokens, weights, remat=self.remat)

        def retain(params: PyTree, tokens: jax.Array, weights: jax.Array) -> jax.Array:
            signed = weights if self.anchor == "kl" else -weights
            return weighted_sum(model.replace(params=params), tokens, signed, teacher=work.original, remat=self.remat)

        terms = [(forget, work.forget), *([] if work.retain is None else [(retain, work.retain)])]
        value, gradient = accumulated(terms, jax.lax.stop_gradient(model.params))
        return with_gradient(model.params, value, gradient), model.state


def accumulated(terms: Sequence[tuple[Callable[..., jax.Array], MicroBatches]], params: PyTree) -> tuple[Any, PyTree]:
    """The sum and its gradient. Each micro-batch is differentiated at once, so only its activations are ever held."""

    def add(loss: Callable[..., jax.Array], work: MicroBatches, at: Any, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, jax.value_and_grad(loss)(params, work.tokens[at], work.weights[at]))

    total = jax.tree.map(lambda leaf: jnp.zeros(jnp.shape(leaf), jnp.float32), (0.0, params))
    if len(terms[0][1].tokens) == 1:
        # Outside a loop XLA drops the zeros, which are as large as the weights.
        total, terms = add(*terms[0], 0, total), terms[1:]
    for loss, work in terms:
        total = jax.lax.fori_loop(0, work.count, partial(add, loss, work), total)
    return total
