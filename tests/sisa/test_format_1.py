"""An ensemble that format 1 wrote must open, and go on, in every later release. Never write this sample again."""

import dataclasses
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxunlearn as ju

FOLDER = Path(__file__).parent / "format_1"
X = np.arange(24, dtype=np.float32).reshape(12, 2) % 5 - 2
DATA = ju.Dataset(X, (X.sum(axis=1) > 0).astype(int), subjects=[f"p{row // 2}" for row in range(12)])


def _logits(weights, x):
    return x @ weights


RECIPE = ju.Recipe(lambda key: ju.Model.from_fn(_logits, jax.numpy.eye(2)), optax.sgd(0.1), epochs=2, batch_size=4)


def fit(data):
    return ju.sisa.fit(RECIPE, data, shards=2, slices=2, late=["p3"], aggregate="vote")


def test_it_opens_and_replays_from_its_checkpoints(tmp_path):
    ensemble = ju.load(shutil.copytree(FOLDER, tmp_path / "copy"), recipe=RECIPE)
    np.testing.assert_allclose(ensemble.params, fit(DATA).params, atol=1e-6)
    assert (ensemble.predict(X) == fit(DATA).predict(X)).all()
    result = ju.unlearn(ensemble, DATA, ju.Request.subjects(["p3"]))
    assert (result.diagnostics["stages"], "damaged_checkpoints" in result.diagnostics) == (1, False)
    np.testing.assert_allclose(result.model.params, fit(result.data).params, atol=1e-6)
    assert (result.guarantee.kind, "bitwise" in str(result.guarantee)) == ("exact", False)
    again = ju.unlearn(ju.load(tmp_path / "copy", recipe=RECIPE), DATA, ju.Request.subjects(["p0"]))
    np.testing.assert_allclose(again.model.params, fit(DATA[[2, 3, 4, 5, 8, 9, 10, 11]]).params, atol=1e-6)


def test_a_network_from_release_0_1_0_serves_a_request(tmp_path):
    """Written by commit 2b2b0c2, after a request that emptied a shard."""
    recipe = ju.Recipe(
        lambda key: ju.nets.mlp([2, 4, 2], dropout=0.25, key=key),
        lambda steps: optax.adam(optax.cosine_decay_schedule(0.1, steps)),
        epochs=2,
        batch_size=4,
    )
    ensemble = ju.load(shutil.copytree(FOLDER.with_name("format_1_network"), tmp_path / "copy"), recipe=recipe)
    assert (ensemble.active, ensemble.guarantee.kind) == ((0, 2), "exact")
    np.testing.assert_allclose(ensemble.probabilities(X[:3])[:, 0], [0.8923708, 0.4098774, 0.5539502], atol=1e-5)
    result = ju.unlearn(ensemble, DATA[DATA.subjects != "p4"], ju.Request.subjects(["p1"]))
    assert (result.status, result.guarantee.kind, result.diagnostics["shards"]) == ("ok", "exact", [2])
    fresh = ju.sisa.fit(recipe, result.data, shards=3)
    for model in (result.model, ju.load(tmp_path / "copy", recipe=recipe)):
        np.testing.assert_allclose(model.logits(X), fresh.logits(X), atol=1e-4)


@pytest.mark.parametrize("optimizer", [optax.sgd(1e-6), optax.sgd(0.105), optax.sgd(0.1, 0.9), optax.adam(0.1)])
@pytest.mark.parametrize("parts", [True, False])
def test_its_checkpoints_catch_a_wrong_recipe(optimizer, parts, tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "copy", ignore=None if parts else shutil.ignore_patterns("parts"))
    wrong, request = dataclasses.replace(RECIPE, optimizer=optimizer), ju.Request.subjects(["p3"])
    with pytest.raises(ju.InputError, match="trains differently"):
        ju.unlearn(ju.load(folder, recipe=wrong), DATA, request)
    assert ju.unlearn(ju.load(folder, recipe=RECIPE), DATA, request).status == "ok"


def _total(totals, x):
    return totals[x]


def summed(data, seed):
    """Whole numbers, so that its bits are the same everywhere. They also show the seed and the order of the rows."""
    totals = np.bincount(data.x, data.y * np.arange(1, len(data) + 1), minlength=6) + seed % 100
    return ju.Model.from_fn(_total, totals.astype(np.float32), loss=optax.squared_error)


PURCHASES = ju.Dataset(np.arange(12) // 2, np.arange(12.0))


def test_a_routed_ensemble_of_a_trainer_serves_a_request(tmp_path):
    ensemble = ju.load(shutil.copytree(FOLDER.with_name("format_1_routed"), tmp_path / "copy"), recipe=summed)
    assert ensemble.predict(np.arange(6)).tolist() == [46, 66, 71, 30, 66, 111]
    result = ju.unlearn(ensemble, PURCHASES, ju.Request.rows([0]))
    np.testing.assert_array_equal(result.model.params, ju.sisa.fit(summed, result.data, shards=3, route=0).params)


def _rectified(weights, x):
    return jax.nn.relu(x @ weights[0]) @ weights[1]


def centroids(data, seed):
    """Whole numbers again, in a hidden layer."""
    return ju.Model.from_fn(_rectified, (data.x.T @ np.eye(2, dtype=np.float32)[data.y], np.eye(2, dtype=np.float32)))


def test_an_ensemble_with_a_joint_head_renews_the_features_that_it_cannot_vouch_for(tmp_path):
    ensemble = ju.load(shutil.copytree(FOLDER.with_name("format_1_joint"), tmp_path / "copy"), recipe=centroids)
    np.testing.assert_allclose(ensemble.probabilities(X[:3])[:, 0], [0.9928951, 0.0911064, 0.9822549], atol=1e-5)
    result = ju.unlearn(ensemble, DATA, ju.Request.rows([0]))
    assert (result.diagnostics["blocks"], "damaged_features" in result.diagnostics) == (2, False)
    fresh = ju.sisa.fit(centroids, result.data, shards=2, head="joint")
    np.testing.assert_allclose(result.model.logits(X), fresh.logits(X), atol=1e-5)
