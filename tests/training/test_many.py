import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxunlearn as ju
from jaxunlearn.training import many
from jaxunlearn.training.feed import Feed
from jaxunlearn.training.many import train_groups
from jaxunlearn.training.recipe import Run
from jaxunlearn.training.stacked import StackedRun, run_stacked, stacked, unstacked, untyped
from tests.networks import bits, cnn, images, linen_mlp, plain_mlp

ROOT = Path(__file__).parents[2]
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


def decaying(steps):
    return optax.sgd(optax.cosine_decay_schedule(0.1, steps))


@pytest.mark.parametrize(("build", "together"), [(cnn, None), (cnn, 2), (linen_mlp, None), (plain_mlp, 1)])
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
        monkeypatch.setattr(many, "_cores", lambda cores=cores: cores)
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
    assert caplog.text.count("Compiling jit(_advance_lanes)") == 1


def test_models_with_functions_of_their_own_do_not_share_a_program():
    def random_features(key):
        projection = jax.random.normal(key, (36, 16)) / 6
        return ju.Model.from_fn(lambda w, x: jnp.tanh(x.reshape(len(x), -1) @ projection) @ w, jnp.zeros((16, 4)))

    recipe, datasets = ju.Recipe(random_features, SGD, epochs=2, batch_size=16), [ju.Dataset(*images(40))] * 2
    assert_as_trained_alone(flat_groups(recipe, datasets, [0, 1]), recipe, datasets, [0, 1])


def test_each_model_keeps_its_own_revoked_columns():
    x, y = images(40)
    data = ju.Dataset(x.reshape(40, -1), y)
    datasets = [data, ju.Request.features([3]).resolve(data).after, ju.Dataset(data.x, y, partial=True)]
    assert_as_trained_alone(flat_groups(PLAIN, datasets, [0, 1, 2]), PLAIN, datasets, [0, 1, 2])


def test_an_idle_lane_keeps_its_bits_beside_a_busy_one():
    run = Run.of(PLAIN, ju.Dataset(*images(40)), 0)
    start = run.descent.start(run.model)

    def ends(*counts):
        lanes = [StackedRun(run.feed, range(count), run.key) for count in counts]
        return unstacked(run_stacked(run.descent, run.model, stacked([start] * 2), lanes))

    idle, busy = ends(0, 3)
    assert bits(idle) == bits(start) != bits(busy)
    with pytest.raises(ju.InputError, match="equally many steps, not 2, 3"):
        ends(2, 3)


def test_lanes_on_four_devices_are_independent():
    program = """
import re, jax, numpy as np, optax
jax.config.update("jax_num_cpu_devices", 4)
import jaxunlearn as ju
from jaxunlearn.training import stacked as module
from jaxunlearn.training.stacked import StackedRun, run_stacked, stacked, unstacked
from jaxunlearn.training.many import train_groups
from jaxunlearn.training.recipe import Run
from tests.networks import bits, cnn, images, linen_mlp
from tests.training.test_many import SGD, assert_as_trained_alone

data, explicit = ju.Dataset(*images(200)), jax.make_mesh((2, 2), ("a", "b"))
automatic = jax.sharding.Mesh(np.array(jax.devices()[::-1]), ("a",))

def first_call(run, lanes, mesh):
    carries = stacked([run.descent.start(run.model)] * len(lanes), mesh)
    call, _ = next(module._calls(run.descent, run.model, carries, lanes, module.stack_mesh(mesh)))
    assert not re.search("all-reduce|all-gather|all-to-all|collective|reduce-scatter", call.func.as_text())
    for leaf in jax.tree.leaves((call.args, call(carries))):
        assert leaf.sharding.shard_shape(leaf.shape)[0] == len(lanes) // 4
    return call.args[0][0]

for build, mesh in ((linen_mlp, explicit), (cnn, automatic)):
    recipe = ju.Recipe(build, SGD, epochs=1, batch_size=16)
    runs = [Run.of(recipe, data[40 * at : 43 * at + 30], at) for at in range(4)]
    run, starts = runs[0], [each.descent.start(each.model) for each in runs]
    lanes = [StackedRun(each.feed, steps, each.key) for each, steps in zip(runs, (range(3), range(0), range(2, 9), range(1)))]
    ends = unstacked(run_stacked(run.descent, run.model, stacked(starts, mesh), lanes, mesh))
    for lane, start, end in zip(lanes, starts, ends):
        assert bits(end) == bits(unstacked(run_stacked(run.descent, run.model, stacked([start]), [lane])))
        assert (bits(end) == bits(start)) == (not lane.steps)
    held = {shard.device: np.asarray(shard.data)[0] for shard in first_call(run, lanes, mesh).x.addressable_shards}
    for lane, device in zip(lanes, mesh.devices.ravel()):
        expected = lane.feed.read(lane.steps[:1]).x[0] if lane.steps else 0
        np.testing.assert_array_equal(held[device][0], expected)

recipe = ju.Recipe(linen_mlp, SGD, epochs=1, batch_size=16)
run = Run.of(recipe, data, 0)
first_call(run, [StackedRun(run.feed, range(2), run.key)] * 8, explicit)
with jax.set_mesh(explicit):
    models = sum(train_groups(recipe, [data] * 9, range(9), mesh=explicit, together=2), [])
assert_as_trained_alone(models, recipe, [data] * 9, range(9))
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def test_faults_are_named(capsys):
    data = ju.Dataset(*images(40))
    diverging = ju.Recipe(plain_mlp, optax.sgd(1e30), epochs=3, batch_size=16)
    with pytest.raises(ju.SolverError, match=r"diverged: the loss is nan by step 9\."):
        next(train_groups(diverging, [data] * 2, [0, 1], progress=True))
    assert "Training 2 models" in capsys.readouterr().err
    with pytest.raises(ju.InputError, match="equally many rows, not 39, 40"):
        train_groups(PLAIN, [data, data[1:]], [0, 1])
    with pytest.raises(ju.InputError, match="2 data sets but 1 seeds"):
        train_groups(PLAIN, [data, data], [0])
    with pytest.raises(ju.InputError, match="together"):
        train_groups(PLAIN, [data], [0], together=0)
    with pytest.raises(ju.InputError, match="Mesh"):
        train_groups(PLAIN, [data], [0], mesh=jax.devices())
    with pytest.raises(ju.InputError, match="batches of one form"):
        next(train_groups(PLAIN, [data, ju.Dataset(data.x.reshape(40, -1), data.y)], [0, 1]))
    assert not list(train_groups(PLAIN, [], []))
