"""Sources that give one record at a time, and how they are told from those that take an array."""

import sqlite3
import threading

import grain
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import jaxunlearn as ju
from tests.core.forms import Records, Source

X = np.random.default_rng(0).normal(size=(40, 3, 3)).astype(np.float32)
Y = np.arange(40) % 2


class Answering:
    def __init__(self, answer):
        self.answer = answer

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.answer(index)


SAME_PEAK = np.concatenate([X[:1], X[1:-1] / 10, X[:1]])
FOR_ONE_POSITION = {
    "a list": lambda i: list(X)[i],
    "plain": lambda i: X[i],
    "transposed": lambda i: X[i].T,
    "upside down": lambda i: X[i][::-1],
    "flattened": lambda i: X[i].ravel(),
    "with a first axis": lambda i: X[i][None],
    "as long as the array": lambda i: np.random.default_rng(i).normal(size=2),
    "scaled": lambda i: X[i] / X[i].max(),
    "scaled alike at both ends": lambda i: SAME_PEAK[i] / SAME_PEAK[i].max(),
}
FOR_AN_ARRAY = {
    "plain": lambda rows: X[rows],
    "counted": lambda rows: X[rows].reshape(len(rows), -1),
    "transposed": lambda rows: X[rows].transpose(0, 2, 1),
    "reshaped": lambda rows: X[rows].reshape(-1, 9),
    "lenient": lambda rows: X[np.atleast_1d(rows)],
}


@pytest.mark.parametrize("answer", FOR_ONE_POSITION.values(), ids=FOR_ONE_POSITION)
def test_a_source_for_one_position_is_never_taken_for_a_batched_one(answer):
    assert_array_equal(ju.Dataset(Answering(answer)).read(np.array([7, 3])), [answer(7), answer(3)])


@pytest.mark.parametrize("answer", FOR_AN_ARRAY.values(), ids=FOR_AN_ARRAY)
def test_a_batched_source_gives_its_batches(answer):
    assert_array_equal(ju.Dataset(Answering(answer)).read(), answer(np.arange(40)), strict=True)


def test_a_source_that_could_mean_either_is_refused_until_it_is_said():
    source = Answering(lambda index: X[index][:, ::-1])
    with pytest.raises(ju.InputError, match="batched=False"):
        ju.Dataset(source).read()
    assert_array_equal(ju.Dataset(source, batched=True).read(), X[:, ::-1])
    for data in (ju.Dataset(source, batched=False), ju.Dataset(grain.MapDataset.source(source))):
        assert_array_equal(data.read(), X[:, :, ::-1])


def test_a_source_may_reuse_its_buffer():
    buffer = np.empty_like(X[0])
    source = Answering(lambda i: np.copyto(buffer, X[i]) or buffer)
    assert_array_equal(np.concatenate([x for _, x in ju.Dataset(source).chunks(7)]), X)


def test_columns_may_be_keys_of_the_records():
    records = [{"id": f"é{i}".encode(), "image": X[i], "label": i % 2, "who": f"c{i // 4}"} for i in range(40)]
    data = ju.Dataset(source := Records(records), "label", ids="id", subjects="who")
    assert data.fingerprint == ju.Dataset(X, Y).fingerprint
    assert len(source.read) <= 41  # one pass gives the hashes too
    after = ju.Request.subjects(["c0"]).resolve(data).after
    assert (after.ids[0], after.y.tolist()) == ("é4", Y[4:].tolist())
    assert_array_equal(after.x[np.arange(36)], X[4:], strict=True)
    assert_array_equal(data.x[3], X[3])


def test_records_of_several_inputs_stay_dicts_or_tuples():
    pairs = ju.Dataset(Records(list(zip(X, Y, strict=True))), 1)
    assert pairs.fingerprint == ju.Dataset(X, Y).fingerprint
    by_record = Records([{"a": x, "b": x[0, 0], "y": y} for x, y in zip(X, Y, strict=True)])
    for source in (by_record, Answering(lambda rows: {"a": X[rows], "b": X[rows, 0, 0], "y": Y[list(rows)]})):
        assert ju.Dataset(source, "y").fingerprint == ju.Dataset({"a": X, "b": X[:, 0, 0]}, Y).fingerprint
    assert ju.Dataset(Records([(x, x[0]) for x in X])).fingerprint == ju.Dataset((X, X[:, 0])).fingerprint


def test_for_one_row_a_value_is_not_taken_for_a_key():
    assert ju.Dataset(Source(X[:1]), 1, subjects="ann").subjects.tolist() == ["ann"]
    assert ju.Dataset(Records([{"x": X[0], "y": "cat"}]), "y").y.tolist() == ["cat"]


def test_array_record_files_are_decoded_with_map(tmp_path):
    writers = pytest.importorskip("array_record.python.array_record_module")
    writer = writers.ArrayRecordWriter(path := str(tmp_path / "rows.array_record"), "group_size:1")
    for row in X:
        writer.write(row.tobytes())
    writer.close()
    with grain.sources.ArrayRecordDataSource(path) as files:
        with pytest.raises(ju.InputError, match=r"raw bytes.*\.map\(decode\)"):
            ju.Dataset(files, Y).read()
        data = ju.Dataset(grain.MapDataset.source(files).map(lambda record: np.frombuffer(record, np.float32)), Y)
        recipe = ju.Recipe(lambda key: ju.nets.mlp([9, 2], key=key), optax.sgd(0.1), epochs=2, batch_size=16)
        streamed, held = (ju.train(recipe, rows) for rows in (data, ju.Dataset(X.reshape(40, 9), Y)))
        assert_array_equal(streamed.logits(data), held.logits(X.reshape(40, 9)))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (Records([{"x": X[0], "id": b"a"}] * 2), {}, "input 'id' that is raw bytes.*name it as y="),
        (Records([{"x": X[0], "y": 1}] * 2), {"y": "label"}, "has only 'x', 'y', so 'label' cannot"),
        (Records(X), {"y": "label"}, "no dict or tuple"),
        (Records([{"y": 1}] * 2), {"y": "y"}, "no inputs"),
        (Records([{"x": 1, "y": 1}, {"x": 1, "y": None}]), {"y": "y"}, "Record 1 .* 'y' of type NoneType"),
        (Records([{"x": 1, "y": 1}, {"x": 1, "y": "1"}]), {"y": "y"}, "Record 1 .* the other rows are"),
        (Records([{"x": 1, "y": 1}, {"x": np.nan, "y": 1}]), {"y": "y"}, "Record 1 .* float64"),
        (Records([{"x": 1.0, "y": 1}, {"x": np.nan, "y": 2}]), {"y": "y", "ids": "y"}, "NaN .* ids 2"),
        (Records([]), {"y": "y"}, "no records"),
        (Records([{"a": {"b": 1}}] * 2), {}, "input 'a' that is of type dict"),
        (Records([[[1], [1, 2]]] * 2), {}, "no rectangular array"),
        (grain.MapDataset.range(4).filter(lambda i: i != 2), {}, r"Record 2 .* None, as after Grain's \.filter"),
        (grain.MapDataset.range(4).repeat(), {}, r"without \.repeat"),
        (Answering(lambda rows: X[:1]), {"batched": True}, "came as 1 rows, not"),
        (Records(X), {"threads": -1}, "threads must be"),
        (Records(X), {"batched": "yes"}, "batched must be"),
        (X, {"threads": 2}, "for a source"),
    ],
)
def test_bad_sources_are_named(source, options, message):
    with pytest.raises(ju.InputError, match=message):
        _ = ju.Dataset(source, **options).fingerprint


def test_records_are_read_ahead_of_the_caller():
    reached = threading.Event()
    source = Answering(lambda i: (i == 15 and reached.set()) or X[i])
    chunks = ju.Dataset(source, batched=False).chunks(8)
    assert_array_equal(next(chunks)[1], X[:8])
    assert reached.wait(60)


def test_only_grains_own_sources_are_read_by_several_threads_at_once():
    meeting, busy = threading.Barrier(2, timeout=60), threading.Lock()

    def together(i):
        if i in (10, 20):
            meeting.wait()
        return X[i]

    def alone(i):
        assert busy.acquire(blocking=False)
        threading.Event().wait(0.001)
        busy.release()
        return X[i]

    assert_array_equal(ju.Dataset(grain.MapDataset.range(40).map(together)).read(), X)
    source = Answering(alone)
    for (span, first), (_, second) in zip(*(ju.Dataset(source, batched=False).chunks(4) for _ in "ab"), strict=True):
        assert_array_equal([first, second], [X[span]] * 2)


def test_a_source_that_is_tied_to_its_thread_is_told_how_to_stay_there():
    database = sqlite3.connect(":memory:")
    source = Answering(lambda i: database.execute("select ? * 2.0", [range(40)[i]]).fetchone())
    with pytest.raises(ju.InputError, match="threads=0"):
        list(ju.Dataset(source).chunks(8))
    assert np.concatenate([x for _, x in ju.Dataset(source, threads=0).chunks(8)]).sum() == 40 * 39
    database.close()


@pytest.mark.parametrize("kind", ["records", "grain", "batches"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [(OSError("the disk is gone"), "cannot be read: the source raised OSError: the disk is gone"), (X[0], r"\(3, 3\)")],
)
def test_a_source_that_breaks_midway_names_the_row_and_nothing_is_lost(kind, fault, message, tmp_path):
    rows = X.reshape(40, 9)
    source = records = Records(list(rows))
    if kind == "grain":
        source = grain.MapDataset.source(records)
    elif kind == "batches":
        source = Answering(lambda positions: np.stack([records[at] for at in positions]))
    data = ju.Dataset(source, Y, ids=100 + np.arange(40))
    recipe = ju.Recipe(lambda key: ju.nets.mlp([9, 2], key=key), optax.sgd(0.1), epochs=2, batch_size=16)
    model, request = ju.train(recipe, data), ju.Request.rows([100])
    ju.save(data, tmp_path, inputs=True)
    records.records[23] = fault
    for work in (
        lambda: ju.unlearn(model, data, request, ju.Retrain(recipe)),
        lambda: ju.train(recipe, ju.Dataset(source, Y, ids=data.ids)),
        lambda: ju.save(data, tmp_path, inputs=True),
    ):
        with pytest.raises(ju.InputError, match=f"Record 23 of the source, the row with id 123, .*{message}") as caught:
            work()
        assert caught.value.__cause__ is (fault if isinstance(fault, OSError) else None)
    records.records[23] = rows[23]
    result = ju.unlearn(model, data, request, ju.Retrain(recipe))
    assert_array_equal(result.model.logits(rows), ju.train(recipe, ju.Dataset(rows[1:], Y[1:])).logits(rows))
    assert_array_equal(ju.load(tmp_path).x, rows)
