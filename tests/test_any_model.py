"""Models that are not Flax's go all the way: training, forgetting, SISA and the audit."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxunlearn as ju
from tests.networks import EquinoxMlp, attempt, bits, equinox_mlp, images, normalised_mlp, stateful_mlp

DATA, VALIDATION, HOLDOUT = (ju.Dataset(*images(count, seed)) for seed, count in enumerate((512, 256, 256)))


def own_function(model, x):
    return normalised_mlp(model.params, model.state, x, key=None, train=False)[0]


def own_module(model, x):
    module, state = model.to_equinox()
    assert isinstance(module, EquinoxMlp)
    return eqx.filter_jit(jax.vmap(lambda row: module(row, state, key=None)[0]))(x)


@pytest.mark.parametrize(("build", "own_form"), [(stateful_mlp, own_function), (equinox_mlp, own_module)])
def test_it_trains_forgets_is_sharded_and_audited_and_comes_back(build, own_form, tmp_path):
    recipe, request = ju.Recipe(build, optax.adam(1e-2), epochs=4, batch_size=64), ju.Request.classes([3])
    model = ju.train(recipe, DATA)
    assert np.mean(model.predict(HOLDOUT) == HOLDOUT.y) > 0.95

    result = ju.unlearn(model, DATA, request, validation=VALIDATION)
    ju.save(result.model, tmp_path)
    predicted = np.argmax(own_form(ju.load(tmp_path, recipe=recipe), HOLDOUT.x), axis=1)
    assert result.status == "ok"
    assert np.mean(predicted == 3) < 0.01
    assert np.mean((predicted == HOLDOUT.y)[HOLDOUT.y != 3]) > 0.95

    references = ju.audit.references(recipe, DATA, request, count=4)
    verdicts = [
        ju.audit.evaluate(model, each, DATA, request, holdout=HOLDOUT, references=references).verdict
        for each in (model, result.model)
    ]
    assert verdicts[0] == "leak" != verdicts[1]

    replayed = ju.unlearn(ju.sisa.fit(recipe, DATA, shards=2), DATA, ju.Request.rows([5]))
    assert bits(replayed.model) == bits(ju.sisa.fit(recipe, replayed.data, shards=2))
    member = replayed.model.member(0)
    np.testing.assert_allclose(own_form(member, HOLDOUT.x), member.logits(HOLDOUT), atol=1e-4)


def towers(params, user, item):
    joined = jnp.concatenate([params["users"][user], params["items"][item]], axis=1)
    return joined @ params["rating"], joined @ params["kind"]


def two_losses(outputs, y):
    return (outputs[0] - y["rating"]) ** 2 + optax.softmax_cross_entropy_with_integer_labels(outputs[1], y["kind"])


def no_targets(outputs, _):
    return (outputs[0] - 1) ** 2


@pytest.mark.parametrize("loss", [two_losses, no_targets])
def test_so_does_one_with_several_inputs_and_several_targets_or_none(loss):
    def build(key):
        shapes = {"users": (8, 4), "items": (6, 4), "rating": (8,), "kind": (8, 3)}
        keys = dict(zip(shapes, jax.random.split(key, 4), strict=True))
        params = {name: 0.3 * jax.random.normal(keys[name], shape) for name, shape in shapes.items()}
        return ju.Model.from_fn(towers, params, loss=loss)

    def rows(seed):
        rng = np.random.default_rng(seed)
        user, item = rng.integers(0, 8, 128), rng.integers(0, 6, 128)
        y = {"rating": np.float32(user - item + rng.normal(size=128)) / 4, "kind": item % 3}
        return ju.Dataset(
            (user, item), y if loss is two_losses else None, subjects=user, ids=seed * 128 + np.arange(128)
        )

    data, request = rows(0), ju.Request.subjects([2])
    recipe = ju.Recipe(build, optax.adam(3e-2), epochs=20, batch_size=64)
    model, untrained = ju.train(recipe, data), build(jax.random.key(0))
    assert ju.audit.per_sample_loss(model, data).mean() < ju.audit.per_sample_loss(untrained, data).mean() / 5

    result = attempt(model, data, request)
    assert not np.allclose(result.model.params["users"][2], model.params["users"][2], atol=0.01)
    references = ju.audit.references(recipe, data, request, count=4)
    assert (
        ju.audit.evaluate(model, model, data, request, holdout=rows(1), references=references).verdict
        != "no_leak_detected"
    )
    replayed = ju.unlearn(ju.sisa.fit(recipe, data, shards=2), data, request)
    assert bits(replayed.model) == bits(ju.sisa.fit(recipe, replayed.data, shards=2))
