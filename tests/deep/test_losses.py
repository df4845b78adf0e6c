"""What each method that trains descends on, against SciPy. The model is 2x in evaluation mode and 3x in training."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxunlearn as ju
from jaxunlearn.deep.methods.finetune import corrected_loss
from jaxunlearn.deep.methods.gradient_ascent import ascent_loss
from jaxunlearn.deep.methods.neg_grad_plus import neg_grad_loss
from jaxunlearn.deep.methods.salun import random_label_loss
from jaxunlearn.deep.methods.scrub import Teacher, max_step, min_step, scrub_loss
from jaxunlearn.training.feed import Rows

X = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)
RETAIN = Rows(X[:4], np.array([0, 1, 2, 1]), np.float32([0.1, 0.5, 0.4, 0]))
# The last row is over its ceiling.
FORGET = Rows(X[4:], np.array([0, 2, 1]), np.float32([0.5, 0.3, 0.2]), np.float32([99, 99, 0]))
PUSHED = np.array([0.5, 0.3, 0])
MODEL = ju.Model.from_fn(lambda w, state, x, *, key, train: ((w + train) * x, state), np.float32(2), state={})
TEACHER = Teacher(MODEL.replace(params=np.float32(1)), temperature=3.0, alpha=0.3, gamma=0.6)


def losses(rows, labels=None, scale=3):
    return -special.log_softmax(scale * rows.x, 1)[range(len(rows.x)), rows.y if labels is None else labels]


def divergences(rows, tilt=0, scale=3):
    logits = np.array([rows.x + tilt * np.eye(3)[rows.y], scale * rows.x])
    return 9 * stats.entropy(*special.softmax(logits / 3, 2), axis=1)


KEPT = RETAIN.weights @ losses(RETAIN)
MIN_STEP = 0.6 * KEPT + 0.3 * RETAIN.weights @ divergences(RETAIN)
CASES = {
    ascent_loss: ((FORGET,), None, -PUSHED @ losses(FORGET, scale=2)),
    neg_grad_loss: ((RETAIN, FORGET), 0.7, 0.7 * KEPT - 0.3 * PUSHED @ losses(FORGET)),
    corrected_loss: ((RETAIN, FORGET), None, 0.8 * KEPT + 0.2 * FORGET.weights @ losses(FORGET)),
    random_label_loss: ((RETAIN, FORGET), (np.arange(3) == 1, 0.1), 0.9 * KEPT + 0.1 * PUSHED @ losses(FORGET, 1)),
    min_step: ((RETAIN,), TEACHER, MIN_STEP),
    max_step: ((FORGET,), TEACHER, -PUSHED @ divergences(FORGET, tilt=1, scale=2)),
    scrub_loss: ((RETAIN, FORGET), TEACHER, MIN_STEP - PUSHED @ divergences(FORGET, tilt=1) / 4),
}


@pytest.mark.parametrize("objective", CASES)
def test_the_loss_of_a_step(objective):
    rows, given, expected = CASES[objective]
    assert jax.jit(objective)(MODEL, rows, jax.random.key(0), given)[0] == pytest.approx(expected, rel=1e-4)


def test_a_loss_that_is_not_one_a_row_is_named():
    with pytest.raises(ju.InputError, match="one value a row"):
        jax.eval_shape(ascent_loss, MODEL.replace(loss=lambda outputs, y: outputs), (FORGET,), None, None)
