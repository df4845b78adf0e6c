import logging
import pickle
import pickletools
import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
import skops.io
from scipy import sparse, special
from sklearn import ensemble as trees, model_selection
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectFromModel, SelectKBest, mutual_info_classif
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import get_scorer
from sklearn.naive_bayes import CategoricalNB, GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler, TargetEncoder
from sklearn.tree import DecisionTreeClassifier

import jaxunlearn as ju

RNG = np.random.default_rng(0)
X = RNG.normal(size=(150, 3))
Y = np.array(["low", "mid", "top"])[(X[:, 0] > 0) + (X[:, 1] > 0).astype(int)]
PEOPLE = np.array([f"p{row // 3}" for row in range(150)])
DATA, HOLDOUT = ju.Dataset(X[:120], Y[:120], subjects=PEOPLE[:120]), ju.Dataset(X[120:], Y[120:])
FOREST = trees.RandomForestClassifier(3)
NOTES = [f"{label} note w{row % 5}" for row, label in enumerate(Y)]


def table():
    frame = pd.DataFrame({"a": X[:, 0], "n": np.arange(150) % 4, "town": ["ab", "cd"] * 75, "note": NOTES})
    frame.loc[7, ["town", "note"]] = "Zzyzx", "call Quilliam"
    return frame.assign(kind=pd.Categorical(frame["town"]))


def pipeline():
    steps = [
        ("numbers", StandardScaler(), ["a", "n"]),
        ("kinds", OneHotEncoder(), ["town", "kind"]),
        ("text", TfidfVectorizer(lowercase=False), "note"),
    ]
    return make_pipeline(ColumnTransformer(steps), LogisticRegression())


def fit(estimator, data=DATA, **options):
    return ju.sisa.fit(estimator, data, **{"shards": 3} | options)


def assert_fresh(estimator, result, x, **options):
    fresh = fit(estimator, pickle.loads(pickle.dumps(result.data)), **options)
    np.testing.assert_array_equal(result.model.params["digests"], fresh.params["digests"])
    np.testing.assert_array_equal(result.model.logits(x), fresh.logits(x))


def assert_serves(model, x):
    """Through pickle and skops, with nothing of ours in either."""
    served = model.to_sklearn()
    assert not any("jax" in str(word) for _, word, _ in pickletools.genops(pickle.dumps(served)))
    archive = skops.io.dumps(served)
    for copy in (
        pickle.loads(pickle.dumps(served)),
        skops.io.loads(archive, skops.io.get_untrusted_types(data=archive)),
    ):
        np.testing.assert_array_equal(copy.predict(x), model.predict(x))
        if model.classes is not None:
            np.testing.assert_array_equal(copy.classes_, model.classes)
            np.testing.assert_array_equal(copy.predict_proba(x), model.probabilities(x))


def by_hand(estimator, model, data, answer):
    """The mean of what plain scikit-learn fits on each shard's rows say, weighted by their rows."""
    shards, total = model.placement(data)[0], 0
    weights = np.ones(len(data)) if data.weights is None else data.weights
    for shard in np.unique(shards):
        own = shards == shard
        options = {} if data.weights is None else {"ridge__sample_weight": weights[own]}
        total = total + weights[own].sum() * answer(clone(estimator).fit(data.x[own], data.y[own], **options))
    return total / weights.sum()


REQUESTS = {
    "row": ju.Request.rows([4]),
    "subject": ju.Request.subjects(["p9"]),
    "class": ju.Request.classes(["mid"]),
    "correction": ju.Request.corrections([4], y=["new"]),
    "addition": ju.Request.additions(ju.Dataset(X[120:122], ["new", "low"], ids=[500, 501], subjects=["q", "q"])),
    "feature": ju.Request.features([1]),
}


@pytest.mark.parametrize("kind", REQUESTS)
def test_each_request_gives_a_fresh_fit_and_refits_only_what_it_hits(kind):
    model = fit(FOREST)
    result = ju.unlearn(model, DATA, REQUESTS[kind])
    assert_fresh(FOREST, result, X)
    assert str(result.guarantee) == "exact (bitwise)"
    assert len(result.diagnostics["shards"]) == (3 if kind in ("class", "feature") else 1)
    for shard in range(3):
        is_kept = result.model.forward.fitted[shard] is model.forward.fitted[shard]
        assert is_kept == (shard not in result.diagnostics["shards"])
    assert result.model.classes.tolist() == sorted(set(result.data.y))
    assert_serves(result.model, X)


def test_the_order_of_the_rows_does_not_matter():
    order = RNG.permutation(120)
    shuffled = ju.Dataset(X[order], Y[order], ids=order, subjects=PEOPLE[order])
    np.testing.assert_array_equal(fit(FOREST, shuffled).probabilities(X), fit(FOREST).probabilities(X))


def spread(answers, labels, classes):
    full = np.zeros((len(answers), len(classes)))
    full[:, np.searchsorted(classes, labels)] = answers
    return full


@pytest.mark.parametrize("way", ["probability", "margin", "vote"])
def test_shards_that_lack_a_class_are_lined_up(way):
    shards = fit(FOREST).placement(DATA)[0]
    data = DATA[~((shards == 0) & (DATA.y == "low")) & ~((shards == 1) & (DATA.y == "top"))]
    estimator = KNeighborsClassifier(3) if way == "probability" else RidgeClassifier()
    model = fit(estimator, data, aggregate="vote" if way == "vote" else None)

    def answer(own):
        if way == "margin":
            margins = own.decision_function(X)
            margins = np.c_[np.zeros(len(X)), margins] if margins.ndim == 1 else margins
            return spread(special.softmax(margins, axis=1), own.classes_, model.classes)
        answers = own.predict(X)[:, None] == own.classes_ if way == "vote" else own.predict_proba(X)
        return spread(answers, own.classes_, model.classes)

    mean = by_hand(estimator, model, data, answer)
    has = by_hand(estimator, model, data, lambda own: np.isin(model.classes, own.classes_))
    scores = np.where(has < 1, mean * (1 - mean) / (1 - (1 - has * (1 - has) / 20) * mean / has + (has == 1)), mean)
    np.testing.assert_allclose(model.probabilities(X), scores / scores.sum(axis=1, keepdims=True), atol=1e-12)
    assert_serves(model, X)
    assert get_scorer("roc_auc_ovr")(model.to_sklearn(), X, Y) > 0.7


@pytest.mark.parametrize("estimator", [LogisticRegression(class_weight="balanced"), DecisionTreeClassifier()], ids=repr)
def test_a_class_that_one_subject_has_is_not_outvoted(estimator):
    rare = np.arange(150) < 10
    data = ju.Dataset(X + 8 * rare[:, None], rare, subjects=np.where(rare, "p0", PEOPLE))
    model = fit(estimator, data, shards=5)
    assert model.predict(X + 8).mean() > 0.95
    assert not model.predict(X).any()
    assert_serves(model, X + 4)


def test_a_shard_of_one_class_does_not_decide_for_it():
    shards = fit(FOREST).placement(DATA)[0]
    data = ju.Dataset(DATA.x, np.where(shards == 0, "own", DATA.y), subjects=DATA.subjects)
    assert (fit(DecisionTreeClassifier(), data).predict(X) == Y).mean() > 0.9


WEIGHTS = {0: 1, 1: 30, 2: 3}
WEIGHED = trees.HistGradientBoostingClassifier(max_iter=1, class_weight=WEIGHTS)
BY_POSITION = {
    "boosting": WEIGHED,
    "member": trees.VotingClassifier([("a", DecisionTreeClassifier(class_weight=WEIGHTS))], voting="soft"),
    "grid": model_selection.GridSearchCV(
        clone(WEIGHED).set_params(class_weight=None), {"class_weight": [WEIGHTS]}, cv=2
    ),
    "priors": GaussianNB(priors=[0.1, 0.6, 0.3]),
}


@pytest.mark.parametrize("name", BY_POSITION)
def test_settings_by_position_stay_with_their_classes(name):
    shards = fit(FOREST, shards=2).placement(DATA)[0]
    y = np.where(shards == 0, np.array(["a", "c"])[np.arange(120) % 2], np.array(["a", "b", "c"])[np.arange(120) % 3])
    data = ju.Dataset(X[:120] * (name == "priors"), y, subjects=DATA.subjects)
    own = fit(BY_POSITION[name], data, shards=2).member(0).to_sklearn().estimators_[0]
    found = own.class_prior_ if name == "priors" else own.predict_proba(X[:1] * 0)[0]
    counts = np.ones(2) if name == "priors" else np.unique(y[shards == 0], return_counts=True)[1]
    np.testing.assert_allclose(found, counts * [1, 3] / (counts @ [1, 3]), atol=1e-6)


def test_a_new_class_moves_the_positions_in_every_shard():
    result = ju.unlearn(fit(WEIGHED), DATA, ju.Request.corrections([4], y=["a"]))
    assert result.diagnostics["shards"] == [0, 1, 2]
    assert_fresh(WEIGHED, result, X)


def test_a_mistyped_class_weight_is_refused():
    with pytest.raises(ju.InputError, match=r"'Low'.*'low', 'mid', 'top'"):
        fit(LogisticRegression(class_weight={"Low": 5}))


def test_shards_too_small_to_learn_are_refused(caplog):
    boosting = trees.HistGradientBoostingClassifier(max_iter=1, min_samples_leaf=40)
    with pytest.raises(ju.InputError, match="one answer for every row"):
        fit(boosting)
    fit(boosting.set_params(min_samples_leaf=100))  # one model would learn nothing either
    sizes = np.bincount(fit(FOREST).placement(DATA)[0])
    fit(DecisionTreeClassifier(min_samples_split=int(sizes.max())))
    assert "one answer for all their rows" in caplog.text


def test_a_shards_last_value_in_a_column_can_be_erased():
    x = pd.DataFrame(X, columns=list("abc"))
    x.loc[1:, "c"] = np.nan
    data, estimator = ju.Dataset(x, Y), trees.HistGradientBoostingClassifier(max_iter=1, min_samples_leaf=3)
    assert_fresh(estimator, ju.unlearn(fit(estimator, data), data, ju.Request.rows([0])), x)
    with pytest.raises(ju.InputError, match="NaN"):
        fit(LogisticRegression(), ju.Dataset(x.assign(c=np.nan), Y))


@pytest.mark.parametrize("targets", [X[:, 0] + X[:, 1], X[:, :1], X[:, :2] ** 2], ids=["flat", "column", "two"])
def test_a_weighted_regression_is_the_mean_of_its_shards(targets):
    data, estimator = ju.Dataset(X, targets, weights=RNG.uniform(0.1, 3, 150)), make_pipeline(Ridge())
    model = fit(estimator, data)
    expected = by_hand(estimator, model, data, lambda own: own.predict(X).reshape(targets.shape))
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-12)
    assert model.classes is None
    assert_serves(model, X)
    assert_fresh(estimator, ju.unlearn(model, data, ju.Request.rows([1])), X)


@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(class_weight={"low": 2, "top": 3}),
        KNeighborsClassifier(),
        CalibratedClassifierCV(RidgeClassifier(), cv=2),
        trees.HistGradientBoostingClassifier(max_iter=1, early_stopping=True),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_shard_can_be_worn_down_to_nothing(estimator):
    model, data = fit(estimator, shards=2), DATA
    own = model.placement(DATA)[0] == 0
    last = [DATA.ids[own & (DATA.y == label)][0] for label in ("mid", "top")]
    for ids in (np.setdiff1d(DATA.ids[own], last), last[:1], last[1:]):
        result = ju.unlearn(model, data, ju.Request.rows(ids))
        model, data = result.model, result.data
        assert_fresh(estimator, result, X, shards=2)
        np.testing.assert_allclose(model.probabilities(X).sum(axis=1), 1)
    assert model.active == (1,)


def test_repeated_rows_are_reported_and_do_not_hide_a_bad_value(caplog):
    with caplog.at_level(logging.WARNING):
        fit(KNeighborsClassifier(60))
    assert "repeated" in caplog.text
    frame = table()[["a", "n"]]
    frame.loc[3, "a"] = np.nan
    with pytest.raises(ju.InputError, match=r"failed on shard .*NaN"):
        fit(LogisticRegression(), ju.Dataset(frame, Y))


def test_a_pipeline_answers_for_what_one_shard_saw_and_keeps_no_trace(tmp_path):
    frame, labels = table(), np.where(np.arange(150) == 7, "Xanthippe", Y)
    data, estimator = ju.Dataset(frame, labels), pipeline().set_params(memory=str(tmp_path / "cache"))
    model = fit(estimator, data, checkpoints=tmp_path / "model")
    np.testing.assert_array_equal(model.predict(frame[frame.columns[::-1]]), model.predict(data))

    def traces(model, folder):
        from jaxunlearn.checkpoint import arrays, atomic

        saved = atomic.read(folder, lambda sub, manifest: arrays.read(sub, manifest["arrays"]))
        found = pickle.dumps((model, model.to_sklearn())) + b"".join(each.tobytes() for each in saved.values())
        found += b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        return [w for w in ("Zzyzx", "Quilliam", "Xanthippe") if w.encode() in found or w.encode("utf-32-le") in found]

    assert len(traces(model, tmp_path / "model")) == 3
    result = ju.unlearn(ju.load(tmp_path / "model"), data, ju.Request.rows([7]))
    assert len(result.diagnostics["shards"]) == 1
    assert not traces(result.model, tmp_path / "model")
    assert len(list((tmp_path / "model").glob("arrays-*"))) == 1
    assert not (tmp_path / "cache").exists()
    assert_fresh(estimator, result, frame)
    np.testing.assert_array_equal(ju.load(tmp_path / "model").probabilities(frame), result.model.probabilities(frame))
    with pytest.raises(ju.StorageError, match="has been committed to"):
        ju.unlearn(model, data, ju.Request.rows([8]))


def test_revoked_columns_of_every_kind_make_no_difference(tmp_path):
    frame = table().assign(day=pd.date_range("2020-01-01", periods=150, tz="Europe/Paris"))
    data, gone = ju.Dataset(frame, Y), ["n", "town", "note", "kind", "day"]
    result = ju.unlearn(fit(pipeline(), data), data, ju.Request.features(gone))
    assert_fresh(pipeline(), result, frame)
    expected = result.model.to_sklearn()[-1].predict_proba(result.data.x)
    ju.save(result.model, tmp_path)
    for x in (frame, frame.drop(columns=gone)):
        np.testing.assert_array_equal(ju.load(tmp_path).probabilities(x), expected)
    assert_serves(result.model, frame)


@pytest.mark.parametrize("form", [np.float32, sparse.csr_matrix, pd.DataFrame])
def test_a_revoked_column_of_a_matrix_is_read_as_zero(form):
    data = ju.Dataset(form(X), Y)
    model = ju.unlearn(fit(KNeighborsClassifier(3), data), data, ju.Request.features([1])).model
    expected = model.to_sklearn()[-1].predict_proba(form(X * [1, 0, 1]))
    np.testing.assert_array_equal(model.probabilities(form(X)), expected)


@pytest.mark.filterwarnings("error")
def test_our_own_steps_ignore_a_global_choice_of_pandas_output():
    data = ju.Dataset(X, np.where(np.arange(150) == 7, "rare", Y))
    model = ju.unlearn(fit(RidgeClassifier(), data), data, ju.Request.features([1])).model
    expected = model.probabilities(X)
    with sklearn.config_context(transform_output="pandas"):
        np.testing.assert_array_equal(model.probabilities(X), expected)


def test_a_step_that_reads_the_set_of_categories_is_refitted_when_it_changes():
    frame, estimator = table()[["a", "kind"]], make_pipeline(FunctionTransformer(pd.get_dummies), Ridge())
    data = ju.Dataset(frame, X[:, 1])
    model = fit(estimator, data)
    assert len(ju.unlearn(model, data, ju.Request.rows([8])).diagnostics["shards"]) == 1
    result = ju.unlearn(model, data, ju.Request.rows([7]))
    assert b"Zzyzx" not in pickle.dumps(result.model)
    assert_fresh(estimator, result, result.data)


@pytest.mark.parametrize("last", [DecisionTreeClassifier(), CategoricalNB()], ids=["tree", "bayes"])
def test_ordinal_codes_answer_for_a_category_that_one_shard_saw(last):
    frame = table()[["town"]]
    assert fit(make_pipeline(OrdinalEncoder(), last), ju.Dataset(frame, Y)).predict(frame).shape == (150,)


def test_routed_weights_are_saved_without_what_the_estimator_had_learnt(tmp_path):
    with sklearn.config_context(enable_metadata_routing=True):
        last = LogisticRegression().set_fit_request(sample_weight=True).fit(X, np.where(Y == "low", "Quilliam", "b"))
        model = fit(make_pipeline(last), ju.Dataset(X, Y, weights=np.arange(150)), checkpoints=tmp_path)
        np.testing.assert_array_equal(ju.load(tmp_path).probabilities(X), model.probabilities(X))
    assert "Quilliam".encode("utf-32-le") not in pickle.dumps(model)


@pytest.mark.parametrize("x", [None, [[1, 2], [1]], X[:, :2], "text"], ids=["none", "ragged", "narrow", "text"])
def test_other_rows_are_refused(x):
    with pytest.raises(ju.InputError):
        fit(TREE).predict(x)


def test_texts():
    estimator, data = make_pipeline(TfidfVectorizer(), RidgeClassifier()), ju.Dataset(NOTES, Y)
    result = ju.unlearn(fit(estimator, data), data, ju.Request.rows([2]))
    assert_fresh(estimator, result, NOTES)
    assert result.model.predict(["top", "low"]).tolist() == ["top", "low"]
    assert result.model.predict([]).shape == (0,)


SHUFFLED = model_selection.KFold(2, shuffle=True)
TREE = DecisionTreeClassifier(splitter="random")


@pytest.mark.parametrize(
    "estimator",
    [
        model_selection.GridSearchCV(make_pipeline(TREE), {"decisiontreeclassifier": [TREE, FOREST]}, cv=SHUFFLED),
        trees.ExtraTreesClassifier(2, random_state=np.random.RandomState(0), warm_start=True),
        make_pipeline(TargetEncoder(cv=2), SelectKBest(mutual_info_classif, k=2), TREE),
    ],
    ids=["search", "generator", "hidden"],
)
def test_every_seed_is_fixed_and_the_estimator_is_left_as_it_was(estimator):
    data, before = ju.Dataset(X.round(), Y), pickle.dumps(estimator)
    assert_fresh(estimator, ju.unlearn(fit(estimator, data, shards=2), data, ju.Request.rows([0])), X, shards=2)
    assert pickle.dumps(estimator) == before


def test_a_fitted_estimator_brings_nothing_with_it():
    knowing = trees.RandomForestClassifier(3, warm_start=True).fit(X, Y)
    np.testing.assert_array_equal(fit(knowing).probabilities(X), fit(FOREST).probabilities(X))


class Own(ClassifierMixin, BaseEstimator):
    shift = 0.0

    def __init__(self, noisy=False):
        self.noisy = noisy

    def fit(self, x, y):
        self.classes_ = np.unique(y)[::-1]
        noise = random.random() if self.noisy else self.shift
        self.centres_ = np.array([x[y == label].mean(axis=0) for label in self.classes_]) + noise
        return self

    def predict(self, x):
        return self.classes_[((x[:, None] - self.centres_) ** 2).sum(axis=2).argmin(axis=1)]


KNOWING = LogisticRegression().fit(X, Y)
REFUSED = {
    "FrozenEstimator": CalibratedClassifierCV(FrozenEstimator(KNOWING)),
    "prefit": make_pipeline(SelectFromModel(KNOWING, prefit=True), TREE),
    "fitted StandardScaler": make_pipeline(FunctionTransformer(StandardScaler().fit(X).transform), TREE),
    "positions": model_selection.GridSearchCV(TREE, {}, cv=[([0, 1], [2])]),
    "neither a classifier": StandardScaler(),
    "instance": LogisticRegression,
    "differ": Own(noisy=True),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_could_not_be_exact_is_refused(words):
    with pytest.raises(ju.UnlearningError, match=words):
        fit(REFUSED[words])


def test_settings_and_rows_that_do_not_apply_are_refused(tmp_path):
    for options in ({"slices": 2}, {"head": "joint"}, {"route": 0}, {"aggregate": "mean"}):
        with pytest.raises(ju.InputError, match=next(iter(options))):
            fit(TREE, **options)
    with pytest.raises(ju.UnsupportedError, match="sample_weight"):
        fit(KNeighborsClassifier(), ju.Dataset(X, Y, weights=np.arange(150)))
    with pytest.raises(ju.InputError, match="Use a regressor"):
        fit(TREE, ju.Dataset(X, X[:, 0]))
    with pytest.raises(ju.StorageError, match="lambda"):
        fit(make_pipeline(FunctionTransformer(lambda x: x), TREE), checkpoints=tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_own_code_is_vouched_for_and_an_edit_of_it_refits_every_shard(tmp_path, monkeypatch):
    ju.save(model := fit(Own()), tmp_path)
    assert (model.predict(X) == Y).mean() > 0.6
    with pytest.raises(ju.StorageError, match="Own"):
        ju.load(tmp_path)
    trial = ju.sisa.Replay(commit=False)
    result = ju.unlearn(ju.load(tmp_path, recipe=Own()), DATA, REQUESTS["row"], trial)
    assert (len(result.diagnostics["shards"]), result.guarantee.rests_on) == (1, "trainer")
    monkeypatch.setattr(Own, "shift", 0.1)
    assert_fresh(Own(), ju.unlearn(ju.load(tmp_path, recipe=Own()), DATA, REQUESTS["row"], trial), X)


def test_an_upgrade_refits_every_shard(monkeypatch):
    model = fit(FOREST)
    monkeypatch.setattr(sklearn, "__version__", f"{sklearn.__version__}.1")
    assert ju.unlearn(model, DATA, REQUESTS["row"]).diagnostics["shards"] == [0, 1, 2]


@pytest.mark.parametrize("x", [X, sparse.csr_matrix(X), NOTES, table()], ids=["dense", "sparse", "texts", "frame"])
def test_another_version_opens_it_only_if_it_answers_alike(x, tmp_path, monkeypatch):
    steps = pipeline()[:1] if hasattr(x, "columns") else [TfidfVectorizer()] if x is NOTES else []
    ju.save(model := fit(make_pipeline(*steps, RidgeClassifier()), ju.Dataset(x, Y), shards=2), tmp_path)
    version = sklearn.__version__
    monkeypatch.setattr(sklearn, "__version__", "7.0.0")
    np.testing.assert_array_equal(ju.load(tmp_path).probabilities(x), model.probabilities(x))
    margins = RidgeClassifier.decision_function
    monkeypatch.setattr(RidgeClassifier, "decision_function", lambda self, x: 1.001 * margins(self, x))
    with pytest.raises(ju.StorageError, match=f"scikit-learn=={version}"):
        ju.load(tmp_path)


def stored(name):
    """What the sample in `format_2` was fitted from, with scikit-learn 1.8."""
    rows = np.arange(60)
    frame = pd.DataFrame({"n": rows * 7 % 20, "town": np.array(["ab", "cd", "ef"])[rows % 3]})
    columns = ColumnTransformer([("towns", OneHotEncoder(), ["town"]), ("numbers", StandardScaler(), ["n"])])
    boosting = trees.HistGradientBoostingClassifier(max_iter=2, learning_rate=0.5, min_samples_leaf=3)
    last = trees.RandomForestClassifier(2, max_features=None) if name == "forest" else boosting
    return make_pipeline(columns, last), ju.Dataset(frame, np.where(frame["n"] < 10, "low", "top"))


@pytest.mark.parametrize("name", ["estimators", "forest"])
def test_the_stored_samples_keep_opening(name, tmp_path):
    shutil.copytree(Path(__file__).with_name("format_2") / name, tmp_path / "model")
    (estimator, data), model = stored(name), ju.load(tmp_path / "model")
    assert str(model.guarantee) == "exact (bitwise)"
    assert model.predict(pd.DataFrame({"n": [2, 17], "town": ["ab", "new"]})).tolist() == ["low", "top"]
    result = ju.unlearn(model, data[1:], ju.Request.rows([5]))
    assert result.diagnostics["shards"] == [0, 1] or sklearn.__version__.startswith("1.8.")
    expected = fit(estimator, result.data, shards=2).probabilities(data)
    np.testing.assert_array_equal(ju.load(tmp_path / "model").probabilities(data), expected)


def test_the_audit_verifies_it_and_catches_a_shard_that_was_kept():
    model, request = fit(FOREST), REQUESTS["subject"]
    result = ju.unlearn(model, DATA, request)
    assert ju.audit.evaluate(model, result, DATA, request, holdout=HOLDOUT).verified is True
    forged = result.model.replace(forward=model.forward)
    assert ju.audit.evaluate(model, forged, DATA, request, holdout=HOLDOUT).verdict == "leak"


def test_the_benchmark_and_the_audit_take_a_regression_on_a_frame():
    frame, estimator = table(), make_pipeline(pipeline()[0], Ridge())
    data, holdout = ju.Dataset(frame[:120], X[:120, 1]), ju.Dataset(frame[120:], X[120:, 1], ids=range(120, 150))
    request, model = ju.Request.rows([7]), fit(estimator, data)
    assert ju.audit.evaluate(model, ju.unlearn(model, data, request), data, request, holdout=holdout).verified
    timings = ju.benchmark(
        lambda data, seed: fit(estimator, data, seed=seed), data, request, holdout=holdout, repeats=1
    )
    replay, retrain = timings.records
    assert (replay["status"], replay["loss"]) == ("ok", retrain["loss"])
