import dataclasses
import json
import subprocess
import sys
import types
from functools import partial

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

import jaxunlearn as ju
from jaxunlearn.experiment import timing
from jaxunlearn.experiment.benchmark import journal, memory
from jaxunlearn.experiment.benchmark.identity import identity_of

RNG = np.random.default_rng(0)
Y = np.arange(160) % 3
X = (RNG.normal(size=(160, 3)) + 1.5 * np.eye(3)[Y]).astype(np.float32)
DATA, HOLDOUT = ju.Dataset(X[:120], Y[:120]), ju.Dataset(X[120:], Y[120:], ids=range(120, 160))
REQUEST = ju.Request.rows([0, 1])
benchmark = partial(ju.benchmark, progress=False)


def scores(weights, x):
    return x @ weights


def centres(x, y):
    return np.stack([x[y == label].sum(axis=0) for label in range(3)], axis=1) / len(y)


def fit(data, seed, scale=1.0):
    return ju.Model.from_fn(scores, scale * centres(data.x, data.y))


@dataclasses.dataclass(frozen=True)
class Claims:
    status: str = "ok"
    needs = frozenset()

    def check(self, model, change):
        if self.status == "unsupported":
            raise ju.UnsupportedError("Not for the row 'ada'.")

    def apply(self, model, change, context):
        return ju.Outcome(model, status=self.status)


def column(timings, key, method=None):
    return [each[key] for each in timings.records if method in (None, each["method"])]


def test_the_times_are_those_of_the_calls_and_the_accuracy_that_of_their_models(monkeypatch):
    now, costs = [0.0], iter([50, 1, 4, 2] * 4)
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])

    def slow(data, seed):
        now[0] += len(data)
        return fit(data, seed)

    class Slow(Claims):
        def apply(self, *arguments):
            now[0] += next(costs)
            return super().apply(*arguments)

    requests = [REQUEST, lambda data: ju.Request.rows(data.ids[-10:])]
    timings = benchmark(slow, DATA, requests, [Slow()], rows=[120, 30], holdout=HOLDOUT)
    assert column(timings, "rows", "Slow") == [30, 30, 120, 120]
    assert column(timings, "request_rows", "Slow") == [2, 10, 2, 10]
    assert column(timings, "seconds", "Retrain") == [28, 20, 118, 110]
    assert column(timings, "speedup", "Slow") == [14, 10, 59, 55]
    assert [timings.records[0][key] for key in ("first_seconds", "seconds", "spread")] == [50, 2, [1, 4]]
    kept = [slice(2, 30), slice(0, 20), slice(2, 120), slice(0, 110)]
    expected = [np.mean((X[120:] @ centres(X[rows], Y[rows])).argmax(axis=1) == Y[120:]) for rows in kept]
    assert column(timings, "accuracy", "Retrain") == expected
    assert "59.0x" in str(timings)


def test_no_method_is_charged_for_training_that_is_still_on_the_device(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])

    class Pending:
        seconds = 100

        def block_until_ready(self):
            now[0], self.seconds = now[0] + self.seconds, 0

    def dispatching(data, seed):
        return fit(data, seed).replace(state=Pending())

    class Brief(Claims):
        def apply(self, *arguments):
            now[0] += 1
            return super().apply(*arguments)

    assert column(benchmark(dispatching, DATA, REQUEST, Brief()), "first_seconds") == [1, 100]


def test_the_quickest_retrain_is_the_baseline(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])

    def costing(seconds, data, seed):
        now[0] += seconds
        return fit(data, seed)

    timings = benchmark(fit, DATA, REQUEST, [], retrain={"a": partial(costing, 8), "b": partial(costing, 2)})
    assert (column(timings, "baseline"), column(timings, "speedup")) == ([False, True], [0.25, 1])


def test_a_method_that_fails_has_no_speed_up_in_the_records_the_table_or_the_plot(tmp_path):
    methods = {status: Claims(status) for status in ("ok", "target_not_reached", "utility_lost", "unsupported")}
    timings = benchmark(fit, DATA, REQUEST, methods, rows=[30, 60], repeats=1, out=tmp_path)
    assert column(timings, "status")[:5] == [*methods, "ok"]
    assert [each is None for each in column(timings, "speedup")[:5]] == [False, True, True, True, False]
    assert [each is None for each in column(timings, "seconds")[:5]] == [False, False, False, True, False]
    assert "'ada'" in str(timings)
    assert "'ada'" not in (tmp_path / "timings.json").read_text()
    times, ratios = timings.plot(tmp_path / "plot.pdf").axes
    drawn = {line.get_label(): list(line.get_ydata()) for line in ratios.lines}
    assert (drawn["ok"], drawn["utility_lost"]) == (column(timings, "speedup", "ok"), [None, None])
    assert sum(line.get_label() == "failed" for line in times.lines) == 4
    assert (tmp_path / "plot.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(ju.InputError, match="ends in"):
        timings.plot(tmp_path / "timings.json")


def test_an_ok_that_the_audit_fails_has_no_speed_up():
    def noisy(data, seed):
        return ju.Model.from_fn(scores, centres(data.x, data.y) + np.random.default_rng(seed).normal(0, 0.01, (3, 3)))

    request = ju.Request.classes([1])
    idle, retrain = benchmark(noisy, DATA, request, Claims(), holdout=HOLDOUT, references=4, repeats=0).records
    assert (idle["status"], idle["verdict"], idle["speedup"]) == ("ok", "leak", None)
    assert idle["forgotten_class_accuracy"] > 0.5 > retrain["forgotten_class_accuracy"]
    assert retrain["verdict"] != "leak"


def test_a_trainer_that_takes_a_mesh_is_given_it_as_the_methods_are(tmp_path):
    mesh, seen = Mesh(np.array(jax.devices()[:1]), ("batch",)), []

    def placed(data, seed, mesh=None):
        seen.append(mesh)
        return fit(data, seed)

    class Placed(Claims):
        def apply(self, model, change, context):
            seen.append(context.mesh)
            return ju.Outcome(model)

    timings = benchmark(placed, DATA, REQUEST, Placed(), meshes=[None, mesh], repeats=0)
    assert seen == [None] * 3 + [mesh] * 3
    assert column(timings, "mesh", "Placed") == [None, "batch=1"]
    assert "takes no mesh" not in str(timings)
    assert "takes no mesh" in str(benchmark(fit, DATA, REQUEST, Claims(), meshes=[mesh], repeats=0))


@pytest.mark.parametrize(("fault", "raised"), [(ZeroDivisionError, ju.InputError), (KeyboardInterrupt,) * 2])
def test_finished_points_outlast_a_trainer_that_raises_and_a_mended_one_goes_on(tmp_path, fault, raised):
    def broken(data, seed):
        if len(data) == 58:
            raise fault("in the loop")
        return fit(data, seed)

    with pytest.raises(raised, match="in the loop") as caught:
        benchmark(broken, DATA, REQUEST, Claims(), rows=[30, 60], out=tmp_path)
    if fault is ZeroDivisionError:
        assert "The trainer raised ZeroDivisionError on 58 rows" in str(caught.value)
    assert "1 of 2" in caught.value.__notes__[-1]
    kept = json.loads((tmp_path / "timings.json").read_text())["records"]
    assert [each["rows"] for each in kept] == [30, 30]
    assert kept == caught.value.timings.records
    timings = benchmark(fit, DATA, REQUEST, Claims(), rows=[30, 60], out=tmp_path)
    method, retrain = timings.records[:2]
    # The mended trainer may have another speed, so only its own times are taken again.
    assert method == kept[0] | {"speedup": retrain["seconds"] / method["seconds"]}
    assert retrain["first_seconds"] != kept[1]["first_seconds"]
    assert column(timings, "rows") == [30, 30, 60, 60]
    assert "1 point came from" in str(timings)


def test_the_same_call_trains_nothing_again(tmp_path):
    calls = []

    def counted(data, seed):
        calls.append(len(data))
        return fit(data, seed)

    first = benchmark(counted, DATA, REQUEST, Claims(), out=tmp_path / "sweep.json")
    calls.clear()
    assert benchmark(counted, DATA, REQUEST, Claims(), out=tmp_path / "sweep.json").records == first.records
    assert not calls


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"trainer": partial(fit, scale=2.0)}, "another trainer"),
        ({"data": ju.Dataset(X[:120] + (np.arange(120) == 7)[:, None].astype(np.float32), Y[:120])}, "other data"),
        ({"data": ju.Dataset(X[:120].astype(np.float64), Y[:120])}, "other data"),
        ({"request": ju.Request.rows([0, 2])}, "another request"),
        ({"methods": Claims("unchecked")}, "other methods"),
        ({"holdout": HOLDOUT}, "other holdout"),
        ({"seed": 1}, "other seed"),
        ({"rows": [60]}, "leaves out"),
        ({}, "other hardware"),
    ],
)
def test_points_of_another_sweep_are_refused_and_kept(tmp_path, monkeypatch, changed, message):
    call = {"trainer": fit, "data": DATA, "request": REQUEST, "methods": Claims(), "rows": [30], "out": tmp_path}
    benchmark(**call)
    before = (tmp_path / "timings.json").read_bytes()
    if not changed:
        here = journal.environment()
        monkeypatch.setattr(journal, "environment", lambda: here | {"hardware": here["hardware"] | {"cores": 999}})
    with pytest.raises(ju.InputError, match=message):
        benchmark(**call | changed)
    assert (tmp_path / "timings.json").read_bytes() == before


def test_a_change_in_an_array_that_the_trainer_reads_is_noticed(tmp_path):
    scale = np.ones(3, np.float32)
    call = partial(benchmark, partial(fit, scale=scale), DATA, REQUEST, Claims(), out=tmp_path)
    assert call().records == call().records
    scale[0] = 2
    with pytest.raises(ju.InputError, match="another trainer"):
        call()


def test_a_method_that_holds_an_array_is_not_taken_for_the_same(tmp_path):
    method = ju.Retrain(partial(fit, scale=np.ones(3, np.float32)))
    assert column(benchmark(fit, DATA, REQUEST, method, out=tmp_path), "method") == ["Retrain 2", "Retrain"]
    with pytest.raises(ju.InputError, match="cannot be shown"):
        benchmark(fit, DATA, REQUEST, method, out=tmp_path)


def test_a_source_is_read_only_as_far_as_the_largest_point(tmp_path):
    class Source:
        def __len__(self):
            return 120

        def __getitem__(self, row):
            read.add(int(row))
            return X[row]

    def streaming(data, seed):
        return ju.Model.from_fn(scores, centres(data.read(), data.y))

    read = set()
    data = ju.Dataset(Source(), Y[:120], batched=False, threads=0)
    options = {"rows": [30, 60], "holdout": HOLDOUT}
    streamed = benchmark(streaming, data, REQUEST, [], **options, out=tmp_path)
    assert column(streamed, "loss") == column(benchmark(fit, DATA, REQUEST, [], **options), "loss")
    assert not read & set(range(60, 119))


@pytest.mark.parametrize("text", ["", "[]", '{"records": []}', "\0"])
def test_a_file_that_is_not_a_sweep_is_left_alone(tmp_path, text):
    (path := tmp_path / "timings.json").write_text(text)
    with pytest.raises(ju.InputError, match="would be lost"):
        benchmark(fit, DATA, REQUEST, out=tmp_path)
    assert path.read_text() == text


def test_the_file_does_not_depend_on_the_forgotten_rows(tmp_path):
    def written(secret):
        x = np.where(np.arange(120)[:, None] < 2, np.float32(secret), X[:120])
        data = ju.Dataset(x, Y[:120], ids=[f"{secret}-{row}" if row < 2 else str(row) for row in range(120)])

        def reads_all_rows(rows, seed):
            return fit(rows, seed, scale=x.ndim)

        benchmark(reads_all_rows, data, ju.Request.rows(data.ids[:2]), [], holdout=HOLDOUT, out=tmp_path / str(secret))
        contents = json.loads((tmp_path / str(secret) / "timings.json").read_text())
        timed = ("first_seconds", "seconds", "spread", "samples", "peak_host_bytes", "programs_from_disk_cache")
        return contents | {"checksum": None, "records": [each | dict.fromkeys(timed) for each in contents["records"]]}

    assert written(3) == written(123456789)


SCRIPT = """
import jax, optax
from flax import nnx
import jaxunlearn as ju
from jaxunlearn.experiment.benchmark.identity import identity_of

class Net(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.Linear(3, WIDTH, rngs=rngs)

@jax.jit
def step(x):
    return x * RATE if "a" in {"a", "b", "c"} else x

def trainer(data, seed):
    return [Net(nnx.Rngs(step(seed))) for _ in range(2)]

for WIDTH, RATE, decay in ((3, 0.1, 0.9), (4, 0.1, 0.9), (3, 0.2, 0.9), (3, 0.1, 0.8)):
    print(*identity_of((trainer, ju.deep.Finetune(optimizer=optax.adam(1e-3, b1=decay)))))
"""


def test_an_identity_follows_globals_and_closures_and_is_the_same_in_another_process(capsys):
    exec(SCRIPT, {"__name__": "__main__"})
    here = capsys.readouterr().out
    assert len(set(here.splitlines())) == here.count("True") == 4
    assert subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True).stdout == here
    assert not identity_of(lambda: X).whole


def test_an_ensembles_folder_is_neither_changed_nor_used_by_a_timed_retrain(tmp_path, monkeypatch):
    from jaxunlearn.sisa.checkpoints import Checkpoints

    recipe = ju.Recipe(
        lambda key: ju.Model.from_fn(scores, jax.random.normal(key, (3, 3))), optax.sgd(0.1), epochs=1, batch_size=64
    )

    def ensemble(data, seed):
        return ju.sisa.fit(recipe, data, shards=2, seed=seed, checkpoints=tmp_path)

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    served = ensemble(DATA, 0)
    before, trained, write = files(), [], Checkpoints.write
    monkeypatch.setattr(Checkpoints, "write", lambda *arguments: trained.append(write(*arguments)))
    ju.unlearn(served, DATA, ju.Request.rows([0]), ju.sisa.Replay(commit=False))
    ju.sisa.fit(recipe, DATA[1:], shards=2)
    in_one_turn = len(trained)
    timings = benchmark(lambda *_: served, DATA, ju.Request.rows([0]), retrain=ensemble, repeats=1)
    assert (column(timings, "method"), column(timings, "status")) == (["Replay", "Retrain"], ["ok", "ok"])
    assert len(trained) == 3 * in_one_turn > 0
    assert files() == before


def test_the_peak_is_that_of_the_call(monkeypatch):
    counts = {"bytes_in_use": 5, "peak_bytes_in_use": 90}
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(memory_stats=lambda: counts)])
    with memory.peak_memory() as large:
        held = np.ones(200_000_000, np.uint8)
        counts["peak_bytes_in_use"] = 100
    del held
    with memory.peak_memory() as small:
        pass
    assert large["peak_host_bytes"] - small["peak_host_bytes"] > 150e6
    assert (large["peak_device_bytes"], small["peak_device_bytes"]) == (100, 5)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"rows": [30, 121]}, "only 120"),
        ({"rows": 30}, "must be a list"),
        ({"rows": [1e2]}, "whole number"),
        ({"rows": [30, 120], "request": ju.Request.rows([100])}, "not in the data"),
        ({"request": [0, 1]}, "must be a Request"),
        ({"methods": [ju.linear.Newton]}, "an instance"),
        ({"methods": {"Retrain": Claims()}}, "label of the retrain"),
        ({"meshes": [2]}, "Mesh"),
        ({"holdout": DATA[:5]}, "unseen"),
        ({"references": 8}, "Pass holdout"),
        ({"retrain": "fit"}, "must be a Recipe"),
    ],
)
def test_bad_arguments_are_refused_before_any_training(changed, message):
    with pytest.raises(ju.InputError, match=message):
        benchmark(**{"trainer": lambda *_: pytest.fail("trained"), "data": DATA, "request": REQUEST} | changed)


@pytest.mark.parametrize("fit", [ju.train, lambda *given, **options: ju.sisa.fit(*given, shards=2, **options)])
def test_a_trainers_new_folder_is_not_written(fit, tmp_path):
    recipe = ju.Recipe(
        lambda key: ju.Model.from_fn(scores, jax.random.normal(key, (3, 3))), optax.sgd(0.1), epochs=1, batch_size=64
    )

    def trainer(data, seed):
        return fit(recipe, data, seed=seed, checkpoints=tmp_path / "own")

    benchmark(trainer, DATA, ju.Request.rows([0]), [], rows=[len(DATA) - 1, len(DATA)], repeats=0)
    assert not (tmp_path / "own").exists()
