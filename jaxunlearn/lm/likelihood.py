"""How likely a model finds each token of a batch, without ever holding all the logits."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxunlearn.core.data import batches
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.lm.transformer.decoder import filled, projected
from jaxunlearn.lm.transformer.tokens import likeliest

if TYPE_CHECKING:
    from jaxunlearn.lm.model import LanguageModel

# Logits in one chunk. Each chunk adds a whole table to the gradient, so smaller ones would cost time.
_CHUNK_VALUES = 2**24


class TokenScores(NamedTuple):
    """Each is [rows, tokens - 1], and entry t is about token t + 1.

    Attributes:
        correct: Whether that token is the model's first choice.
        rank: 1, plus the number of tokens that the model finds likelier.
        kl: KL(teacher ‖ model) of the two predictions; None without a teacher.
        mean, variance: Of log p under the model's own p; None unless asked for.
    """

    log_likelihood: Any
    correct: Any
    rank: Any
    kl: Any = None
    mean: Any = None
    variance: Any = None


def token_scores(
    model: "LanguageModel",
    tokens: Any,
    *,
    teacher: "LanguageModel | None" = None,
    moments: bool = False,
    remat: bool = False,
) -> TokenScores:
    """Pure, and differentiable in `model.params`. The backward pass computes each chunk's logits again.

    Args:
        tokens: [rows, tokens], padded on the right with any ids. The scores of padding are finite and mean nothing.
        remat: Keep only each block's input for the backward pass, at the price of a second forward one.
    """
    head, table, chunks = _prepared(model, tokens, teacher, remat)
    score = jax.checkpoint(partial(head, table, moments=moments), prevent_cse=False)
    shape = len(tokens), tokens.shape[1] - 1
    return jax.tree.map(lambda part: part.ravel()[: math.prod(shape)].reshape(shape), jax.lax.map(score, chunks))


def weighted_sum(
    model: "LanguageModel", tokens: Any, weights: Any, *, teacher: "LanguageModel | None" = None, remat: bool = False
) -> jax.Array:
    """Σ weight · log-likelihood or, with a teacher, Σ weight · KL. It has first derivatives only.

    As the weights are known, each chunk is differentiated while its logits are at hand, and none is computed twice.
    """
    head, table, (features, *others) = _prepared(model, tokens, teacher, remat)

    def term(table: jax.Array, features: jax.Array, weights: jax.Array, *others: Any) -> jax.Array:
        scores = head(table, (features, *others))
        return weights @ (scores.log_likelihood if teacher is None else scores.kl)

    def add(total: Any, chunk: Any) -> tuple[Any, jax.Array]:
        value, (of_table, of_features) = jax.value_and_grad(term, (0, 1))(jax.lax.stop_gradient(table), *chunk)
        return (total[0] + value, total[1] + of_table), of_features

    start = jnp.zeros((), jnp.float32), jnp.zeros(table.shape, jnp.float32)
    chunks = jax.lax.stop_gradient(features), _chunked(jnp.asarray(weights), model.config.vocabulary), *others
    (value, of_table), of_features = jax.lax.scan(add, start, chunks)
    return with_gradient((table, features), value, (of_table, of_features))


@jax.custom_jvp
def with_gradient(inputs: PyTree, value: jax.Array, gradient: PyTree) -> jax.Array:
    """`value`, as a function of `inputs` whose gradient is known."""
    return value


@with_gradient.defjvp
def _known_slope(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    (_, value, gradient), moved = primals, tangents[0]
    pairs = zip(jax.tree.leaves(gradient), jax.tree.leaves(moved), strict=True)
    return value, sum((slope * change).sum() for slope, change in pairs)


def _prepared(
    model: "LanguageModel", tokens: Any, teacher: "LanguageModel | None", remat: bool
) -> tuple[Callable[..., TokenScores], jax.Array, tuple[Any, ...]]:
    """`head(table, chunk)`, the output layer's table, and the chunks of (features, targets, the teacher's features)."""
    tokens = jnp.asarray(tokens)
    _check(model, tokens, teacher)
    inputs, targets = tokens[:, :-1], jnp.clip(tokens[:, 1:], 0, model.config.vocabulary - 1)
    network = filled(model.config, model.params)
    guide = None if teacher is None else filled(teacher.config, jax.lax.stop_gradient(teacher.params))

    def head(table: jax.Array, chunk: Any, moments: bool = False) -> TokenScores:
        features, wanted, guide_features = chunk
        logits = projected(features, table, jnp.float32)
        log_p = jax.nn.log_softmax(logits)
        # A mask and not a gather, whose gradient would be scattered into a further array of this size.
        chosen = jnp.where(jnp.arange(log_p.shape[1])[None] == wanted[:, None], log_p, 0).sum(-1)
        scores = TokenScores(chosen, likeliest(logits) == wanted, 1 + (log_p > chosen[:, None]).sum(-1))
        if guide is not None:
            log_q = jax.nn.log_softmax(guide.logits(guide_features))
            scores = scores._replace(kl=(jnp.exp(log_q) * (log_q - log_p)).sum(-1))
        if moments:
            mean = (jnp.exp(log_p) * log_p).sum(-1)
            scores = scores._replace(mean=mean, variance=(jnp.exp(log_p) * (log_p - mean[:, None]) ** 2).sum(-1))
        return scores

    parts = network.read(inputs, remat=remat)[0], targets, None if guide is None else guide.read(inputs)[0]
    return head, network.table, jax.tree.map(partial(_chunked, vocabulary=model.config.vocabulary), parts)


def _chunked(part: jax.Array, vocabulary: int) -> jax.Array:
    """[rows, tokens, ...] as equal chunks of positions, padded with zeros."""
    count = part.shape[0] * part.shape[1]
    chunks = -(-count // max(_CHUNK_VALUES // vocabulary, 1))
    size = -(-count // chunks)
    return batches.pad(part.reshape(count, *part.shape[2:]), chunks * size).reshape(chunks, size, *part.shape[2:])


def _check(model: "LanguageModel", tokens: jax.Array, teacher: "LanguageModel | None") -> None:
    context = min(model.config.context, (teacher or model).config.context)
    if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or not len(tokens) or not 2 <= tokens.shape[1] <= context:
        raise InputError(
            f"tokens must be one or more rows of 2 to {context:,} integers, not {tokens.dtype} of shape {tokens.shape}."
        )
    if teacher is not None and teacher.config.vocabulary != model.config.vocabulary:
        raise InputError(
            f"The teacher has {teacher.config.vocabulary:,} tokens and the model {model.config.vocabulary:,}. "
            "Use a teacher with the same tokenizer."
        )
