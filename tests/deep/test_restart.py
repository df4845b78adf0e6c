"""The default for rows. Its "ok" rests on weights that hold nothing of the old ones, so most tests show just that."""

import dataclasses
import pickle

import jax
import numpy as np
import optax
import pytest

import jaxunlearn as ju
from jaxunlearn.core.models.frozen import Frozen
from tests.deep.conftest import ADAM, DECAY, fitted, images
from tests.networks import attempt, bits, plain_mlp

RECIPE = ju.Recipe(plain_mlp, ADAM, epochs=40, batch_size=32)
THREE, TENTH = ju.Request.rows([0, 1, 2]), ju.Request.rows(range(60))


def accuracy(model, holdout):
    return (model.predict(holdout[0]) == holdout[1]).mean()


def without_recipe(model):
    return model.replace(trained_by=None)


@pytest.mark.parametrize("request_", [THREE, TENTH], ids=["three", "a tenth"])
def test_with_a_recipe_it_is_the_short_retrain(request_, mlp, data, validation, holdout):
    result = ju.unlearn(mlp, data, request_, validation=validation, seed=3)
    assert (type(result.method), result.status, str(result.guarantee)) == (ju.deep.Restart, "ok", "exact (bitwise)")
    assert bits(result.model) == bits(ju.train(RECIPE.shortened(), result.data, seed=3))
    assert accuracy(result.model, holdout) > accuracy(mlp, holdout) - 0.01
    assert result.model.trained_by == RECIPE


def test_the_audit_verifies_its_result_and_the_bare_model(mlp, data, validation, holdout):
    result, rows = ju.unlearn(mlp, data, THREE, validation=validation, seed=3), ju.Dataset(*holdout)[:300]
    assert ju.audit.evaluate(mlp, result, data, THREE, holdout=rows).verified
    assert ju.audit.evaluate(mlp, result.model, data, THREE, holdout=rows, trainer=RECIPE, trainer_seed=3).verified


def test_without_a_recipe_nothing_of_the_old_weights_or_statistics_is_left(network, data, validation, holdout):
    floats = lambda leaf: leaf * 1.01 if leaf.dtype == np.float32 else leaf  # noqa: E731
    other = network.replace(params=jax.tree.map(floats, network.params), state=jax.tree.map(floats, network.state))
    first, second = (ju.unlearn(without_recipe(each), data, THREE, validation=validation) for each in (network, other))
    assert (first.status, first.guarantee.kind, first.diagnostics["runs"]) == ("ok", "empirical", 1)
    assert bits(first.model) == bits(second.model)
    assert accuracy(first.model, holdout) > accuracy(network, holdout) - 0.01


def test_it_trains_on_while_accuracy_is_short_but_never_as_long_as_the_recipe(data, validation):
    # An old model that knows the validation rows is out of reach.
    known = ju.train(RECIPE, validation).trained_on(data)
    result = attempt(known, data, TENTH, ju.deep.Restart(RECIPE), validation=validation)
    assert (result.status, result.guarantee.kind) == ("utility_lost", "empirical")
    assert result.diagnostics["runs"] > 1
    assert result.diagnostics["steps"] < 40 * 17
    assert attempt(known, data, TENTH, validation=validation).status == "utility_lost"


def test_a_recipe_of_few_epochs_runs_in_full(mlp, data, validation):
    recipe = dataclasses.replace(RECIPE, epochs=3)
    result = ju.unlearn(ju.train(recipe, data), data, THREE, seed=1)
    assert (result.status, result.guarantee.kind) == ("ok", "exact")
    assert bits(result.model) == bits(ju.train(recipe, result.data, seed=1))


def test_a_recipe_that_is_only_named_is_measured(mlp, data, validation, tmp_path):
    ju.save(mlp, tmp_path / "model")
    wrong, right = (dataclasses.replace(RECIPE, epochs=3, optimizer=each) for each in (DECAY, ADAM))
    for rows in (validation, None):
        assert attempt(ju.load(tmp_path / "model", recipe=wrong), data, THREE, validation=rows).status == "utility_lost"
    assert attempt(ju.train(right, data).replace(trained_by=right), data, THREE).status == "unchecked"


def test_a_whole_retrain_beyond_the_budget_is_not_ok(data, validation):
    model = ju.train(dataclasses.replace(RECIPE, epochs=3), data)
    strict = ju.deep.Restart(max_drop=0)
    results = [attempt(model, data, THREE, strict, validation=validation, seed=seed) for seed in range(6)]
    behind = [result.status for result in results if result.diagnostics["accuracy_drop"] > 0]
    assert "unchecked" in behind
    assert "ok" not in behind


def test_without_validation_rows_memorised_noise_takes_the_whole_recipe(data, holdout):
    noisy = ju.Dataset(data.x, np.random.default_rng(7).integers(0, 4, len(data)))
    model = ju.train(RECIPE, noisy)
    result = ju.unlearn(model, noisy, THREE, seed=2)
    assert (result.status, str(result.guarantee), result.diagnostics["runs"]) == ("ok", "exact (bitwise)", 2)
    assert bits(result.model) == bits(ju.train(RECIPE, result.data, seed=2))
    assert ju.audit.evaluate(model, result, noisy, THREE, holdout=ju.Dataset(*holdout)[:300]).verified


def test_work_that_came_after_the_recipe_is_not_thrown_away(mlp, data, validation):
    halved = jax.tree.map(lambda leaf: leaf / 2, mlp)
    for edited in (halved, mlp.replace(params=halved.params)):
        assert edited.trained_by is None
        result = attempt(edited, data, THREE, validation=validation)
        assert (type(result.method), result.model.trained_by) == (ju.deep.NegGradPlus, None)
    assert jax.device_get(mlp).trained_by == RECIPE


def test_the_recipe_outlasts_a_request_that_edits_the_weights(mlp, data, validation):
    first = attempt(mlp, data, ju.Request.rows([9]), ju.deep.Finetune(epochs=1), validation=validation)
    second = ju.unlearn(first.model, first.data, THREE, validation=validation, seed=3)
    assert (first.guarantee.kind, second.guarantee.kind) == ("empirical", "exact")
    assert bits(second.model) == bits(ju.train(RECIPE.shortened(), second.data, seed=3))


def test_a_recipe_of_another_function_is_not_exact(mlp, data, validation):
    def build(key):
        return ju.Model.from_fn(lambda params, x: 2 * mlp.apply(params, {}, x)[0], plain_mlp(key).params)

    other = ju.deep.Restart(dataclasses.replace(RECIPE, build=build, epochs=3))
    assert attempt(mlp, data, THREE, other, validation=validation).guarantee.kind == "empirical"


@pytest.mark.parametrize("method", [ju.deep.Restart(keep=0.1), ju.deep.Restart(layers="last")], ids=["keep", "layers"])
def test_with_any_old_weight_left_it_is_never_ok(method, mlp, data, validation):
    result = attempt(mlp, data, THREE, method, validation=validation)
    assert result.status != "ok"
    assert result.guarantee.kind == "empirical"


def test_it_never_goes_back_to_a_model_that_saw_the_rows(mlp, data, validation):
    recipe = dataclasses.replace(RECIPE, build=lambda key: mlp)
    tuned = ju.train(recipe, data)
    for method in (ju.deep.Restart(), ju.Retrain(recipe)):
        with pytest.raises(ju.InputError, match="saw the rows"):
            attempt(tuned, data, THREE, method, validation=validation)
    first = ju.unlearn(tuned, data, ju.Request.classes([3]), validation=validation)
    rows = ju.Request.rows(first.data.ids[:3])
    second = attempt(first.model, first.data, rows, validation=validation)
    assert type(second.method) is ju.deep.NegGradPlus
    assert (second.model.predict(data.x[data.y == 3]) == 3).mean() < 0.02
    with pytest.raises(ju.UnsupportedError, match="earlier requests"):
        attempt(first.model, first.data, rows, ju.deep.Restart(), validation=validation)


def test_a_start_that_was_trained_on_other_rows_is_never_ok(mlp, data, validation):
    tuned = ju.train(dataclasses.replace(RECIPE, build=lambda key: mlp), data[:590])
    result = attempt(tuned, data[:590], THREE, ju.deep.Restart(), validation=validation)
    assert (result.status != "ok", result.guarantee.kind) == (True, "empirical")


def test_fresh_weights_in_a_trained_model_are_a_fresh_start(mlp, data, validation):
    recipe = dataclasses.replace(RECIPE, build=lambda key: mlp.replace(params=plain_mlp(key).params))
    assert ju.unlearn(ju.train(recipe, data), data, THREE, validation=validation, seed=3).guarantee.kind == "exact"


@pytest.mark.parametrize("where", ["state", "closure", "buffer"])
def test_without_a_recipe_any_fixed_array_stays_and_leaves_doubt(where, mlp, data, validation):
    learnt = (fitted(data.x, np.eye(4)[data.y]) * 100).astype(np.int8)

    def forward(params, state, x, *, key, train):
        fixed = {"state": state.get("w"), "closure": learnt, "buffer": jax.lax.stop_gradient(params.get("w"))}[where]
        return mlp.apply(params, {}, x)[0] + x @ fixed / 1000, state

    params = mlp.params | ({"w": learnt.astype(np.float32)} if where == "buffer" else {})
    model = ju.Model.from_fn(forward, params, state={"w": learnt} if where == "state" else {})
    result = ju.unlearn(model, data, THREE, validation=validation)
    assert (result.status, "fixed arrays" in result.diagnostics["note"]) == ("unchecked", True)
    assert np.array_equal(result.model.params.get("w", learnt), learnt)


def adapted(params, state, x, *, key, train):
    hidden = x @ state["base"].value + x @ params["lora_A"].T @ params["lora_B"].T
    return jax.nn.relu(hidden) @ params["head"], state


def test_frozen_weights_keep_their_bits_and_are_vouched_for_only_by_a_recipe(mlp, data, validation):
    base = np.array(mlp.params["first"]["w"]) + 1e-3

    def build(key):
        width, draw = base.shape[1], lambda *shape: 0.2 * jax.random.normal(jax.random.fold_in(key, shape[0]), shape)
        params = {"lora_A": draw(2, 36), "lora_B": np.zeros((width, 2), np.float32), "head": draw(width, 4)}
        return ju.Model.from_fn(adapted, params, state={"base": Frozen(base)})

    model = ju.train(ju.Recipe(build, optax.adam(3e-3), epochs=40, batch_size=32), data)
    known, unknown = (attempt(each, data, THREE, validation=validation) for each in (model, without_recipe(model)))
    assert (known.status, known.guarantee.rests_on, unknown.status) == ("ok", "trainer", "unchecked")
    assert bits(known.model.state) == bits(unknown.model.state) == bits(model.state)


def test_where_it_cannot_judge_or_lacks_rows_the_default_works_on_the_old_weights(mlp, data, validation):
    bare, some = without_recipe(mlp), ju.Dataset(data.x[:200], data.y[:200], partial=True)
    assert type(attempt(bare, data, THREE).method) is ju.deep.NegGradPlus
    assert type(attempt(mlp, some, THREE, validation=validation).method) is ju.deep.NegGradPlus
    assert attempt(mlp, data, THREE).status == "unchecked"
    with pytest.raises(ju.UnsupportedError, match="validation="):
        attempt(bare, data, THREE, ju.deep.Restart())
    with pytest.raises(ju.UnsupportedError, match="all the training rows"):
        attempt(mlp, some, THREE, ju.deep.Restart())
    other = dataclasses.replace(RECIPE, build=lambda key: plain_mlp(key).replace(params={"w": np.zeros(3)}))
    with pytest.raises(ju.InputError, match="other weights"):
        attempt(mlp, data, THREE, ju.deep.Restart(other))


def test_the_recipe_is_known_only_while_it_describes_the_model(mlp, data, tmp_path):
    ju.save(mlp, tmp_path / "model")
    assert ju.load(tmp_path / "model", recipe=RECIPE).trained_by is RECIPE
    others = ju.load(tmp_path / "model", like=mlp), mlp.trained_on(data[:9]), mlp.replace(loss=optax.l2_loss)
    assert [each.trained_by for each in others] == [None] * 3
    assert b"Recipe" not in pickle.dumps(mlp)


def test_corrections_and_classes_are_gone_too(mlp, data, validation):
    y = images(600, noise=2.0)[1]
    correction = ju.Request.corrections([0], y=[(y[0] + 1) % 4])
    # Without the class, the recipe has too few steps to be shortened.
    for request, recipe in ((ju.Request.classes([0]), RECIPE), (correction, RECIPE.shortened())):
        result = ju.unlearn(mlp, data, request, ju.deep.Restart(), validation=validation)
        assert bits(result.model) == bits(ju.train(recipe, result.data))
