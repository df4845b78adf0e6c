"""Requests on whole pipelines: what comes back, what is left of the erased, and what is never done twice."""

import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
from sklearn import linear_model, preprocessing as pre
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, RandomizedSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import jaxunlearn as ju
from jaxunlearn.checkpoint.estimators import state_digest
from tests.linear.pipelines.cases import (
    NUMBERS,
    SECRETS,
    assert_refit,
    assert_same,
    dataset,
    logistic,
    outputs,
    refit,
    table,
    usual,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
X, Y = table()
ERASE = ju.Request.subjects(["P0"])
TOKENISED = []


def tokenise(text):
    TOKENISED.append(text)
    return text.split()


def adopted(pipeline, x=X, y=Y):
    data = dataset(x, y)
    return ju.linear.from_sklearn(refit(pipeline, x, y), data), data


def secrets_in(content):
    return [word for word in SECRETS for code in ("utf-8", "utf-32-le") if word.encode(code) in content]


@pytest.mark.parametrize(
    ("pipeline", "dtype"),
    [
        (usual(), "category"),
        (usual(text=(TfidfVectorizer(min_df=2), "text")), object),
        (usual(categories=(pre.OrdinalEncoder(), ["city"])), "category"),
    ],
)
def test_nothing_of_the_erased_is_pickled_or_saved(pipeline, dtype, tmp_path):
    model, data = adopted(pipeline, X.astype({"city": dtype}))
    assert secrets_in(pickle.dumps(model))
    result = ju.unlearn(model, data, ERASE)
    ju.save(result.model, tmp_path / "model")
    ju.save(result.data, tmp_path / "data")
    loaded = ju.load(tmp_path / "model")
    kept = [pickle.dumps(each) for each in (result, result.model.to_sklearn(), loaded, result.model.export())]
    assert not secrets_in(b"".join(kept + [each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()]))

    for model, data in ((loaded, ju.load(tmp_path / "data")), pickle.loads(pickle.dumps((result.model, result.data)))):
        assert model.guarantee == result.guarantee
        np.testing.assert_array_equal(model.probabilities(X[2:]), result.model.probabilities(X[2:]))
        assert_refit(ju.unlearn(model, data, ju.Request.rows([2])), pipeline, X[3:], Y[3:])


def test_the_stored_sample_keeps_opening(monkeypatch, tmp_path):
    """scikit-learn 1.8 wrote it, from `usual()` on `table()` after ERASE, with those rows beside it."""
    folder = shutil.copytree(Path(__file__).with_name("format_2"), tmp_path / "sample")
    model, data = ju.load(folder / "model"), ju.load(folder / "rows")
    expected = refit(usual(), data.x, data.y).predict_proba(X)
    np.testing.assert_allclose(model.to_sklearn().predict_proba(X), expected, atol=1e-6)
    assert_refit(ju.unlearn(model, data, ju.Request.rows([2])), model.to_sklearn(), data.x[1:], data.y[1:])
    if not sklearn.__version__.startswith("1.8."):
        monkeypatch.setattr(pre.StandardScaler, "transform", lambda self, x: x)
        with pytest.raises(ju.StorageError, match="does not repeat"):
            ju.load(folder / "model")


def test_the_steps_have_the_same_bits_as_if_an_outlier_had_never_been_there():
    x = X.assign(income=X.income.mask(X.index == 0, 1e30))
    after = ju.unlearn(*adopted(usual(), x), ERASE).model.to_sklearn()
    never = ju.unlearn(*adopted(usual(), X[1:], Y[1:]), ju.Request.rows([1])).model.to_sklearn()
    assert state_digest(after[0]) == state_digest(never[0])


def test_only_new_texts_are_cut_into_words_and_the_arguments_stay_as_they_were():
    pipeline = usual(text=(TfidfVectorizer(tokenizer=tokenise, min_df=2), "text"))
    model, data = adopted(pipeline)
    before, (new, labels) = pickle.dumps(model), table(2, 5, 100)
    new["text"] = ["quetzal bal", "nova"]
    TOKENISED.clear()
    request = ju.Request.combine([ju.Request.rows([5]), ju.Request.additions(dataset(new, labels))])
    first, again = (ju.unlearn(model, data, request) for _ in range(2))
    last = ju.unlearn(first.model, first.data, ju.Request.features(["age"]))
    ju.unlearn(last.model, last.data, ju.Request.corrections([7], y=["low" if Y[7] == "mid" else "mid"]))
    assert new.text.tolist() * 2 == TOKENISED
    assert first.diagnostics["refitted"] == []
    assert "note" not in first.diagnostics
    assert pickle.dumps(model) == before
    np.testing.assert_array_equal(first.model.head.coef, again.model.head.coef)
    assert_refit(first, pipeline, pd.concat([X.drop(5), new]), pd.concat([Y.drop(5), labels]))


def test_two_pipelines_on_one_dataset_do_not_share_counts():
    pipelines = [
        usual(text=(TfidfVectorizer(analyzer=each), "text")) for each in (lambda t: [t[:2]], lambda t: [t[-2:]])
    ]
    data = dataset(X, Y)
    models = [ju.linear.from_sklearn(refit(each, X, Y), data) for each in pipelines]
    for model, pipeline in zip(models, pipelines, strict=True):
        assert_refit(ju.unlearn(model, data, ERASE), pipeline, X[2:], Y[2:])


def test_classes_leave_and_come():
    x, y = table(classes=3)
    result = ju.unlearn(*adopted(usual(), x, y), ju.Request.classes(["low"]))
    assert_refit(result, usual(), x[y != "low"], y[y != "low"])
    result = ju.unlearn(result.model, result.data, ju.Request.additions(dataset(x[y == "low"], y[y == "low"])))
    assert_refit(result, usual(), x, y)
    np.testing.assert_array_equal(result.model.predict(x), refit(usual(), x, y).predict(x))


NUMERIC = X[NUMBERS].fillna(20.0)


@pytest.mark.parametrize(
    ("x", "steps"),
    [
        (X.text.tolist(), [CountVectorizer()]),
        (X.text, [TfidfVectorizer(dtype=np.float32), pre.FunctionTransformer(lambda x: x.astype(np.float64))]),
        (pd.DataFrame(X[NUMBERS].to_numpy()), [SimpleImputer(), pre.StandardScaler(copy=False)]),
        (NUMERIC.to_numpy(), [ColumnTransformer([("a", pre.StandardScaler(), [1, 0])], remainder="passthrough")]),
        (scipy.sparse.csr_array(NUMERIC), [pre.MaxAbsScaler()]),
        (NUMERIC, [pre.StandardScaler().set_output(transform="pandas")]),
        (NUMERIC, []),
        (NUMERIC.assign(rate=1000.1), [pre.StandardScaler(), pre.MaxAbsScaler()]),
        (X[["city", "plan"]], [pre.TargetEncoder(cv=3, shuffle=False)]),
    ],
)
def test_rows_of_every_form(x, steps):
    pipeline = make_pipeline(*steps, logistic())
    assert_refit(ju.unlearn(*adopted(pipeline, x), ERASE), pipeline, x[2:], Y[2:])


def test_columns_go_by_name():
    data = dataset(X.iloc[:, ::-1], Y)
    result = ju.unlearn(ju.linear.from_sklearn(refit(usual(), X, Y), data), data, ERASE)
    assert_refit(result, usual(), X[2:], Y[2:])
    np.testing.assert_array_equal(result.model.logits(result.data), result.model.logits(X[2:].assign(note="")))


@pytest.mark.parametrize(
    "last",
    [
        LinearSVC(class_weight="balanced", tol=1e-10, dual=False),
        linear_model.PoissonRegressor(alpha=0.1, solver="newton-cholesky", tol=1e-12),
        GridSearchCV(logistic(), {"C": [0.01, 1.0]}, cv=2),
        linear_model.LogisticRegressionCV(Cs=3, cv=2, solver="newton-cholesky", tol=1e-12),
        linear_model.RidgeCV(),
        linear_model.LinearRegression(),
    ],
)
def test_other_last_steps_with_weights(last):
    y = X.visits if type(last).__name__ in ("PoissonRegressor", "RidgeCV", "LinearRegression") else Y
    pipeline, weights = usual(last).set_params(columns__sparse_threshold=0), 1.0 + X.index.to_numpy() % 3
    data = dataset(X, y, weights=weights)
    model = ju.linear.from_sklearn(refit(pipeline, X, y, model__sample_weight=weights), data)
    assert_refit(ju.unlearn(model, data, ERASE), pipeline, X[2:], y[2:], model__sample_weight=weights[2:])


def test_a_search_is_run_again_and_may_choose_otherwise(tmp_path):
    search = GridSearchCV(usual(), {"model__C": [1e-3, 10.0]}, cv=GroupKFold(2), scoring="neg_log_loss")
    noise = pd.Series(np.random.default_rng(0).permutation(Y), Y.index)
    data, groups = dataset(X, noise), np.array([f"P{at // 2}" for at in X.index])
    fitted = refit(search, X, noise, groups=groups)
    clear = np.where(X.age > 40, "low", "mid")
    request = ju.Request.combine([ERASE, ju.Request.corrections(X.index, y=clear)])
    result = ju.unlearn(ju.linear.from_sklearn(fitted, data), data, request)
    assert_refit(result, search, X[2:], clear[2:], groups=groups[2:])
    assert result.model.to_sklearn().best_params_ != fitted.best_params_
    assert not secrets_in(pickle.dumps(result.model))
    ju.save(result.model, tmp_path)
    assert_same(ju.load(tmp_path).to_sklearn(), result.model.to_sklearn())


@pytest.mark.parametrize(
    "pipeline",
    [
        usual(text=(make_pipeline(TfidfVectorizer(), TruncatedSVD(2, n_iter=0, n_oversamples=1)), "text")),
        usual(categories=(pre.TargetEncoder(cv=3), ["city"])),
        RandomizedSearchCV(usual(), {"model__C": np.logspace(-1, 1, 99)}, n_iter=1, cv=KFold(2, shuffle=True)),
    ],
)
def test_unseeded_steps_follow_the_seed_and_leave_the_global_generator_alone(pipeline):
    model, data = adopted(pipeline)
    state = pickle.dumps(np.random.get_state())  # noqa: NPY002
    first, again, other = (ju.unlearn(model, data, ERASE, seed=seed).model for seed in (1, 1, 2))
    assert pickle.dumps(np.random.get_state()) == state  # noqa: NPY002
    np.testing.assert_array_equal(first.logits(X[2:]), again.logits(X[2:]))
    assert np.abs(first.logits(X[2:]) - other.logits(X[2:])).max() > 1e-4
    assert model.verify(first, ERASE.resolve(data), None).holds


def test_a_cache_on_disk_is_not_used_and_own_lists_are_kept(tmp_path):
    pipeline = usual(text=(CountVectorizer(vocabulary=["bal", "zanzibar"]), "text")).set_params(memory=str(tmp_path))
    model, data = adopted(pipeline)
    files = set(tmp_path.rglob("*"))
    result = ju.unlearn(model, data, ERASE)
    assert set(tmp_path.rglob("*")) == files
    assert re.search("columns__text__vocabulary.*memory=", result.diagnostics["note"])
    assert_refit(result, pipeline.set_params(memory=None), X[2:], Y[2:])
    assert result.model.head.coef[0, -1] == 0


@pytest.mark.parametrize("names", [["age"], ["text"], ["city", "income"]])
def test_a_revoked_column_leaves_a_column_transformer(names, tmp_path):
    result = ju.unlearn(*adopted(usual()), ju.Request.features(names))
    ju.save(result.model, tmp_path)
    result = ju.unlearn(ju.load(tmp_path), result.data, ju.Request.rows([9]))
    without = usual()
    without[0].transformers = [
        (name, step, own if isinstance(own, str) else [each for each in own if each not in names])
        for name, step, own in without[0].transformers
        if own not in names
    ]
    expected, ours = refit(without, X.drop(9), Y.drop(9)).predict_proba(X), result.model.to_sklearn()
    for x in (X, X.drop(columns=names)):
        np.testing.assert_allclose(ours.predict_proba(x), expected, atol=1e-6)
        np.testing.assert_allclose(result.model.probabilities(x), expected, atol=1e-6)
    assert (b"zanzibar" in pickle.dumps(result.model)) == ("text" not in names)
    assert (b"Oslo" in pickle.dumps(result.model)) == ("city" not in names)


@pytest.mark.parametrize(
    ("x", "step", "masked"),
    [
        (NUMERIC, pre.StandardScaler(), False),
        (NUMERIC, pre.Normalizer(), True),
        (NUMERIC.to_numpy(), pre.Normalizer(), True),
        (scipy.sparse.csr_array(NUMERIC), pre.Normalizer(), True),
        (NUMERIC, ColumnTransformer([("all", pre.Normalizer(), NUMBERS)]), True),
        (X[["city", "visits"]], pre.OneHotEncoder(), True),
    ],
)
def test_any_other_revoked_column_is_blank_in_every_input(x, step, masked):
    pipeline = make_pipeline(step, logistic())
    result = ju.unlearn(*adopted(pipeline, x), ju.Request.features([0]))
    blank = result.data.x if x is not NUMERIC else x.assign(age=0.0)
    expected, ours = outputs(refit(pipeline, blank, Y), blank), result.model.to_sklearn()
    np.testing.assert_allclose(ours.predict_proba(x), expected, atol=1e-6)
    np.testing.assert_allclose(result.model.probabilities(x), expected, atol=1e-6)
    assert len(ours) == 2 + masked
    assert b"jaxunlearn" not in pickle.dumps(ours)


@pytest.mark.parametrize("remainder", ["passthrough", pre.Normalizer()])
def test_a_revoked_column_does_not_fall_to_the_remainder(remainder):
    x = X[["text", "age", "visits"]]
    pipeline = make_pipeline(ColumnTransformer([("text", TfidfVectorizer(), "text")], remainder=remainder), logistic())
    result = ju.unlearn(*adopted(pipeline, x), ju.Request.features(["text"]))
    result = ju.unlearn(result.model, result.data, ERASE)
    expected = refit(make_pipeline(remainder, logistic()), x.iloc[2:, 1:], Y[2:]).predict_proba(x.iloc[:, 1:])
    np.testing.assert_allclose(result.model.to_sklearn().predict_proba(x), expected, atol=1e-6)


def test_a_request_that_a_step_cannot_serve_names_it():
    model, data = adopted(usual(text=(TfidfVectorizer(token_pattern="zanzibar"), "text")))
    with pytest.raises(ju.UnsupportedError, match=r"'columns__text', a TfidfVectorizer.*empty vocabulary"):
        ju.unlearn(model, data, ERASE)
    with pytest.raises(ju.RequestError, match="no feature"):
        ju.unlearn(model, data, ju.Request.features(X.columns))
    with pytest.raises(ju.UnsupportedError, match=r"Newton"):
        ju.unlearn(model, data, ERASE, ju.linear.SecondOrder())


@pytest.mark.parametrize("chosen", [[0, 1], ["age", "income"]])
def test_a_revoked_column_keeps_its_place_for_a_later_step_that_picks_columns(chosen):
    first = ColumnTransformer([("filled", SimpleImputer(), NUMBERS)], verbose_feature_names_out=False)
    second = ColumnTransformer([("scaled", pre.StandardScaler(), chosen)])
    pipeline = make_pipeline(first.set_output(transform="pandas"), second, logistic())
    result = ju.unlearn(*adopted(pipeline, NUMERIC), ju.Request.features(["age"]))
    blank = NUMERIC.assign(age=0.0)
    expected = refit(pipeline, blank, Y).predict_proba(blank)
    np.testing.assert_allclose(result.model.to_sklearn().predict_proba(NUMERIC), expected, atol=1e-6)


def by_dtype(x):
    return np.column_stack([x.seen.dt.tz_convert("Europe/Oslo").dt.hour * x.age / 50, x.city.cat.codes])


def test_a_served_pipeline_blanks_a_column_in_its_own_dtype():
    seen = pd.to_datetime(X.visits, unit="h", utc=True)
    x = X.assign(seen=seen, city=X.city.astype("category"))
    pipeline = make_pipeline(pre.FunctionTransformer(by_dtype), logistic())
    result = ju.unlearn(*adopted(pipeline, x), ju.Request.features(["seen", "city"]))
    expected = refit(pipeline, result.data.x, Y).predict_proba(result.data.x)
    for rows in (x, x.drop(columns="seen")):
        np.testing.assert_allclose(result.model.to_sklearn().predict_proba(rows), expected, atol=1e-6)


def test_a_pipeline_that_was_fitted_on_an_array_of_objects_takes_one():
    x, pipeline = X[["city", "visits"]], make_pipeline(pre.OneHotEncoder(), logistic())
    data = dataset(x, Y)
    model = ju.linear.from_sklearn(refit(pipeline, x.to_numpy(), Y), data)
    model = ju.unlearn(model, data, ju.Request.features(["city"])).model
    blank = x.assign(city="").to_numpy()
    for probabilities in (model.probabilities, model.to_sklearn().predict_proba):
        np.testing.assert_allclose(probabilities(x.to_numpy()), outputs(refit(pipeline, blank, Y), blank), atol=1e-6)


def test_a_request_for_metadata_does_not_keep_the_old_step():
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(pre.StandardScaler().set_fit_request(sample_weight=False), logistic())
        data, old = dataset(NUMERIC, Y), pipeline.fit(NUMERIC, Y)[0].var_.tobytes()
        result = ju.unlearn(ju.linear.from_sklearn(pipeline, data), data, ERASE)
    assert old not in pickle.dumps((result, result.model.to_sklearn()))


class MeanByCity(BaseEstimator):
    def fit(self, x, y):
        self.means_ = y.groupby(x.city).mean().to_dict()
        return self

    def transform(self, x):
        return x.city.map(self.means_).to_frame()


def test_a_step_may_need_the_targets_as_a_series(tmp_path):
    pipeline, data = make_pipeline(MeanByCity(), linear_model.Ridge()), dataset(X, X.age)
    ju.save(ju.linear.from_sklearn(refit(pipeline, X, X.age), data), tmp_path)
    assert_refit(ju.unlearn(ju.load(tmp_path, recipe=pipeline), data, ERASE), pipeline, X[2:], X.age[2:])


def test_a_ridge_on_one_column_of_targets_predicts_in_its_own_shape():
    pipeline, y = usual(linear_model.Ridge(tol=1e-12)), X[["age"]]
    result = ju.unlearn(*adopted(pipeline, X, y), ERASE)
    assert result.model.to_sklearn().predict(X).shape == refit(pipeline, X, y).predict(X).shape
