import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxunlearn.nets.pooling import max_pool


@pytest.mark.parametrize("shape", [(6, 4), (5, 7), (1, 2)])
@pytest.mark.parametrize(("size", "padding"), [(2, (0, 1)), (3, (1, 1))])
def test_values_and_gradients_match_flax_even_with_ties(shape, size, padding):
    x = np.random.default_rng(0).integers(-3, 1, (2, *shape, 3)).astype(np.float32)

    def results(pool):
        values, backward = jax.vjp(pool, x)
        return values, *backward(jnp.arange(1.0, values.size + 1).reshape(values.shape))

    ours = jax.jit(lambda: results(lambda x: max_pool(x, size)))()
    theirs = jax.jit(lambda: results(lambda x: nnx.max_pool(x, (size, size), (2, 2), (padding, padding))))()
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def test_a_nan_is_never_hidden():
    assert np.isnan(max_pool(np.where(np.eye(4), np.nan, 1).reshape(4, 2, 2, 1), 2)).all()
