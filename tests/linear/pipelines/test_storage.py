"""Checkpoints that another version of scikit-learn wrote."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import jaxunlearn as ju
from tests.linear.pipelines.cases import assert_refit, logistic, refit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
ROWS = np.arange(40)
X = pd.DataFrame(
    {
        "n": np.where(ROWS % 9, ROWS * 7 % 20, np.nan),
        "town": np.array(["ab", "cd", "ef"])[ROWS % 3],
        "plan": np.array(["free", "paid"])[ROWS // 7 % 2],
        "note": [f"w{row % 4} w{row % 11} thanks" for row in ROWS],
    }
)
Y = np.where(ROWS * 7 % 20 + ROWS % 4 < 11, "low", "top")


def stored(name):
    """What `format_2/NAME` is, by scikit-learn 1.8, after a request for the first row."""
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["n"]),
        (make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder()), ["town", "plan"]),
        (TfidfVectorizer(), "note"),
    )
    pipeline = make_pipeline(columns, logistic(C=3.0, class_weight="balanced"))
    grid = {"columntransformer__tfidfvectorizer__binary": [False, True]}
    return pipeline if name == "pipeline" else GridSearchCV(pipeline, grid, cv=2)


@pytest.mark.parametrize("name", ["pipeline", "search"])
def test_the_stored_samples_keep_opening(name, tmp_path):
    shutil.copytree(Path(__file__).with_name("format_2") / name, tmp_path / name)
    model, expected = ju.load(tmp_path / name), refit(stored(name), X[1:], Y[1:]).predict_proba(X)
    assert model.guarantee.kind == "exact"
    for probabilities in (model.probabilities, model.to_sklearn().predict_proba):
        np.testing.assert_allclose(probabilities(X), expected, atol=1e-9)
    result = ju.unlearn(model, ju.Dataset(X, Y)[1:], ju.Request.rows([1]))
    np.testing.assert_allclose(
        result.model.probabilities(X), refit(stored(name), X[2:], Y[2:]).predict_proba(X), atol=1e-9
    )
    if name == "pipeline":
        assert_refit(result, result.model.to_sklearn(), X[2:], Y[2:])


def test_a_version_that_reads_the_steps_otherwise_is_refused(tmp_path, monkeypatch):
    ju.save(ju.linear.from_sklearn(refit(stored("pipeline"), X, Y), ju.Dataset(X, Y)), tmp_path)
    monkeypatch.setattr(sklearn, "__version__", "1.99.0")
    ju.load(tmp_path)
    monkeypatch.setattr(StandardScaler, "transform", lambda self, x: x - self.mean_)
    with pytest.raises(ju.StorageError, match="does not repeat"):
        ju.load(tmp_path)
