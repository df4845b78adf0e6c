import copy

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import linen, nnx

import jaxunlearn as ju
from jaxunlearn.core.models.scoring import losses_and_correct
from tests.networks import EquinoxMlp, equinox_mlp, normalised_mlp, stateful_mlp

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(16, 6, 6, 1)).astype(np.float32)
A, B = np.arange(32, dtype=np.float32).reshape(16, 2), np.arange(16, dtype=np.float32)


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_an_equinox_module_trains_and_predicts_as_it_does_alone(mode):
    module, state = eqx.nn.make_with_state(EquinoxMlp)(KEY, mode)
    model = ju.Model.from_equinox(module, state)
    outputs, moved = jax.jit(lambda model: model.apply(model.params, model.state, X, key=KEY, train=True))(model)
    step = jax.vmap(lambda x, state, key: module(x, state, key=key), (0, None, 0), (0, None), axis_name="rows")
    expected, state = jax.jit(step)(X, state, jax.random.split(KEY, len(X)))
    np.testing.assert_allclose(outputs, expected, atol=1e-5)

    model, (back, back_state) = model.replace(state=moved), model.replace(state=moved).to_equinox()
    alone = eqx.nn.inference_mode(module)(X[3], state, key=None)[0]
    np.testing.assert_allclose(model.logits(X)[3], alone, atol=1e-5)
    np.testing.assert_allclose(back(X[3], back_state, key=None)[0], alone, atol=1e-5)
    assert isinstance(back, EquinoxMlp)


def test_equinox_modules_have_one_structure_however_their_state_was_made():
    module = EquinoxMlp(jax.random.key(1))
    model = ju.Model.from_equinox(module, eqx.nn.State(module))
    assert jax.tree.structure(model) == jax.tree.structure(equinox_mlp(KEY))
    assert sorted(model.params) == [
        f"{layer}/{name}" for layer in ("head", "hidden", "norm") for name in ("bias", "weight")
    ]


def test_a_copy_of_an_equinox_model_is_the_same_model():
    model = equinox_mlp(KEY)
    assert jax.tree.structure(copy.deepcopy(model)) == jax.tree.structure(model)
    assert eqx.tree_equal(copy.deepcopy(model).to_equinox(), model.to_equinox())


def test_an_equinox_module_without_state_comes_back_alone():
    module = eqx.nn.MLP(2, 3, 4, 1, key=KEY)
    model = ju.Model.from_equinox(module)
    np.testing.assert_allclose(model.logits(A), jax.vmap(module)(A), rtol=1e-5)
    assert eqx.tree_equal(model.to_equinox(), module)


def test_equinox_faults_are_named():
    module, _ = eqx.nn.make_with_state(EquinoxMlp)(KEY)
    with pytest.raises(ju.InputError, match="make_with_state"):
        ju.Model.from_equinox(module)
    with pytest.raises(ju.InputError, match="not this module's"):
        ju.Model.from_equinox(module, eqx.nn.State(EquinoxMlp(KEY)))
    with pytest.raises(ju.InputError, match=r"eqx\.Module"):
        ju.Model.from_equinox(normalised_mlp)
    with pytest.raises(ju.UnsupportedError, match="not one Equinox"):
        stateful_mlp(KEY).to_equinox()


def test_a_function_keeps_its_state_apart_from_training():
    def counting(params, state, x, *, key, train):
        state["calls"] += 1
        return params * x + jax.random.split(key).size, state

    model = ju.Model.from_fn(counting, 2.0, state={"calls": 0})
    assert model.apply(2.0, model.state, B, key=KEY, train=True)[1] == {"calls": 1}
    outputs, state = model.apply(2.0, model.state, B)
    assert state == model.state == {"calls": 0}
    np.testing.assert_array_equal(outputs, 2 * B + 2)
    for wrong in (lambda params, state, x, **_: x, lambda params, state, x, **_: (x, {})):
        with pytest.raises(ju.InputError, match="must return"):
            ju.Model.from_fn(wrong, 2.0, state={"calls": 0}).logits(B)


def difference(a, b):
    return a - b[..., None]


class NnxPair(nnx.Module):
    def __call__(self, a, b, *, train):
        return difference(a, b)


class LinenPair(linen.Module):
    def __call__(self, a, b, train):
        return difference(a, b)


class EquinoxPair(eqx.Module):
    def __call__(self, a, b, key):
        return difference(a, b)


@pytest.mark.parametrize("x", [(A, B), {"b": B, "a": A}], ids=["tuple", "dict"])
def test_every_adapter_takes_several_inputs(x):
    def whole(params, x):
        return difference(*jax.tree.leaves(x))

    for model in (
        ju.Model.from_fn(whole, {}),
        ju.Model.from_fn(lambda params, a, b: difference(a, b), {}),
        ju.Model.from_fn(lambda params, state, a, b, *, key, train: (difference(a, b), state), {}, state={}),
        ju.Model.from_nnx(NnxPair()),
        ju.Model.from_linen(LinenPair(), {"params": {}}),
        ju.Model.from_equinox(EquinoxPair()),
    ):
        np.testing.assert_array_equal(model.logits(x), A - B[:, None])


@pytest.mark.parametrize("form", [tuple, lambda parts: dict(zip("pq", parts, strict=True))], ids=["tuple", "dict"])
def test_several_inputs_and_targets_follow_requests_and_are_saved(form, tmp_path):
    data, second = ju.Dataset(form((A, B)), form((B, -A))), 1 if form is tuple else "q"
    fix = ju.Request.corrections([2], x=form((A[:1], B[:1])), y=form((B[5:6], A[5:6])))
    after = ju.Request.combine([ju.Request.rows([0]), fix, ju.Request.features([second])]).resolve(data).after
    a, first_y, second_y = A.copy(), B.copy(), -A
    a[2], first_y[2], second_y[2] = A[0], B[5], A[5]
    expected = ju.Dataset(form((a[1:], 0 * B[1:])), form((first_y[1:], second_y[1:])))
    ju.save(after, tmp_path)
    for rows in (after, ju.load(tmp_path)):
        jax.tree.map(np.testing.assert_array_equal, (rows.x, rows.y), (expected.x, expected.y))
        assert rows.fingerprint == expected.fingerprint
    with pytest.raises(ju.RequestError, match="one label a row"):
        ju.Request.classes([1]).resolve(data)
    with pytest.raises(ju.RequestError, match="not of the kind"):
        ju.Request.corrections([1], y=[1.0]).resolve(data)


def test_a_loss_takes_several_targets_or_none():
    def model(loss):
        return ju.Model.from_fn(lambda params, x: x, {}, loss=loss)

    both = model(lambda outputs, y: outputs * y[0] + y[1].sum(axis=1))
    np.testing.assert_array_equal(losses_and_correct(both, ju.Dataset(B, (B, A)))[0], B * B + A.sum(axis=1))
    np.testing.assert_array_equal(losses_and_correct(model(lambda outputs, _: outputs**2), ju.Dataset(B))[0], B * B)
    for needy in (None, lambda outputs, y: (outputs - y) ** 2):
        with pytest.raises(ju.InputError, match="no labels"):
            model(needy).targets(ju.Dataset(B))
    with pytest.raises(ju.InputError, match="several targets"):
        model(None).targets(ju.Dataset(B, (B, A)))


def test_several_arrays_must_be_of_the_same_rows():
    with pytest.raises(ju.InputError, match=r"np\.stack"):
        ju.Dataset(tuple(A), B)
    with pytest.raises(ju.InputError, match="common length"):
        ju.Dataset(A, (B, B[1:]))
    with pytest.raises(ju.InputError, match="different orders"):
        ju.Dataset((pd.Series(B), pd.Series(B)[::-1]), B)
    assert ju.Dataset((pd.Series(B), jnp.asarray(A)), tuple(B)).y.shape == B.shape


def test_a_dict_input_may_be_called_key_and_a_misspelt_one_is_named():
    model = ju.Model.from_fn(lambda params, query, key: query * key[:, None], {})
    np.testing.assert_array_equal(model.logits({"query": A, "key": B}), A * B[:, None])
    model = ju.Model.from_fn(lambda params, user, item: user * item[:, None], {})
    with pytest.raises(ju.InputError, match="x has 'items'"):
        model.logits({"user": A, "items": B})
