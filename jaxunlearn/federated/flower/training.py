"""The job that trains from scratch."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jaxunlearn.checkpoint.storage import save
from jaxunlearn.core.data.schema import Schema
from jaxunlearn.federated.flower import wire
from jaxunlearn.federated.flower.delivery import Delivery
from jaxunlearn.federated.flower.job import Job
from jaxunlearn.federated.flower.journal import Journal, weights_digest
from jaxunlearn.federated.messages import Exchange, Instruction
from jaxunlearn.federated.model import Algorithm, FederatedModel, Federation, Leaving, after_leaving, first_global_model
from jaxunlearn.federated.server.rounds import training
from jaxunlearn.training.recipe import Recipe, require_recipe

_COLUMNS = "columns"


class Training(Job[FederatedModel]):
    """A job that trains from scratch, as `ju.federated.train` does. Its `result` is a FederatedModel.

    It leaves out the classes, clients and rows that the server's earlier requests forgot.

    Args:
        recipe: The server takes only the first weights from it. Each client trains by its own.
        clients: The names that may take part.
        rounds, clients_per_round, algorithm, seed: As in `ju.federated.train`.
        on_round: As there. A job that resumes does not call it again for the rounds that were finished.
        wait: Seconds to wait at the start for all the clients. Those still absent are drop-outs until they join.
    """

    _last_model_only = True

    def __init__(
        self,
        recipe: Recipe,
        *,
        clients: Iterable[int | str],
        rounds: int,
        clients_per_round: int | None = None,
        algorithm: Algorithm = "fedavg",
        seed: int = 0,
        on_round: Callable[[int, FederatedModel], Any] | None = None,
        wait: float = 120.0,
    ) -> None:
        require_recipe(recipe)
        super().__init__(clients, Federation(rounds, clients_per_round, algorithm=algorithm), seed, wait)
        self._recipe, self._model, self._on_round = recipe, first_global_model(recipe, seed), on_round
        self._columns, self._greeted = Schema(), set[str]()

    def _admitted(self, folder: Path, earlier: Leaving) -> tuple[Iterable[str], Any]:
        self._model = after_leaving(self._model, earlier)
        return earlier.clients, (weights_digest(self._model), self._recipe.epochs, self._recipe.batch_size, earlier)

    def _exchange(self, journal: Journal) -> Exchange[FederatedModel]:
        if (saved := journal.read(_COLUMNS)) is not None:
            self._columns = wire.decode_columns(saved[1][0])
        return self._named((yield from training(self._server, self._model, self._after_round)))

    def _after_round(self, done: int, model: FederatedModel) -> None:
        if self._on_round is not None and not self._server.replayed:
            self._on_round(done, self._named(model))

    def _as_sent(self, ins: Instruction, delivery: Delivery, journal: Journal) -> Instruction:
        """The server has no rows, so the first client with column names says in which order all of them read theirs."""
        if not any(self._columns):
            new = {name: wire.addressed(name) for name in ins.clients if name not in self._greeted}
            for name, content in delivery.ask(wire.COLUMNS, new).items():
                with contextlib.suppress(Exception):  # a greeting that cannot be read counts as none
                    columns = wire.decode_columns(wire.from_content(content))
                    self._columns = self._columns if any(self._columns) else columns
                    self._greeted.add(name)
            if any(self._columns):
                journal.write(_COLUMNS, {}, [wire.encode_columns(self._columns)])
            else:
                ins = ins._replace(clients=tuple(name for name in ins.clients if name in self._greeted))
        return ins._replace(model=self._named(ins.model))

    def _named(self, model: FederatedModel) -> FederatedModel:
        return model.replace(history=model.history.reading(self._columns))

    def _finish(self, value: FederatedModel, folder: Path, journal: Journal, out: Path | None) -> None:
        if out is not None:
            save(value, out)
        journal.erase()
