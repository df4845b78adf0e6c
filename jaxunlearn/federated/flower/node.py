"""A SuperNode of our own, whose messages a ClientApp answers in this process.

Left to itself, a SuperNode starts a process for each message, which imports JAX and loads the rows again, and it runs
whatever code the server sends.
"""

import contextlib
import logging
import secrets
import ssl
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil
from flwr.app import Message
from flwr.clientapp import ClientApp
from flwr.common.constant import SubStatus
from flwr.common.serde import context_from_proto
from flwr.proto.node_pb2 import Node
from flwr.proto.runtime_pb2 import PullAppMessagesRequest, PullTaskInputRequest, PushTaskOutputRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError, pull_and_inflate_object_from_tree
from flwr.supernode.runtime.run_clientapp import push_message

from jaxunlearn.core.errors import InputError
from jaxunlearn.federated.flower import keys, processes, wire
from jaxunlearn.federated.flower.gate import listing_path
from jaxunlearn.federated.flower.runtime import Api

log = logging.getLogger(__name__)

_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 10.0


class _Lost(Exception):
    """The SuperNode must start again. Not one of httpx's errors, which reading the client's rows could raise too."""


class Membership:
    """Starts the SuperNode again whenever it ends, as it does when the SuperLink that knew it has gone."""

    def __init__(self, address: str, folder: Path, timeout: float) -> None:
        self._host, port = processes.host_and_port(address)
        self._address, self._folder, self._timeout = processes.address_of(self._host, port), folder, timeout
        self._key, self._tls = keys.own_key(folder), keys.trusting(folder)
        self._heard, self._trouble = time.monotonic(), ""

    def serve(self, app: ClientApp) -> None:
        """Until the server says farewell. An error of the app ends it too, and stays in this process."""
        with keys.claimed(self._folder, "client"):
            while True:
                self._await_server()
                try:
                    with self._supernode() as api:
                        while self._answered(api, app):
                            self._heard, self._trouble = time.monotonic(), ""
                        return
                except _Lost as error:
                    self._note(f"{error} {processes.last_words(self._folder / 'supernode.log')}")
                # A SuperLink refuses a key for up to a minute after its last holder vanished.
                time.sleep(min(max((time.monotonic() - self._heard) / 10, _RETRY_SECONDS), _LONGEST_RETRY_SECONDS))

    def _await_server(self) -> None:
        url, proxied = f"https://{self._address}{listing_path(self._key)}", self._host not in keys.LOOPBACK
        while True:
            self._require_time()
            try:
                status = httpx.get(url, verify=self._tls, trust_env=proxied).status_code
            except httpx.TransportError as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    raise InputError(
                        f"{self._folder / keys.AUTHORITY} does not vouch for the server at {self._address}: {error}. "
                        "Use that server's authority, and the host that its keys were made for."
                    ) from error
                self._note(repr(error))
                time.sleep(_RETRY_SECONDS)
                continue
            if status == httpx.codes.FORBIDDEN:
                raise InputError(
                    f"The server at {self._address} does not list the key in {self._folder}. Its owner must add it to "
                    f"{keys.LIST}, and start the server again."
                )
            return

    @contextlib.contextmanager
    def _supernode(self) -> Iterator[Api]:
        # Without it, any user of this machine could take the node's messages.
        secret, secret_file, port = secrets.token_bytes(32), self._folder / ".secret", processes.free_port()
        secret_file.unlink(missing_ok=True)
        secret_file.touch(0o600, exist_ok=False)
        secret_file.write_bytes(secret)
        options = {
            "superlink": self._address,
            "root-certificates": self._folder / keys.AUTHORITY,
            "auth-supernode-private-key": self._folder / keys.KEY,
            "max-retries": 3,
            "isolation": "process",
            "superexec-auth-secret-file": secret_file,
            "host": "127.0.0.1",
            "port": port,
        }
        arguments = [f"--{name}={value}" for name, value in options.items()]
        with (self._folder / "supernode.log").open("wb") as output:
            node = processes.started(f"{__package__}.supernode", arguments, self._folder, stdout=output, stderr=output)
        try:
            while not _is_listening(node, port):
                self._require_time()
                time.sleep(0.1)
            with Api(f"http://127.0.0.1:{port}", ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), {}, secret) as api:
                yield api
        finally:
            processes.stop(node)
            secret_file.unlink(missing_ok=True)

    def _answered(self, node: Api, app: ClientApp) -> bool:
        """Waits for one message. False if it is the farewell."""
        with _lost_on_error():
            while not (token := node.acquire(TaskType.CLIENT_APP)):
                self._require_time()
                time.sleep(processes.pause(self._heard))
        with node.task(token) as api:
            with _lost_on_error():
                context = context_from_proto(api.PullTaskInput(PullTaskInputRequest()).context)
                message = self._message(api, Node(node_id=context.node_id), context.run_id)
            if message.metadata.message_type == wire.FAREWELL:
                return False
            reply = app(message, context)
            with _lost_on_error():
                push_message(api, reply, context)
                api.PushTaskOutput(PushTaskOutputRequest(sub_status=SubStatus.COMPLETED))
        return True

    def _message(self, api: Api, node: Node, run: int) -> Message:
        """A SuperNode offers a task before it has the message, and the message before it has the arrays."""
        while not (trees := api.PullMessages(PullAppMessagesRequest()).message_object_trees):
            self._require_time()
            time.sleep(0.02)
        message = pull_and_inflate_object_from_tree(
            trees[0],
            calls.make_pull_object_fn_protobuf(api.PullObject, node, run),
            calls.make_confirm_message_received_fn_protobuf(api.ConfirmMessageReceived, node, run),
            return_type=Message,
            max_time=self._timeout,
            max_tries_per_object=None,
            initial_backoff=0.02,
            backoff_cap=0.5,
        )
        vars(message.metadata)["_message_id"] = trees[0].object_id  # as Flower does: it has no setter
        return message

    def _note(self, trouble: str) -> None:
        if not self._trouble:
            log.info("Waiting for the server at %s.", self._address)
        self._trouble = f" The last error: {trouble}"

    def _require_time(self) -> None:
        if time.monotonic() > self._heard + self._timeout:
            raise TimeoutError(
                f"The server at {self._address} has sent nothing for {self._timeout:g} s.{self._trouble}"
            )


@contextlib.contextmanager
def _lost_on_error() -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, ObjectPullError) as error:
        raise _Lost(f"The SuperNode failed: {error!r}.") from error


def _is_listening(node: subprocess.Popen[bytes], port: int) -> bool:
    """Asked of the system, since another program could have taken the port."""
    if node.poll() is not None:
        raise _Lost("The SuperNode ended.")
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(node.pid)
        # On Windows a virtual environment's Python is a launcher, with the real one as its child.
        sockets = [each for process in (parent, *parent.children()) for each in process.net_connections("tcp")]
        return any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in sockets)
    return False
