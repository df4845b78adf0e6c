"""The deployment on Flower, over real sockets on 127.0.0.1."""

import contextlib
import dataclasses
import datetime
import ipaddress
import json
import os
import pickle
import queue
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
import optax
import psutil
import pytest

import jaxunlearn as ju

if not find_spec("flwr") and os.environ.get("JAXUNLEARN_REQUIRE_PEERS") != "1":
    pytest.skip("needs Flower: install the flower extra", allow_module_level=True)

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")

import flwr
import grpc
from flwr.common import Code, Parameters, Status, serde
from flwr.proto.transport_pb2 import ClientMessage
from flwr.proto.transport_pb2_grpc import FlowerServiceStub

from jaxunlearn.federated import flower
from jaxunlearn.federated.flower import wire
from jaxunlearn.federated.messages import Instruction, Query
from jaxunlearn.federated.model import first_global_model
from jaxunlearn.federated.weights import weights_of
from tests.federated.federations import COLUMNS, TABLE_RECIPE, TABLE_ROWS, table

NAMES = ("a", "b", "c")
RECIPE = ju.Recipe(
    lambda key: ju.nets.cnn(4, channels=1, widths=(8,), key=key), optax.sgd(0.2, 0.9), epochs=2, batch_size=16
)
METHOD = ju.federated.ClassPruning()
KERNEL = "params/output/kernel"
# Only to turn a hang into a failure. It is well below the servers' own timeout, which must not be what ends a wait.
PATIENCE = 150


def everyones_rows():
    """Four kinds of stripes, with clients of unequal size."""
    rng = np.random.default_rng(0)
    y, (down, across) = np.arange(192) % 4, np.indices((6, 6))
    patterns = np.stack([down % 2, across % 2, (down + across) % 2, down * 0]).astype(np.float32)
    x = patterns[y, ..., None] + rng.normal(0, 0.3, (192, 6, 6, 1)).astype(np.float32)
    return ju.Dataset(x, y, clients=np.repeat(NAMES, (48, 64, 80)))


DATA = everyones_rows()


def rows_of(*names):
    return DATA[np.isin(DATA.clients, names)]


def own_rows(name):
    return ju.Dataset(rows_of(name).x, rows_of(name).y)


def with_kernel(change):
    def fault(message):
        update = wire.decode_reply(message)
        weights = {**update.weights, KERNEL: change(update.weights[KERNEL])}
        return wire.encode_reply(dataclasses.replace(update, weights=weights))

    return fault


def with_tensors(change):
    return lambda message: dataclasses.replace(message, parameters=Parameters(change(message.parameters.tensors), ""))


def with_header(**fields):
    return lambda message: dataclasses.replace(
        message, metrics={"header": json.dumps(json.loads(message.metrics["header"]) | fields)}
    )


def as_statistics(message):
    return wire.encode_reply(ju.federated.client_statistics(first_global_model(RECIPE, 0), own_rows("c"), client="c"))


def as_pickle(message):
    return with_header(arrays=[[KERNEL, "|O", [1]]])(with_tensors(lambda _: [pickle.dumps([1.0])])(message))


# What client "c" does to its update in a job with this seed, and what the server must then say.
FAULTS = {
    101: (with_kernel(lambda kernel: kernel[1:]), f"has '{KERNEL}' in the shape (7, 4), not (8, 4)"),
    102: (with_kernel(lambda kernel: np.where(kernel == kernel.max(), np.nan, kernel)), f"infinity in '{KERNEL}'"),
    103: (with_tensors(lambda tensors: [raw[:-1] for raw in tensors]), "cannot be read"),
    104: (lambda message: dataclasses.replace(message, metrics={"header": "{"}), "cannot be read"),
    105: (as_pickle, "cannot be read"),
    106: (with_header(version=2), "format 2"),
    107: (with_header(client="a"), "is signed 'a'"),
    108: (with_header(rows=-1), "claims -1.0 rows"),
    109: (as_statistics, "is of kind Statistics, not Update"),
    110: (lambda message: dataclasses.replace(message, status=Status(Code.FIT_NOT_IMPLEMENTED, "no")), "a failure"),
}


class Unreliable(flower.Client):
    def fit(self, ins):
        message, task = super().fit(ins), json.loads(ins.config["header"])["task"]
        return FAULTS[task["seed"]][0](message) if task.get("seed") in FAULTS else message


def in_background(function, *arguments, **options):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def run(server, job):
    return in_background(server.run, job).result(PATIENCE)


def joined(name, server, **options):
    """A client in a thread of this process."""
    return in_background(flower.Client(own_rows(name), RECIPE, name=name).join, server.address, **options)


def assert_close(model, expected):
    assert jax.tree.structure(model.params) == jax.tree.structure(expected.params)
    for ours, theirs in zip(jax.tree.leaves(model), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def tapped(job, messages):
    """Notes every reply as Flower hands it over."""
    aggregate = job.aggregate_fit

    def noting(number, results, failures):
        messages.extend(message for _, message in results)
        return aggregate(number, results, failures)

    job.aggregate_fit = noting
    return job


@pytest.fixture(scope="module")
def deployment():
    """One server and three clients, taken through both jobs."""
    seen = {"replies": []}
    with flower.Server("127.0.0.1:0") as server:
        for name in NAMES:
            joined(name, server)
        job = flower.Training(RECIPE, clients=NAMES, rounds=4, seed=1)
        model = seen["trained"] = run(server, tapped(job, seen["replies"]))
        job = flower.Forgetting(model, [2], METHOD, clients=NAMES, seed=5)
        seen["forgotten"] = run(server, tapped(job, seen["replies"]))
    return seen


@pytest.fixture(scope="module")
def simulated():
    return ju.federated.train(RECIPE, DATA, rounds=4, seed=1)


def test_training_matches_the_simulation(deployment, simulated):
    assert_close(deployment["trained"], simulated)
    assert (deployment["trained"].predict(DATA) == DATA.y).mean() > 0.9


def test_forgetting_matches_the_simulation(deployment, simulated, tmp_path):
    outcome, expected = deployment["forgotten"], ju.unlearn(simulated, DATA, ju.Request.classes([2]), METHOD, seed=5)
    assert_close(outcome.model, expected.model)
    assert outcome.model.pruned == expected.model.pruned != {}
    assert outcome.status == expected.status
    assert jax.tree.structure(outcome.model) == jax.tree.structure(deployment["trained"])
    assert outcome.diagnostics["rounds"] > 0
    for name in ("rounds", "surveys", "bytes", "missing", "refused", "edits_output_layer", "class_accuracy"):
        assert outcome.diagnostics[name] == expected.diagnostics[name], name
    ju.save(outcome.model, tmp_path / "model")
    loaded = ju.load(tmp_path / "model", recipe=RECIPE)
    assert outcome.guarantee == loaded.guarantee == ju.Guarantee("empirical")


def test_forgetting_with_validation_rows_on_the_server(simulated):
    unseen = ju.Dataset(DATA.x + np.float32(0.01), DATA.y, ids=DATA.ids + len(DATA))
    with flower.Server("127.0.0.1:0") as server:
        for name in NAMES:
            joined(name, server)
        outcome = run(server, flower.Forgetting(simulated, [2], METHOD, clients=NAMES, validation=unseen))
    expected = ju.unlearn(simulated, DATA, ju.Request.classes([2]), METHOD, validation=unseen)
    assert outcome.diagnostics["measured_on"] == "validation"
    assert_close(outcome.model, expected.model)
    # The old fingerprint would make the next request refuse the rows that remain.
    ju.unlearn(outcome.model, expected.data, ju.Request.classes([1]), METHOD, throw=False)


def test_a_failed_request_raises_and_no_later_one_is_ok(simulated, tmp_path):
    def forget(model, label, method=None, **options):
        return run(server, flower.Forgetting(model, [label], method, clients=NAMES, **options))

    idle = ju.federated.ClassPruning(ratio=0, rounds=0)
    with flower.Server("127.0.0.1:0") as server:
        for name in NAMES:
            joined(name, server)
        with pytest.raises(ju.ForgettingError, match=r"missed its target.*class_accuracy 1") as caught:
            forget(simulated, 2, idle)
        assert forget(simulated, 2, idle, throw=False).status == caught.value.result.status == "target_not_reached"
        ju.save(caught.value.result.model, tmp_path)
        failed = ju.load(tmp_path, recipe=RECIPE)
        assert forget(simulated, 1).status == "ok"
        with pytest.raises(ju.ForgettingError, match="earlier request") as caught:
            forget(failed, 1)
    later = caught.value.result
    assert later.status == "target_not_reached"
    with pytest.raises(ju.ForgettingError, match="earlier request"):
        ju.unlearn(later.model, DATA[~np.isin(DATA.y, [1, 2])], ju.Request.classes([0]))


def test_a_second_request_does_not_train_on_a_class_that_the_clients_kept(simulated):
    with flower.Server("127.0.0.1:0") as server:
        for name in NAMES:
            joined(name, server)
        first = run(server, flower.Forgetting(simulated, [2], clients=NAMES))
        second = run(server, flower.Forgetting(first.model, [1], clients=NAMES))
    assert second.status == "ok"
    assert not np.isin(second.model.predict(DATA), [1, 2]).any()


def test_clients_go_by_column_name():
    """Each holds its columns in an order of its own."""
    orders = {"a": COLUMNS, "b": COLUMNS[::-1], "c": COLUMNS[1:] + COLUMNS[:1]}
    data, kept = table(COLUMNS, clients=np.resize(NAMES, TABLE_ROWS)), []
    method = ju.federated.ClassPruning(ratio=0)
    with flower.Server("127.0.0.1:0") as server:
        for name, order in orders.items():
            client = flower.Client(table(order)[data.clients == name], TABLE_RECIPE, name=name)
            in_background(client.join, server.address)
        job = flower.Training(TABLE_RECIPE, clients=NAMES, rounds=3, on_round=lambda _, model: kept.append(model))
        model = run(server, job)
        revoked = ju.unlearn(model, data, ju.Request.features([0]), ju.federated.Retrain())
        outcome = run(server, flower.Forgetting(revoked.model, [1], method, clients=NAMES))
    expected = ju.federated.train(TABLE_RECIPE, data, rounds=3)
    assert_close(model, expected)
    for each in (model, kept[-1]):
        np.testing.assert_array_equal(each.predict(table(orders["b"])), expected.predict(data))
    expected = ju.unlearn(revoked.model, revoked.data, ju.Request.classes([1]), method).model
    assert_close(outcome.model, expected)
    np.testing.assert_array_equal(outcome.model.predict(table(orders["b"])), expected.predict(data))


def test_a_bad_reply_is_refused_by_name_and_the_others_go_on():
    with flower.Server("127.0.0.1:0") as server:
        joined("a", server)
        in_background(Unreliable(own_rows("c"), RECIPE, name="c").join, server.address)
        for seed, (_, message) in FAULTS.items():
            job = flower.Training(RECIPE, clients=["a", "c"], rounds=2, seed=seed)
            model = run(server, job)
            assert len(job.refused) == 2, message
            assert all("client 'c'" in reason and message in reason for reason in job.refused), job.refused
            assert job.traffic["missing"] == 0
            assert_close(model, ju.federated.train(RECIPE, rows_of("a"), rounds=2, seed=seed))


PROCESS = """
import os, signal, sys
import numpy as np, optax
import jaxunlearn as ju

ju.federated.train
assert "flwr" not in sys.modules
sys.modules["flwr"] = None
try:
    import jaxunlearn.federated.flower
except ju.UnsupportedError as error:
    print(error, flush=True)
del sys.modules["flwr"]
from jaxunlearn.federated import flower
import flwr.client
from flwr.supercore import telemetry

assert (telemetry.FLWR_TELEMETRY_ENABLED, os.environ["FLWR_DISABLE_UPDATE_CHECK"]) == ("0", "1")
build = lambda key: ju.Model.from_fn(lambda w, x: x @ w, np.zeros((2, 2), "f"))
recipe = ju.Recipe(build, optax.sgd(1), epochs=1, batch_size=2)
client = flower.Client(ju.Dataset(np.eye(2, dtype="f"), [0, 1]), recipe, name="c")
# Flower's own launcher, to show that the client and the server speak its protocol.
flwr.client.start_client(server_address=sys.argv[1], client=client)
client.fit = lambda ins: os.kill(os.getpid(), signal.SIGKILL)
client.join(sys.argv[2])
"""


def test_a_process_imports_flower_without_telemetry_joins_by_its_launcher_and_when_killed_is_a_drop_out(tmp_path):
    def build(key):
        return ju.Model.from_fn(lambda w, x: x @ w, np.zeros((2, 2), "f"))

    recipe = ju.Recipe(build, optax.sgd(1), epochs=1, batch_size=2)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FLWR_")}
    environment |= {"FLWR_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu", "no_grpc_proxy": "127.0.0.1"}
    with flower.Server("127.0.0.1:0") as second, contextlib.ExitStack() as stack:
        with flower.Server("127.0.0.1:0") as first:
            command = [sys.executable, "-c", PROCESS, first.address, second.address]
            process = stack.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            assert re.search(r"pip install.*\[flower\]", process.stdout.readline())
            model = run(first, flower.Training(recipe, clients=["c"], rounds=1))
        step = (np.eye(2) - 0.5) / 2
        np.testing.assert_allclose(model.params, step, atol=1e-6)
        in_background(flower.Client(ju.Dataset(np.eye(2, dtype="f"), [1, 0]), recipe, name="a").join, second.address)
        job = flower.Training(recipe, clients=["a", "c"], rounds=1)
        np.testing.assert_allclose(run(second, job).params, -step, atol=1e-6)
        assert process.wait(PATIENCE) == -signal.SIGKILL
    assert (job.traffic["missing"], job.refused) == (1, ())


def test_clients_send_only_weights_and_class_statistics(deployment):
    """Every byte of every reply is accounted for, without the decoder's help."""
    weights = {path: list(values.shape) for path, values in weights_of(deployment["trained"]).items()}
    counts = {"rows": [4], "correct": [4]}
    allowed = {
        "Update": [weights],
        "Statistics": [counts, counts | {"activations/layers/0/conv/kernel": [4, 8]}],
    }
    forms = set()
    for message in deployment["replies"]:
        assert list(message.metrics) == ["header"]
        assert not message.status.message
        header = json.loads(message.metrics["header"])
        kind, table, name = header.pop("kind"), header.pop("arrays"), header.pop("client")
        forms.add((kind, allowed[kind].index({path: shape for path, _, shape in table})))
        sizes = [np.dtype(dtype).itemsize * np.prod(shape) for _, dtype, shape in table]
        assert list(map(len, message.parameters.tensors)) == sizes
        rest = {"rows": message.num_examples} if kind == "Update" else {"inputs": ["float32", 6, 6, 1]}
        assert header == {"version": 1, **rest}
        assert message.num_examples <= len(rows_of(name))
    assert len(forms) == 3


def test_a_repeated_or_unknown_name_is_turned_away():
    with flower.Server("127.0.0.1:0") as server:
        first = joined("a", server)
        alone = run(server, flower.Training(RECIPE, clients=["a"], rounds=1))
        second, stranger = joined("a", server), joined("c", server)
        # It waits for "b", who comes only once both have been dealt with.
        job = flower.Training(RECIPE, clients=["a", "b"], rounds=1)
        running = in_background(server.run, job)
        with pytest.raises(ju.InputError, match="A second connection calls itself client 'a'"):
            second.result(PATIENCE)
        with pytest.raises(ju.InputError, match="'c', which is not among the clients 'a', 'b'"):
            stranger.result(PATIENCE)
        last = joined("b", server)
        assert_close(running.result(PATIENCE), ju.federated.train(RECIPE, rows_of("a", "b"), rounds=1))
    assert len(job.refused) == 2
    assert first.result(PATIENCE) is last.result(PATIENCE) is None
    assert_close(alone, ju.federated.train(RECIPE, rows_of("a"), rounds=1))


def test_a_client_that_stops_reading_times_out():
    """The model is too large for the buffers on the way, so the server's send never completes."""
    large = dataclasses.replace(RECIPE, build=lambda key: ju.Model.from_fn(np.dot, np.zeros(2**23, np.float32)))
    name = serde.get_properties_res_to_proto(flwr.common.GetPropertiesRes(wire.OK, {"name": "a"}))
    outgoing = queue.SimpleQueue()
    outgoing.put(ClientMessage(get_properties_res=name))
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    with flower.Server("127.0.0.1:0", timeout=1) as server, grpc.insecure_channel(server.address, options) as channel:
        stream = FlowerServiceStub(channel).Join(iter(outgoing.get, None))
        job = flower.Training(large, clients=["a"], rounds=2)
        with pytest.raises(ju.SolverError, match="No client answered"):
            run(server, job)
        stream.cancel()
    outgoing.put(None)
    assert (job.traffic["missing"], job.refused) == (2, ())


def test_a_client_whose_connection_broke_joins_again():
    broken = threading.Event()

    class Cut(flower.Client):
        def fit(self, ins):
            if not broken.is_set():
                (proxy,) = server._connections.all().values()
                proxy.bridge.close()
                broken.set()
            return super().fit(ins)

    def until_back(number, model):
        assert server._connections.wait_for(1, PATIENCE)

    with flower.Server("127.0.0.1:0") as server:
        client = in_background(Cut(own_rows("a"), RECIPE, name="a").join, server.address)
        job = flower.Training(RECIPE, clients=["a"], rounds=2, on_round=until_back)
        run(server, job)
    assert client.result(PATIENCE) is None
    assert job.traffic["missing"] == 1


def test_nobody_waits_for_ever():
    with flower.Server("127.0.0.1:0") as server:
        with pytest.raises(ju.SolverError, match="No client answered"):
            run(server, flower.Training(RECIPE, clients=NAMES, rounds=2, wait=0.1))
        with pytest.raises(TimeoutError, match=f"{server.address} has sent nothing"):
            joined("a", server, timeout=0.3).result(PATIENCE)


def test_flowers_own_loop_runs_a_job():
    job = flower.Training(RECIPE, clients=["a"], rounds=2)
    with flower.Server("127.0.0.1:0") as server:
        joined("a", server)
        loop = flwr.server.Server(client_manager=server._connections, strategy=job)
        with pytest.raises(ju.SolverError, match="has not finished"):
            _ = job.result
        in_background(loop.fit, num_rounds=5, timeout=600).result(PATIENCE)
        with pytest.raises(ju.InputError, match="runs once"):
            server.run(job)
    assert_close(job.result, ju.federated.train(RECIPE, rows_of("a"), rounds=2))


def self_signed():
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day, pem = datetime.datetime.now(datetime.UTC), datetime.timedelta(1), serialization.Encoding.PEM
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).add_extension(hosts, False)
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return builder.sign(key, hashes.SHA256()).public_bytes(pem), private


def test_tls():
    certificate, key = self_signed()
    with flower.Server("127.0.0.1:0", certificates=(certificate, certificate, key)) as server:
        joined("a", server, root_certificates=certificate)
        left_out = [joined("b", server, timeout=1), joined("c", server, timeout=1, root_certificates=self_signed()[0])]
        job = flower.Training(RECIPE, clients=["a"], rounds=1)
        run(server, job)
        assert all(isinstance(client.exception(PATIENCE), TimeoutError) for client in left_out)
        assert len(server._connections) == 1
    assert (job.traffic["missing"], job.refused) == (0, ())


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1", "server.invalid", "127.0.0.1.invalid"])
def test_plaintext_is_refused_off_loopback_before_any_socket_is_made(host, monkeypatch):
    class Reached(Exception):
        pass

    def reached(*arguments, **options):
        raise Reached

    client = flower.Client(own_rows("a"), RECIPE, name="a")
    for module, name in ((socket, "socket"), (grpc, "server"), (grpc, "insecure_channel"), (grpc, "secure_channel")):
        monkeypatch.setattr(module, name, reached)
    for name in ("is_port_in_use", "start_grpc_server"):
        monkeypatch.setattr(f"jaxunlearn.federated.flower.server.{name}", reached)
    with pytest.raises(ju.InputError, match=r"not a loopback address.*certificates="):
        flower.Server(f"{host}:8080")
    with pytest.raises(ju.InputError, match=r"not a loopback address.*root_certificates="):
        client.join(f"{host}:8080")
    with pytest.raises(Reached):
        flower.Server(f"{host}:8080", certificates=(b"", b"", b""))
    with pytest.raises(Reached):
        client.join(f"{host}:8080", root_certificates=b"")
    for own in ("localhost", "[::1]", "127.0.0.2"):
        with pytest.raises(Reached):
            flower.Server(f"{own}:8080")


def test_a_client_gets_integer_buffers_and_revoked_columns():
    def build(key):
        model = ju.Model.from_fn(np.dot, jax.random.normal(key, (9, 2)))
        return model.replace(state={"order": jax.random.permutation(key, 9)})

    recipe = dataclasses.replace(RECIPE, build=build)
    sent, like = first_global_model(recipe, 1), first_global_model(recipe, 0)
    sent = sent.replace(history=sent.history._replace(revoked=(4,)))
    assert not np.array_equal(sent.state["order"], like.state["order"])
    message = wire.encode_instruction(Instruction(sent, ("a",), Query(without=(1,))))
    model, task = wire.decode_instruction(message, like)
    assert_close(model, sent)
    assert (model.revoked, task) == ((4,), Query(without=(1,)))
    with pytest.raises(ju.InputError, match="not the one that this client's recipe builds"):
        flower.Client(own_rows("a"), RECIPE, name="a").fit(message)


@pytest.mark.parametrize("form", [lambda a, b: {"user": a, "item": b}, lambda a, b: (a, b)], ids=["dict", "tuple"])
def test_the_form_of_several_inputs_crosses_the_wire(form):
    inputs = form(np.zeros(0, np.int32), np.zeros((0, 3), np.float32))
    sent = ju.federated.Statistics("a", np.ones(2), np.ones(2), {}, inputs)
    assert repr(wire.decode_reply(wire.encode_reply(sent)).inputs) == repr(jax.tree.map(np.asarray, inputs))


def test_bad_settings_are_named():
    model = first_global_model(RECIPE, 0)
    odd = [(3, "must list"), ("ab", "must list"), ([], "must list"), ([1, "1"], "repeats '1'"), (range(1001), "limit")]
    for clients, reason in odd:
        with pytest.raises(ju.InputError, match=reason):
            flower.Training(RECIPE, clients=clients, rounds=1)
    for classes in (["cat"], [-1], []):
        with pytest.raises(ju.RequestError, match="integer labels"):
            flower.Forgetting(model, classes, clients=NAMES)
    with pytest.raises(ju.InputError, match="their own recipes"):
        flower.Forgetting(model, [1], ju.federated.ClassPruning(dropout=0.1), clients=NAMES)
    with pytest.raises(ju.InputError, match=r"optimizer cannot be sent.*Client's recipe"):
        flower.Forgetting(model, [1], ju.federated.ClassPruning(optimizer=optax.sgd(0.1)), clients=NAMES)
    with pytest.raises(ju.InputError, match="through jit"):
        flower.Forgetting(jax.jit(lambda model: model)(model), [1], ju.federated.ClassPruning(RECIPE), clients=NAMES)
    with pytest.raises(ju.InputError, match="does not know its recipe"):
        flower.Forgetting(RECIPE.build(jax.random.key(0)), [1], clients=NAMES)
    with pytest.raises(ju.UnsupportedError, match="not Retrain"):
        flower.Forgetting(model, [1], ju.federated.Retrain(), clients=NAMES)
    with pytest.raises(ju.InputError, match="a host and a port"):
        flower.Server("127.0.0.1")
    with flower.Server("127.0.0.1:0") as server, pytest.raises(ju.InputError, match="in use"):
        flower.Server(server.address)
    with pytest.raises(ju.InputError, match="closed"):
        server.run(flower.Training(RECIPE, clients=NAMES, rounds=1))


@contextlib.contextmanager
def example():
    """With its client processes, once it has started them."""
    script = Path(__file__).resolve().parents[2] / "examples" / "federated_flower.py"
    with psutil.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as process:
        clients = []
        try:
            served = re.match(r"Serving (\d) clients on 127\.0\.0\.1:", process.stdout.readline())
            clients = process.children()
            assert len(clients) == int(served[1]) > 1
            yield process
            assert not any(client.is_running() for client in clients)
        finally:
            for each in [process, *clients]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()


def test_the_example_forgets_a_digit():
    with example() as process:
        output, _ = process.communicate(timeout=2 * PATIENCE)
    assert process.returncode == 0
    assert "Forgot:  test accuracy 0.0% on digit 3" in output
    assert "Status ok, guarantee empirical" in output


def test_the_example_stops_its_clients_on_ctrl_c():
    with example() as process:
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 1
