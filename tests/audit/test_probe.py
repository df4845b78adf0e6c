import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxunlearn as ju
from jaxunlearn.audit.attacks.probe import _features, features, linear_probe
from jaxunlearn.core.ranks import by_turns
from tests.networks import bfloat_cnn, cnn, equinox_mlp, images, linen_mlp

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
PARAMS = {name: RNG.normal(size=shape).astype(np.float32) for name, shape in {"a": (5, 7), "b": (7, 3)}.items()}
X = RNG.normal(size=(11, 5)).astype(np.float32)


def hidden(params, x):
    return jnp.tanh(x @ params["a"])


def plain(params, x):
    return hidden(params, x) @ params["b"]


def with_dropped_head(params, x):
    return (plain(params, x), hidden(params, x) @ params["a"].T)[0]


@pytest.mark.parametrize(
    "fn",
    [
        plain,
        with_dropped_head,
        lambda params, x: jnp.where(jnp.arange(3) == 0, -1e9, plain(params, x)),
        lambda params, x: jax.nn.log_softmax(jnp.where(jnp.arange(3) == 0, -jnp.inf, plain(params, x))),
        lambda params, x: plain(params, x) @ np.diag(np.float32([0, 1, 1])),
        lambda params, x: hidden(params, x) @ (params["b"] / jnp.linalg.norm(params["b"], axis=0)),
        lambda params, x: jax.vmap(lambda row: params["b"].T @ hidden(params, row))(x),
        jax.jit(plain),
    ],
    ids=["plain", "dropped head", "masked", "masked to -inf", "masked by a product", "normalised", "vmap", "jit"],
)
def test_features_are_the_inputs_of_the_output_layer(fn):
    found = features(ju.Model.from_fn(fn, PARAMS), ju.Dataset(X), chunk_size=4)
    np.testing.assert_allclose(found, np.tanh(X @ PARAMS["a"]), atol=1e-5)


@pytest.mark.parametrize(
    ("build", "head", "tolerance"), [(cnn, "head", 1e-5), (bfloat_cnn, "head", 0.05), (linen_mlp, "Dense_1", 1e-5)]
)
def test_features_give_back_the_logits(build, head, tolerance):
    model, (x, _) = build(KEY), images(20)
    layer = {name: np.asarray(value, np.float32) for name, value in model.params[head].items()}
    found = features(model, ju.Dataset(x))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found @ layer["kernel"] + layer["bias"], np.float32(model.logits(x)), atol=tolerance)


def test_the_features_of_an_equinox_module_give_back_its_logits():
    model, (x, _) = equinox_mlp(KEY), images(20)
    logits = features(model, ju.Dataset(x)) @ model.params["head/weight"].T + model.params["head/bias"]
    np.testing.assert_allclose(logits, model.logits(x), rtol=1e-4, atol=1e-4)


def test_a_convolutional_head_is_averaged_over_the_image():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.body, self.head = nnx.Conv(1, 5, (3, 3), rngs=rngs), nnx.Conv(5, 4, (1, 1), rngs=rngs)

        def __call__(self, x):
            return self.head(nnx.relu(self.body(x))).mean(axis=(1, 2))

    net, (x, _) = Net(nnx.Rngs(0)), images(3)
    found = features(ju.Model.from_nnx(net), ju.Dataset(x))
    np.testing.assert_allclose(found, nnx.relu(net.body(x)).mean(axis=(1, 2)), atol=1e-5)


def test_revoked_columns_are_zero():
    revoked = ju.Request.features([1]).resolve(ju.Dataset(X)).after
    model = ju.Model.from_fn(plain, PARAMS).trained_on(revoked)
    np.testing.assert_allclose(features(model, ju.Dataset(X)), np.tanh(revoked.x @ PARAMS["a"]), atol=1e-5)


def test_one_program_serves_every_model_and_size():
    data = ju.Dataset(*images(300))
    features(cnn(KEY), data)
    programs = _features._cache_size()
    features(cnn(jax.random.key(1)).trained_on(data), data[:9])
    assert _features._cache_size() == programs


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda params, x: jnp.tanh(x) @ params["a"], "no trained layer"),
        (lambda params, x: x * params["a"][:, 0], "cannot be found"),
        (lambda params, x: -((hidden(params, x)[:, :, None] - params["b"]) ** 2).sum(axis=1), "cannot be found"),
        (lambda params, x: jax.checkpoint(jnp.dot)(hidden(params, x), params["b"]), "cannot be found"),
    ],
    ids=["one layer", "no layer", "distances", "checkpoint"],
)
def test_a_model_without_features_is_refused(fn, message):
    with pytest.raises(ju.UnsupportedError, match=message):
        features(ju.Model.from_fn(fn, PARAMS), ju.Dataset(X))


def test_a_linear_model_is_refused(table):
    with pytest.raises(ju.UnsupportedError, match="no trained layer"):
        features(ju.linear.fit(table), table)


def shifted(seed):
    """Class 0, a tenth of the rows, lies 2 away on the first column: the best balanced accuracy is Φ(1) = 0.841."""
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(3000, 5)).astype(np.float32), rng.integers(0, 10, 3000)
    x[y == 0, 0] += 2
    return ju.Dataset(x, y)


def test_the_probe_finds_what_the_features_hold_whatever_the_output_layer():
    def probe(first):
        model = ju.Model.from_fn(plain, {"a": np.float32(first), "b": 0 * PARAMS["b"]})
        return linear_probe(model, shifted(0), shifted(1), [0])

    faint = 1e-4 * np.eye(5, 7)
    assert probe(faint) == probe(faint) == pytest.approx(0.841, abs=0.03)
    faint[0] = 0
    assert probe(faint) == pytest.approx(0.5, abs=0.05)
    with pytest.raises(ju.InputError, match="not finite"):
        probe(faint * np.nan)


def test_the_sample_is_balanced():
    labels = np.random.default_rng(0).permutation(np.repeat([5, 3, 8], [50, 2, 9]))
    chosen = by_turns(labels)[:12]
    assert np.unique(labels[chosen], return_counts=True)[1].tolist() == [2, 5, 5]


def test_the_probe_needs_both_sides():
    model, data = ju.Model.from_fn(plain, PARAMS), shifted(0)
    with pytest.raises(ju.InputError, match="holdout has no rows of the classes"):
        linear_probe(model, data, data[data.y != 0], [0])
    with pytest.raises(ju.InputError, match="data has only rows"):
        linear_probe(model, data, data, range(10))
    with pytest.raises(ju.InputError, match="one class label a row"):
        linear_probe(model, ju.Dataset(X), data, [0])
