import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.linear_model import Lasso, LogisticRegression, Ridge, TweedieRegressor
from sklearn.preprocessing import scale
from sklearn.svm import LinearSVC

import jaxunlearn as ju
from tests.linear.oracles import error, problem, side_by_side

TIGHT = {"tol": 1e-12, "max_iter": 10_000}


@pytest.mark.parametrize(
    ("estimator", "classes"),
    [
        (LogisticRegression(C=0.3, solver="newton-cholesky", **TIGHT), 2),
        (LogisticRegression(C=3.0, solver="newton-cg", **TIGHT), 3),
        (LogisticRegression(solver="liblinear", intercept_scaling=0.5, **TIGHT), 2),
        (LogisticRegression(solver="newton-cg", fit_intercept=False, **TIGHT), 3),
        (LinearSVC(C=0.2, **TIGHT), 2),
        (LinearSVC(intercept_scaling=3.0, **TIGHT), 3),
        (Ridge(alpha=4.0), 1),
    ],
)
def test_an_estimator_goes_in_forgets_and_comes_back(estimator, classes):
    x, y = problem("squared" if classes == 1 else "logistic", classes)
    data = ju.Dataset(x, y)
    model = ju.linear.from_sklearn(estimator.fit(x, y), data)
    np.testing.assert_array_equal(model.coef, estimator.coef_)
    result = ju.unlearn(model, data, ju.Request.rows(range(30)))
    expected, returned = clone(estimator).fit(x[30:], y[30:]), result.model.to_sklearn()
    assert error(result.model, side_by_side(expected.coef_, expected.intercept_)) < 1e-6
    assert type(returned) is type(estimator)
    assert (returned.coef_.shape, np.shape(returned.intercept_)) == (
        expected.coef_.shape,
        np.shape(expected.intercept_),
    )
    for predictor in (returned, result.model):
        np.testing.assert_allclose(predictor.predict(x), expected.predict(x), atol=1e-5)
    if isinstance(estimator, LogisticRegression):
        np.testing.assert_allclose(result.model.probabilities(x), expected.predict_proba(x), atol=1e-5)
    again = ju.linear.from_sklearn(returned, result.data)
    assert (again.l2, again.intercept_l2) == pytest.approx((model.l2, model.intercept_l2))


def test_a_penalised_intercept_is_liblinears():
    x, y = problem()
    model = ju.linear.fit(ju.Dataset(x, y), loss="squared_hinge", l2=50.0, penalize_intercept=True)
    expected = LinearSVC(C=0.02, **TIGHT).fit(x, y)
    assert error(model, side_by_side(expected.coef_, expected.intercept_)) < 1e-6


@pytest.mark.parametrize(
    ("estimator", "cause"),
    [
        (Lasso(), "not a Lasso. Fit one of those"),
        (LinearSVC(penalty="l1"), "penalty='l1'"),
        (LinearSVC(loss="hinge"), "loss='hinge'"),
        (LogisticRegression(l1_ratio=1, solver="liblinear"), "l1_ratio=1"),
        (TweedieRegressor(power=1.5), "power=1.5"),
        (Ridge(positive=True), "positive=True"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_estimator_with_another_objective_is_refused(estimator, cause):
    x, y = problem()
    with pytest.raises(ju.UnsupportedError, match=cause):
        ju.linear.from_sklearn(estimator.fit(x, y), ju.Dataset(x, y))


def test_an_estimator_of_other_data_is_refused():
    x, y = problem()
    estimator = LogisticRegression().fit(x, y)
    for data, cause in [((x, 1 - y), "not trained on it"), ((x[:, 1:], y), "8 features"), ((x, y + 1), "classes")]:
        with pytest.raises(ju.InputError, match=cause):
            ju.linear.from_sklearn(estimator, ju.Dataset(*data))
    with pytest.raises(ju.InputError, match="not fitted"):
        ju.linear.from_sklearn(LogisticRegression(), ju.Dataset(x, y))


def test_a_frame_is_matched_to_the_estimator_by_name(tmp_path):
    x, y = problem(columns=3)
    frame, other = pd.DataFrame(x, columns=["age", "income", "debt"]), ["debt", "age", "income"]
    estimator, data = LogisticRegression(solver="newton-cg", **TIGHT).fit(frame, y), ju.Dataset(frame[other], y)
    request = ju.Request.combine([ju.Request.rows([0]), ju.Request.features([0])])
    ju.save(ju.unlearn(ju.linear.from_sklearn(estimator, data), data, request).model, tmp_path)
    model, expected = ju.load(tmp_path), clone(estimator).fit(frame[1:].assign(debt=0.0), y[1:])
    np.testing.assert_allclose(model.to_sklearn().coef_, expected.coef_, atol=1e-8)
    for rows in (frame, frame[other], data.x):
        np.testing.assert_allclose(model.logits(rows), expected.decision_function(frame), atol=1e-7)
    with pytest.raises(ValueError, match="same order"):
        model.to_sklearn().predict(frame[other])
    with pytest.raises(ju.InputError, match="lacks columns 'age'"):
        ju.linear.from_sklearn(estimator, ju.Dataset(frame.rename(columns={"age": "years"}), y))


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize(("estimator", "offset"), [(LogisticRegression(), 0), (LinearSVC(), 0), (Ridge(), 10**6)])
def test_an_estimator_with_weights_that_the_data_lacks_is_refused(estimator, offset, cache):
    x, y = problem()
    weights, y = 1.0 + 2 * y, y + offset
    estimator.fit(x, y, sample_weight=weights)
    ju.linear.from_sklearn(estimator, ju.Dataset(x, y, weights=weights), cache=cache)
    with pytest.raises(ju.InputError, match=r"far from the optimum.*sample_weight"):
        ju.linear.from_sklearn(estimator, ju.Dataset(x, y), cache=cache)


@pytest.mark.filterwarnings("ignore")
def test_an_ordinary_fit_is_adopted_and_an_unfinished_one_is_not():
    x, y = load_breast_cancer(return_X_y=True)
    for estimator, rows in [
        (LogisticRegression(), (scale(x), y)),
        (LinearSVC(), (x, y)),
        (LinearSVC(), load_wine(return_X_y=True)),
        (LogisticRegression(), load_digits(return_X_y=True)),
    ]:
        model = ju.linear.from_sklearn(estimator.fit(*rows), ju.Dataset(*rows))
        np.testing.assert_array_equal(model.coef, estimator.coef_)
    with pytest.raises(ju.InputError, match="higher max_iter"):
        ju.linear.from_sklearn(LogisticRegression(solver="lbfgs", max_iter=20).fit(x, y), ju.Dataset(x, y))


def test_an_estimator_comes_back_with_its_settings(tmp_path):
    x, y = problem()
    estimator = LogisticRegression(C=0.3, solver="newton-cg", tol=1e-7, max_iter=np.int64(321), random_state=4)
    ju.save(ju.linear.from_sklearn(estimator.fit(x, y), ju.Dataset(x, y)), tmp_path)
    assert ju.load(tmp_path).to_sklearn().get_params() == estimator.get_params()


@pytest.mark.filterwarnings("error")
def test_our_own_model_comes_back_with_nothing_that_is_deprecated():
    x, y = problem()
    returned = ju.linear.fit(ju.Dataset(x, y), l2=3.0, penalize_intercept=True).to_sklearn()
    assert clone(returned).fit(x, y).solver == LogisticRegression().solver
