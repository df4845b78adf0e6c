"""Each class, person and hard row of a request counts, whatever the mean says."""

import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import jaxunlearn as ju
from jaxunlearn.deep.targets import Baseline, row_targets
from jaxunlearn.training.scores import Scores
from tests.deep.conftest import ADAM, fitted
from tests.networks import plain_mlp

PIXELS, LABELS = load_digits(return_X_y=True)
DIGITS = ju.Dataset(PIXELS.astype(np.float32) / 16, LABELS)
RECIPE = ju.Recipe(lambda key: ju.nets.mlp([64, 32, 10], key=key), ADAM, epochs=20, batch_size=32)


def blobs(counts, seed):
    centres, rng = np.random.default_rng(99).normal(size=(4, 36)), np.random.default_rng(seed)
    y = rng.permutation(np.repeat(range(4), counts))
    return ju.Dataset((centres[y] + 0.5 * rng.normal(size=(len(y), 36))).astype(np.float32), y)


@pytest.fixture(scope="module")
def lopsided():
    data = blobs([450, 450, 3000, 6], 0)
    recipe = ju.Recipe(plain_mlp, ADAM, epochs=5, batch_size=32)
    return ju.train(recipe, data), data, blobs([300, 300, 1000, 2], 1), blobs([100] * 4, 2)


def test_a_small_class_is_forgotten_beside_a_large_one(lopsided):
    model, data, validation, holdout = lopsided
    assert (model.predict(holdout[holdout.y == 3]) == 3).mean() > 0.9
    result = ju.unlearn(model, data, ju.Request.classes([2, 3]), validation=validation)
    assert result.status == "ok"
    assert not np.isin(result.model.predict(holdout), [2, 3]).any()


def test_a_small_class_that_is_left_fails_the_request(lopsided):
    model, data, validation, _ = lopsided
    # This model has lost the large class already, as after a method that saw only the pooled rows.
    params = jax.tree.map(np.array, model.params)
    params["last"]["b"][2] = -100
    request, method = ju.Request.classes([2, 3]), ju.deep.FirstOrder(1e-9)
    result = ju.unlearn(model.replace(params=params), data, request, method, validation=validation, throw=False)
    large, small = ((result.model.predict(data[data.y == label]) == label).mean() for label in (2, 3))
    assert large == 0 < small
    assert (result.status, result.diagnostics["class_accuracy"]) == ("target_not_reached", small)


def test_a_forgotten_class_cannot_be_read_off_its_logit():
    data, validation, holdout, request = DIGITS[:900], DIGITS[900:1300], DIGITS[1300:], ju.Request.classes([3])
    model = ju.train(RECIPE, data)

    def detection(model):
        logits = model.logits(holdout)
        return roc_auc_score(holdout.y == 3, logits[:, 3] - np.delete(logits, 3, axis=1).mean(axis=1))

    result = ju.unlearn(model, data, request, validation=validation)
    assert result.status == "ok"
    assert detection(result.model) < 0.85 < detection(model)
    # A paper's recipe is run as it stands, so the class keeps its output weights.
    fixed = ju.unlearn(model, data, request, ju.deep.SalUn(epochs=5, learning_rate=0.05), validation=validation)
    assert (fixed.status, detection(fixed.model) > 0.8) == ("unchecked", True)


@pytest.mark.parametrize(
    "method", [ju.deep.FisherNoise(), ju.deep.NegGradPlus(layers="last")], ids=["zeroed", "trained"]
)
def test_hiding_a_class_at_the_output_is_never_ok(method, mlp, data, validation):
    result = ju.unlearn(mlp, data, ju.Request.classes([0]), method, validation=validation)
    assert (result.status, result.diagnostics["class_accuracy"] <= 0.01) == ("unchecked", True)


def test_a_second_path_to_the_logits_is_not_taken_for_blank(mlp, data, validation):
    params = {"deep": mlp.params, "wide": fitted(data.x, np.eye(4)[data.y])}
    model = ju.Model.from_fn(lambda w, x: mlp.apply(w["deep"], {}, x)[0] + x @ w["wide"], params)
    assert not ju.unlearn(model, data, ju.Request.classes([0]), validation=validation).diagnostics["new_output_weights"]


def test_rows_that_were_hard_from_the_start_are_not_exempt():
    wrong = np.where(np.arange(1000) < 200, (LABELS[:1000] + 1) % 10, LABELS[:1000])
    data, request = ju.Dataset(DIGITS.x[:1000], wrong), ju.Request.rows(range(200))
    model = ju.train(RECIPE, data)

    def outcome(method):
        result = ju.unlearn(model, data, request, method, validation=DIGITS[1000:1400], throw=False)
        return result.status, (result.model.predict(data[:200]) == wrong[:200]).mean()

    assert (model.predict(data[:200]) == wrong[:200]).mean() > 0.6
    for method, best in (
        (None, "ok"),
        (ju.deep.NegGradPlus(), "unchecked"),
        (ju.deep.Finetune(epochs=20), "unchecked"),
    ):
        status, left = outcome(method)
        assert (status, left < 0.15) == (best, True)
    status, left = outcome(ju.deep.FirstOrder(1e-7))
    assert (status, left > 0.6) == ("target_not_reached", True)


@pytest.mark.parametrize("seed", range(5))
def test_one_person_who_is_left_fails_a_large_request_and_chance_does_not(seed):
    rng = np.random.default_rng(seed)

    def scores(losses):
        return Scores(losses, np.ones(len(losses), bool), np.zeros(len(losses), int))

    def shortfall(losses):
        targets, overshoot = row_targets(scores(losses), scores(np.linspace(0, 1, 2000)), known)
        return max(overshoot.excess, *(target.check.excess for target in targets))

    ranks = rng.permutation(np.linspace(0, 1, 3000))
    known = Baseline(ranks, np.zeros(3000, bool), np.arange(3000) // 30)
    honest = (ranks + 0.2 * rng.normal(size=3000)).argsort().argsort() / 3000
    assert shortfall(honest) <= 0 < shortfall(np.where(known.subjects == 7, 0, honest))


def test_a_network_with_one_logit_is_judged_by_its_accuracy():
    rows = ju.Dataset(DIGITS.x, LABELS % 2)
    data, validation = rows[:900], rows[900:]
    model = ju.Model.from_fn(lambda w, x: x @ w, fitted(data.x, 2.0 * data.y[:, None] - 1))
    method = ju.deep.FirstOrder(1.0)
    result = ju.unlearn(model, data, ju.Request.rows(range(50)), method, validation=validation, throw=False)
    before, after = (np.mean((each.logits(validation)[:, 0] > 0) == validation.y) for each in (model, result.model))
    assert result.diagnostics["accuracy_drop"] == pytest.approx(before - after)
    assert (result.status, before - after > 0.2) == ("utility_lost", True)
