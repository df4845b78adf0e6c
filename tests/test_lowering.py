"""The hot programs, lowered for a GPU and a TPU. Each is caught as the public call makes it, and none is run."""

import re
from functools import cache, partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from jax.sharding import AbstractMesh, NamedSharding

import jaxunlearn as ju
from benchmarks.random_decoder import write_model
from jaxunlearn.curvature.convex.rows import kernels
from jaxunlearn.deep import gradients, sampled_curvature
from jaxunlearn.lm.inference import generation, texts
from jaxunlearn.lm.metrics import extraction
from jaxunlearn.training import loop, stacked
from jaxunlearn.training.placement import BY_MODEL
from tests.backends import pretending
from tests.networks import images, plain_mlp

SGD = optax.sgd(0.1)
X, Y = images(32)
IMAGES, FLAT = ju.Dataset(X, Y), ju.Dataset(X.reshape(32, -1), Y, clients=np.arange(32) % 2)
NETS = {
    "mlp": (partial(ju.nets.mlp, (36, 4, 4)), FLAT),
    "cnn": (partial(ju.nets.cnn, 4, channels=1, widths=(2,)), IMAGES),
    "resnet": (partial(ju.nets.resnet18, 4, channels=1, width=2), IMAGES),
    "lstm": (partial(ju.nets.lstm, 4, embedding=2, widths=(2,)), ju.Dataset(np.stack([Y, Y[::-1]], 1), Y)),
}
MESH = AbstractMesh((4,), ("models",))


@pytest.fixture(params=["cuda", "tpu"])
def platform(request):
    with pretending({"cuda": "gpu", "tpu": "tpu"}[request.param]):
        yield request.param


class Caught(BaseException):
    pass


def caught(module, name, call):
    """A jitted function, and the arguments that `call` first gives it."""

    def stop(*arguments):
        raise Caught(*arguments)

    with mock.patch.object(module, name, mock.Mock(side_effect=stop, lower=stop)), pytest.raises(Caught) as found:
        call()
    return getattr(module, name), found.value.args


def lowered(platform, function, arguments):
    """The program's text. `jax.export` itself refuses one that calls back into Python."""
    text = jax.export.export(function, platforms=[platform])(*arguments).mlir_module()
    assert platform != "tpu" or not re.search(r"[<x]f64>", text), "float64"
    return text


def lowered_stack(platform, name, call):
    function, (descent, signature, _, *arrays) = caught(stacked, name, call)

    def spread(leaf):
        shape = (MESH.size * len(leaf), *leaf.shape[1:])
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=NamedSharding(MESH, BY_MODEL))

    text = lowered(platform, function, (descent, signature, MESH, *jax.tree.map(spread, arrays)))
    assert f"mhlo.num_partitions = {MESH.size}" in text
    assert not re.search(r"stablehlo\.(all_|collective_|reduce_scatter)", text), "collective"
    return text


def check_shards(platform, recipe, data=FLAT):
    # Both only describe the recipe, and take longer than the lowering.
    with mock.patch.multiple("jaxunlearn.sisa.stages.Members", probe=lambda *_: {}, fingerprint=lambda *_: "step"):
        text = lowered_stack(platform, "_advance_repeatably", lambda: ju.sisa.fit(recipe, data, shards=2))
    assert "stablehlo.scatter" not in text, "scatter"


def recipe_of(build=plain_mlp, **options):
    return ju.Recipe(build, SGD, epochs=1, batch_size=4, **options)


@cache
def network(name):
    """With weights of zero, since drawing them would compile a program for each shape."""
    shapes = jax.eval_shape(lambda: NETS[name][0](key=jax.random.key(0)))
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


@pytest.mark.parametrize("name", NETS)
def test_the_shards_of_an_ensemble(platform, name):
    check_shards(platform, recipe_of(lambda key: network(name)), NETS[name][1])


def test_a_training_step(platform):
    lowered(platform, *caught(loop, "_advance", lambda: ju.train(recipe_of(lambda key: network("cnn")), IMAGES)))


def test_only_one_stacked_program_has_the_deterministic_flags():
    _, arguments = caught(stacked, "_advance_freely", lambda: ju.federated.train(recipe_of(), FLAT, rounds=1))
    free, repeatable = (each.lower(*arguments) for each in (stacked._advance_freely, stacked._advance_repeatably))
    assert not free._lowering._compiler_options_kvs
    assert dict(repeatable._lowering._compiler_options_kvs)["xla_gpu_deterministic_ops"]


def test_clients_and_references_do_without_the_deterministic_flags(platform):
    recipe, request = recipe_of(), ju.Request.rows([0])
    lowered_stack(platform, "_advance_freely", lambda: ju.federated.train(recipe, FLAT, rounds=1))
    lowered_stack(platform, "_advance_freely", lambda: ju.audit.references(recipe, FLAT, request, count=2))


@pytest.mark.parametrize(
    ("method", "module", "name"),
    [
        *(
            (kind(epochs=1, optimizer=SGD), loop, "_advance")
            for kind in (ju.deep.Finetune, ju.deep.GradientAscent, ju.deep.NegGradPlus, ju.deep.SalUn, ju.deep.Scrub)
        ),
        (ju.deep.Dampening(alpha=2.0), gradients, "_add_squares"),
        (ju.deep.FirstOrder(1e-3), gradients, "_add_gradient"),
        (ju.deep.SecondOrder(damping=1.0, steps=1), sampled_curvature, "_linearised"),
        (ju.deep.SecondOrder(damping=1.0, steps=1), sampled_curvature, "_add_product"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, ju.Method) else "",
)
def test_a_deep_method(platform, method, module, name):
    model = plain_mlp(jax.random.key(0))
    lowered(platform, *caught(module, name, lambda: ju.unlearn(model, FLAT, ju.Request.classes([0]), method)))


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    return ju.lm.load(write_model(tmp_path_factory.mktemp("lm"), ["local"], context=32))


def test_a_language_model(platform, language_model):
    model = language_model
    # What a model writes, it has memorised, so forgetting that takes a step.
    written = [1, *model.generate(np.array([[1]]), max_new_tokens=15, plain=True)[0].tolist()]
    data = ju.lm.dataset(model, [written, list(range(16))])
    method, unseen = ju.lm.GradDiff(thresholds=(0.0, 0.0)), ju.lm.dataset(model, ["A ship came in."], ids=[9])
    request = ju.Request.rows([0])
    lowered(platform, *caught(texts, "_token_scores", lambda: ju.lm.perplexity(model, data)))
    lowered(platform, *caught(loop, "_advance", lambda: ju.unlearn(model, data, request, method, validation=unseen)))


def check_generation(platform, model):
    # A GPU waits for the host at each turn of a loop whose length it does not know. One is needed, to stop early.
    function, arguments = caught(generation, "_generate", lambda: model.generate("A", max_new_tokens=4))
    lowered(platform, function, arguments)
    program = str(function.trace(*arguments).jaxpr)
    assert (program.count("while["), program.count("scan[")) == (1, 1), "loop"


def test_generation(platform, language_model):
    check_generation(platform, language_model)
    lowered(platform, *caught(extraction, "_decode", lambda: extraction.overlaps(language_model, np.arange(8), 2)))


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_the_linear_kernels_on_a_gpu(form):
    with pretending("gpu"):
        data = ju.Dataset(form(FLAT.x), Y)
        function, (form, block, targets, weights, theta, total) = caught(
            kernels, "add_gradient", lambda: ju.linear.fit(data, l2=1.0)
        )
        curvature = np.zeros((len(weights), len(theta)))
        with jax.enable_x64(True):
            assert "xf64>" in lowered("cuda", function, (form, block, targets, weights, theta, total))
            lowered("cuda", kernels.add_product, (form, block, curvature, weights, theta, theta))
            with pytest.raises(AssertionError, match="float64"):
                lowered("tpu", function, (form, block, targets, weights, theta, total))


def test_a_host_callback_is_noticed(platform):
    def on_host(key, x):
        return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    with pytest.raises((ValueError, NotImplementedError), match=r"backend cpu is different|callback"):
        lowered(platform, *caught(loop, "_advance", lambda: ju.train(recipe_of(augment=on_host), FLAT)))


def test_a_collective_is_noticed(platform):
    def mixed(*arguments, steps=stacked.take_steps):
        carry = steps(*arguments)
        return carry._replace(params=jax.lax.pmean(carry.params, "models"))

    # A new function makes a new program.
    recipe = recipe_of(augment=lambda key, x: x)
    with mock.patch.object(stacked, "take_steps", mixed), pytest.raises(AssertionError, match="collective"):
        check_shards(platform, recipe)


@pytest.mark.parametrize("name", ["mlp", "lstm"])
def test_a_scatter_is_noticed(name):
    # The CPU's branches gather: the first in its loss, and the second, with a loss that does not, in its embedding.
    model = network(name)
    model = model if name == "mlp" else model.replace(loss=lambda outputs, y: jnp.square(outputs).sum(1))
    with pytest.raises(AssertionError, match="scatter"):
        check_shards("cuda", recipe_of(lambda key: model), NETS[name][1])


def test_a_loop_over_the_cache_is_noticed(language_model):
    with pytest.raises(AssertionError, match="loop"):
        check_generation("cuda", language_model)
