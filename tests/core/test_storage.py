import asyncio
import json
import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import jaxunlearn as ju
from jaxunlearn.checkpoint import arrays
from tests.core.forms import FORMS, Source, in_form, matrix

X = np.array([[0.1, 0, 2], [0, 7, 3], [4, 5, 0], [6, 7, 8]])


def wrap(params):
    return ju.Model.from_fn(lambda params, x: x @ params["w"], params)


def round_trip(value, folder, inputs=None, **options):
    ju.save(value, folder, inputs=inputs)
    return ju.load(folder, **options)


def stored(folder):
    """All that a checkpoint holds, apart from its file names and hashes."""
    manifest = json.loads((folder / "manifest.json").read_text())
    values = arrays.read(folder / manifest["folder"], manifest["arrays"])
    rest = {key: value for key, value in manifest.items() if key not in ("folder", "files", "checksum")}
    return rest, {name: value.tobytes() for name, value in values.items()}


@pytest.mark.parametrize("form", FORMS)
def test_a_dataset_of_every_form_round_trips(form, tmp_path):
    columns = {"ids": 2**62 + np.arange(4), "subjects": ["Zoë", "", "李", "x"], "weights": [0.1, 1, 0, 2]}
    data = ju.Dataset(in_form(form, X, tmp_path), ["a", "bb", "a", "c"], **columns, partial=True)
    column = "c1" if form == "dict" else 1
    data = ju.Request.combine([ju.Request.features([column]), ju.Request.rows(2**62 + 3)]).resolve(data).after
    loaded = round_trip(data, tmp_path / "data", inputs=True)
    assert_array_equal(matrix(loaded), X[:3] * [1, 0, 1], strict=True)
    assert loaded.y.tolist() == ["a", "bb", "a"]
    for name, values in columns.items():
        assert getattr(loaded, name).tolist() == list(values[:3])
    assert (loaded.partial, loaded.revoked, loaded.fingerprint) == (True, (column,), data.fingerprint)
    assert type(loaded.x) is {"csr_matrix": sparse.csr_matrix, "csc_array": sparse.csr_array, "dict": dict}.get(
        form, np.ndarray
    )


@pytest.mark.parametrize("x", [np.zeros((0, 3)), np.zeros((2, 0)), sparse.csr_array((2, 3))])
def test_empty_data_round_trips(x, tmp_path):
    loaded = round_trip(ju.Dataset(x), tmp_path)
    assert (loaded.x.shape, loaded.y, loaded.subjects, loaded.weights) == (x.shape, None, None, None)


@pytest.mark.parametrize("form", ["array", "csr_matrix"])
def test_a_saved_view_equals_one_that_never_held_the_forgotten_rows(form, tmp_path):
    secret = "a very long and secret name"
    text = ["a", secret, "b", "c"]
    data = ju.Dataset(in_form(form, X), text, ids=text, subjects=text)
    request = ju.Request.combine([ju.Request.rows(secret), ju.Request.corrections("c", x=[[1, 0, 1]])])
    ju.save(request.resolve(data).after, tmp_path / "view")
    kept, x = ["a", "b", "c"], in_form(form, np.array([X[0], X[2], [1, 0, 1]]))
    ju.save(ju.Dataset(x, kept, ids=kept, subjects=kept), tmp_path / "fresh")
    assert stored(tmp_path / "view") == stored(tmp_path / "fresh")


def every_leaf(seed):
    with jax.enable_x64(True):
        wide = jnp.asarray([0.1 + seed]), jnp.asarray(2**40 + seed)
    return {
        "w": jnp.full((3, 2), seed, jnp.float32),
        "wide": wide,
        "narrow": [jnp.full(2, seed + 0.5, dtype) for dtype in (jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn)],
        "numpy": [(X + seed).T, np.array(seed), np.float32(seed), np.array([seed > 0]), np.array([f"é{seed}"])],
        "empty": jnp.zeros((0, 4)),
        "keys": [jax.random.key(seed), jax.random.split(jax.random.key(seed, impl="rbg")), jax.random.PRNGKey(seed)],
        "python": [seed + 0.1, seed + 2**40, seed > 0, seed * 1j, f"relu{seed}", None],
        "a/b.c": {0: np.array([seed], np.uint8)},
    }


def test_every_kind_of_leaf_round_trips(tmp_path):
    loaded = round_trip(wrap(every_leaf(1)), tmp_path, like=wrap(every_leaf(0)))
    for found, expected in zip(jax.tree.leaves(loaded), jax.tree.leaves(every_leaf(1)), strict=True):
        assert type(found) is type(expected)
        assert getattr(found, "dtype", None) == getattr(expected, "dtype", None)
        if "key" in str(getattr(found, "dtype", "")):
            found, expected = jax.random.key_data(found), jax.random.key_data(expected)
        assert_array_equal(np.asarray(found), np.asarray(expected), strict=True)


def test_like_may_be_abstract_and_a_model_may_have_no_weights(tmp_path):
    like = jax.eval_shape(lambda: wrap({"w": jnp.zeros((3, 2))}))
    loaded = round_trip(wrap({"w": jnp.ones((3, 2))}), tmp_path, like=like)
    assert loaded.logits([[1, 2, 3]]).tolist() == [[6, 6]]
    assert round_trip(wrap({}), tmp_path, like=wrap({})).params == {}


def test_the_history_is_saved_and_the_next_request_goes_on_from_it(tmp_path):
    model, data = wrap({"w": jnp.ones((3, 1))}), ju.Dataset(X)
    method = ju.Retrain(lambda data, seed: wrap({"w": jnp.array([[10.0 + len(data)], [1], [1]])}))
    result = ju.unlearn(model, data, ju.Request.combine([ju.Request.features([0]), ju.Request.rows([0])]), method)
    loaded = round_trip(result.model, tmp_path / "model", like=model)
    assert loaded.guarantee == ju.Guarantee("exact", tolerance=0, rests_on="trainer")
    assert loaded.logits([[100, 2, 3]]).tolist() == [[5]]
    assert len(ju.unlearn(loaded, round_trip(result.data, tmp_path / "data"), ju.Request.rows([1]), method).data) == 2
    with pytest.raises(ju.InputError, match="not trained on"):
        ju.unlearn(loaded, data, ju.Request.rows([1]), method)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (None, "Pass like="),
        ({"w": X}, "like is dict"),
        (wrap({"w": X.T}), "params['w'] was saved as float64 of shape (4, 3) but is float64 of shape (3, 4)"),
        (wrap({"w": X.astype(np.float32)}), "but is float32"),
        (wrap({"v": X}), "like lacks params['w']; the checkpoint lacks params['v']"),
    ],
)
def test_a_wrong_like_is_named(like, message, tmp_path):
    with pytest.raises(ju.StorageError, match=re.escape(message)):
        round_trip(wrap({"w": X}), tmp_path, like=like)


@pytest.mark.parametrize("manifest", ["whole", "cut short"])
def test_a_checkpoint_of_another_kind_is_never_replaced(manifest, tmp_path):
    data = ju.Dataset(X, [0, 1, 0, 1])
    values = {"dataset": data, "model": wrap({"w": X}), "linear": ju.linear.fit(data)}
    for kind, value in values.items():
        ju.save(value, folder := tmp_path / kind)
        if manifest == "cut short":
            (folder / "manifest.json").write_text((folder / "manifest.json").read_text()[:-40])
        before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        for other in values.keys() - {kind}:
            with pytest.raises(ju.StorageError, match=f"holds a saved '{kind}', which saving a '{other}' there"):
                ju.save(values[other], folder)
        assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before
        ju.save(value, folder)


def test_like_is_not_ignored_for_another_kind(tmp_path):
    with pytest.raises(ju.StorageError, match="kind 'dataset'"):
        round_trip(ju.Dataset(X), tmp_path, like=wrap({}))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"w": X}, "not dict"),
        (wrap({"w": object()}), r"params\['w'\]"),
        (wrap({"w": np.array([None])}), "holds object"),
        (ju.Dataset(Source(X * [1, np.nan, 1])), "NaN"),
    ],
)
def test_what_could_not_be_loaded_is_not_saved(value, message, tmp_path):
    ju.save(wrap({"w": X}) if isinstance(value, ju.Model) else ju.Dataset(X), tmp_path)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(ju.UnlearningError, match=message):
        ju.save(value, tmp_path)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("path", ["deep/er", "~/home", "a b/é [1]*", "50%25 #1?", "a|b:c", "out\\model", "a.__lock"])
def test_paths(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    ju.save(ju.Dataset(X), path)
    assert all(file.is_relative_to(tmp_path / path.removeprefix("~/")) for file in tmp_path.rglob("*.zarray"))
    (tmp_path / path.removeprefix("~/")).rename(tmp_path / "moved")
    assert_array_equal(ju.load(tmp_path / "moved").x, X)
    (tmp_path / "moved").rename(tmp_path / path.removeprefix("~/"))
    assert_array_equal(ju.load(path).x, X)


def test_a_checkpoint_does_not_say_where_it_was_written(tmp_path):
    ju.save(ju.Dataset(X), tmp_path / "private")
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"private" in path.read_bytes()]


@pytest.mark.parametrize("path", ["", None, "scheme://bucket/model"])
def test_a_path_must_be_a_local_folder(path):
    with pytest.raises(ju.InputError, match="path must"):
        ju.save(ju.Dataset(X), path)


def test_it_works_inside_an_event_loop_as_in_a_notebook(tmp_path):
    async def cell():
        return round_trip(ju.Dataset(X), tmp_path)

    assert_array_equal(asyncio.run(cell()).x, X)


def test_nothing_is_logged_and_logging_is_left_as_it_was(tmp_path, caplog, monkeypatch):
    with caplog.at_level(logging.INFO):
        round_trip(ju.Dataset(X), tmp_path)
    assert not caplog.records
    monkeypatch.setattr(logging.root, "handlers", [])
    round_trip(ju.Dataset(X), tmp_path)
    assert not logging.root.handlers
