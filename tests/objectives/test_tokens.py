"""Values and gradients against the papers' formulas, written out in float64 and differentiated numerically."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import jensenshannon
from scipy.special import log_softmax, softmax

from jaxunlearn import objectives

RNG = np.random.default_rng(0)
LOGITS, ORIGINAL = RNG.normal(0, 2, (2, 2, 3, 5))
TOKENS = np.array([[0, 4, 2], LOGITS[1].argmax(-1)])
TRUE = np.eye(5)[TOKENS]
P = (softmax(LOGITS, -1) * TRUE).sum(-1)
WEIGHTS = np.array([[1.0, 0, 2], [0.5, 3, 0]])


def log_p(logits):
    return (jax.nn.log_softmax(logits) * TRUE).sum(-1)


def cross_entropy(target, logits):
    return -(target * log_softmax(logits, -1)).sum(-1)


def normalised(mass):
    return mass / mass.sum(-1, keepdims=True)


# Ours, and each token's loss. What takes no gradient is computed from LOGITS, and so stays put as `z` moves.
CASES = {
    "wga": (
        lambda z, **w: objectives.wga(log_p(z), beta=1.5, **w),
        lambda z: -(P**1.5) * cross_entropy(TRUE, z),
    ),
    "satimp": (
        lambda z, **w: objectives.satimp(log_p(z), beta1=2, beta2=0.5, **w),
        lambda z: -(P**2) * (1 - P) ** 0.5 * cross_entropy(TRUE, z),
    ),
    "jensun": (
        lambda z, **w: objectives.jensun(log_p(z), **w),
        lambda z: jensenshannon(softmax(z, -1), TRUE, axis=-1) ** 2,
    ),
    "jensen_shannon": (
        lambda z, **w: objectives.jensen_shannon(z, ORIGINAL, **w),
        lambda z: jensenshannon(softmax(z, -1), softmax(ORIGINAL, -1), axis=-1) ** 2,
    ),
    "undial": (
        lambda z, **w: objectives.undial(z, ORIGINAL, TOKENS, beta=3, **w),
        lambda z: cross_entropy(normalised(np.exp(ORIGINAL) / np.exp(3 * TRUE)), z),
    ),
    "ceu": (
        lambda z, **w: objectives.ceu(z, TOKENS, **w),
        lambda z: cross_entropy(normalised(np.exp(LOGITS) * (1 - TRUE)), z),
    ),
    "pdu": (objectives.pdu, lambda z: (np.sort(z)[..., -1] - z.sum(-1) / 5) ** 2),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient_are_the_papers(name):
    ours, theirs = CASES[name]
    both = jax.jit(lambda z: [jax.value_and_grad(ours)(z, weights=weights) for weights in (None, WEIGHTS)])
    slopes = np.stack([(theirs(LOGITS + step) - theirs(LOGITS - step)) / 2e-6 for step in 1e-6 * np.eye(5)], -1)
    for (value, gradient), weights in zip(both(LOGITS), (np.ones((2, 3)), WEIGHTS), strict=True):
        assert_allclose(value, (weights * theirs(LOGITS)).mean(), rtol=1e-5)
        assert_allclose(gradient, weights[..., None] * slopes / 6, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("name", CASES)
def test_a_model_that_is_certain_gives_finite_slopes(name):
    for logits in (1e3 * LOGITS, 1e3 * TRUE):
        assert all(np.isfinite(part).all() for part in jax.value_and_grad(CASES[name][0])(logits))


def test_no_gradient_reaches_the_original_or_leaves_it():
    assert not jax.grad(objectives.undial, 1)(LOGITS, ORIGINAL, TOKENS).any()
    assert not jax.grad(objectives.jensen_shannon, 1)(LOGITS, ORIGINAL).any()
    assert not jax.grad(objectives.jensen_shannon)(LOGITS, LOGITS).any()


@pytest.mark.parametrize("loss", [objectives.wga, objectives.satimp, objectives.jensun])
def test_a_token_of_no_weight_is_never_read(loss):
    value, slope = jax.value_and_grad(loss)(np.array([-1.0, np.nan]), weights=np.array([2.0, 0]))
    alone, its_slope = jax.value_and_grad(loss)(np.array([-1.0]))
    assert_allclose([value, *slope], [alone, *its_slope, 0], rtol=1e-6)


def test_tokens_that_do_not_match_the_logits_are_refused():
    with pytest.raises(ValueError, match=r"\(3,\).*\(2, 3\)"):
        objectives.ceu(LOGITS, TOKENS[0])
