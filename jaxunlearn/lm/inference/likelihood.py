"""How likely a model finds each token of a batch, without ever holding all the logits."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxunlearn.core.data import batches
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.lm.transformer.config import Config
from jaxunlearn.lm.transformer.decoder import Decoder, filled, projected
from jaxunlearn.lm.transformer.tokens import likeliest

# Logits in one chunk. Each chunk adds a whole table to the gradient, so smaller ones would cost time.
_CHUNK_VALUES = 2**24


class TokenScores(NamedTuple):
    """Each is [rows, tokens - 1], and entry t is about token t + 1.

    Attributes:
        correct: Whether that token is the model's first choice.
        rank: 1, plus the number of tokens that the model finds likelier.
        mean, variance: Of log p under the model's own p; None unless asked for.
    """

    log_likelihood: Any
    correct: Any
    rank: Any
    mean: Any = None
    variance: Any = None


def token_scores(config: Config, params: PyTree, tokens: Any, moments: bool = False) -> TokenScores:
    """`tokens` is [rows, tokens], padded on the right with any ids. Padding's scores are finite and mean nothing."""
    network = filled(config, params)

    def score(chunk: Any) -> TokenScores:
        features, targets = chunk
        log_p = jax.nn.log_softmax(logits := network.logits(features))
        chosen = _selected(log_p, targets)
        scores = TokenScores(chosen, likeliest(logits) == targets, 1 + (log_p > chosen[:, None]).sum(-1))
        if not moments:
            return scores
        mean = (jnp.exp(log_p) * log_p).sum(-1)
        return scores._replace(mean=mean, variance=(jnp.exp(log_p) * (log_p - mean[:, None]) ** 2).sum(-1))

    scores, shape = jax.lax.map(score, _features_and_targets(network, tokens)), tokens[:, 1:].shape
    return jax.tree.map(lambda part: part.ravel()[: math.prod(shape)].reshape(shape), scores)


def weighted_sum(
    config: Config, params: PyTree, tokens: Any, weights: Any, *, teacher: PyTree = None, remat: bool = False
) -> jax.Array:
    """Σ weight · log-likelihood or, with a teacher's params, Σ weight · KL(teacher ‖ model). First derivatives only.

    As the weights are known, each chunk is differentiated while its logits are at hand, and none is computed twice.
    """
    network = filled(config, params)
    table, (features, targets) = network.table, _features_and_targets(network, tokens, remat)
    if teacher is not None:
        teacher = filled(config, jax.lax.stop_gradient(teacher))
        targets = _features_and_targets(teacher, tokens)[0]

    def term(table: jax.Array, features: jax.Array, weights: jax.Array, targets: jax.Array) -> jax.Array:
        log_p = jax.nn.log_softmax(projected(features, table, jnp.float32))
        if teacher is None:
            return weights @ _selected(log_p, targets)
        log_q = jax.nn.log_softmax(teacher.logits(targets))
        return weights @ optax.losses.kl_divergence_with_log_targets(log_p, log_q)

    def add(total: Any, chunk: Any) -> tuple[Any, jax.Array]:
        value, (of_table, of_features) = jax.value_and_grad(term, (0, 1))(jax.lax.stop_gradient(table), *chunk)
        return (total[0] + value, total[1] + of_table), of_features

    start = jnp.zeros((), jnp.float32), jnp.zeros(table.shape, jnp.float32)
    chunks = jax.lax.stop_gradient(features), _chunked(jnp.asarray(weights), config.vocabulary), targets
    (value, of_table), of_features = jax.lax.scan(add, start, chunks)
    return with_gradient((table, features), value, (of_table, of_features))


@jax.custom_jvp
def with_gradient(inputs: PyTree, value: jax.Array, gradient: PyTree) -> jax.Array:
    """`value`, as a function of `inputs` whose gradient is known."""
    return value


@with_gradient.defjvp
def _known_slope(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    _, value, gradient = primals
    return value, optax.tree.sum(optax.tree.mul(gradient, tangents[0]))


def _selected(log_p: jax.Array, targets: jax.Array) -> jax.Array:
    # A mask and not a gather, whose gradient would be scattered into a further array of this size.
    return jnp.where(jnp.arange(log_p.shape[1])[None] == targets[:, None], log_p, 0).sum(-1)


def _features_and_targets(network: Decoder, tokens: Any, remat: bool = False) -> tuple[jax.Array, jax.Array]:
    """In chunks of positions."""
    tokens, context, vocabulary = jnp.asarray(tokens), network.config.context, network.config.vocabulary
    if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or not len(tokens) or not 2 <= tokens.shape[1] <= context:
        raise InputError(
            f"tokens must be one or more rows of 2 to {context:,} integers, not {tokens.dtype} of shape {tokens.shape}."
        )
    features, targets = network.read(tokens[:, :-1], remat=remat)[0], jnp.clip(tokens[:, 1:], 0, vocabulary - 1)
    return _chunked(features, vocabulary), _chunked(targets, vocabulary)


def _chunked(part: jax.Array, vocabulary: int) -> jax.Array:
    """[rows, tokens, ...] as equal chunks of positions, padded with zeros."""
    count = part.shape[0] * part.shape[1]
    chunks = -(-count // max(_CHUNK_VALUES // vocabulary, 1))
    size = -(-count // chunks)
    return batches.pad(part.reshape(count, *part.shape[2:]), chunks * size).reshape(chunks, size, *part.shape[2:])
