import jax
import numpy as np
import pytest

from jaxunlearn.nets.winograd import winograd


@pytest.mark.parametrize("height", [14, 15])
def test_values_and_gradients_are_those_of_a_plain_convolution(height):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(2, height, 5, 3)).astype("f"), rng.normal(size=(3, 3, 3, 4)).astype("f")

    def results(convolve):
        def apply(x, kernel):
            return convolve(x, kernel, (1, 1), ((1, 1), (1, 1)), dimension_numbers=("NHWC", "HWIO", "NHWC"))

        return apply(x, kernel), *jax.grad(lambda *both: (apply(*both) ** 2).mean(), (0, 1))(x, kernel)

    ours, plain = jax.jit(lambda: (results(winograd), results(jax.lax.conv_general_dilated)))()
    for found, expected in zip(ours, plain, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5)
