from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.training.statistics import Estimator, has_statistics
from tests.networks import bits, equinox_mlp, images, linen_mlp, stateful_mlp

KEY = jax.random.key(0)
BATCHES = list(images(32)[0].reshape(2, 16, 6, 6, 1))
BUILDS = {
    "linen": linen_mlp,
    "function": stateful_mlp,
    "equinox, batch": equinox_mlp,
    "equinox, ema": partial(equinox_mlp, mode="ema"),
}


@jax.jit
def after_seeing(model, x):
    return model.replace(state=model.apply(model.params, model.state, x, key=KEY, train=True)[1])


@pytest.mark.parametrize("name", BUILDS)
def test_nothing_of_the_earlier_rows_is_left(name):
    fresh = BUILDS[name](KEY)
    first, second = after_seeing(fresh, BATCHES[0] + 5), after_seeing(after_seeing(fresh, -BATCHES[0]), 9 * BATCHES[1])
    estimator = Estimator(first, BATCHES, KEY)
    assert (has_statistics(first, BATCHES[0]), estimator.stale) == (True, [])
    assert bits(estimator(first)) == bits(estimator(second))
    # Normalised by their own statistics, rows give outputs that no shift or scale of them all can change.
    moved = [3 * BATCHES[0] + 1] * 2
    expected = Estimator(first, [BATCHES[0]], KEY)(first).logits(BATCHES[0])
    np.testing.assert_allclose(Estimator(first, moved, KEY)(first).logits(moved[0]), expected, atol=2e-3)


def test_each_statistic_is_the_mean_over_the_batches():
    model = stateful_mlp(KEY)
    hidden = np.reshape(BATCHES, (2, 16, 36)) @ model.params["first"]["w"]
    state = Estimator(model, BATCHES, KEY)(model).state
    np.testing.assert_allclose(state["mean"], hidden.mean(axis=(0, 1)), atol=1e-4)
    np.testing.assert_allclose(state["variance"], hidden.var(axis=1).mean(axis=0), rtol=1e-4)


def test_other_state_that_comes_from_the_rows_is_named():
    def forward(weights, state, x, *, key, train):
        seen = {
            "largest": jnp.maximum(state["largest"], x.max()),
            "positives": state["positives"] + (x > 0).sum(),
            "total": state["total"] + x.sum(),
            "steps": state["steps"] + 1,
        }
        return x * state["scale"], state | seen if train else state

    whole, real = np.int32(0), np.float32(99)
    state = {"largest": real, "positives": whole, "total": real, "steps": whole, "scale": real}
    model = ju.Model.from_fn(forward, {}, state=state)
    assert Estimator(model, BATCHES, KEY).stale == ["largest", "positives", "total"]
    constant = ju.Model.from_fn(lambda weights, state, x, *, key, train: (x * state, state), {}, state=real)
    assert not has_statistics(constant, BATCHES[0])


def test_a_cumulative_average_is_right_after_its_count_has_moved_on():
    def forward(weights, state, x, *, key, train):
        count = state["count"] + 1
        return x.sum(axis=(1, 2)), {"count": count, "mean": state["mean"] + (x.mean(axis=0) - state["mean"]) / count}

    start = ju.Model.from_fn(forward, {}, state={"count": jnp.int32(3), "mean": jnp.ones((6, 6, 1))})
    later = after_seeing(after_seeing(start, BATCHES[0] + 5), BATCHES[1])
    state = Estimator(start, BATCHES, KEY)(later).state
    np.testing.assert_allclose(state["mean"], np.mean(BATCHES, axis=(0, 1)), atol=1e-4)
    assert state["count"] == 5


def test_a_statistic_with_the_name_of_a_spectral_norms_is_still_replaced():
    def forward(weights, state, x, *, key, train):
        return x.sum(axis=(1, 2)), jax.tree.map(lambda old: 0.9 * old + 0.1 * x.std(axis=0), state)

    model = ju.Model.from_fn(forward, {}, state={"batch_stats": {"norm": {"sigma": jnp.full((6, 6, 1), 7.0)}}})
    (sigma,) = jax.tree.leaves(Estimator(model, BATCHES, KEY)(model).state)
    np.testing.assert_allclose(sigma, np.std(BATCHES, axis=1).mean(axis=0), rtol=1e-4)
