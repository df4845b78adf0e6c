"""A job's finished rounds and surveys on disk, so that it resumes after its server is killed.

An exchange is a function of what its steps return, so a job resumes by running it again on the saved returns. Only the
mean of a round is saved, never one client's update.
"""

import hashlib
import json
import logging
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from jaxunlearn.checkpoint.staging import make_folder, replace_file
from jaxunlearn.core.data.hashing import hash_weights
from jaxunlearn.core.errors import SolverError, StorageError
from jaxunlearn.federated.flower import wire
from jaxunlearn.federated.flower.wire import Packet
from jaxunlearn.federated.messages import Exchange, Query, Round, Statistics
from jaxunlearn.federated.model import FederatedModel, Federation
from jaxunlearn.federated.server.rounds import Server
from jaxunlearn.federated.weights import weights_of, with_weights

log = logging.getLogger(__name__)


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def weights_digest(model: FederatedModel) -> bytes:
    return hash_weights((model.params, model.state))


class Journal:
    """One job's folder, among those of other unfinished jobs."""

    def __init__(self, server_folder: Path, job: str) -> None:
        self.folder = server_folder / "journal" / job

    def read(self, name: str) -> tuple[dict[str, Any], list[Packet]] | None:
        if not (path := self.folder / name).exists():
            return None
        check, _, content = path.read_bytes().partition(b"\n")
        if hashlib.sha256(content).hexdigest().encode() != check:
            raise self.damaged()
        line, _, data = content.partition(b"\n")
        (facts, listing), packets, start = json.loads(line), [], 0
        for header, size in listing:
            packets.append(Packet(header, data[start : (start := start + size)]))
        return facts, packets

    def write(self, name: str, facts: dict[str, Any], packets: Sequence[Packet] = ()) -> None:
        line = wire.as_json([facts, [(each.header, len(each.data)) for each in packets]])
        content = b"".join([line.encode(), b"\n", *(each.data for each in packets)])
        make_folder(self.folder)
        replace_file(self.folder / name, hashlib.sha256(content).hexdigest().encode() + b"\n" + content)

    def erase(self, *, others_too: bool = False) -> None:
        if (folder := self.folder.parent if others_too else self.folder).exists():
            shutil.rmtree(folder)

    def damaged(self) -> StorageError:
        return StorageError(f"The journal in {self.folder} is damaged. Delete that folder, and the job starts again.")


class JournalledServer(Server):
    """
    Attributes:
        replayed: Whether the last step came from the journal.
    """

    def __init__(self, clients: Iterable[str], federation: Federation, seed: int) -> None:
        super().__init__(clients, federation, seed)
        self.replayed, self._steps = False, 0
        self._latest: tuple[str, dict[str, Any]] | None = None
        self._superseded = False

    def keep(self, journal: Journal, *, last_model_only: bool) -> None:
        """`last_model_only` is for an exchange in which nothing but the next round reads a round's model."""
        self._journal, self._last_model_only = journal, last_model_only

    def round(self, model: FederatedModel, task: Round, chosen: Sequence[str] = ()) -> Exchange[FederatedModel | None]:
        def packed(mean: FederatedModel | None) -> list[Packet]:
            return [] if mean is None else [Packet.of({}, weights_of(mean))]

        packets = yield from self._step(model, (task, sorted(chosen)), super().round(model, task, chosen), packed)
        return with_weights(model, packets[0].arrays()) if packets else None

    def query(self, model: FederatedModel, clients: Sequence[str], task: Query) -> Exchange[Iterator[Statistics]]:
        def packed(reports: Iterator[Statistics]) -> list[Packet]:
            return list(map(wire.encode_reply, reports))

        packets = yield from self._step(model, (task, sorted(clients)), super().query(model, clients, task), packed)
        return (cast(Statistics, wire.decode_reply(each)) for each in packets)

    def _step(
        self, model: FederatedModel, asked: Any, live: Exchange[Any], packed: Callable[[Any], list[Packet]]
    ) -> Exchange[list[Packet]]:
        self._steps += 1
        # On other hardware the exchange may choose differently. A saved step then answers another question.
        name, question = f"{self._steps:06}", digest(asked, self._last_model_only or weights_digest(model))
        saved = self._journal.read(name)
        if saved is not None and saved[0]["question"] == question:
            facts, packets = saved
            self.replayed, self.traffic = True, Counter(facts["traffic"])
            self.refused += facts["refused"]
            self._superseded = facts.get("superseded", self._superseded and not packets)
        else:
            facts, packets = yield from self._live(live, packed)
            self._journal.write(name, facts := facts | {"question": question}, packets)
        if self._last_model_only and packets:
            if self._latest is not None:
                self._journal.write(self._latest[0], self._latest[1] | {"superseded": True})
            self._latest = name, facts
        if facts["error"]:
            raise SolverError(facts["error"])
        return packets

    def _live(
        self, live: Exchange[Any], packed: Callable[[Any], list[Packet]]
    ) -> Exchange[tuple[dict[str, Any], list[Packet]]]:
        if self._superseded:
            raise self._journal.damaged()
        if self.replayed:
            log.info("Resuming after round %d.", self.traffic["rounds"])
        self.replayed, earlier = False, len(self.refused)
        try:
            packets, error = packed((yield from live)), None
        except SolverError as failure:  # which an exchange may outlive
            packets, error = [], str(failure)
        return {"traffic": dict(self.traffic), "refused": self.refused[earlier:], "error": error}, packets
