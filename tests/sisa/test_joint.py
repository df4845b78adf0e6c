"""One exact head over every shard's features."""

import dataclasses
import itertools
import os
import pathlib
import shutil
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import log_softmax
from sklearn.datasets import load_digits
from sklearn.linear_model import Ridge

import jaxunlearn as ju
from jaxunlearn.checkpoint import storage
from jaxunlearn.core import limits
from jaxunlearn.sisa.ensemble import ensemble_of
from jaxunlearn.sisa.joint import sums, tiles
from jaxunlearn.sisa.joint.features import features
from tests.sisa.recipes import JOINT, PEOPLE, drawn_request, hidden, same, shuffled, table, two_layers
from tests.sisa.test_additions import drawn_addition, new_rows

DATA, ONE, TRIAL = table(), ju.Request.rows([0]), ju.sisa.Replay(commit=False)


def trainer(data, seed):
    """In NumPy, to compile nothing. Its hidden layer follows the seed, and every row and label."""
    random = np.random.default_rng(seed)
    first = random.normal(size=(36, 6)) / 6 + data.x.T @ np.eye(6)[data.y] / len(data)
    return ju.Model.from_fn(two_layers, jax.tree.map(np.float32, (first, random.normal(size=(6, 4)))))


def centred(weights, x):
    return two_layers(weights, x - x.mean(axis=0))


def fit(data, code=trainer, **options):
    return ju.sisa.fit(code, data, **{"shards": 3, "head": "joint"} | options)


def kept(ensemble):
    known = ensemble.lineage
    return {known.checkpoints.read_bytes(name).tobytes() for name in known.cache_names}


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def is_fresh(ensemble, data, *arguments, **options):
    fresh = fit(shuffled(data), *arguments, **options)
    return same(ensemble, fresh) and kept(ensemble) == kept(fresh)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_head_is_scikit_learns_ridge_on_the_hidden_layers(weighted, monkeypatch):
    monkeypatch.setattr(sums, "_CHUNK_ROWS", 16)
    weights = np.random.default_rng(0).uniform(0.5, 3, 103) if weighted else np.ones(103)
    ensemble = fit(data := table(weights=weights if weighted else None))

    def columns(x):
        for shard in range(3):
            first = np.asarray(ensemble.member(shard).params[0])
            own = hidden(first, data.x[ensemble.placement(data)[0] == shard])
            yield np.clip(254 * (hidden(first, x) - own.min(axis=0)) / np.ptp(own, axis=0) - 127, -127, 127)
        yield np.full((len(x), 1), 127)

    seen, new = np.rint(np.hstack([*columns(data.x)]), dtype=np.float64), data.x[::-1] * 0.8
    spread = np.trace(np.cov(seen.T, aweights=weights, ddof=0)) * weights.mean()
    oracle = Ridge(sums._L2 * spread, fit_intercept=False).fit(seen, np.eye(4)[data.y], sample_weight=weights)
    expected = log_softmax((2 + 3.3 * np.log(4)) * oracle.predict(np.hstack([*columns(new)])), axis=1)
    assert_allclose(ensemble.logits(new), expected, atol=3e-3)
    assert_allclose(jax.jit(ju.Model.logits)(ensemble, new), expected, atol=3e-3)


def test_it_wins_back_accuracy_from_the_vote():
    x, y = load_digits(return_X_y=True)
    data, test = (ju.Dataset(np.float32(x[part] / 16), y[part]) for part in (slice(1300), slice(1300, None)))
    recipe = ju.Recipe(lambda key: ju.nets.mlp([64, 24, 10], key=key), optax.adam(1e-2), epochs=3, batch_size=32)
    vote, joint = (np.mean(fit(data, recipe, shards=10, head=head).predict(test) == test.y) for head in (None, "joint"))
    assert joint > max(np.mean(ju.train(recipe, data).predict(test) == test.y) - 0.01, vote + 0.05)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("code", [JOINT, trainer], ids=["recipe", "loop"])
@settings(max_examples=4, derandomize=True)
@given(st.data(), st.booleans(), st.booleans())
def test_any_mix_of_requests_equals_a_fresh_fit(code, on_disk, draws, people, weighted):
    weights = np.arange(103) % 4 / 3 if weighted else None
    data, draw = table(subjects=PEOPLE if people else None, weights=weights), draws.draw
    options = {"shards": 5, "slices": 2 if code is JOINT else 1}
    with tempfile.TemporaryDirectory() as folder:
        ensemble = fit(data, code, checkpoints=folder if on_disk else None, **options)
        for make in draw(st.permutations([drawn_addition, drawn_request, lambda data, _: ONE.rows(data.ids[-1:])])):
            result = ju.unlearn(ensemble, data, make(data, draw))
            ensemble, data = ju.load(folder, recipe=code) if on_disk else result.model, result.data
            assert "damaged_features" not in result.diagnostics
        assert (result.status, result.guarantee.kind, result.guarantee.tolerance) == ("ok", "exact", 1e-6)
        assert is_fresh(ensemble, data, code, **options)


def test_a_request_computes_only_its_shards_row_and_column_of_tiles(monkeypatch):
    ensemble, calls, compute = fit(DATA, shards=5), [], tiles._features
    spy = lambda *arguments: calls.append(1) or compute(*arguments)  # noqa: E731
    spy.eval_shape = compute.eval_shape
    monkeypatch.setattr(tiles, "_features", spy)
    result = ju.unlearn(ensemble, DATA, ONE)
    assert (result.diagnostics["blocks"], len(calls)) == (1, 9 + 1)  # and once for its scales
    assert len(kept(result.model) - kept(ensemble)) == 9 + 1  # and the sums


@pytest.mark.parametrize("row", range(4))
def test_features_that_depend_on_their_neighbours_still_equal_a_fresh_fit(row, monkeypatch):
    monkeypatch.setattr(tiles, "CHUNK_ROWS", 4)

    def own(data, seed):
        return ju.Model.from_fn(centred, trainer(data, seed).params)

    for request in (ju.Request.rows([row]), ju.Request.corrections([row], x=DATA.x[[row]] + 1)):
        result = ju.unlearn(fit(DATA, own), DATA, request)
        assert is_fresh(result.model, result.data, own)


def test_shards_may_empty_and_fill_and_the_heaviest_row_may_go():
    data = table(weights=np.where(np.arange(103) == 0, 5.0, 1.0))
    alone = (shards := (ensemble := fit(data)).placement(data)[0]) == (shards[0] + 1) % 3
    result = ju.unlearn(ensemble, data, ju.Request.rows(data.ids[alone]))
    assert (result.diagnostics["blocks"], len(result.model.active)) == (1, 2)
    assert is_fresh(result.model, result.data)
    result = ju.unlearn(result.model, result.data, ju.Request.additions(data[alone]))
    assert is_fresh(result.model, data)
    result = ju.unlearn(result.model, result.data, ONE)
    assert result.diagnostics["blocks"] == 3
    assert is_fresh(result.model, ju.Dataset(data.x[1:], data.y[1:], ids=data.ids[1:]))


@pytest.mark.parametrize("trial", [False, True])
@pytest.mark.parametrize("fitted_there", [False, True])
def test_no_file_or_pickle_holds_a_trace_of_the_forgotten_row(fitted_there, trial, tmp_path):
    cloudpickle = pytest.importorskip("cloudpickle")
    ensemble = fit(DATA, JOINT, checkpoints=tmp_path if fitted_there else None)
    ju.save(ensemble, tmp_path)
    head, known = ensemble.state["head"], ensemble.lineage
    own = [(hidden(ensemble.params[0][at], DATA.x[0]) - head.centre[at]) * head.gain[at] for at in range(3)]
    traces = [np.rint(np.clip(each, -127, 127)).astype(np.int8).tobytes() for each in own]
    traces += [known.checkpoints.read_bytes(known.cache.sums)[-64:].tobytes(), known.cache.sums.encode()]
    traces += [name.encode() for name in known.cache.tiles[ensemble.placement(DATA)[0][0]]]

    def found(*contents):
        return [any(trace in content for content in contents) for trace in traces]

    assert all(found(*files(tmp_path).values()))
    assert fitted_there or all(found(cloudpickle.dumps(ensemble)))
    before, result = files(tmp_path), ju.unlearn(ensemble, DATA, ONE, TRIAL if trial else None)
    if trial:
        assert files(tmp_path) == before
        ju.sisa.commit(result.model)
    assert not any(found(cloudpickle.dumps(result.model), *files(tmp_path).values()))
    assert is_fresh(ju.load(tmp_path, recipe=JOINT), result.data, JOINT)


def test_killed_at_any_point_it_reopens_whole_and_the_request_finishes(tmp_path, monkeypatch):
    """A kill leaves the files as they are at that instant, so they are copied before changes to the disk."""
    old, snapshots, copying = fit(DATA, shards=2, checkpoints=(folder := tmp_path / "own")), [], []

    def watched(call, every):
        counter = itertools.count()

        def snapshot_first(*arguments, **options):
            if not copying and next(counter) % every == 0:
                copying.append(True)
                snapshots.append(shutil.copytree(folder, tmp_path / f"kill {len(snapshots)}"))
                copying.clear()
            return call(*arguments, **options)

        return snapshot_first

    with monkeypatch.context() as patch:
        for owner, name, every in ((pathlib.Path, "write_bytes", 2), (os, "replace", 1), (os, "rmdir", 3)):
            patch.setattr(owner, name, watched(getattr(owner, name), every))
        result = ju.unlearn(old, DATA, ONE)

    states = []
    for snapshot in snapshots:
        loaded = ju.load(snapshot, recipe=trainer)
        states.append([same(loaded, each) for each in (old, result.model)].index(True))
        again = ju.unlearn(loaded, DATA, ONE)
        assert same(again.model, result.model)
        assert "damaged_features" not in again.diagnostics
        assert files(snapshot / "parts") == files(folder / "parts")
    assert (states == sorted(states), set(states)) == (True, {0, 1})


def test_a_failed_request_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    ensemble = fit(DATA, JOINT, checkpoints=tmp_path)
    before, save = files(tmp_path), storage.save

    def full(*arguments):
        if isinstance(arguments[0], sums.Sums | ju.sisa.Ensemble):
            raise ju.StorageError("No space left")
        save(*arguments)

    for owner, name in ((sums.Sums, "solved"), (storage, "save")):
        with monkeypatch.context() as patch, pytest.raises(ju.StorageError, match="No space left"):  # noqa: PT012
            patch.setattr(owner, name, full)
            ju.unlearn(ensemble, DATA, ONE)
        assert files(tmp_path) == before


@pytest.mark.parametrize("harm", [pathlib.Path.unlink, lambda path: path.write_bytes(path.read_bytes()[::-1])])
def test_a_lost_or_damaged_cache_is_made_again(harm, tmp_path):
    ensemble = fit(DATA, checkpoints=tmp_path)
    other = (ensemble.placement(DATA)[0][0] + 1) % 3
    harm(*(tmp_path / "parts" / ensemble.lineage.cache.tiles[other][other]).iterdir())
    result = ju.unlearn(ju.load(tmp_path, recipe=trainer), DATA, ONE)
    assert (result.diagnostics["blocks"], str(tmp_path) in result.diagnostics["damaged_features"]) == (3, True)
    assert is_fresh(ju.load(tmp_path, recipe=trainer), result.data)


def test_a_disk_that_fills_among_the_tiles_is_left_as_it_was(tmp_path, monkeypatch):
    ensemble = fit(DATA, checkpoints=tmp_path)
    before, write = files(tmp_path), pathlib.Path.write_bytes

    def cut_short(path, content):
        write(path, content[:8])
        raise OSError("No space left")

    monkeypatch.setattr(pathlib.Path, "write_bytes", cut_short)
    with pytest.raises(ju.StorageError, match="No space left"):
        ju.unlearn(ensemble, DATA, ONE)
    assert files(tmp_path) == before


def test_loaded_code_that_trains_alike_but_predicts_otherwise_does_not_meet_the_old_features(tmp_path):
    def clipped(data, seed):
        return ju.Model.from_fn(lambda weights, x: two_layers(weights, x.clip(-1, 1)), trainer(data, seed).params)

    fit(data := DATA, checkpoints=tmp_path)
    for code, blocks in ((trainer, 1), (clipped, 3), (clipped, 1)):
        result = ju.unlearn(ju.load(tmp_path, recipe=code), data, ju.Request.rows(data.ids[:1]))
        data = result.data
        assert is_fresh(result.model, data, code)
        assert result.diagnostics["blocks"] == blocks


def test_the_direct_check_catches_a_stale_head_or_cache():
    old = fit(DATA, JOINT)
    new, change = ju.unlearn(old, DATA, ONE).model, ONE.resolve(DATA)
    assert "joint head" in (found := old.verify(new, change, None)).account
    assert found.holds is True
    head, known, stale = new.state["head"], new.lineage, old.lineage

    def forged(head=head, memory=known.checkpoints.memory, **fields):
        own = dataclasses.replace(known, checkpoints=dataclasses.replace(known.checkpoints, memory=memory), **fields)
        return ensemble_of(own, "joint", new.active, new.replace(state=new.state["members"]), head, None)

    old_sums = stale.checkpoints.read_bytes(stale.cache.sums)
    for model, fault in [
        (forged(old.state["head"]), "not that of a fresh fit"),
        (forged(head._replace(kernel=head.kernel * (1 + 1e-5))), "not that of a fresh fit"),
        (forged(head._replace(bias=old.state["head"].bias)), "not that of a fresh fit"),
        (forged(head._replace(gain=old.state["head"].gain)), "not that of a fresh fit"),
        (forged(cache=dataclasses.replace(known.cache, sums=stale.cache.sums)), "keeps"),
        (forged(memory=known.checkpoints.memory | {known.cache.sums: old_sums}), "keeps"),
        (forged(memory=known.checkpoints.memory | {stale.cache.sums: old_sums}), "keeps"),
        (fit(change.after, JOINT, head=None), "not an ensemble of the original's"),
    ]:
        found = old.verify(model, change, None)
        assert (found.holds, fault in found.account) == (False, True), found
    assert old.verify(forged(), change, None).holds is True


def test_the_features_are_the_last_hidden_layer_and_the_outputs_only_where_that_is_not_all():
    x, (first, second) = jnp.asarray(DATA.x[:5]), trainer(DATA, 0).params
    params = first, second, first[:, :4]

    def of(function):
        return features(ju.Model.from_fn(function, params).forward, params, {}, x)

    def wide_and_deep(weights, x):
        return x @ weights[2] + two_layers(weights, x)

    def wide_last(weights, x):
        return two_layers(weights, x) + x @ weights[2]

    def by_position(weights, x):
        return (jnp.stack([hidden(weights[0], x)] * 2, axis=1) @ weights[1]).mean(axis=1)

    assert_allclose(of(jax.jit(two_layers)), hidden(first, x), atol=1e-5)
    assert_allclose(of(lambda w, x: (two_layers(w, x), x @ w[2])[0]), hidden(first, x), atol=1e-5)
    assert_allclose(of(jax.vmap(lambda w, row: w[1].T @ hidden(w[0], row), (None, 0))), hidden(first, x), atol=1e-5)
    assert_allclose(of(wide_and_deep), np.hstack([hidden(first, x), wide_and_deep(params, x)]), atol=1e-5)
    assert_allclose(of(wide_last), of(wide_and_deep), atol=1e-5)
    assert_allclose(of(by_position), two_layers(params, x), atol=1e-5)
    assert_allclose(of(lambda w, x: x @ w[2]), x @ params[2], atol=1e-5)


@pytest.mark.parametrize(
    "output",
    [
        lambda kernel, last: last @ (kernel / jnp.linalg.norm(kernel, axis=0)),
        lambda kernel, last: last @ kernel[:, 0],
        lambda kernel, last: last @ np.eye(6, 4),
        lambda kernel, last: jnp.einsum("bij,ijc->bc", last.reshape(-1, 2, 3), kernel.reshape(2, 3, 4)),
        lambda kernel, last: (kernel.T @ last.T).T,
        None,
    ],
    ids=["normalised", "vector", "fixed", "two axes", "transposed", "distances"],
)
def test_no_kind_of_output_layer_hides_the_last_hidden_layer_from_the_head(output):
    def network(weights, x):
        last = hidden(weights[2], hidden(weights[0], x))
        return output(weights[1], last) if output else -jnp.square(last[:, :, None] - weights[1]).sum(axis=1)

    x, params = DATA.x[:5], (*trainer(DATA, 0).params, np.float32(DATA.x[:6, :6]))
    first, forward = hidden(params[0], x), ju.Model.from_fn(network, params).forward
    expected = hidden(params[2], first) if output else np.hstack([first, network(params, x)])
    assert_allclose(features(forward, params, {}, x), expected, atol=1e-5)
    assert jax.eval_shape(lambda x: features(forward, params, {}, x), x[:0]).shape == (0, expected.shape[1])


def test_a_flax_network_with_one_logit_keeps_one_logit():
    def build(key):
        rngs = nnx.Rngs(key)
        layers = nnx.Linear(36, 6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs), jnp.tanh, nnx.Linear(6, 1, rngs=rngs)
        return ju.Model.from_nnx(nnx.Sequential(*layers))

    data, recipe = ju.Dataset(DATA.x, DATA.y % 2), dataclasses.replace(JOINT, build=build)
    result = ju.unlearn(fit(data, recipe), data, ONE)
    assert (result.model.logits(data).shape, result.model.state["head"].kernel.shape) == ((103, 1), (3, 6, 2))
    assert np.mean(result.model.predict(data) == data.y) > 0.75
    assert is_fresh(result.model, result.data, recipe)


def test_what_it_cannot_serve_is_refused_before_training(tmp_path, monkeypatch):
    untrained = dataclasses.replace(JOINT, optimizer=lambda steps: pytest.fail("It began to train."))
    squares = lambda key: JOINT.build(key).replace(loss=lambda out, y: ((out - y) ** 2).sum(axis=1))  # noqa: E731
    for data, recipe, options, message in [
        (DATA, untrained, {"head": "ridge"}, "head must be"),
        (DATA, untrained, {"aggregate": "vote"}, "only one of them"),
        (DATA, untrained, {"shards": 129}, "at most 128 shards"),
        (ju.Dataset(DATA.x.round(), DATA.y), untrained, {"route": 0}, "routed"),
        (ju.Dataset(DATA.x, DATA.x[:, :4]), dataclasses.replace(untrained, build=squares), {}, "needs a classifier"),
    ]:
        with pytest.raises(ju.UnlearningError, match=message):
            fit(data, recipe, **options)
    many = ju.Dataset(np.tile(DATA.x, (20, 1)), np.tile(DATA.y, 20))
    monkeypatch.setattr(limits, "memory", lambda: 30_000)
    with pytest.raises(ju.InputError, match="keeps them on disk"):
        fit(many, untrained)
    monkeypatch.undo()
    ensemble = fit(many, checkpoints=tmp_path)
    assert ensemble.lineage.checkpoints.memory is None
    before = files(tmp_path)
    with pytest.raises(ju.InputError, match="labels 0 to 3"):
        ju.unlearn(ensemble, many, ju.Request.additions(ju.Dataset(DATA.x[:1], [4], ids=[-1])))
    assert files(tmp_path) == before


@pytest.mark.parametrize("form", ["sparse", "dict", "float64"])
def test_other_forms_of_rows_and_weights_are_served(form):
    def network(weights, x):
        return two_layers(weights, x["a"] if form == "dict" else x)

    def own(data, seed):
        weights = trainer(ju.Dataset(data.x["a"] if form == "dict" else data.x @ np.eye(36), data.y), seed).params
        return ju.Model.from_fn(network, jax.tree.map(np.float64, weights) if form == "float64" else weights)

    data = ju.Dataset({"sparse": sparse.csr_matrix(DATA.x), "dict": {"a": DATA.x}}.get(form, DATA.x), DATA.y)
    result = ju.unlearn(fit(data, own), data, ONE)
    assert same(result.model, fit(result.data, own))
    assert_allclose(result.model.logits(data), fit(DATA[1:]).logits(DATA), atol=0.05)


def test_the_audit_verifies_it():
    original, request = fit(DATA), ju.Request.rows(range(0, 100, 10))
    references = ju.audit.references(lambda rows, seed: fit(rows, seed=seed), DATA, request, count=2)
    holdout, result = new_rows(range(200, 240)), ju.unlearn(original, DATA, request)
    assert ju.audit.evaluate(original, result, DATA, request, holdout=holdout, references=references).verified is True
