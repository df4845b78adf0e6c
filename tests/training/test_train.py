import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, strategies as st

import jaxunlearn as ju
from jaxunlearn.training.feed import Feed
from tests.networks import Cnn, bfloat_cnn, bits, cnn, images, linen_mlp, plain_mlp

ADAM = optax.adam(1e-2)


def cosine(steps):
    return optax.adam(optax.cosine_decay_schedule(1e-2, steps))


@given(st.integers(1, 200), st.integers(1, 64), st.integers(1, 4))
def test_an_epoch_weighs_every_row_once(count, batch_size, devices):
    feed = Feed(ju.Dataset(np.arange(count)[:, None]), np.arange(count), batch_size, (0,))
    rows = feed.read(range(feed.steps_per_epoch, 2 * feed.steps_per_epoch), devices)
    np.testing.assert_array_equal(rows.x[..., 0], rows.y)
    np.testing.assert_array_equal(np.sort(rows.y[rows.weights > 0]), np.arange(count))
    np.testing.assert_allclose(rows.weights.sum(axis=1), 1, rtol=1e-5)
    assert rows.y.shape[1] % devices == 0


def test_weighted_full_batch_training_is_gradient_descent():
    rng = np.random.default_rng(0)
    x, y, weights = rng.normal(size=(21, 3)), rng.normal(size=21), rng.uniform(0, 2, 21)

    def build(key):
        return ju.Model.from_fn(lambda w, x: x @ w, jnp.zeros(3), loss=lambda outputs, y: (outputs - y) ** 2 / 2)

    model = ju.train(ju.Recipe(build, optax.sgd(0.1), epochs=300, batch_size=32), ju.Dataset(x, y, weights=weights))
    w = np.zeros(3)
    for _ in range(300):
        w -= 0.1 * x.T @ (weights * (x @ w - y)) / weights.sum()
    np.testing.assert_allclose(model.params, w, atol=1e-5)


@pytest.mark.parametrize("build", [cnn, linen_mlp, bfloat_cnn])
def test_training_learns_repeats_itself_and_can_be_saved(build, tmp_path):
    data, (x, y) = ju.Dataset(*images(300)), images(200, seed=1)
    recipe = ju.Recipe(build, cosine, epochs=10, batch_size=32)
    model = ju.train(recipe, data, seed=1)
    assert (model.predict(x) == y).mean() > 0.9
    assert [leaf.dtype for leaf in jax.tree.leaves(model)] == [
        a.dtype for a in jax.tree.leaves(build(jax.random.key(0)))
    ]
    assert bits(ju.train(recipe, data, seed=1)) == bits(model) != bits(ju.train(recipe, data, seed=2))
    ju.save(model, tmp_path)
    assert bits(ju.load(tmp_path, recipe=recipe)) == bits(model)


class Source:
    def __init__(self, x, fail_after=np.inf):
        self.x, self.reads, self.fail_after = x, 0, fail_after

    def __len__(self):
        return len(self.x)

    def __getitem__(self, rows):
        self.reads += 1
        if self.reads > self.fail_after:
            raise KeyboardInterrupt
        return self.x[rows]


def test_an_interrupted_stream_resumes_to_the_same_bits(tmp_path):
    x, y = images(100)
    recipe = ju.Recipe(cnn, cosine, epochs=4, batch_size=32, augment=ju.training.CropAndFlip(1))
    with pytest.raises(KeyboardInterrupt):
        ju.train(recipe, ju.Dataset(Source(x, fail_after=14), y), checkpoints=tmp_path)
    source, fresh = Source(x), Source(x)
    resumed = ju.train(recipe, ju.Dataset(source, y), checkpoints=tmp_path)
    assert bits(resumed) == bits(ju.train(recipe, ju.Dataset(fresh, y))) == bits(ju.train(recipe, ju.Dataset(x, y)))
    assert source.reads < fresh.reads
    with pytest.raises(ju.StorageError, match="other rows"):
        ju.train(recipe, ju.Dataset(x[1:], y[1:]), checkpoints=tmp_path)


def test_checkpoints_never_serve_another_recipe(tmp_path):
    data, rate = ju.Dataset(*images(40)), [1e-2]

    def optimizer(steps):
        return optax.inject_hyperparams(optax.adam)(rate[0])

    def smoothed(key):
        return plain_mlp(key).replace(loss=lambda z, y: optax.softmax_cross_entropy(z, 0.1 + jax.nn.one_hot(y, 4)))

    recipe = ju.Recipe(plain_mlp, optimizer, epochs=2, batch_size=16)
    model = ju.train(recipe, data, checkpoints=tmp_path)
    for change in ({"augment": lambda key, x: 2 * x}, {"build": smoothed}, {"optimizer": optax.sgd(0.1)}):
        with pytest.raises(ju.StorageError, match=r"another optimiser|cannot resume"):
            ju.train(dataclasses.replace(recipe, **change), data, checkpoints=tmp_path)
    rate[0] = 1e-6
    with pytest.raises(ju.StorageError, match="another optimiser"):
        ju.train(recipe, data, checkpoints=tmp_path)
    rate[0] = 1e-2
    assert bits(ju.train(recipe, data, checkpoints=tmp_path)) == bits(model)

    ju.train(dataclasses.replace(recipe, optimizer=ADAM), data, checkpoints=tmp_path.with_name("plain"))
    with pytest.raises(ju.StorageError, match="another optimiser"):
        ju.train(dataclasses.replace(recipe, optimizer=optax.adam(1e-3)), data, checkpoints=tmp_path.with_name("plain"))


def test_a_step_that_calls_back_starts_again(tmp_path):
    data, scale = ju.Dataset(*images(40)), [1]

    def augment(key, x):
        return jax.pure_callback(lambda x: scale[0] * x, x, x)

    recipe = ju.Recipe(plain_mlp, ADAM, epochs=1, batch_size=16, augment=augment)
    first, scale[0] = ju.train(recipe, data, checkpoints=tmp_path), 2
    assert bits(first) != bits(ju.train(recipe, data, checkpoints=tmp_path)) == bits(ju.train(recipe, data))


def test_retrain_takes_a_recipe_and_compiles_nothing_new(caplog):
    x, y = images(100)
    data, recipe = ju.Dataset(x, y), ju.Recipe(plain_mlp, ADAM, epochs=2, batch_size=16)
    model = ju.train(recipe, data)
    with jax.log_compiles():
        result = ju.unlearn(model, data, ju.Request.rows(range(30)), ju.Retrain(recipe), seed=3)
    assert "Compiling" not in caplog.text
    assert bits(result.model) == bits(ju.train(recipe, ju.Dataset(x[30:], y[30:]), seed=3))


def test_four_devices_train_as_one_does():
    program = """
import jax, numpy as np, optax
jax.config.update("jax_num_cpu_devices", 4)
import jaxunlearn as ju
from tests.networks import images, linen_mlp
data, recipe = ju.Dataset(*images(90)), ju.Recipe(linen_mlp, optax.sgd(0.1), epochs=3, batch_size=32)
one, four = (ju.train(recipe, data, mesh=mesh) for mesh in (None, jax.make_mesh((2, 2), ("a", "b"))))
jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), one, four)
assert ju.unlearn(four, data, ju.Request.classes([1]), mesh=jax.make_mesh((4,), ("a",))).model.predict(data.x).max() > 1
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=__file__.rpartition("tests")[0])


def test_faults_are_named(capsys):
    data = ju.Dataset(*images(40))
    with pytest.raises(ju.SolverError, match="diverged"):
        ju.train(ju.Recipe(plain_mlp, optax.sgd(1e30), epochs=3, batch_size=16), data, progress=True)
    assert "Training" in capsys.readouterr().err
    with pytest.raises(ju.InputError, match="labels 0 to 3: 4"):
        ju.train(ju.Recipe(plain_mlp, ADAM, epochs=1, batch_size=16), ju.Dataset(data.x, data.y + 1))
    with pytest.raises(ju.InputError, match="not a Model"):
        ju.train(ju.Recipe(Cnn, ADAM, epochs=1, batch_size=16), data)
    with pytest.raises(ju.InputError, match="epochs"):
        ju.Recipe(plain_mlp, ADAM, epochs=0, batch_size=16)


def test_crops_are_shifts_and_mirrors_of_the_image():
    image = np.arange(1, 10, dtype=np.uint8).reshape(3, 3)
    shifts = [np.pad(image, 1)[row : row + 3, column : column + 3] for row in range(3) for column in range(3)]
    crops = ju.training.CropAndFlip(1)(jax.random.key(0), np.tile(image[..., None], (400, 1, 1, 1)))
    assert set(bits(list(np.asarray(crops)))) == set(bits(shifts + [shift[:, ::-1] for shift in shifts]))
