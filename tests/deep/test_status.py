"""Cases in which "ok" would be easy to say, and wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxunlearn as ju
from tests.deep.conftest import fitted, images
from tests.networks import attempt, plain_mlp

CLASS = ju.Request.classes([0])
SGD = optax.sgd(0.1)


def test_validation_that_is_tiny_or_lacks_classes_confirms_nothing(mlp, data, validation):
    assert attempt(mlp, data, CLASS, validation=validation).status == "ok"
    for rows in (validation[:12], validation[validation.y == 3]):
        assert attempt(mlp, data, CLASS, validation=rows).status != "ok"


@pytest.mark.parametrize("rate", [1e-30, 1e-4])
def test_one_row_cannot_pass_by_the_noise_of_the_test(rate, mlp, data, validation):
    for row in range(8):
        result = attempt(mlp, data, ju.Request.rows([row]), ju.deep.FirstOrder(rate), validation=validation)
        assert result.status in (("target_not_reached",) if rate < 1e-20 else ("target_not_reached", "unchecked"))


def test_corrected_inputs_are_not_vouched_for(mlp, data, validation):
    request = ju.Request.corrections(range(60), x=images(60, seed=5, noise=2.0)[0])
    assert attempt(mlp, data, request, validation=validation).status != "ok"


def test_labels_that_are_not_indices_are_not_taken_for_classes(mlp, data):
    shifted = ju.Model.from_fn(
        lambda params, x: mlp.apply(params, {}, x)[0], mlp.params, loss=lambda outputs, y: mlp.loss(outputs, y - 1)
    )
    with pytest.raises(ju.UnsupportedError, match="labels from 0"):
        attempt(shifted, ju.Dataset(data.x, data.y + 1), ju.Request.classes([4]))


def test_random_labels_do_not_bring_back_an_earlier_class(mlp, data, validation, holdout):
    first = attempt(mlp, data, CLASS, validation=validation)
    second = attempt(first.model, first.data, ju.Request.classes([1]), ju.deep.SalUn(), validation=validation)
    assert (second.model.predict(holdout[0]) == 0).mean() < 0.005


class ModeAsField(linen.Module):
    train: bool
    frozen: bool = False

    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=self.frozen or not self.train)(x.reshape(len(x), -1))
        return linen.Dense(4)(x)


class OwnStatistic(nnx.Module):
    def __init__(self, key):
        self.centre, self.head = nnx.Variable(jnp.zeros(36)), nnx.Linear(36, 4, rngs=nnx.Rngs(key))

    def __call__(self, x, train):
        x = x.reshape(len(x), -1)
        if train:
            self.centre[...] = 0.9 * self.centre[...] + 0.1 * x.mean(axis=0)
        return self.head(x - self.centre[...])


def with_field(key, frozen=False):
    module = ModeAsField(train=False, frozen=frozen)
    return ju.Model.from_linen(module, module.init(key, np.zeros((1, 36))))


@pytest.mark.parametrize("build", [with_field, lambda key: ju.Model.from_nnx(OwnStatistic(key))])
def test_any_running_average_is_estimated_again(build):
    data = ju.Dataset(*images(300))
    model = build(jax.random.key(0))
    model = model.replace(state=jax.tree.map(lambda leaf: np.asarray(leaf) + 5, model.state))
    result = attempt(model, data, CLASS, ju.deep.FirstOrder(1e-30))
    mean = jax.tree.leaves(result.model.state)[0]
    np.testing.assert_allclose(mean, result.data.x.mean(axis=0).ravel(), atol=1e-4)


def test_statistics_that_cannot_be_replaced_are_named(data, validation):
    model = with_field(jax.random.key(0), frozen=True)
    head = {"kernel": fitted(data.x, 5 * np.eye(4)[data.y]), "bias": np.zeros(4, np.float32)}
    model = model.replace(params={**model.params, "Dense_0": head})
    result = attempt(model, data, CLASS, validation=validation)
    assert (result.status, "running statistics" in result.diagnostics["note"]) == ("unchecked", True)
    assert result.diagnostics["stale_statistics"] == ["batch_stats/BatchNorm_0/mean", "batch_stats/BatchNorm_0/var"]


def test_settings_that_would_do_nothing_or_corrupt_are_refused(mlp, data):
    with pytest.raises(ju.InputError, match="selects no weight"):
        attempt(mlp, data, CLASS, ju.deep.Dampening(alpha=10.0))
    with pytest.raises(ju.InputError, match="'order'"):
        attempt(mlp.replace(params={**mlp.params, "order": np.arange(3)}), data, CLASS)
    with pytest.raises(ju.InputError, match="step count as its rate"):
        ju.Recipe(with_field, optax.adam, epochs=1, batch_size=1)


def test_a_memorising_model_is_mended_without_validation_rows():
    (x, y), (x_new, y_new) = images(400, noise=2.0), images(2000, seed=1, noise=2.0)
    data = ju.Dataset(x, np.where(np.arange(400) < 120, 3 - y, y))
    model = ju.train(ju.Recipe(plain_mlp, SGD, epochs=200, batch_size=32), data)
    result = attempt(model, data, ju.Request.corrections(range(120), y=y[:120]))
    assert (result.model.predict(x_new) == y_new).mean() > (model.predict(x_new) == y_new).mean() + 0.15
