import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, strategies as st

import jaxunlearn as ju
from jaxunlearn.training.feed import Feed
from jaxunlearn.training.loop import Descent
from tests.networks import Cnn, bfloat_cnn, bits, images, linen_mlp, plain_mlp, stateful_mlp

ADAM = optax.adam(1e-2)


def cosine(steps):
    return optax.adam(optax.cosine_decay_schedule(1e-2, steps))


@given(st.integers(1, 200), st.integers(1, 64))
def test_an_epoch_weighs_every_row_once(count, batch_size):
    feed = Feed(ju.Dataset(np.arange(count)[:, None]), np.arange(count), batch_size, (0,))
    rows = feed.read(range(feed.steps_per_epoch, 2 * feed.steps_per_epoch))
    np.testing.assert_array_equal(rows.x[..., 0], rows.y)
    np.testing.assert_array_equal(np.sort(rows.y[rows.weights > 0]), np.arange(count))
    np.testing.assert_allclose(rows.weights.sum(axis=1), 1, rtol=1e-5)


def test_each_epoch_and_each_seed_has_its_own_shuffle():
    feeds = [Feed(ju.Dataset(np.zeros((16, 1))), np.arange(16), 16, (seed,)) for seed in (0, 1)]
    assert len({tuple(order) for feed in feeds for order in feed.read(range(3)).y}) == 6


def test_small_updates_to_bfloat16_weights_add_up():
    def build(key):
        return ju.Model.from_fn(lambda w, x: x[:, 0] * w, jnp.ones((), jnp.bfloat16), loss=lambda outputs, y: outputs)

    model = ju.train(ju.Recipe(build, optax.sgd(2**-12), epochs=256, batch_size=1), ju.Dataset(np.ones((1, 1))))
    assert (model.params.dtype, model.params) == (jnp.bfloat16, 1 - 256 * 2**-12)


def test_weighted_full_batch_training_is_gradient_descent():
    rng = np.random.default_rng(0)
    x, y, weights = rng.normal(size=(21, 3)), rng.normal(size=21), rng.uniform(0, 10, 21)

    def build(key):
        return ju.Model.from_fn(lambda w, x: x @ w, jnp.zeros(3), loss=lambda outputs, y: (outputs - y) ** 2 / 2)

    model = ju.train(ju.Recipe(build, optax.sgd(0.005), epochs=300, batch_size=32), ju.Dataset(x, y, weights=weights))
    w = np.zeros(3)
    for _ in range(300):
        w -= 0.005 * x.T @ (weights * (x @ w - y)) / weights.sum()
    np.testing.assert_allclose(model.params, w, atol=1e-5)


@pytest.mark.parametrize("build", [linen_mlp, bfloat_cnn])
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
        self.reads += len(rows) > 2  # one or two are read to learn their form
        if self.reads > self.fail_after:
            raise KeyboardInterrupt
        return self.x[rows]


def test_an_interrupted_stream_resumes_to_the_same_bits(tmp_path):
    x, y = images(100)
    recipe = ju.Recipe(stateful_mlp, cosine, epochs=4, batch_size=32, augment=ju.training.CropAndFlip(1))
    with pytest.raises(KeyboardInterrupt):
        ju.train(recipe, ju.Dataset(Source(x, fail_after=5), y), checkpoints=tmp_path)
    source, fresh = Source(x), Source(x)
    resumed = ju.train(recipe, ju.Dataset(source, y), checkpoints=tmp_path)
    unbroken = ju.train(recipe, ju.Dataset(fresh, y), checkpoints=tmp_path.with_name("unbroken"))
    assert bits(resumed) == bits(unbroken) == bits(ju.train(recipe, ju.Dataset(x, y)))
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

    recipe = ju.Recipe(plain_mlp, optax.sgd(0.1), epochs=1, batch_size=16, augment=augment)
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


def least_squares(optimizer, epochs=40):
    """The weights after training on two inputs and two targets, whose optimum is [1, -2]."""
    x = np.random.default_rng(0).normal(size=(2, 16)).astype(np.float32)
    data = ju.Dataset({"a": x[0], "b": x[1]}, (x[0], -2 * x[1]))
    return ju.train(ju.Recipe(_two_slopes, optimizer, epochs=epochs, batch_size=16), data).params


def _two_slopes(key):
    return ju.Model.from_fn(_slopes, jnp.zeros(2), loss=_squares)


def _slopes(weights, x):
    return weights[0] * x["a"], weights[1] * x["b"]


def _squares(outputs, y):
    return (outputs[0] - y[0]) ** 2 + (outputs[1] - y[1]) ** 2


@pytest.mark.parametrize("optimizer", [optax.lbfgs(), optax.MultiSteps(optax.polyak_sgd(), 2)], ids=["lbfgs", "polyak"])
def test_an_optimiser_that_needs_the_loss_gets_it(optimizer):
    np.testing.assert_allclose(least_squares(optimizer), [1, -2], atol=1e-3)


def test_an_optimiser_that_needs_more_is_refused():
    with pytest.raises(ju.InputError, match=r"cannot take a step.*obj_fn"):
        least_squares(optax.contrib.sophia(0.1))
    with pytest.raises(ju.InputError, match="shapes of the weights"):
        least_squares(optax.contrib.dpsgd(0.1, 1.0, 0.0, jax.random.key(0)))


def test_frozen_and_masked_weights_keep_their_bits_under_weight_decay():
    def objective(model, rows, key, given):
        return -sum(leaf.sum() for leaf in model.params), model.state

    start = np.float32([-0.0, 1, 1])
    model = ju.Model.from_fn(jnp.matmul, [start, start])
    descent = Descent(objective, optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1)), trainable=(False, True))
    options = {"key": jax.random.key(0), "rates": np.array([2.0]), "mask": [np.ones(3), np.float32([0, 1, 0.5])]}
    frozen, masked = descent.run(model, descent.start(model), [], range(1), **options).params
    assert bits([frozen, masked[0]]) == bits([start, start[0]])
    np.testing.assert_allclose(masked[1:], [1 + 2 * 0.1 * 0.5, 1 + 0.5 * 2 * 0.1 * 0.5], rtol=1e-6)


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
    crops = jax.jit(ju.training.CropAndFlip(1))(jax.random.key(0), np.tile(image[..., None], (400, 1, 1, 1)))
    assert set(bits(list(np.asarray(crops)))) == set(bits(shifts + [shift[:, ::-1] for shift in shifts]))
