"""Small mixed tables, and scikit-learn's own refit to compare with."""

import pickle
import warnings

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.base import BaseEstimator, clone
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import jaxunlearn as ju

WORDS = [f"{first}{second}" for first in ("ba", "de", "ki", "mo", "pu") for second in ("l", "n", "r", "s", "t", "v")]
NUMBERS, CATEGORIES = ["age", "income", "visits"], ["city", "plan"]
SECRETS = ("zanzibar", "quetzal", "Ouagadougou")


def table(rows=60, seed=0, first=0, classes=2):
    """Row `first` is the only one with the secrets, and with an income that would drown the others in a float sum."""
    rng = np.random.default_rng(seed)
    chances = 1 / np.arange(1, len(WORDS) + 1)
    frame = pd.DataFrame(
        {
            "age": rng.normal(40, 10, rows).round(1),
            "income": np.where(rng.random(rows) < 0.15, np.nan, rng.lognormal(3, 0.5, rows)),
            "visits": rng.integers(0, 6, rows),
            "city": rng.choice(["Oslo", "Lima", "Pune", "Kobe", "Cork"], rows, p=[0.4, 0.3, 0.2, 0.05, 0.05]),
            "plan": pd.Series(rng.choice(["free", "paid"], rows)).mask(rng.random(rows) < 0.1).array,
            "text": [" ".join(rng.choice(WORDS, rng.integers(0, 9), p=chances / chances.sum())) for _ in range(rows)],
        },
        index=np.arange(first, first + rows),
    )
    if not first:
        frame.loc[0, ["text", "city", "income"]] = "zanzibar quetzal bal zanzibar", "Ouagadougou", 4e3
    score = (frame.age - 40) / 10 + frame.text.str.count("ban") + rng.normal(size=rows)
    labels = np.digitize(score, np.quantile(score, [0.7] if classes == 2 else [0.5, 0.8]))
    return frame, pd.Series(np.array(["low", "mid", "top"])[labels], frame.index)


def dataset(frame, y, **more):
    return ju.Dataset(frame, y, ids=y.index, subjects=[f"P{at // 2}" for at in y.index], **more)


def logistic(**settings):
    return LogisticRegression(solver="newton-cholesky", tol=1e-12, **settings)


def usual(last=None, **parts):
    parts = {
        "numbers": (make_pipeline(SimpleImputer(), StandardScaler()), NUMBERS),
        "categories": (OneHotEncoder(handle_unknown="ignore"), CATEGORIES),
        "text": (TfidfVectorizer(), "text"),
    } | parts
    columns = ColumnTransformer([(name, *part) for name, part in parts.items()])
    return Pipeline([("columns", columns), ("model", logistic(class_weight="balanced") if last is None else last)])


def refit(estimator, x, y, **arguments):
    with warnings.catch_warnings(action="ignore"):
        return clone(estimator).fit(x.copy(), y, **arguments)  # a step with copy=False changes its input


def outputs(estimator, x):
    method = next(name for name in ("predict_proba", "decision_function", "predict") if hasattr(estimator, name))
    return getattr(estimator, method)(x.copy())


def assert_same(ours, theirs, where="", *, tolerance=1e-9):
    """All that the two hold, public or private, but for timings and the solver's own records."""
    if isinstance(theirs, BaseEstimator):
        assert type(ours) is type(theirs), where
        solved = "coef_" in vars(theirs)
        skipped = {"_stop_words_id", "refit_time_", "scorer_", "_checked_cv_orig"}
        skipped |= {"n_iter_", "solver_", "_base_loss", "rank_", "singular_"} if solved else set()
        assert vars(ours).keys() - skipped == vars(theirs).keys() - skipped, where
        for name in vars(theirs).keys() - skipped:
            assert_same(vars(ours)[name], vars(theirs)[name], f"{where}.{name}", tolerance=1e-6 if solved else 1e-9)
    elif isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in (key for key in theirs if not str(key).endswith("_time")):
            assert_same(ours[key], theirs[key], f"{where}[{key}]")
    elif scipy.sparse.issparse(theirs):
        assert_same(ours.toarray(), theirs.toarray(), where)
    elif isinstance(theirs, np.ndarray | np.generic | float) and np.asarray(theirs).dtype.kind in "fiub":
        assert np.shape(ours) == np.shape(theirs), where
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance / 10, err_msg=where)
    elif isinstance(theirs, list | tuple | np.ndarray):
        assert len(ours) == len(theirs), where
        for at, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}[{at}]")
    else:
        assert ours is theirs or ours == theirs or pickle.dumps(ours) == pickle.dumps(theirs), where


def assert_refit(result, estimator, x, y, probe=None, **arguments):
    expected, ours = refit(estimator, x, y, **arguments), result.model.to_sklearn()
    probe = x if probe is None else probe
    assert (result.status, result.guarantee.kind) == ("ok", "exact")
    assert_same(ours, expected)
    np.testing.assert_allclose(outputs(ours, probe), outputs(expected, probe), rtol=0, atol=1e-6)
    own = result.model.probabilities if hasattr(expected, "predict_proba") else result.model.logits
    own = own if result.model.classes is not None else result.model.predict
    np.testing.assert_allclose(own(probe), outputs(expected, probe), rtol=0, atol=1e-6)
