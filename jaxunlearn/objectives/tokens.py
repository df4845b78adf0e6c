"""Losses that make a language model forget token by token. A row is a token, whose probability is p.

Tokens may lie along any axes, such as [texts, positions]. Logits have the vocabulary as one more axis, the last.
"""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxunlearn.objectives.rows import alike, weighted_mean


def wga(log_likelihood: ArrayLike, *, beta: float = 1.0, weights: jax.Array | None = None) -> jax.Array:
    """Weighted gradient ascent (Wang et al., 2025): mean p^β · log p, with no gradient through p^β.

    A token pulls less the less likely it has become.

    >>> import math
    >>> from jaxunlearn.objectives import wga
    >>> round(float(wga([math.log(0.5)])), 4)  # 0.5 ln 0.5
    -0.3466

    Args:
        log_likelihood: log p, for each forget token.
        weights: A factor on each token's loss.
    """
    return satimp(log_likelihood, beta1=beta, beta2=0.0, weights=weights)


def satimp(
    log_likelihood: ArrayLike, *, beta1: float = 5.0, beta2: float = 1.0, weights: jax.Array | None = None
) -> jax.Array:
    """SatImp (Yang et al., 2025): mean p^β₁ (1 − p)^β₂ · log p, with no gradient through the first two factors.

    >>> import math
    >>> from jaxunlearn.objectives import satimp
    >>> round(float(satimp([math.log(0.5)], beta1=1.0)), 4)  # 0.25 ln 0.5
    -0.1733

    Args:
        log_likelihood: log p, for each forget token.
        weights: A factor on each token's loss.
    """
    log_p = _counted(log_likelihood, weights)
    fixed = jax.lax.stop_gradient(log_p)
    return weighted_mean(jnp.exp(beta1 * fixed) * jnp.abs(jnp.expm1(fixed)) ** beta2 * log_p, weights)


def jensun(log_likelihood: ArrayLike, *, weights: jax.Array | None = None) -> jax.Array:
    """JensUn's forget term (Singh et al., 2025): the mean Jensen-Shannon divergence from certainty in a given token.

    That is ln 2 + (p ln p − (1 + p) ln(1 + p)) / 2, in which the other tokens' probabilities cancel. The method's
    retain term is `jensen_shannon`.

    >>> from jaxunlearn.objectives import jensun
    >>> round(float(jensun([-100.0])), 4), round(float(jensun([0.0])), 4)
    (0.6931, 0.0)

    Args:
        log_likelihood: At each position of a forget text, log p of the token that should take its place. The paper
            repeats the tokens of "No idea".
        weights: A factor on each token's loss.
    """
    p = jnp.exp(log_p := _counted(log_likelihood, weights))
    return weighted_mean(math.log(2) + (p * log_p - (1 + p) * jnp.log1p(p)) / 2, weights)


def jensen_shannon(logits: ArrayLike, original: ArrayLike, *, weights: jax.Array | None = None) -> jax.Array:
    """The mean of (KL(p ‖ m) + KL(q ‖ m)) / 2, where m = (p + q) / 2. It is at most ln 2.

    >>> from jaxunlearn.objectives import jensen_shannon
    >>> round(float(jensen_shannon([[50.0, 0.0]], [[0.0, 50.0]])), 4)
    0.6931

    Args:
        logits, original: The logits of p and of q, the original model. No gradient reaches q.
        weights: A factor on each token's loss.
    """
    logits, original = alike(logits=logits, original=original)
    log_p, log_q = jax.nn.log_softmax(logits), jax.lax.stop_gradient(jax.nn.log_softmax(original))
    # The terms through m cancel in the gradient. Left in, their rounding would be all of it while p equals q.
    gap = jax.lax.stop_gradient(log_p - log_q)
    p_over_m = -jnp.log1p(jnp.expm1(-jnp.abs(gap)) / 2) + jnp.minimum(gap, 0)
    divergence = (jnp.exp(log_p) * p_over_m + jnp.exp(log_q) * (p_over_m - gap)).sum(-1) / 2
    return weighted_mean(divergence, weights)


def undial(
    logits: ArrayLike, original: ArrayLike, tokens: ArrayLike, *, beta: float = 10.0, weights: jax.Array | None = None
) -> jax.Array:
    """UNDIAL (Dong et al., 2025): the mean cross-entropy against softmax(original − β · onehot(token)).

    >>> from jaxunlearn.objectives import undial
    >>> round(float(undial([[0.0, 0.0]], [[3.0, 0.0]], [0])), 4)  # ln 2
    0.6931

    Args:
        logits, original: The model's logits for each forget token, and the original's, which no gradient reaches.
        tokens: The id of each forget token.
        weights: A factor on each token's loss.
    """
    logits, original = alike(logits=logits, original=original)
    return _cross_entropy(logits, jnp.where(_is_token(logits, tokens), original - beta, original), weights)


def ceu(logits: ArrayLike, tokens: ArrayLike, *, weights: jax.Array | None = None) -> jax.Array:
    """CE-U (Yang, 2025): the mean cross-entropy against the model's own distribution without the true token.

    No gradient flows through that target. Unlike ascent, it pulls hardest where the model is surest.

    >>> from jaxunlearn.objectives import ceu
    >>> round(float(ceu([[0.0, 0.0, 0.0]], [1])), 4)  # ln 3
    1.0986

    Args:
        logits, tokens: The logits for each forget token, and its id.
        weights: A factor on each token's loss.
    """
    logits = jnp.asarray(logits)
    return _cross_entropy(logits, jnp.where(_is_token(logits, tokens), -jnp.inf, logits), weights)


def pdu(logits: ArrayLike, *, weights: jax.Array | None = None) -> jax.Array:
    """The forget term of primal-dual unlearning (Entesari et al., 2025): mean (max logit − mean logit)².

    The method adds λ · (R − ε) for a retain loss R, and after each step sets λ to max(0, λ + η · (R − ε)).

    >>> from jaxunlearn.objectives import pdu
    >>> float(pdu([[5.0, 1.0, 0.0]]))
    9.0

    Args:
        logits: For each forget token.
        weights: A factor on each token's loss.
    """
    logits = jnp.asarray(logits)
    return weighted_mean(jnp.square(logits.max(-1) - logits.mean(-1)), weights)


def _counted(log_likelihood: ArrayLike, weights: jax.Array | None) -> jax.Array:
    """With 0 for a token of no weight, whose value might otherwise reach the gradient as a NaN."""
    if weights is None:
        return jnp.asarray(log_likelihood)
    weights, log_likelihood = alike(weights=weights, log_likelihood=log_likelihood)
    return jnp.where(weights != 0, log_likelihood, 0)


def _is_token(logits: jax.Array, tokens: ArrayLike) -> jax.Array:
    tokens, _ = alike(tokens=tokens, logits_without_their_last_axis=logits[..., 0])
    return jax.nn.one_hot(tokens, logits.shape[-1], dtype=bool)


def _cross_entropy(logits: jax.Array, target: jax.Array, weights: jax.Array | None) -> jax.Array:
    return weighted_mean(-(jax.lax.stop_gradient(jax.nn.softmax(target)) * jax.nn.log_softmax(logits)).sum(-1), weights)
