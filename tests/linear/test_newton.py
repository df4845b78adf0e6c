import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings, strategies as st
from sklearn.datasets import load_breast_cancer, load_wine

import jaxunlearn as ju
from tests.linear.oracles import error, problem, refit, request_of

KINDS = ["rows", "subjects", "features", "values", "labels", "combined"]
MODELS = [("logistic", 2), ("logistic", 3), ("squared", 1), ("squared_hinge", 2), ("squared_hinge", 3)]


@pytest.mark.parametrize(("form", "l2"), [(np.asarray, 0.01), (scipy.sparse.csr_array, 1.0), (np.asarray, 100.0)])
@pytest.mark.parametrize(("loss", "classes"), MODELS)
def test_every_request_reaches_the_refit_on_unscaled_features(loss, classes, form, l2):
    x, y = problem(loss, classes, unscaled=True)
    data = ju.Dataset(form(x), y, subjects=np.arange(len(y)) // 5)
    model = ju.linear.fit(data, loss=loss, l2=l2)
    assert error(model, refit(data, loss, l2)) < 1e-6
    rng = np.random.default_rng(1)
    for kind in KINDS + ["classes"] * (classes > 2):
        result = ju.unlearn(model, data, request_of(kind, data, rng))
        assert (result.status, result.guarantee.kind) == ("ok", "exact"), kind
        assert error(result.model, refit(result.data, loss, l2)) < 1e-6, kind


@pytest.mark.parametrize("l2", [0.01, 100.0])
@pytest.mark.parametrize("matrix_free", [False, True])
@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
def test_real_unscaled_data(load, matrix_free, l2):
    data = ju.Dataset(*load(return_X_y=True))
    model = ju.linear.fit(data, l2=l2, cache=not matrix_free)
    request = ju.Request.combine([ju.Request.rows(range(0, 150, 7)), ju.Request.features([0, 12])])
    result = ju.unlearn(model, data, request, ju.linear.Newton(matrix_free=matrix_free))
    assert result.status == "ok"
    assert error(result.model, refit(result.data, l2=l2)) < 1e-6
    assert not (matrix_free and result.diagnostics["hessians"])


@pytest.mark.parametrize(("loss", "classes"), [("logistic", 2), ("logistic", 4), ("squared", 1), ("squared_hinge", 4)])
def test_many_mixed_requests_in_a_row(loss, classes):
    x, y = problem(loss, classes, rows=256, unscaled=True)
    data = ju.Dataset(x, y, subjects=np.arange(len(y)) // 5)
    model, rng = ju.linear.fit(data, loss=loss, l2=0.1), np.random.default_rng(2)
    for turn in range(30):
        kind = "classes" if classes > 2 and turn in (8, 21) else KINDS[turn % 5]
        result = ju.unlearn(model, data, request_of(kind, data, rng))
        model, data = result.model, result.data
    assert result.guarantee.kind == "exact"
    assert error(model, refit(data, loss, 0.1)) < 1e-6


@settings(max_examples=25)
@given(
    st.sampled_from(MODELS),
    st.booleans(),
    st.floats(-2, 2),
    st.integers(0, 1000),
    st.lists(st.sampled_from(KINDS), min_size=1, max_size=3),
)
def test_weighted_rows_reach_the_refit(spec, intercept, log_l2, seed, kinds):
    (loss, classes), rng, l2 = spec, np.random.default_rng(seed), 10**log_l2
    x, y = problem(loss, classes, seed=seed)
    data = ju.Dataset(x, y, subjects=np.arange(len(y)) // 5, weights=rng.uniform(0.1, 3, len(y)))
    model = ju.linear.fit(data, loss=loss, l2=l2, intercept=intercept)
    for kind in kinds:
        result = ju.unlearn(model, data, request_of(kind, data, rng))
        model, data = result.model, result.data
    assert error(model, refit(data, loss, l2, intercept)) < 1e-6


@pytest.mark.parametrize("loss", ["logistic", "squared"])
def test_a_feature_that_only_the_forgotten_row_had_loses_its_weight(loss):
    # The stored inverse still sees a huge curvature there, so its steps are tiny long before the weight is gone.
    x, y = problem(loss)
    x[:, 0] = 0
    x[5, 0] = 1e3
    data = ju.Dataset(x, y)
    model = ju.linear.fit(data, loss=loss, l2=0.01)
    assert abs(model.coef.flat[0]) > 1e-5
    result = ju.unlearn(model, data, ju.Request.rows([5]))
    assert error(result.model, refit(result.data, loss, 0.01)) < 1e-6


@pytest.mark.parametrize("matrix_free", [False, True])
@pytest.mark.parametrize("intercept", [False, True])
def test_a_softmax_serves_features_that_drown_the_penalty(intercept, matrix_free):
    x, y = problem(classes=3)
    data = ju.Dataset(x * 1e9, y)
    model = ju.linear.fit(data, intercept=intercept)
    result = ju.unlearn(model, data, ju.Request.rows(range(20)), ju.linear.Newton(matrix_free=matrix_free))
    assert result.status == "ok"
    # The penalty is negligible in both problems, so they differ only in scale.
    expected = refit(ju.Dataset(x[20:], y[20:]), l2=1e-9, intercept=intercept)
    expected -= expected.mean(axis=0)
    np.testing.assert_allclose(result.model.coef * 1e9, expected[:, :-1], atol=1e-5)
    np.testing.assert_allclose(result.model.intercept, expected[:, -1], atol=1e-5)


@pytest.mark.parametrize(("loss", "classes"), [("logistic", 3), ("squared_hinge", 2)])
def test_large_separable_features(loss, classes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 8))
    y = (x @ rng.normal(size=(8, classes))).argmax(axis=1)
    data = ju.Dataset(x * 1e5, y)
    result = ju.unlearn(ju.linear.fit(data, loss=loss, l2=0.01), data, ju.Request.rows(range(20)))
    assert result.status == "ok"
    # Scaling the features by s is the same as dividing l2 by s².
    small = ju.linear.fit(ju.Dataset(x[20:], y[20:]), loss=loss, l2=1e-12)
    np.testing.assert_allclose(result.model.coef * 1e5, small.coef, atol=1e-6 * np.linalg.norm(small.coef))
    np.testing.assert_array_equal(result.model.predict(result.data.x), result.data.y)


def test_an_optimum_of_zero_is_reached():
    data = ju.Dataset([[1.0], [1.0], [1.0]], [0, 1, 1])
    result = ju.unlearn(ju.linear.fit(data, intercept=False), data, ju.Request.rows([2]))
    assert result.status == "ok"
    assert abs(result.model.coef.item()) < 1e-12


def test_classes_leave_and_join_with_their_rows():
    x, y = problem(classes=3)
    data = ju.Dataset(x, np.array(["cat", "dog", "eel"])[y])
    model = ju.linear.fit(data)
    fewer = ju.unlearn(model, data, ju.Request.rows(data.ids[y == 1]))
    assert fewer.model.classes.tolist() == ["cat", "eel"]
    assert set(fewer.model.predict(x)) == {"cat", "eel"}
    more = ju.unlearn(fewer.model, fewer.data, ju.Request.corrections(fewer.data.ids[:9], y=["antelope"] * 9))
    assert more.model.classes.tolist() == ["antelope", "cat", "eel"]
    assert error(more.model, refit(more.data)) < 1e-6


def test_an_unconverged_solve_says_so():
    data = ju.Dataset(*problem())
    with pytest.raises(ju.ForgettingError, match="Newton missed its target") as failure:
        ju.unlearn(ju.linear.fit(data), data, ju.Request.rows(range(100)), ju.linear.Newton(max_steps=1))
    result = failure.value.result
    assert (result.status, result.guarantee.kind) == ("target_not_reached", "empirical")
    assert error(result.model, refit(result.data)) > 1e-6


def test_a_hessian_too_large_to_hold_is_never_built():
    x = scipy.sparse.random_array((200, 70_000), density=1e-4, rng=0, format="csr")
    data = ju.Dataset(x, np.arange(200) % 2)
    model = ju.linear.fit(data)
    result = ju.unlearn(model, data, ju.Request.rows(range(20)))
    used = np.unique(result.data.x.indices)
    # Only the span of the rows matters, so the oracle can work in it.
    left, sizes, right = np.linalg.svd(result.data.x[:, used].toarray(), full_matrices=False)
    small = refit(ju.Dataset(left * sizes, result.data.y))
    expected = np.zeros((1, 70_001))
    expected[0, used], expected[0, -1] = small[0, :-1] @ right, small[0, -1]
    assert error(result.model, expected) < 1e-6
    with pytest.raises(ju.UnsupportedError, match="over the limit"):
        ju.linear.refresh(model, data)


def test_many_blocks_and_a_shrinking_view(monkeypatch):
    monkeypatch.setattr("jaxunlearn.curvature.convex.rows.design._DENSE_BLOCK_VALUES", 1)
    x, y = problem(rows=750)
    data = ju.Dataset(x.astype(np.float32), y)
    model = ju.linear.fit(data, l2=10.0)
    for ids in (range(425), range(725, 750)):
        result = ju.unlearn(model, data, ju.Request.rows(ids))
        model, data = result.model, result.data
    assert error(model, refit(ju.Dataset(data.x.astype(np.float64), data.y), l2=10.0)) < 1e-6
