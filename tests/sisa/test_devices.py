import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

import jaxunlearn as ju
from examples import sisa_hosts
from tests.sisa.recipes import RECIPE, afresh, same, table

ROOT = Path(__file__).resolve().parents[2]

ON_FOUR_DEVICES = """
import re, sys
import jax, numpy as np
import jaxunlearn as ju
from jaxunlearn.training import stacked as lanes
from tests.sisa.recipes import afresh, fit, same, table
from tests.sisa.test_replay import drawn_request
from hypothesis import given, settings, strategies as st

data, mesh = table(), jax.make_mesh((2, 2), ("a", "b"))
programs, calls, original = set(), [], lanes._calls

def watched(descent, model, carries, own, mesh):
    for call, steps in original(descent, model, carries, own, mesh):
        programs.add(call.func)
        # Each device gets the rows of its own lane, and of no other.
        for piece in call.args[0][0].x.addressable_shards:
            lane, x = own[piece.index[0].start or 0], np.asarray(piece.data).reshape(-1, 36)
            allowed = {row.tobytes() for row in lane.feed.data.x} if lane.steps else set()
            assert {row.tobytes() for row in x[x.any(axis=1)]} <= allowed
        calls.append(sum(bool(lane.steps) for lane in own))
        yield call, steps

lanes._calls = watched
ensemble = fit(data, shards=6, mesh=mesh)
calls.clear()
result = ju.unlearn(ensemble, data, ju.Request.rows(range(20)))
assert max(calls) == 4, calls
for text in {program.as_text() for program in programs}:
    assert "num_partitions=4" in text
    assert not re.search("all-reduce|all-gather|all-to-all|collective-|reduce-scatter", text)
lanes._calls = original
ju.save(result.model, sys.argv[1])

@settings(max_examples=4, derandomize=True, deadline=None, database=None)
@given(st.data())
def sequences(draws):
    model, rows = ensemble, data
    for _ in range(2):
        result = ju.unlearn(model, rows, drawn_request(rows, draws.draw))
        model, rows = result.model, result.data
    assert same(model, afresh(rows, shards=6))

sequences()
"""


FIRST_DISK_FAILS = """
import sys
import jax, pytest
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[3]), cluster_detection_method="deactivate",
                           coordinator_bind_address=sys.argv[1])
import jaxunlearn as ju
from jaxunlearn.checkpoint import storage
from tests.sisa.recipes import RECIPE, fit, same, table

data, save = table(40), storage.save
ensemble = fit(data, shards=2, slices=1, mesh=jax.make_mesh((2,), ("a",)), checkpoints=sys.argv[2])
for failing in ("sisa", "model"):  # the commit, and a stage's checkpoint
    def full(model, path):
        if model.kind == failing:
            raise ju.StorageError("No space left")
        save(model, path)

    storage.save = full if jax.process_index() == 0 else save
    with pytest.raises(ju.StorageError, match="No space left"):
        ju.unlearn(ensemble, data, ju.Request.rows([0]))
    assert same(ju.load(sys.argv[2], recipe=RECIPE), ensemble)
storage.save = save
result = ju.unlearn(ensemble, data, ju.Request.rows([0]))
assert same(ju.load(sys.argv[2], recipe=RECIPE), result.model)
"""


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def started(devices, *arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True)


def finish(*processes):
    try:
        for process in processes:
            _, errors = process.communicate(timeout=600)
            assert process.returncode == 0, errors
    finally:
        for process in processes:
            process.kill()


def test_four_devices_give_the_bits_of_one_and_exchange_nothing(tmp_path):
    finish(started(4, "-c", ON_FOUR_DEVICES, str(tmp_path)))
    assert same(ju.load(tmp_path, recipe=RECIPE), afresh(table()[np.arange(20, 103)], shards=6))


def test_two_processes_give_the_ensemble_of_one(tmp_path):
    address = free_address()
    shared = [sisa_hosts.__file__, "--coordinator", address, "--processes", "2", "--checkpoints", str(tmp_path)]
    finish(*(started(2, *shared, "--process", str(process)) for process in range(2)))
    assert same(ju.load(tmp_path, recipe=sisa_hosts.RECIPE), sisa_hosts.forget_some_digits(None, None).model)


def test_every_process_learns_of_a_failed_commit(tmp_path):
    address = free_address()
    finish(*(started(1, "-c", FIRST_DISK_FAILS, address, str(tmp_path), str(process)) for process in range(2)))
