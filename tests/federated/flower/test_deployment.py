"""Real SuperLinks and SuperNodes on 127.0.0.1."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest
from flwr.proto.control_pb2 import RegisterNodeRequest
from flwr.proto.fleet_pb2 import ActivateNodeRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.primitives.asymmetric import generate_key_pairs, public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

import jaxunlearn as ju
from jaxunlearn.federated import flower
from jaxunlearn.federated.flower import keys, processes
from jaxunlearn.federated.flower.runtime import Api
from jaxunlearn.federated.model import first_global_model
from tests.federated.flower import app
from tests.federated.flower.parties import RECIPE, assert_close, client, rows_of

ROOT = Path(__file__).resolve().parents[3]


def until(condition):
    deadline = time.monotonic() + app.PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return value


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """Starts `jaxunlearn flower ...`. Its `.family()` are all that descend from those, even orphans."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    mark, started = {"JAXUNLEARN_TEST": str(tmp_path)}, []
    environment = os.environ | mark | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    environment = {name: value for name, value in environment.items() if not name.startswith("FLWR_")}
    environment["FLWR_HOME"] = str(tmp_path / "flwr")

    def start(*words, **options):
        command = [sys.executable, "-m", "jaxunlearn", "flower", *map(str, words)]
        # A shell starts a background job with Ctrl-C ignored, which children inherit unless there is a handler.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            started.append(subprocess.Popen(command, env=environment, text=True, **options))
        finally:
            signal.signal(signal.SIGINT, before)
        return started[-1]

    def family():
        everyone = psutil.process_iter(["environ"])
        return [each for each in everyone if mark.items() <= (each.info["environ"] or {}).items()]

    start.family = family
    yield start
    for process in family():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for process in started:
        process.communicate()


def sockets(family):
    found = []
    for process in family:
        with contextlib.suppress(psutil.Error):
            found += process.net_connections()
    return found


def listening(family):
    return [each.laddr for each in sockets(family) if each.status == psutil.CONN_LISTEN]


def assert_strangers_are_refused(folder, address):
    """Client c has a good key and trusts the server, but is not on its list."""
    with pytest.raises(ju.InputError, match="does not list the key"):
        client("c").join(address, folder=folder / "clients" / "c", timeout=app.PATIENCE)
    flower.make_keys(folder / "other", ["a"])
    with pytest.raises(ju.InputError, match="does not vouch"):
        client("a").join(address, folder=folder / "other" / "clients" / "a", timeout=app.PATIENCE)
    # Nor does Flower itself admit an unlisted key, and its holder cannot list it.
    (private, public), tls = generate_key_pairs(), keys.trusting(folder / "clients" / "c")
    signing = [NodeAuthHttpInterceptor(private, public)]
    with FleetHttpClient(f"https://{address}", interceptors=signing, verify=tls) as fleet:
        with pytest.raises(httpx.HTTPStatusError) as caught:
            fleet.ActivateNode(ActivateNodeRequest(public_key=public_key_to_bytes(public), heartbeat_interval=30))
        assert "activat" in caught.value.response.text.lower()
    with Api(f"https://{address}", tls, {}) as api:
        with pytest.raises(httpx.HTTPStatusError, match="403"):
            api.RegisterNode(RegisterNodeRequest(public_key=public_key_to_bytes(public)))
        with pytest.raises(httpx.HTTPStatusError, match="403"):
            api.acquire(TaskType.SERVER_APP)


def test_a_federation_matches_the_simulation_through_a_killed_server_and_a_killed_client(folder, commands):
    own, port = folder / "server", processes.free_port()
    address = f"--address=127.0.0.1:{port}"
    (own / "clients.txt").write_text("".join((own / "clients.txt").read_text().splitlines(keepends=True)[:2]))
    first = commands("server", app.__file__, own, address)
    until(lambda: listening(commands.family()) or first.poll())
    # The server waits for its clients meanwhile.
    assert_strangers_are_refused(folder, f"127.0.0.1:{port}")
    a, b = (commands("client", app.__file__, folder / "clients" / name, "--name", name, address) for name in "ab")
    assert first.wait(app.PATIENCE) == -signal.SIGKILL
    assert list(own.glob("journal/*/*"))

    until(lambda: port not in [each.port for each in listening(commands.family())])
    assert commands("server", app.__file__, own, address).wait(app.PATIENCE) == 0
    assert (a.wait(app.PATIENCE), b.wait(app.PATIENCE)) == (0, -signal.SIGKILL)
    until(lambda: not commands.family())

    assert (own / "rounds").read_text().split() == ["1", "2", "3", "4"]
    assert json.loads((own / "missing").read_text()) == [0, 2]
    assert not (own / "journal").exists()
    trained, harmed, after = (ju.load(own / name, recipe=RECIPE) for name in ("trained", "harmed", "after"))
    assert_close(trained, simulated := ju.federated.train(RECIPE, rows_of("a", "b"), rounds=4, seed=1))
    assert_close(after, ju.unlearn(simulated, rows_of("a", "b"), ju.Request.clients(["b"]), app.SHORT).model)
    model = first_global_model(RECIPE, app.FATAL_SEED)
    for number, names in enumerate(["ab", "a", "a"]):
        settings = {"round": number, "rounds": 3, "seed": app.FATAL_SEED}
        updates = [ju.federated.client_update(model, rows_of(name), RECIPE, **settings) for name in names]
        model = ju.federated.aggregate(model, updates)
    assert_close(harmed, model)


WAITING = """
import time
from tests.federated.flower.app import client
def serve(server):
    time.sleep(1000)
"""


def test_the_command_binds_only_loopback_and_stops_everything_on_ctrl_c(tmp_path, commands):
    (tmp_path / "waiting.py").write_text(WAITING)
    run = commands("run", tmp_path / "waiting.py", tmp_path / "keys", "--clients", "a")
    until(lambda: len(listening(commands.family())) >= 2 or run.poll())
    family = commands.family()
    assert [each.ip for each in listening(family)] == ["127.0.0.1"] * 2
    assert {each.raddr.ip for each in sockets(family) if each.raddr} <= {"127.0.0.1"}
    children = [each.info["environ"] for each in family if each.pid != run.pid]
    assert {(each["FLWR_TELEMETRY_ENABLED"], each["FLWR_DISABLE_UPDATE_CHECK"]) for each in children} == {("0", "1")}
    run.send_signal(signal.SIGINT)
    assert run.wait(app.PATIENCE) == 130
    until(lambda: not commands.family())


def test_the_command_stops_everything_if_a_client_fails(tmp_path, commands):
    (tmp_path / "broken.py").write_text("import time\nclient = str\ndef serve(server):\n    time.sleep(1000)")
    run = commands("run", tmp_path / "broken.py", tmp_path / "keys", "--clients", "a", stderr=subprocess.PIPE)
    _, errors = run.communicate(timeout=app.PATIENCE)
    assert run.returncode == 1
    assert "must return a flower.Client" in errors
    assert "Traceback" not in errors
    until(lambda: not commands.family())
