"""Models without a penalty, whose columns may be combinations of each other."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings, strategies as st
from sklearn.linear_model import GammaRegressor, LinearRegression, LogisticRegression, PoissonRegressor
from sklearn.preprocessing import scale

import jaxunlearn as ju
from tests.linear.oracles import error, problem, request_of
from tests.linear.test_objectives import NEWTON, additions, adopted, fitted, weights_of


def with_categories(seed=0, rows=200):
    """A full one-hot block whose last category only the first two rows have, and a sum that has been rounded."""
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.eye(4)[np.append([3, 3], rng.integers(3, size=rows - 2))], rng.normal(size=(rows, 4))])
    x[:, 7] = x[:, 4] / 3 + x[:, 5]
    return x, x @ rng.normal(size=8) + rng.normal(size=rows)


@settings(max_examples=12)
@given(st.integers(0, 10_000), st.sampled_from([6, 200]), st.booleans(), st.booleans())
def test_least_squares_follows_scikit_learn_as_the_rank_changes(seed, rows, intercept, weighted):
    (x, y), rng = with_categories(seed, rows), np.random.default_rng(seed)
    x, estimator = scale(x) if seed % 2 else x, LinearRegression(fit_intercept=intercept)
    data = ju.Dataset(x, y, weights=rng.uniform(0.2, 2, rows) if weighted else None, subjects=np.arange(rows))
    model = adopted(estimator, data)
    for kind in ("first", *rng.permutation(["additions", "values", "features"])):
        if kind == "additions":
            new, weights = rng.normal(size=(1, 8)) * data.x.any(axis=0), [2.0] if weighted else None
            request = ju.Request.additions(ju.Dataset(new, [1.0], ids=[900], subjects=[900], weights=weights))
        else:
            request = ju.Request.rows([0, 1]) if kind == "first" else request_of(kind, data, rng)
        result = ju.unlearn(model, data, request)
        assert model.verify(result.model, request.resolve(data), None).holds
        model, data = result.model, result.data
        assert error(model, weights_of(fitted(estimator, data))) < max(result.guarantee.tolerance, 1e-10)


@pytest.mark.parametrize(("form", "rows"), [(scipy.sparse.csr_array, 200), (np.asarray, 8000)])
def test_a_category_that_leaves_has_no_weight(form, rows, monkeypatch):
    # Where there are many rows a sample is searched first, which misses the second.
    monkeypatch.setattr("jaxunlearn.curvature.convex.span._SAMPLE_ROWS", 100)
    x, y = with_categories(rows=rows)
    y = np.column_stack([y, y**2])
    data = ju.Dataset(form(x), y)
    model = ju.linear.from_sklearn(LinearRegression().fit(form(x), y), data)
    for row, method in enumerate([ju.linear.SecondOrder(), ju.linear.Newton()]):
        result = ju.unlearn(model, data, ju.Request.rows([row]), method)
        model, data = result.model, result.data
        assert error(model, weights_of(fitted(LinearRegression(), data))) < result.guarantee.tolerance <= 1e-8
        assert model.coef[:, 3].any() == (row == 0)
    assert type(ju.linear.fit(data, loss="squared", l2=0).to_sklearn()) is LinearRegression


def test_standardised_categories_are_still_seen_to_sum_to_one():
    # The sums of so many equal values round the same way each time.
    x, y = with_categories(rows=8000)
    data = ju.Dataset(scale(x), y)
    assert error(ju.linear.fit(data, loss="squared", l2=0), weights_of(fitted(LinearRegression(), data))) < 1e-10


def test_the_audit_refutes_weights_that_fit_as_well_but_are_not_the_shortest():
    data, request = ju.Dataset(*with_categories()), ju.Request.rows([0, 1])
    model = ju.linear.fit(data, loss="squared", l2=0)
    right = ju.unlearn(model, data, request).model
    for column in (3, slice(3)):
        coef = right.coef.copy()
        coef[column] += 1e-4
        wrong = right.replace(params={"coef": coef, "intercept": np.asarray(right.intercept - 1e-4 * (column != 3))})
        assert model.verify(wrong, request.resolve(data), None).holds is False


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [PoissonRegressor(alpha=0, **NEWTON), GammaRegressor(alpha=0, **NEWTON), LogisticRegression(C=np.inf, **NEWTON)],
)
def test_other_losses_match_a_refit_without_the_redundant_columns(estimator):
    (x, z), rng, kept = with_categories(), np.random.default_rng(1), [1, 2, 4, 5, 6]
    classes = np.digitize(z + 3 * rng.normal(size=200), np.quantile(z, [0.3, 0.6]))
    y = classes if isinstance(estimator, LogisticRegression) else rng.poisson(np.exp(z / 3 + 1)) + 1.0
    data = ju.Dataset(x[2:], y[2:], subjects=np.arange(198))
    model = ju.linear.from_sklearn(fitted(estimator, data), data)
    for request in (ju.Request.rows(range(20)), additions(data[data.x[:, 0] == 1], rng)):
        result = ju.unlearn(model, data, request)
        model, data = result.model, result.data
        kept = kept if len(data) < 180 else [0, *kept]  # the added rows are scaled, which parts the block from 1
        expected = fitted(estimator, ju.Dataset(data.x[:, kept], data.y))
        if isinstance(estimator, LogisticRegression):
            np.testing.assert_allclose(model.probabilities(data.x), expected.predict_proba(data.x[:, kept]), atol=1e-8)
        else:
            np.testing.assert_allclose(model.predict(data.x), expected.predict(data.x[:, kept]), rtol=1e-8)
        np.testing.assert_allclose(model.coef[..., 4] / 3 + model.coef[..., 5], model.coef[..., 7], atol=1e-10)
    assert model.to_sklearn().get_params() == estimator.get_params()


@pytest.mark.parametrize("column", ["its own", "none"])
@pytest.mark.parametrize(("loss", "cause"), [("poisson", "targets are all 0"), ("logistic", "separate the classes")])
def test_a_request_that_leaves_no_optimum_is_refused(loss, cause, column):
    x, y = problem()
    x[:, 0], x[:, 1:], y[:4] = (np.arange(200) < 4) ^ (column == "none"), x[:, 1:] / 100, [1, 0, 0, 0]
    y[100:] = np.arange(100) % 2
    model = ju.linear.fit(data := ju.Dataset(x, y), loss=loss, l2=0)
    with pytest.raises(ju.SolverError, match=cause):
        ju.unlearn(model, data, ju.Request.rows([0]))


@pytest.mark.parametrize("by", ["row", "subject"])
def test_influence_is_that_of_refits_even_for_the_only_holder_of_a_category(by):
    x, y = with_categories()
    data, validation = ju.Dataset(x[:150], y[:150], subjects=np.arange(150) // 2), ju.Dataset(x[150:] + 0.1, y[150:])

    def loss(rows):
        return np.mean((LinearRegression().fit(x[:150][rows], y[:150][rows]).predict(validation.x) - y[150:]) ** 2) / 2

    effect = ju.influence(ju.linear.fit(data, loss="squared", l2=0), data, validation, by=by)
    owners = data.ids if by == "row" else data.subjects
    expected = [loss(slice(None)) - loss(owners != each) for each in effect.ids[:5]]
    np.testing.assert_allclose(effect.scores[:5], expected, rtol=1e-5)


def test_columns_that_nearly_tie_are_refused():
    x, y = with_categories()
    with pytest.raises(ju.SolverError, match=r"The columns [457] are nearly"):
        ju.linear.fit(ju.Dataset(x.astype(np.float32), y), loss="squared", l2=0)
    x[:, 6] = np.where(y > 0, 0.3, 0.1 + 0.2)
    with pytest.raises(ju.SolverError, match="The columns 6 are nearly constant"):
        ju.linear.fit(ju.Dataset(x, y), loss="squared", l2=0)


def test_what_needs_an_inverse_works_only_on_independent_columns():
    x, y = problem("squared")
    model, request = ju.linear.fit(data := ju.Dataset(x, y), loss="squared", l2=0), ju.Request.rows([0])
    stepped = ju.unlearn(ju.linear.refresh(model, data), data, request, ju.linear.SecondOrder("stored")).model
    expected = weights_of(LinearRegression().fit(x[1:], y[1:]))
    assert error(stepped, expected) < 0.1 * error(model, expected)

    model = ju.linear.fit(data := ju.Dataset(*with_categories()), loss="squared", l2=0)
    assert "inverse" not in model.export()[1]
    positive = ju.Dataset(data.x, np.exp(data.y))
    for call, cause in [
        (lambda: ju.linear.refresh(model, data), "has no inverse"),
        (lambda: ju.unlearn(model, data, request, ju.linear.SecondOrder("stored")), "has no inverse"),
        (lambda: ju.unlearn(model, data, request, ju.linear.Newton(matrix_free=True)), "only the Hessian"),
        (lambda: ju.influence(ju.linear.fit(positive, loss="gamma", l2=0), positive, positive), "only least squares"),
        (lambda: ju.linear.fit(data, loss="squared", l2=0, certify=ju.linear.Certify(1, 1e-4, budget=1)), "above 0"),
    ]:
        with pytest.raises(ju.UnlearningError, match=cause):
            call()
