import jax
import numpy as np
import pytest
from flax import nnx

import jaxunlearn as ju
from tests.networks import Cnn, LinenMlp, bits, cnn, images, linen_mlp

KEY = jax.random.key(0)
X, _ = images(16)


def test_an_nnx_module_gives_its_own_outputs_and_is_never_changed():
    module = Cnn(KEY, dropout=0.0)
    before = bits(nnx.state(module))
    model = ju.Model.from_nnx(module)
    outputs, state = model.apply(model.params, model.state, X, key=KEY, train=True)
    assert bits(nnx.state(module)) == before
    assert not module.norm.use_running_average

    np.testing.assert_allclose(outputs, module(X), atol=1e-6)
    module.eval()
    trained = model.replace(state=state)
    np.testing.assert_allclose(trained.logits(X), module(X), atol=1e-5)
    np.testing.assert_allclose(trained.to_nnx()(X), module(X), atol=1e-6)


def test_a_linen_module_finds_its_mode_argument():
    model = linen_mlp(KEY)
    expected = LinenMlp().apply({"params": model.params, **model.state}, X, train=False)
    np.testing.assert_allclose(model.logits(X), expected, atol=1e-5)
    with pytest.raises(ju.UnsupportedError, match="NNX"):
        model.to_nnx()


@pytest.mark.parametrize("build", [cnn, linen_mlp])
def test_dropout_follows_the_key_and_statistics_move_only_in_training(build):
    model = build(KEY)
    apply = jax.jit(lambda seed: model.apply(model.params, model.state, X, key=jax.random.key(seed), train=True))
    assert bits(apply(1)) == bits(apply(1))
    assert bits(apply(1)[0]) != bits(apply(2)[0])
    assert bits(apply(1)[1]["batch_stats"]) != bits(model.state["batch_stats"])
    assert model.apply(model.params, model.state, X)[1] is model.state


def test_two_builds_share_compiled_programs():
    assert jax.tree.structure(cnn(KEY)) == jax.tree.structure(cnn(jax.random.key(1)))


def test_the_wrong_kind_of_module_is_named():
    with pytest.raises(ju.InputError, match="from_linen"):
        ju.Model.from_nnx(LinenMlp())
    with pytest.raises(ju.InputError, match=r"module\.init"):
        ju.Model.from_linen(LinenMlp(), linen_mlp(KEY).params)
