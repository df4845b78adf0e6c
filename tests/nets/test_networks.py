from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn import nets
from jaxunlearn.core.models.jaxprs import native

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).integers(0, 256, (4, 12, 12, 3), np.uint8)
TINY = {
    "mlp": partial(nets.mlp, [432, 8, 5], dropout=0.5),
    "cnn": partial(nets.cnn, 5, widths=[4, 4]),
    "resnet18": partial(nets.resnet18, 5, width=2),
    "cifar_resnet": partial(nets.cifar_resnet, 5, width=2),
    "vgg": partial(nets.vgg, 5, width=2),
}
# torchvision's vgg*_bn, less its three dense layers and the convolutions' biases, which BatchNorm cancels.
VGG_DENSE = 25_089 * 4096 + 4097 * 4096 + 4097 * 1000


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (partial(nets.mlp, [108, 64, 64, 2]), 109 * 64 + 65 * 64 + 65 * 2),
        (partial(nets.cnn, 10, channels=1, widths=[4, 8]), (9 + 2) * 4 + (36 + 2) * 8 + 9 * 10),
        (partial(nets.resnet18, 1000), 11_689_512),  # torchvision
        (partial(nets.cifar_resnet, 10), 269_722),  # He et al. give 0.27M and 0.85M
        (partial(nets.cifar_resnet, 10, depth=56), 853_018),
        (partial(nets.vgg, 10), 132_868_840 - VGG_DENSE - 2752 + 5130),
        (partial(nets.vgg, 10, depth=13), 133_053_736 - VGG_DENSE - 2944 + 5130),
        (partial(nets.vgg, 10, depth=16), 138_365_992 - VGG_DENSE - 4224 + 5130),
        (partial(nets.vgg, 10, depth=19), 143_678_248 - VGG_DENSE - 5504 + 5130),
    ],
)
def test_weight_counts_are_the_published_ones(build, count):
    assert sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(lambda: build(key=KEY).params))) == count


@pytest.mark.parametrize("name", TINY)
def test_builds_depend_on_the_key_and_share_compiled_programs(name):
    first, again, other = (TINY[name](key=key) for key in (KEY, jax.random.PRNGKey(0), jax.random.key(1)))
    assert jax.tree.structure(first) == jax.tree.structure(other)
    jax.tree.map(np.testing.assert_array_equal, first.params, again.params)
    assert not np.array_equal(first.params["output"]["kernel"], other.params["output"]["kernel"])
    assert first.logits(IMAGES).shape == (4, 5)


@pytest.mark.parametrize("name", TINY)
def test_bfloat16_stays_narrow_and_its_statistics_wide(name):
    def run():
        model = TINY[name](key=KEY, dtype=jnp.bfloat16)
        return model.params, *model.apply(model.params, model.state, IMAGES, key=KEY, train=True)

    params, outputs, state = jax.eval_shape(run)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((params, outputs))} == {"bfloat16"}
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(state.get("batch_stats")))


def test_a_training_gradient_matches_that_of_plain_convolutions():
    model = TINY["cnn"](key=KEY)

    def gradient():
        return jax.jit(jax.grad(lambda params: model.apply(params, model.state, IMAGES, train=True)[0].var()))(
            model.params
        )

    with native():
        expected = gradient()
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-2, atol=1e-4), gradient(), expected)


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_integer_images_are_scaled(name):
    model = TINY[name](key=KEY)
    np.testing.assert_allclose(model.logits(IMAGES), model.logits(np.float32(IMAGES / 127.5 - 1)), atol=1e-3)


def test_an_mlp_is_the_textbook_one_and_leaves_integer_columns_alone():
    model, x = nets.mlp([3, 4, 2], key=KEY), np.arange(6).reshape(2, 3)
    first, last = model.params["hidden"][0], model.params["output"]
    expected = np.maximum(x @ first["kernel"] + first["bias"], 0) @ last["kernel"] + last["bias"]
    np.testing.assert_allclose(model.logits(x), expected, rtol=1e-3)


def test_with_silent_blocks_a_resnet_is_its_stem_and_its_shortcuts():
    model = TINY["cifar_resnet"](key=KEY)
    params = jax.device_get(model.params)
    silent = model.replace(params=params | {"blocks": jax.tree.map(np.zeros_like, params["blocks"])})
    stem = jax.jit(lambda model: model.to_nnx().stem(np.float32(IMAGES / 127.5 - 1)))(model)
    expected = np.maximum(stem, 0)[:, ::4, ::4].mean((1, 2)) @ params["output"]["kernel"][:2]
    np.testing.assert_allclose(silent.logits(IMAGES), expected, atol=1e-3)


def test_dropout_follows_the_key():
    model = TINY["mlp"](key=KEY)
    a, b, c = (model.apply(model.params, model.state, IMAGES, key=jax.random.key(n), train=True)[0] for n in (1, 1, 2))
    assert np.array_equal(a, b)
    assert not np.array_equal(a, c)


def test_initial_kernels_have_the_variance_of_he_et_al():
    kernel = nets.cnn(2, key=KEY, channels=32, widths=[64]).params["layers"][0]["conv"]["kernel"]
    assert kernel.var() == pytest.approx(2 / (9 * 32), rel=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nets.mlp([3], key=KEY), "at least 2 layer sizes"),
        (lambda: nets.mlp([3, 0], key=KEY), "Each of sizes"),
        (lambda: nets.mlp([3, 2], key=KEY, dropout=1), "dropout"),
        (lambda: nets.mlp([3, 2], key=0), r"jax\.random\.key"),
        (lambda: nets.mlp([3, 2], key=KEY, dtype="int8"), "dtype must be"),
        (lambda: nets.mlp([3, 2], key=KEY, dtype="float64"), "enable_x64"),
        (lambda: nets.cnn(10, key=KEY, widths=32), "widths"),
        (lambda: nets.resnet18(0, key=KEY), "classes"),
        (lambda: nets.cifar_resnet(10, key=KEY, depth=18), "20, 32, 44, 56"),
        (lambda: nets.vgg(10, key=KEY, depth=12), "11, 13, 16, 19"),
        (lambda: TINY["cnn"](key=KEY).logits(IMAGES.transpose(0, 3, 1, 2)), "channels last"),
        (lambda: TINY["mlp"](key=KEY).logits(IMAGES[..., 0]), "start with 144"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(ju.InputError, match=message):
        call()
