"""An `Exchange` as a Flower strategy. Each of its instructions, for updates or for statistics, is one Flower round."""

import logging
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Generic, TypeVar

from flwr.common import Code, FitIns, FitRes, Parameters, Scalar
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from jaxunlearn.core.errors import InputError, SolverError, listed, require_count, require_number
from jaxunlearn.federated.flower import wire
from jaxunlearn.federated.flower.roster import Roster
from jaxunlearn.federated.messages import Exchange, Instruction, Reply, Update
from jaxunlearn.federated.model import FederatedModel, Federation
from jaxunlearn.federated.server.rounds import Server

log = logging.getLogger(__name__)

MOST_CLIENTS = 1000

_Value = TypeVar("_Value")


class ExchangeStrategy(Strategy, Generic[_Value]):
    def __init__(self, clients: Iterable[int | str], federation: Federation, seed: int, wait: float) -> None:
        require_count("seed", seed, least=0)
        require_number("wait", wait, zero=True)
        self._server, self._wait = Server(_names(clients), federation, seed), wait
        self._roster = Roster(self._server.clients, self._server.refuse)
        self._steps = self._exchange()
        self._started = False
        self._ins: Instruction | None = None
        self._asked: dict[str, str] = {}
        self._result: _Value | None = None

    def _exchange(self) -> Exchange[_Value]:
        raise NotImplementedError

    def _as_sent(self, model: FederatedModel) -> FederatedModel:
        return model

    @property
    def running(self) -> bool:
        """Whether it has started, and needs another round."""
        return self._ins is not None

    @property
    def result(self) -> _Value:
        if self._result is None:
            raise SolverError("This job has not finished. Pass it to Server.run, or give Flower more rounds.")
        return self._result

    @property
    def refused(self) -> tuple[str, ...]:
        """Why each bad reply or connection was left out."""
        return tuple(self._server.refused)

    @property
    def traffic(self) -> dict[str, int]:
        """The "rounds" of training, the "surveys", the "bytes" of arrays, and the replies that were "missing"."""
        return dict(self._server.traffic)

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        if self._started:
            raise InputError(f"A job runs once, and this one has. Make a new {type(self).__name__}.")
        self._started = True
        self._roster.gather(client_manager, self._wait)
        self._advance(None)
        # The exchange holds the model, and often sends a candidate in its place. Flower's copy stays empty.
        return Parameters([], "")

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        while self._ins is not None:
            connected = self._roster.connected(client_manager)
            self._asked = {connected[name].cid: name for name in self._ins.clients if name in connected}
            if self._asked:
                message = wire.encode_instruction(self._ins._replace(model=self._as_sent(self._ins.model)))
                return [(connected[name], message) for name in self._asked.values()]
            # Flower aggregates nothing after a round without clients, so the exchange is told here.
            self._advance([])
        return []

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[None, dict[str, Scalar]]:
        answers = results + [failure for failure in failures if isinstance(failure, tuple)]
        messages = {self._asked[proxy.cid]: message for proxy, message in answers}
        if silent := [name for name in self._asked.values() if name not in messages]:
            log.warning("The clients %s dropped out of this round.", listed(silent))
        # By name and not by arrival, since a sum of floats depends on its order.
        self._advance([reply for name in sorted(messages) if (reply := self._read(name, messages[name]))])
        return None, {}

    def configure_evaluate(self, server_round: int, parameters: Parameters, client_manager: ClientManager) -> list:
        return []

    def aggregate_evaluate(self, server_round: int, results: list, failures: list) -> tuple[None, dict[str, Scalar]]:
        return None, {}

    def evaluate(self, server_round: int, parameters: Parameters) -> None:
        return None

    def _advance(self, replies: list[Reply] | None) -> None:
        self._ins = None
        try:
            self._ins = next(self._steps) if replies is None else self._steps.send(replies)
        except StopIteration as end:
            self._result = end.value

    def _read(self, name: str, message: FitRes) -> Reply | None:
        """Checks what only a transport can get wrong. The exchange checks the rest, as it does in a simulation."""
        try:
            reply = _decoded(name, message)
        except InputError as error:
            self._server.refuse(f"The reply of client {name!r} {error}")
            self._server.traffic["missing"] -= 1
            return None
        # A simulated client with no rows to train on sends nothing, and the counts should agree.
        return None if isinstance(reply, Update) and reply.rows == 0 else reply


def _decoded(name: str, message: FitRes) -> Reply:
    if message.status.code != Code.OK:
        raise InputError(f"reports a failure: {message.status.message!r:.200}.")
    try:
        reply = wire.decode_reply(message)
    except Exception as error:
        raise InputError(f"cannot be read: {error!r:.200}.") from error
    if reply.client != name:
        raise InputError(f"is signed {reply.client!r:.200}.")
    return reply


def _names(clients: Iterable[int | str]) -> list[str]:
    is_list = isinstance(clients, Iterable) and not isinstance(clients, str)
    if not is_list or not (names := list(map(str, islice(clients, MOST_CLIENTS + 1)))):
        raise InputError(f"clients must list the clients' names, such as ['north', 'south'], not {clients!r}.")
    if len(names) > MOST_CLIENTS:
        raise InputError(f"clients lists more names than the limit of {MOST_CLIENTS:,} that can be connected at once.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"Each client needs a name of its own, but clients repeats {listed(repeated)}.")
    return names
