import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import jaxunlearn as ju
from benchmarks import store_kills
from tests.store.tables import answers, assert_alike, customers, fit, found_in, without

ROWS = [row | {"customer": f"<{at}>"} for at, row in enumerate(customers())]

WRITER = """
import sys
import jaxunlearn as ju

store = ju.store.Store(sys.argv[1])
for number in range(len(store.log()), store.log()[0].rows - 20):
    print(store.forget(subjects=[f"<{number}>"], request_id=str(number)).number, flush=True)
"""


def writer(store):
    """Once it is past its start-up; with the number of the first request that it acknowledged."""
    process = subprocess.Popen([sys.executable, "-c", WRITER, store.folder], stdout=subprocess.PIPE)
    acknowledged = int(process.stdout.readline())
    os.set_blocking(process.stdout.fileno(), False)
    return process, acknowledged


def latest(process, acknowledged):
    return max([acknowledged, *map(int, (process.stdout.read() or b"").split())])


def assert_whole(folder, acknowledged):
    """Returns whether there was something to clear up."""
    interrupted, store = len(list(folder.glob("arrays-*"))) > 1, ju.store.Store(folder)
    assert store.verify() == []
    last = store.log()[-1]
    assert last.number in (acknowledged, acknowledged + 1)
    assert last.rows_left == len(ROWS) - last.number
    assert found_in(folder, [f"<{last.number}>", kept := f"<{last.number + 1}>"]) == [kept]
    return interrupted


def test_what_a_kill_would_leave_at_a_hundred_points_and_what_one_does(tmp_path):
    store, rng, interrupted = fit(tmp_path / "store", ROWS), np.random.default_rng(0), 0
    process, acknowledged = writer(store)
    with process:
        try:
            for _ in range(100):
                time.sleep(rng.uniform(0, 0.02))
                process.send_signal(signal.SIGSTOP)
                os.waitpid(process.pid, os.WUNTRACED)
                assert psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
                copy, acknowledged = shutil.copytree(store.folder, tmp_path / "copy"), latest(process, acknowledged)
                interrupted += assert_whole(copy, acknowledged)
                shutil.rmtree(copy)
                process.send_signal(signal.SIGCONT)
            time.sleep(rng.uniform(0, 0.3))
        finally:
            process.kill()
        process.wait()
        assert_whole(store.folder, latest(process, acknowledged))
    assert interrupted > 10
    # The dead writer's lock and files hold up no later request.
    store.forget(subjects=[f"<{len(store.log())}>"])
    gone = [f"<{receipt.number}>" for receipt in store.log()[1:]]
    assert_alike(store, fit(tmp_path / "fresh", without(ROWS, *gone)), ROWS)


@pytest.mark.parametrize("action", store_kills.ACTIONS)
def test_a_few_kills_of_each_request_leave_no_fault(action, tmp_path):
    run = store_kills.run(tmp_path, "logistic", action, kills=4, rows=400, seed=0, release=None)
    assert run["segments"] >= store_kills.SEGMENTS
    assert run["faults"] == []


def test_the_check_after_a_kill_finds_rows_that_were_not_cleared_away(tmp_path, monkeypatch):
    (case,) = store_kills.cases(tmp_path, "logistic", "forget", 400, 1, None)
    monkeypatch.setattr("jaxunlearn.checkpoint.atomic._erase_others", lambda *_: None)
    receipt = store_kills.serve(folder := shutil.copytree(case.folder, tmp_path / "copy"), case.asked, 400)
    first, *_ = store_kills.faults(case, folder, receipt.hash, ju.store.Store.log)
    assert all(each in first for each in ("traces remain", "person-", "hamlet-", "word0"))


FULL_DISK = """
import resource, shutil, sys
from pathlib import Path
import jaxunlearn as ju
from tests.store.tables import files

source, disk = map(Path, sys.argv[1:3])
store = ju.store.Store(shutil.copytree(source, disk / "store"))
store.forget(subjects=["C-30"])
for limit, subject in zip(sys.argv[3:], ["C-31", "C-32"]):
    before, failures = files(store.folder), 0
    for room in range(0, 1 << 20, 4096):
        if limit == "disk":
            (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - room))
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
        try:
            store.forget(subjects=[subject])
            break
        except ju.StorageError:
            failures += 1
            assert files(store.folder) == before, limit
        finally:
            (disk / "filler").unlink(missing_ok=True)
    assert failures > 2 and store.erased(subject=subject) and store.verify() == [], limit
"""


def test_a_full_disk_and_a_limit_on_file_size_at_every_point(served, tmp_path):
    """One process tries both, since its start-up takes most of the time."""
    command = [sys.executable, "-c", FULL_DISK, served.folder, tmp_path]
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m tmpfs "$0" && exec "$@"', tmp_path]
    can_mount = shutil.which("unshare") and not subprocess.run([*mounted, "true"], capture_output=True).returncode
    command = [*mounted, *command, "disk"] if can_mount else command
    done = subprocess.run([*command, "file size"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    if not can_mount:
        pytest.skip("only the limit on file size was tried: a full disk needs the right to mount one in a namespace")


def test_two_commands_at_once_both_take_effect_and_readers_see_whole_models(store):
    rows = customers()[:3]
    seen, command = [answers(store, rows)], [sys.executable, "-m", "jaxunlearn", "forget", store.folder, "--subjects"]
    with ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(subprocess.run, [*command, name], capture_output=True) for name in ("C-40", "C-41")]
        thread = pool.submit(store.forget, subjects=["C-42"])
        while not all(each.done() for each in writers):
            assert store.verify() == []
            seen.append(answers(store, rows))
            time.sleep(0.1)
    assert [each.result().returncode for each in writers] == [0, 0]
    assert thread.result() == store.erased(subject="C-42")
    assert {store.erased(subject=name).number for name in ("C-40", "C-41", "C-42")} == {3, 4, 5}
    assert len({each.tobytes() for each in seen}) <= 4
    assert store.verify(replay=True) == []
