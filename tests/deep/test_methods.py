"""Each method's own mathematics, and the faults that other libraries have had."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jaxunlearn as ju
from jaxunlearn.core.models.layers import network_of
from jaxunlearn.deep.methods.dampening import dampened, importance
from jaxunlearn.deep.methods.fisher_noise import fisher, variance
from jaxunlearn.deep.methods.scrub import Teacher, max_step
from jaxunlearn.deep.methods.svd_projection import Subspace, projected
from jaxunlearn.training.feed import Rows
from tests.deep.conftest import DECAY
from tests.networks import attempt, bits, cnn, images, linen_mlp

CLASS = ju.Request.classes([0])
HALF = ju.Request.rows(range(300))
STILL = optax.set_to_zero()


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.device_get(jax.tree.leaves(tree))], dtype=np.float64)


def loss_sum(model, x, y):
    return lambda params: model.loss(model.apply(params, model.state, x)[0], y).sum()


def gradient(model, rows):
    """Of the summed loss."""
    return _gradient(model, rows.x, rows.y)


@jax.jit
def _gradient(model, x, y):
    return jax.grad(loss_sum(model, x, y))(model.params)


def test_salun_moves_only_the_salient_weights(mlp, data):
    result = attempt(mlp, data, CLASS, ju.deep.SalUn(fraction=0.3, epochs=1, optimizer=DECAY, layers="first"))
    saliency = np.abs(flat(gradient(mlp, data[data.y == 0])["first"]))
    moved = flat(result.model.params["first"]) != flat(mlp.params["first"])
    assert not moved[saliency < np.quantile(saliency, 0.69)].any()
    assert moved[saliency > np.quantile(saliency, 0.71)].all()


@pytest.mark.parametrize(("build", "layer", "norm"), [(cnn, "conv", "norm"), (linen_mlp, "Dense_0", "BatchNorm_0")])
def test_no_statistic_of_the_forget_rows_is_left(build, layer, norm):
    x, y = images(296)
    x[:40] += 100
    data = ju.Dataset(x, y)
    model = build(jax.random.key(0))
    old = jax.tree.map(lambda leaf: np.asarray(leaf) + 1000, model.state["batch_stats"])
    model = model.replace(state={**model.state, "batch_stats": old})
    result = attempt(model, data, ju.Request.rows(range(40)), ju.deep.FirstOrder(1e-30))
    kernel, bias = jax.device_get([model.params[layer]["kernel"], model.params[layer]["bias"]])
    if build is cnn:
        entering = jax.lax.conv_general_dilated(
            x[40:], kernel, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
    else:
        entering = x[40:].reshape(256, -1) @ kernel
    entering = (np.asarray(entering) + bias).reshape(-1, len(bias))
    np.testing.assert_allclose(result.model.state["batch_stats"][norm]["mean"], entering.mean(axis=0), atol=1e-4)
    np.testing.assert_allclose(result.model.state["batch_stats"][norm]["var"], entering.var(axis=0), rtol=1e-3)


@pytest.mark.parametrize("batch_size", [1, 7])
def test_importance_and_fisher_square_each_rows_own_gradient(batch_size, mlp, validation):
    rows = validation[:10]
    squares = np.array([[flat(_gradient(mlp, x[None], np.array([label]))) ** 2 for label in range(4)] for x in rows.x])
    expected = squares[np.arange(10), rows.y].mean(axis=0)
    np.testing.assert_allclose(flat(importance(mlp, rows, batch_size)), expected, rtol=1e-3, atol=1e-8)
    expected = np.einsum("rc,rcw->w", mlp.probabilities(rows.x), squares) / 10
    np.testing.assert_allclose(flat(fisher(mlp, rows, batch_size)), expected, rtol=1e-3, atol=1e-8)


def test_a_sampled_fisher_is_near_the_whole(mlp, validation):
    whole, sampled = (flat(fisher(mlp, validation, 128, most)) for most in (None, 512))
    assert np.linalg.norm(sampled - whole) < 0.1 * np.linalg.norm(whole)


def test_fisher_noise_by_hand():
    model = ju.Model.from_fn(lambda w, x: jnp.stack([0 * x[:, 0], w * x[:, 0]], axis=1), jnp.zeros(()))
    (information,) = fisher(model, ju.Dataset([[1.0]], [1]), 1)
    assert information == pytest.approx(0.25)
    assert np.sqrt(variance(np.array([0.25, 0]), 1e-6, 0.5)) == pytest.approx([0.002, 0.031623], abs=1e-6)
    assert np.sqrt(variance(np.array(1 / 16), 1.0, 0.25)) == pytest.approx(2)


def test_fisher_noise_says_when_it_edits_the_output_layer(network, mlp, data):
    method, few = ju.deep.FisherNoise(alpha=1e-12), data[:24]
    result = attempt(network.trained_on(few), few, CLASS, method)
    head = np.transpose(jax.device_get(result.model.params["head/weight"]))
    assert result.diagnostics["edits_output_layer"]
    assert head[:, 0].std() == pytest.approx(np.sqrt(1e-3), rel=0.3)
    np.testing.assert_allclose(head[:, 1:], np.asarray(network.params["head/weight"]).T[:, 1:], atol=1e-3)
    assert not attempt(mlp, data, ju.Request.rows([0]), method).diagnostics["edits_output_layer"]


def test_projections_by_hand():
    def space(*rows):
        return Subspace.of(np.array(rows, float).T @ np.array(rows, float))

    spread = space([2, 0], [0, 1])
    np.testing.assert_allclose(spread.scaled(np.eye(2), 1), np.diag([0.8, 0.2]))
    np.testing.assert_allclose(spread.scaled(np.eye(2), 3), np.diag([0.923077, 0.428571]), atol=1e-6)
    for forget, retain, expected in [
        ([1, 0], [0, 1], [[0, 0], [0, 1]]),
        ([1, 1], [1, 0], [[1, -0.5], [0, 0.5]]),
        ([1, 2], [1, 2], [[1, 0], [0, 1]]),
    ]:
        np.testing.assert_allclose(projected(np.eye(2), space(forget), space(retain), 7, 30), expected, atol=1e-12)


def test_a_layers_rows_times_its_matrix_give_its_output():
    rng = np.random.default_rng(0)
    params = {"a": rng.normal(size=(5, 3, 2, 3)).astype(np.float32), "b": rng.normal(size=(4, 5)).astype(np.float32)}
    x = rng.normal(size=(2, 6, 6, 3)).astype(np.float32)

    def convolve(params, x):
        return jax.lax.conv_general_dilated(x, params["a"], (2, 1), "SAME", dimension_numbers=("NHWC", "OIHW", "NHWC"))

    model = ju.Model.from_fn(lambda params, x: jax.nn.relu(convolve(params, x)) @ params["b"].T, params)
    network = network_of(model, ju.Dataset(x), 2)

    @jax.jit
    def rows_and_outputs(model, x):
        rows = [layer.rows(inputs) for layer, inputs in zip(network.layers, network.inputs(model, x), strict=True)]
        return rows, (convolve(model.params, x), model.logits(x))

    for layer, name, rows, outputs in zip(
        network.layers, "ab", *jax.device_get(rows_and_outputs(model, x)), strict=True
    ):
        matrix = layer.as_matrix(params[name])
        np.testing.assert_allclose(rows @ matrix, outputs.reshape(-1, outputs.shape[-1]), atol=1e-4)
        np.testing.assert_array_equal(layer.as_kernel(matrix, params[name].shape), params[name])


def test_our_own_networks_show_their_layers():
    model = jax.eval_shape(lambda key: ju.nets.resnet18(3, key=key, width=2), jax.random.key(0))
    layers = network_of(model, ju.Dataset(np.zeros((1, 32, 32, 3), np.uint8))).layers
    assert [layer.convolves for layer in layers] == [True] * 20 + [False]


def test_the_presets_touch_the_layers_that_they_should(network, mlp, data):
    def after(preset, **settings):
        method = ju.deep.PerturbRepair(preset, epochs=1, optimizer=STILL, **settings)
        return attempt(network, data, CLASS, method).model.params

    kernel, head = network.params["conv/weight"], network.params["head/weight"]
    np.testing.assert_allclose(after("ct")["conv/weight"], kernel.swapaxes(2, 3), atol=1e-6)
    reset = after("eu-k", k=0)
    assert bits(reset["hidden/weight"]) == bits(network.params["hidden/weight"])
    assert abs(np.corrcoef(flat(reset["head/weight"]), flat(head))[0, 1]) < 0.3
    with pytest.raises(ju.UnsupportedError, match=r"no convolution.*'first/w'"):
        attempt(mlp, data, CLASS, ju.deep.PerturbRepair("ct"))


def test_scrubs_first_forget_step_raises_the_forget_loss_of_a_deterministic_network(mlp, validation):
    rows = Rows(validation.x[:32], validation.y[:32], np.full(32, 1 / 32), np.full(32, np.inf))
    descent = jax.jit(jax.grad(lambda model: max_step(model, (rows,), None, Teacher(mlp, 4.0, 0, 0))[0]))(mlp)
    assert flat(descent) @ flat(gradient(mlp, validation[:32])) < -1e-3


def test_scrub_passes_over_the_forget_rows_only_in_its_first_epochs(mlp, data):
    result = attempt(mlp, data, CLASS, ju.deep.Scrub(epochs=3, forget_epochs=1, optimizer=DECAY, layers="first"))
    assert result.diagnostics["steps"] == 3 * np.ceil((data.y != 0).sum() / 128) + np.ceil((data.y == 0).sum() / 32)


def test_msg_redraws_where_the_gradients_differ_least_and_slows_the_rest(mlp, data):
    method = ju.deep.PerturbRepair(epochs=1, optimizer=DECAY, max_steps=1)
    new = attempt(mlp, data, HALF, method).model.params["first"]["w"]
    forget, retain = (gradient(mlp, rows)["first"]["w"] for rows in (data[:300], data[300:]))
    salience, kept = np.abs(forget - retain), np.isclose(new, 0.999 * mlp.params["first"]["w"], rtol=1e-5, atol=0)
    assert not kept[salience < np.quantile(salience, 0.29)].any()
    assert kept[salience > np.quantile(salience, 0.31)].all()


def test_ascent_that_wrecks_the_model_says_so(mlp, data, validation, holdout):
    result = attempt(mlp, data, CLASS, ju.deep.GradientAscent(learning_rate=0.5, epochs=10), validation=validation)
    assert (result.model.predict(holdout[0]) == holdout[1]).mean() < 0.5
    assert result.status == "utility_lost"


def test_a_step_too_small_to_forget_says_so(mlp, data):
    assert attempt(mlp, data, CLASS, ju.deep.FirstOrder(1e-9)).status == "target_not_reached"


def test_the_forget_rows_alone_serve_a_network_without_statistics(mlp, data, validation, holdout):
    rows = ju.Dataset(data.x[data.y == 0], data.y[data.y == 0], partial=True)
    with pytest.raises(ju.UnsupportedError, match="retain or validation rows"):
        attempt(mlp, rows, CLASS, ju.deep.GradientAscent())
    result = attempt(mlp, rows, CLASS, ju.deep.GradientAscent(), validation=validation)
    assert (result.model.predict(holdout[0]) == 0).mean() < 0.05


def test_state_that_training_leaves_alone_needs_no_retain_rows():
    def centred(update):
        def forward(weights, mean, x, *, key, train):
            return (x - mean) @ weights, update(mean, x)

        return ju.Model.from_fn(forward, np.eye(2, dtype=np.float32), state=np.zeros(2, np.float32))

    rows = ju.Dataset(np.eye(2, dtype=np.float32), [0, 1], partial=True)
    change, method = ju.Request.rows([0, 1]).resolve(rows), ju.deep.FirstOrder(1e-3)
    method.check(centred(lambda mean, x: mean), change)
    with pytest.raises(ju.UnsupportedError, match="statistics hold the forget rows"):
        method.check(centred(lambda mean, x: 0.9 * mean + 0.1 * x.mean(axis=0)), change)


@pytest.mark.parametrize(
    ("method", "sign", "decay", "rates"),
    [
        (ju.deep.Finetune(epochs=2, weight_decay=0.1, batch_size=300), 1, 0.1, (0.1, 0.05)),
        (ju.deep.GradientAscent(epochs=2, learning_rate=0.1, batch_size=300), -1, 0, (0.1, 0.1)),
    ],
)
def test_a_fixed_recipe_is_sgd_with_momentum_and_decay(method, sign, decay, rates, mlp, data):
    result = attempt(mlp, data, HALF, method)
    rows, params, velocity = data[300:] if sign > 0 else data[:300], jax.device_get(mlp.params), 0
    for rate in rates:
        velocity = 0.9 * velocity + sign * flat(gradient(mlp.replace(params=params), rows)) / 300 + decay * flat(params)
        params = ravel_pytree(params)[1](np.float32(flat(params) - rate * velocity))
    np.testing.assert_allclose(flat(result.model.params), flat(params), atol=1e-5)


def product(w, x):
    return x @ w


def half_square(outputs, y):
    return (outputs - y) ** 2 / 2


@pytest.mark.parametrize(("solver", "gauss_newton"), [("cg", True), ("cg", False), ("lissa", True)])
def test_the_influence_updates_match_a_dense_solve(solver, gauss_newton):
    rng = np.random.default_rng(0)
    x, y, weights = (rng.normal(size=shape).astype(np.float32) for shape in ((100, 4), 100, 4))
    model = ju.Model.from_fn(product, weights, loss=half_square)
    data, request = ju.Dataset(x, y), ju.Request.corrections(range(10), x=2 * x[:10], y=-y[:10])
    after = request.resolve(data).after
    change = after.x.T @ (after.x @ weights - after.y) - x.T @ (x @ weights - y)

    first = attempt(model, data, request, ju.deep.FirstOrder(1e-3))
    np.testing.assert_allclose(first.model.params, weights - 1e-3 * change, atol=1e-5)
    second = attempt(model, data, request, ju.deep.SecondOrder(solver=solver, gauss_newton=gauss_newton, damping=0.1))
    expected = weights - np.linalg.solve(after.x.T @ after.x / 100 + 0.1 * np.eye(4), change / 100)
    np.testing.assert_allclose(second.model.params, expected, atol=1e-3)
    assert second.diagnostics["converged"]


def test_eu_k_resets_a_gain_to_one_whatever_its_name(data):
    def forward(w, x):
        hidden = x.reshape(len(x), -1) @ w["first"]
        return (w["gamma"] * jax.nn.standardize(hidden) + w["rescale"].reshape(8)) @ w["last"]

    params = {
        "first": np.eye(36, 8),
        "gamma": np.full(8, 3.0),
        "rescale": np.full((8, 1), 3.0),
        "last": np.ones((8, 4)),
    }
    model = ju.Model.from_fn(forward, jax.tree.map(np.float32, params))
    reset = attempt(model, data, CLASS, ju.deep.PerturbRepair("eu-k", epochs=1, optimizer=STILL)).model.params
    np.testing.assert_allclose([reset["gamma"], reset["rescale"][:, 0]], [np.ones(8), np.zeros(8)], atol=1e-6)


def test_a_projection_protects_a_small_class_as_it_does_a_large_one():
    y = np.repeat([0, 1, 2], [50, 5000, 3])
    x = np.array([[1, 1, 0], [1, 0, 1], [0, 1, 1]], np.float32)[y]
    model = ju.Model.from_fn(product, np.eye(3, dtype=np.float32))
    result = attempt(model, ju.Dataset(x, y), CLASS, ju.deep.SvdProjection(alpha_retain=100.0))
    kernel = np.asarray(result.model.params)
    assert kernel[1, 1] == pytest.approx(kernel[0, 0], abs=1e-5)


def test_dampening_shrinks_by_the_ratio_to_the_importance_on_all_rows(mlp, data):
    assert dampened([np.ones(3)], [np.array([1.0, 3.0, 8.0])], 2, 4)[0].tolist() == [1, 1, 0.5]
    own, whole = (flat(importance(mlp, rows, 128)) for rows in (data[data.y == 0], data))
    ratios = own / (whole + 1e-30)
    # One class in four has no ratio near the published alpha.
    selected = ratios > (1 + 1 / (data.y == 0).mean()) / 2
    result = attempt(mlp, data, CLASS, ju.deep.Dampening(scale=0.1))
    assert selected.any()
    np.testing.assert_allclose(flat(result.model)[selected], flat(mlp)[selected] * 0.1 / ratios[selected], rtol=1e-3)
    np.testing.assert_array_equal(flat(result.model)[~selected], flat(mlp)[~selected])
