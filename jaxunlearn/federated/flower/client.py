"""A Flower client over one party's own rows."""

import logging
import queue
import threading
import time
from functools import partial
from typing import Any

import flwr.client
import grpc
from flwr.common import FitIns, FitRes, GetPropertiesIns, GetPropertiesRes, serde
from flwr.proto.transport_pb2 import ClientMessage, ServerMessage
from flwr.proto.transport_pb2_grpc import FlowerServiceStub
from flwr.supercore.grpc import GRPC_MAX_MESSAGE_LENGTH

from jaxunlearn.core.data.dataset import Dataset, require_dataset
from jaxunlearn.core.errors import InputError, UnsupportedError, require_number
from jaxunlearn.federated.client.statistics import client_statistics
from jaxunlearn.federated.client.training import client_update
from jaxunlearn.federated.flower import wire
from jaxunlearn.federated.flower.address import DEFAULT_ADDRESS, is_loopback, require_private
from jaxunlearn.federated.messages import Round
from jaxunlearn.federated.model import first_global_model
from jaxunlearn.training.recipe import Recipe, require_recipe

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


class _BrokenStream(Exception):
    """Kept apart from gRPC's errors, which reading the client's own rows could raise too."""


class Client(flwr.client.Client):
    """Answers a server with `client_update` and `client_statistics`. Its rows never leave the process.

    Args:
        data: Its own rows.
        recipe: How it trains. It must build the server's network, whose weights then replace those built.
        name: One of the job's `clients`. With the job's seed it decides the batches, as in a simulation.
    """

    def __init__(self, data: Dataset, recipe: Recipe, *, name: int | str) -> None:
        require_dataset("data", data)
        require_recipe(recipe)
        self._data, self._recipe, self._name = data, recipe, str(name)
        self._like = first_global_model(recipe, 0)

    def join(
        self, address: str = DEFAULT_ADDRESS, *, timeout: float = 3600.0, root_certificates: bytes | None = None
    ) -> None:
        """Answer the server until it closes. If it is not up yet, or the connection breaks, try again.

        Args:
            timeout: Seconds without a word from the server, after which this raises TimeoutError.
            root_certificates: For TLS, the PEM bytes of the authority that signed the server's certificate.
                Without them, the address must be a loopback one.
        """
        require_number("timeout", timeout)
        if not isinstance(root_certificates, bytes | None):
            raise InputError(f"root_certificates must be a PEM file as bytes, not {type(root_certificates).__name__}.")
        require_private(address, "root_certificates=", tls=root_certificates is not None)
        # Flower's `start_client` neither times out nor reconnects.
        deadline, trouble = time.monotonic() + timeout, ""
        while time.monotonic() < deadline:
            outgoing: queue.SimpleQueue[ClientMessage | None] = queue.SimpleQueue()
            with _channel(address, root_certificates) as channel:
                stream = FlowerServiceStub(channel).Join(iter(outgoing.get, None))
                try:
                    while not (message := _received(stream, deadline)).HasField("reconnect_ins"):
                        outgoing.put(self._answer(message))
                        deadline, trouble = time.monotonic() + timeout, ""
                    return
                except _BrokenStream as error:
                    if time.monotonic() >= deadline:
                        break
                    if not trouble:
                        log.warning("No connection to %s; trying again. %s", address, error)
                    trouble = f" The last error: {error}"
                finally:
                    stream.cancel()
                    # Ends gRPC's sending thread.
                    outgoing.put(None)
            time.sleep(_RETRY_SECONDS)
        raise TimeoutError(f"The server at {address} has sent nothing for {timeout:g} s.{trouble}")

    def get_properties(self, ins: GetPropertiesIns) -> GetPropertiesRes:
        if "refused" in ins.config:
            raise InputError(f"The server refused client {self._name!r}: {ins.config['refused']!s}")
        return GetPropertiesRes(wire.OK, {"name": self._name, "columns": wire.encode_columns(self._data.schema)})

    def fit(self, ins: FitIns) -> FitRes:
        model, task = wire.decode_instruction(ins, self._like)
        step = partial(client_update, recipe=self._recipe) if isinstance(task, Round) else client_statistics
        return wire.encode_reply(step(model, self._data, client=self._name, **task._asdict()))

    def _answer(self, message: ServerMessage) -> ClientMessage:
        kind = message.WhichOneof("msg")
        if kind == "fit_ins":
            return ClientMessage(fit_res=serde.fit_res_to_proto(self.fit(serde.fit_ins_from_proto(message.fit_ins))))
        if kind == "get_properties_ins":
            properties = self.get_properties(serde.get_properties_ins_from_proto(message.get_properties_ins))
            return ClientMessage(get_properties_res=serde.get_properties_res_to_proto(properties))
        raise UnsupportedError(f"The server sent {kind}, so it runs neither Training nor Forgetting.")


def _channel(address: str, root_certificates: bytes | None) -> grpc.Channel:
    options = [
        ("grpc.max_send_message_length", GRPC_MAX_MESSAGE_LENGTH),
        ("grpc.max_receive_message_length", GRPC_MAX_MESSAGE_LENGTH),
        # gRPC would send even loopback traffic to a proxy named in the environment.
        ("grpc.enable_http_proxy", int(not is_loopback(address))),
    ]
    if root_certificates is None:
        return grpc.insecure_channel(address, options)
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(root_certificates), options)


def _received(stream: Any, deadline: float) -> ServerMessage:
    timer = threading.Timer(deadline - time.monotonic(), stream.cancel)
    timer.daemon = True
    timer.start()
    try:
        return next(stream)
    except grpc.RpcError as error:
        raise _BrokenStream(error.details()) from error
    except StopIteration:
        raise _BrokenStream("The server ended the stream.") from None
    finally:
        timer.cancel()
