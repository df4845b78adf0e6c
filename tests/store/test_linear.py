"""A store's linear models against scikit-learn's tight refit, of a matrix that is encoded here."""

import subprocess
import sys

import numpy as np
import pandas
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

import jaxunlearn as ju
from jaxunlearn.curvature.convex import threads
from jaxunlearn.curvature.convex.rows import coded
from jaxunlearn.store.data import segments
from jaxunlearn.store.models import linear, objective, optimum
from jaxunlearn.store.opening import read
from tests.linear.oracles import refit

LOSSES = {"logistic": "logistic", "svm": "squared_hinge", "ridge": "squared"}
ROLES = {"target": "y", "id": "row", "subject": "who"}


@pytest.fixture(autouse=True)
def many_segments_parts_and_chunks(monkeypatch):
    monkeypatch.setattr(segments, "LEAST_ROWS", 40)
    monkeypatch.setattr(objective, "_PART_VALUES", 100)
    monkeypatch.setattr(coded, "CHUNK_ROWS", 64)
    monkeypatch.setattr(threads, "_cores", lambda: 2)


@pytest.fixture
def solves(monkeypatch):
    found, minimise = [], optimum.minimise
    monkeypatch.setattr(
        optimum, "minimise", lambda *given, **options: found.append(minimise(*given, **options)) or found[-1]
    )
    return found


def table(rng, model, classes, rows=160, cities=12):
    """P0 has an outlier, and the only other value of a column. P1 has a category and a class of their own."""
    frame = pandas.DataFrame({"row": [f"r{at}" for at in range(rows)], "who": [f"P{at // 2}" for at in range(rows)]})
    size, shift, city = rng.normal(size=rows), rng.integers(-9, 10, rows), rng.integers(cities, size=rows)
    frame = frame.assign(
        city=[f"city-{at}" for at in city],
        size=size,
        sex=rng.choice(["f", "m"], rows),
        close=1e9 + shift / 4,
        constant=7.5,
        plan="basic",
    )
    for name in ("city", "size", "sex", "close"):
        frame.loc[rng.random(rows) < rng.choice([0, 0.2]), name] = None
    scores = np.column_stack([size, shift / 5, city % 2]) @ rng.normal(size=(3, classes))
    scores += rng.gumbel(size=scores.shape)
    frame["y"] = 100 + scores[:, 0] if model == "ridge" else [f"class-{at}" for at in scores.argmax(axis=1)]
    frame.loc[0, ["size", "constant"]] = rng.choice([-1e15, 1e15]), 8.0
    frame.loc[2, ["city", "plan"]] = "Atlantis", "gold"
    frame.loc[3, "y"] = 1e15 if model == "ridge" else "class-"
    return frame


def encoded(frame):
    blocks = []
    for name, column in frame.drop(columns=list(ROLES.values())).items():
        if name == "note":
            blocks.append(TfidfVectorizer().fit_transform(column.fillna("")).toarray())
        elif column.dtype.kind == "f":
            # The store's mean is the nearest float64.
            values = column.to_numpy(np.longdouble)
            blocks.append(np.nan_to_num((values - float(np.nanmean(values))) / (np.nanstd(values) or 1)))
        else:
            blocks.append(pandas.get_dummies(column))
    return np.column_stack(blocks).astype(np.float64)


def weights(store):
    return read(store.folder, lambda version: version.model.theta)


def assert_optimal(store, frame, model, l2=1.0):
    x, y = encoded(frame), frame["y"].to_numpy(float if model == "ridge" else str)
    expected = refit(ju.Dataset(x, y), LOSSES[model], l2)
    if model == "logistic" and len(expected) > 1:
        expected[:, -1] -= expected[:, -1].mean()
    assert np.linalg.norm(weights(store) - expected) <= 1e-9 * np.linalg.norm(expected)

    z, found = x @ expected[:, :-1].T + expected[:, -1], store.predict(frame.drop(columns="y"))
    if model == "ridge":
        np.testing.assert_allclose(found.predicted, z[:, 0], atol=1e-9 * np.abs(z).max())
        return
    z = np.column_stack([0 * z, z]) if z.shape[1] == 1 else z
    np.testing.assert_array_equal(found.predicted, np.unique(y)[z.argmax(axis=1)])
    if model == "logistic":
        np.testing.assert_allclose(found.probabilities, np.exp(z) / np.exp(z).sum(axis=1, keepdims=True), atol=1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_every_request_leaves_the_optimum_of_the_rows_that_remain(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(objective, "_MOST_KEPT", 400)
    rng, model = np.random.default_rng(seed), list(LOSSES)[seed % 3]
    frame, l2 = table(rng, model, classes=2 + seed % 2), rng.choice([0.05, 1.0, 30.0])
    store = ju.store.fit(frame, tmp_path / "store", model=model, l2=l2, **ROLES)
    assert_optimal(store, frame, model, l2)
    for who in rng.permutation(["P0", "P1", "P7"]):
        store.forget(subjects=[who])
        assert_optimal(store, frame := frame[frame["who"] != who], model, l2)

    # An outlier, a category and a class come.
    changed = {"size": 1e15, "city": "Avalon", "y": -5.0 if model == "ridge" else "class-9"}
    for row, (name, value) in zip((20, 30, 40), changed.items(), strict=True):
        frame.loc[row, name] = value
        store.correct(frame.loc[[row], ["row", name]], allow_new=True)
        assert_optimal(store, frame, model, l2)
    store.forget(features=(gone := [str(rng.choice(["city", "close"]))]))
    assert_optimal(store, frame.drop(columns=gone), model, l2)


@pytest.mark.parametrize(("model", "classes"), [("logistic", 2), ("logistic", 3), ("svm", 2), ("ridge", 1)])
def test_terms_beside_other_columns(tmp_path, model, classes, solves):
    rng = np.random.default_rng(0)
    frame = table(rng, model, classes)
    notes = [" ".join(f"w{at}" for at in rng.zipf(1.5, rng.integers(1, 9)) % 90) for _ in range(len(frame))]
    frame.insert(3, "note", ["aardvark w1", None, *notes[2:]])
    store = ju.store.fit(frame, tmp_path / "store", model=model, text=["note"], **ROLES)
    for who in ("P0", "P1", "P7"):
        store.forget(subjects=[who])
        assert_optimal(store, frame := frame[frame["who"] != who], model)
    assert solves[-1].work.passes < solves[0].work.passes or model == "ridge"
    store.forget(features=(others := [name for name in frame if name not in ("note", *ROLES.values())]))
    assert_optimal(store, frame.drop(columns=others), model)


def test_more_categories_than_a_byte_can_code(tmp_path):
    frame = table(np.random.default_rng(0), "logistic", 2, rows=900, cities=400)
    store = ju.store.fit(frame, tmp_path / "store", **ROLES)
    store.forget(subjects=["P0", "P1"])
    assert frame["city"].nunique() > 256
    assert_optimal(store, frame[4:], "logistic")


def test_the_earlier_weights_give_the_same_outputs_in_the_new_preprocessing(tmp_path, monkeypatch):
    frame = table(np.random.default_rng(0), "ridge", 1).drop(index=[0, 3]).dropna()
    store, starts, minimise = ju.store.fit(frame, tmp_path / "store", model="ridge", **ROLES), [], optimum.minimise
    before = store.predict(rest := frame[20:]).predicted
    monkeypatch.setattr(
        optimum, "minimise", lambda *given, **options: starts.append(given) or minimise(*given, **options)
    )
    store.forget(ids=frame["row"][:20].tolist())
    ((found, theta),) = starts
    z = [part.rows(np.arange(len(part.targets)), True) @ theta[0] for part in found.parts]
    assert len(rest) > 40
    np.testing.assert_allclose(np.sort(np.concatenate(z)), np.sort(before), atol=1e-11)


def test_a_request_takes_one_hessian_and_a_few_passes(tmp_path, solves, monkeypatch):
    monkeypatch.setattr(segments, "LEAST_ROWS", 3000)
    monkeypatch.setattr(coded, "CHUNK_ROWS", 4096)
    frame = table(np.random.default_rng(0), "logistic", 2, rows=20_000)[4:]
    ju.store.fit(frame, tmp_path / "store", **ROLES).forget(subjects=["P9"])
    assert solves[-1].work.hessians == 1
    assert solves[-1].work.passes <= 6


def test_targets_whose_squares_overflow_are_refused_for_that_reason(tmp_path):
    with pytest.raises(ju.SolverError, match=r"too large\. Rescale them\. Nothing was changed"):
        ju.store.fit({"x": [1.0, 2, 3], "y": [1e300, 0, -1e300]}, tmp_path / "store", target="y", model="ridge")


@pytest.mark.parametrize("content", [b"", b"\x93NUMPY\x01\x00nonsense", None])
def test_weights_of_another_shape_or_kind_are_refused(served, content):
    settings, coding, files = read(served.folder, lambda each: (each.settings, each.coding, dict(each.files)))
    (name,) = files
    with pytest.raises(ju.StorageError, match="not a float64 array of shape"):
        linear.load(settings, coding, {name: files[name].replace(b"<f8", b"<i8") if content is None else content})


def test_a_request_and_an_answer_load_no_jax(store):
    code = (
        "import sys, jaxunlearn as ju; store = ju.store.Store(sys.argv[1]); store.forget(subjects=['C-9']); "
        "store.predict({'city': ['Oslo'], 'age': ['30'], 'income': ['1']}); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code, store.folder], text=True).split()
    assert not {"jax", "scipy.sparse", "scipy.linalg"} & set(loaded)
