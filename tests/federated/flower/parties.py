"""Three small clients, and a Grid that calls their ClientApps in this process."""

import threading
from functools import cache

import jax
import numpy as np
import optax
from flwr.app import Context, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.task_identity import TaskIdentity

import jaxunlearn as ju
from jaxunlearn.federated import flower
from jaxunlearn.federated.flower import keys, wire

NAMES = ("a", "b", "c")
RECIPE = ju.Recipe(
    lambda key: ju.nets.cnn(4, channels=1, widths=(8,), key=key), optax.sgd(0.2, 0.9), epochs=2, batch_size=16
)


def everyones_rows():
    """Four kinds of stripes, with clients of unequal size, and a person to every eight rows."""
    rng = np.random.default_rng(0)
    y, (down, across) = np.arange(192) % 4, np.indices((6, 6))
    patterns = np.stack([down % 2, across % 2, (down + across) % 2, down * 0]).astype(np.float32)
    x = patterns[y, ..., None] + rng.normal(0, 0.3, (192, 6, 6, 1)).astype(np.float32)
    return ju.Dataset(x, y, clients=np.repeat(NAMES, (48, 64, 80)), subjects=[f"person {at // 8}" for at in range(192)])


DATA = everyones_rows()


def rows_of(*names):
    return DATA[np.isin(DATA.clients, names)]


def client(name, kind=flower.Client, **options):
    rows = rows_of(name)
    return kind(ju.Dataset(rows.x, rows.y, subjects=rows.subjects), RECIPE, name=name, **options)


@cache
def simulated():
    return ju.federated.train(RECIPE, DATA, rounds=10, seed=1)


def assert_close(model, expected):
    assert jax.tree.structure(model.params) == jax.tree.structure(expected.params)
    for ours, theirs in zip(jax.tree.leaves(model), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


class Killed(BaseException):
    """Nothing of ours catches it, so the server's folder is left as a kill leaves it."""


class LocalGrid:
    """
    Attributes:
        apps: By the name of the key that each node holds.
        sent, received: A name and a packet, for each message and each reply.
        faults: By name, what becomes of that node's reply, if it is an update or a report.
        frozen: The nodes whose replies never come, and block whoever asks for them.
        pushes: How many rounds and surveys it carries before the server is killed.
    """

    def __init__(self, folder, names=NAMES, **clients):
        self.folder, self.sent, self.received, self.faults, self.frozen, self.pushes = folder, [], [], {}, (), np.inf
        self.apps = {name: (clients.get(name) or client(name)).client_app() for name in names}
        self.thaw, self._replies = threading.Event(), {}
        self._nodes = {each.name: 10 + at for at, each in enumerate((folder / "clients").iterdir())}
        self._keys = {name: keys.own_key(folder / "clients" / name) for name in self._nodes}

    def run(self, job, **options):
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
        job.server_app(self.folder / "server", **options)(self, Context(1, 1, {}, RecordDict(), {}))
        return job.result

    def get_nodes(self):
        return [NodeInfo(node_id=self._nodes[name], public_key=self._keys[name], name="a") for name in self.apps]

    def push_messages(self, messages):
        if messages[0].metadata.message_type in (wire.TRAIN, wire.SURVEY):
            if not self.pushes:
                raise Killed
            self.pushes -= 1
        for message in messages:
            (name,) = (name for name, node in self._nodes.items() if node == message.metadata.dst_node_id)
            self.sent.append((name, wire.from_content(message.content)))
            reply = self.apps[name](message, Context(1, self._nodes[name], {}, RecordDict(), {}))
            if reply.has_content() and message.metadata.message_type in (wire.TRAIN, wire.SURVEY):
                self.received.append((name, reply.content))
                reply.content = self.faults.get(name, lambda content: content)(reply.content)
            self._replies[message.object_id] = name, reply
            yield message.object_id

    def pull_messages(self, ids):
        name, reply = self._replies.pop(*ids)
        if name in self.frozen:
            self.thaw.wait()
        return [reply]
