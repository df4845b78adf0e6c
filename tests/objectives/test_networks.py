"""Each loss against SciPy in float64."""

import jax
import numpy as np
import pytest
from scipy import special, stats

from jaxunlearn import objectives

RNG = np.random.default_rng(0)
A, B, C, D = 3 * RNG.normal(size=(4, 5, 3)).astype(np.float32)
LOSSES, U, V = RNG.uniform(0.1, 2, (3, 5)).astype(np.float32)
KEY = jax.random.key(0)


def kl(logits, teacher, temperature):
    return temperature**2 * stats.entropy(*special.softmax(np.float64([teacher, logits]) / temperature, 2), axis=1)


# Each is a function of the logits A, through the objective and then through SciPy.
CASES = {
    "gradient_ascent": (lambda z: objectives.gradient_ascent(z[:, 0], weights=U), lambda z: -(U * z[:, 0]).mean()),
    "neg_grad_plus": (
        lambda z: objectives.neg_grad_plus(z[:, 0], z[:, 1], alpha=0.7, retain_weights=U, forget_weights=V),
        lambda z: 0.7 * (U * z[:, 0]).mean() - 0.3 * (V * z[:, 1]).mean(),
    ),
    "distillation": (lambda z: objectives.distillation(z, B, temperature=2.0), lambda z: kl(z, B, 2).mean()),
    "scrub": (
        lambda z: objectives.scrub(LOSSES, z, B, z + C, D, alpha=0.3, gamma=0.6, retain_weights=U, forget_weights=V),
        lambda z: (U * (0.6 * LOSSES + 0.3 * kl(z, B, 4)) - V * kl(z + C, D, 4)).mean(),
    ),
    "scrub's min-step": (
        lambda z: objectives.scrub(LOSSES, z, B),
        lambda z: (0.99 * LOSSES + kl(z, B, 4) / 1e3).mean(),
    ),
    "random_labels": (
        lambda z: objectives.random_labels(KEY, z, allowed=np.arange(3) == 1, weights=U),
        lambda z: -(U * special.log_softmax(z, 1)[:, 1]).mean(),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_value_and_the_slope_under_jit_and_vmap(name):
    ours, theirs = CASES[name]
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(ours)))(np.stack([A, -A]))
    np.testing.assert_allclose(values, [theirs(A), theirs(-A)], rtol=1e-5, atol=1e-5)
    step = 1e-5 * np.float64(C)
    assert (gradients[0] * C).sum() == pytest.approx((theirs(A + step) - theirs(A - step)) / 2e-5, rel=1e-3)


def test_random_labels_are_uniform_over_the_classes():
    counts = jax.jit(jax.grad(lambda z: objectives.random_labels(KEY, z, loss=lambda z, y: z[0, y])))
    np.testing.assert_allclose(np.asarray(counts(np.zeros((3000, 3))))[0], 1 / 3, atol=0.03)


def test_the_teacher_gets_no_gradient_and_may_rule_a_class_out():
    assert not jax.jit(jax.grad(objectives.distillation, 1))(A, B).any()
    logits = np.array([[0, 0, -np.inf]], np.float32)
    assert jax.jit(objectives.distillation)(logits, logits) == 0


def test_a_row_of_no_weight_may_hold_anything():
    assert objectives.gradient_ascent(np.array([4.0, np.nan]), weights=np.array([1, 0])) == -2


def test_what_would_broadcast_or_be_ignored_is_refused():
    with pytest.raises(ValueError, match=r"\(5,\).*\(5, 1\)"):
        objectives.gradient_ascent(LOSSES[:, None], weights=U)
    with pytest.raises(ValueError, match="together"):
        objectives.scrub(LOSSES, A, B, C)


def test_distillation_refuses_one_logit_whose_softmax_says_nothing():
    with pytest.raises(ValueError, match="one logit"):
        objectives.distillation(np.zeros((5, 1)), np.ones((5, 1)))
