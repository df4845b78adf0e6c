"""Flower's gRPC server, kept open from one job to the next."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import count
from typing import Any, TypeVar

import flwr.server
from flwr.server.superlink.fleet.grpc_bidi.grpc_bridge import GrpcBridge, InsWrapper, ResWrapper
from flwr.server.superlink.fleet.grpc_bidi.grpc_server import start_grpc_server
from flwr.supercore.address import is_port_in_use

from jaxunlearn.core.errors import InputError, require_number
from jaxunlearn.federated.flower.address import DEFAULT_ADDRESS, require_private
from jaxunlearn.federated.flower.exchange import MOST_CLIENTS, ExchangeStrategy

_Value = TypeVar("_Value")
_FAREWELL_SECONDS = 5.0


class Server(AbstractContextManager["Server"]):
    """Listens from its creation until `close`, or the end of its `with` block. Clients stay between jobs.

    Args:
        address: The host and port to bind. Port 0 takes a free one, and `.address` then says which.
        timeout: Seconds for a client to answer, its compilation included. After that it has dropped out.
        certificates: For TLS, the PEM bytes of the authority's certificate, the server's, and the server's key.
            Without them, the address must be a loopback one.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float = 600.0,
        certificates: tuple[bytes, bytes, bytes] | None = None,
    ) -> None:
        require_private(address, "certificates=(authority, certificate, key)", tls=certificates is not None)
        require_number("timeout", timeout)
        # Flower would end the process on either of these.
        if certificates is not None and [type(part) for part in certificates] != [bytes] * 3:
            raise InputError("certificates must be three PEM files as bytes: authority, certificate and private key.")
        if is_port_in_use(address):
            raise InputError(
                f"Cannot listen on {address}: it is in use, or not this machine's. Port 0 takes a free one."
            )
        self._timeout, self._connections, self._closed = timeout, _Connections(), False
        self._flower = flwr.server.Server(client_manager=self._connections)
        # With fewer threads than clients, some would start only when others have finished.
        self._flower.set_max_workers(MOST_CLIENTS)
        self._grpc = start_grpc_server(self._connections, address, MOST_CLIENTS, certificates=certificates)
        self.address: str = self._grpc.bound_address

    def run(self, job: ExchangeStrategy[_Value]) -> _Value:
        """Run a `Training` or a `Forgetting` to its end, and return its `result`, which raises if a request failed."""
        if not isinstance(job, ExchangeStrategy):
            raise InputError(f"job must be a Training or a Forgetting, not {type(job).__name__}.")
        if self._closed:
            raise InputError("This server is closed. Run its jobs inside the with block.")
        self._flower.set_strategy(job)
        job.initialize_parameters(self._connections)
        # `fit` wants the number of rounds beforehand, which forgetting does not know.
        rounds = count(1)
        while job.running:
            self._flower.fit_round(next(rounds), self._timeout)
        return job.result

    def close(self) -> None:
        """Tell the clients to leave, and stop listening."""
        self._closed = True
        try:
            self._flower.disconnect_all_clients(_FAREWELL_SECONDS)
        finally:
            self._grpc.stop(grace=1).wait(_FAREWELL_SECONDS)

    def __exit__(self, *error: object) -> None:
        self.close()


class _Connections(flwr.server.SimpleClientManager):
    def register(self, client: Any) -> bool:
        client.bridge = _TimedBridge(client.bridge, partial(self.unregister, client))
        return super().register(client)

    def unregister(self, client: Any) -> None:
        # The timer and gRPC may both get here.
        with self._cv:
            super().unregister(client)

    def all(self) -> dict[str, Any]:
        return self.clients.copy()


class _TimedBridge:
    """Flower's own clock starts once a message is sent, so a client that has stopped reading would hang it."""

    def __init__(self, bridge: GrpcBridge, unregister: Callable[[], None]) -> None:
        self._bridge, self._unregister = bridge, unregister

    def request(self, ins_wrapper: InsWrapper) -> ResWrapper:
        assert ins_wrapper.timeout is not None
        timer = threading.Timer(ins_wrapper.timeout, self.close)
        timer.daemon = True
        timer.start()
        try:
            return self._bridge.request(ins_wrapper)
        finally:
            timer.cancel()

    def close(self) -> None:
        self._unregister()
        self._bridge.close()
