import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxunlearn as ju
from jaxunlearn.audit.reference_models.training import member_seeds, trained
from jaxunlearn.core.data.dataset import revoking
from jaxunlearn.training.fingerprint import Fingerprints
from jaxunlearn.training.recipe import Run
from tests.networks import bits, cnn, images, plain_mlp

ROOT = Path(__file__).parents[2]
X, Y = images(40)
DATA = ju.Dataset(X, Y)
RECIPE = ju.Recipe(plain_mlp, optax.sgd(0.1), epochs=2, batch_size=16)


def fingerprint(data=DATA, seed=0, **changes):
    return Fingerprints().of_run(Run.of(dataclasses.replace(RECIPE, **changes), data, seed))


def test_member_seeds_extend_and_never_meet():
    seeds = member_seeds(0, 1000, "references")
    assert member_seeds(np.int64(0), 10, "references") == seeds[:10]
    assert len({*seeds, *member_seeds(1, 1000, "references"), *member_seeds(0, 1000, "shadows")}) == 3000
    assert 10**7 < min(seeds) < max(seeds) < 2**31


def test_only_missing_models_are_trained(tmp_path):
    first = list(trained(RECIPE, [DATA] * 2, [1, 3], cache=tmp_path))
    second = list(trained(RECIPE, [DATA] * 4, [0, 1, 2, 3], cache=tmp_path))
    assert [member.seconds is None for member in first + second] == [False, False, False, True, False, True]
    assert {path.name for path in tmp_path.iterdir()} == {fingerprint(seed=seed) for seed in range(4)}
    assert bits([member.model for member in first]) == bits([member.model for member in second[1::2]])
    for seed, member in enumerate(second):
        alone = ju.train(RECIPE, DATA, seed=seed)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), member.model, alone)


def test_a_new_process_finds_the_same_fingerprint():
    program = """
import optax, jaxunlearn as ju
from jaxunlearn.training.fingerprint import Fingerprints
from jaxunlearn.training.recipe import Run
from tests.networks import cnn, images
recipe = ju.Recipe(cnn, optax.adam(1e-2), epochs=1, batch_size=16, augment=ju.training.CropAndFlip(1))
print(Fingerprints().of_run(Run.of(recipe, ju.Dataset(*images(40)), 5)))
"""
    ours = fingerprint(seed=5, build=cnn, optimizer=optax.adam(1e-2), epochs=1, augment=ju.training.CropAndFlip(1))
    environment = {**os.environ, "PYTHONHASHSEED": "123"}
    theirs = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment, text=True)
    assert theirs.strip() == ours


def shifted_by(offsets):
    return lambda key, x: jax.jit(lambda x: x + offsets)(x)


def test_every_change_misses():
    def altered(**fields):
        return lambda key: plain_mlp(key).replace(**fields)

    def tanh_mlp(key):
        model = plain_mlp(key)
        return ju.Model.from_fn(lambda params, x: jnp.tanh(model.apply(params, {}, x)[0]), model.params)

    def smoothed(outputs, y):
        return optax.softmax_cross_entropy(outputs, optax.smooth_labels(jax.nn.one_hot(y, 4), 0.1))

    flat, offsets = ju.Dataset(X.reshape(40, -1) * (np.arange(36) > 0), Y), np.ones((16, 6, 6, 1), np.float32)
    nudged = offsets.copy()
    nudged[7, 3, 3] += 1e-6
    changes = [
        {},
        {"seed": 1},
        {"epochs": 3},
        {"batch_size": 15},
        {"optimizer": optax.sgd(0.1000001)},
        {"optimizer": optax.adam(0.1)},
        {"optimizer": lambda steps: optax.sgd(optax.cosine_decay_schedule(0.1, steps))},
        {"optimizer": lambda steps: optax.sgd(optax.cosine_decay_schedule(0.1, steps + 1))},
        {"optimizer": optax.inject_hyperparams(optax.sgd)(0.1)},
        {"optimizer": optax.inject_hyperparams(optax.sgd)(0.2)},
        {"augment": ju.training.CropAndFlip(1)},
        {"augment": ju.training.CropAndFlip(2)},
        {"augment": shifted_by(offsets)},
        {"augment": shifted_by(nudged)},
        {"build": altered(loss=smoothed)},
        {"build": altered(params=plain_mlp(jax.random.key(9)).params)},
        {"build": lambda key: plain_mlp(key, width=32)},
        {"build": tanh_mlp},
        {"data": DATA[1:]},
        {"data": DATA[::-1]},
        {"data": ju.Dataset(X + (np.arange(40) == 3)[:, None, None, None], Y)},
        {"data": ju.Dataset(X, np.roll(Y, 1))},
        {"data": ju.Dataset(X, Y, weights=np.arange(40))},
        {"data": ju.Dataset(X, Y, partial=True)},
        {"data": flat},
        {"data": revoking(flat, (0,))},
    ]
    assert len({fingerprint(**change) for change in changes}) == len(changes)


def test_names_and_ids_do_not_matter():
    def halve(x):
        return x / 2

    def shrink(x):
        return x / 2

    renamed = ju.Dataset(X.copy(), Y, ids=np.arange(40) + 100)
    assert fingerprint(augment=lambda key, x: jax.jit(halve)(x)) == fingerprint(
        renamed, np.int64(0), augment=lambda key, x: jax.jit(shrink)(x), optimizer=optax.sgd(0.1)
    )


def test_a_changed_variable_misses_and_is_trained_with_its_new_value(tmp_path):
    scale = 1.0
    recipe = dataclasses.replace(RECIPE, augment=lambda key, x: scale * x)
    next(trained(recipe, [DATA], [0], cache=tmp_path))
    scale = 2.0
    model, seconds = next(trained(recipe, [DATA], [0], cache=tmp_path))
    assert seconds is not None
    doubled = ju.train(RECIPE, ju.Dataset(2 * X, Y))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), model.params, doubled.params)


@pytest.mark.parametrize("pattern", ["*/manifest.json", "*/arrays-*/orbax/0/0*"])
def test_a_damaged_entry_is_named_and_trained_again(pattern, tmp_path, caplog):
    (good,) = trained(RECIPE, [DATA], [0], cache=tmp_path)
    (entry,) = tmp_path.iterdir()
    next(tmp_path.glob(pattern)).write_bytes(b"{")
    (again,) = trained(RECIPE, [DATA], [0], cache=tmp_path)
    assert f"{entry} is damaged" in caplog.text
    assert again.seconds > 0
    assert bits(again.model) == bits(good.model)
    assert next(trained(RECIPE, [DATA], [0], cache=tmp_path)).seconds is None


def test_a_function_gets_the_history_and_keeps_its_own_fields(table):
    data = ju.Request.features([2]).resolve(table).after

    def on_plain_arrays(data, seed):
        return ju.linear.fit(ju.Dataset(data.x[seed:], data.y[seed:]), l2=3.0)

    for seed, (model, seconds) in enumerate(trained(on_plain_arrays, [data] * 2, [0, 1])):
        assert (model.revoked, model.history.trained_on, model.l2) == ((2,), data.fingerprint, 3.0)
        np.testing.assert_array_equal(model.coef, on_plain_arrays(data, seed).coef)
        assert seconds > 0


def test_faults_are_named(tmp_path):
    def on_the_host(key, x):
        return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    with pytest.raises(ju.InputError, match=r"cache needs a ju\.Recipe"):
        trained(lambda data, seed: None, [DATA], [0], cache=tmp_path)
    with pytest.raises(ju.InputError, match="returned NoneType"):
        next(trained(lambda data, seed: None, [DATA], [0]))
    with pytest.raises(ju.InputError, match="trainer must be"):
        trained("mlp", [DATA], [0])
    with pytest.raises(ju.UnsupportedError, match="calls back into Python"):
        next(trained(dataclasses.replace(RECIPE, augment=on_the_host), [DATA], [0], cache=tmp_path))
    (tmp_path / "file").touch()
    with pytest.raises(ju.InputError, match="is a file"):
        trained(RECIPE, [DATA], [0], cache=tmp_path / "file")
