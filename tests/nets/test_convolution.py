from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given, settings, strategies as st
from jax import lax

from jaxunlearn.core.models.jaxprs import native
from jaxunlearn.nets import convolution, products

NHWC = ("NHWC", "HWIO", "NHWC")


@pytest.fixture(autouse=True, scope="module")
def cpu_code_on_any_device():
    with mock.patch.object(jax, "default_backend", return_value="cpu"):
        yield


def arrays(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def assert_matches_lax(program, *shapes):
    """`program(conv, *arrays)` gives the same with either convolution, in float64."""
    with jax.enable_x64(True):
        inputs = arrays(*shapes, dtype=np.float64)
        ours, theirs = (jax.jit(partial(program, conv))(*inputs) for conv in (convolution, lax.conv_general_dilated))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-9, strict=True), ours, theirs)


def loss(conv, x, kernel, strides=(1, 1), padding="SAME"):
    return jnp.sin(conv(x, kernel, strides, padding, dimension_numbers=NHWC)).sum()


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=settings.default.max_examples // 4)
@given(pairs(1, 9), pairs(1, 4), pairs(1, 3), st.sampled_from(["SAME", "VALID"]) | st.tuples(pairs(0, 2), pairs(0, 2)))
@example((9, 8), (7, 7), (2, 2), ((3, 3), (3, 3)))
@example((6, 5), (3, 3), (1, 1), "SAME")
@example((9, 9), (2, 3), (3, 2), "VALID")
@example((4, 4), (3, 3), (2, 2), ((1, 1), (1, 1)))
@example((1, 1), (3, 3), (1, 1), "SAME")
@example((5, 6), (1, 1), (2, 2), "SAME")
@example((5, 5), (3, 3), (1, 1), ((-1, 0), (3, 1)))
def test_values_and_gradients_match_lax(image, kernel, strides, padding):
    def program(conv, x, kernel):
        values = conv(x, kernel, strides, padding, dimension_numbers=NHWC)
        return values, values.size and jax.grad(partial(loss, conv), (0, 1))(x, kernel, strides, padding)

    assert_matches_lax(program, (3, *image, 2), (*kernel, 2, 3))


@pytest.mark.parametrize("outputs", [2, 40], ids=["bands", "whole patches"])
@pytest.mark.parametrize("rows", [6, 11], ids=["even chunks", "padded chunks"])
def test_the_weight_gradient_adds_up_over_chunks(monkeypatch, rows, outputs):
    monkeypatch.setattr(products, "_CHUNK_VALUES", 3 * 25 * (12 if outputs == 2 else 58))
    assert "scan" in str(
        jax.make_jaxpr(jax.grad(partial(loss, convolution), 1))(*arrays((rows, 5, 5, 2), (3, 3, 2, outputs)))
    )
    assert_matches_lax(lambda conv, *both: jax.grad(partial(loss, conv), 1)(*both), (rows, 5, 5, 2), (3, 3, 2, outputs))


@pytest.mark.parametrize("size", [2, 5])
def test_every_transformation_applies(monkeypatch, size):
    monkeypatch.setattr(products, "_CHUNK_VALUES", 1)

    def program(conv, x, kernel):
        f = partial(loss, conv)
        gradient = jax.grad(f, (0, 1))
        return {
            "jvp": jax.jvp(f, (x, kernel), (x**2, kernel**2)),
            "hvp": jax.jvp(gradient, (x, kernel), (x**2, kernel**2)),
            "reverse twice": jax.grad(lambda kernel: (gradient(x, kernel)[1] ** 2).sum())(kernel),
            "by row": jax.vmap(gradient, (0, None))(jnp.stack([x, -x]), kernel),
            "by model": jax.vmap(gradient, (None, 0))(x, jnp.stack([kernel, kernel**2])),
        }

    assert_matches_lax(program, (2, size, size, 2), (3, 3, 2, 3))


def test_gradients_convolve_only_in_the_layout_that_is_quick_in_a_loop():
    traced = jax.make_jaxpr(jax.grad(partial(loss, convolution), (0, 1)))(*arrays((2, 6, 6, 2), (3, 3, 2, 3)))
    layouts = [step.params["dimension_numbers"] for step in traced.eqns if "dimension_numbers" in step.params]
    layouts = [layout for layout in layouts if isinstance(layout, lax.ConvDimensionNumbers)]
    assert layouts == [lax.conv_dimension_numbers((1,) * 4, (1,) * 4, NHWC)] * 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding": "CIRCULAR"},
        {"kernel_dilation": 2},
        {"input_dilation": 2, "padding": 1},
        {"feature_group_count": 2},
        {"kernel_size": 3},
        {"dtype": jnp.bfloat16},
        {"dtype": jnp.bfloat16, "preferred_element_type": jnp.float32},
    ],
    ids=str,
)
def test_it_drops_into_a_flax_layer(options):
    (x,) = arrays((2, 2, 2, 4))
    options = {"kernel_size": (3, 3), "kernel_init": lambda key, shape, dtype: jnp.asarray(*arrays(shape)), **options}
    ours, theirs = (
        nnx.Conv(4, 6, conv_general_dilated=conv, rngs=nnx.Rngs(0), **options)(x)
        for conv in (convolution, lax.conv_general_dilated)
    )
    assert ours.dtype == theirs.dtype
    np.testing.assert_allclose(np.float32(ours), np.float32(theirs), rtol=1e-2, atol=1e-5)


@pytest.mark.parametrize("scope", [native, partial(mock.patch.object, jax, "default_backend", lambda: "gpu")])
def test_xla_does_it_all_on_request_and_on_an_accelerator(scope):
    def traced():
        conv = partial(convolution, window_strides=(1, 1), padding="SAME", dimension_numbers=NHWC)
        return jax.make_jaxpr(conv)(*arrays((2, 1, 1, 2), (3, 3, 2, 3))).jaxpr

    with scope():
        jaxpr = traced()
    assert [(step.primitive.name, step.invars) for step in jaxpr.eqns] == [("conv_general_dilated", jaxpr.invars)]
    assert "conv_general_dilated" not in str(traced())
