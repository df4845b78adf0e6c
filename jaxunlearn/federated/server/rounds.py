"""A server's rounds, apart from how its messages travel. The simulation and Flower both run these."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxunlearn.core.errors import InputError, SolverError
from jaxunlearn.federated.messages import Exchange, Instruction, Query, Reply, Round, Statistics, payload_bytes
from jaxunlearn.federated.model import FederatedModel, Federation, with_record
from jaxunlearn.federated.server.aggregation import check_statistics, check_update, mean_update
from jaxunlearn.federated.weights import weights_of

log = logging.getLogger(__name__)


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
        self.per_round = min(federation.clients_per_round or len(self.clients), len(self.clients))

    def shuffled(self, *stream: int) -> list[str]:
        return [self.clients[at] for at in np.random.default_rng([self.seed, *stream]).permutation(len(self.clients))]

    def round(self, model: FederatedModel, task: Round) -> Exchange[FederatedModel | None]:
        """The next model; None if nobody with rows answered."""
        chosen = sorted(self.shuffled(int(bool(task.without)), self.traffic["rounds"])[: self.per_round])
        self.traffic["rounds"] += 1
        ins, earlier = Instruction(model, tuple(chosen), task), len(self.refused)
        mean = mean_update(model, self._accepted(ins, (yield ins), partial(check_update, weights_of(model))))
        if mean is None and len(self.refused) > earlier:
            raise SolverError(
                f"Every update of round {self.traffic['rounds']} was refused. {self.refused[-1]} "
                "If training diverged, lower the rate."
            )
        return mean

    def query(self, model: FederatedModel, clients: Sequence[str], task: Query) -> Exchange[Iterator[Statistics]]:
        self.traffic["surveys"] += 1
        ins = Instruction(model, tuple(sorted(clients)), task)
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


def training(
    server: Server, model: FederatedModel, on_round: Callable[[int, FederatedModel], Any] | None = None
) -> Exchange[FederatedModel]:
    federation = server.federation
    start = model = with_record(model, federation=federation)
    for number in range(federation.rounds):
        task = Round(number, federation.rounds, server.seed, federation.algorithm)
        model = (yield from server.round(model, task)) or model
        if on_round is not None:
            on_round(number + 1, model)
    if model is start:
        raise SolverError(f"No client answered in any of the {federation.rounds} rounds, so nothing was trained.")
    if all(map(np.array_equal, *(jax.tree.leaves(each.params) for each in (model, start)))):
        raise SolverError(
            "Training moved no weight. A client's optimiser starts afresh each round, so it must act within one."
        )
    return model
