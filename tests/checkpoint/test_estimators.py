import collections
import io
import warnings
import zipfile

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import stats
from sklearn import ensemble, linear_model, model_selection, preprocessing
from sklearn.base import BaseEstimator, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import jaxunlearn as ju
from jaxunlearn.checkpoint.estimators import export_estimator, restore_estimator, state_digest

RNG = np.random.default_rng(0)
X = RNG.normal(size=(90, 3))
Y = np.array(["no", "yes", "maybe"])[(X[:, 0] > 0) + (X[:, 1] > 0).astype(int)]
FRAME = pd.DataFrame(
    {"a": X[:, 0], "b": X[:, 1], "kind": pd.Categorical(Y), "note": [f"word{n % 7} the {y}" for n, y in enumerate(Y)]}
)
TREE = DecisionTreeClassifier(random_state=0)
BOOSTING = ensemble.HistGradientBoostingClassifier(max_iter=2, min_samples_leaf=3, random_state=0)
MIXED = ColumnTransformer(
    [
        ("numbers", make_pipeline(SimpleImputer(), preprocessing.StandardScaler()), FRAME.columns[:2]),
        ("kinds", preprocessing.OneHotEncoder(), make_column_selector(dtype_include="category")),
        ("text", TfidfVectorizer(max_features=8, stop_words=list(ENGLISH_STOP_WORDS)), "note"),
    ]
)
FOLDS = model_selection.StratifiedKFold(2, shuffle=True, random_state=0)
CASES = {
    "boosting": (BOOSTING, FRAME.iloc[:, :3]),
    "forest": (ensemble.RandomForestClassifier(2, random_state=0), X),
    "stages": (ensemble.GradientBoostingClassifier(n_estimators=2, random_state=0), X),
    "mixed": (make_pipeline(MIXED, linear_model.LogisticRegression()), FRAME),
    "grid": (model_selection.GridSearchCV(TREE, [{"max_depth": [1]}, {"ccp_alpha": [0.1]}], cv=FOLDS), X),
    "draws": (
        model_selection.RandomizedSearchCV(
            TREE, {"ccp_alpha": stats.loguniform(0.01, 1)}, n_iter=2, cv=2, scoring="f1_macro", random_state=0
        ),
        X,
    ),
    "calibrated": (make_pipeline(SelectKBest(k=2), CalibratedClassifierCV(SVC(), cv=2)), X),
    "flat spline": (make_pipeline(preprocessing.SplineTransformer(n_knots=2), KNeighborsClassifier()), 0 * X),
    "neighbours": (make_pipeline(preprocessing.SplineTransformer(n_knots=2), KNeighborsClassifier()), X),
    "vote": (ensemble.VotingClassifier([("a", TREE), ("b", MLPClassifier(2, max_iter=2, random_state=0))]), X),
}


def fitted(name):
    estimator, x = CASES[name]
    with warnings.catch_warnings(action="ignore"):
        return clone(estimator).fit(x, Y)


@pytest.mark.parametrize("name", CASES)
def test_common_estimators_come_back_with_nothing_vouched_for(name):
    estimator, x = fitted(name), CASES[name][1]
    loaded = restore_estimator(export_estimator(estimator))
    method = "predict_proba" if hasattr(estimator, "predict_proba") else "predict"
    np.testing.assert_array_equal(getattr(loaded, method)(x), getattr(estimator, method)(x))
    assert state_digest(loaded) == state_digest(fitted(name))


@pytest.mark.parametrize("name", ["boosting", "forest", "mixed"])
def test_two_fits_give_the_same_bytes(name):
    assert bytes(export_estimator(fitted(name))) == bytes(export_estimator(fitted(name)))


def test_the_digest_sees_one_bit_in_one_leaf():
    forest = fitted("forest")
    before = state_digest(forest)
    forest.estimators_[1].tree_.value.view(np.uint64)[-1, 0, 0] ^= 1
    assert state_digest(forest) != before


def test_a_vocabulary_is_not_a_node_for_each_word():
    vectoriser = CountVectorizer(max_features=2000).fit([" ".join(f"w{n}" for n in range(3000))])
    saved = export_estimator(vectoriser)
    assert len(saved) < 60_000
    assert restore_estimator(saved).vocabulary_ == vectoriser.vocabulary_


def test_keys_and_cells_keep_their_types():
    value = [
        {False: 1.0, True: 2.0, None: 3, (1, 2): 4, "1": 5, 1.5: 6},
        collections.defaultdict(list, {1: [2]}),
        frozenset({"a", 2}),
        [pd.Timestamp("2020-01-02", tz="Europe/Paris"), pd.NA, np.dtype(object)],
    ]
    assert repr(restore_estimator(export_estimator(value))) == repr(value)


def double(x):
    return 2 * x


class Learnt:
    def __init__(self, mean):
        self.mean = mean


class Own(BaseEstimator):
    def fit(self, x, y=None):
        self.learnt_ = Learnt(x.mean())
        return self


def test_own_code_loads_only_if_it_is_vouched_for():
    recipe = make_pipeline(preprocessing.FunctionTransformer(double), Own())
    saved = export_estimator(clone(recipe).fit(X))
    for trusted, named in [(None, r"Learnt.*Own.*double"), (Own(), "double"), (double, "Own")]:
        with pytest.raises(ju.StorageError, match=named):
            restore_estimator(saved, trusted)
    for trusted in (recipe, [Own, f"{__name__}.double"]):
        assert restore_estimator(saved, trusted)[-1].learnt_.mean == 2 * X.mean()


def test_what_would_not_load_is_refused_when_saved():
    with pytest.raises(ju.StorageError, match="<lambda>"):
        export_estimator(preprocessing.FunctionTransformer(lambda x: x))
    circular = Own()
    circular.itself = circular
    with pytest.raises(ju.StorageError, match="refers back"):
        export_estimator(circular)
    with pytest.raises(ju.StorageError, match="cannot be saved"):
        export_estimator(Learnt(collections.deque([1])))


@pytest.mark.parametrize(("field", "value"), [("left", 10**6), ("right", 0), ("feature_idx", 3)])
def test_a_boosted_tree_that_points_outside_itself_is_refused(field, value):
    boosting = fitted("boosting")
    boosting._predictors[1][0].nodes[field][0] = value
    with pytest.raises(ju.StorageError, match="points outside"):
        restore_estimator(export_estimator(boosting))


@pytest.mark.parametrize(("field", "value"), [("children_left", 10**6), ("children_right", 0), ("feature", 3)])
def test_a_forests_tree_that_points_outside_itself_is_refused(field, value):
    forest = fitted("forest")
    getattr(forest.estimators_[1].tree_, field)[0] = value
    with pytest.raises(ju.StorageError, match="points outside"):
        restore_estimator(export_estimator(forest))


def test_another_minor_version_is_refused_by_name(monkeypatch):
    saved, version = export_estimator(fitted("forest")), sklearn.__version__
    monkeypatch.setattr(sklearn, "__version__", ".".join([*version.split(".")[:2], "99"]))
    restore_estimator(saved)
    monkeypatch.setattr(sklearn, "__version__", "7.0.0")
    with pytest.raises(ju.StorageError, match=f"scikit-learn=={version}"):
        restore_estimator(saved)
    restore_estimator(saved, any_version=True)


def test_settings_of_another_version_are_renewed_or_refused(monkeypatch):
    older = clone(TREE)
    del older.ccp_alpha
    older.max_depth = older.presort = "deprecated"
    saved = export_estimator(older)
    older.presort = True
    with_more = export_estimator(older)
    monkeypatch.setattr(sklearn, "__version__", "7.0.0")
    assert restore_estimator(saved, any_version=True).get_params() == TREE.get_params()
    with pytest.raises(ju.StorageError, match="presort"):
        restore_estimator(with_more, any_version=True)


def test_damage_is_a_storage_error():
    saved, squeezed = bytes(export_estimator(TREE)), io.BytesIO()
    with zipfile.ZipFile(squeezed, "w", zipfile.ZIP_DEFLATED) as files:
        files.writestr("schema.json", "{}")
    for damaged in (saved[:-40], b"", squeezed.getvalue()):
        with pytest.raises(ju.StorageError, match="cannot be rebuilt"):
            restore_estimator(damaged)
