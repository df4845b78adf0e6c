"""After many wrong labels, the defaults aim at a retrain's accuracy, which is above the old one."""

import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.deep.methods import finetune
from tests.deep.conftest import ADAM
from tests.networks import attempt, bits, plain_mlp

RECIPE = ju.Recipe(plain_mlp, ADAM, epochs=48, batch_size=32)


@pytest.fixture(scope="module")
def poisoned(data):
    rows = ju.Dataset(data.x, np.where(np.arange(600) < 150, 3 - data.y, data.y))
    return ju.train(RECIPE, rows), rows


@pytest.mark.parametrize("corrects", [True, False], ids=["correct", "delete"])
def test_the_default_regains_what_a_retrain_does(corrects, poisoned, data, validation, holdout):
    request = ju.Request.corrections(range(150), y=data.y[:150]) if corrects else ju.Request.rows(range(150))
    result = ju.unlearn(*poisoned, request, validation=validation)
    models = poisoned[0], result.model, ju.train(RECIPE, result.data)
    old, new, retrained = ((model.predict(holdout[0]) == holdout[1]).mean() for model in models)
    assert new - old > 0.9 * (retrained - old) > 0.05


@pytest.mark.parametrize("recipe", [RECIPE, None], ids=["a recipe", "none"])
def test_only_deleting_many_wrong_labels_earns_a_second_run(recipe, poisoned, mlp, data, validation):
    def runs(model, rows, count):
        result = attempt(model.replace(trained_by=recipe), rows, ju.Request.rows(range(count)), validation=validation)
        return result.diagnostics["runs"]

    assert [runs(*poisoned, 150), runs(*poisoned, 5), runs(mlp, data, 60)] == [2, 1, 1]


def test_relearning_that_does_harm_is_thrown_away(poisoned, data, validation, holdout, monkeypatch):
    monkeypatch.setattr(finetune.mislabelled, "RELEARNING_RATE", 1e4)
    result = attempt(*poisoned, ju.Request.corrections(range(150), y=data.y[:150]), validation=validation)
    old, new = ((model.predict(holdout[0]) == holdout[1]).mean() for model in (poisoned[0], result.model))
    assert new > old + 0.05


def test_a_few_labels_or_new_inputs_are_not_worth_relearning(poisoned, data, validation, monkeypatch):
    requests = ju.Request.corrections(range(5), y=data.y[:5]), ju.Request.corrections(range(150), x=data.x[150:300])
    before = [attempt(*poisoned, request, validation=validation) for request in requests]
    monkeypatch.setattr(finetune.mislabelled, "are_corrected", lambda problem: False)
    for request, result in zip(requests, before, strict=True):
        assert bits(result.model) == bits(attempt(*poisoned, request, validation=validation).model)
