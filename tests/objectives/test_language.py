"""Values and slopes against the papers' formulas, in float64 and in the papers' own form."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, log_expit

from jaxunlearn.objectives import dpo, grad_diff, npo, rmu, simnpo

LIKELIHOOD, ORIGINAL, TOKENS = np.array([-2.0, -30, -9]), np.array([-1.0, -4, -12]), np.array([1, 10, 4])
HIDDEN = np.random.default_rng(0).normal(size=(3, 4, 5))
MASK = np.arange(4) < np.array([[1], [4], [2]])


def value_and_slope(loss, first, *others, **settings):
    return jax.jit(jax.value_and_grad(partial(loss, **settings)))(first, *others)


def test_grad_diff_pools_the_tokens_and_adds_the_retain_loss():
    value, slope = value_and_slope(grad_diff, LIKELIHOOD, TOKENS, 0.5, retain_weight=3)
    assert_allclose([value, *slope], [-41 / 15 + 1.5, *[1 / 15] * 3], rtol=1e-6)


def test_npo_is_the_log_sigmoid_of_the_ratio():
    value, slope = value_and_slope(npo, LIKELIHOOD, ORIGINAL, beta=0.25)
    assert_allclose(value, -8 * log_expit(-0.25 * (LIKELIHOOD - ORIGINAL)).mean(), rtol=1e-6)
    new, old = np.exp(0.25 * LIKELIHOOD), np.exp(0.25 * ORIGINAL)
    assert_allclose(slope, 2 * new / (new + old) / 3, rtol=1e-5)
    assert not jax.jit(jax.grad(npo, 1))(LIKELIHOOD, ORIGINAL).any()


def test_npo_stays_finite_far_from_the_original():
    value, slope = value_and_slope(npo, np.array([-1e6, 0, 0]), np.array([0, -1e6, -1e6]), beta=0.25)
    assert_allclose([value, *slope], [4e6 / 3, 0, 2 / 3, 2 / 3], rtol=1e-6)


def test_dpo_prefers_the_refusal():
    refusal, before = np.array([-20.0, -3, -8]), np.array([-25.0, -2, -8])
    loss = jax.value_and_grad(partial(dpo, beta=0.25), (0, 1, 2, 3))
    value, slopes = jax.jit(loss)(LIKELIHOOD, ORIGINAL, refusal, before)
    reward = 0.25 * (refusal - before) - 0.25 * (LIKELIHOOD - ORIGINAL)
    assert_allclose(value, -8 * log_expit(reward).mean(), rtol=1e-6)
    assert_allclose(slopes, np.outer([1, 0, -1, 0], 2 * expit(-reward) / 3), rtol=1e-5)


def test_simnpo_is_the_log_sigmoid_of_the_loss_per_token():
    value, slope = value_and_slope(simnpo, LIKELIHOOD, TOKENS, beta=0.5, margin=2.5)
    reward = 0.5 * (-LIKELIHOOD / TOKENS - 2.5)
    assert_allclose(value, -4 * log_expit(reward).mean(), rtol=1e-6)
    assert_allclose(slope, 2 * expit(-reward) / TOKENS / 3, rtol=1e-5)


@pytest.mark.parametrize("target", [np.arange(5.0), HIDDEN[::-1]], ids=["control vector", "activations"])
def test_rmu_averages_within_each_text_first_and_never_reads_padding(target):
    difference = HIDDEN - target
    value, slope = value_and_slope(rmu, np.where(MASK[..., None], HIDDEN, np.nan), target, mask=MASK)
    assert_allclose(value, np.mean([np.mean(row[own] ** 2) for row, own in zip(difference, MASK, strict=True)]), 1e-6)
    assert_allclose(slope, 2 * difference * (MASK / MASK.sum(1, keepdims=True))[..., None] / 15, atol=1e-6)
    assert not jax.jit(jax.grad(rmu, 1))(HIDDEN, target).any()


@pytest.mark.parametrize(
    ("loss", "arrays"),
    [
        (grad_diff, (LIKELIHOOD, TOKENS)),
        (npo, (LIKELIHOOD, ORIGINAL)),
        (dpo, (LIKELIHOOD, ORIGINAL, ORIGINAL[::-1], LIKELIHOOD[::-1])),
        (simnpo, (LIKELIHOOD * [1, 0, 1], TOKENS * [1, 0, 1])),
        (rmu, (HIDDEN, HIDDEN[::-1])),
    ],
)
def test_a_weight_counts_a_text_that_many_times_under_vmap(loss, arrays):
    found = jax.jit(jax.vmap(lambda weights: loss(*arrays, weights=weights)))(np.array([[2.0, 0, 1], [0, 0, 3]]))
    expected = [jax.jit(loss)(*(each[rows] for each in arrays)) for rows in ([0, 0, 2], [2, 2, 2])]
    assert_allclose(found, expected, rtol=1e-5)


def test_grad_diff_leaves_out_rows_of_no_weight_even_if_that_is_all_of_them():
    likelihood = np.array([-2.0, -np.inf, -9])
    value, slope = value_and_slope(grad_diff, likelihood, TOKENS, weights=np.array([1.0, 0, 1]))
    assert_allclose([value, *slope], [-11 / 5, 1 / 5, 0, 1 / 5], rtol=1e-6)
    value, slope = value_and_slope(grad_diff, likelihood, TOKENS, 0.5, weights=np.zeros(3))
    assert [value, *slope] == [0.5, 0, 0, 0]


@pytest.mark.parametrize("loss", [grad_diff, npo, simnpo])
def test_a_column_beside_a_vector_is_refused(loss):
    with pytest.raises(ValueError, match=r"\(3, 1\).*\(3,\)"):
        loss(LIKELIHOOD[:, None], TOKENS)
