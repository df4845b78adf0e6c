"""Sharded weights against the same weights on one device. test_sharded.py runs this on four virtual devices.

With COORDINATOR set, it is one of two processes that have two devices each.
"""

import os
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

import jaxunlearn as ju
from jaxunlearn.audit.attacks.probe import features
from jaxunlearn.audit.verdict.distances import weight_distance
from jaxunlearn.checkpoint import split_arrays
from jaxunlearn.core import shards
from jaxunlearn.core.models.on_mesh import placed
from jaxunlearn.deep import sampled_curvature
from jaxunlearn.federated.model import as_federated
from jaxunlearn.training.loop import Descent
from jaxunlearn.training.recipe import MeanLoss
from tests.backends import pretending
from tests.sharding.watching import DUMPS, most_copies, never_whole

if address := os.environ.get("COORDINATOR"):
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, int(os.environ["PROCESS"]), **options)
# A program from the cache would not be written out for `never_whole`.
jax.config.update("jax_enable_compilation_cache", False)

alone = pytest.mark.skipif(bool(address), reason="one process is enough")
together = pytest.mark.skipif(not address, reason="needs two processes")

# Transposed, so that with two processes each has half of every sharded leaf.
DEVICES = np.array(jax.devices()).reshape(2, 2).T
AUTO = Mesh(DEVICES, ("data", "model"))
EXPLICIT = Mesh(DEVICES, ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)
LINE = jax.make_mesh((4,), ("all",))
FOLDER = Path(os.environ["FOLDER"])

# No array of activations has as many values as one of the matrices.
SHAPES = {"first": (52, 172), "bias": (172,), "second": (172, 116), "head": (116, 6)}
SPECS = {"first": P(None, "model"), "bias": P(), "second": P("model", None), "head": P("model", None)}
MATRICES = [shape for shape in SHAPES.values() if len(shape) == 2]

RNG = np.random.default_rng(0)
Y = np.arange(901) % 6
X = (RNG.normal(size=(6, 52))[Y] + RNG.normal(size=(901, 52))).astype(np.float32)
X[Y != 0, 3] = 0  # so that a row of "first" is the forgotten class's alone, and is drawn afresh
DATA, UNSEEN, REQUEST = ju.Dataset(X[:601], Y[:601]), ju.Dataset(X[601:], Y[601:]), ju.Request.classes([0])
ADAM = optax.adam(2e-3)


def network(params, x):
    return jnp.tanh(jnp.tanh(x @ params["first"] + params["bias"]) @ params["second"]) @ params["head"]


def drawn(key):
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    return {name: (rng.normal(size=shape) / shape[0] ** 0.5).astype(np.float32) for name, shape in SHAPES.items()}


def sharded(params, mesh, specs=SPECS):
    return {name: shards.put(np.asarray(leaf), NamedSharding(mesh, specs[name])) for name, leaf in params.items()}


def recipe(mesh=None, **settings):
    def build(key):
        return ju.Model.from_fn(network, drawn(key) if mesh is None else sharded(drawn(key), mesh))

    return ju.Recipe(build, **{"optimizer": ADAM, "epochs": 3, "batch_size": 75} | settings)


@cache
def plain():
    return ju.train(recipe(), DATA)


def on(mesh):
    return plain().replace(params=sharded(plain().params, mesh))


def assert_close(ours, theirs, like, atol=1e-4):
    """Each leaf has the sharding of that of `like`, and each shard the values that one device got."""
    for leaf, whole, old in zip(*map(jax.tree.leaves, (ours, theirs, like)), strict=True):
        assert leaf.sharding == old.sharding
        for shard in leaf.addressable_shards:
            np.testing.assert_allclose(shard.data, np.asarray(whole)[shard.index], atol=atol, rtol=0)


@alone
def test_the_watch_catches_each_way_of_gathering():
    leaf, kept = on(AUTO).params["second"], []
    everywhere = NamedSharding(AUTO, P())
    for gather, message in (
        (lambda: jax.jit(lambda w: jax.lax.with_sharding_constraint(w, everywhere).std())(leaf), "has an array"),
        (lambda: np.asarray(leaf), "the host got"),
        (lambda: kept.append(jax.device_put(np.zeros(leaf.shape, np.float32))), "a device holds"),
    ):
        with pytest.raises(AssertionError, match=message), never_whole(*MATRICES):
            gather()


def test_training_matches_one_device_and_resumes():
    expected, like = plain(), on(EXPLICIT)
    with never_whole(*MATRICES):
        trained = ju.train(recipe(EXPLICIT), DATA, checkpoints=FOLDER / "run")
        resumed = ju.train(recipe(EXPLICIT), DATA, checkpoints=FOLDER / "run")
    assert_close(trained, expected, like)
    assert_close(resumed, expected, like)
    assert trained.forward == expected.forward


@pytest.mark.parametrize(
    ("method", "atol", "least_change"),
    [
        (None, 1e-5, 1e-2),
        (ju.deep.SecondOrder(damping=1.0), 1e-6, 1e-4),
        # Its rough solve magnifies rounding: a change of one bit in each weight moves the result by 1e-4.
        pytest.param(ju.deep.SecondOrder(), 1e-3, 5e-3, marks=alone),
    ],
    ids=["default", "second order", "second order with a search"],
)
def test_a_request_matches_one_device(method, atol, least_change):
    forget, model = partial(ju.unlearn, data=DATA, request=REQUEST, validation=UNSEEN, throw=False), on(EXPLICIT)
    expected = forget(plain(), method=method)
    with never_whole(*MATRICES), jax.set_mesh(EXPLICIT):
        result = forget(model, method=method)
    assert_close(result.model, expected.model, model, atol)
    assert np.abs(expected.model.params["second"] - plain().params["second"]).max() > least_change
    assert (result.status, result.model.guarantee) == (expected.status, expected.guarantee)
    assert result.diagnostics["redrawn"] == {"first": 172}
    assert method or (result.status, result.diagnostics["new_output_weights"]) == ("ok", True)
    np.testing.assert_allclose(result.model.logits(UNSEEN), expected.model.logits(UNSEEN), atol=100 * atol)


@pytest.mark.parametrize("known", [True, False], ids=["recipe", "none"])
def test_a_restart_stays_sharded_and_is_accurate(known):
    method, rows = ju.deep.Restart(recipe(EXPLICIT, epochs=80) if known else None), ju.Request.rows([1, 2, 3])
    model = on(EXPLICIT).replace(trained_by=None)
    with never_whole(*MATRICES), jax.set_mesh(EXPLICIT):
        result = ju.unlearn(model, DATA, rows, method, validation=UNSEEN)
    assert (result.status, result.guarantee.kind) == ("ok", "exact" if known else "empirical")
    assert [leaf.sharding for leaf in jax.tree.leaves(result.model)] == [w.sharding for w in jax.tree.leaves(model)]
    assert (result.model.predict(UNSEEN) == UNSEEN.y).mean() > 0.98


@alone
def test_no_more_copies_are_kept_than_the_manual_counts():
    """Without the gradient and the other values inside a compiled program, which the manual adds."""
    model, shape = on(AUTO), SHAPES["second"]
    forget = partial(ju.unlearn, model, DATA, REQUEST, validation=UNSEEN, throw=False)
    assert most_copies(shape, lambda: ju.train(recipe(AUTO), DATA)) == 4
    assert most_copies(shape, forget) == 3
    # A search that never meets its target takes every round.
    assert 4 <= most_copies(shape, lambda: forget(ju.deep.Finetune(max_steps=300))) <= 12
    with mock.patch.object(sampled_curvature, "_MOST_BYTES", 0):
        assert most_copies(shape, lambda: forget(ju.deep.SecondOrder(damping=1.0))) == 9


def product(params, x):
    return x @ params


def spelt_out(params, x):
    return jnp.dot(x, params, out_sharding=P("data", "model"))


@alone
@pytest.mark.parametrize(
    ("function", "mesh", "spec", "how"),
    [
        (product, LINE, P("all"), "argument"),
        (product, LINE, P("all"), "neither"),
        (product, LINE, P("all"), "context"),
        (product, AUTO, P("data", "model"), "named axis"),
        (spelt_out, EXPLICIT, P(None, "model"), "context"),
    ],
)
def test_one_matrix_comes_back_sharded(function, mesh, spec, how):
    weights, method = np.cos(np.arange(52 * 6, dtype=np.float32)).reshape(52, 6), ju.deep.Finetune(epochs=1)
    model = ju.Model.from_fn(function, jax.device_put(weights, NamedSharding(mesh, spec)))
    options = {"argument": {"mesh": mesh}, "named axis": {"batch_axis": "data"}}.get(how, {})
    expected = ju.unlearn(ju.Model.from_fn(product, weights), DATA, ju.Request.rows([1]), method, throw=False)
    with never_whole((52, 6)), jax.set_mesh(mesh) if how == "context" else nullcontext():
        result = ju.unlearn(model, DATA, ju.Request.rows([1]), method, throw=False, **options)
    assert_close(result.model, expected.model, model)
    with jax.set_mesh(mesh) if how == "context" else nullcontext():
        np.testing.assert_allclose(jax.jit(ju.Model.logits)(model, X[:8]), X[:8] @ weights, atol=1e-4)


def test_weights_on_one_device_come_back_there_and_batches_are_split():
    before = set(DUMPS.glob("*_advance*after_optimizations.txt"))
    trained = ju.train(recipe(), DATA, mesh=EXPLICIT, batch_axis="data")
    assert_close(trained, plain(), plain())
    (program,) = set(DUMPS.glob("*_advance*after_optimizations.txt")) - before
    assert "f32[38,116]" in program.read_text()
    assert "f32[75,116]" not in program.read_text()


@alone
def test_an_optimizer_keeps_its_state_with_the_weights_or_is_refused():
    with placed(on(AUTO)) as model:
        state = Descent(MeanLoss(), optax.chain(ADAM, optax.scale_by_lbfgs(3))).start(model).optimizer_state
        with pytest.raises(ju.UnsupportedError, match="every device would hold them all"):
            Descent(MeanLoss(), optax.flatten(ADAM)).start(model)
    assert state[0][0].nu["first"].addressable_data(0).shape == (52, 86)
    assert state[1].diff_params_memory["second"].addressable_data(0).shape == (3, 86, 116)


@alone
@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_the_curvature_kernels_match_a_dense_solve(mesh):
    x, b = X[:20].astype(np.float64), np.cos(np.arange(52 * 172, dtype=np.float32)).reshape(52, 172)
    # A sharding that the gradient would not get by itself, where the axes allow one.
    b = jax.device_put(whole := b, NamedSharding(mesh, P("model") if mesh is AUTO else P(None, "model")))
    matrix = x.T @ x / 20

    def loss(params, x):
        return ((x @ params) ** 2).sum() / 40

    def times(vector):
        return ju.curvature.hvp(loss, b, vector, X[:20])

    with never_whole(b.shape), jax.set_mesh(mesh):
        once = times(b)
        solved = ju.curvature.cg(times, b, damping=5.0)
        series = jax.jit(lambda b: ju.curvature.lissa(lambda v: ju.curvature.hvp(loss, b, v, X[:20]), b, damping=5.0))(
            b
        )
    assert_close(once, matrix @ whole, b, atol=1e-4)
    for solution in (solved, series):
        assert solution.value.sharding.is_equivalent_to(b.sharding, 2)
        np.testing.assert_allclose(solution.value, np.linalg.solve(matrix + 5 * np.eye(52), whole), atol=1e-4)
    with pytest.raises(ju.UnsupportedError, match="hvp"):
        ju.curvature.dense_hessian(loss, b, x)


@alone
def test_an_audit_matches_one_device():
    def audited(model, recipe):
        references = ju.audit.references(recipe, DATA, REQUEST, count=2, together=1)
        retrained = ju.unlearn(model, DATA, REQUEST, ju.Retrain(recipe))
        return references, ju.audit.evaluate(model, retrained, DATA, REQUEST, holdout=UNSEEN, references=references)

    (theirs, expected), model = audited(plain(), recipe()), on(EXPLICIT)
    with never_whole(*MATRICES):
        ours, report = audited(model, recipe(EXPLICIT))
    assert_close(ours[1], theirs[1], model)
    assert (report.verdict, report.not_computed) == (expected.verdict, expected.not_computed)
    assert {"feature_change", "probe_accuracy", "relearn_steps", "inversion_similarity"} <= report.internals.keys()
    for figures, wanted in ((report.internals, expected.internals), (report.distances, expected.distances)):
        for name, figure in wanted.items():
            assert figures[name].unlearned == pytest.approx(figure.unlearned, rel=1e-2, abs=1e-4), name


def test_a_models_hash_does_not_depend_on_its_sharding():
    model = ju.Model.from_fn(network, drawn(jax.random.key(0)))
    expected = ju.audit.model_hash(model)
    for mesh in (AUTO, EXPLICIT):
        split = model.replace(params=sharded(model.params, mesh))
        with never_whole(*MATRICES):
            assert ju.audit.model_hash(split) == expected


@together
def test_the_audit_looks_inside_weights_that_no_process_has():
    def figures(model):
        relearnt = ju.audit.relearn_time(model, DATA, UNSEEN, 1.0, max_steps=1)
        distance = weight_distance([model, model, jax.tree.map(lambda leaf: 2 * leaf, model)]).unlearned
        found = ju.audit.invert(model, DATA, 0, steps=2).image, features(model, UNSEEN), relearnt.curve, distance
        return np.concatenate(found, axis=None)

    expected, model = figures(plain()), on(EXPLICIT)
    with never_whole(*MATRICES):
        np.testing.assert_allclose(figures(model), expected, atol=1e-4)


@alone
def test_influence_matches_one_device():
    expected, model = ju.influence(plain(), DATA, UNSEEN).scores, on(EXPLICIT)
    with never_whole(*MATRICES):
        scores = ju.influence(model, DATA, UNSEEN).scores
    np.testing.assert_allclose(scores, expected, atol=0.01 * np.abs(expected).max())  # its solve stops at 2 %


def test_a_guarantee_survives_a_save_onto_any_mesh_but_not_an_edit():
    expected, model = ju.unlearn(plain(), DATA, REQUEST, ju.Retrain(recipe())), on(EXPLICIT)
    specs = {name: P("all") for name in SHAPES}
    other = model.replace(params=sharded(plain().params, LINE, specs))
    with never_whole(*MATRICES):
        # This recipe knows nothing of the mesh.
        result = ju.unlearn(model, DATA, REQUEST, ju.Retrain(recipe()))
        ju.save(result.model, FOLDER / "saved")
        loaded = [ju.load(FOLDER / "saved", like=like) for like in (model, other)]
    loaded.append(ju.load(FOLDER / "saved", like=plain()))
    for each, like in zip(loaded, (model, other, plain()), strict=True):
        assert_close(each, expected.model, like)
        assert each.guarantee == expected.guarantee
        assert (each.guarantee.kind, each.guarantee.rests_on) == ("exact", None)

    # In the last shard, which the first process does not hold.
    edit = sharded({"head": np.arange(116 * 6, dtype=np.float32).reshape(116, 6) // 695}, EXPLICIT)["head"]
    edited = result.model.replace(params=result.model.params | {"head": result.model.params["head"] + edit})
    assert edited.guarantee is None
    ju.save(edited, FOLDER / "saved")
    assert ju.load(FOLDER / "saved", like=model).guarantee.kind == "empirical"


def test_a_retrain_from_old_or_fixed_shards_is_seen():
    model, fixed = on(EXPLICIT), sharded(drawn(jax.random.key(9)), EXPLICIT)

    def starting_from(params):
        return ju.Retrain(ju.Recipe(lambda key: ju.Model.from_fn(network, params(key)), ADAM, epochs=1, batch_size=75))

    def with_second(source):
        return starting_from(lambda key: sharded(drawn(key), EXPLICIT) | {"second": source["second"]})

    with pytest.raises(ju.InputError, match="starts from the weights"):
        ju.unlearn(model, DATA, REQUEST, with_second(model.params))
    assert ju.unlearn(model, DATA, REQUEST, with_second(fixed)).guarantee.rests_on == "trainer"


@alone
def test_narrow_weights_and_keys_load_in_either_direction():
    values = np.arange(96).reshape(8, 12).astype(jnp.bfloat16)
    whole = ju.Model.from_fn(product, jnp.asarray(values), state=jax.random.split(jax.random.key(0), 4))
    split = jax.device_put(whole, NamedSharding(LINE, P("all")))
    abstract = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding), split)
    for saved, like in ((whole, split), (split, whole), (split, abstract)):
        ju.save(saved, FOLDER / "narrow")
        loaded = ju.load(FOLDER / "narrow", like=like)
        assert (loaded.params.sharding, loaded.state.sharding) == (like.params.sharding, like.state.sharding)
        assert loaded.params.dtype == values.dtype
        np.testing.assert_array_equal(loaded.params, values)
        np.testing.assert_array_equal(jax.random.key_data(loaded.state), jax.random.key_data(whole.state))


@alone
@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("spec", [P(None, "data", "model"), P("model"), P(None, None, ("model", "data"))])
def test_blocks_are_small_and_come_in_order(monkeypatch, backend, spec):
    monkeypatch.setattr(shards, "BLOCK_VALUES", 20)
    values = np.random.default_rng(0).normal(size=(2, 6, 8)).astype(np.float32)
    leaf = jax.device_put(values, NamedSharding(AUTO, spec))
    with pretending(backend):
        blocks = list(shards.blocks(leaf))
    assert max(block.size for block in blocks) <= 20
    np.testing.assert_array_equal(np.concatenate(blocks, axis=None), values.ravel())
    np.testing.assert_array_equal(shards.filled(leaf, np.random.default_rng(0).standard_normal), values)
    ju.save(model := ju.Model.from_fn(product, leaf), FOLDER / "chunks")
    np.testing.assert_array_equal(ju.load(FOLDER / "chunks", like=model).params, values)


@alone
def test_what_does_not_fit_or_would_gather_is_refused():
    model = on(AUTO)
    for options, message in (
        ({"mesh": LINE}, r"params/first is sharded as P.*'model'.* but the mesh in use is \{'all': 4\}"),
        ({"mesh": Mesh(DEVICES[:1], ("data", "model"))}, "Use the weights' own mesh"),
        ({"batch_axis": "rows"}, "'data', 'model', not 'rows'"),
    ):
        with pytest.raises(ju.InputError, match=message):
            ju.unlearn(model, DATA, REQUEST, **options)
        with pytest.raises(ju.InputError, match=message):
            ju.train(recipe(AUTO), DATA, **options)
    astray = jax.device_put(np.asarray(model.params["head"]), NamedSharding(LINE, P("all")))
    with pytest.raises(ju.InputError, match="params/head is sharded as"):
        ju.unlearn(model.replace(params=model.params | {"head": astray}), DATA, REQUEST)
    with pytest.raises(ju.InputError, match="there is no mesh"):
        ju.train(recipe(), DATA, batch_axis="data")
    for name in ("Dampening", "FisherNoise", "PerturbRepair", "SalUn", "SvdProjection"):
        with pytest.raises(ju.UnsupportedError, match=f"{name} would have to gather.*NegGradPlus"):
            ju.unlearn(model, DATA, REQUEST, getattr(ju.deep, name)())
    for trainer in (recipe(AUTO), lambda data, seed: ju.train(recipe(AUTO), data, seed=seed)):
        with pytest.raises(ju.UnsupportedError, match="would have to gather"):
            ju.sisa.fit(trainer, DATA, shards=2)
    with pytest.raises(ju.UnsupportedError, match="would have to gather"):
        as_federated(model)


@together
def test_processes_with_other_rows_are_refused():
    own = DATA[jax.process_index() :: 2][:300]
    with pytest.raises(ju.InputError, match="Make the same call in each"):
        ju.train(recipe(AUTO), own)


@together
def test_a_save_fails_in_all_processes_and_keeps_the_old_checkpoint(monkeypatch):
    model = on(AUTO)
    ju.save(model, FOLDER / "kept")

    def full(place, array):
        raise ju.StorageError("No space left")

    for fault, message in ((full, "No space left"), (lambda place, array: None, "1 of its 2 chunks")):
        with monkeypatch.context() as patch:
            if jax.process_index() == 1:
                patch.setattr(split_arrays, "write_own", fault)
            with pytest.raises(ju.StorageError, match=message):
                ju.save(jax.tree.map(jnp.negative, model), FOLDER / "kept")
        assert_close(ju.load(FOLDER / "kept", like=model), plain(), model, atol=0)
    with pytest.raises(ju.StorageError, match="not a jaxunlearn checkpoint"):
        ju.save(model, FOLDER)
