import dataclasses
import os
import subprocess
import sys
import weakref

import jax
import numpy as np
import optax
import pytest

import jaxunlearn as ju
from jaxunlearn.federated.client import training
from tests.federated.federations import DATA, RECIPE, accuracy, trained
from tests.networks import bfloat_cnn, bits, images, linen_mlp

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(60, 3)).astype(np.float32), RNG.normal(size=60).astype(np.float32)
OWNERS = np.repeat(["ann", "bo", "cy"], [7, 20, 33])
SGD = optax.sgd(0.1)


def _line(params, x):
    return x @ params["w"]


def _half_square(outputs, y):
    return (outputs - y) ** 2 / 2


def line(key):
    return ju.Model.from_fn(_line, {"w": np.ones(3, np.float32)}, loss=_half_square)


def gradient(w, rows=slice(None), weights=None):
    return np.average((X[rows] @ w - Y[rows])[:, None] * X[rows], axis=0, weights=weights)


def falling(steps):
    return optax.sgd(optax.linear_schedule(0.2, 0.0, steps), momentum=0.5)


def test_fedavg_equals_a_loop_in_numpy():
    recipe = ju.Recipe(line, falling, epochs=2, batch_size=64)
    model = ju.federated.train(recipe, ju.Dataset(X, Y, clients=OWNERS), rounds=3)
    shared = np.ones(3)
    for number in range(3):
        total = 0
        for name in np.unique(OWNERS):
            w, velocity = shared, 0
            for step in (2 * number, 2 * number + 1):
                velocity = 0.5 * velocity + gradient(w, name == OWNERS)
                w = w - 0.2 * (1 - step / 6) * velocity
            total = total + np.mean(name == OWNERS) * w
        shared = total
    np.testing.assert_allclose(model.params["w"], shared, atol=1e-5)


def test_an_optimiser_that_reads_the_loss_gets_it_or_is_refused():
    data = ju.Dataset(X, Y, clients=np.zeros(60, int))
    recipe = ju.Recipe(line, optax.polyak_sgd(10.0), epochs=1, batch_size=64)
    slope, loss = gradient(np.ones(3)), np.mean(_half_square(X.sum(axis=1), Y))
    model = ju.federated.train(recipe, data, rounds=1)
    np.testing.assert_allclose(model.params["w"], 1 - loss / (slope @ slope) * slope, atol=1e-5)
    with pytest.raises(ju.InputError, match="optimizer cannot take a step"):
        ju.federated.train(recipe, data, rounds=1, algorithm="fedsgd")


def test_a_retrain_takes_another_optimiser_and_round_count():
    data = ju.Dataset(X, Y, clients=OWNERS)
    model = ju.federated.train(ju.Recipe(line, falling, epochs=1, batch_size=64), data, rounds=1)
    result = ju.unlearn(model, data, ju.Request.rows([0]), ju.federated.Retrain(optimizer=SGD, rounds=2))
    w = np.ones(3)
    for _ in range(2):
        w = w - 0.1 * gradient(w, slice(1, None))
    np.testing.assert_allclose(result.model.params["w"], w, atol=1e-5)
    with pytest.raises(ju.InputError, match="optimizer must come from optax"):
        ju.unlearn(model, data, ju.Request.rows([0]), ju.federated.Retrain(optimizer="adam"))


@pytest.mark.parametrize("batch_size", [3, 64])
def test_fedsgd_is_gradient_descent_on_the_pooled_rows(batch_size):
    weights = np.arange(60) % 3
    recipe = ju.Recipe(line, falling, epochs=5, batch_size=batch_size)
    model = ju.federated.train(recipe, ju.Dataset(X, Y, clients=OWNERS, weights=weights), rounds=4, algorithm="fedsgd")
    w = np.ones(3)
    for step in range(4):
        w = w - 0.2 * (1 - step / 4) * gradient(w, weights=weights)
    np.testing.assert_allclose(model.params["w"], w, atol=1e-5)


def test_clients_of_unequal_sizes_train_together_as_they_do_alone():
    recipe = ju.Recipe(linen_mlp, optax.sgd(0.05, momentum=0.9), epochs=2, batch_size=8)
    data = ju.federated.partition(ju.Dataset(*images(200)), clients=5, dirichlet=0.3)
    models = []
    ju.federated.train(recipe, data, rounds=2, seed=7, on_round=lambda _, model: models.append(model))
    options = {"round": 1, "rounds": 2, "seed": 7}
    alone = [ju.federated.client_update(models[0], data[data.clients == name], recipe, **options) for name in range(5)]
    assert len({-(-update.rows // 8) for update in alone}) > 2
    for ours, theirs in zip(*map(jax.tree.leaves, (models[1], ju.federated.aggregate(models[0], alone))), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_it_learns_and_repeats():
    assert accuracy(trained(), range(4)) > 0.9
    assert bits(ju.federated.train(RECIPE, DATA, rounds=8, clients_per_round=3)) == bits(trained())


def test_bfloat16_and_dropout():
    model = ju.federated.train(dataclasses.replace(RECIPE, build=bfloat_cnn), DATA, rounds=5)
    assert model.params["head"]["kernel"].dtype == jax.numpy.bfloat16
    assert accuracy(model, range(4)) > 0.8


def test_small_updates_to_bfloat16_weights_add_up():
    def narrow(key):
        return line(key).replace(params={"w": jax.numpy.ones(3, jax.numpy.bfloat16)})

    recipes = [ju.Recipe(build, optax.sgd(1e-3), epochs=1, batch_size=64) for build in (line, narrow)]
    wide, rounded = (ju.federated.train(each, ju.Dataset(X, Y, clients=OWNERS), rounds=40) for each in recipes)
    assert np.abs(wide.params["w"] - 1).min() > 0.02
    np.testing.assert_allclose(rounded.params["w"].astype(float), wide.params["w"], atol=0.004)


def test_labels_of_another_kind_are_not_passed_over():
    with pytest.raises(ju.InputError, match="without must be the model's classes"):
        ju.federated.client_update(trained(), DATA, RECIPE, without=["1"])
    with pytest.raises(ju.InputError, match="only must be the model's classes"):
        ju.federated.client_statistics(trained(), DATA, only=[7])


def test_the_mean_is_over_the_clients_that_answered():
    recipe = ju.Recipe(line, SGD, epochs=1, batch_size=64)
    groups = [[0], [1], [2], [0, 1], [0, 2], [1, 2], [0, 1, 2]]
    steps = [1 - 0.1 * gradient(np.ones(3), np.isin(OWNERS, np.unique(OWNERS)[group])) for group in groups]

    def sizes(**options):
        models = [ju.federated.train(recipe, data, rounds=1, seed=seed, **options) for seed in range(8)]
        matches = [np.isclose(steps, model.params["w"], atol=1e-5).all(axis=1) for model in models]
        assert all(match.sum() == 1 for match in matches)
        return {len(groups[match.argmax()]) for match in matches}

    data = ju.Dataset(X, Y, clients=OWNERS)
    assert sizes(clients_per_round=2) == {2}
    assert sizes(dropout=0.2) > {3}
    with pytest.raises(ju.SolverError, match="No client answered"):
        ju.federated.train(recipe, data, rounds=2, dropout=0.9999)


def test_updates_do_not_pile_up(monkeypatch):
    alive, counts = weakref.WeakSet(), []

    def counted(*fields):
        alive.add(update := ju.federated.Update(*fields))
        counts.append(len(alive))
        return update

    monkeypatch.setattr(training, "Update", counted)
    data = ju.federated.partition(ju.Dataset(np.tile(X, (5, 1)), np.tile(Y, 5)), clients=150)
    ju.federated.train(ju.Recipe(line, SGD, epochs=1, batch_size=2), data, rounds=1)
    assert len(counts) == 150
    assert max(counts) < 75


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: {**w, "params/head/bias": np.zeros(1)}, r"'params/head/bias' in the shape \(1,\), not \(4,\)"),
        (lambda w: {**w, "params/head/bias": np.full(4, np.nan)}, "NaN or infinity in 'params/head/bias'"),
        (lambda w: {**w, "params/head/bias": np.full(4, "1")}, "not as real numbers"),
        (lambda w: {**w, "params/head/bias": np.full(4, 1e300)}, "too large for float32"),
        (lambda w: {**w, "extra": np.zeros(1)}, "'extra'"),
        (lambda w: dict(list(w.items())[1:]), "lacks 'params/first/bias'"),
    ],
)
def test_a_bad_update_is_refused_by_name(edit, message):
    good = ju.federated.client_update(trained(), DATA[DATA.clients == 4], RECIPE)
    with pytest.raises(ju.InputError, match=f"client '4'.*{message}"):
        ju.federated.aggregate(trained(), [good, dataclasses.replace(good, weights=edit(good.weights))])


def test_a_client_with_no_rows_left_has_no_weight():
    good = ju.federated.client_update(trained(), DATA[:50], RECIPE)
    empty = ju.federated.client_update(trained(), DATA[DATA.y == 1], RECIPE, without=[1])
    assert bits(ju.federated.aggregate(trained(), [empty, good])) == bits(ju.federated.aggregate(trained(), [good]))
    for replies in ([], [empty]):
        with pytest.raises(ju.InputError, match="nothing to aggregate"):
            ju.federated.aggregate(trained(), replies)


def test_divergence_and_missing_clients_are_explained():
    recipe = ju.Recipe(line, optax.sgd(1e30), epochs=3, batch_size=64)
    with pytest.raises(ju.SolverError, match="lower the rate"):
        ju.federated.train(recipe, ju.Dataset(X, Y, clients=OWNERS), rounds=2)
    with pytest.raises(ju.InputError, match=r"ju\.federated\.partition"):
        ju.federated.train(recipe, ju.Dataset(X, Y), rounds=2)


ON_A_MESH = """
import jax, numpy as np, optax
import jaxunlearn as ju

def centred(w, mean, x, *, key, train):
    return (x - mean) @ w, 0.9 * mean + 0.1 * x.mean(axis=0)

def build(key):
    return ju.Model.from_fn(centred, np.zeros((3, 2), "f"), state=np.zeros(3, "f"))

x = np.random.default_rng(0).normal(size=(90, 3)).astype("f")
data = ju.Dataset(x, (x[:, 0] > 0).astype(int), clients=np.repeat(range(6), range(5, 27, 4)))
recipe = ju.Recipe(build, optax.sgd(0.1, 0.9), epochs=1, batch_size=8)
assert jax.device_count() == 4
meshes = None, jax.make_mesh((2, 2), ("a", "b"))
one, four = (ju.federated.train(recipe, data, rounds=2, mesh=mesh) for mesh in meshes)
for a, b in zip(jax.tree.leaves(one), jax.tree.leaves(four), strict=True):
    np.testing.assert_allclose(a, b, atol=1e-5)
"""


def test_a_mesh_gives_the_same_model():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", ON_A_MESH], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
