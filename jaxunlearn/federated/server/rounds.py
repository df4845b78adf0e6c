"""A server's rounds, apart from how its messages travel. The simulation and Flower both run these."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, count
from typing import Any

import jax
import numpy as np

from jaxunlearn.core.errors import InputError, RequestError, SolverError
from jaxunlearn.federated.messages import Exchange, Instruction, Query, Reply, Round, Statistics, payload_bytes
from jaxunlearn.federated.model import FederatedModel, Federation, record_of, with_record
from jaxunlearn.federated.server.aggregation import check_statistics, check_update, mean_update
from jaxunlearn.federated.weights import weights_of, with_weights

log = logging.getLogger(__name__)

_SHORT_STREAM = 3
# More helps on even clients, but overshoots on skewed ones and in runs of a few rounds.
_MOMENTUM = 0.5


class Server:
    """
    Attributes:
        traffic: The "rounds" of training, the "surveys" for statistics, the "bytes" of arrays in both directions, and
            the replies that were "missing": from a client that dropped out, or that had no rows to train on.
        refused: Why each bad reply was left out.
    """

    def __init__(self, clients: Iterable[Any], federation: Federation, seed: int) -> None:
        self.clients, self.federation, self.seed = sorted(map(str, clients)), federation, seed
        self.traffic = Counter(rounds=0, surveys=0, bytes=0, missing=0)
        self.refused: list[str] = []

    @property
    def per_round(self) -> int:
        return min(self.federation.clients_per_round or len(self.clients), len(self.clients))

    def admit(self, model: FederatedModel) -> FederatedModel:
        """Strike off the clients that have left the model, and enter the others in its record."""
        record = record_of(model)
        self.clients = sorted({*self.clients} - {*record.left})
        if not self.clients:
            raise RequestError("Every client has left, so nobody can train. Discard the model instead.")
        return with_record(model, clients=tuple(sorted({*record.clients, *self.clients})))

    def shuffled(self, *stream: int) -> list[str]:
        return [self.clients[at] for at in np.random.default_rng([self.seed, *stream]).permutation(len(self.clients))]

    def round(self, model: FederatedModel, task: Round, chosen: Sequence[str] = ()) -> Exchange[FederatedModel | None]:
        """The next model, from the chosen clients or else from a draw; None if nobody with rows answered."""
        chosen = chosen or self.shuffled(1, self.traffic["rounds"])[: self.per_round]
        self.traffic["rounds"] += 1
        ins, earlier = _instruction(model, chosen, task), len(self.refused)
        mean = mean_update(model, self._accepted(ins, (yield ins), partial(check_update, weights_of(model))))
        if mean is None and len(self.refused) > earlier:
            raise SolverError(
                f"Every update of round {self.traffic['rounds']} was refused. {self.refused[-1]} "
                "If training diverged, lower the rate."
            )
        return mean

    def query(self, model: FederatedModel, clients: Sequence[str], task: Query) -> Exchange[Iterator[Statistics]]:
        self.traffic["surveys"] += 1
        ins = _instruction(model, clients, task)
        return self._accepted(ins, (yield ins), partial(check_statistics, model, activations=task.activations))

    def refuse(self, reason: str) -> None:
        log.warning("%s It is refused.", reason)
        self.refused.append(reason)

    def _accepted(self, ins: Instruction, replies: Iterable[Reply], check: Callable[[Any], Any]) -> Iterator[Any]:
        self.traffic.update(bytes=len(ins.clients) * payload_bytes(ins.model), missing=len(ins.clients))
        for reply in replies:
            self.traffic.update(bytes=payload_bytes(reply), missing=-1)
            try:
                checked = check(reply)
            except InputError as error:
                self.refuse(str(error))
            else:
                yield checked


def _instruction(model: FederatedModel, clients: Sequence[str], task: Round | Query) -> Instruction:
    return Instruction(model, tuple(sorted({*clients} - {*record_of(model).left})), task)


def training(
    server: Server, model: FederatedModel, on_round: Callable[[int, FederatedModel], Any] | None = None
) -> Exchange[FederatedModel]:
    federation = server.federation
    start = model = server.admit(with_record(model, federation=federation))
    for number in range(federation.rounds):
        task = Round(number, federation.rounds, server.seed, federation.algorithm, record_of(model).forgotten)
        model = (yield from server.round(model, task, server.shuffled(0, number)[: server.per_round])) or model
        if on_round is not None:
            on_round(number + 1, model)
    return _moved(start, model, federation.rounds)


def short_training(
    server: Server, model: FederatedModel, tasks: Sequence[Round], per_round: int
) -> Exchange[FederatedModel]:
    """With Nesterov's momentum on the server: clients start beyond the last mean, on the line from the one before."""
    start = ahead = model = server.admit(model)
    # In turns, so that few rounds still reach every client.
    turns = chain.from_iterable(server.shuffled(_SHORT_STREAM, tasks[0].seed, turn) for turn in count())
    owed = False
    for task in tasks:
        chosen: set[str] = set()
        while len(chosen) < min(per_round, len(server.clients)):
            chosen.add(next(turns))
        owed |= task.renew_statistics
        if (mean := (yield from server.round(ahead, task._replace(renew_statistics=owed), list(chosen)))) is not None:
            ahead, model, owed = _beyond(model, mean, _MOMENTUM), mean, False
    return _moved(start, model, len(tasks))


def _beyond(earlier: FederatedModel, latest: FederatedModel, momentum: float) -> FederatedModel:
    """Not its running statistics, where a variance could turn negative."""
    old, new = weights_of(earlier), weights_of(latest)
    return with_weights(
        latest,
        new | {path: new[path] + momentum * (new[path] - old[path]) for path in new if path.startswith("params")},
    )


def _moved(start: FederatedModel, model: FederatedModel, rounds: int) -> FederatedModel:
    if model is start:
        raise SolverError(f"No client answered in any of the {rounds} rounds, so nothing was trained.")
    if all(map(np.array_equal, *(jax.tree.leaves(each.params) for each in (model, start)))):
        raise SolverError(
            "Training moved no weight. A client's optimiser starts afresh each round, so it must act within one."
        )
    return model
