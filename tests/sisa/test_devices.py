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

# The example, and then a first process whose disk is full.
ON_TWO_HOSTS = """
import sys
import jax, numpy as np, pytest
import jaxunlearn as ju
from examples.sisa_hosts import RECIPE, main
from jaxunlearn.checkpoint import storage

folder, save = sys.argv.pop(), storage.save
main()
data = ju.Dataset(np.eye(64, dtype=np.float32), np.arange(64) % 10)
ensemble = ju.sisa.fit(RECIPE, data, shards=2, mesh=jax.make_mesh((4,), ("a",)), checkpoints=folder)

def is_stored(model):
    return jax.tree.all(jax.tree.map(np.array_equal, ju.load(folder, recipe=RECIPE).params, model.params))

for failing in ("sisa", "model"):  # the commit, and a stage's checkpoint
    def full(model, path):
        if model.kind == failing:
            raise ju.StorageError("No space left")
        save(model, path)

    storage.save = full if jax.process_index() == 0 else save
    with pytest.raises(ju.StorageError, match="No space left"):
        ju.unlearn(ensemble, data, ju.Request.rows([0]))
    assert is_stored(ensemble)
storage.save = save
assert is_stored(ju.unlearn(ensemble, data, ju.Request.rows([0])).model)

# Only the first process fits a joint head, and all end with it.
ensemble = ju.sisa.fit(RECIPE, data, shards=2, head="joint", mesh=jax.make_mesh((4,), ("a",)), checkpoints=folder + "2")
result = ju.unlearn(ensemble, data, request := ju.Request.rows([0]))
assert ensemble.verify(result.model, request.resolve(data), None).holds
for other in (ju.load(folder + "2", recipe=RECIPE), ju.sisa.fit(RECIPE, result.data, shards=2, head="joint")):
    np.testing.assert_allclose(result.model.logits(data), other.logits(data), atol=1e-5)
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
    finish(started(4, "-m", "tests.sisa.four_devices", str(tmp_path)))
    assert same(ju.load(tmp_path, recipe=RECIPE), afresh(table()[np.arange(20, 103)], shards=6))


def test_two_processes_give_the_ensemble_of_one_and_fail_together(tmp_path):
    shared = ["-c", ON_TWO_HOSTS, "--coordinator", free_address(), "--processes", "2", "--checkpoints", tmp_path / "a"]
    finish(*(started(2, *shared, "--process", str(process), tmp_path / "b") for process in range(2)))
    assert same(ju.load(tmp_path / "a", recipe=sisa_hosts.RECIPE), sisa_hosts.forget_some_digits(None, None).model)
