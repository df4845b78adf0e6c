"""How likely a model finds each token of a batch, without ever holding all the logits."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxunlearn.core.data import batches
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.lm.inference.packing import Packed
from jaxunlearn.lm.transformer.decoder import Decoder, Transformer
from jaxunlearn.lm.transformer.tokens import likeliest
from jaxunlearn.nets.linear import projected_columns

# Logits in one chunk.
_CHUNK_VALUES = 2**24
# Each chunk adds a whole table to the gradient, so a micro-batch of the default size should need only one.
_GRADIENT_CHUNK_VALUES = 2**26
# Scored tokens at a time. On a CPU, these are enough to pay for reading the table.
_CPU_CHUNK = 64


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


def token_scores(model: Transformer, tokens: Any, moments: bool = False) -> TokenScores:
    """`tokens` is [rows, tokens], padded on the right with any ids. Padding's scores are finite and mean nothing."""
    network = model.decoder()
    return _scores(network, _features_and_targets(network, tokens, _CHUNK_VALUES), tokens[:, 1:].shape, moments)


def scores_after(network: Decoder, features: jax.Array, targets: jax.Array) -> TokenScores:
    """Of each of `targets`, [rows, tokens], as the token after the one that has these features."""
    most = _CHUNK_VALUES // network.config.vocabulary
    return _scores(network, (_chunked(features, most), _chunked(targets, most)), targets.shape, moments=False)


def _scores(network: Decoder, chunks: Any, shape: tuple[int, ...], moments: bool) -> TokenScores:
    def score(chunk: Any) -> TokenScores:
        features, targets = chunk
        log_p = log_softmax(logits := logit_columns(network, features, network.table))
        rank = 1 + (logits > selected(logits, targets)[None]).sum(0)
        scores = TokenScores(selected(log_p, targets), likeliest(logits.T) == targets, rank)
        if not moments:
            return scores
        mean = (jnp.exp(log_p) * log_p).sum(0)
        return scores._replace(mean=mean, variance=(jnp.exp(log_p) * (log_p - mean[None]) ** 2).sum(0))

    scores = jax.lax.map(score, chunks)
    return jax.tree.map(lambda part: part.ravel()[: math.prod(shape)].reshape(shape), scores)


def packed_sum(model: Transformer, batch: Packed, *, remat: bool = False) -> jax.Array:
    """Σ weight · log-likelihood, with logits only for the tokens that have a weight. First derivatives only."""
    network = model.decoder()
    features = network.read(batch.tokens, positions=batch.positions, ends=batch.ends, remat=remat)[0]
    most = _CPU_CHUNK if jax.default_backend() == "cpu" else _GRADIENT_CHUNK_VALUES // model.config.vocabulary
    size = min(max(most, 1), batch.weights.size)
    order = jnp.argsort(batch.weights.ravel() == 0)
    features, weights, targets = (
        batches.pad(part.reshape(len(order), *part.shape[2:])[order], -(-len(order) // size) * size)
        for part in (features, batch.weights, batch.targets)
    )
    table, fixed = jax.lax.stop_gradient((network.table, features))

    def add(at: jax.Array, total: Any) -> Any:
        own, factors, wanted = (jax.lax.dynamic_slice_in_dim(a, at * size, size) for a in (fixed, weights, targets))
        logits, pull = jax.vjp(partial(logit_columns, network), own, table)
        log_p = log_softmax(logits)
        slopes = jax.nn.one_hot(wanted, len(logits), dtype=jnp.float32, axis=0) - jnp.exp(log_p)
        of_own, of_table = pull(factors[None] * slopes)
        of_features = jax.lax.dynamic_update_slice_in_dim(total[2], of_own, at * size, 0)
        return total[0] + (factors * selected(log_p, wanted)).sum(), total[1] + of_table, of_features

    start = jnp.zeros((), jnp.float32), jnp.zeros(table.shape, jnp.float32), jnp.zeros_like(fixed)
    value, *gradient = jax.lax.fori_loop(0, -(-jnp.count_nonzero(weights) // size), add, start)
    return with_gradient([network.table, features], value, gradient)


def logit_columns(network: Decoder, features: jax.Array, table: jax.Array) -> jax.Array:
    """A column for each position."""
    return network.capped(projected_columns(features, table, jnp.float32))


def log_softmax(logits: jax.Array) -> jax.Array:
    """Of each column. A CPU reduces columns several times faster than rows of this length."""
    peak = logits.max(0, keepdims=True)
    total = jnp.exp(logits - peak).sum(0, keepdims=True)
    # Without the barrier, XLA would share the two subtractions, and write their result out.
    return logits - jax.lax.optimization_barrier(peak) - jnp.log(total)


@jax.custom_jvp
def with_gradient(inputs: PyTree, value: jax.Array, gradient: PyTree) -> jax.Array:
    """`value`, as a function of `inputs` whose gradient is known."""
    return value


@with_gradient.defjvp
def _known_slope(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    _, value, gradient = primals
    return value, optax.tree.sum(optax.tree.mul(gradient, tangents[0]))


def selected(columns: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.take_along_axis(columns, targets[None], 0, mode="clip")[0]


def _features_and_targets(network: Decoder, tokens: Any, values: int) -> tuple[Any, Any]:
    """In chunks of positions that have at most this many logits."""
    tokens, context, vocabulary = jnp.asarray(tokens), network.config.steady_context, network.config.vocabulary
    if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or not len(tokens) or not 2 <= tokens.shape[1] <= context:
        raise InputError(
            f"tokens must be one or more rows of 2 to {context:,} integers, not {tokens.dtype} of shape {tokens.shape}."
        )
    features, targets = network.read(tokens[:, :-1])[0], jnp.clip(tokens[:, 1:], 0, vocabulary - 1)
    return _chunked(features, values // vocabulary), _chunked(targets, values // vocabulary)


def _chunked(part: jax.Array, most: int) -> jax.Array:
    """[rows, tokens, ...] as equal chunks of positions, padded with zeros."""
    count = part.shape[0] * part.shape[1]
    chunks = -(-count // max(most, 1))
    size = -(-count // chunks)
    return batches.pad(part.reshape(count, *part.shape[2:]), chunks * size).reshape(chunks, size, *part.shape[2:])
