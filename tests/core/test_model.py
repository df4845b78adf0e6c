import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import jaxunlearn as ju
from tests.core.forms import FORMS, in_form

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(300, 3)), RNG.normal(size=(3, 4))


def forward(params, x):
    return (jax.numpy.stack(list(x.values()), axis=1) if isinstance(x, dict) else x) @ params["w"]


MODEL = ju.Model.from_fn(forward, {"w": W.astype(np.float32)})


@pytest.mark.parametrize("form", FORMS)
def test_outputs_match_numpy_across_chunks(form, tmp_path):
    x = in_form(form, X, tmp_path)
    assert_allclose(MODEL.logits(x), X @ W, atol=1e-5)
    assert_allclose(MODEL.probabilities(x), softmax(X @ W, axis=1), atol=1e-5)
    assert_array_equal(MODEL.predict(x), (X @ W).argmax(axis=1))


def test_no_rows_give_no_outputs():
    assert MODEL.probabilities(X[:0]).shape == (0, 4)


def test_float64_weights_keep_their_precision_without_x64():
    assert_allclose(ju.Model.from_fn(forward, {"w": W}).probabilities(X), softmax(X @ W, axis=1), rtol=1e-12)
    assert not jax.config.jax_enable_x64


def test_a_model_is_a_pytree_of_its_weights():
    assert [leaf.shape for leaf in jax.tree.leaves(MODEL)] == [(3, 4)]
    assert_allclose(jax.jit(lambda model, x: model.probabilities(x))(MODEL, X), softmax(X @ W, axis=1), atol=1e-5)
    gradient = jax.grad(lambda model: model.logits(ju.Dataset(X)).sum())(MODEL)
    assert_allclose(gradient.params["w"], np.outer(X.sum(axis=0), np.ones(4)), atol=1e-4)
    stacked = jax.tree.map(lambda leaf: np.stack([leaf, -leaf]), MODEL)
    assert_allclose(jax.vmap(lambda model: model.logits(X))(stacked), [X @ W, -X @ W], atol=1e-5)


def test_logits_of_constants_work_inside_the_callers_jit():
    assert_allclose(jax.jit(lambda scale: scale * MODEL.logits(X))(2.0), 2 * X @ W, atol=1e-5)


def test_a_model_is_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        MODEL.params = {}
    assert not MODEL.replace(params={"w": 0 * W}).logits(X).any()
    assert MODEL.logits(X).all()


def test_a_cache_field_is_never_a_leaf():
    @dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
    class Cached(ju.Model):
        inverse: object = dataclasses.field(default=None, metadata={"cache": True})

    model = Cached(params=W, state={}, loss=MODEL.loss, forward=MODEL.forward, inverse=np.eye(3))
    assert len(jax.tree.leaves(model)) == 1
    assert jax.tree.map(lambda leaf: leaf, model).inverse is None


def test_from_fn_needs_functions():
    with pytest.raises(ju.InputError, match="fn must be"):
        ju.Model.from_fn({"w": W}, forward)
    with pytest.raises(ju.InputError, match="not 'squared'"):
        ju.Model.from_fn(forward, {"w": W}, loss="squared")
