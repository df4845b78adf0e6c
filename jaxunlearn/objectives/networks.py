"""The losses of `ju.deep`. Each returns a scalar to minimise, and a row's weight multiplies its term in the mean."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from jaxunlearn.objectives.rows import alike, weighted_mean


def gradient_ascent(losses: jax.Array, *, weights: jax.Array | None = None) -> jax.Array:
    """NegGrad (Golatkar et al., 2020): −mean ℓ, over the forget rows' losses ℓ.

    It has no lower bound. Weights of `losses < ceiling` leave each row alone once its loss is high enough.

    >>> import jax.numpy as jnp
    >>> from jaxunlearn import objectives
    >>> losses = jnp.array([1.0, 9.0])
    >>> float(objectives.gradient_ascent(losses)), float(objectives.gradient_ascent(losses, weights=losses < 5))
    (-5.0, -0.5)
    """
    return -weighted_mean(losses, weights)


def neg_grad_plus(
    retain_losses: jax.Array,
    forget_losses: jax.Array,
    *,
    alpha: float | jax.Array = 0.95,
    retain_weights: jax.Array | None = None,
    forget_weights: jax.Array | None = None,
) -> jax.Array:
    """NegGrad+ (Kurmanji et al., 2023): α · mean ℓ(retain) − (1 − α) · mean ℓ(forget).

    >>> import jax.numpy as jnp
    >>> from jaxunlearn import objectives
    >>> float(objectives.neg_grad_plus(jnp.array([1.0, 3.0]), jnp.array([4.0]), alpha=0.75))
    0.5
    """
    ascent = gradient_ascent(forget_losses, weights=forget_weights)
    return alpha * weighted_mean(retain_losses, retain_weights) + (1 - alpha) * ascent


def distillation(
    logits: jax.Array, teacher: jax.Array, *, temperature: float | jax.Array = 1.0, weights: jax.Array | None = None
) -> jax.Array:
    """Distillation (Hinton et al., 2015): T² · mean KL(softmax(teacher / T) ‖ softmax(logits / T)).

    The last axis holds the classes. No gradient reaches the teacher's logits.

    >>> import jax.numpy as jnp
    >>> from jaxunlearn import objectives
    >>> round(float(objectives.distillation(jnp.zeros((1, 2)), jnp.array([[20.0, 0.0]]))), 3)  # ln 2
    0.693
    """
    logits, teacher = alike(logits=logits, teacher=teacher)
    if logits.shape[-1] < 2:
        raise ValueError("distillation needs a logit for each of two classes or more. For one logit z, pass [0, z].")
    taught, learnt = (
        jax.nn.log_softmax(each.astype(jnp.promote_types(each.dtype, jnp.float32)) / temperature)
        for each in (jax.lax.stop_gradient(teacher), logits)
    )
    # A class that the teacher rules out with a logit of −∞ adds nothing.
    gaps = jnp.where(taught == -jnp.inf, 0, taught - learnt)
    return weighted_mean(temperature**2 * (jnp.exp(taught) * gaps).sum(axis=-1), weights)


def scrub(
    retain_losses: jax.Array,
    retain_logits: jax.Array,
    retain_teacher: jax.Array,
    forget_logits: jax.Array | None = None,
    forget_teacher: jax.Array | None = None,
    *,
    temperature: float | jax.Array = 4.0,
    alpha: float | jax.Array = 0.001,
    gamma: float | jax.Array = 0.99,
    retain_weights: jax.Array | None = None,
    forget_weights: jax.Array | None = None,
) -> jax.Array:
    """SCRUB (Kurmanji et al., 2023): γ · mean ℓ(retain) + α · D(retain) − D(forget), where D is `distillation`.

    The teacher is the original model. Without forget rows this is the paper's min-step, and −D(forget) is its max-step.
    While the logits equal the teacher's, D has no gradient: raise the teacher's logit for each forget row's label.

    >>> import jax.numpy as jnp
    >>> from jaxunlearn import objectives
    >>> flat, sure = jnp.zeros((1, 2)), jnp.array([[20.0, 0.0]])
    >>> round(float(objectives.scrub(jnp.ones(1), sure, sure, flat, sure, temperature=1.0)), 3)  # 0.99 − ln 2
    0.297
    """
    kept = distillation(retain_logits, retain_teacher, temperature=temperature, weights=retain_weights)
    loss = gamma * weighted_mean(retain_losses, retain_weights) + alpha * kept
    if forget_logits is None and forget_teacher is None:
        return loss
    if forget_logits is None or forget_teacher is None:
        raise ValueError("scrub takes forget_logits and forget_teacher together, or neither.")
    return loss - distillation(forget_logits, forget_teacher, temperature=temperature, weights=forget_weights)


def random_labels(
    key: jax.Array,
    logits: jax.Array,
    *,
    allowed: jax.Array | None = None,
    loss: Callable[[jax.Array, jax.Array], jax.Array] = optax.softmax_cross_entropy_with_integer_labels,
    weights: jax.Array | None = None,
) -> jax.Array:
    """The forget term of SalUn (Fan et al., 2024): mean ℓ(logits, y′), with each row's y′ drawn uniformly.

    >>> import jax, jax.numpy as jnp
    >>> from jaxunlearn import objectives
    >>> logits, allowed = jnp.array([[20.0, 0.0, 0.0]]), jnp.array([False, True, True])
    >>> round(float(objectives.random_labels(jax.random.key(0), logits, allowed=allowed)), 3)
    20.0

    Args:
        allowed: A flag for each class that may be drawn; by default all.
        loss: `loss(logits, labels)`, one value a row; by default cross-entropy.
    """
    odds = jnp.zeros(logits.shape[-1]) if allowed is None else jnp.where(allowed, 0, -jnp.inf)
    return weighted_mean(loss(logits, jax.random.categorical(key, odds, shape=logits.shape[:-1])), weights)
