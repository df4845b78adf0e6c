"""How likely a model finds each token of a batch, without ever holding all the logits."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxunlearn.core.errors import InputError
from jaxunlearn.lm.decoder import filled
from jaxunlearn.lm.tokens import likeliest

if TYPE_CHECKING:
    from jaxunlearn.lm.model import LanguageModel

# Logits in one chunk. Each chunk adds a whole table to the gradient, so smaller ones would cost time.
_CHUNK_VALUES = 2**24


class TokenScores(NamedTuple):
    """Each is [rows, tokens - 1], and entry t is about token t + 1.

    Attributes:
        correct: Whether that token is the model's first choice.
        kl: KL(teacher ‖ model) of the two predictions; None without a teacher.
        mean, variance: Of log p under the model's own p; None unless asked for.
    """

    log_likelihood: Any
    correct: Any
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
    tokens = jnp.asarray(tokens)
    _check(model, tokens, teacher)
    inputs, targets = tokens[:, :-1], jnp.clip(tokens[:, 1:], 0, model.config.vocabulary - 1)
    network = filled(model.config, model.params)
    guide = None if teacher is None else filled(teacher.config, jax.lax.stop_gradient(teacher.params))

    def score(chunk: Any) -> TokenScores:
        features, wanted, guide_features = chunk
        logits = network.logits(features)
        log_p = _log_softmax(logits)
        # A mask and not a gather, whose gradient would be scattered into a further array of this size.
        chosen = jnp.where(jnp.arange(log_p.shape[1])[None] == wanted[:, None], log_p, 0).sum(-1)
        scores = TokenScores(chosen, likeliest(logits) == wanted)
        if guide is not None:
            log_q = _log_softmax(guide.logits(guide_features))
            scores = scores._replace(kl=(jnp.exp(log_q) * (log_q - log_p)).sum(-1))
        if moments:
            mean = (jnp.exp(log_p) * log_p).sum(-1)
            scores = scores._replace(mean=mean, variance=(jnp.exp(log_p) * (log_p - mean[:, None]) ** 2).sum(-1))
        return scores

    count = targets.size
    chunks = -(-count // max(_CHUNK_VALUES // model.config.vocabulary, 1))
    size = -(-count // chunks)

    def chunked(part: jax.Array) -> jax.Array:
        flat = part.reshape(count, *part.shape[2:])
        flat = jnp.pad(flat, [(0, chunks * size - count)] + [(0, 0)] * (flat.ndim - 1))
        return flat.reshape(chunks, size, *flat.shape[1:])

    parts = network.read(inputs, remat=remat)[0], targets, None if guide is None else guide.read(inputs)[0]
    policy = jax.checkpoint_policies.save_only_these_names("normaliser")
    scores = jax.lax.map(jax.checkpoint(score, prevent_cse=False, policy=policy), jax.tree.map(chunked, parts))
    return jax.tree.map(lambda part: part.ravel()[:count].reshape(targets.shape), scores)


def _log_softmax(logits: jax.Array) -> jax.Array:
    """Its two reductions are a number a row, so they are kept for the backward pass."""
    shifted = logits - checkpoint_name(jax.lax.stop_gradient(logits).max(-1, keepdims=True), "normaliser")
    return shifted - jnp.log(checkpoint_name(jnp.exp(shifted).sum(-1, keepdims=True), "normaliser"))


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
