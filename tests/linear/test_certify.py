import jax
import numpy as np
import pytest
from scipy.special import expit

import jaxunlearn as ju
from jaxunlearn.linear import Certify, FirstOrder, SecondOrder
from tests.linear.oracles import problem


def gradient(model, data):
    """Of the objective without its noise, at l2 = 1."""
    return data.x.T @ (expit(data.x @ model.coef[0]) - data.y) + model.coef[0]


def fit(data, budget=0.2, seed=0):
    return ju.linear.fit(data, intercept=False, certify=Certify(1.0, 1e-4, budget=budget, seed=seed))


@pytest.fixture
def data():
    x, y = problem(rows=256)
    return ju.Dataset(x / np.linalg.norm(x, axis=1, keepdims=True), y)


def test_the_noise_scale_matches_published_values():
    assert Certify(1.0, 0.01, budget=1.0).sigma == pytest.approx(3.165639, abs=1e-5)
    assert Certify(1.0, 1e-4, budget=1.0).sigma == pytest.approx(4.385386, abs=1e-5)
    assert Certify(0.1, 0.01, budget=0.232444216).sigma == pytest.approx(7.358345, abs=1e-5)
    assert Certify(1.0, 1e-4, budget=2.280301).sigma == pytest.approx(10, abs=1e-5)


def test_training_adds_noise_of_that_scale_and_only_a_seed_repeats_it(data):
    assert np.std([gradient(fit(data, seed=seed), data) for seed in range(75)]) == pytest.approx(
        0.2 * 4.385386, rel=0.1
    )
    np.testing.assert_array_equal(fit(data, seed=7).coef, fit(data, seed=7).coef)
    assert not np.allclose(fit(data, seed=None).coef, fit(data, seed=None).coef)


def test_the_budget_covers_the_true_residual_and_runs_out(data, tmp_path):
    model = fit(data)
    noise, left = -gradient(model, data), [0.2]
    for row in range(200):
        try:
            result = ju.unlearn(model, data, ju.Request.rows([row]), SecondOrder("stored"))
        except ju.BudgetError as refusal:
            message = str(refusal)
            break
        model, data = result.model, result.data
        residual = np.linalg.norm(gradient(model, data) + noise)
        assert residual <= 0.2 - result.guarantee.budget_left + 1e-9
        assert row or result.diagnostics["residual"] == pytest.approx(residual, rel=1e-6)
        assert (result.guarantee.kind, result.guarantee.epsilon, result.guarantee.delta) == ("certified", 1.0, 1e-4)
        left.append(result.guarantee.budget_left)
    assert 5 < row < 199
    assert "refit" in message
    assert (np.diff(left) < 0).all()

    ju.save(model, tmp_path / "model")
    loaded = ju.linear.refresh(ju.load(tmp_path / "model"), data)
    with pytest.raises(ju.BudgetError):
        ju.unlearn(loaded, data, ju.Request.rows(data.ids[:50]), FirstOrder(1e-3))
    exact = ju.unlearn(loaded, data, ju.Request.rows(data.ids[:50]))
    assert exact.guarantee.budget_left == pytest.approx(left[-1], abs=1e-8)


def test_newton_gives_the_retrain_with_the_same_noise(data):
    result = ju.unlearn(fit(data), data, ju.Request.rows(range(40)))
    np.testing.assert_allclose(result.model.coef, fit(result.data).coef, rtol=1e-8)
    assert result.guarantee.kind == "certified"


def test_a_softmax_keeps_the_noise_in_its_common_shift():
    data = ju.Dataset(*problem(classes=3))
    result = ju.unlearn(fit(data), data, ju.Request.rows(range(40)))
    noise = np.random.default_rng(0).normal(scale=Certify(1.0, 1e-4, budget=0.2).sigma, size=(3, 8))
    np.testing.assert_allclose(result.model.coef.mean(axis=0), -noise.mean(axis=0), rtol=1e-9)
    np.testing.assert_allclose(result.model.coef, fit(result.data).coef, rtol=1e-8)


def test_a_revoked_weight_is_pure_noise_and_reaches_no_prediction(data):
    model = fit(data, budget=5.0)
    result = ju.unlearn(model, data, ju.Request.features([2]), SecondOrder())
    assert result.model.coef[0, 2] == pytest.approx(gradient(model, data)[2])
    np.testing.assert_array_equal(result.model.logits(data.x), result.model.logits(result.data.x))
    np.testing.assert_allclose(result.model.to_sklearn().decision_function(data.x), result.model.logits(data.x))


class Halve:
    needs = frozenset()

    def check(self, model, change):
        pass

    def apply(self, model, change, context):
        return ju.Outcome(jax.tree.map(lambda leaf: leaf / 2, model))


def test_edited_or_jitted_weights_have_no_certificate(data, tmp_path):
    model, request = fit(data), ju.Request.rows([1])
    assert jax.tree.map(lambda leaf: leaf, model).certificate == model.certificate is not None
    own = ju.unlearn(model, data, ju.Request.rows([0]), Halve())
    for edited, rows in ((jax.tree.map(lambda leaf: leaf / 2, model), data), (own.model, own.data)):
        ju.save(edited, tmp_path)
        assert edited.certificate is ju.load(tmp_path).certificate is None
        with pytest.raises(ju.UnsupportedError, match="voids the certificate"):
            ju.unlearn(edited, rows, request)
    # In float64 the weights keep their bits, so only the lost history tells.
    with jax.enable_x64(True):
        jitted = jax.jit(lambda model: model)(model)
    result = ju.unlearn(jitted, data, request)
    assert (jitted.certificate, result.model.certificate, result.guarantee.kind) == (None, None, "empirical")


def test_what_cannot_be_certified_is_refused(data):
    certify = Certify(1.0, 1e-4, budget=1.0)
    with pytest.raises(ju.InputError, match="free intercept"):
        ju.linear.fit(data, certify=certify)
    with pytest.raises(ju.InputError, match="smooth"):
        ju.linear.fit(data, loss="squared_hinge", intercept=False, certify=certify)
    with pytest.raises(ju.InputError, match="small epsilon"):
        Certify(50.0, 1e-4, budget=1.0)
    partial = ju.Dataset(data.x[:2], data.y[:2], partial=True)
    with pytest.raises(ju.UnsupportedError, match="all its training rows"):
        ju.unlearn(fit(data), partial, ju.Request.rows([0]), SecondOrder("stored"))
    three = ju.Dataset(*problem(classes=3))
    with pytest.raises(ju.UnsupportedError, match="change of the classes"):
        ju.unlearn(fit(three), three, ju.Request.classes([0]))
