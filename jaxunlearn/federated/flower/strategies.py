"""The two strategies: training, and forgetting classes."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.keys import as_values
from jaxunlearn.core.errors import ForgettingError, InputError, RequestError, UnsupportedError, listed
from jaxunlearn.core.guarantee import weakest
from jaxunlearn.core.history import FAILURES
from jaxunlearn.core.method import Outcome
from jaxunlearn.core.models.model import Model, inherited_guarantee, stamped
from jaxunlearn.core.unlearn import validation_rows
from jaxunlearn.federated.methods.class_pruning import ClassPruning, class_removal, federation_for, untrained
from jaxunlearn.federated.flower.exchange import ExchangeStrategy
from jaxunlearn.federated.messages import Exchange
from jaxunlearn.federated.model import Algorithm, FederatedModel, Federation, as_federated, first_global_model
from jaxunlearn.federated.server.rounds import training
from jaxunlearn.training.recipe import Recipe, require_recipe

_FAILED_EARLIER = (
    "An earlier request on this model failed, so it may still know those classes or have lost utility. Go back to the "
    "model from before that request, or run Training without the rows."
)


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
        self._model, self._classes = as_federated(model), _labels(classes)
        self._method = ClassPruning() if method is None else method
        if not isinstance(self._method, ClassPruning):
            raise UnsupportedError(f"Only a ju.federated.ClassPruning runs on Flower, not {method!r}.")
        if self._method.dropout:
            raise InputError("Real clients have their own recipes and drop-outs. Leave dropout out of ClassPruning.")
        if self._method.optimizer is not None:
            raise InputError("An optimizer cannot be sent. Leave it out, and put it in each flower.Client's recipe.")
        self._validation, self._throw = None if validation is None else validation_rows(model, validation), throw
        super().__init__(clients, federation_for(self._method, self._model), seed, wait)
        self._fresh = untrained(self._method, self._model, seed)

    @property
    def result(self) -> Outcome:
        outcome = super().result
        if self._throw and outcome.status in FAILURES:
            raise ForgettingError(_FAILED_EARLIER if self._model.history.failure else _explained(outcome), outcome)
        return outcome

    def _exchange(self) -> Exchange[Outcome]:
        request = self._model, self._fresh, self._classes, self._validation
        outcome = yield from class_removal(self._method, self._server, *request)
        guarantee = weakest(inherited_guarantee(self._model), outcome.guarantee)
        if earlier := self._model.history.failure:
            diagnostics = {**outcome.diagnostics, "note": _FAILED_EARLIER}
            outcome = dataclasses.replace(outcome, status=earlier, diagnostics=diagnostics)
        failure = outcome.status if outcome.status in FAILURES else None
        # The server has no rows, so it cannot record the fingerprint of those that remain.
        history = self._model.history._replace(trained_on=None, guarantee=guarantee, failure=failure)
        model = stamped(outcome.model.replace(history=history))
        return dataclasses.replace(outcome, model=model, guarantee=guarantee)


def _explained(outcome: Outcome) -> str:
    figures = ", ".join(f"{name} {outcome.diagnostics[name]:.3g}" for name in ("class_accuracy", "accuracy_drop"))
    return (
        f"The request ended as {outcome.status!r} ({figures}). Your model is unchanged: let the clients keep their "
        "rows and try again with more rounds, or let them delete the classes and run Training. The attempt is this "
        "error's .result."
    )


def _labels(classes: Any) -> tuple[int, ...]:
    labels = np.unique(as_values(classes, "classes"))
    if not len(labels) or labels.dtype.kind not in "iu" or labels.min() < 0:
        raise RequestError(f"classes must be one or more integer labels from 0, not [{listed(labels)}].")
    return tuple(map(int, labels))
