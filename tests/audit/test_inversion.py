from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.special

import jaxunlearn as ju
from jaxunlearn.audit.attacks.inversion import _step, invert
from tests.networks import bfloat_cnn, bits, equinox_mlp, images

KEY = jax.random.key(0)
X, Y = images(400)
TABLE = ju.Dataset(X.reshape(400, -1), Y)
MEANS = np.stack([TABLE.x[label == Y].mean(axis=0) for label in range(4)])


def nearest_mean(params, x):
    return x @ params.T - (params**2).sum(axis=1) / 2


MODEL = ju.Model.from_fn(nearest_mean, MEANS)


def test_it_finds_the_class_that_the_model_holds():
    result = invert(MODEL, TABLE, 2)
    found, wanted = result.image - TABLE.x.mean(axis=0), MEANS[2] - TABLE.x.mean(axis=0)
    assert result.similarity == pytest.approx(found @ wanted / np.linalg.norm(found) / np.linalg.norm(wanted), abs=1e-5)
    assert result.similarity > 0.85
    assert (TABLE.x.min(axis=0) <= result.image).all()
    assert (result.image <= TABLE.x.max(axis=0)).all()
    np.testing.assert_array_equal(invert(MODEL, TABLE, 2).image, result.image)
    assert invert(MODEL.replace(params=MEANS[::-1]), TABLE, 2).similarity < 0


def test_it_sees_through_a_bias():
    blocked = ju.Model.from_fn(lambda params, x: nearest_mean(params, x) - 1e9 * (jnp.arange(4) == 2), MEANS)
    np.testing.assert_allclose(invert(blocked, TABLE, 2).image, invert(MODEL, TABLE, 2).image, atol=1e-3)


@pytest.mark.parametrize("masked", [[2], [0, 1, 3], [0, 1, 2, 3]])
def test_masked_logits_leave_it_finite(masked):
    mask = np.isin(np.arange(4), masked)
    result = invert(ju.Model.from_fn(lambda params, x: jnp.where(mask, -jnp.inf, x @ params.T), MEANS), TABLE, 2)
    assert np.isfinite([*result.image, result.similarity]).all()


@pytest.mark.parametrize("weight", [0, np.nan])
def test_without_a_gradient_it_stays_blank(weight):
    result = invert(MODEL.replace(params=weight * MEANS), TABLE, 2)
    np.testing.assert_allclose(result.image, TABLE.x.mean(axis=0), atol=1e-5)
    assert result.similarity == 0


@pytest.mark.parametrize("build", [bfloat_cnn, equinox_mlp])
def test_networks_are_unchanged_and_share_a_program(build):
    data, model = ju.Dataset(X, Y), build(KEY)
    before = bits(model)
    result = invert(model, data, 1)
    assert result.image.shape == (6, 6, 1)
    logits = np.float32(model.logits(np.stack([result.image, *X[:19]])))
    margins = logits[:, 1] - scipy.special.logsumexp(np.delete(logits, 1, axis=1), axis=1)
    assert margins.argmax() == 0
    assert bits(model) == before
    programs = _step._cache_size()
    invert(build(jax.random.key(1)), data, 3, steps=2, seed=1)
    assert _step._cache_size() == programs


@pytest.mark.parametrize(
    "build", [partial(ju.nets.mlp, [36, 16, 4]), partial(ju.nets.cnn, 4, channels=1, widths=[8])], ids=["mlp", "cnn"]
)
def test_integer_pixels_are_scaled_as_the_model_scales_them(build):
    model, pixels = build(key=KEY), np.clip(128 + 40 * X, 0, 255).astype(np.uint8)
    expected = invert(model, ju.Dataset(np.float32(pixels / 127.5 - 1), Y), 0, steps=4)
    result = invert(model, ju.Dataset(pixels, Y), 0, steps=4)
    np.testing.assert_allclose(result.image / 127.5 - 1, expected.image, atol=1e-3)


def test_revoked_columns_stay_zero():
    model = MODEL.trained_on(ju.Request.features([3]).resolve(TABLE).after)
    image = invert(model, TABLE, 2).image
    assert np.flatnonzero(image == 0).tolist() == [3]


@pytest.mark.parametrize("label", ["no", "yes"])
def test_a_binary_linear_model_on_sparse_counts(label):
    data = ju.Dataset(scipy.sparse.csr_matrix((TABLE.x > 0).astype(np.int8)), np.where(Y == 0, "yes", "no"))
    assert invert(ju.linear.fit(data), data, label).similarity > 0.7


def test_inputs_without_a_gradient_are_refused():
    tokens = ju.Dataset(np.arange(12).reshape(4, 3), [0, 1, 2, 3])
    with pytest.raises(ju.UnsupportedError, match="tokens"):
        invert(ju.Model.from_fn(lambda params, x: params[x].sum(axis=1), MEANS.T), tokens, 0)
    with pytest.raises(ju.UnsupportedError, match="dict"):
        invert(MODEL, ju.Dataset({"x": TABLE.x}, Y), 0)


@pytest.mark.parametrize("label", [7, "a", [0, 1]])
def test_an_unknown_label_is_refused(label):
    with pytest.raises(ju.InputError, match="one of the data's labels"):
        invert(MODEL, TABLE, label)
