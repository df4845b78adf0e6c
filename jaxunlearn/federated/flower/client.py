"""One party's ClientApp, over its own rows."""

import hashlib
import logging
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from jaxunlearn.core.data.dataset import Dataset, require_dataset
from jaxunlearn.core.data.request import Request
from jaxunlearn.core.errors import InputError, require_number
from jaxunlearn.federated.client.erasures import remaining
from jaxunlearn.federated.client.statistics import client_statistics
from jaxunlearn.federated.client.training import client_update
from jaxunlearn.federated.flower import wire
from jaxunlearn.federated.flower.keys import Folder
from jaxunlearn.federated.flower.node import Membership
from jaxunlearn.federated.flower.processes import DEFAULT_ADDRESS
from jaxunlearn.federated.messages import Round
from jaxunlearn.federated.model import first_global_model
from jaxunlearn.training.recipe import Recipe, require_recipe

log = logging.getLogger(__name__)


class Client:
    """Answers a server with `client_update` and `client_statistics`. Its rows never leave the process.

    Args:
        data: Its own rows.
        recipe: How it trains. It must build the server's network, whose weights then replace those built.
        name: The one that the server lists for its key. With the job's seed it decides the batches, as in a simulation.
        erasures: This client's own requests, each under a ticket that names nobody. Their rows are left out of every
            job. All that a request names must be in `data`, so once its rows are deleted, keep its ticket with
            `ju.Request.combine([])`. After the server has served a ticket, a client that lacks it trains on nothing.
    """

    def __init__(
        self, data: Dataset, recipe: Recipe, *, name: int | str, erasures: Mapping[str, Request] | None = None
    ) -> None:
        require_dataset("data", data)
        require_recipe(recipe)
        erasures = {} if erasures is None else erasures
        if not isinstance(erasures, Mapping) or not all(
            isinstance(ticket, str) and isinstance(request, Request) for ticket, request in erasures.items()
        ):
            raise InputError("erasures must map tickets to requests, as in {'2027-014': ju.Request.subjects(['u7'])}.")
        self._recipe, self._name, self._erasures = recipe, str(name), dict(erasures)
        self._data = remaining(data, self._erasures, ())
        self._like = first_global_model(recipe, 0)

    def join(self, address: str = DEFAULT_ADDRESS, *, folder: Folder, timeout: float = 3600.0) -> None:
        """Start a SuperNode, and answer the server until it closes. If it is not up yet, or goes away, try again.

        Args:
            folder: This client's folder from `make_keys`.
            timeout: Seconds without a word from the server, after which this raises TimeoutError.
        """
        require_number("timeout", timeout)
        Membership(address, Path(folder), timeout).serve(self._app(raising=True))

    def client_app(self) -> ClientApp:
        """For a SuperNode that you run yourself. It logs an error, and tells the server only that there was one."""
        return self._app(raising=False)

    def _app(self, *, raising: bool) -> ClientApp:
        def handle(message: Message, context: Context) -> Message:
            try:
                packet = self._answer(message.metadata.message_type, wire.from_content(message.content))
            except Exception:
                if raising:
                    raise
                # Flower would send the error's text, which may quote rows.
                log.exception("Client %r cannot answer.", self._name)
                return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, "See the client's log."), reply_to=message)
            return Message(wire.to_content(packet), reply_to=message)

        app = ClientApp()
        for register in (app.train(), app.evaluate(), app.query("columns"), app.query("request")):
            register(handle)
        return app

    def _answer(self, kind: str, packet: wire.Packet) -> wire.Packet:
        if (name := packet.header["client"]) != self._name:
            raise InputError(f"The server lists this key as client {name!r}, not {self._name!r}. Use your own folder.")
        if kind == wire.COLUMNS:
            return wire.encode_columns(self._data.schema)
        lacking = sorted({*packet.header["tickets"]} - {*self._erasures})
        edition = {"edition": self._edition} if packet.header["tickets"] else {}
        if kind == wire.REQUEST:
            labels = self._like.class_labels(self._data)
            return wire.Packet({"classes": 0 if labels is None else len(labels), "lacking": lacking, **edition})
        # Its own requests' rows are out already. This raises if the server knows of any other.
        remaining(self._data, {}, lacking)
        model, task = wire.decode_instruction(packet, self._like)
        step = partial(client_update, recipe=self._recipe) if isinstance(task, Round) else client_statistics
        reply = wire.encode_reply(step(model, self._data, client=self._name, **task._asdict()))
        return reply._replace(header=reply.header | edition)

    @cached_property
    def _edition(self) -> str:
        """Changes with the rows that remain, and is too short to say anything else of them."""
        return hashlib.sha256(str(self._data.fingerprint.digest).encode()).hexdigest()[:8]
