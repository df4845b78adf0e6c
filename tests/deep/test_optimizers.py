"""optimizer= and max_steps=."""

import numpy as np
import optax
import pytest

import jaxunlearn as ju
from tests.deep.conftest import DECAY
from tests.networks import attempt, bits

CLASS, ROWS = ju.Request.classes([0]), ju.Request.rows(range(120))
TRAINING = [ju.deep.Finetune, ju.deep.GradientAscent, ju.deep.NegGradPlus, ju.deep.SalUn, ju.deep.Scrub]


@pytest.mark.parametrize("kind", TRAINING)
def test_a_recipe_takes_the_optimizers_own_steps_and_no_more_than_it_may(kind, mlp, data):
    result = attempt(mlp, data, CLASS, kind(epochs=9, optimizer=DECAY, max_steps=7, layers="first"))
    assert result.diagnostics["steps"] == 7
    assert bits(result.model.params["last"]) == bits(mlp.params["last"])
    factors = np.divide(result.model.params["first"]["w"], mlp.params["first"]["w"])
    moved = factors[factors != 1]
    np.testing.assert_allclose(moved, 0.99**7, rtol=1e-5)
    assert moved.size / factors.size == pytest.approx(0.5 if kind is ju.deep.SalUn else 1, abs=0.02)


def test_a_search_keeps_the_optimizers_rate_and_its_schedule_through_the_rounds(mlp, data):
    decay = optax.chain(DECAY, optax.scale_by_schedule(lambda step: step < 40))
    result = attempt(mlp, data, CLASS, ju.deep.Finetune(optimizer=decay, max_steps=50, layers="last/w"))
    assert (result.status, result.diagnostics["steps"]) == ("target_not_reached", 50)
    np.testing.assert_allclose(result.model.params["last"]["w"], 0.99**40 * mlp.params["last"]["w"], rtol=1e-4)


def test_a_class_is_forgotten_with_an_optimizer_that_takes_the_loss(mlp, data, validation, holdout):
    optimizer = optax.polyak_sgd(0.1, f_min=-9)
    result = ju.unlearn(mlp, data, CLASS, ju.deep.NegGradPlus(optimizer=optimizer), validation=validation)
    assert (result.status, (result.model.predict(holdout[0]) == 0).mean() < 0.01) == ("ok", True)


def test_an_optimizer_that_only_does_harm_leaves_the_weights_as_they_were(mlp, data, validation):
    ruin = optax.stateless(lambda gradient, params: optax.tree.full_like(params, np.nan))
    result = attempt(mlp, data, CLASS, ju.deep.Finetune(optimizer=ruin), validation=validation)
    assert (result.status, bits(result.model)) == ("target_not_reached", bits(mlp))
    assert result.diagnostics["steps"] == 30 + 7 + 1


@pytest.mark.parametrize("kind", [ju.deep.GradientAscent, ju.deep.NegGradPlus, ju.deep.PerturbRepair])
def test_a_search_that_runs_out_of_steps_says_that_it_failed(kind, mlp, data, validation):
    result = attempt(mlp, data, CLASS, kind(max_steps=2), validation=validation)
    assert (result.status, result.diagnostics["steps"]) == ("target_not_reached", 2)


def test_the_repair_of_an_edit_takes_both_settings(mlp, data, validation):
    used = []
    spy = optax.stateless(lambda gradient, params: used.append(True) or optax.tree.zeros_like(params))
    result = attempt(mlp, data, ROWS, ju.deep.Dampening(optimizer=spy, max_steps=5), validation=validation)
    assert used
    assert result.diagnostics["repair_steps"] == 5


def test_an_entry_of_a_table_is_not_decayed():
    users = np.arange(64, dtype=np.int32) % 8
    model = ju.Model.from_fn(lambda w, x: w[x], np.arange(1, 17, dtype=np.float32).reshape(8, 2))
    data, request = ju.Dataset(users, users % 2, subjects=users), ju.Request.subjects([7])
    one, two = (attempt(model, data, request, ju.deep.Finetune(epochs=n, optimizer=DECAY)).model.params for n in (1, 2))
    np.testing.assert_allclose(two / one, np.where(np.arange(16).reshape(8, 2) < 14, 0.99, 1), rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (ju.deep.Scrub, {"optimizer": optax.adam}, "must come from optax"),
        (ju.deep.Scrub, {"optimizer": DECAY, "learning_rate": 0.1}, "learning_rate .* your optimizer"),
        (ju.deep.SalUn, {"optimizer": DECAY, "weight_decay": 0.0}, "weight_decay .* your optimizer"),
        (ju.deep.FirstOrder, {"optimizer": DECAY, "rate": 0.1}, "nothing is trained"),
        (ju.deep.Finetune, {"max_steps": 0}, "max_steps"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(kind, settings, message):
    with pytest.raises(ju.InputError, match=message):
        kind(**settings)
