"""Rows and weights that change behind the library's back, and what copies of them hold."""

import copy
import pickle

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import jaxunlearn as ju
from jaxunlearn.core.history import inherited_guarantee
from tests.core.forms import FORMS, Source, in_form, matrix

X = np.random.default_rng(0).normal(size=(30, 3))
Y = X[:, 0] + X[:, 1] > 0


def erased(data, **settings):
    model = ju.linear.fit(data, **settings)
    return model, ju.unlearn(model, data, ju.Request.rows([4]))


@pytest.mark.parametrize("form", ["array", "csr_matrix", "read-only view"])
def test_rows_changed_in_place_do_not_reach_the_dataset(form):
    x = in_form("array" if form == "read-only view" else form, X)
    data = ju.Dataset(np.broadcast_to(x, x.shape) if form == "read-only view" else x, Y)
    model = ju.linear.fit(data)
    np.random.default_rng(0).shuffle(x.data if form == "csr_matrix" else x)
    result = ju.unlearn(model, data, ju.Request.rows([4]))
    assert_array_equal(matrix(result.data), np.delete(X, 4, axis=0))
    with pytest.raises(ValueError, match="read-only"):
        (data.x.data if form == "csr_matrix" else data.x)[0] = 1


@pytest.mark.parametrize("form", ["memmap", "source"])
def test_streamed_rows_that_changed_are_refused(form, tmp_path):
    x = np.memmap(tmp_path / "x", np.float64, "w+", shape=X.shape) if form == "memmap" else np.empty(X.shape)
    x[:] = X
    _, result = erased(ju.Dataset(x if form == "memmap" else Source(x), Y))
    x[[4, 5]] = X[[5, 4]]
    with pytest.raises(ju.InputError, match="ids 5 have changed in their source"):
        ju.save(result.data, tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_a_guarantee_holds_only_for_its_own_weights(tmp_path):
    model, result = erased(ju.Dataset(X, Y))
    assert result.model.replace(params=jax.tree.map(np.copy, result.model.params)).guarantee == result.guarantee
    in_place = copy.deepcopy(result.model)
    in_place.params["coef"][:] = model.coef
    for edited in (result.model.replace(params=model.params), jax.tree.map(lambda w: w * 0, result.model), in_place):
        assert edited.guarantee is None
        ju.save(edited, tmp_path)
        assert ju.load(tmp_path).guarantee.kind == inherited_guarantee(copy.copy(edited)).kind == "empirical"
        assert ju.unlearn(edited, result.data, ju.Request.rows([5])).guarantee.kind == "empirical"


def test_a_certificate_holds_only_for_its_own_weights():
    data, certify = ju.Dataset(X, Y), ju.linear.Certify(1.0, 1e-4, budget=0.1)
    model, result = erased(data, intercept=False, certify=certify)
    for edited, rows in ((result.model, result.data), (model, data)):
        with pytest.raises(ju.UnsupportedError, match="changed after"):
            ju.unlearn(jax.tree.map(lambda w: w + 1, edited), rows, ju.Request.rows([5]))


@pytest.mark.parametrize("form", FORMS)
def test_a_pickled_dataset_holds_only_its_rows(form, tmp_path):
    names = [f"c-{row}" for row in range(29)] + ["a long and private name"]
    data = ju.Dataset(in_form(form, X, tmp_path), Y, subjects=names)
    request = ju.Request.combine([ju.Request.subjects(names[-1]), ju.Request.features("c1" if form == "dict" else 1)])
    after = request.resolve(data).after
    stored = pickle.dumps(after)
    assert X[0, 0].tobytes() in stored
    assert not any(value.tobytes() in stored for value in (*X[-1], *X[:, 1]))
    assert "private".encode("utf-32-le") not in stored
    for twin in (copy.copy(after), copy.deepcopy(after)):
        assert_array_equal(matrix(twin), X[:-1] * [1, 0, 1])
        assert (twin.view.table.count, twin.revoked, twin.subjects.dtype) == (29, after.revoked, "U4")


def test_a_pickled_model_holds_no_stale_inverse():
    model, result = erased(ju.Dataset(X, X[:, 0] + 1), loss="squared")
    entry = np.asarray(model.inverse.matrices)[0, 0, 1].tobytes()
    assert entry in pickle.dumps(model)
    assert entry not in pickle.dumps(result)
    twin = copy.deepcopy(result.model)
    assert (twin.inverse, twin.guarantee) == (None, result.guarantee)
    assert_array_equal(twin.coef, result.model.coef)


def test_images_keep_their_dtype_and_scale():
    images, labels = np.random.default_rng(0).integers(0, 256, (8, 2, 2), np.uint8), np.arange(8) % 2
    data = ju.Dataset(images, labels)
    assert ju.Request.corrections([0], x=images[1:2].astype(float)).resolve(data).after.x.dtype == np.uint8
    for rows, x in ((data, images[:1] / 255), (ju.Dataset(images / 255), images[:1])):
        with pytest.raises(ju.RequestError, match="not on the scale"):
            ju.Request.corrections([0], x=x).resolve(rows)
    recipe = ju.Recipe(lambda key: ju.nets.mlp([4, 2], key=key), optax.sgd(0.1), epochs=1, batch_size=8)
    with pytest.raises(ju.InputError, match="trained on images of integers"):
        ju.unlearn(ju.train(recipe, data), ju.Dataset(images.astype(float), labels), ju.Request.rows([0]))
