import jax
import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.deep import sampled_curvature
from jaxunlearn.deep.sampled_curvature import SampledCurvature


def affine(weights, x):
    return weights["bias"] + x @ weights["slopes"]


def half_square(outputs, y):
    return (outputs - y) ** 2 / 2


RNG = np.random.default_rng(0)
X, Y, VECTOR, SLOPES = (RNG.normal(size=shape).astype(np.float32) for shape in ((300, 4), 300, 4, 4))
MODEL = ju.Model.from_fn(affine, {"bias": np.ones(1, np.float32), "slopes": SLOPES}, loss=half_square)


def curvature():
    """Of the slopes alone, in five batches of which the last is not full."""
    return SampledCurvature(MODEL, ju.Dataset(X, Y), 64, (False, True), gauss_newton=True)


def test_batches_take_turns_and_a_key_keeps_its_own():
    times = curvature().in_turn(2)
    for seed, rows in ((5, X[:128]), (5, X[:128]), (6, X[128:256]), (7, np.concatenate([X[256:], X[:64]]))):
        expected = 5 / 2 * rows.T @ rows @ VECTOR / 300
        np.testing.assert_allclose(times(VECTOR, jax.random.key(seed)), expected, atol=1e-5)


@pytest.mark.parametrize(("room", "passes"), [(2**31, 5), (0, 10)])
def test_forward_passes_are_kept_only_while_there_is_room(monkeypatch, room, passes):
    expected, linearised, calls = curvature()(VECTOR), sampled_curvature._linearised, []
    np.testing.assert_allclose(expected, X.T @ X @ VECTOR / 300, atol=1e-5)
    monkeypatch.setattr(sampled_curvature, "_MOST_BYTES", room)
    monkeypatch.setattr(sampled_curvature, "_linearised", lambda *given: calls.append(1) or linearised(*given))
    times = curvature()
    for _ in range(2):
        np.testing.assert_array_equal(times(VECTOR), expected)
    assert len(calls) == passes


def test_sampled_lissa_matches_a_dense_solve_on_the_chosen_layer():
    data, request = ju.Dataset(X, Y), ju.Request.corrections(range(10), y=Y[:10] + 30)
    method = ju.deep.SecondOrder(solver="lissa", damping=0.1, steps=100, layers="slopes")
    params = ju.unlearn(MODEL, data, request, method, throw=False).model.params
    expected = np.linalg.solve(X.T @ X / 300 + 0.1 * np.eye(4), 30 * X[:10].sum(axis=0) / 300)
    assert np.linalg.norm(params["slopes"] - SLOPES - expected) < 0.03 * np.linalg.norm(expected)
    np.testing.assert_array_equal(params["bias"], [1])
