"""That "exact" bounds the true distance, and leaves nothing to read an erased row from."""

from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, strategies as st
from scipy.special import expit
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import jaxunlearn as ju
from benchmarks import linear_hostile
from jaxunlearn.curvature.convex.compensated import Wide, product
from tests.linear.oracles import error, problem, refit

SQUARED_METHODS = [ju.linear.Newton(), ju.linear.Newton(matrix_free=True), ju.linear.SecondOrder()]


@pytest.mark.parametrize("transposed_values", [1 << 24, 0])
def test_hostile_problems_against_a_decimal_solve(transposed_values, monkeypatch):
    monkeypatch.setattr("jaxunlearn.curvature.convex.rows.design._TRANSPOSED_VALUES", transposed_values)
    # Each sparse problem would compile kernels of its own, and they reach the solver through the same objective.
    seeds = [seed for seed in range(48) if not scipy.sparse.issparse(linear_hostile.case(seed).data.x)]
    # In the last two, a stale inverse and rounding can bend the final step towards the erased row.
    figures = linear_hostile.summary([linear_hostile.trial(seed) for seed in (*seeds, 149, 537)])
    assert figures["unsolved"] == figures["false_exact"] == figures["traces"] == []
    assert figures["recovered"]["original"] > figures["attacked"] / 2
    assert figures["recovered"]["unlearned"] == 0


@pytest.mark.parametrize("method", [ju.linear.Newton(), ju.linear.Newton(tolerance=1e-2)])
@pytest.mark.parametrize("cache", [True, False])
def test_the_gradient_on_the_remaining_rows_does_not_point_at_the_erased_one(method, cache):
    x, y = load_breast_cancer(return_X_y=True)
    data = ju.Dataset(x := scale(x), y)
    model = ju.linear.fit(data, cache=cache)

    def miss(model, row):
        rows, labels = np.delete(x, row, axis=0), np.delete(y, row)
        slopes = expit(rows @ model.coef[0] + model.intercept) - labels
        pointing = slopes.sum() * x[row]
        return np.linalg.norm(rows.T @ slopes + model.coef[0] - pointing), np.linalg.norm(pointing)

    # The best-fitted rows move the weights least, so a loose solve does not see them go.
    rows = np.argsort(-np.abs(model.logits(x)))[10:200:8]
    assert np.divide(*miss(model, rows[-1])) < 1e-6
    for row in rows:
        off, size = miss(ju.unlearn(model, data, ju.Request.rows([row]), method).model, row)
        assert off >= 0.3 * size


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(("loss", "classes"), [("logistic", 2), ("logistic", 3), ("squared", 1), ("squared_hinge", 2)])
def test_columns_that_only_erased_rows_used_are_exactly_zero(loss, classes, form):
    x, y = problem(loss, classes)
    x[12:, :2] = 0
    data = ju.Dataset(form(x), y)
    model = ju.linear.fit(data, loss=loss)
    assert model.coef[..., :2].all()
    for request in (ju.Request.rows(range(12)), ju.Request.rows([50])):
        result = ju.unlearn(model, data, request)
        model, data = result.model, result.data
        assert not model.coef[..., :2].any()
        assert error(model, refit(data, loss)) < 1e-9


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("method", SQUARED_METHODS)
def test_a_large_column_that_a_request_makes_constant(method, form):
    rng = np.random.default_rng(11)
    x = rng.normal(size=(200, 8))
    y = x[:, 0] + rng.normal(size=200)
    x[:, 7] = 1.7e9
    x[:10, 7] += 85000 * np.arange(1, 11)
    data = ju.Dataset(form(x), y)
    result = ju.unlearn(ju.linear.fit(data, loss="squared"), data, ju.Request.rows(range(10)), method)
    # The intercept does a constant column's work for free.
    expected = np.insert(refit(ju.Dataset(x[10:, :7], y[10:]), "squared"), 7, 0, axis=1)
    assert (result.status, result.guarantee.kind) == ("ok", "exact")
    assert error(result.model, expected) < result.guarantee.tolerance <= 1e-10


def test_what_cannot_be_bounded_is_not_called_exact():
    x, y = problem()
    x[:, 1] = x[:, 0] = x[:, 0] * 1e20
    with pytest.raises(ju.SolverError, match="cannot be shown"):
        ju.linear.fit(ju.Dataset(x, y), l2=1e-8)


def test_a_singular_hessian_is_not_stored():
    x, y = problem()
    x[:, 1] = x[:, 0] = x[:, 0] * 1e8
    model = ju.linear.fit(data := ju.Dataset(x, y))
    assert model.coef[0, 0] == pytest.approx(model.coef[0, 1], rel=1e-6)
    with pytest.raises(ju.UnsupportedError, match="singular"):
        ju.unlearn(model, data, ju.Request.rows([0]), ju.linear.SecondOrder("stored"))
    with pytest.raises(ju.SolverError, match="singular"):
        ju.linear.refresh(model, data)


@given(st.integers(0, 10_000))
def test_a_compensated_product_is_that_of_fractions(seed):
    rng = np.random.default_rng(seed)
    matrix, vector = (rng.normal(size=shape) * 10 ** rng.uniform(-8, 8, shape) for shape in ((3, 9), (9, 1)))
    matrix[:, -1] = -(matrix[:, :-1] @ vector[:-1, 0]) / vector[-1]  # so that the sum cancels
    operand, exactly = Wide(vector, vector * 1e-17), np.frompyfunc(Fraction, 1, 1)
    high, low = product(scipy.sparse.coo_array(matrix), operand)
    missed = exactly(high) + exactly(low) - exactly(matrix) @ (exactly(operand.high) + exactly(operand.low))
    assert (abs(missed) <= 1e-29 * abs(matrix) @ abs(vector)).all()
