import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxunlearn as ju
from jaxunlearn.audit.attacks.relearn import Relearning, anamnesis_index, relearn_target, relearn_time
from jaxunlearn.training.loop import _advance
from tests.networks import bfloat_cnn, bits, equinox_mlp, images, plain_mlp

KEY = jax.random.key(0)
DATA = ju.Dataset(*images(64))
ROWS = DATA[DATA.y == 0]


def test_the_curve_is_that_of_plain_adam():
    model, adam = plain_mlp(KEY), optax.adam(2e-3)

    @jax.jit
    def step(params, state):
        gradient = jax.grad(lambda params: model.loss(model.apply(params, {}, DATA.x)[0], DATA.y).mean())(params)
        updates, state = adam.update(gradient, state)
        return optax.apply_updates(params, updates), state

    params, state, expected = model.params, adam.init(model.params), []
    for _ in range(60):
        expected.append(np.mean(model.replace(params=params).predict(DATA) == DATA.y))
        params, state = step(params, state)

    result = relearn_time(model, DATA, DATA, 1.0, learning_rate=2e-3)
    steps = [step for step, _ in result.curve]
    assert steps[:14] == [*range(11), 12, 14, 16]
    assert result.curve == [(step, expected[step]) for step in steps]
    assert result.reached
    assert result.steps == steps[-1] == next(step for step in steps if expected[step] == 1)


def test_a_target_that_is_met_takes_no_step():
    model = plain_mlp(KEY)
    accuracy = np.mean(model.predict(DATA) == DATA.y)
    assert relearn_time(model, DATA, DATA, accuracy) == Relearning(0, True, [(0, accuracy)])


@pytest.mark.parametrize("build", [bfloat_cnn, equinox_mlp])
def test_models_are_unchanged_and_share_a_program(build):
    model = build(KEY)
    before = bits(model)
    result = relearn_time(model, DATA, DATA, 0.9, learning_rate=1e-2)
    assert result.reached
    assert result.steps > 0
    assert bits(model) == before
    programs = _advance._cache_size()
    relearn_time(build(jax.random.key(1)).trained_on(DATA), DATA, DATA, 0.9, learning_rate=2e-2, max_steps=3, seed=1)
    assert _advance._cache_size() == programs


def test_a_blocked_logit_is_never_relearnt():
    model = plain_mlp(KEY)
    model.params["last"]["b"][0] = -1e9
    result = relearn_time(model, DATA, ROWS, 0.5, max_steps=15)
    assert (result.steps, result.reached, result.curve[-1]) == (15, False, (15, 0.0))


def test_nan_does_not_pass_for_the_first_class():
    model = plain_mlp(KEY)
    model.params["last"]["b"][0] = -1e9
    # The root of zero has no gradient.
    diverging = model.replace(loss=lambda outputs, y: model.loss(outputs, y) + jnp.sqrt(0 * outputs[:, 0]))
    assert relearn_time(diverging, DATA, ROWS, 0.5, max_steps=9) == Relearning(9, False, [(0, 0.0), (1, 0.0)])


def first_column(params, x):
    return params * x[:, 0]


def test_a_single_logit_is_read_by_its_sign():
    data = ju.Dataset(np.float32([[-1], [1], [2], [3], [4]]), [0, 0, 1, 1, 1])
    model = ju.Model.from_fn(first_column, np.float32(1), loss=optax.sigmoid_binary_cross_entropy)
    assert relearn_target(model, data) == pytest.approx(0.76)


def test_a_regression_has_no_accuracy_to_relearn():
    model = ju.Model.from_fn(first_column, np.float32(1), loss=optax.squared_error)
    with pytest.raises(ju.UnsupportedError, match="needs a classifier"):
        relearn_target(model, ju.Dataset(np.float32([[-1], [1]]), [0, 1]))


def test_a_linear_model_is_read_by_its_labels(table):
    model = ju.linear.fit(table)
    accuracy = np.mean(model.predict(table) == table.y)
    assert relearn_time(model, table, table, 0.5) == Relearning(0, True, [(0, accuracy)])


def test_the_known_index():
    def run(*accuracies):
        """A model that has these accuracies after each step: under a constant gradient Adam moves by its rate."""
        thresholds = np.searchsorted(np.round(100 * np.array(accuracies)), np.arange(100), "right") + 0.5
        data = ju.Dataset(np.float32(thresholds[:, None]), np.ones(100, int))
        model = ju.Model.from_fn(above, np.float32(0), loss=rising)
        return relearn_time(model, data, data, target, learning_rate=1.0)

    def above(params, x):
        return jnp.concatenate([x, 0 * x + params], axis=1)

    def rising(outputs, y):
        return -jnp.where(y == 1, outputs[:, 1], outputs[:, 0])

    original = ju.Model.from_fn(above, np.float32(79.5))
    target = relearn_target(original, ju.Dataset(np.arange(100, dtype=np.float32)[:, None], np.ones(100, int)))
    assert target == pytest.approx(0.76)
    unlearned, retrained = run(0.2, 0.6, 0.77), run(0.1, 0.3, 0.5, 0.6, 0.7, 0.78)
    assert unlearned.curve == [(0, 0), (1, 0.2), (2, 0.6), (3, 0.77)]
    assert anamnesis_index(unlearned, [retrained]) == 0.5


@pytest.mark.parametrize(
    ("unlearned", "retrained", "index"),
    [
        ((0, True), [(4, True)], 0),
        ((6, True), [(0, True), (8, True)], 1.5),
        ((3, True), [(0, True)], None),
        ((0, True), [(0, True)], None),
        ((100, False), [(20, True)], 5),
        ((10, True), [(100, False)], 0.1),
        ((100, False), [(20, True), (100, False)], None),
    ],
)
def test_the_index_at_its_edges(unlearned, retrained, index):
    assert anamnesis_index(Relearning(*unlearned, []), [Relearning(*run, []) for run in retrained]) == index


def test_bad_input():
    model = plain_mlp(KEY)
    with pytest.raises(ju.InputError, match="from 0 to 1"):
        relearn_time(model, DATA, ROWS, 95)
    with pytest.raises(ju.InputError, match="rows is empty"):
        relearn_time(model, DATA, DATA[:0], 0.5)
    with pytest.raises(ju.InputError, match="labels 0 to 3"):
        relearn_time(model, DATA, ju.Dataset(DATA.x, DATA.y + 4), 0.5)
    with pytest.raises(ju.InputError, match="one or more"):
        anamnesis_index(Relearning(1, True, []), [])
