import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from sklearn.metrics import roc_auc_score

import jaxunlearn as ju
from jaxunlearn.core.models.scoring import losses_and_correct

RNG = np.random.default_rng(0)
Z = RNG.normal(size=(300, 3)).astype(np.float32)
BITS, LABELS = RNG.integers(2, size=(300, 3)), RNG.integers(3, size=300)
BCE, SOFTMAX = optax.sigmoid_binary_cross_entropy, optax.softmax_cross_entropy_with_integer_labels


def passing(params, x):
    return x


def flattening(params, x):
    return x[:, 0]


def model(loss=None, fn=passing):
    return ju.Model.from_fn(fn, {}, loss=loss)


def likelihood(outputs, y):
    return -jnp.take_along_axis(outputs, y[:, None], axis=1)[:, 0]


ONE_LOGIT = {
    "default, flat": (model(fn=flattening), BITS[:, 0]),
    "default, column": (model(), BITS[:, 0]),
    "default, column of labels": (model(), BITS[:, :1]),
    "optax, flat": (model(BCE, flattening), BITS[:, 0].astype(float)),
    "optax, column": (model(lambda z, y: BCE(z[:, 0], y)), BITS[:, 0].astype(bool)),
    "optax, column of labels": (model(lambda z, y: BCE(z, y).sum(axis=1)), BITS[:, :1]),
}


@pytest.mark.parametrize("case", ONE_LOGIT)
def test_one_logit_is_read_by_its_sign(case):
    (binary, y), z = ONE_LOGIT[case], Z[:, 0].astype(float)
    assert_array_equal(binary.predict(Z[:, :1]), z > 0)
    assert_array_equal(jax.jit(binary.predict)(Z[:, :1]), z > 0)
    assert_allclose(binary.probabilities(Z[:, :1]), np.stack([expit(-z), expit(z)], axis=1), atol=1e-6)
    losses, correct = losses_and_correct(binary, ju.Dataset(Z[:, :1], y))
    assert_allclose(losses, -np.log(expit(np.where(BITS[:, 0], z, -z))), rtol=1e-6)
    assert_array_equal(correct, (z > 0) == BITS[:, 0])


def test_one_logit_trains_with_the_default_loss():
    y = Z[:, 0] > Z[:, 1]
    recipe = ju.Recipe(lambda key: ju.nets.mlp([3, 1], key=key), optax.adam(0.1), epochs=20, batch_size=100)
    assert np.mean(ju.train(recipe, ju.Dataset(Z, y)).predict(Z) == y) > 0.95


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: BCE(z, y).mean(axis=1),
        lambda z, y: BCE(z, 0.05 + 0.9 * y).sum(axis=1),
        lambda z, y: optax.sigmoid_focal_loss(z, y, alpha=0.25).sum(axis=1),
        lambda z, y: optax.hinge_loss(z, 2 * y - 1).sum(axis=1),
    ],
)
def test_a_multi_label_model_answers_for_each_label(loss):
    assert_array_equal(model(loss).predict(Z), Z > 0)
    assert_allclose(model(loss).probabilities(Z), expit(Z), atol=1e-6)
    losses, correct = losses_and_correct(model(loss), ju.Dataset(Z, BITS))
    assert_allclose(losses, loss(Z, BITS), rtol=1e-5, atol=1e-7)
    assert_array_equal(correct, ((Z > 0) == BITS).all(axis=1))


@pytest.mark.parametrize(
    ("loss", "columns", "y"),
    [
        (lambda z, y: ((z - y) ** 2).mean(axis=1), 3, BITS),
        (lambda z, y: optax.huber_loss(z[:, 0], y), 1, BITS[:, 0]),
        (lambda z, y: jnp.maximum(0.9 * (y - z), 0.1 * (z - y))[:, 0], 1, Z[:, 1:2]),
    ],
)
def test_a_regression_predicts_its_outputs_even_if_its_targets_look_like_labels(loss, columns, y):
    data = ju.Dataset(Z[:, :columns], y)
    assert_array_equal(model(loss).predict(data), Z[:, :columns])
    assert losses_and_correct(model(loss), data)[1] is None
    assert model(loss).class_labels(data) is None
    with pytest.raises(ju.UnsupportedError, match="as logits"):
        model(loss).probabilities(data)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (SOFTMAX, LABELS),
        (likelihood, LABELS),
        (lambda z, y: jnp.array([0.0, 2.0, 1.0])[y] * SOFTMAX(z, y), LABELS),
        (lambda z, y: optax.softmax_cross_entropy(z, optax.smooth_labels(jax.nn.one_hot(y, 3), 0.1)), LABELS),
        (lambda z, y: ((z - jax.nn.one_hot(y, 3)) ** 2).sum(axis=1), LABELS),
        (lambda z, y: SOFTMAX(z, y[:, 0]), LABELS[:, None]),
        (optax.softmax_cross_entropy, np.eye(3)[LABELS]),
        (lambda z, y: -(z * y).sum(axis=1), np.eye(3)[LABELS]),
    ],
)
def test_a_classifier_with_its_own_loss_still_takes_the_largest_logit(loss, y):
    assert_array_equal(model(loss).predict(Z), Z.argmax(axis=1))
    assert_allclose(model(loss).probabilities(Z), softmax(Z, axis=1), atol=1e-6)
    losses, correct = losses_and_correct(model(loss), ju.Dataset(Z, y))
    assert_allclose(losses, loss(Z, y), atol=1e-5)
    assert_array_equal(correct, Z.argmax(axis=1) == LABELS)


def on_probabilities(p, y):
    p = jnp.clip(p, 1e-6, 1 - 1e-6)
    return -(y * jnp.log(p) + (1 - y) * jnp.log1p(-p)).sum(axis=1)


@pytest.mark.parametrize(
    ("loss", "columns", "y"),
    [
        (lambda z, y: z[:, 1] + (y - z[:, 0]) ** 2 * jnp.exp(-z[:, 1]), 2, BITS[:, 0]),
        (lambda z, y: jnp.exp(z[:, 0]) - y * z[:, 0], 1, BITS[:, 0]),
        (on_probabilities, 1, BITS[:, :1]),
        (on_probabilities, 3, BITS),
        (lambda z, y: SOFTMAX(z, y - 1), 3, 1 + BITS[:, 0]),
    ],
    ids=["mean and variance", "log rate", "a probability", "probabilities", "labels from 1"],
)
def test_outputs_of_unknown_meaning_predict_nothing(loss, columns, y):
    data = ju.Dataset(Z[:, :columns], y)
    with pytest.raises(ju.UnsupportedError, match=r"\.logits"):
        model(loss).predict(data)
    assert losses_and_correct(model(loss), data)[1] is None
    assert model(loss).class_labels(data) is None


@pytest.mark.parametrize(("columns", "y"), [(1, LABELS), (1, Z[:, 0]), (3, BITS)])
def test_the_default_loss_does_not_guess_at_other_targets(columns, y):
    with pytest.raises(ju.InputError, match="another loss="):
        ju.audit.per_sample_loss(model(), ju.Dataset(Z[:, :columns], y))


def test_a_row_with_a_nan_is_wrong():
    broken = model(fn=lambda params, x: x * np.nan)
    for columns in (1, 3):
        assert not losses_and_correct(broken, ju.Dataset(Z[:, :columns], np.zeros(300, int)))[1].any()


def focal(z, y):
    return SOFTMAX(z, y) * (1 - jnp.exp(-SOFTMAX(z, y))) ** 2


@pytest.mark.parametrize("margin", [24, 200])
@pytest.mark.parametrize(
    ("classifier", "weight"),
    [
        (model(), 1),
        (model(SOFTMAX), 1),
        (model(lambda z, y: jnp.array([1.0, 3.0])[y] * SOFTMAX(z, y)), 3),
        (model(likelihood, lambda params, x: jax.nn.log_softmax(x)), 1),
        (model(fn=lambda params, x: x[:, 1:]), 1),
        (model(BCE, lambda params, x: x[:, 1]), 1),
        (model(focal), None),
    ],
)
def test_the_losses_of_a_confident_model_do_not_round_to_zero(classifier, weight, margin):
    members = np.arange(300) < 150
    margins = (margin + 4 * members + 2 * Z[:, 0]).astype(np.float32)
    data = ju.Dataset(np.stack([0 * margins, margins], axis=1), np.ones(300, int))
    losses = ju.audit.per_sample_loss(classifier, data)
    if weight:
        assert_allclose(losses, weight * np.log1p(np.exp(-margins.astype(float))), rtol=1e-5)
    auc = ju.audit.loss_attack(losses[members], losses[~members]).auc
    assert auc == pytest.approx(roc_auc_score(members, margins), abs=1e-3)
    assert auc > 0.9
