"""Class weights, and the objectives beyond logistic and ridge regression, beside scikit-learn's own refits."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from sklearn.base import clone, is_classifier
from sklearn.linear_model import (
    GammaRegressor,
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
    RidgeClassifier,
    TweedieRegressor,
)
from sklearn.svm import LinearSVC

import jaxunlearn as ju
from jaxunlearn.core.data.batches import dense
from tests.linear import hostile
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
    "least squares": LinearRegression(),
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
def test_a_chain_of_requests_follows_scikit_learns_refits(seed, name, tmp_path):
    estimator, rng = ESTIMATORS[name], np.random.default_rng(seed)
    # Each sparse problem compiles kernels of its own.
    data = rows_for(estimator, seed, sparse=name == "poisson", weighted="balanced" in name or seed % 2)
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


def test_on_hostile_problems_the_tolerance_bounds_the_distance_to_a_decimal_solve():
    found = [hostile.trial(*case(seed)) for case in (hostile.penalised, hostile.unpenalised) for seed in range(12)]
    solved = [each for each in found if each is not None]
    assert None not in found[:12]
    assert len(solved) >= 21
    assert [each for each in solved if each.distance > each.tolerance or not each.verified] == []


@pytest.mark.parametrize("name", ["logistic balanced", "svm balanced", "ridge balanced", "poisson", "gamma"])
def test_fit_minimises_what_the_estimator_does(name):
    estimator = ESTIMATORS[name]
    like = adopted(estimator, data := rows_for(estimator, weighted=True))
    settings = {"penalize_intercept": "svm" in name, "class_weight": getattr(estimator, "class_weight", None)}
    model = ju.linear.fit(data, loss=like.loss_name, l2=like.l2, **settings)
    assert error(model, weights_of(like.to_sklearn())) < 1e-6
    again = model.to_sklearn().set_params(**{key: estimator.get_params()[key] for key in TIGHT if "ridge" not in name})
    assert error(model, weights_of(fitted(again, data))) < 1e-5


@pytest.mark.parametrize("name", ["logistic balanced", "svm given", "poisson", "tweedie 0"])
def test_the_one_step_methods_aim_at_the_refit(name):
    estimator = ESTIMATORS[name]
    model = adopted(estimator, data := rows_for(estimator, weighted=True))
    request = ju.Request.rows(data.ids[data.y == 1][:1] if is_classifier(estimator) else [0])
    expected = weights_of(fitted(estimator, after := request.resolve(data).after))
    moves = error(model, expected)
    # A true Newton step squares the error.
    for method, share in [(ju.linear.SecondOrder(), 3 * moves), (ju.linear.SecondOrder("stored"), 0.25)]:
        assert error(ju.unlearn(model, data, request, method).model, expected) < share * moves
    # The weights were optimal before, so G is the whole gradient after.
    moved = ju.unlearn(model, data, request, ju.linear.FirstOrder(1.0)).model
    step = side_by_side(moved.coef - model.coef, moved.intercept - model.intercept)
    assert np.linalg.norm(step) == pytest.approx(ju.linear.gradient_residual(model, after), rel=1e-4)
    if "balanced" not in name:
        rows = data[np.isin(data.ids, request.resolve(data).forget.ids)]
        rows = ju.Dataset(rows.x, rows.y, ids=rows.ids, weights=rows.weights, partial=True)
        assert (
            error(ju.unlearn(model, rows, request, ju.linear.FirstOrder(1.0)).model, weights_of(moved.to_sklearn()))
            < 1e-12
        )


def test_finetuning_descends_the_weighted_objective():
    data = rows_for(estimator := ESTIMATORS["svm given"])
    request, method = ju.Request.rows(range(40)), ju.linear.Finetune(0.1, epochs=400, batch_size=160)
    result = ju.unlearn(adopted(estimator, data), data, request, method)
    assert error(result.model, weights_of(fitted(estimator, result.data))) < 0.02


def test_balanced_weights_need_all_the_rows():
    model = adopted(ESTIMATORS["logistic balanced"], data := rows_for(ESTIMATORS["logistic balanced"]))
    rows = ju.Dataset(data.x[:2], data.y[:2], ids=[0, 1], partial=True)
    for method in (ju.linear.SecondOrder("stored"), ju.linear.FirstOrder(0.1)):
        with pytest.raises(ju.UnsupportedError, match="moves the weight of every row"):
            ju.unlearn(model, rows, ju.Request.rows([0]), method)


@pytest.mark.parametrize("settings", [{"class_weight": "balanced"}, {"loss": "poisson", "l2": 0.3}])
def test_a_certificate_pays_for_the_objective_that_has_moved(settings):
    data = rows_for(ESTIMATORS["poisson" if "loss" in settings else "logistic given"])
    settings = settings | {"penalize_intercept": True, "certify": ju.linear.Certify(1.0, 1e-4, budget=0.5, seed=0)}
    model, request = ju.linear.fit(data, **settings), ju.Request.rows([0, 1])
    result = ju.unlearn(model, data, request)
    assert error(result.model, weights_of(ju.linear.fit(result.data, **settings).to_sklearn())) < 1e-10
    stepped = ju.unlearn(model, data, request, ju.linear.SecondOrder("stored"))
    assert 1e-4 < stepped.diagnostics["residual"] < 0.5


@pytest.mark.parametrize("name", ["logistic balanced", "poisson", "least squares"])
def test_the_audit_refutes_weights_that_are_not_the_refits(name):
    estimator, request = ESTIMATORS[name], ju.Request.rows([0])
    model = adopted(estimator, data := rows_for(estimator, weighted=True))
    change, result = request.resolve(data), ju.unlearn(model, data, request)
    weights = change.after.weights
    if name == "poisson":  # the penalty of the rows as they were
        stale = clone(estimator).set_params(alpha=0.3 * data.weights.sum() / weights.sum())
    elif name == "logistic balanced":  # the class weights likewise
        totals = np.bincount(data.y, data.weights)
        stale = clone(estimator).set_params(class_weight=dict(enumerate(totals.mean() / totals)))
    wrong = model.to_sklearn() if name == "least squares" else fitted(stale, change.after)
    claimed = result.model.replace(params={"coef": wrong.coef_, "intercept": np.asarray(wrong.intercept_)})
    assert model.verify(claimed, change, None).holds is False


@pytest.mark.parametrize("name", ["logistic balanced", "ridge balanced", "svm given", "poisson", "tweedie 0"])
def test_influence_counts_what_a_subject_does_to_the_rest_of_the_objective(name, monkeypatch):
    monkeypatch.setattr("jaxunlearn.linear.influence._MOST_REFITS", 0)
    estimator = ESTIMATORS[name]
    rows = rows_for(estimator, weighted=True)
    data, validation = rows[:160], ju.Dataset(rows.x[160:], rows.y[160:])
    model = adopted(estimator, data)

    def loss(model):
        return np.mean(ju.audit.per_sample_loss(model, validation))

    effect = ju.influence(model, data, validation, by="subject")
    truth = [loss(model) - loss(ju.unlearn(model, data, ju.Request.subjects([each])).model) for each in effect.ids[:12]]
    share = {"tweedie 0": 1e-3, "svm given": 0.2}.get(name, 0.06)
    assert np.linalg.norm(effect.scores[:12] - truth) < share * np.linalg.norm(truth)
    monkeypatch.setattr("jaxunlearn.linear.influence.MOST_WORK", 0)
    assert np.corrcoef(ju.influence(model, data, validation, by="subject").scores[:12], truth)[0, 1] > 0.9


@pytest.mark.parametrize("name", ["logistic balanced", "poisson"])
def test_an_inverse_is_saved_only_while_it_is_fresh(name):
    model = adopted(ESTIMATORS[name], data := rows_for(ESTIMATORS[name]))
    result = ju.unlearn(model, data, ju.Request.rows([0]))
    fresh, edited = ju.linear.refresh(result.model, result.data), model.replace(class_weight=None, mean_loss=False)
    assert ["inverse" in each.export()[1] for each in (model, result.model, fresh, edited)] == [
        True,
        False,
        True,
        False,
    ]


def test_a_log_link_survives_outputs_that_would_overflow():
    estimator = ESTIMATORS["poisson"]
    data = rows_for(estimator)
    model = adopted(estimator, data)
    far = ju.Dataset(1e4 * np.sign(model.coef)[None], [3.0], ids=[900], subjects=[900])
    result = ju.unlearn(model, data, ju.Request.additions(far))
    assert result.guarantee.kind == "exact"
    assert error(result.model, weights_of(fitted(estimator, result.data))) < 1e-8


def test_targets_and_class_weights_that_make_no_sense_are_refused():
    x, y = problem()
    for settings, targets, cause in [
        ({"loss": "poisson"}, y - 0.5, "targets of 0 or more"),
        ({"loss": "gamma"}, y, "targets above 0"),
        ({"loss": "poisson"}, 0 * y, "Every target would be 0"),
        ({"loss": "poisson"}, np.ones((200, 2)), "one target a row"),
        ({"loss": "squared", "class_weight": "balanced"}, y, "has no classes"),
        ({"class_weight": "auto"}, y, "must be None"),
        ({"class_weight": {0: 0}}, y, r"class_weight\[0\] must be"),
        ({"class_weight": {"1": 2}}, y, "names '1'"),
    ]:
        with pytest.raises(ju.InputError, match=cause):
            ju.linear.fit(ju.Dataset(x, targets), **settings)
    model = ju.linear.fit(data := ju.Dataset(x, y), loss="poisson")
    for request, cause in [
        (ju.Request.corrections([5], y=[-1]), "the rows 5 have -1"),
        (ju.Request.additions(ju.Dataset(x[:1], [-2], ids=[900])), "the rows 900 have -2"),
        (ju.Request.rows(np.flatnonzero(y)), "Every target would be 0"),
    ]:
        with pytest.raises(ju.InputError, match=cause):
            ju.unlearn(model, data, request)
