"""Streamed rows that a model or a checkpoint knows by their hashes."""

import json
import pickle
from pathlib import Path

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression

import jaxunlearn as ju
from tests.core.forms import Records, Source, in_form, matrix
from tests.core.test_storage import stored

X = np.random.default_rng(0).normal(size=(60, 3))
Y = (X[:, 0] + X[:, 1] > 0).astype(int)
RECIPE = ju.Recipe(lambda key: ju.nets.mlp([3, 2], key=key), optax.sgd(0.1), epochs=2, batch_size=8)
SAMPLE = Path(__file__).with_name("format_2")


class Looks:
    """A method that reads the forget rows, and no others."""

    needs = frozenset()

    def check(self, model, change):
        pass

    def apply(self, model, change, context):
        change.forget.read()
        return ju.Outcome(model)


def reloaded(value, folder, **options):
    ju.save(value, folder)
    return ju.load(folder, **options)


@pytest.fixture(scope="module")
def model():
    return ju.linear.fit(ju.Dataset(X, Y))


def test_the_first_request_on_a_fresh_source_reads_three_rows_more_than_its_method(model):
    source = Records(X)
    result = ju.unlearn(model, ju.Dataset(source, Y), ju.Request.rows([7, 8]), Looks())
    assert set(source.read) == {0, 29, 59, 7, 8}
    assert result.model.history.trained_on == ju.Dataset(np.delete(X, [7, 8], 0), np.delete(Y, [7, 8])).fingerprint


def test_a_view_of_a_fresh_source_is_recognised_after_requests_of_every_kind(model):
    first = ju.Request.combine([ju.Request.rows([7]), ju.Request.features([2])])
    later = ju.unlearn(model, ju.Dataset(Records(X), Y), first).model
    source = Records(X)
    ju.unlearn(later, ju.Dataset(source, Y)[np.arange(60) != 7], ju.Request.rows([8]), Looks())
    assert set(source.read) == {0, 30, 59, 8}


def test_a_shard_is_replayed_from_its_own_rows(tmp_path):
    data, source = ju.Dataset(Records(X), Y), Records(X)
    ensemble = reloaded(ju.sisa.fit(RECIPE, data, shards=4), tmp_path / "model", recipe=RECIPE)
    result = ju.unlearn(ensemble, reloaded(data, tmp_path / "data", source=source), ju.Request.rows([7]))
    assert 7 not in source.read
    assert len(set(source.read)) < 30
    fresh = ju.sisa.fit(RECIPE, ju.Dataset(X, Y)[np.arange(60) != 7], shards=4)
    assert_array_equal(result.model.logits(X), fresh.logits(X))


def test_other_data_is_never_served(model):
    odd = X.copy()
    odd[20] += 1
    request = ju.Request.rows([7])
    for x, columns in ((X + 1, {"y": Y}), (X, {"y": 1 - Y}), (X, {"y": Y, "weights": Y + 1}), (X[1:], {"y": Y[1:]})):
        with pytest.raises(ju.InputError, match="not trained on this data"):
            ju.unlearn(model, ju.Dataset(Records(x), **columns), request, Looks())
    through_x = ju.Retrain(lambda data, seed: ju.linear.fit(ju.Dataset(data.x[np.arange(len(data))], data.y)))
    for wanted, method in ((request, None), (ju.Request.corrections([7], y=[1 - Y[7]]), through_x)):
        for source in (Records(odd), Source(odd)):
            with pytest.raises(ju.InputError, match="ids 20 have changed"):
                ju.unlearn(model, data := ju.Dataset(source, Y), wanted, method)
    # The Dataset that was given has not taken on the model's hashes.
    assert data.fingerprint == ju.Dataset(odd, Y).fingerprint


def test_rows_that_another_fit_left_on_the_device_are_not_trusted(model):
    odd = X.copy()
    odd[20] += 1
    revoked = ju.unlearn(model, ju.Dataset(Records(X), Y), ju.Request.features([2])).model
    ju.linear.fit(data := ju.Dataset(Records(odd), Y))
    with pytest.raises(ju.InputError, match="ids 20 have changed"):
        ju.unlearn(revoked, data, ju.Request.rows([7]))


def test_the_same_rows_in_another_order_are_still_served(model):
    # Two rows of one label change places, and take their ids along.
    first, second = np.flatnonzero(Y)[5:7]
    order = np.arange(60)
    order[[first, second]] = second, first
    for rows, ids in ((order, order), (np.arange(60)[::-1], None)):
        result = ju.unlearn(model, ju.Dataset(Records(X[rows]), Y[rows], ids=ids), ju.Request.rows([first]))
        kept = rows[np.arange(60) != first] if ids is None else rows[rows != first]
        assert_allclose(result.model.coef, ju.linear.fit(ju.Dataset(X[kept], Y[kept])).coef, atol=1e-6)


def requested(x):
    """The data after a request of each kind, and the inputs that it should then have."""
    parts = [ju.Request.rows([0, 5]), ju.Request.corrections([1, 5], x=np.ones((2, 3))), ju.Request.features([2])]
    expected = np.delete(np.concatenate([X[:1], np.ones((1, 3)), X[2:]]) * [1, 1, 0], [0, 5], axis=0)
    return ju.Request.combine(parts).resolve(ju.Dataset(x, Y, subjects=np.arange(60) // 2)).after, expected


@pytest.mark.parametrize("form", ["records", "source", "memmap"])
def test_a_dataset_is_saved_without_its_inputs(form, tmp_path):
    after, expected = requested(source := in_form(form, X, tmp_path))
    ju.save(after, tmp_path / "data", inputs=None if form == "records" else False)
    loaded = ju.load(tmp_path / "data", source=source)
    assert_array_equal(matrix(loaded), expected)
    assert (loaded.fingerprint, loaded.revoked) == (ju.Dataset(expected, after.y).fingerprint, (2,))
    assert (loaded.ids.tolist(), loaded.subjects.tolist()) == (after.ids.tolist(), after.subjects.tolist())
    assert not any(X[9, 0].tobytes() in value for value in stored(tmp_path / "data")[1].values())
    again = reloaded(ju.Request.rows([2]).resolve(loaded).after, tmp_path / "data", source=source)
    assert_array_equal(matrix(again), np.delete(expected, 1, axis=0))


def test_nothing_saved_or_pickled_depends_on_what_was_forgotten(tmp_path):
    other, found = X.copy(), []
    other[[0, 1, 5]] += 1
    other[:, 2] *= 2
    for name, x in (("a", X), ("b", other)):
        data = ju.Dataset(Records(x), Y, ids=[f"{name * 9}{i}" if i in (0, 5) else f"r{i}" for i in range(60)])
        parts = [ju.Request.rows(data.ids[[0, 5]]), ju.Request.corrections("r1", x=X[9:10]), ju.Request.features(2)]
        result = ju.unlearn(ju.Model.from_fn(np.dot, {}).trained_on(data), data, ju.Request.combine(parts), Looks())
        ju.save(result.model, tmp_path / name / "model")
        ju.save(result.data, tmp_path / name / "data")
        found.append([stored(tmp_path / name / part) for part in ("model", "data")] + [pickle.dumps(result.model)])
    assert found[0] == found[1]


def test_a_saved_or_pickled_model_tells_nobody_which_rows_it_had(tmp_path):
    model = ju.linear.fit(ju.Dataset(Records(X), Y))
    loaded, first = reloaded(model, tmp_path), ju.Dataset(X).row_hashes[:1].tobytes()
    assert first in pickle.dumps(tuple(model.history.trained_on.each)[:2])
    assert not any(first in each for each in (pickle.dumps(model), *stored(tmp_path)[1].values()))
    with pytest.raises(ju.InputError, match="not trained on this data"):
        ju.unlearn(loaded, ju.Dataset(Records(np.where(X[20] == X, 0, X)), Y), ju.Request.rows([7]), Looks())


def test_a_model_with_no_record_reads_what_its_method_needs_and_then_refuses_stale_data(tmp_path):
    own, source = ju.Model.from_fn(np.dot, {}), Records(X)
    first = ju.unlearn(own, data := ju.Dataset(source, Y), ju.Request.rows([7]), Looks())
    assert first.diagnostics == {"duplicates_sought": False}
    second = ju.unlearn(first.model, first.data, ju.Request.corrections([8], y=[1 - Y[8]]), Looks())
    assert set(source.read) == {0, 7, 8}
    loaded, request = reloaded(second.model, tmp_path, like=own), ju.Request.rows([9])
    for stale in (data, first.data):
        with pytest.raises(ju.InputError, match="not trained on this data"):
            ju.unlearn(loaded, stale, request, Looks())
    in_memory = ju.Dataset(second.data.read(), second.data.y, ids=second.data.ids)
    third = ju.unlearn(loaded, in_memory, request, Looks())
    assert third.model.history.trained_on == in_memory[in_memory.ids != 9].fingerprint
    with pytest.raises(ju.InputError, match="NaN or infinity in the rows with ids 9"):
        ju.unlearn(own, ju.Dataset(Records(np.where(X[9] == X, np.nan, X)), Y), request, Looks())


def test_the_user_may_erase_from_the_source_what_was_forgotten(tmp_path):
    after, expected = requested(source := Records(list(X)))
    ju.save(after, tmp_path)
    source.records[:] = [OSError("erased") if row in (0, 1, 5) else X[row] * [1, 1, 0] for row in range(60)]
    compacted, longer = Records([source.records[row] for row in after.ids]), Records([*source.records, X[0]])
    for data in (after, *(ju.load(tmp_path, source=each) for each in (source, compacted, longer))):
        assert_array_equal(matrix(data), expected)
        assert_array_equal(matrix(ju.Request.features([1]).resolve(data).after), expected * [1, 0, 0])


def test_a_changed_row_is_refused_when_it_is_read_and_can_still_be_deleted(model, tmp_path):
    source = Records(list(X))
    data = reloaded(ju.Dataset(source, Y), tmp_path, source=source)
    source.records[20], source.read = X[21], []
    assert (data.fingerprint, source.read) == (model.history.trained_on, [])
    for request in (ju.Request.rows([7]), ju.Request.features([1])):
        with pytest.raises(ju.InputError, match="ids 20 have changed"):
            ju.unlearn(model, data, request)
    result = ju.unlearn(model, data, ju.Request.rows([20]), ju.Retrain(lambda rows, seed: ju.linear.fit(rows)))
    assert_allclose(result.model.coef, ju.linear.fit(ju.Dataset(np.delete(X, 20, 0), np.delete(Y, 20))).coef)


def test_the_wrong_arguments_are_named(model, tmp_path):
    ju.save(ju.Dataset(Records(X), Y)[2:], tmp_path / "linked")
    ju.save(ju.Dataset(Source(X), Y), tmp_path / "whole")
    terabytes = Source(np.broadcast_to(np.float64(0), (10**6, 10**6)))
    for call, message in (
        (lambda: ju.save(ju.Dataset(terabytes), tmp_path / "new"), "inputs=False"),
        (lambda: ju.save(ju.Dataset(X), tmp_path / "new", inputs=False), "in memory"),
        (lambda: ju.save(model, tmp_path / "new", inputs=False), "inputs must be"),
        (lambda: ju.load(tmp_path / "linked"), "Pass source="),
        (lambda: ju.load(tmp_path / "whole", source=Source(X)), "needs no source"),
        (lambda: ju.load(tmp_path / "linked", source=Records(X[1:])), "has 59 records, but had 60"),
        (lambda: ju.load(tmp_path / "linked", source="rows.npy"), "not str"),
    ):
        with pytest.raises(ju.UnlearningError, match=message):
            call()
    assert not (tmp_path / "new").exists()


def test_format_2_keeps_opening():
    """The samples are from made-up numbers. Never write them again."""
    x = np.array([[1, 9, 2], [0, 9, 1], [7, 9, 7], [3, 9, 0], [-1, 9, 0.5], [2, 9, -2], [0.5, 9, 1]])
    labels, ids = ["no", "yes", "no", "no", "yes", "yes", "no"], list("abcdefg")
    source = Records([{"x": row, "label": label, "id": name} for row, label, name in zip(x, labels, ids, strict=True)])
    assert {json.loads(path.read_text())["format_version"] for path in SAMPLE.glob("*/manifest.json")} == {2}
    data = ju.load(SAMPLE / "dataset", source=source)
    # Row c was deleted, row g corrected and column 1 revoked.
    rows, y = np.array([*x[[0, 1, 3, 4, 5]], [4, 0, 4]]) * [1, 0, 1], np.delete(labels, 2)
    assert (data.read().tolist(), data.y.tolist(), "".join(data.ids)) == (rows.tolist(), y.tolist(), "abdefg")
    peer = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(rows[1:], y[1:])
    assert_allclose(ju.unlearn(ju.linear.fit(data), data, ju.Request.rows("a")).model.coef, peer.coef_, atol=1e-5)
