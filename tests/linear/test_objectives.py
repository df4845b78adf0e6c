"""Class weights, and the objectives beyond logistic and ridge regression, beside scikit-learn's own refits."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from sklearn.base import clone, is_classifier
from sklearn.linear_model import (
    GammaRegressor,
    LogisticRegression,
    PoissonRegressor,
    RidgeClassifier,
    TweedieRegressor,
)
from sklearn.svm import LinearSVC

import jaxunlearn as ju
from jaxunlearn.core.data.batches import dense
from tests.linear.oracles import error, problem, request_of, side_by_side

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore:.*[Ll]ine [Ss]earch")

TIGHT = {"tol": 1e-12, "max_iter": 1000}
NEWTON = TIGHT | {"solver": "newton-cholesky"}
GIVEN = {0: 3.0, 1: 0.5}
ESTIMATORS = {
    "logistic balanced": LogisticRegression(class_weight="balanced", **NEWTON),
    "logistic given": LogisticRegression(class_weight=GIVEN, **NEWTON),
    "liblinear balanced": LogisticRegression(class_weight="balanced", solver="liblinear", **TIGHT),
    "svm balanced": LinearSVC(class_weight="balanced", **TIGHT),
    "svm given": LinearSVC(class_weight=GIVEN, **TIGHT),
    "ridge classifier": RidgeClassifier(alpha=2.0),
    "ridge balanced": RidgeClassifier(class_weight="balanced"),
    "poisson": PoissonRegressor(alpha=0.3, **NEWTON),
    "gamma": GammaRegressor(alpha=0.3, **NEWTON),
    "tweedie 0": TweedieRegressor(alpha=0.3, **NEWTON),
    "tweedie 1": TweedieRegressor(power=1, alpha=0.3, fit_intercept=False, **NEWTON),
}


def rows_for(estimator, seed=0, *, sparse=False, weighted=False, classes=3):
    rng = np.random.default_rng(seed)
    x, y = problem(classes=2 if getattr(estimator, "solver", "") == "liblinear" else classes, seed=seed)
    if not is_classifier(estimator):
        mean = np.exp(x @ rng.normal(size=8) / 3 + 1)
        y = rng.gamma(2.0, mean) if isinstance(estimator, GammaRegressor) else rng.poisson(mean).astype(float)
    weights = rng.uniform(0.2, 2, len(y)) * (1 + (y == 1)) if weighted else None
    return ju.Dataset(scipy.sparse.csr_array(x) if sparse else x, y, weights=weights, subjects=np.arange(len(y)) // 4)


def fitted(estimator, data):
    estimator = clone(estimator)
    if isinstance(given := getattr(estimator, "class_weight", None), dict):
        estimator.set_params(class_weight={label: given[label] for label in given if label in data.y})
    return estimator.fit(dense(data.x), data.y, sample_weight=data.weights)


def weights_of(estimator):
    return side_by_side(estimator.coef_, estimator.intercept_)


def adopted(estimator, data):
    return ju.linear.from_sklearn(fitted(estimator, data), data)


def additions(data, rng, label=None):
    rows, ids = data[rng.choice(len(data), 6, replace=False)], 1000 + rng.choice(10**6, 6, replace=False)
    y = rows.y if label is None else np.full(6, label)
    return ju.Request.additions(ju.Dataset(rows.x * 1.25, y, ids=ids, subjects=ids, weights=rows.weights))


@pytest.mark.parametrize(("seed", "name"), list(enumerate(ESTIMATORS)))
@pytest.mark.parametrize("weighted", [False, True])
def test_a_chain_of_requests_follows_scikit_learns_refits(seed, name, weighted, tmp_path):
    estimator, rng = ESTIMATORS[name], np.random.default_rng([seed, weighted])
    data = rows_for(estimator, seed, sparse=(seed + weighted) % 4 == 0, weighted=weighted)
    model, kinds = adopted(estimator, data), ["rows", "subjects", "features", "values", "labels", "additions"]
    if is_classifier(estimator) and len(model.classes) > 2:
        kinds += ["classes", "a new class"]
    for kind in rng.permutation(kinds):
        new = {"additions": None, "a new class": 7}
        request = additions(data, rng, new[kind]) if kind in new else request_of(kind, data, rng)
        result = ju.unlearn(model, data, request)
        assert model.verify(result.model, request.resolve(data), None).holds, kind
        model, data, expected = result.model, result.data, fitted(estimator, result.data)
        assert result.guarantee.kind == "exact"
        assert error(model, weights_of(expected)) < (1e-6 if model.intercept_l2 else 1e-9), kind

    ju.save(model, tmp_path)
    for copy in (ju.load(tmp_path), pickle.loads(pickle.dumps(model))):
        returned, x = copy.to_sklearn(), dense(data.x)
        assert (type(returned), returned.get_params()) == (type(expected), expected.get_params())
        assert returned.coef_.shape == expected.coef_.shape
        assert returned.score(x, data.y) == pytest.approx(expected.score(x, data.y))
        for predictor in (returned, copy):
            np.testing.assert_allclose(predictor.predict(x), expected.predict(x), rtol=1e-8, atol=1e-8)
        result = ju.unlearn(copy, data, ju.Request.rows(data.ids[:9]))
        assert error(result.model, weights_of(fitted(estimator, data[9:]))) < 1e-6
