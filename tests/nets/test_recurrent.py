import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from scipy.special import expit, log_softmax

import jaxunlearn as ju
from jaxunlearn import curvature, nets
from jaxunlearn.nets import recurrent

KEY = jax.random.key(0)
X = np.random.default_rng(0).integers(7, size=(16, 5))


def small(key=KEY, **options):
    return nets.lstm(7, key=key, embedding=3, widths=(6, 4), **options)


def textbook(model, x):
    """One row and one step at a time, in float64."""
    module = model.to_nnx()

    def read(parameter):
        return np.asarray(parameter[...], np.float64)

    def last_state(row):
        states = read(module.embedding)[row]
        for layer in module.layers:
            w, u, b = read(layer.input.kernel), read(layer.recurrent.kernel), read(layer.input.bias)
            inputs, states, h, c = states, [], np.zeros(len(u)), 0
            for value in inputs:
                i, f, g, o = (value @ w + h @ u + b).reshape(4, -1)
                c = expit(f) * c + expit(i) * np.tanh(g)
                h = expit(o) * np.tanh(c)
                states.append(h)
        return states[-1]

    return np.stack([last_state(row) for row in x]) @ read(module.output.kernel) + read(module.output.bias)


def test_the_default_has_the_weights_of_the_paper():
    shapes = jax.eval_shape(lambda key: nets.lstm(54, key=key), KEY)
    by_hand = 54 * 64 + 4 * 512 * (64 + 512 + 1) + 4 * 512 * (512 + 512 + 1) + 54 * (512 + 1)
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes.params)) == by_hand == 3_312_054


@pytest.mark.parametrize("window", [1, 5])
def test_logits_are_those_of_the_textbook_lstm(window):
    model, rng = small(), np.random.default_rng(1)
    model = model.replace(params=jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, np.float32), model.params))
    np.testing.assert_allclose(model.logits(X[:, :window]), textbook(model, X[:, :window]), atol=1e-5)


def test_curvature_matches_second_differences_of_the_textbook_loss():
    with jax.enable_x64(True):
        model, y = small(dtype=jnp.float64), X[:, 0]
        flat, unravel = ravel_pytree(model.params)
        vector = np.random.default_rng(2).standard_normal(flat.shape)

        def loss(weights):
            return model.loss(model.apply(unravel(weights), model.state, X)[0], y).mean()

        def plain(step):
            logits = textbook(model.replace(params=unravel(flat + step * vector)), X)
            return -log_softmax(logits, axis=1)[np.arange(len(y)), y].mean()

        found = float(jax.jit(lambda weights, v: curvature.hvp(loss, weights, v))(flat, vector) @ vector)
        assert found == pytest.approx((plain(1e-4) - 2 * plain(0) + plain(-1e-4)) / 1e-8, rel=1e-4)


def gradient(model, *, train):
    def loss(params):
        return model.loss(model.apply(params, model.state, X, train=train)[0], X[:, 0]).mean()

    return jax.jit(jax.grad(loss))(model.params)


def test_the_gradient_in_evaluation_is_that_of_the_plain_loop():
    found, expected = (ravel_pytree(gradient(small(), train=train))[0] for train in (False, True))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU evaluates by another loop")
def test_training_keeps_the_loop_that_stored_ensembles_replay(monkeypatch):
    monkeypatch.setattr(recurrent, "hidden_states", None)
    gradient(small(), train=True)
    with pytest.raises(TypeError, match="not callable"):
        gradient(small(), train=False)


def test_it_learns_to_recall_the_start_of_the_window():
    x = np.random.default_rng(3).integers(7, size=(640, 4), dtype=np.uint8)
    recipe = ju.Recipe(
        lambda key: nets.lstm(7, key=key, embedding=8, widths=[16]), optax.adam(0.02), epochs=20, batch_size=32
    )
    model = ju.train(recipe, ju.Dataset(x[:512], x[:512, 0]))
    assert (model.predict(x[512:]) == x[512:, 0]).mean() > 0.95


def test_only_the_forget_gates_start_open():
    np.testing.assert_array_equal(small().params["layers"][1]["input"]["bias"], np.repeat([0, 1, 0, 0], 4))


def test_bfloat16_stays_narrow():
    model = small(dtype=jnp.bfloat16)
    assert {leaf.dtype for leaf in [*jax.tree.leaves(model.params), model.logits(X)]} == {jnp.dtype(jnp.bfloat16)}


def test_an_unknown_symbol_spoils_its_own_row_and_no_other():
    x = X.copy()
    x[1, 0], x[4, 2] = 7, -1
    assert np.flatnonzero(np.isnan(small().logits(x)).any(axis=1)).tolist() == [1, 4]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nets.lstm(1, key=KEY), "symbols must be a whole number of at least 2"),
        (lambda: nets.lstm(7, key=KEY, embedding=0), "embedding must be"),
        (lambda: nets.lstm(7, key=KEY, widths=512), "widths must be a list"),
        (lambda: small().logits(X.astype(np.float32)), "integer symbols, but a row is float32"),
        (lambda: small().logits(X[:, :, None]), r"of shape \(5, 1\)"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(ju.InputError, match=message):
        call()
