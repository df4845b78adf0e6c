import copy
import dataclasses
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest

import jaxunlearn as ju
from jaxunlearn.checkpoint import arrays
from tests.sisa.recipes import RECIPE, afresh, fit, same, table
from tests.training.test_many import linear

SMALL = {"shards": 2, "slices": 2}
DATA = table(40)
TRIAL = ju.sisa.Replay(commit=False)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sisa") / "ensemble"
    fit(DATA, checkpoints=folder, **SMALL)
    return folder


@pytest.fixture
def folder(stored, tmp_path):
    return Path(shutil.copytree(stored, tmp_path / "ensemble"))


def reopened(folder):
    return ju.load(folder, recipe=RECIPE)


def parts(folder):
    return {path.name for path in (folder / "parts").iterdir()}


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def rows_at(ensemble, shard, slice_):
    shards, slices = ensemble.placement(DATA)
    return DATA.ids[(shards == shard) & (slices == slice_)]


def holds(folder, member):
    weights = np.asarray(member.params)
    found = [ju.load(path, like=member).params for path in (folder / "parts").iterdir()]
    return any(np.array_equal(weights, each) for each in found)


@pytest.mark.parametrize("on_disk", [True, False])
def test_forget_reload_and_forget_again_in_the_same_shard(on_disk, folder, tmp_path):
    ensemble = reopened(folder) if on_disk else fit(DATA, **SMALL)
    first, later = rows_at(ensemble, 0, 0)[0], rows_at(ensemble, 0, 1)
    result = ju.unlearn(ensemble, DATA, ju.Request.rows([first]))
    ju.save(result.model, tmp_path / "copy")
    copies = reopened(folder if on_disk else tmp_path / "copy"), ju.load(tmp_path / "copy", like=ensemble)
    for loaded, second in zip(copies, later, strict=False):
        assert (loaded.guarantee.kind, same(loaded, result.model)) == ("exact", True)
        again = ju.unlearn(loaded, result.data, ju.Request.rows([second]), TRIAL)
        assert again.diagnostics["stages"] == 1
        assert same(again.model, afresh(again.data, **SMALL))


@pytest.mark.parametrize("trial", [False, True])
def test_a_request_erases_what_saw_the_row_and_a_trial_waits_for_its_commit(trial, folder, tmp_path):
    ensemble, before = reopened(folder), files(folder)
    assert holds(folder, ensemble.member(1))
    result = ju.unlearn(ensemble, DATA, ju.Request.rows(rows_at(ensemble, 1, 0)[:1]), TRIAL if trial else None)
    if trial:
        assert files(folder) == before
        ju.sisa.commit(result.model)
    assert reopened(folder).guarantee == result.guarantee
    assert same(reopened(folder), result.model)
    assert not holds(folder, ensemble.member(1))
    afresh(result.data, checkpoints=tmp_path / "fresh", **SMALL)
    assert parts(folder) == parts(tmp_path / "fresh")
    assert len(parts(folder)) + 2 == ju.sisa.plan(**SMALL).checkpoints
    with pytest.raises(ju.StorageError, match="holds a saved 'sisa'"):
        ju.save(DATA, folder)
    assert parts(folder) == parts(tmp_path / "fresh")


def test_an_ensemble_that_was_left_behind_cannot_bring_rows_back(folder):
    ensemble = reopened(folder)
    first, second = (ju.unlearn(ensemble, DATA, ju.Request.rows([row]), TRIAL) for row in (0, 1))
    ju.sisa.commit(first.model)
    for stale in (lambda: ju.sisa.commit(second.model), lambda: ju.unlearn(ensemble, DATA, ju.Request.rows([2]))):
        with pytest.raises(ju.StorageError, match="committed to since"):
            stale()
    ju.sisa.commit(first.model)
    assert same(reopened(folder), first.model)
    # A chain of trials can be committed one by one, and the same request can be sent again.
    next_one = ju.unlearn(first.model, first.data, ju.Request.rows([1]), TRIAL)
    last = ju.unlearn(next_one.model, next_one.data, ju.Request.rows([2]), TRIAL)
    ju.sisa.commit(next_one.model)
    ju.sisa.commit(last.model)
    assert same(ju.unlearn(ensemble, DATA, ju.Request.rows([0, 1, 2])).model, last.model)
    assert same(reopened(folder), afresh(DATA[3:], **SMALL))


@pytest.mark.parametrize("damage", ["lose", "flip", "lose all"])
def test_a_damaged_checkpoint_is_named_and_rebuilt(damage, folder, caplog):
    ensemble = reopened(folder)
    part = folder / "parts" / ensemble.lineage.names[1][1]
    if damage == "flip":
        largest = max((path for path in part.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
        largest.write_bytes(largest.read_bytes()[:-1] + b"?")
    else:
        shutil.rmtree(part if damage == "lose" else part.parent)
    result = ju.unlearn(ensemble, DATA, ju.Request.rows(rows_at(ensemble, 1, 1)[:1]))
    assert part.name in result.diagnostics["damaged_checkpoints"][0]
    assert "Shard 1, stage 1" in caplog.text
    assert result.diagnostics["stages"] == 2
    assert same(result.model, afresh(result.data, **SMALL))
    again = ju.unlearn(reopened(folder), result.data, ju.Request.rows(rows_at(ensemble, 1, 1)[1:2]))
    assert (again.diagnostics["stages"], "damaged_checkpoints" in again.diagnostics) == (1, False)


def test_a_fit_resumes_and_never_from_another_recipe(folder):
    ensemble, names = reopened(folder), reopened(folder).lineage.names
    (folder / "manifest.json").unlink()
    shutil.rmtree(folder / "parts" / names[0][2])
    kept = {name: (folder / "parts" / name / "manifest.json").read_bytes() for name in parts(folder)}
    assert same(fit(DATA, checkpoints=folder, **SMALL), ensemble)
    assert all((folder / "parts" / name / "manifest.json").read_bytes() == text for name, text in kept.items())

    other = dataclasses.replace(RECIPE, optimizer=lambda steps: optax.adam(optax.cosine_decay_schedule(0.01, steps)))
    with pytest.raises(ju.InputError, match="trains differently"):
        ju.unlearn(ju.load(folder, recipe=other), DATA, ju.Request.rows([0]))
    assert same(ju.sisa.fit(other, DATA, checkpoints=folder, **SMALL), ju.sisa.fit(other, DATA, **SMALL))
    assert not parts(folder) & set(kept)


def test_a_folder_of_other_files_is_refused_before_any_work(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "gearbox.txt").write_text("mine")
    with pytest.raises(ju.StorageError, match="not a jaxunlearn checkpoint"):
        fit(DATA, checkpoints=tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["parts", "gearbox.txt"]


def test_killed_at_any_point_it_reopens_as_the_old_or_the_new(folder, tmp_path, monkeypatch):
    """A kill leaves the files as they are at that instant, so they are copied before each change to the disk."""
    old, snapshots, copying = reopened(folder), [], []

    def watched(call):
        counter = itertools.count()

        def snapshot_first(*arguments, **options):
            # Every rename, and some of the many syncs and unlinks.
            if not copying and (call.__name__ == "replace" or next(counter) % 11 == 0):
                copying.append(True)
                snapshots.append(shutil.copytree(folder, tmp_path / f"kill {len(snapshots)}"))
                copying.clear()
            return call(*arguments, **options)

        return snapshot_first

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        result = ju.unlearn(old, DATA, ju.Request.rows(rows_at(old, 0, 1)[:1]))
        committed = len(snapshots)
        refitted = fit(result.data, checkpoints=folder, seed=1, **SMALL)

    states = [[same(loaded, each) for each in (old, result.model, refitted)] for loaded in map(reopened, snapshots)]
    order = [state.index(True) for state in states]
    assert order == sorted(order)
    assert (set(order[:committed]), set(order[committed:])) == ({0, 1}, {1, 2})
    for snapshot in snapshots[committed::8]:
        assert same(fit(result.data, checkpoints=snapshot, seed=1, **SMALL), refitted)
        assert parts(snapshot) == parts(folder)


def test_a_saved_ensemble_commits_to_its_folder_and_no_fit_undoes_that(tmp_path):
    ju.save(fit(DATA, **SMALL), folder := tmp_path / "saved")
    result = ju.unlearn(reopened(folder), DATA, ju.Request.rows([0]))
    with pytest.raises(ju.StorageError, match="has served requests"):
        fit(DATA, checkpoints=folder, **SMALL)
    assert same(reopened(folder), result.model)
    folder.rename(tmp_path / "moved")
    with pytest.raises(ju.StorageError, match="is gone"):
        ju.sisa.commit(result.model)
    assert not folder.exists()
    ju.save(DATA, folder)
    with pytest.raises(ju.StorageError, match="saved 'dataset'"):
        fit(DATA, checkpoints=folder, **SMALL)


def test_settings_in_an_optimisers_state_or_in_a_variable_are_noticed(tmp_path):
    scale = [1.0]

    def fitted(rate):
        optimizer = optax.inject_hyperparams(optax.sgd)(rate)
        recipe = dataclasses.replace(RECIPE, build=linear, optimizer=optimizer, augment=augment)
        return ju.sisa.fit(recipe, DATA, shards=1, checkpoints=tmp_path)

    def augment(key, x):
        return scale[0] * x + scale[0] * x**2

    first, slower = fitted(0.1), fitted(0.001)
    assert not same(first, slower)
    recipe, scale[0] = slower.lineage.members.recipe, 0.0
    assert not same(ju.sisa.fit(recipe, DATA, shards=1, checkpoints=tmp_path), slower)


def test_an_ensemble_that_was_saved_commits_to_that_folder(tmp_path):
    ju.save(ensemble := fit(DATA, **SMALL), folder := tmp_path / "saved")
    trial = ju.unlearn(ensemble, DATA, ju.Request.rows(rows_at(ensemble, 0, 0)[:1]), TRIAL)
    assert same(reopened(folder), ensemble)
    ju.sisa.commit(trial.model)
    assert not holds(folder, ensemble.member(0))
    result = ju.unlearn(trial.model, trial.data, ju.Request.rows(rows_at(ensemble, 1, 0)[:1]))
    assert not holds(folder, ensemble.member(1))
    assert same(reopened(folder), afresh(result.data, **SMALL))
    shutil.rmtree(folder)
    result = ju.unlearn(result.model, result.data, ju.Request.rows(result.data.ids[:1]))
    with pytest.raises(ju.StorageError, match="is gone"):
        ju.sisa.commit(result.model)
    assert not folder.exists()


@pytest.mark.parametrize("how", ["default", "trial", "in place"])
def test_a_retrained_ensemble_replaces_the_old_one(how, folder):
    ensemble, before = reopened(folder), files(folder)
    options = {"seed": 1, **SMALL} | ({"checkpoints": folder} if how == "in place" else {})
    retrain = ju.Retrain(lambda data, seed: fit(data, **options), commit=how != "trial")
    result = ju.unlearn(ensemble, DATA, ju.Request.rows([0]), retrain)
    if how == "trial":
        assert files(folder) == before
        ju.sisa.commit(result.model)
    assert not any(holds(folder, ensemble.member(shard)) for shard in range(2))
    assert same(reopened(folder), afresh(DATA[1:], seed=1, **SMALL))
    again = ju.unlearn(result.model, result.data, ju.Request.rows([1]))
    assert same(reopened(folder), afresh(DATA[2:], seed=1, **SMALL))
    assert again.guarantee.rests_on == "trainer"


def test_a_trainer_that_fits_in_the_ensembles_folder_changes_it_only_for_real_requests(folder):
    def trainer(data, seed):
        return fit(data, seed=seed, checkpoints=folder, **SMALL)

    ensemble, before, request = reopened(folder), files(folder), ju.Request.rows([0])
    ju.audit.references(trainer, DATA, request, count=2)
    trial = ju.unlearn(ensemble, DATA, request, ju.Retrain(trainer, commit=False), seed=1)
    assert files(folder) == before
    ju.sisa.commit(trial.model)
    assert same(reopened(folder), afresh(DATA[1:], seed=1, **SMALL))
    ju.unlearn(trial.model, trial.data, ju.Request.rows([1]), ju.Retrain(trainer), seed=2)
    assert same(reopened(folder), afresh(DATA[2:], seed=2, **SMALL))
    assert not any(path.exists() for path in before if path.parent.name == "parts")
    with pytest.raises(ju.StorageError, match="bring forgotten ones back"):
        trainer(DATA, 0)


def test_one_model_cannot_replace_an_ensemble_and_leave_its_folder(folder):
    ensemble, before, request = reopened(folder), files(folder), ju.Request.rows([0])
    for trainer in (RECIPE, lambda data, seed: ju.train(RECIPE, data)):
        with pytest.raises(ju.UnsupportedError, match="would still open"):
            ju.unlearn(ensemble, DATA, request, ju.Retrain(trainer))
    with pytest.raises(ju.InputError, match="takes an Ensemble"):
        ju.sisa.commit(ju.unlearn(ensemble, DATA, request, ju.Retrain(RECIPE, commit=False)).model)
    assert files(folder) == before


@pytest.mark.parametrize("writes", [1, 2])
def test_a_request_that_fails_leaves_the_folder_as_it_was(writes, folder, monkeypatch):
    """The disk fills up at the second of two stages, or at the ensemble's own arrays."""
    ensemble, before, write, count = reopened(folder), files(folder), arrays.write, itertools.count()

    def filling(*arguments):
        if next(count) >= writes:
            raise OSError("No space left on device")
        return write(*arguments)

    request = ju.Request.rows(rows_at(ensemble, 0, 0)[:1])
    with monkeypatch.context() as patch:
        patch.setattr(arrays, "write", filling)
        with pytest.raises(ju.StorageError, match="No space"):
            ju.unlearn(ensemble, DATA, request)
    assert files(folder) == before
    assert same(ju.unlearn(ensemble, DATA, request).model, reopened(folder))


def test_data_from_before_committed_requests_is_brought_up_to_date(folder):
    first = ju.unlearn(reopened(folder), DATA, ju.Request.rows([0, 1]))
    ju.unlearn(first.model, first.data, ju.Request.combine([ju.Request.rows([2]), ju.Request.features([5])]))
    # Killed here, before any result.data was saved. The request is sent again, or the next one comes.
    for ids, gone in (([2], 3), ([3], 4)):
        result = ju.unlearn(reopened(folder), DATA, ju.Request.rows(ids))
        assert (result.data.ids.tolist(), result.data.revoked) == (list(range(gone, 40)), (5,))
        assert result.diagnostics["erased_earlier"] == list(range(gone - 1))
        assert same(reopened(folder), afresh(result.data, **SMALL))
    for other in (table(41), ju.Dataset(DATA.x, DATA.y[::-1])):
        with pytest.raises(ju.InputError, match="not trained on this data"):
            ju.unlearn(reopened(folder), other, ju.Request.rows([9]))


def test_a_correction_whose_data_was_lost_is_sent_again(folder):
    correction = ju.Request.corrections([4], y=[(DATA.y[4] + 1) % 4])
    lost = ju.unlearn(reopened(folder), DATA, correction)
    with pytest.raises(ju.InputError, match="send that correction again"):
        ju.unlearn(reopened(folder), DATA, ju.Request.rows([0]))
    again = ju.unlearn(reopened(folder), DATA, correction)
    assert (again.diagnostics["steps"], again.data.y.tolist()) == (0, lost.data.y.tolist())
    assert same(again.model, lost.model)


@pytest.mark.parametrize("method", [None, TRIAL])
def test_a_pickle_and_the_folder_hold_no_hash_of_the_erased_row(method, folder):
    cloudpickle = pytest.importorskip("cloudpickle")
    ensemble, row = reopened(folder), rows_at(reopened(folder), 0, 0)[0]
    known = ensemble.lineage
    traces = [name.encode() for name in (known.identity, *known.names[0][1:])]
    traces += [np.uint64(ensemble.history.trained_on.digest).tobytes()]
    assert all(trace in cloudpickle.dumps(ensemble) for trace in traces[1:])
    traces += [known.layout.place(DATA).digests[row].tobytes()]
    result = ju.unlearn(ensemble, DATA, ju.Request.rows([row]), method)
    assert not [trace for trace in traces if trace in cloudpickle.dumps(result)]
    ju.sisa.commit(copy.copy(result.model))
    assert not [trace for trace in traces if trace in cloudpickle.dumps(reopened(folder))]
    assert not [trace for trace in traces if trace in (folder / "manifest.json").read_bytes()]
