"""What a request costs, counted in passes and Hessians, and that each saving leaves the result as exact."""

import jax
import numpy as np
import pytest
import scipy.sparse

import jaxunlearn as ju
from jaxunlearn.curvature.convex.preconditioners import costs
from jaxunlearn.curvature.convex.rows import design
from jaxunlearn.curvature.convex.steps import lbfgs, truncated
from jaxunlearn.linear.model import design_of
from tests.linear.oracles import error, problem, refit


@pytest.mark.parametrize("loss", ["logistic", "squared", "squared_hinge"])
def test_a_small_request_takes_a_few_passes_and_no_hessian(loss):
    data = ju.Dataset(*problem(loss, rows=8000))
    result = ju.unlearn(ju.linear.fit(data, loss=loss), data, ju.Request.rows([1, 2]))
    assert result.diagnostics["passes"] <= 6
    assert (result.diagnostics["hessians"], result.diagnostics["refit"]) == (0, False)
    assert error(result.model, refit(result.data, loss)) < 1e-11


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_a_request_for_most_of_the_rows_fits_again_and_says_so(form):
    x, y = problem()
    data = ju.Dataset(form(x), y)
    model, most = ju.linear.fit(data), np.arange(120)
    for request, again in (
        (ju.Request.rows(most), True),
        (ju.Request.corrections(most, x=form(x[most] * 2)), True),
        (ju.Request.corrections(most, y=1 - y[most]), True),
        (ju.Request.rows(most[:80]), False),
        (ju.Request.features([0, 1]), False),
    ):
        result = ju.unlearn(model, data, request)
        assert (result.diagnostics["refit"], result.guarantee.kind) == (again, "exact")
        assert error(result.model, refit(result.data)) < 1e-10
        assert result.model.inverse is not None


@pytest.mark.parametrize(
    ("loss", "classes", "form"),
    [("logistic", 2, scipy.sparse.csr_array), ("squared", 1, np.asarray), ("logistic", 3, np.asarray)],
)
def test_truncated_newton_leaves_no_gradient_that_points_at_the_erased_row(loss, classes, form, monkeypatch):
    x, y = problem(loss, classes, rows=256, columns=400)
    data, finished = ju.Dataset(form(x / 10), y), []
    model = ju.linear.fit(data, loss=loss, intercept=False, cache=False)
    monkeypatch.setattr(lbfgs, "close_in", lambda *given: finished.append(truncated.close_in(*given)) or finished[-1])

    def likeness(coef, row):
        rest, labels = np.delete(x / 10, row, 0).astype(np.longdouble), np.delete(y, row)
        z = rest @ np.atleast_2d(coef).T
        if classes == 3:
            slope = np.exp(z) / np.exp(z).sum(1, keepdims=True) - np.eye(3)[labels]
        else:
            slope = (z if loss == "squared" else 1 / (1 + np.exp(-z))) - labels[:, None]
        gradient = (slope.T @ rest + coef).astype(float)
        return (np.abs(gradient @ x[row]) / np.linalg.norm(gradient, axis=1)).max() / np.linalg.norm(x[row])

    left = []
    for row in range(20):
        result = ju.unlearn(model, data, ju.Request.rows([row]), ju.linear.Newton(matrix_free=True))
        assert finished.pop() is not None
        assert likeness(model.coef, row) > 0.99
        left.append(likeness(result.model.coef, row))
    # By chance it is 0.04 in 400 dimensions, and 0.066 for the likest of three outputs.
    assert np.mean(left) < 0.085


@pytest.mark.parametrize("most", [1, 2, 3, 4])
def test_truncated_newton_keeps_to_max_steps(most):
    data = ju.Dataset(*problem())
    method = ju.linear.Newton(matrix_free=True, max_steps=most)
    result = ju.unlearn(ju.linear.fit(data, cache=False), data, ju.Request.rows([0]), method, throw=False)
    assert result.diagnostics["steps"] == most


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="another device has memory of its own")
def test_rows_too_many_to_copy_are_read_where_the_dataset_holds_them(monkeypatch):
    monkeypatch.setattr(design, "_TRANSPOSED_VALUES", 0)
    for seed in range(5):
        data = ju.Dataset(*problem(rows=256, seed=seed))
        (piece,) = design_of(ju.linear.fit(data), data).pieces
        assert np.shares_memory(np.asarray(piece.block.x), data.x)


def test_a_dear_hessian_is_not_built_to_save_a_few_products(monkeypatch):
    monkeypatch.setattr(costs, "_MOST", 80)
    rng = np.random.default_rng(0)
    x = scipy.sparse.random_array((200, 1000), density=0.015, format="csr", rng=rng)
    data = ju.Dataset(x, rng.integers(0, 2, 200), weights=np.exp(rng.normal(size=200)))
    result = ju.unlearn(ju.linear.fit(data, l2=0.01, cache=False), data, ju.Request.rows([0]))
    assert result.guarantee.kind == "exact"
    assert result.diagnostics["passes"] > 80
    assert result.diagnostics["hessians"] == 0


def test_blocks_take_over_from_a_dear_inverse_that_no_longer_fits(monkeypatch):
    monkeypatch.setattr(costs, "_MOST", 150)
    rng, y = np.random.default_rng(0), np.arange(180) % 60
    x = 0.4 * rng.normal(size=(60, 20))[y] + rng.normal(size=(180, 20))
    data = ju.Dataset(x, y, weights=np.exp(2 * rng.normal(size=180)))
    result = ju.unlearn(ju.linear.fit(data, l2=0.01), data, ju.Request.corrections(np.arange(20), y=y[20:40]))
    assert result.diagnostics["steps"] < 100
    np.testing.assert_allclose(result.model.coef, ju.linear.fit(result.data, l2=0.01, cache=False).coef, atol=1e-7)
    ju.unlearn(result.model, result.data, ju.Request.rows([30]), ju.linear.SecondOrder("stored"))
