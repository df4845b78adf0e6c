import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sklearn.datasets

import jaxunlearn as ju
from jaxunlearn.cli import cache, main
from jaxunlearn.experiment.results import output
from tests.audit.shortcuts import quick_reports  # noqa: F401

CONFIG = """
repeats = 2
data = { kind = "sklearn", name = "iris" }
model = { kind = "linear" }
requests = [{ kind = "rows", count = 12 }]
methods = [{ name = "linear.Newton" }]
audit = { references = 0 }
"""
FILES = ["loss_change.png", "notes.txt", "report.html", "report.json", "results.json"]


@pytest.fixture(autouse=True)
def leave_jax_settings_alone(monkeypatch, quick_reports):  # noqa: F811
    monkeypatch.setattr(cache, "use_compilation_cache", lambda: None)


@pytest.fixture(scope="module")
def earlier_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier") / "out"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "use_compilation_cache", lambda: None)
        assert run(folder, CONFIG.replace("repeats = 2", "repeats = 0").replace("Newton", "SecondOrder")) == 0
    (folder / "notes.txt").write_text("earlier")
    return folder


@pytest.fixture
def out(earlier_run, tmp_path):
    return shutil.copytree(earlier_run, tmp_path / "out")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def run(out, config=CONFIG):
    (out.parent / "c.toml").write_text(config)
    return main(["run", str(out.parent / "c.toml"), "--out", str(out)])


def test_help_starts_no_jax():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "jaxunlearn", "--help"], capture_output=True)
    assert (done.returncode, b"demo" in done.stdout) == (0, True)
    assert b"jax" not in {line.rpartition(b"|")[2].strip() for line in done.stderr.splitlines()}


def test_the_demo_reaches_the_retrained_model(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr)])  # as Orbax leaves it
    monkeypatch.setattr(sklearn.datasets, "load_digits", sklearn.datasets.load_iris)  # CI runs it on the digits
    assert main(["demo", "--out", str(tmp_path)]) == 0
    rows = {row["label"]: row for row in json.loads((tmp_path / "results.json").read_text())["methods"]}
    assert rows["Newton"]["distance"] < 1e-6 < 1e-3 < rows["no update"]["distance"]
    assert rows["Newton"]["audit"]["distances"]["weights"]["unlearned"] < 1e-6
    printed = capsys.readouterr()
    assert ("speed-up" in printed.out, "Training on" in printed.out, printed.err.count("Training on")) == (1, 0, 1)


def test_a_run_replaces_its_own_files_and_no_others(out):
    assert run(out) == 0
    assert sorted(path.name for path in out.iterdir()) == FILES
    assert (out / "notes.txt").read_text() == "earlier"
    assert (out / "loss_change.png").read_bytes().startswith(b"\x89PNG")
    results = json.loads((out / "results.json").read_text(), parse_constant=pytest.fail)
    assert (results["format_version"], results["config"]["data"]["name"]) == (1, "iris")
    assert len(results["methods"][1]["seconds"]["samples"]) == 2
    reports = json.loads((out / "report.json").read_text(), parse_constant=pytest.fail)["reports"]
    assert list(reports) == ["no update", "linear.Newton", "retrain"]
    whole, brief = reports["linear.Newton"], results["methods"][1]["audit"]
    assert whole["attacks"]["loss"]["original"].pop("roc")[-1] == [1, 1]
    assert whole["attacks"]["loss"]["original"] == brief["attacks"]["loss"]["original"]
    assert all(f">{title}</h2>" in (out / "report.html").read_text(encoding="utf-8") for title in reports)


@pytest.mark.parametrize("name", ["loss_change.png", "report.html", "report.json", "results.json"])
def test_a_users_own_file_of_the_same_name_stops_the_run(name, out, capsys):
    (out / name).write_text('{\n  "format_version": 1,\n  "mine": true\n}\n')
    before = contents(out)
    assert run(out) == 2
    assert f"holds '{name}', which no earlier run wrote" in capsys.readouterr().err
    assert contents(out) == before


def network(keys, kind="network"):
    model = f'kind = "{kind}", name = "mlp", ' + ", ".join(f"{key} = {value}" for key, value in keys.items())
    return CONFIG.replace('kind = "linear"', model).replace("linear.Newton", "default")


SMALL = {"settings.sizes": [4, 3], "epochs": 1}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (CONFIG.replace("repeats", "repeat"), "Did you mean 'repeats'"),
        (network(SMALL | {"settings.sizes": [4, 10**11, 3]}), "100,000,000,000, over the limit"),
        (network(SMALL | {"epochs": 10**12}), "less than or equal to 1000000"),
        (network(SMALL | {"shards": 10_000, "slices": 1000}, "sisa"), "over the limit of 100,000"),
        (network(SMALL | {"shards": 2, "batch_size": 10**12}, "sisa"), "over the limit of 8,192"),
        (network(SMALL | {"clients": 2, "rounds": 1, "batch_size": 10**12}, "federated"), "over the limit of 8,192"),
    ],
    ids=["key", "layer", "epochs", "stages", "sisa batch", "federated batch"],
)
def test_bad_input_exits_2_and_changes_nothing(config, message, out, capsys):
    before = contents(out)
    capsys.readouterr()
    assert run(out, config) == 2
    printed = capsys.readouterr()
    assert (printed.out, message in printed.err, "traceback" in printed.err) == ("", True, False)
    assert contents(out) == before


def test_a_stray_label_does_not_size_the_network(tmp_path, capsys):
    np.savez(tmp_path / "a.npz", x=np.eye(10), y=[0, 1, 0, 1, 0, 1, 0, 1, 0, 10**9])
    data = f"kind = 'arrays', x = '{tmp_path / 'a.npz'}:x', y = '{tmp_path / 'a.npz'}:y'"
    assert run(tmp_path / "out", network(SMALL).replace('kind = "sklearn", name = "iris"', data)) == 2
    assert "1,000,000,001 outputs, over the limit of 10,000" in capsys.readouterr().err


def test_the_next_run_removes_a_killed_runs_report(out, tmp_path, monkeypatch):
    def save_and_stop(*arguments, save=output.save_comparison, **options):
        save(*arguments, **options)
        shutil.copytree(out, tmp_path / "killed")  # as a kill would leave it, with no lock held
        raise OSError

    monkeypatch.setattr(output, "save_comparison", save_and_stop)
    assert run(out) == 2
    assert list((tmp_path / "killed").rglob("report.json"))
    output.clear(tmp_path / "killed")
    assert [path.name for path in (tmp_path / "killed").iterdir()] == ["notes.txt"]


def test_a_run_keeps_its_results_when_it_cannot_print_them(out, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdout", None)
    assert run(out) == 0
    assert json.loads((out / "results.json").read_text())["config"]["repeats"] == 2
    assert (sys.stdout, "could not be printed" in capsys.readouterr().err) == (None, True)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("streams", [">&-", ">/dev/full", ">&- 2>&-", ">/dev/full 2>/dev/full"])
def test_output_that_cannot_be_written_is_an_error_with_no_traceback(streams):
    script = "from jaxunlearn.cli import experiments, main; experiments._demo = lambda _: print(1) or 0; exit(main())"
    command = ["sh", "-c", f'exec "$@" {streams}', "sh", sys.executable, "-c", script, "demo"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, "2>" not in streams)


def test_an_out_that_is_a_file_exits_2(out, capsys):
    assert run(out / "notes.txt") == 2
    assert "Choose another --out" in capsys.readouterr().err


def test_a_run_that_fails_leaves_no_earlier_results(out, monkeypatch, capsys):
    def fail(*arguments):
        raise ju.SolverError("It diverged.")

    monkeypatch.setattr(ju.linear.Newton, "apply", fail)
    assert run(out) == 1
    assert [path.name for path in out.iterdir()] == ["notes.txt"]
    assert "It diverged. This came from the method 'linear.Newton'" in capsys.readouterr().err


def test_a_missed_target_exits_1_with_its_results(out, monkeypatch):
    monkeypatch.setattr(ju.linear.Newton, "apply", lambda _, model, *rest: ju.Outcome(model, status="utility_lost"))
    assert run(out) == 1
    assert json.loads((out / "results.json").read_text())["methods"][1]["status"] == "utility_lost"


def test_programs_from_the_disk_cache_are_owned_up_to(tmp_path):
    script = """
import jax
from jaxunlearn.cli.cache import use_compilation_cache
from jaxunlearn.experiment.timing import cache_hits
use_compilation_cache()
for _ in range(2):
    jax.clear_caches()
    with cache_hits() as hits:
        jax.jit(lambda x: x + 1)(1.0)
    print(len(hits))
"""
    env = {key: value for key, value in os.environ.items() if "CACHE" not in key}
    env["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path)
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["0", "1"]


def test_a_config_with_a_benchmark_sweeps_and_resumes(tmp_path, capsys):
    out, config = tmp_path / "out", CONFIG + "benchmark = { rows = [40, 120], counts = [1, 5] }"
    assert run(out, config) == 0
    written = (out / "timings.json").read_text()
    records = [each for each in json.loads(written)["records"] if each["method"] == "linear.Newton"]
    assert [(each["rows"], each["request_rows"]) for each in records] == [(40, 1), (40, 5), (120, 1), (120, 5)]
    # The file is sorted by label, so its own first 40 rows are of one class.
    assert min(each["accuracy"] for each in records) > 0.7
    assert (out / "timings.png").read_bytes().startswith(b"\x89PNG")
    assert run(out, config) == 0
    assert "4 points came from" in capsys.readouterr().out
    for other in (config.replace('"linear" }', '"linear", l2 = 2.0 }'), config.replace("counts", "devices")):
        assert run(out, other) == 2
    assert (out / "timings.json").read_text() == written
