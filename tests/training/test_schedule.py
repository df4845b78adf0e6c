import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxunlearn.training.schedule import for_steps

PARAMS = {"w": np.float32([[1, -2], [3, 4]]), "b": np.float32([0.5, 1])}


def warm(steps):
    return optax.warmup_cosine_decay_schedule(0, 0.1, steps // 10 + 1, steps)


SHARED = {
    "cosine": lambda steps: optax.sgd(optax.cosine_decay_schedule(0.1, steps), momentum=0.9),
    "warm-up": lambda steps: optax.chain(optax.clip_by_global_norm(1), optax.adamw(warm(steps))),
    "steps": lambda steps: optax.sgd(optax.piecewise_constant_schedule(0.1, {steps // 2: 0.1})),
    "injected": lambda steps: optax.inject_hyperparams(optax.adam)(warm(steps)),
    "rate": lambda steps: optax.sgd(1 / steps),
}
APART = {
    "branch": lambda steps: optax.apply_if_finite(optax.sgd(warm(steps)), 2),
    "table": lambda steps: optax.sgd(lambda at: jax.numpy.asarray(np.linspace(0.1, 0, steps, dtype=np.float32))[at]),
    # The two probes agree on this rate, so it must not be taken for a constant of all counts.
    "threshold": lambda steps: optax.sgd(0.1 if steps > 15 else 0.5),
}


def test_an_optimiser_that_needs_the_loss_is_left_as_it_is():
    assert isinstance(for_steps(lambda steps: optax.polyak_sgd(), 5, PARAMS)[0], optax.GradientTransformation)


def trajectory(update, state, steps):
    params = PARAMS
    for _ in range(steps):
        updates, state = update(params, state, params)
        params = optax.apply_updates(params, updates)
    return params["w"]


@pytest.mark.parametrize("name", [*SHARED, *APART])
def test_it_takes_the_steps_that_optax_takes(name):
    make, optimizers = (SHARED | APART)[name], set()
    for steps in (12, 20):
        optimizer, init = for_steps(make, steps, PARAMS)
        expected = trajectory(jax.jit(make(steps).update), make(steps).init(PARAMS), steps)
        assert_allclose(trajectory(jax.jit(optimizer.update), init(PARAMS), steps), expected, rtol=1e-5)
        optimizers.add(optimizer)
    assert len(optimizers) == (1 if name in SHARED else 2)
