import contextlib
import dataclasses
import json
import math

import psutil
import pytest

from benchmarks import at_scale, headlines, needs
from benchmarks.__main__ import main
from benchmarks.pieces import PIECES, SIZES, Piece
from benchmarks.record import ROOT, command_line, record
from benchmarks.suite import Suite
from benchmarks.summary import summary

HARDWARE = {"backend": "cpu", "cores": 2}
# It notes each of its runs, and keeps what an unfinished one left, as the long benchmarks do.
BENCHMARK = """
import json, os, subprocess, sys, time
from pathlib import Path

here, out = Path(__file__).parent, Path(sys.argv[-1])
with (here / "runs").open("a") as file:
    print(sys.argv[1], file=file)
parts = json.loads(out.read_text())["parts"] if out.exists() else 0
hardware = json.loads((here / "hardware").read_text())
out.write_text(json.dumps({"hardware": hardware, "run": {}, "parts": parts + 1, "words": sys.argv[1:-2]}))
if sys.argv[1] == "endless":
    (here / "child").write_text(str(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"]).pid))
    time.sleep(120)
if (here / f"break-{sys.argv[1]}").exists():
    sys.exit("it broke")
"""


def piece(name, words="", **needed):
    return Piece(name, "linear", "counting", {"smoke": f"{name} {words}"}, headlines.duel, **needed)


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "counting.py").write_text(BENCHMARK)
    (tmp_path / "runs").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def outcomes(*pieces, hardware=HARDWARE, folders=(), budget=math.inf):
        (tmp_path / "hardware").write_text(json.dumps(hardware))
        return list(Suite("smoke", tmp_path / "out", folders, hardware).run(pieces, budget))

    return outcomes


def states(outcomes):
    return [each.state for each in outcomes]


def test_a_rerun_takes_up_only_what_was_unfinished(run, tmp_path):
    (tmp_path / "break-b").touch()
    first = run(piece("a"), piece("b"), piece("c"))
    assert states(first) == ["ran", "failed", "ran"]
    assert "it broke" in first[1].reason
    assert not (tmp_path / "out" / "b.json").exists()
    (tmp_path / "break-b").unlink()
    second = run(piece("a"), piece("b"), piece("c"))
    assert states(second) == ["kept", "ran", "kept"]
    assert (tmp_path / "runs").read_text().split() == ["a", "b", "c", "b"]
    assert second[1].result["parts"] == 2


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(("words", "cores"), [("--rows 5", 2), ("", 64)])
def test_another_command_or_machine_starts_afresh(run, tmp_path, finished, words, cores):
    if not finished:
        (tmp_path / "break-a").touch()
    run(piece("a"))
    (tmp_path / "break-a").unlink(missing_ok=True)
    (again,) = run(piece("a", words), hardware=HARDWARE | {"cores": cores})
    assert (again.state, again.result["parts"]) == ("ran", 1)


def test_a_damaged_result_is_run_again(run, tmp_path):
    run(piece("a"))
    (tmp_path / "out" / "a.json").write_text('{"run": ')
    assert states(run(piece("a"))) == ["ran"]


@pytest.mark.parametrize(
    ("needed", "named"),
    [
        ({"files": ("drebin/x.npz",)}, "drebin/x.npz"),
        ({"needs": (needs.package("no_such_peer"),)}, "no_such_peer is not installed"),
        ({"needs": (needs.pretrained("nobody/nothing"),)}, "nobody/nothing is not in the Hugging Face cache"),
    ],
)
def test_what_is_absent_is_named_and_nothing_runs(run, tmp_path, needed, named):
    outcomes = run(piece("a", **needed), folders=[tmp_path])
    assert states(outcomes) == ["not run"]
    assert named in summary("smoke", outcomes)
    assert not (tmp_path / "runs").read_text()


def test_a_peer_is_never_run_on_another_device(monkeypatch):
    monkeypatch.setattr(needs, "hardware", lambda: {"backend": "tpu"})
    monkeypatch.setattr(needs, "find_spec", lambda name: True)
    assert "tpu" in needs.cpu()
    assert "tpu" in needs.torch_beside_jax()


def test_the_folder_that_has_the_files_is_used_but_not_recorded(run, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "rows").touch()
    (outcome,) = run(piece("a", files=("rows",)), folders=[tmp_path, tmp_path / "data"])
    assert outcome.result["words"] == ["a", "--data", str((tmp_path / "data").resolve())]
    assert outcome.result["run"]["command"] == "python -m counting a --data FOLDER"


def test_the_budget_stops_a_piece_with_its_children_and_it_then_goes_last(run, tmp_path):
    assert states(run(piece("endless"), piece("a"), budget=3)) == ["left", "left"]
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((tmp_path / "child").read_text()))
        # A signal takes a moment to arrive, and an orphan stays a zombie where nothing reaps it.
        psutil.wait_procs([child], timeout=2)
        assert child.status() == psutil.STATUS_ZOMBIE
    blocked = dataclasses.replace(piece("endless"), needs=(lambda: "not again",))
    assert [(each.piece.name, each.state) for each in run(blocked, piece("a"))] == [
        ("a", "ran"),
        ("endless", "not run"),
    ]


@pytest.mark.parametrize("size", SIZES)
def test_every_family_has_a_piece_that_needs_no_data_and_no_peer(size):
    own = [each for each in PIECES if size in each.arguments]
    offline = {each.family for each in own if not each.files and (not each.needs or each.family == "store")}
    assert offline == {"linear", "pretrained", "deep", "sisa", "federated", "lm", "audit", "store", "training"}
    assert size == "two-core" or not any(each.files for each in own)


def test_each_case_at_scale_has_a_piece_of_its_own_at_the_accelerator_size():
    words = [each.arguments.get("accelerator") for each in PIECES if each.module == "benchmarks.at_scale"]
    assert sorted(filter(None, words)) == [f"{case} --size accelerator" for case in sorted(at_scale.CASES)]


@pytest.mark.parametrize(("speed_up", "ratio"), [(2.0, "ours: 3.0×"), (None, "ours: no speed-up")])
def test_a_failed_request_has_no_speed_up_over_pytorch_and_an_absent_peer_is_named(speed_up, ratio):
    def took(seconds):
        return {"median": seconds, "spread": [seconds] * 2, "samples": [seconds], "quality": {}}

    case = {"setting": "", "unlearn": took(1), "retrain": took(2), "speed_up": speed_up, "status": "", "quality": {}}
    peers = {"ran": took(3) | {"job": "retrain"}, "absent": {"not_run": "peft is not installed"}}
    _, ran, _, absent = headlines.at_scale({"cases": {name: case | {"pytorch": peers[name]} for name in peers}})
    assert (ran.against, absent.quality) == (ratio, "not run: peft is not installed")


def test_the_table_names_files_that_exist():
    for each in PIECES:
        configs = [word for words in each.arguments.values() for word in words.split() if word.endswith(".toml")]
        assert all((ROOT / name).is_file() for name in [f"{each.module.replace('.', '/')}.py", *configs]), each.name


def test_an_unknown_piece_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--size", "smoke", "--only", "linear", "lineal"])
    assert "family lineal." in capsys.readouterr().err


def test_a_recorded_command_has_no_path_of_this_machine():
    words = [str(ROOT / "configs" / "a.toml"), "--data=/home/me/sets", "--out", "/tmp/a.json", "--seeds", "0", "1"]
    assert (
        command_line("benchmarks.deep", words) == "python -m benchmarks.deep configs/a.toml --data FOLDER --seeds 0 1"
    )


def test_a_result_that_cannot_be_written_leaves_the_old_one(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("no space")

    record(path := tmp_path / "a.json", {"figure": 1})
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="no space"):
        record(path, {"figure": 2})
    assert json.loads(path.read_text())["figure"] == 1
