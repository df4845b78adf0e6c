"""What is adopted, what is refused, and what the audit makes of a pipeline."""

import dataclasses

import numpy as np
import pytest
from sklearn import preprocessing as pre
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectFromModel
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline

import jaxunlearn as ju
from tests.linear.pipelines.cases import dataset, logistic, refit, table, usual

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
X, Y = table()
ERASE = ju.Request.subjects(["P0"])
AGE = X[["age"]]
SCALER = pre.StandardScaler().fit(AGE)


class Unclonable(TransformerMixin, BaseEstimator):
    def __init__(self, factors=(1,)):
        self.factors = list(factors)

    def fit(self, x, y=None):
        return self

    def transform(self, x):
        return x


def test_an_adopted_pipeline_predicts_as_it_did_and_is_not_shared():
    fitted = refit(usual(LogisticRegression()), X, Y)
    expected, model = fitted.predict_proba(X), ju.linear.from_sklearn(fitted, dataset(X, Y), cache=False)
    fitted[0]["numbers"][1].mean_ += 1
    model.to_sklearn()[0]["numbers"][1].mean_ += 1
    np.testing.assert_allclose(model.probabilities(X), expected, atol=1e-12)
    np.testing.assert_array_equal(model.to_sklearn().predict_proba(X), expected)
    assert model.predict(X[:0]).shape == (0,)
    for rows in (X.drop(columns="text"), ["a text"], np.zeros((2, 3)), X.assign(age=np.inf)):
        with pytest.raises(ju.InputError):
            model.predict(rows)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([FrozenEstimator(SCALER), logistic()], "'frozenestimator'.* is frozen"),
        ([Unclonable(), logistic()], "'unclonable'.*clone fails"),
        ([pre.FunctionTransformer(SCALER.transform), logistic()], "'functiontransformer'.*fitted StandardScaler"),
        ([pre.FunctionTransformer(lambda x: SCALER.transform(x)), logistic()], "fitted StandardScaler"),
        ([SelectFromModel(logistic().fit(AGE, Y), prefit=True), logistic()], "'selectfrommodel'.*prefit"),
        ([LogisticRegressionCV(Cs=2, cv=list(KFold(2).split(X)))], "'logisticregressioncv'.*positions of rows"),
        ([LogisticRegressionCV(Cs=2, cv=2, refit=False)], "refit=False"),
        ([pre.StandardScaler(), RandomForestClassifier(2)], "RandomForestClassifier.*ju.sisa.fit"),
        ([LogisticRegression(l1_ratio=1, solver="liblinear")], "l1_ratio.*ju.sisa.fit"),
        ([GridSearchCV(LogisticRegression(solver="liblinear"), {"l1_ratio": [0, 1]}, cv=2)], "l1_ratio"),
    ],
)
def test_what_cannot_be_refitted_is_refused_by_name(steps, cause):
    with pytest.raises(ju.UnsupportedError, match=cause):
        ju.linear.from_sklearn(make_pipeline(*steps).fit(AGE, Y), dataset(AGE, Y))


@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        (X[1:], Y[1:], "not fitted on just these rows"),
        (X.assign(age=X.age.mask(X.index == 5, 41.0)), Y, "statistics_ of the step 'columns__numbers__simpleimputer'"),
        (X.assign(text=X.text.mask(X.index == 5, "quetzal")), Y, "of the step 'columns"),
        (X, Y[::-1].set_axis(Y.index), "far from the optimum"),
        (X.drop(columns="plan"), Y, "lacks columns 'plan'"),
    ],
)
def test_other_rows_are_refused(x, y, cause):
    with pytest.raises(ju.InputError, match=cause):
        ju.linear.from_sklearn(refit(usual(), X, Y), dataset(x, y))


def test_an_unfitted_pipeline_and_weights_for_an_earlier_step_are_refused():
    with pytest.raises(ju.InputError, match="not fitted"):
        ju.linear.from_sklearn(usual(), dataset(X, Y))
    weights, pipeline = np.arange(1.0, 61), make_pipeline(pre.StandardScaler(), logistic())
    pipeline.fit(AGE, Y, standardscaler__sample_weight=weights, logisticregression__sample_weight=weights)
    with pytest.raises(ju.InputError, match="mean_ of the step 'standardscaler'"):
        ju.linear.from_sklearn(pipeline, dataset(AGE, Y, weights=weights))


def test_the_audit_verifies_a_request_and_catches_a_stale_step():
    # This encoder raises on the erased person's category, which the audit has to score.
    pipeline, data = usual(categories=(pre.OneHotEncoder(), ["city"])), dataset(X, Y)
    model = ju.linear.from_sklearn(refit(pipeline, X, Y), data)
    result, change = ju.unlearn(model, data, ERASE), ERASE.resolve(data)
    report = ju.audit.evaluate(model, result, data, ERASE, holdout=dataset(*table(40, 3, 100)))
    assert (report.verified, report.verdict) == (True, "no_leak_detected")

    nudged = result.model.replace(params={name: each * (1 + 1e-7) for name, each in result.model.params.items()})
    assert model.verify(nudged, change, None).holds is False
    for spoil in (
        lambda steps: setattr(steps["numbers"][1], "mean_", steps["numbers"][1].mean_ * (1 + 1e-8)),
        lambda steps: setattr(steps["text"], "stop_words_", {"zanzibar"}),
    ):
        spoil((estimator := result.model.to_sklearn())[0])
        spoilt = result.model.replace(fitted=dataclasses.replace(result.model.fitted, estimator=estimator))
        assert model.verify(spoilt, change, None).holds is False


def test_a_trainer_serves_retrain_and_the_benchmark():
    def trainer(data, seed):
        return ju.linear.from_sklearn(make_pipeline(TfidfVectorizer(), logistic()).fit(data.x, data.y), data)

    data = dataset(X.text.tolist(), Y)
    model = trainer(data, 0)
    retrained = ju.unlearn(model, data, ERASE, ju.Retrain(trainer))
    np.testing.assert_allclose(
        retrained.model.logits(data), ju.unlearn(model, data, ERASE).model.logits(data), atol=1e-6
    )
    unseen, labels = table(30, 3, 100)
    assert ju.audit.evaluate(model, retrained, data, ERASE, holdout=dataset(unseen.text.tolist(), labels)).verified
    assert {record["method"] for record in ju.benchmark(trainer, data, ERASE).records} >= {"Newton"}


def test_a_step_that_renames_its_settings_is_refused():
    step = Unclonable()
    step.renamed = vars(step).pop("factors")
    with pytest.raises(ju.UnsupportedError, match=r"settings cannot be read.*Unclonable"):
        ju.linear.from_sklearn(make_pipeline(step, logistic()).fit(AGE, Y), dataset(AGE, Y))
