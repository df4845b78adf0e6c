"""The number of devices is fixed when JAX starts, so the tests of on_a_mesh.py run in processes of their own."""

import os
import subprocess
import sys

from tests.sisa.test_devices import ROOT, finish, free_address


def started(folder, devices, process=0, **settings):
    (shared := folder / "shared").mkdir(exist_ok=True)
    flags = f"--xla_dump_to={folder / str(process)} --xla_dump_hlo_as_text"
    settings |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": devices, "XLA_FLAGS": flags}
    settings |= {"FOLDER": shared, "PROCESS": process}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-xq",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "tests/sharding/on_a_mesh.py",
    ]
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    return subprocess.Popen(command, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True)


def test_on_four_devices(tmp_path):
    finish(started(tmp_path, 4))


def test_over_two_processes(tmp_path):
    address = free_address()
    finish(*(started(tmp_path, 2, process, COORDINATOR=address) for process in range(2)))
