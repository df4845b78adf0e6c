"""The two strategies: training, and forgetting classes."""

from collections.abc import Callable, Iterable
from typing import Any

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import ForgettingError, InputError, UnsupportedError
from jaxunlearn.core.history import FAILURES
from jaxunlearn.core.method import Outcome
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.unlearn import concluded, explained, validation_rows
from jaxunlearn.federated.flower.exchange import ExchangeStrategy
from jaxunlearn.federated.messages import Exchange, classes_to_forget
from jaxunlearn.federated.methods.class_pruning import ClassPruning, class_removal, federation_for
from jaxunlearn.federated.model import Algorithm, FederatedModel, Federation, as_federated, first_global_model
from jaxunlearn.federated.server.rounds import training
from jaxunlearn.training.recipe import Recipe, require_recipe


class Training(ExchangeStrategy[FederatedModel]):
    """A Flower strategy that trains from scratch, as `ju.federated.train` does. Its `result` is a FederatedModel.

    Args:
        recipe: The server takes only the first weights from it. Each client trains by its own.
        clients: The names that may take part.
        rounds, clients_per_round, algorithm, seed, on_round: As in `ju.federated.train`.
        wait: Seconds to wait at the start for all the clients. Those still absent are drop-outs until they join.
    """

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
        self._model, self._on_round = first_global_model(recipe, seed), on_round

    def _exchange(self) -> Exchange[FederatedModel]:
        return self._as_sent((yield from training(self._server, self._model, self._after_round)))

    def _after_round(self, done: int, model: FederatedModel) -> None:
        if self._on_round is not None:
            self._on_round(done, self._as_sent(model))

    def _as_sent(self, model: FederatedModel) -> FederatedModel:
        """The server has no rows, so one client's column names say in which order all of them read theirs."""
        return model.replace(history=model.history.reading(self._roster.columns()))


class Forgetting(ExchangeStrategy[Outcome]):
    """A Flower strategy that removes classes, as `ju.unlearn` does with `ClassPruning`. Its `result` is an Outcome.

    The clients must hold the rows of those classes until it ends, and delete them afterwards.

    Args:
        classes: The labels to forget.
        method: By default `ClassPruning()`. It takes no `dropout`, which is simulated, and no `optimizer`: each
            client trains by its own recipe. The server takes only untrained weights from `recipe`, or from the model's.
        clients, wait: As in `Training`.
        seed, validation, throw: As in `ju.unlearn`. The validation rows stay on the server. If the request fails,
            `Server.run` and `result` raise `ju.ForgettingError`, whose own `result` is the Outcome.
    """

    def __init__(
        self,
        model: Model,
        classes: Any,
        method: ClassPruning | None = None,
        *,
        clients: Iterable[int | str],
        seed: int = 0,
        validation: Dataset | None = None,
        wait: float = 120.0,
        throw: bool = True,
    ) -> None:
        self._model, self._classes = as_federated(model), classes_to_forget(classes)
        self._method = ClassPruning() if method is None else method
        if not isinstance(self._method, ClassPruning):
            raise UnsupportedError(f"Only a ju.federated.ClassPruning runs on Flower, not {method!r}.")
        if self._method.dropout:
            raise InputError("Real clients have their own recipes and drop-outs. Leave dropout out of ClassPruning.")
        if self._method.optimizer is not None:
            raise InputError("An optimizer cannot be sent. Leave it out, and put it in each flower.Client's recipe.")
        self._validation, self._throw = None if validation is None else validation_rows(model, validation), throw
        super().__init__(clients, federation_for(self._method, self._model), seed, wait)

    @property
    def result(self) -> Outcome:
        outcome = super().result
        if self._throw and outcome.status in FAILURES:
            remedy = "flower.Training, before which the clients must delete the classes"
            raise ForgettingError(explained(outcome, self._method, remedy), outcome)
        return outcome

    def _exchange(self) -> Exchange[Outcome]:
        request = self._model, self._classes, self._validation
        outcome = yield from class_removal(self._method, self._server, *request)
        # The server has no rows, so it cannot record the fingerprint of those that remain.
        return concluded(self._model, outcome, self._model.history._replace(trained_on=None))
