import jax
import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import LogisticRegression

import jaxunlearn as ju
from jaxunlearn.curvature.convex import losses
from tests.linear.oracles import error, problem, refit

STORED = ju.linear.SecondOrder("stored")


@pytest.mark.parametrize(
    ("y", "settings", "cause"),
    [
        ([1, 1, 1], {}, "one class"),
        ([0.5, 1.0, 2.0], {}, "not classes"),
        (None, {}, "one label a row"),
        (["a", "b", "a"], {"loss": "squared"}, "numeric targets"),
        (np.zeros((3, 0)), {"loss": "squared"}, "numeric targets"),
        ([0, 1, 0], {"loss": "hinge"}, "'squared_hinge'"),
        ([0, 1, 0], {"l2": 0, "loss": "squared_hinge"}, "l2 must be"),
        ([0, 1, 0], {"l2": float("nan")}, "l2 must be"),
    ],
)
def test_a_bad_fit_names_its_cause(y, settings, cause):
    with pytest.raises(ju.InputError, match=cause):
        ju.linear.fit(ju.Dataset(np.eye(3), y), **settings)


def test_other_bad_arguments_name_their_cause():
    data = ju.Dataset(*problem())
    model = ju.linear.fit(data)
    with pytest.raises(ju.InputError, match="no rows"):
        ju.linear.gradient_residual(model, data[:0])
    with pytest.raises(ju.InputError, match="max_bytes"):
        ju.linear.refresh(model, data, max_bytes="1G")
    with pytest.raises(ju.InputError, match="cache"):
        ju.linear.from_sklearn(model.to_sklearn(), data, cache="no")
    with pytest.raises(ju.InputError, match="not fitted"):
        ju.linear.from_sklearn(LogisticRegression(C=0), data)


def test_the_softmax_keeps_its_precision_on_a_confident_row():
    with jax.enable_x64(True):
        value, slope, _ = jax.jit(losses.softmax)(np.array([[50.0, 0.0, 0.0]]), np.array([0]))
    np.testing.assert_allclose(value, [2 * np.exp(-50)], rtol=1e-12)
    np.testing.assert_allclose(slope, np.exp(-50) * np.array([[-2, 1, 1]]), rtol=1e-12)


def test_a_bad_request_names_its_cause():
    x, y = problem()
    data = ju.Dataset(x, y)
    model = ju.linear.fit(data)
    with pytest.raises(ju.RequestError, match="only one class"):
        ju.unlearn(model, data, ju.Request.classes([1]))
    with pytest.raises(ju.InputError, match="not trained on this data"):
        ju.unlearn(model, ju.Dataset(x + 1e-9, y), ju.Request.rows([1]))
    with pytest.raises(ju.UnsupportedError, match="cannot add the new classes 7"):
        ju.unlearn(model, data, ju.Request.corrections([0], y=[7]), STORED)
    with pytest.raises(ju.InputError, match="8 features"):
        model.predict(x[:, :5])


def test_the_inverse_is_saved_only_while_it_holds_no_forgotten_row(tmp_path):
    x, y = problem()
    data = ju.Dataset(scipy.sparse.csr_array(x), y)
    model, request = ju.linear.fit(data), ju.Request.rows([9])
    assert [np.shape(leaf) for leaf in jax.tree.leaves(model)] == [(1, 8), (1,)]

    def reloaded(model):
        ju.save(model, tmp_path / "model")
        return ju.load(tmp_path / "model")

    expected = ju.unlearn(model, data, request, STORED).model.coef
    np.testing.assert_array_equal(ju.unlearn(reloaded(model), data, request, STORED).model.coef, expected)
    for method in (ju.linear.Newton(), STORED, ju.linear.SecondOrder(), ju.linear.FirstOrder(1e-300)):
        result = ju.unlearn(model, data, ju.Request.rows([0]), method)
        with pytest.raises(ju.UnsupportedError, match="refresh"):
            ju.unlearn(reloaded(result.model), result.data, request, STORED)
    without_cache = ju.unlearn(reloaded(result.model), result.data, request)
    assert error(without_cache.model, refit(without_cache.data)) < 1e-6
    ju.unlearn(reloaded(ju.linear.refresh(result.model, result.data)), result.data, request, STORED)


def test_retraining_a_view_gives_the_bits_of_a_fresh_fit():
    x, y = problem()
    data = ju.Dataset(x, y)
    retrain = ju.Retrain(lambda data, seed: ju.linear.fit(data))
    result = ju.unlearn(ju.linear.fit(data), data, ju.Request.rows(range(7)), retrain)
    np.testing.assert_array_equal(result.model.coef, ju.linear.fit(ju.Dataset(x[7:], y[7:])).coef)


def test_the_model_works_under_jit():
    x, y = problem()
    model = ju.linear.fit(ju.Dataset(x, y))
    probabilities, labels = jax.jit(lambda model, x: (model.probabilities(x), model.predict(x)))(model, x)
    np.testing.assert_allclose(probabilities, model.probabilities(x), atol=1e-5)
    np.testing.assert_array_equal(labels, model.predict(x))


def test_requests_keep_the_structure_and_a_jitted_function_traces_once():
    x, y = problem()
    data, traces = ju.Dataset(x, y), []
    logits = jax.jit(lambda model: traces.append(1) or model.logits(x))
    for certify in (None, ju.linear.Certify(1.0, 1e-4, budget=1.0)):
        first = model = ju.linear.fit(rest := data, penalize_intercept=True, certify=certify)
        for request in (ju.Request.rows([0, 1]), ju.Request.corrections([2], y=[1 - y[2]]), ju.Request.rows([3])):
            result = ju.unlearn(model, rest, request)
            model, rest = result.model, result.data
            assert jax.tree.structure(model) == jax.tree.structure(first)
            np.testing.assert_allclose(logits(model), model.logits(x), atol=1e-4)
    assert len(traces) == 1


def test_a_model_out_of_jit_counts_its_classes_again_and_claims_nothing(tmp_path):
    x, y = problem(classes=3)
    data = ju.Dataset(x, y)
    model = jax.jit(lambda model: model)(ju.linear.fit(data))
    ju.save(model, tmp_path)
    for each in (model, ju.load(tmp_path)):
        result = ju.unlearn(each, data, ju.Request.rows(data.ids[y == 1]))
        assert (result.model.classes.tolist(), result.guarantee.kind) == ([0, 2], "empirical")
        assert error(result.model, refit(result.data)) < 1e-6
    with pytest.raises(ju.UnsupportedError, match="came out of a JAX transformation"):
        ju.unlearn(model, ju.Dataset(x[:2], y[:2], partial=True), ju.Request.rows([0]), ju.linear.FirstOrder(0.1))


@pytest.mark.parametrize("loss", ["logistic", "squared"])
def test_several_inputs_or_targets_are_refused(loss):
    x, y = problem()
    model = ju.linear.fit(ju.Dataset(x, y), loss=loss)
    for rows in (((x,), y), ({"a": x}, y), (x, (y, y)), (x, {"a": y})):
        with pytest.raises(ju.InputError):
            ju.linear.fit(ju.Dataset(*rows), loss=loss)
        with pytest.raises(ju.InputError):
            ju.linear.gradient_residual(model, ju.Dataset(*rows))


@pytest.mark.parametrize("terms", [losses.logistic, losses.softmax, losses.squared, losses.squared_hinge])
def test_the_written_derivatives_are_those_of_autodiff(terms):
    z = np.array([[0.3, -2.0, 1.5]] if terms is not losses.logistic else [[-0.7]])
    targets = z / 2 if terms is losses.squared else np.array([1])

    def value(row):
        return terms(row[None], targets).value[0]

    _, slope, (curvature,) = terms(z, targets)
    gradient, hessian = jax.jit(lambda row: (jax.grad(value)(row), jax.hessian(value)(row)))(z[0])
    coupling = np.outer(curvature, curvature) * (terms is losses.softmax)
    np.testing.assert_allclose(slope[0], gradient, atol=1e-6)
    np.testing.assert_allclose(np.diag(curvature) - coupling, hessian, atol=1e-6)
