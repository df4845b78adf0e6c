"""A federation in one process, whose clients are the values of `data.clients`."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from jax.sharding import Mesh

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError
from jaxunlearn.federated.client.statistics import client_statistics
from jaxunlearn.federated.client.training import local_updates
from jaxunlearn.federated.holdings import positions_by_client, with_holdings
from jaxunlearn.federated.messages import Exchange, Instruction, Reply, Round
from jaxunlearn.federated.model import Algorithm, FederatedModel, Federation, as_federated, first_global_model
from jaxunlearn.federated.server.rounds import Server, training
from jaxunlearn.training.loop import progress_bar
from jaxunlearn.training.recipe import Recipe, require_fillable, require_trainable, with_history

_Value = TypeVar("_Value")


def train(
    recipe: Recipe,
    data: Dataset,
    *,
    rounds: int,
    clients_per_round: int | None = None,
    dropout: float = 0.0,
    algorithm: Algorithm = "fedavg",
    seed: int = 0,
    mesh: Mesh | None = None,
    on_round: Callable[[int, FederatedModel], Any] | None = None,
    progress: bool = False,
) -> FederatedModel:
    """Train from scratch over simulated clients (McMahan et al., 2017). See `client_update` for a client's part.

    Args:
        recipe: Its `epochs` are local epochs in each round.
        data: With `.clients`, as from `partition`.
        clients_per_round: How many are drawn for each round; by default all.
        dropout: The chance that a client fails to answer.
        algorithm: "fedavg" or "fedsgd".
        mesh: Spread a round's clients over these devices.
        on_round: Called after each round with the number done and the model.
        progress: Show a progress bar on standard error.
    """
    require_trainable(recipe, data, seed)
    simulation = Simulation(recipe, data, Federation(rounds, clients_per_round, dropout, algorithm), seed, mesh)
    return simulation.trained(on_round, progress=progress)


def require_clients(data: Dataset) -> None:
    if data.clients is None:
        raise InputError("The data has no clients. Use ju.federated.partition, or pass clients= to ju.Dataset.")


class Simulation:
    def __init__(self, recipe: Recipe, data: Dataset, federation: Federation, seed: int, mesh: Mesh | None) -> None:
        require_clients(data)
        require_fillable(recipe, data)
        self._recipe, self._data, self._mesh = recipe, data, mesh
        self._positions = positions_by_client(data)
        self._luck = np.random.default_rng([seed, *b"dropout"])
        self.server = Server(self._positions, federation, seed)
        # The batches that all clients together have trained on.
        self.local_steps = 0

    @property
    def costs(self) -> dict[str, Any]:
        return {**self.server.traffic, "local_steps": self.local_steps, "refused": self.server.refused}

    def trained(self, on_round: Callable[[int, FederatedModel], Any] | None, *, progress: bool) -> FederatedModel:
        model = with_history(first_global_model(self._recipe, self.server.seed), self._data)
        exchange = training(self.server, with_holdings(as_federated(model), self._data), on_round)
        return self.run(exchange, rounds=self.server.federation.rounds, progress=progress)

    def run(self, exchange: Exchange[_Value], *, rounds: int | None = None, progress: bool = False) -> _Value:
        with progress_bar(rounds, "Federated rounds", progress) as bar:
            try:
                ins = next(exchange)
                while True:
                    bar.update(isinstance(ins.task, Round))
                    ins = exchange.send(self._replies(ins))
            except StopIteration as end:
                return end.value

    def _replies(self, ins: Instruction) -> Iterator[Reply]:
        answering = [name for name in ins.clients if self._luck.random() >= self.server.federation.dropout]
        if isinstance(ins.task, Round):
            # Clients that train together wait for the largest.
            answering.sort(key=lambda name: len(self._positions[name]))
            epochs = self._recipe.epochs if ins.task.algorithm == "fedavg" else 1
            sizes = (len(self._positions[name]) for name in answering)
            self.local_steps += epochs * sum(-(-size // self._recipe.batch_size) for size in sizes)
        clients = ((name, self._data[self._positions[name]]) for name in answering)
        if isinstance(ins.task, Round):
            return local_updates(ins.model, self._recipe, ins.task, clients, self._mesh, len(ins.clients))
        return (client_statistics(ins.model, rows, client=name, **ins.task._asdict()) for name, rows in clients)
