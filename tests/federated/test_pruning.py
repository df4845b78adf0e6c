import dataclasses
from functools import partial

import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx
from hypothesis import given, strategies as st

import jaxunlearn as ju
from jaxunlearn.federated.client.optimizers import Masked
from jaxunlearn.federated.model import as_federated
from jaxunlearn.federated.server.pruning import prune_at_random
from tests.federated.federations import DATA, RECIPE, assert_silent, statistics, trained, two_layers
from tests.networks import bits

A = np.array([[6, 1, 3, 0], [1, 1, 4, 4], [1, 4, 4, 1]], float)
KEY = jax.random.key(0)


def _one_layer(params, x):
    maps = jax.lax.conv(x, params["filters"], (1, 1), "SAME") + params["bias"][None, :, None, None]
    return jax.nn.relu(maps).mean((2, 3)) @ params["head"]


def test_tf_idf_has_the_papers_values():
    np.testing.assert_allclose(ju.federated.tf_idf(A, 0), [0.415888, 0.069315, 0, 0], atol=1e-6)
    assert not ju.federated.tf_idf(A * [[0], [1], [1]], 0).any()


def lit(bias=0.0):
    """Class u lights up input channel u alone, so that the activations are A plus the bias. The layout is PyTorch's."""
    params = {"filters": A.T.reshape(4, 3, 1, 1), "bias": np.full(4, bias), "head": np.eye(4, 3)}
    x = np.eye(3, dtype=np.float32)[:, :, None, None] * np.ones((2, 2), np.float32)
    return ju.Model.from_fn(_one_layer, jax.tree.map(np.float32, params)), ju.Dataset(x, [0, 1, 2])


def test_statistics_have_the_bias_and_leave_out_what_they_are_told_to():
    model, data = lit(bias=-1)
    found = ju.federated.client_statistics(model, data)
    np.testing.assert_allclose(found.activations["filters"], np.maximum(A - 1, 0))
    # The logits are A's first three columns, so class 2 ties with class 1 and loses.
    assert found.correct.tolist() == [1, 0, 0]
    assert ju.federated.client_statistics(model, data, without=[0, 1]).correct.tolist() == [1, 0, 1]
    weighted = ju.Dataset(data.x, data.y, weights=[1, 0, 2])
    assert ju.federated.client_statistics(model, weighted).rows.tolist() == [1, 0, 1]


def test_a_narrow_layer_does_not_take_every_place():
    # Channel 0 has 30 % of the narrow layer's activation and 25 % of the wide one's, where that stands out more.
    activations = {"first/kernel": np.ones((4, 8)), "second/kernel": np.ones((4, 12))}
    for means, share in zip(activations.values(), (0.3, 0.25), strict=True):
        means[:, 0] = [share / (1 - share) * (means.shape[1] - 1), 0, 0, 0]
    found = dataclasses.replace(statistics(), activations=activations)
    assert ju.federated.prune(trained(), found, [0], ratio=0.05).pruned == {"second/kernel": (0,)}


def test_pruned_weights_take_no_part_in_a_step():
    step = optax.chain(optax.clip_by_global_norm(1.0), optax.add_decayed_weights(1.0))
    params, gradient = np.float32([1, 1]), np.float32([2, 100])
    updates, _ = Masked(step).update(gradient, (step.init(params), np.array([True, False])), params)
    np.testing.assert_allclose(updates, [2, 0])


def test_the_highest_score_is_pruned():
    model, data = lit()
    found = ju.federated.client_statistics(model, data)
    np.testing.assert_allclose(found.activations["filters"], A)
    pruned = ju.federated.prune(model, found, [0], ratio=0.25)
    assert pruned.pruned == {"filters": (0,)}
    np.testing.assert_array_equal(pruned.params["filters"][:, :, 0, 0], A.T * [[0], [1], [1], [1]])


def test_statistics_are_the_class_means_of_all_rows():
    model, module = trained(), trained().to_nnx()
    before_norm = np.maximum(module.first(DATA.x), 0).mean((1, 2))
    expected = [before_norm[DATA.y == label].mean(axis=0) for label in range(4)]
    # Each of these clients lacks most classes.
    uneven = ju.federated.partition(DATA, clients=7, dirichlet=0.05)
    reports = [ju.federated.client_statistics(model, uneven[uneven.clients == name]) for name in range(7)]
    assert not all(report.rows.all() for report in reports)
    total = ju.federated.aggregate(model, [*reports, ju.federated.client_statistics(model, DATA[:0])])
    np.testing.assert_allclose(total.activations["first/kernel"], expected, atol=1e-5)
    np.testing.assert_array_equal(total.rows, np.bincount(DATA.y))
    np.testing.assert_array_equal(total.correct, np.bincount(DATA.y, model.predict(DATA) == DATA.y))


@given(ratio=st.floats(0.01, 0.99), classes=st.sets(st.integers(0, 3), min_size=1, max_size=3))
def test_each_class_takes_its_share_and_no_layer_is_emptied(ratio, classes):
    counts = {
        layer: len(channels)
        for layer, channels in ju.federated.prune(trained(), statistics(), classes, ratio=ratio).pruned.items()
    }
    assert sum(counts.values()) == min(18, len(classes) * max(1, round(20 * ratio)))
    assert counts.get("first/kernel", 0) < 8
    assert counts.get("second/kernel", 0) < 12


def test_pruned_channels_stay_silent_through_training_saving_and_loading(tmp_path):
    model = pruned = ju.federated.prune(trained(), statistics(), [1], ratio=0.3)
    assert_silent(model)
    for source in ({"recipe": RECIPE}, {"like": two_layers(KEY)}, {"like": trained()}):
        ju.save(model, tmp_path)
        loaded = ju.load(tmp_path, **source)
        assert (bits(loaded), loaded.pruned) == (bits(model), pruned.pruned)
        update = ju.federated.client_update(loaded, DATA[:100], RECIPE)
        for layer, channels in pruned.pruned.items():
            assert not update.weights[f"params/{layer}"][..., channels].any()
        model = ju.federated.aggregate(loaded, [update])
        assert bits(model.params) != bits(loaded.params)
        assert_silent(model)


def test_a_client_cannot_revive_a_pruned_channel():
    pruned = ju.federated.prune(trained(), statistics(), [1], ratio=0.3)
    assert_silent(ju.federated.aggregate(pruned, [ju.federated.client_update(trained(), DATA[:100], RECIPE)]))


class Mixed(linen.Module):
    """A norm after the activation, a group norm, a shortcut, and a convolution as the output layer."""

    @linen.compact
    def __call__(self, x, train):
        first = linen.BatchNorm(not train, use_bias=False, use_scale=False)(linen.relu(linen.Conv(6, (3, 3))(x)))
        second = linen.GroupNorm(2)(linen.Conv(6, (3, 3))(first))
        self.sow("maps", "all", {"Conv_0/kernel": first, "Conv_1/kernel": second})
        return linen.Conv(4, (1, 1))(linen.LayerNorm()(first + second)).mean((1, 2))


def test_the_weights_that_silence_a_channel_are_found_in_any_arrangement():
    variables = {
        name: part
        for name, part in jax.jit(partial(Mixed().init, train=False))(KEY, DATA.x[:1]).items()
        if name != "maps"
    }
    model = ju.Model.from_linen(Mixed(), jax.tree.map(lambda leaf: np.asarray(leaf) + 0.3, variables))
    pruned = ju.federated.prune(model, ju.federated.client_statistics(model, DATA), [0], ratio=0.7)
    _, sown = jax.jit(partial(Mixed().apply, train=False, mutable="maps"))(
        {"params": pruned.params, **pruned.state}, DATA.x[:8]
    )
    maps = sown["maps"]["all"][0]
    assert pruned.pruned == {name: tuple(np.flatnonzero(~np.any(maps[name], axis=(0, 1, 2)))) for name in maps}
    for shared in ("LayerNorm_0", "Conv_2"):
        assert bits(pruned.params[shared]) == bits(model.params[shared])


@pytest.mark.parametrize("net", [ju.nets.resnet18, ju.nets.cifar_resnet, ju.nets.vgg])
def test_our_networks_lose_exactly_the_pruned_filters_and_their_norms(net):
    model = partial(net, channels=1, width=2)(4, key=KEY)
    model = model.replace(params=jax.tree.map(lambda leaf: np.asarray(leaf) + 0.1, model.params))
    pruned = prune_at_random(as_federated(model), DATA.x[:0], 1, 0.2, seed=0)
    found = {}
    for path, layer in nnx.iter_graph(pruned.to_nnx()):
        if hasattr(layer, "norm"):
            silent = np.flatnonzero(~np.any(np.asarray(layer.conv.kernel[...]), axis=(0, 1, 2)))
            for vector in (layer.norm.scale, layer.norm.bias):
                np.testing.assert_array_equal(np.flatnonzero(np.asarray(vector[...]) == 0), silent)
            found["/".join(map(str, (*path, "conv", "kernel")))] = tuple(silent)
    assert pruned.pruned == {name: silent for name, silent in found.items() if silent} != {}


def test_bad_statistics_are_refused():
    good = dataclasses.replace(statistics(), client="c7")
    wrong = {
        "NaN": {"activations": {**good.activations, "first/kernel": np.full((4, 8), np.nan)}},
        "shape": {"rows": np.ones(5, int)},
        "negative": {"correct": good.rows + 1},
        "does not take": {"inputs": np.zeros((0, 9, 9, 1), np.float32)},
    }
    for message, fields in wrong.items():
        with pytest.raises(ju.InputError, match=f"client 'c7'.*{message}"):
            ju.federated.aggregate(trained(), [good, dataclasses.replace(good, **fields)])
    with pytest.raises(ju.RequestError, match="holds the classes 2"):
        ju.federated.prune(trained(), ju.federated.client_statistics(trained(), DATA[DATA.y != 2]), [2], ratio=0.1)
