"""An `Exchange` as a Flower ServerApp. Each of its instructions is one message to each of its clients."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from flwr.app import Context, RecordDict
from flwr.serverapp import Grid, ServerApp

from jaxunlearn.checkpoint.atomic import folder_at
from jaxunlearn.core.errors import InputError, RequestError, SolverError, listed, require_count, require_number
from jaxunlearn.federated.flower import wire
from jaxunlearn.federated.flower.delivery import Delivery
from jaxunlearn.federated.flower.journal import Journal, JournalledServer, digest
from jaxunlearn.federated.flower.keys import LIST, Folder, claimed, client_names, listed_keys
from jaxunlearn.federated.flower.ledger import read_ledger
from jaxunlearn.federated.messages import Exchange, Instruction, Reply, Round, Update
from jaxunlearn.federated.model import Federation, Leaving

log = logging.getLogger(__name__)

_Value = TypeVar("_Value")


class Job(Generic[_Value]):
    _last_model_only: ClassVar[bool] = False

    def __init__(self, clients: Iterable[int | str], federation: Federation, seed: int, wait: float) -> None:
        require_count("seed", seed, least=0)
        require_number("wait", wait, zero=True)
        self._server, self._wait = JournalledServer(client_names(clients), federation, seed), wait
        self._started = self._gathered = False
        self._result: _Value | None = None

    @property
    def result(self) -> _Value:
        if self._result is None:
            raise SolverError("This job has not finished. Pass it to Server.run.")
        return self._result

    @property
    def refused(self) -> tuple[str, ...]:
        """Why each bad reply was left out."""
        return tuple(self._server.refused)

    @property
    def traffic(self) -> dict[str, int]:
        """The "rounds" of training, the "surveys", the "bytes" of arrays, and the replies that were "missing"."""
        return dict(self._server.traffic)

    def server_app(self, folder: Folder, *, timeout: float = 600.0, out: Folder | None = None) -> ServerApp:
        """For a SuperLink that you run yourself. The arguments are those of `Server` and its `run`."""
        require_number("timeout", timeout)
        app, own, target = ServerApp(), Path(folder), None if out is None else folder_at(out)

        @app.main()
        def main(grid: Grid, context: Context) -> None:
            keys = listed_keys(own)
            with claimed(own, "job"):
                self._run(Delivery(grid, keys, timeout), set(keys), own, target)

        return app

    def _admitted(self, folder: Path, earlier: Leaving) -> tuple[Iterable[str], Any]:
        """Takes in the server's earlier requests. Gives the clients that are out, and this job's identity."""
        raise NotImplementedError

    def _exchange(self, journal: Journal) -> Exchange[_Value]:
        raise NotImplementedError

    def _as_sent(self, ins: Instruction, delivery: Delivery, journal: Journal) -> Instruction:
        return ins

    def _heard(self, answers: Mapping[str, RecordDict], journal: Journal) -> None:
        pass

    def _finish(self, value: _Value, folder: Path, journal: Journal, out: Path | None) -> None:
        raise NotImplementedError

    def _run(self, delivery: Delivery, known: set[str], folder: Path, out: Path | None) -> None:
        if self._started:
            raise InputError(f"A job runs once, and this one has. Make a new {type(self).__name__}.")
        server = self._server
        gone, identity = self._admitted(folder, read_ledger(folder))
        if unlisted := sorted({*server.clients} - known - {*gone}):
            raise InputError(
                f"The clients {listed(unlisted)} have no key in {folder / LIST}. Add them, or leave them out."
            )
        self._started = True
        journal = Journal(folder, digest(identity, server.clients, server.federation, int(server.seed)))
        server.keep(journal, last_model_only=self._last_model_only)
        steps, replies = self._exchange(journal), None
        while True:
            try:
                ins = next(steps) if replies is None else steps.send(replies)
            except StopIteration as end:
                self._result = end.value
                break
            except (RequestError, SolverError):
                journal.erase()  # or it would fail in the same way after the cause was mended
                raise
            self._await_clients(delivery)
            replies = self._replies(ins, delivery, journal)
        self._finish(self._result, folder, journal, out)

    def _await_clients(self, delivery: Delivery) -> None:
        """With nobody there, the remaining rounds would all pass in a moment and train nothing."""
        names = set(self._server.clients)
        if not self._gathered or not names & set(delivery.online()):
            self._gathered = True
            delivery.gather(names, self._wait)
            if not names & set(delivery.online()):
                raise SolverError(f"No client is connected, after {self._wait:g} s. Start them, and run the job again.")

    def _replies(self, ins: Instruction, delivery: Delivery, journal: Journal) -> list[Reply]:
        sent, kind = self._as_sent(ins, delivery, journal), wire.TRAIN if isinstance(ins.task, Round) else wire.SURVEY
        self._heard(answers := delivery.ask(kind, wire.encode_instruction(sent)), journal)
        if silent := [name for name in ins.clients if name not in answers]:
            log.warning("The clients %s dropped out of this round.", listed(silent))
        return [reply for name in list(answers) if (reply := self._read(name, answers.pop(name)))]

    def _read(self, name: str, content: RecordDict) -> Reply | None:
        """Checks what only a transport can get wrong. The exchange checks the rest, as it does in a simulation."""
        try:
            reply = _decoded(name, content)
        except InputError as error:
            self._server.refuse(f"The reply of client {name!r} {error}")
            self._server.traffic["missing"] -= 1
            return None
        # A simulated client with no rows to train on sends nothing, and the counts should agree.
        return None if isinstance(reply, Update) and reply.rows == 0 else reply


def _decoded(name: str, content: RecordDict) -> Reply:
    try:
        reply = wire.decode_reply(wire.from_content(content))
    except Exception as error:
        raise InputError(f"cannot be read: {error!r:.200}.") from error
    if reply.client != name:
        raise InputError(f"is signed {reply.client!r:.200}.")
    return reply
