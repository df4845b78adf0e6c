from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.curvature import dense_hessian, influence_step, inverse_hessian


def ridge(params, x, y):
    return ((x @ params["w"] + params["b"] - y) ** 2).sum() / 2 + (params["w"] ** 2).sum() / 2


def test_a_jitted_influence_step_is_the_ridge_refit():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 3)), rng.normal(size=30)
    design = np.column_stack([np.ones(30), x])
    hessian = design.T @ design + np.diag([0, 1, 1, 1])
    trained = np.linalg.solve(hessian, design.T @ y)
    params, corrected = {"b": trained[0], "w": trained[1:]}, y + (np.arange(30) < 4)

    @jax.jit
    def correct(params):
        change = jax.grad(lambda params: ridge(params, x, corrected) - ridge(params, x, y))(params)
        return influence_step(params, change, inverse_hessian(ridge, params, x, y))

    np.testing.assert_allclose(jax.jit(partial(dense_hessian, ridge))(params, x, y), hessian, rtol=1e-5)
    result = jax.device_get(correct(params))
    np.testing.assert_allclose([result["b"], *result["w"]], np.linalg.solve(hessian, design.T @ corrected), atol=1e-5)


def test_an_indefinite_hessian_is_inverted_with_its_damping_under_vmap():
    def invert(diagonal):
        return inverse_hessian(lambda w: (diagonal * w**2).sum() / 2, jnp.ones(2), damping=1.0)

    inverses = jax.jit(jax.vmap(invert))(np.array([[1.0, -3.0], [0.0, 3.0]]))
    np.testing.assert_allclose(inverses, [np.diag([0.5, -0.5]), np.diag([1, 0.25])])


def test_an_inverse_of_another_size_is_refused():
    with pytest.raises(ju.InputError, match="3 weights"):
        influence_step(jnp.ones(3), jnp.ones(3), jnp.eye(2))
