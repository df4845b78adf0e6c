"""Random pipelines through random chains of requests, against scikit-learn's own refit after each."""

import os

import numpy as np
import pandas as pd
import pytest
from sklearn import preprocessing as pre
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest, chi2
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.pipeline import FeatureUnion, make_pipeline

import jaxunlearn as ju
from tests.linear.pipelines.cases import CATEGORIES, NUMBERS, WORDS, assert_refit, dataset, logistic, refit, table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SEEDS = 150 if os.environ.get("HYPOTHESIS_PROFILE") == "thorough" else 10


class Halved(pre.StandardScaler):
    def transform(self, X, copy=None):
        return super().transform(X) / 2


def random_pipeline(rng):
    def one(*options):
        return options[rng.integers(len(options))]

    def flag():
        return one(True, False)

    def words():
        counting = {
            "min_df": one(1, 1, 2, 0.05),
            "max_df": one(1.0, 1.0, 0.4, 20),
            "max_features": one(None, None, 7, 19),
            "ngram_range": one((1, 1), (1, 2)),
            "binary": flag(),
            "stop_words": one(None, ["bal"]),
        } | one({}, {}, {}, {"analyzer": "char_wb", "stop_words": None}, {"vocabulary": WORDS[:9]})
        weights = {"norm": one("l2", "l1", None), "sublinear_tf": flag(), "use_idf": flag(), "smooth_idf": True}
        weights["smooth_idf"] = "vocabulary" in counting or flag()
        return one(
            TfidfVectorizer(**counting, **weights),
            TfidfVectorizer(**counting, **weights),
            CountVectorizer(**counting, dtype=one(np.int64, np.float64, np.int32)),
            make_pipeline(CountVectorizer(**counting), TfidfTransformer(**weights)),
            make_pipeline(TfidfVectorizer(**counting, **weights), one(SelectKBest(chi2, k=3), pre.MaxAbsScaler())),
        )

    imputer = SimpleImputer(strategy=one("mean", "mean", "median", "most_frequent", "constant"), add_indicator=flag())
    scaler = one(
        pre.StandardScaler(with_mean=flag(), copy=flag()),
        pre.StandardScaler(),
        pre.MinMaxScaler(one((0, 1), (-1, 2)), clip=flag()),
        pre.MaxAbsScaler(),
        Halved(),
    )
    later = one([], [], [], [PCA(2)], [pre.KBinsDiscretizer(3, quantile_method="linear")])
    numbers = make_pipeline(*one([imputer, scaler], [imputer, scaler], [scaler, imputer]), *later)
    encoder = pre.OneHotEncoder(
        handle_unknown=one("ignore", "infrequent_if_exist"),
        drop=one(None, "first", "if_binary"),
        sparse_output=flag(),
        **one({}, {}, {"min_frequency": 4}, {"min_frequency": 0.1}, {"max_categories": 3}),
    )
    filler = SimpleImputer(strategy=one("most_frequent", "constant"))
    parts = [
        ("numbers", numbers, one(NUMBERS, [0, 1], slice("age", "income"), make_column_selector(dtype_include=float))),
        (
            "categories",
            one(encoder, make_pipeline(filler, encoder)),
            one(CATEGORIES, CATEGORIES[::-1]),
        ),
        ("text", one(words(), words(), FeatureUnion([("a", words()), ("b", words())])), "text"),
        *one([], [], [("counts", pre.OneHotEncoder(handle_unknown="ignore"), ["visits"])], [("none", scaler, [])]),
    ]
    columns = ColumnTransformer(
        [parts[at] for at in rng.permutation(len(parts))],
        remainder=one("drop", "passthrough", pre.MinMaxScaler()),
        sparse_threshold=one(0.3, 0.0, 1.0),
        transformer_weights=one(None, {"text": 0.5, "categories": 2.0, "numbers": 0.1}),
    )
    last = one(
        logistic(class_weight="balanced"),
        logistic(fit_intercept=False),
        RidgeClassifier(solver="lsqr", tol=1e-14, max_iter=10_000),
        Ridge(solver="lsqr", tol=1e-14, max_iter=10_000),
    )
    return make_pipeline(columns, *one([], [], [], [pre.MaxAbsScaler()], ["passthrough"]), last)


def next_request(rng, x, y, kind, first):
    if kind == "secret":
        return ju.Request.subjects(["P0"]), x.drop([0, 1], errors="ignore"), y.drop([0, 1], errors="ignore")
    ids = rng.choice(x.index[2:], 3, replace=False)
    if kind == "rows":
        return ju.Request.rows(ids), x.drop(ids), y.drop(ids)
    new = table(3, first, first)[0]
    new.loc[first, ["text", "city"]] = f"aardvark{first} bal zebra zebra", f"Aarhus{first}"
    new.loc[first + 1, "text"] = "zebra puv pus"
    labels = pd.Series(rng.choice(y.to_numpy(), 3), new.index).astype(y.dtype)
    if kind == "additions":
        return ju.Request.additions(dataset(new, labels)), pd.concat([x, new]), pd.concat([y, labels])
    x, y, new.index = x.copy(), y.copy(), ids
    x.loc[ids], y.loc[ids] = new, labels.to_numpy()
    return ju.Request.corrections(ids, new, labels.to_numpy()), x, y


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_chain_of_requests_gives_what_scikit_learn_does(seed):
    rng = np.random.default_rng(seed)
    pipeline, (x, y) = random_pipeline(rng), table(seed=seed, classes=2 + seed % 2)
    y = (y == "low") + x.age // 20 if type(pipeline[-1]) is Ridge else y
    data, probe = dataset(x, y), table(12, 99, 500)[0]
    model = ju.linear.from_sklearn(refit(pipeline, x, y), data)
    for at, kind in enumerate(rng.permutation(["secret", "rows", "additions", "corrections"])):
        request, x, y = next_request(rng, x, y, kind, 100 + 10 * at)
        result = ju.unlearn(model, data, request)
        model, data = result.model, result.data
        assert_refit(result, pipeline, x, y, probe)
