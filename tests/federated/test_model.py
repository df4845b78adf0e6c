"""A federated model as a pytree, and networks of other forms."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import jaxunlearn as ju
from jaxunlearn.federated import ClassPruning, Pooled, Retrain
from tests.federated.federations import DATA, HIDING, RECIPE, assert_silent, statistics, trained, unlearned
from tests.networks import bits, equinox_mlp


class Idle:
    needs = frozenset()

    def check(self, model, change):
        pass

    def apply(self, model, change, context):
        return ju.Outcome(model)


def test_requests_keep_the_structure():
    first = unlearned(HIDING)
    pooled = ju.unlearn(first.model, first.data, ju.Request.classes([2]), Pooled(Idle())).model
    for model in (first.model, pooled, unlearned(Retrain()).model):
        assert jax.tree.structure(model) == jax.tree.structure(trained())
    assert pooled.pruned == first.model.pruned != {}


def test_edited_weights_carry_no_guarantee_and_the_next_step_silences_them_again():
    model = unlearned(HIDING).model
    revived = jax.tree.map(lambda _, old: old, model, trained())
    assert (model.guarantee.kind, revived.guarantee) == ("empirical", None)
    assert_silent(ju.federated.aggregate(revived, [ju.federated.client_update(revived, DATA[:50], RECIPE)]))


def test_a_model_out_of_jit_claims_nothing_and_is_not_trained_without_its_past(tmp_path):
    model, data, two = unlearned(HIDING).model, unlearned(HIDING).data, ju.Request.classes([2])
    out, update = jax.jit(lambda model: model)(model), ju.federated.client_update(trained(), DATA[:50], RECIPE)
    assert (bits(out), out.guarantee) == (bits(model), None)
    np.testing.assert_array_equal(out.predict(DATA), model.predict(DATA))
    for use in (
        lambda: out.pruned,
        lambda: ju.save(out, tmp_path / "model"),
        lambda: ju.federated.client_update(out, DATA, RECIPE),
        lambda: ju.federated.aggregate(out, [update]),
        lambda: ju.federated.prune(out, statistics(), [2], ratio=0.1),
        lambda: ju.unlearn(out, DATA, two, ClassPruning(RECIPE)),
        lambda: ju.unlearn(out, data, two, Retrain(RECIPE, rounds=1)),
        lambda: ju.unlearn(out, data, two, Pooled(Idle())),
    ):
        with pytest.raises(ju.InputError, match=r"through jit.*model\.replace\(params="):
            use()
    assert not list(tmp_path.iterdir())
    mended = model.replace(params=out.params, state=out.state)
    assert (mended.pruned, mended.guarantee) == (model.pruned, model.guarantee)


class EquinoxCnn(eqx.Module):
    conv: eqx.nn.Conv2d
    head: eqx.nn.Linear

    def __call__(self, x):
        return self.head(jax.nn.gelu(self.conv(x.transpose(2, 0, 1))).ravel())


def test_an_equinox_network_has_its_channels_found():
    key, data = jax.random.key(0), DATA[:40]
    module = EquinoxCnn(eqx.nn.Conv2d(1, 5, 5, key=key), eqx.nn.Linear(20, 4, key=key))
    model = ju.Model.from_equinox(module)
    found = ju.federated.client_statistics(model, data)
    means = np.maximum(jax.vmap(module.conv)(data.x.transpose(0, 3, 1, 2)), 0).mean((2, 3))
    expected = [means[data.y == label].mean(axis=0) for label in range(4)]
    np.testing.assert_allclose(found.activations["conv/weight"], expected, atol=1e-5)
    pruned = ju.federated.prune(model, found, [1], ratio=0.4)
    conv = pruned.to_equinox().conv
    for array in map(np.asarray, (conv.weight, conv.bias)):
        assert pruned.pruned == {"conv/weight": tuple(np.flatnonzero(~array.reshape(5, -1).any(axis=1)))}


def test_the_counter_of_an_equinox_batch_norm_does_not_skew_its_statistics():
    recipe, rows = ju.Recipe(equinox_mlp, optax.sgd(0.0), epochs=1, batch_size=16), DATA[:16]
    model = equinox_mlp(jax.random.key(0))
    hidden = rows.x.reshape(16, -1) @ np.transpose(model.params["hidden/weight"]) + model.params["hidden/bias"]
    # As after three steps on these rows, at a momentum of 0.9.
    averages = tuple((1 - 0.9**3) * np.stack([hidden.mean(axis=0), hidden.var(axis=0)]))

    def with_statistics(averages):
        return model.replace(
            state={"batch_stats": {"norm/batch_counter": np.int32(3), "norm/batch_state_index": averages}}
        )

    right, wrong = with_statistics(averages), with_statistics(averages[::-1])
    for start, renew in ((right, False), (wrong, True)):
        for _ in range(2):
            update = ju.federated.client_update(start, rows, recipe, renew_statistics=renew)
            start, renew = ju.federated.aggregate(start, [update]), False
            np.testing.assert_allclose(start.logits(rows), right.logits(rows), atol=1e-4)


def test_other_statistics_that_count_their_steps_are_refused():
    counting = trained().replace(state={"batch_stats": {"steps": np.int32(0)}})
    with pytest.raises(ju.UnsupportedError, match="count their steps in 'state/batch_stats/steps'"):
        ju.federated.client_update(counting, DATA, RECIPE)


def test_several_inputs_and_targets_train_but_have_no_classes():
    def build(key):
        def loss(outputs, y):
            return (outputs - y["mean"]) ** 2 / 2

        return ju.Model.from_fn(lambda w, x: w * (x[0] + x[1]), np.float32([0]), loss=loss)

    ones = np.ones(4, np.float32)
    data, recipe = (
        ju.Dataset((ones, ones), {"mean": 3 * ones}),
        ju.Recipe(build, optax.sgd(0.1), epochs=1, batch_size=4),
    )
    model = ju.federated.train(recipe, ju.federated.partition(data, clients=2), rounds=1)
    np.testing.assert_allclose(model.params, [0.6], rtol=1e-6)
    with pytest.raises(ju.InputError, match="one class label a row"):
        ju.federated.partition(data, clients=2, bias=0.5)
    with pytest.raises(ju.UnsupportedError, match="one class label a row"):
        ju.federated.client_update(model, data, recipe, without=[1])
