"""A trainer function in place of a recipe."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import jaxunlearn as ju
from jaxunlearn.sisa import verification
from tests.networks import Cnn, bits, images
from tests.sisa.recipes import PEOPLE, RECIPE, drawn_request, same, shuffled, table

ONE = ju.Request.rows([0])


def _linear(weights, x):
    return x @ weights


def descended(data, seed, rate=0.1):
    """In NumPy, to compile nothing. Its bits follow the seed, and every row's values and place in the order."""
    weights = np.random.default_rng(seed).normal(size=(36, 4)).astype(np.float32) / 6
    for row, label in zip(data.x, data.y, strict=True):
        weights -= np.float32(rate / 10) * np.outer(row, row @ weights - np.eye(4, dtype=np.float32)[label])
    return weights


def trainer(data, seed):
    return ju.Model.from_fn(_linear, descended(data, seed))


def fit(data, function=trainer, **options):
    return ju.sisa.fit(function, data, **{"shards": 4} | options)


def spied(calls, function=trainer):
    def spy(data, seed):
        calls.append((data.ids.tolist(), seed))
        return function(data, seed)

    return spy


def files(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


@settings(max_examples=12)
@given(st.data(), st.booleans())
def test_any_requests_give_a_fresh_fit_and_pass_only_the_remaining_rows_of_their_shards(draws, people):
    data, calls, fresh = table(subjects=PEOPLE if people else None), [], []
    ensemble = fit(data, spied(calls))
    for _ in range(draws.draw(st.integers(1, 4))):
        request = drawn_request(data, draws.draw)
        touched = set(ensemble.placement(request.resolve(data).forget)[0].tolist())
        calls.clear()
        result = ju.unlearn(ensemble, data, request, seed=draws.draw(st.integers(0, 9)))
        ensemble, data = result.model, result.data
        rows = [sorted(data.ids[ensemble.placement(data)[0] == shard]) for shard in sorted(touched)]
        assert [sorted(ids) for ids, _ in calls] == [ids for ids in rows if ids]
    assert (result.status, result.guarantee) == ("ok", ju.Guarantee("exact", tolerance=0, rests_on="trainer"))
    assert same(ensemble, fit(shuffled(data), spied(fresh)))
    assert all(call in fresh for call in calls)


def test_each_member_is_what_the_trainer_returned_and_an_empty_shard_has_no_say():
    data, calls = table(), []
    ensemble = fit(data, spied(calls))
    assert (len(calls), len({seed for _, seed in calls})) == (4 + 3, 4)
    for ids, seed in calls:
        assert bits(ensemble.member(ensemble.placement(data[ids])[0][0])) == bits(descended(data[ids], seed))
    result = ju.unlearn(ensemble, data, ju.Request.rows(data.ids[ensemble.placement(data)[0] == 1]))
    assert (len(calls), result.diagnostics["stages"], result.model.params[1].any()) == (4 + 3, 0, False)
    assert same(result.model, fit(result.data))
    each = [ensemble.member(shard).probabilities(data) for shard in (0, 2, 3)]
    assert_allclose(jax.jit(ju.Model.probabilities)(result.model, data.x), np.mean(each, axis=0), atol=1e-6)
    assert not same(ensemble, fit(data, seed=1))


def test_a_flax_loop_goes_on_after_loading_and_equals_a_fresh_fit(tmp_path):
    @nnx.jit
    def step(network, optimizer, x, y):
        loss = lambda network: optax.softmax_cross_entropy_with_integer_labels(network(x), y).mean()  # noqa: E731
        optimizer.update(network, nnx.grad(loss)(network))

    def own_loop(data, seed):
        network = Cnn(jax.random.key(seed))
        optimizer = nnx.Optimizer(network, adam, wrt=nnx.Param)
        for batch in np.random.default_rng(seed).integers(len(data), size=(3, 16)):
            step(network, optimizer, data.x[batch], data.y[batch])
        return ju.Model.from_nnx(network)

    adam, data = optax.adam(1e-2), ju.Dataset(*images(103), subjects=PEOPLE)
    ensemble = fit(data, own_loop, shards=2, checkpoints=tmp_path)
    for request in (ONE, ju.Request.subjects(["p3"]), ju.Request.corrections([9], x=data.x[[9]] + 1, y=[0])):
        loaded = ju.load(tmp_path, recipe=own_loop)
        assert same(loaded, ensemble)
        result = ju.unlearn(loaded, data, request)
        ensemble, data = result.model, result.data
    assert result.guarantee.tolerance == 0
    assert same(ensemble, fit(shuffled(data), own_loop, shards=2))
    assert_allclose(ensemble.member(1).to_nnx()(data.x), ensemble.member(1).logits(data), atol=1e-5)


def test_a_trial_leaves_the_folder_and_a_retrain_replaces_it(tmp_path):
    ensemble = fit(data := table(), checkpoints=tmp_path)
    before = files(tmp_path)
    trial = ju.unlearn(ensemble, data, ONE, ju.sisa.Replay(commit=False))
    assert files(tmp_path) == before
    ju.sisa.commit(trial.model)
    assert same(ju.load(tmp_path, like=ensemble), fit(trial.data))
    assert len(list(tmp_path.glob("arrays-*"))) == 1
    with pytest.raises(ju.StorageError, match="committed to since"):
        ju.unlearn(ensemble, data, ju.Request.rows([1]))
    retrain = ju.Retrain(lambda rows, seed: fit(rows, shards=2, seed=seed))
    result = ju.unlearn(trial.model, trial.data, ju.Request.rows([1]), retrain)
    assert same(ju.load(tmp_path, recipe=trainer), fit(result.data, shards=2))


def test_a_trainer_that_raises_changes_nothing(tmp_path):
    def failing(data, seed):
        if left and left.pop():
            raise MemoryError("out of memory")
        return trainer(data, seed)

    left, data, request = [], table(), ju.Request.rows(range(20))
    ensemble = fit(data, failing, checkpoints=tmp_path / "run")
    before, weights = files(tmp_path), bits(ensemble)
    attempts = [
        lambda: ju.unlearn(ensemble, data, request),
        lambda: fit(data, failing, seed=1, checkpoints=tmp_path / "run"),
        lambda: fit(data, failing, checkpoints=tmp_path / "new"),
    ]
    for attempt in attempts:
        left[:] = [True, False, False, False]
        with pytest.raises(ju.InputError, match=r"failed on shard \d \(\d+ rows.*MemoryError: out of memory") as caught:
            attempt()
        assert isinstance(caught.value.__cause__, MemoryError)
        assert (files(tmp_path), bits(ensemble), (tmp_path / "new").exists()) == (before, weights, False)
    assert same(ju.unlearn(ensemble, data, request).model, fit(data[20:]))


def _warm(last):
    def warm(data, seed):
        last[...] = last / 2 + descended(data, seed)
        return ju.Model.from_fn(_linear, last)

    return warm


def _scaled_by_a_global(scale):
    def forward(weights, x):
        return x / scale[0] @ weights

    def scaled(data, seed):
        scale[0] = float(data.x.std())
        return ju.Model.from_fn(forward, descended(data, seed))

    return scaled


def _closing_over_a_mean(data, seed):
    mean = data.x.mean(axis=0, keepdims=True)
    return ju.Model.from_fn(lambda weights, x: (x - mean) @ weights, descended(data, seed))


def _with_its_own_loss(data, seed):
    share = float(data.y.mean())
    loss = lambda outputs, y: share * optax.softmax_cross_entropy_with_integer_labels(outputs, y)  # noqa: E731
    return ju.Model.from_fn(_linear, descended(data, seed), loss=loss)


ALL = table()
UNSOUND = {
    "unseeded": (lambda data, seed: trainer(data, None), "two different models"),
    "goes on from its last call": (_warm(np.zeros((36, 4), np.float32)), "two different models"),
    "closes over the data": (lambda data, seed: trainer(ALL, seed), "does not learn from them"),
    "looks rows up by id": (lambda data, seed: trainer(ALL[data.ids], seed), "does not learn from them"),
    "looks only inputs up by id": (
        lambda data, seed: trainer(ju.Dataset(ALL.x[data.ids], data.y), seed),
        "does not learn from them",
    ),
    "fine-tunes a model of all rows": (
        lambda data, seed: trainer(ALL, 0).trained_on(ALL).replace(params=descended(data, seed)),
        "trained on all 103 rows",
    ),
    "closes over a mean": (_closing_over_a_mean, "another forward pass"),
    "sets a global": (_scaled_by_a_global([1.0]), "another forward pass"),
    "weighs its loss": (_with_its_own_loss, "another forward pass or loss"),
    "returns weights": (descended, "returned ndarray"),
    "returns a linear model": (lambda data, seed: ju.linear.fit(data, loss="squared"), "returned LinearModel"),
    "takes no seed": (lambda data: None, r"TypeError.*must take \(data, seed\)"),
}


@pytest.mark.parametrize("name", UNSOUND)
def test_an_unsound_trainer_is_refused(name):
    function, message = UNSOUND[name]
    for shards in (4,) if "all rows" in name else (1, 4):
        with pytest.raises(ju.InputError, match=message):
            fit(ALL, function, shards=shards)


def test_a_correction_of_what_the_trainer_takes_from_outside_is_refused(tmp_path):
    def outside_labels(data, seed):
        return trainer(ju.Dataset(data.x, ALL.y[data.ids]), seed)

    fit(ALL, outside_labels, checkpoints=tmp_path)
    ensemble, before = ju.load(tmp_path, recipe=outside_labels), files(tmp_path)
    relabel = ju.Request.corrections([1], y=(ALL.y[1:2] + 1) % 4)
    for request in (relabel, ju.Request.combine([relabel, ju.Request.rows(range(2, 40))])):
        with pytest.raises(ju.UnsupportedError, match="changes 'y', which the trainer does not read"):
            ju.unlearn(ensemble, ALL, request)
    assert files(tmp_path) == before
    result = ju.unlearn(ensemble, ALL, ju.Request.combine([ONE, ju.Request.corrections([1], x=ALL.x[2:3])]))
    np.testing.assert_array_equal(result.model.logits(ALL), fit(result.data).logits(ALL))


def test_other_shapes_and_weights_that_are_not_finite_are_refused():
    def sized_by_its_labels(data, seed):
        return ju.Model.from_fn(_linear, descended(data, seed)[:, : data.y.max() + 1])

    ensemble = fit(ALL, sized_by_its_labels)
    with pytest.raises(ju.InputError, match=r"params is float32 of shape \(36, 3\), not float32 of shape \(36, 4\)"):
        ju.unlearn(ensemble, ALL, ju.Request.classes([3]))
    with pytest.raises(ju.SolverError, match="not finite"):
        fit(ALL, lambda data, seed: ju.Model.from_fn(_linear, descended(data, seed) * np.nan))


def test_new_functions_at_each_call_and_a_shared_buffer_are_fine():
    def careless(data, seed):
        buffer[...] = descended(data, seed)
        return ju.Model.from_fn(lambda weights, x: x @ weights, buffer)

    buffer = np.zeros((36, 4), np.float32)
    ensemble = fit(ALL, careless)
    result = ju.unlearn(ensemble, ALL, ONE)
    assert same(result.model, fit(result.data))
    assert jax.tree.structure(result.model) == jax.tree.structure(ensemble)


def test_what_needs_our_loop_is_refused():
    mesh, calls = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("devices",)), []
    for name, value in {"slices": 2, "late": [0], "mesh": mesh}.items():
        with pytest.raises(ju.InputError, match=rf"{name}\S* needs a ju.Recipe"):
            fit(ALL, spied(calls), **{name: value})
    assert not calls
    with pytest.raises(ju.UnsupportedError, match="places its own work"):
        ju.unlearn(fit(ALL), ALL, ONE, mesh=mesh)
    with pytest.raises(ju.InputError, match="Recipe or a function"):
        fit(ALL, "adam")


def test_a_loaded_trainer_is_checked_without_the_rows_of_the_request(tmp_path, monkeypatch):
    def at(rate, forward=_linear):
        return lambda data, seed: ju.Model.from_fn(forward, descended(data, seed, rate))

    fit(ALL, checkpoints=tmp_path)
    before, calls, trial = files(tmp_path), [], ju.sisa.Replay(commit=False)
    with pytest.raises(ju.InputError, match="trains differently"):
        ju.unlearn(ju.load(tmp_path, recipe=at(0.11)), ALL, ONE)
    with pytest.raises(ju.InputError, match="another forward pass"):
        ju.unlearn(ju.load(tmp_path, recipe=at(0.1, lambda w, x: jnp.tanh(x @ w)), like=trainer(ALL, 0)), ALL, ONE)
    everywhere = ju.Request.rows(range(20))
    with pytest.raises(ju.InputError, match="two different models"):
        ju.unlearn(ju.load(tmp_path, recipe=lambda data, seed: trainer(data, None)), ALL, everywhere)
    assert files(tmp_path) == before

    first = ju.unlearn(ju.load(tmp_path, recipe=spied(calls), like=trainer(ALL, 0)), ALL, ONE, trial)
    ju.unlearn(first.model, first.data, ju.Request.rows([1]), trial)
    assert (len(calls), any(0 in ids for ids, _ in calls), first.guarantee.tolerance) == (3, False, 0)
    assert "round differently" in str(ju.unlearn(ju.load(tmp_path, recipe=at(0.100001)), ALL, ONE, trial).guarantee)
    monkeypatch.setattr(verification, "software", lambda: "a later release")
    assert "a later release" in ju.unlearn(ju.load(tmp_path, recipe=trainer), ALL, ONE).diagnostics["other_setup"]


def test_loading_says_which_code_it_needs(tmp_path):
    def choosy(data, seed):
        return trainer(data, seed) if data.x.min() < 0 else 1 / 0

    ju.save(ensemble := fit(ALL, choosy), tmp_path / "own")
    for given_code in ({}, {"recipe": RECIPE}):
        with pytest.raises(ju.StorageError, match="Pass recipe= that function"):
            ju.load(tmp_path / "own", **given_code)
    with pytest.raises(ju.StorageError, match=r"also pass like=.*ZeroDivisionError"):
        ju.load(tmp_path / "own", recipe=choosy)
    served = ju.load(tmp_path / "own", like=trainer(ALL, 0))
    assert same(served, ensemble)
    with pytest.raises(ju.UnsupportedError, match="can only predict"):
        ju.unlearn(served, ALL, ONE)
    ju.save(ensemble.member(0), tmp_path / "one")
    with pytest.raises(ju.InputError, match="Pass either like="):
        ju.load(tmp_path / "one", recipe=trainer)


@pytest.mark.parametrize("form", ["sparse", "tuple", "dict"])
def test_made_up_rows_have_the_form_of_the_real_ones(form, tmp_path):
    def forward(weights, x):
        return (x if form == "sparse" else x[0 if form == "tuple" else "a"]) @ weights

    def averaging(data, seed):
        forms.append((type(data.x), jax.tree.map(lambda part: (part.dtype, part.shape[1:]), (data.x, data.y))))
        first = data.x.toarray() if form == "sparse" else jax.tree.leaves(data.x)[0]
        return ju.Model.from_fn(forward, data.weights @ first, loss=lambda outputs, y: (outputs - y["size"]) ** 2)

    x, forms = (ALL.x.astype(np.float32), np.arange(103, dtype=np.int16)), []
    x = {"sparse": sparse.csr_matrix(x[0]), "tuple": x, "dict": dict(zip("ab", x, strict=True))}[form]
    ensemble = fit(ju.Dataset(x, {"size": ALL.y / 2}, weights=np.arange(103)), averaging, checkpoints=tmp_path)
    assert_allclose(ju.load(tmp_path, recipe=averaging).predict(x), ensemble.predict(x))
    assert forms[-1] == forms[0]
