"""Losses that make a language model forget. A row is a text, and ℓ is its log-likelihood summed over its n tokens."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxunlearn.objectives.rows import alike, weighted_mean


def grad_diff(
    log_likelihood: ArrayLike,
    tokens: ArrayLike,
    retain_loss: ArrayLike = 0.0,
    *,
    retain_weight: float = 1.0,
    weights: jax.Array | None = None,
) -> jax.Array:
    """Gradient difference (Liu et al., 2022): Σℓ / Σn + retain_weight · retain_loss.

    Without a retain loss, it is the gradient ascent of Jang et al. (2023).

    >>> from jaxunlearn.objectives import grad_diff
    >>> float(grad_diff([-2.0, -10.0], [1, 5], retain_loss=0.5))
    -1.5

    Args:
        log_likelihood, tokens: ℓ and n, for each forget text.
        retain_loss: A scalar, such as the mean loss per token of the retain texts, or their KL from the original.
        weights: A factor on each text's ℓ and n.
    """
    total, count = (weighted_mean(part, weights) for part in alike(log_likelihood=log_likelihood, tokens=tokens))
    return total / jnp.where(count == 0, 1, count) + retain_weight * jnp.asarray(retain_loss)


def npo(
    log_likelihood: ArrayLike, original: ArrayLike, *, beta: float = 0.1, weights: jax.Array | None = None
) -> jax.Array:
    """Negative preference optimisation (Zhang et al., 2024): (2/β) · mean softplus(β (ℓ − ℓ₀)).

    Unlike gradient ascent it is bounded below, so a text stops pulling once it is some 1/β nats less likely.

    >>> from jaxunlearn.objectives import npo
    >>> round(float(npo([-3.0, -8.0], [-3.0, -8.0], beta=2.0)), 4)  # ln 2
    0.6931

    Args:
        log_likelihood, original: ℓ for each forget text, and ℓ₀, the original model's. No gradient reaches ℓ₀.
        weights: A factor on each text's loss.
    """
    log_likelihood, original = alike(log_likelihood=log_likelihood, original=original)
    log_ratio = log_likelihood - jax.lax.stop_gradient(original)
    return 2 / beta * weighted_mean(jax.nn.softplus(beta * log_ratio), weights)


def simnpo(
    log_likelihood: ArrayLike,
    tokens: ArrayLike,
    *,
    beta: float = 4.5,
    margin: float = 0.0,
    weights: jax.Array | None = None,
) -> jax.Array:
    """SimNPO (Fan et al., 2024), which needs no original model: (2/β) · mean softplus(β (ℓ/n + margin)).

    >>> from jaxunlearn.objectives import simnpo
    >>> round(float(simnpo([-3.0, -12.0], [1, 4], beta=2.0, margin=3.0)), 4)  # ln 2
    0.6931

    Args:
        log_likelihood, tokens: ℓ and n, for each forget text.
        margin: A text stops pulling once its loss per token is some 1/β above this.
        weights: A factor on each text's loss.
    """
    log_likelihood, tokens = alike(log_likelihood=log_likelihood, tokens=tokens)
    per_token = log_likelihood / jnp.maximum(tokens, 1)  # a row of padding has none
    return 2 / beta * weighted_mean(jax.nn.softplus(beta * (per_token + margin)), weights)


def dpo(
    log_likelihood: ArrayLike,
    original: ArrayLike,
    refusal: ArrayLike,
    original_refusal: ArrayLike,
    *,
    beta: float = 0.1,
    weights: jax.Array | None = None,
) -> jax.Array:
    """DPO that prefers a refusal to the answer (Maini et al., 2024): (2/β) · mean softplus(β (ℓ − ℓ₀ − r + r₀)).

    The factor 2/β, which DPO itself lacks, makes it `npo` for a refusal whose likelihood does not change.

    >>> from jaxunlearn.objectives import dpo
    >>> round(float(dpo([-3.0], [-1.0], [-9.0], [-7.0], beta=2.0)), 4)  # ln 2
    0.6931

    Args:
        log_likelihood, original: ℓ for each forget answer, and ℓ₀, the original model's. No gradient reaches ℓ₀.
        refusal, original_refusal: r and r₀, the same for a refusal in that answer's place.
        weights: A factor on each text's loss.
    """
    log_likelihood, original, refusal, original_refusal = alike(
        log_likelihood=log_likelihood, original=original, refusal=refusal, original_refusal=original_refusal
    )
    return npo(log_likelihood - refusal, original - original_refusal, beta=beta, weights=weights)


def rmu(
    hidden: ArrayLike, target: ArrayLike, *, mask: ArrayLike | None = None, weights: jax.Array | None = None
) -> jax.Array:
    """A term of representation misdirection (Li et al., 2024): the mean over texts of (1/n) Σₜ ‖hₜ − target‖² / d.

    The method's loss is `rmu(forget, c * u) + alpha * rmu(retain, original)`, where u is a fixed random unit vector and
    `original` is the original model's activations on the retain texts. The division by the width d is the authors'
    code's, for which their c and alpha were tuned.

    >>> import numpy as np
    >>> from jaxunlearn.objectives import rmu
    >>> float(rmu(np.zeros((1, 3, 2)), 5 * np.array([0.6, 0.8])))
    12.5

    Args:
        hidden: One layer's activations, as [texts, tokens, d].
        target: Of the same shape, or one vector of d. No gradient reaches it.
        mask: Which tokens count, as [texts, tokens]; by default all.
        weights: A factor on each text's loss.
    """
    hidden = jnp.asarray(hidden)
    counted = jnp.ones(hidden.shape[:-1], bool) if mask is None else jnp.asarray(mask, bool)
    difference = hidden - jax.lax.stop_gradient(jnp.broadcast_to(jnp.asarray(target), hidden.shape))
    errors = jnp.square(jnp.where(counted[..., None], difference, 0)).mean(-1)
    return weighted_mean(errors.sum(-1) / jnp.maximum(counted.sum(-1), 1), weights)
