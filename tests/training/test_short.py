import jax
import numpy as np
import optax
import pytest

import jaxunlearn as ju
from jaxunlearn.training.quick import QUICK

STEPS = 320


def blobs(count, seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=count)
    return ju.Dataset((4 * np.eye(3, 6)[y] + rng.normal(size=(count, 6))).astype(np.float32), y)


def forward(params, x):
    return jax.nn.relu(x @ params["body"]) @ params["head"]


def build(key):
    body, head = jax.random.split(key)
    params = {"body": 0.3 * jax.random.normal(body, (6, 16)), "head": 0.2 * jax.random.normal(head, (16, 3))}
    return ju.Model.from_fn(forward, params)


RECIPE = ju.Recipe(build, optax.adam(1e-2), epochs=40, batch_size=32)
DATA, VALIDATION, REQUEST = blobs(256, 0), blobs(600, 1), ju.Request.rows([3, 4, 5])


def warm(steps):
    return optax.warmup_cosine_decay_schedule(0, 0.1, steps // 4, steps)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(0.1),
        optax.sgd(warm(STEPS)),
        lambda steps: optax.sgd(warm(steps)),
        optax.inject_hyperparams(optax.sgd)(warm(STEPS)),
        optax.partition({"on": optax.sgd(warm(STEPS)), "off": optax.set_to_zero()}, {"a": "on", "b": "off"}),
    ],
)
def test_for_pretrained_weights_any_schedule_becomes_a_rise_to_four_times_its_peak_and_a_fall(optimizer):
    pretrained = build(jax.random.key(0))
    short = ju.Recipe(lambda key: pretrained, optimizer, epochs=40, batch_size=32).shortened(1 / 8)
    made, ones = short.optimizer(STEPS // 8), {"a": np.ones(2, np.float32), "b": np.ones(2, np.float32)}
    updates = jax.lax.scan(lambda state, _: made.update(ones, state, ones)[::-1], made.init(ones), length=40)[1]
    assert short.epochs == 5
    expected = np.interp(np.arange(40) + 0.5, [0, 6, 40], [0, 0.4, 0])
    np.testing.assert_allclose(-updates["a"][:, 0], expected, rtol=1e-3)


def test_a_short_retrain_is_exact_and_the_audit_verifies_it():
    model, short = ju.train(RECIPE, DATA), RECIPE.shortened()
    result = ju.unlearn(model, DATA, REQUEST, ju.Retrain(short), validation=VALIDATION, seed=2)
    assert (result.status, str(result.guarantee)) == ("ok", "exact (bitwise)")
    # Neither the old weights nor the validation rows reach the new ones.
    jax.tree.map(np.testing.assert_array_equal, result.model.params, ju.train(short, result.data, seed=2).params)
    for trainer in (None, RECIPE, short):
        assert ju.audit.evaluate(model, result, DATA, REQUEST, holdout=blobs(200, 2), trainer=trainer).verified


def test_it_leaves_alone_what_the_recipe_freezes():
    optimizer = optax.partition(
        {"on": optax.sgd(warm(STEPS)), "off": optax.set_to_zero()}, {"head": "on", "body": "off"}
    )
    recipe = ju.Recipe(build, optimizer, epochs=40, batch_size=32)
    full, short = (ju.train(each, DATA) for each in (recipe, recipe.shortened()))
    np.testing.assert_array_equal(short.params["body"], full.params["body"])
    assert (short.predict(VALIDATION) == VALIDATION.y).mean() > 0.9


@pytest.mark.parametrize(
    ("shape", "matrix"), [((3, 3, 2, 8), (18, 8)), ((8, 2, 3, 3), (8, 18))], ids=["flax", "equinox"]
)
def test_the_step_of_a_convolution_has_the_gradients_singular_vectors_and_even_singular_values(shape, matrix):
    gradient, kernel = np.random.default_rng(0).normal(size=shape).astype(np.float32), np.zeros(shape, np.float32)
    step = -np.reshape(jax.jit(lambda: QUICK.update(gradient, QUICK.init(kernel), kernel)[0])(), matrix)
    left, _, right = np.linalg.svd(gradient.reshape(matrix), full_matrices=False)
    values = left.T @ step @ right.T
    np.testing.assert_allclose(values, np.diag(np.diag(values)), atol=1e-5)
    assert np.diag(values).min() > 0.55 * np.diag(values).max() > 0


def test_it_is_ok_only_where_validation_rows_show_that_it_costs_little():
    model = ju.train(RECIPE, DATA)
    for validation in (None, VALIDATION[VALIDATION.y == 0]):
        assert ju.unlearn(model, DATA, REQUEST, ju.Retrain(RECIPE.shortened()), validation=validation).status != "ok"
    slow = ju.Recipe(lambda key: build(jax.random.key(7)), optax.adam(1e-5), epochs=40, batch_size=32).shortened()
    with pytest.raises(ju.ForgettingError, match="accuracy_drop"):
        ju.unlearn(model, DATA, REQUEST, ju.Retrain(slow), validation=VALIDATION)
    gone = ju.unlearn(model, DATA, ju.Request.classes([1]), ju.Retrain(RECIPE.shortened()), validation=VALIDATION)
    assert gone.status == "ok"


@pytest.mark.parametrize("share", [0, 1, -0.1, float("nan"), "half"])
def test_a_bad_share_is_refused(share):
    with pytest.raises(ju.UnlearningError, match="share"):
        RECIPE.shortened(share)
