"""A client's end of Flower's gRPC stream. Flower's `start_client` neither times out nor reconnects."""

import logging
import queue
import threading
import time
from collections.abc import Generator
from contextlib import closing
from typing import Any

import grpc
from flwr.client import Client
from flwr.common import serde
from flwr.proto.transport_pb2 import ClientMessage, ServerMessage
from flwr.proto.transport_pb2_grpc import FlowerServiceStub
from flwr.supercore.grpc import GRPC_MAX_MESSAGE_LENGTH

from jaxunlearn.core.errors import InputError, UnsupportedError, require_number
from jaxunlearn.federated.flower.address import is_loopback, require_loopback

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


class _BrokenStream(Exception):
    """Kept apart from gRPC's errors, which reading the client's own rows could raise too."""


def answer_server(client: Client, address: str, timeout: float, root_certificates: bytes | None) -> None:
    require_number("timeout", timeout)
    if not isinstance(root_certificates, bytes | None):
        raise InputError(f"root_certificates must be a PEM file as bytes, not {type(root_certificates).__name__}.")
    if root_certificates is None:
        require_loopback(address, "root_certificates=")
    deadline, trouble = time.monotonic() + timeout, ""
    while (left := deadline - time.monotonic()) > 0:
        try:
            with (
                _channel(address, root_certificates) as channel,
                closing(_turns(client, channel, left, timeout)) as turns,
            ):
                for _ in turns:
                    deadline, trouble = time.monotonic() + timeout, ""
            return
        except _BrokenStream as error:
            if time.monotonic() >= deadline:
                break
            if not trouble:
                log.warning("No connection to %s; trying again. %s", address, error)
            trouble = f" The last error: {error}"
            time.sleep(_RETRY_SECONDS)
    raise TimeoutError(f"The server at {address} has sent nothing for {timeout:g} s.{trouble}")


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


def _turns(client: Client, channel: grpc.Channel, first: float, later: float) -> Generator[None, None, None]:
    """Yields after each answer, and ends when the server says to leave. It waits `first`, then `later`, seconds."""
    outgoing: queue.SimpleQueue[ClientMessage | None] = queue.SimpleQueue()
    stream = FlowerServiceStub(channel).Join(iter(outgoing.get, None))
    try:
        message = _received(stream, first)
        while not message.HasField("reconnect_ins"):
            outgoing.put(_answer(client, message))
            yield
            message = _received(stream, later)
    finally:
        stream.cancel()
        # Ends gRPC's sending thread.
        outgoing.put(None)


def _received(stream: Any, seconds: float) -> ServerMessage:
    timer = threading.Timer(seconds, stream.cancel)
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


def _answer(client: Client, message: ServerMessage) -> ClientMessage:
    if message.HasField("fit_ins"):
        return ClientMessage(fit_res=serde.fit_res_to_proto(client.fit(serde.fit_ins_from_proto(message.fit_ins))))
    if message.HasField("get_properties_ins"):
        properties = client.get_properties(serde.get_properties_ins_from_proto(message.get_properties_ins))
        return ClientMessage(get_properties_res=serde.get_properties_res_to_proto(properties))
    raise UnsupportedError(f"The server sent {message.WhichOneof('msg')}, so it runs neither Training nor Forgetting.")
