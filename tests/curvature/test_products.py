import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxunlearn as ju
from jaxunlearn.curvature import gauss_newton_product, hvp

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(9, 3)), RNG.integers(2, size=9)
PARAMS, VECTOR = ({"hidden": RNG.normal(size=(3, 4)), "out": RNG.normal(size=(4, 2))} for _ in range(2))


@jax.custom_vjp
def custom_tanh(x):
    return jnp.tanh(x)


# The forward rule calls the function itself, as most do. Forward mode fails on that even under a gradient.
custom_tanh.defvjp(lambda x: (custom_tanh(x), x), lambda x, cotangent: (cotangent / jnp.cosh(x) ** 2,))


def outputs(params, x, y, activation=jnp.tanh):
    return activation(x @ params["hidden"]) @ params["out"]


def loss(logits, x, y):
    return -jax.nn.log_softmax(logits)[jnp.arange(len(y)), y].sum()


def product(kind, activation=jnp.tanh, layers=None):
    def network(params, x, y):
        return outputs(params, x, y, activation)

    if kind == "hessian":
        return lambda p, v: hvp(lambda p, x, y: loss(network(p, x, y), x, y), p, v, X, Y, layers=layers)
    return lambda p, v: gauss_newton_product(network, loss, p, v, X, Y, layers=layers)


@pytest.fixture(scope="module", params=["hessian", "gauss_newton"])
def case(request):
    with jax.enable_x64(True):
        flat, unravel = ravel_pytree(PARAMS)
        if request.param == "hessian":
            return request.param, np.array(jax.jit(jax.hessian(lambda w: loss(outputs(unravel(w), X, Y), X, Y)))(flat))
        jacobian = np.array(jax.jit(jax.jacfwd(lambda w: outputs(unravel(w), X, Y)))(flat))
        chances = np.array(jax.nn.softmax(outputs(PARAMS, X, Y)))
    return request.param, sum(j.T @ (np.diag(p) - np.outer(p, p)) @ j for j, p in zip(jacobian, chances, strict=True))


@pytest.mark.parametrize("activation", [jnp.tanh, custom_tanh], ids=["plain", "custom_vjp"])
def test_products_under_jit_and_vmap_rebuild_the_dense_matrix(case, activation):
    kind, matrix = case
    _, unravel = ravel_pytree(PARAMS)
    columns = jax.jit(jax.vmap(lambda v: ravel_pytree(product(kind, activation)(PARAMS, unravel(v)))[0]))(jnp.eye(20))
    np.testing.assert_allclose(columns, matrix, atol=1e-4)


def test_layers_choose_one_block(case):
    kind, matrix = case
    result = jax.jit(product(kind, layers="out"))(PARAMS, VECTOR)
    np.testing.assert_allclose(result["out"].ravel(), matrix[12:, 12:] @ VECTOR["out"].ravel(), atol=1e-4)
    np.testing.assert_array_equal(result["hidden"], np.zeros((3, 4)))


def test_bfloat16_weights_take_a_float32_vector_and_keep_their_type(case):
    kind, matrix = case
    result = jax.jit(product(kind))(jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.bfloat16), PARAMS), VECTOR)
    assert {leaf.dtype for leaf in result.values()} == {jnp.dtype(jnp.bfloat16)}
    expected = matrix @ ravel_pytree(VECTOR)[0]
    assert np.linalg.norm(np.float32(ravel_pytree(result)[0]) - expected) < 0.05 * np.linalg.norm(expected)


def test_unknown_layers_and_misshapen_vectors_are_refused():
    with pytest.raises(ju.InputError, match=r"'head'.*'hidden', 'out'"):
        product("hessian", layers="head")(PARAMS, VECTOR)
    with pytest.raises(ju.InputError, match=r"at 'out', \(4, 2\), not \(2,\)"):
        product("hessian")(PARAMS, {**VECTOR, "out": np.ones(2)})
