import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxunlearn as ju
from jaxunlearn.training import many
from jaxunlearn.training.feed import Feed
from jaxunlearn.training.many import train_groups
from jaxunlearn.training.placement import stack_mesh, untyped
from jaxunlearn.training.recipe import Run
from jaxunlearn.training.stacked import StackedRun, run_stacked
from tests.networks import bits, cnn, images, plain_mlp, stateful_mlp

# Not Adam, which would blow up the rounding in a gradient that should be zero, such as a bias's before BatchNorm.
SGD = optax.sgd(0.05, momentum=0.9)
PLAIN = ju.Recipe(plain_mlp, SGD, epochs=2, batch_size=16)


def flat_groups(*arguments, **options):
    return [model for group in train_groups(*arguments, **options) for model in group]


def assert_as_trained_alone(models, recipe, datasets, seeds, tolerance=2e-5):
    for model, data, seed in zip(models, datasets, seeds, strict=True):
        alone = ju.train(recipe, data, seed=seed)
        assert model.history == alone.history
        for ours, expected in zip(jax.tree.leaves(model), jax.tree.leaves(alone), strict=True):
            assert ours.dtype == expected.dtype
            np.testing.assert_allclose(untyped(ours), untyped(expected), rtol=0, atol=tolerance)
        np.testing.assert_allclose(model.logits(data), alone.logits(data), atol=100 * tolerance)


def _product(weights, x):
    return x @ weights


def linear(key):
    return ju.Model.from_fn(_product, jax.random.normal(key, (36, 4)) / 6)


def decaying(steps):
    return optax.sgd(optax.cosine_decay_schedule(0.1, steps))


@pytest.mark.parametrize(("build", "together"), [(cnn, 2), (stateful_mlp, 1)])
def test_each_model_is_the_one_that_train_gives(build, together):
    data = ju.Dataset(*images(80), weights=np.linspace(0, 2, 80))
    datasets, seeds = [data[:50], data[30:], data[:50]], [7, 7, 2**31 - 1]
    recipe = ju.Recipe(build, decaying, epochs=2, batch_size=16, augment=ju.training.CropAndFlip(1))
    assert_as_trained_alone(flat_groups(recipe, datasets, seeds, together=together), recipe, datasets, seeds)


def test_a_feed_reads_across_epochs_as_it_does_step_by_step():
    feed = Feed(ju.Dataset(np.arange(23)[:, None]), np.arange(23), 5, (0,))
    steps = [feed.read(range(step, step + 1)).y[0] for step in range(3, 19)]
    np.testing.assert_array_equal(feed.read(range(3, 19)).y, steps)


def test_threads_change_no_bits_and_run_none_of_the_users_code(monkeypatch):
    x, y = images(40)
    callers = set()

    class Source:
        def __len__(self):
            return len(x)

        def __getitem__(self, rows):
            callers.add(threading.current_thread())
            return x[rows].astype(np.float64)

    def build(key):
        with jax.enable_x64(True):
            return ju.Model.from_fn(forward, 0.1 * jax.random.normal(key, (36, 4), np.float64))

    def forward(weights, x):
        callers.add(threading.current_thread())
        return x.reshape(len(x), -1) @ weights

    # More steps than a chunk or a stretch holds.
    recipe, datasets = ju.Recipe(build, SGD, epochs=420, batch_size=8), [ju.Dataset(Source(), y)] * 7
    found = {}
    for cores in (1, 2):
        monkeypatch.setattr(many.joblib, "cpu_count", lambda cores=cores: cores)
        found[cores] = list(train_groups(recipe, datasets, range(7)))
    assert [list(map(len, groups)) for groups in found.values()] == [[4, 3], [7]]
    assert bits(found[1]) == bits(found[2])
    assert callers == {threading.current_thread()}
    assert_as_trained_alone(found[2][0][-2:], recipe, datasets[:2], [5, 6], tolerance=1e-10)


def test_groups_are_built_as_needed_and_share_one_program(caplog):
    built = []

    def build(key):
        built.append(key)
        # A new function each time, which computes the same.
        return plain_mlp(key).replace(loss=lambda outputs, y: -jax.nn.log_softmax(outputs)[jnp.arange(len(y)), y])

    recipe, data = ju.Recipe(build, SGD, epochs=1, batch_size=16), ju.Dataset(*images(40))
    with jax.log_compiles():
        groups = train_groups(recipe, [data] * 8, range(8), together=3)
        assert len(next(groups)) == 3
        assert len(built) <= 4
        assert list(map(len, groups)) == [3, 2]
    assert caplog.text.count("Compiling jit(_advance_stack)") == 1


def test_models_with_functions_of_their_own_do_not_share_a_program():
    def random_features(key):
        projection = jax.random.normal(key, (36, 16)) / 6
        return ju.Model.from_fn(lambda w, x: jnp.tanh(x.reshape(len(x), -1) @ projection) @ w, jnp.zeros((16, 4)))

    recipe, datasets = ju.Recipe(random_features, SGD, epochs=2, batch_size=16), [ju.Dataset(*images(40))] * 2
    assert_as_trained_alone(flat_groups(recipe, datasets, [0, 1]), recipe, datasets, [0, 1])


def test_each_model_keeps_its_own_revoked_columns():
    x, y = images(40)
    data, recipe = ju.Dataset(x.reshape(40, -1), y), ju.Recipe(linear, SGD, epochs=2, batch_size=16)
    datasets = [data, ju.Request.features([3]).resolve(data).after, ju.Dataset(data.x, y, partial=True)]
    assert_as_trained_alone(flat_groups(recipe, datasets, [0, 1, 2], together=1), recipe, datasets, [0, 1, 2])


def test_an_idle_model_keeps_its_bits_beside_a_busy_one():
    x, y = images(40)
    # Weight decay would move even a model whose batches have no weight.
    run = Run.of(ju.Recipe(linear, optax.adamw(0.1), epochs=1, batch_size=16), ju.Dataset(x.reshape(40, -1), y), 0)
    start = run.descent.start(run.model)

    def ends(*counts):
        runs = [StackedRun(run.feed, range(count), run.key) for count in counts]
        return run_stacked(run.descent, run.model, [start] * 2, [runs], stack_mesh(None), 2)

    idle, busy = ends(0, 3)
    assert bits(idle) == bits(start._replace(optimizer_state=None)) != bits(busy)
    with pytest.raises(ju.InputError, match="equally many steps, not 2, 3"):
        ends(2, 3)


def test_faults_are_named(capsys):
    data = ju.Dataset(*images(40))
    diverging = ju.Recipe(plain_mlp, optax.sgd(1e30), epochs=3, batch_size=16)
    with pytest.raises(ju.SolverError, match=r"diverged: the loss is nan by step 9\."):
        next(train_groups(diverging, [data] * 2, [0, 1], progress=True))
    assert "Training 2 models" in capsys.readouterr().err
    with pytest.raises(ju.InputError, match="equally many rows, not 39, 40"):
        flat_groups(PLAIN, [data, data[1:]], [0, 1])
    with pytest.raises(ju.InputError, match="2 data sets but 1 seeds"):
        flat_groups(PLAIN, [data, data], [0])
    with pytest.raises(ju.InputError, match="together"):
        flat_groups(PLAIN, [data], [0], together=0)
    with pytest.raises(ju.InputError, match="Mesh"):
        flat_groups(PLAIN, [data], [0], mesh=jax.devices())
    with pytest.raises(ju.InputError, match="batches of one form"):
        next(train_groups(PLAIN, [data, ju.Dataset(data.x.reshape(40, -1), data.y)], [0, 1]))
    assert not list(train_groups(PLAIN, [], []))
