import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxunlearn as ju
from jaxunlearn.core.models import jaxprs
from jaxunlearn.core.models.layers import Network


def test_what_values_depend_on_and_what_they_are():
    def function(pair, unused):
        jnp.cos(unused)
        return jax.jit(lambda a, b: jnp.sin(a) * b)(*pair) + 1

    arguments = (np.float32(2), np.float32(3)), np.float32(4)
    program = jaxprs.trace(function, *arguments)
    (a, b), (unused,) = program.arguments
    by_name, sources = {equation.name: equation.results[0] for equation in program.walk()}, program.sources()
    assert [sources[by_name[name]] for name in ("cos", "sin", "mul", "add")] == [{unused}, {a}, {a, b}, {a, b}]
    assert program.reached([unused]) == {unused, by_name["cos"]}
    assert [equation.results[0] for equation in program.needed()] == [program.equations[1].results[0], by_name["add"]]
    tapped = program.tap([by_name["cos"], *program.outputs], *arguments)
    np.testing.assert_allclose(tapped, [np.cos(4), 3 * np.sin(2) + 1], rtol=1e-6)


def test_equinox_layers_are_found_with_their_kernels_on_either_side():
    key = jax.random.key(0)
    conv, dense = eqx.nn.Conv2d(2, 3, 2, key=key), eqx.nn.Linear(12, 5, key=key)
    model = ju.Model.from_equinox(eqx.nn.Sequential([conv, eqx.nn.Lambda(jnp.ravel), dense]))
    x = np.random.default_rng(0).normal(size=(4, 2, 3, 3)).astype(np.float32)
    network, leaves = Network.of(model, x), jax.tree.leaves(model.params)
    products = [
        layer.rows(inputs) @ layer.as_matrix(leaves[layer.leaf])
        for layer, inputs in zip(network.layers, network.inputs(model, x), strict=True)
    ]
    maps = (jax.vmap(conv)(x) - conv.bias).transpose(0, 2, 3, 1)
    np.testing.assert_allclose(products[0], maps.reshape(-1, 3), atol=1e-5)
    np.testing.assert_allclose(products[1], model.logits(x) - dense.bias, atol=1e-5)
    assert [leaves[leaf].shape for leaf in sorted(network.from_layer(network.layers[-1]))] == [(5,), (5, 12)]
