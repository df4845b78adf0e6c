"""The one-step updates, against values worked out by hand and against their formulas in NumPy."""

import jax
import numpy as np
import optax
import pytest
import scipy.sparse
from scipy.special import expit

import jaxunlearn as ju
from jaxunlearn.linear import Finetune, FirstOrder, Newton, SecondOrder
from tests.linear.oracles import error, problem, refit, side_by_side

STORED = SecondOrder(hessian="stored")


@pytest.mark.parametrize(
    ("x", "y", "method", "expected"),
    [
        (2, 0, SecondOrder(), 1 / 6),
        (2, 0, FirstOrder(0.1), 13 / 30),
        (0, 2, SecondOrder(), 1 / 2),
        (0, 2, STORED, 13 / 18),
    ],
)
def test_ridge_by_hand(x, y, method, expected):
    data = ju.Dataset([[1.0], [2.0]], [1.0, 2.0])
    model = ju.linear.fit(data, loss="squared", intercept=False)
    assert model.coef == pytest.approx([5 / 6])
    result = ju.unlearn(model, data, ju.Request.corrections([1], x=[[x]], y=[y]), method)
    assert result.model.coef == pytest.approx([expected])


@pytest.mark.parametrize(
    ("method", "weight", "residual"),
    [
        (FirstOrder(0.5), 0.430084, 0.187245),
        (STORED, 0.506405, 0.088149),
        (SecondOrder(), 0.572030, 0.003229),
        (Newton(), 0.574529, 0),
    ],
)
def test_logistic_by_hand(method, weight, residual):
    data = ju.Dataset([[1.0], [0.5], [1.0]], [1, 1, -1])
    model = ju.linear.fit(data, intercept=False)
    assert model.coef.item() == pytest.approx(0.160113, abs=1e-5)
    result = ju.unlearn(model, data, ju.Request.corrections([2], x=[[0.0]]), method)
    assert result.model.coef.item() == pytest.approx(weight, abs=1e-5)
    assert ju.linear.gradient_residual(result.model, result.data) == pytest.approx(residual, abs=1e-5)


def test_guo_removal_by_hand():
    # Guo et al. scale the penalty by the row count, so it drops from 1 to 2/3. Their rows need not keep two classes,
    # so (x, +1) is written as the equivalent (−x, −1).
    data = ju.Dataset([[1.0], [-0.5], [1.0]], [1, -1, -1])
    model = ju.linear.fit(data, intercept=False).replace(l2=2 / 3)
    result = ju.unlearn(model, data, ju.Request.rows([2]), SecondOrder())
    assert result.model.coef.item() == pytest.approx(0.767101, abs=1e-5)
    assert ju.linear.fit(result.data, l2=2 / 3, intercept=False).coef.item() == pytest.approx(0.775946, abs=1e-5)
    assert ju.linear.gradient_residual(result.model, result.data) == pytest.approx(0.008341, abs=1e-5)
    step, norm = (result.model.coef - model.coef).item(), np.linalg.norm(result.data.x)
    assert norm * step * norm * step / 4 == pytest.approx(0.115136, abs=1e-5)


@pytest.mark.parametrize("method", [FirstOrder(0.5), STORED, SecondOrder(), Newton()])
def test_a_correction_to_the_same_values_changes_nothing(method):
    x, y = problem()
    data = ju.Dataset(x, y)
    model = ju.linear.fit(data)
    result = ju.unlearn(model, data, ju.Request.corrections([3, 4], x=x[3:5], y=y[3:5]), method)
    np.testing.assert_allclose(result.model.coef, model.coef, atol=1e-8)


@pytest.mark.parametrize("targets", [1, 3])
def test_one_corrected_step_is_the_ridge_refit(targets):
    x, y = problem("squared", rows=50)
    data = ju.Dataset(x, y if targets == 1 else np.column_stack([y, -y, y**2]))
    result = ju.unlearn(ju.linear.fit(data, loss="squared"), data, ju.Request.rows(range(5)), SecondOrder())
    assert error(result.model, refit(result.data, "squared")) < 1e-12
    assert (result.guarantee.kind, result.status) == ("exact", "ok")


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("columns", [[], [1, 5]])
def test_the_stored_step_from_the_affected_rows_alone(form, columns):
    x, y = problem(columns=40)
    x[:, 6:] *= np.random.default_rng(0).random((200, 34)) < 0.05
    model = ju.linear.fit(ju.Dataset(form(x), y), intercept=False)
    theta, free = model.coef[0], np.setdiff1d(np.arange(40), columns)
    new = x.copy()
    new[:3] = new[:, columns] = 0
    change = new.T @ (expit(new @ theta) - y) - x.T @ (expit(x @ theta) - y)
    hessian = x.T * (expit(x @ theta) * expit(-x @ theta)) @ x + np.eye(40)
    expected = np.zeros(40)
    expected[free] = theta[free] - np.linalg.solve(hessian[np.ix_(free, free)], change[free])

    held = np.flatnonzero((new != x).any(axis=1))
    partial = ju.Dataset(form(x[held]), y[held], ids=held, partial=True)
    request = ju.Request.combine([ju.Request.rows([0, 1, 2]), ju.Request.features(columns)])
    result = ju.unlearn(model, partial, request, STORED)
    np.testing.assert_allclose(result.model.coef[0], expected, atol=1e-12)
    assert (result.guarantee.kind, result.status) == ("empirical", "unchecked")
    # The model still recognises the rest of its rows, though it never saw them in this request.
    ju.linear.refresh(result.model, ju.Dataset(x[3:], y[3:]))


@pytest.mark.parametrize("classes", [3, 4])
@pytest.mark.parametrize("loss", ["logistic", "squared_hinge"])
def test_a_class_leaves_by_a_stored_step_and_the_cache_still_serves(loss, classes):
    x, y = problem(loss, classes)
    data = ju.Dataset(x, y)
    first = ju.unlearn(ju.linear.fit(data, loss=loss, l2=30.0), data, ju.Request.classes([0]), STORED)
    assert first.model.classes.tolist() == list(range(1, classes))
    assert error(first.model, refit(first.data, loss, 30.0)) < 0.5
    exact = ju.unlearn(first.model, first.data, ju.Request.rows(first.data.ids[:1]))
    second = ju.unlearn(exact.model, exact.data, ju.Request.rows(exact.data.ids[:5]), STORED)
    expected = refit(second.data, loss, 30.0)
    assert error(second.model, expected) < error(exact.model, expected) / 2
    assert exact.guarantee.kind == "empirical"


def test_partial_data_is_refused_where_it_cannot_do():
    x, y = problem(classes=3)
    model = ju.linear.fit(ju.Dataset(x, y))
    partial = ju.Dataset(x[:20], y[:20], partial=True)
    with pytest.raises(ju.UnsupportedError, match=r"Newton needs all the training rows.*SecondOrder"):
        ju.unlearn(model, partial, ju.Request.rows([0]))
    with pytest.raises(ju.RequestError, match=f"lacks {(y[20:] == 1).sum()} training rows"):
        ju.unlearn(model, partial, ju.Request.classes([1]), STORED)


def test_full_batch_finetuning_is_gradient_descent():
    x, y = problem()
    data = ju.Dataset(x, y)
    model = ju.linear.fit(data, intercept=False)
    result = ju.unlearn(model, data, ju.Request.rows(range(50)), Finetune(0.5, epochs=2, batch_size=150))
    theta = model.coef[0]
    for _ in range(2):
        theta = theta - 0.5 * (x[50:].T @ (expit(x[50:] @ theta) - y[50:]) + theta) / 150
    np.testing.assert_allclose(result.model.coef[0], theta, atol=1e-12)


def test_finetuning_takes_an_optimiser_and_a_bound_on_its_steps():
    x, y = problem()
    data, request = ju.Dataset(x, y), ju.Request.combine([ju.Request.rows(range(50)), ju.Request.features([2])])
    model = ju.linear.fit(data, intercept=False)
    # It adds 1 to every gradient, even a revoked column's.
    pushed = optax.stateless(lambda gradient, _: -0.5 * (gradient + 1))
    result = ju.unlearn(model, data, request, Finetune(optimizer=pushed, epochs=9, max_steps=2, batch_size=150))
    kept, theta = np.arange(8) != 2, np.delete(model.coef[0], 2)
    for _ in range(2):
        theta = theta - 0.5 * ((x[50:, kept].T @ (expit(x[50:, kept] @ theta) - y[50:]) + theta) / 150 + 1)
    np.testing.assert_allclose(result.model.coef[0], np.insert(theta, 2, 0), atol=1e-12)
    for settings in ({"optimizer": optax.adam}, {"optimizer": pushed, "learning_rate": 0.5}, {"max_steps": 0}):
        with pytest.raises(ju.InputError, match=next(iter(settings))):
            Finetune(**settings)


@pytest.mark.parametrize("method", [Newton(), SecondOrder(), STORED, FirstOrder(0.01), Finetune()])
def test_every_method_revokes_repeats_itself_and_leaves_its_inputs(method):
    x, y = problem(classes=3)
    data = ju.Dataset(x.copy(), y)
    model = ju.linear.fit(data)
    before = side_by_side(model.coef, model.intercept)
    first, second = (ju.unlearn(model, data, ju.Request.features([2]), method).model for _ in range(2))
    np.testing.assert_array_equal(first.coef, second.coef)
    np.testing.assert_array_equal(first.coef[:, 2], 0)
    np.testing.assert_array_equal(side_by_side(model.coef, model.intercept), before)
    np.testing.assert_array_equal(data.x, x)
    assert not jax.config.jax_enable_x64
    other = ju.Model.from_fn(lambda params, x: x @ params, np.ones((8, 3), np.float32))
    with pytest.raises(ju.UnsupportedError, match="only linear models"):
        ju.unlearn(other, data, ju.Request.rows([0]), method)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_requests_of_other_sizes_do_not_recompile(form, caplog):
    x, y = problem(rows=256)
    data = ju.Dataset(form(x), y)
    model = ju.linear.fit(data)

    def serve(count):
        for method in (Newton(), STORED):
            ju.unlearn(model, data, ju.Request.rows(range(count)), method)
        ju.unlearn(model, data, ju.Request.features(range(1 + count % 3)))

    serve(3)
    with jax.log_compiles():
        for count in (1, 17, 122):
            serve(count)
    assert "Compiling" not in caplog.text
