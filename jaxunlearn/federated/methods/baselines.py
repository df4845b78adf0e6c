"""What a federation can do about any request: train again, or give up some of its rows' separation."""

import dataclasses
from typing import ClassVar

import numpy as np
import optax

from jaxunlearn.core.data.dataset import Dataset, as_partial
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, UnsupportedError, require_count
from jaxunlearn.core.guarantee import EMPIRICAL
from jaxunlearn.core.limits import MOST_REPEATS
from jaxunlearn.core.method import Context, Method, Outcome, require_method
from jaxunlearn.core.models.model import Model
from jaxunlearn.federated.holdings import require_same_holders
from jaxunlearn.federated.methods.requests import after_change, new_ticket, require_still_out, watched
from jaxunlearn.federated.model import (
    FederatedModel,
    Federation,
    as_federated,
    as_plain,
    in_place_of,
    recipe_for,
    record_of,
    with_record,
)
from jaxunlearn.federated.simulation import Simulation, require_clients
from jaxunlearn.federated.weights import masks_of, weights_of, with_weights
from jaxunlearn.training.recipe import Recipe, require_recipe
from jaxunlearn.training.retrain import Retrain as PooledRetrain, Training


@dataclasses.dataclass(frozen=True)
class Retrain:
    """Federated training from scratch on the data after the request, with the settings that trained the model.

    Attributes:
        recipe, rounds: In place of the model's own.
        optimizer: For the clients' local steps, in place of the recipe's. The new model's recipe has it too.
    """

    recipe: Recipe | None = None
    _: dataclasses.KW_ONLY
    rounds: int | None = None
    optimizer: optax.GradientTransformation | None = None

    needs: ClassVar[frozenset[str]] = frozenset({"all_rows"})
    serves_additions: ClassVar[bool] = True
    serves_absent_clients: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.recipe is not None:
            require_recipe(self.recipe)
        if self.rounds is not None:
            require_count("rounds", self.rounds, most=MOST_REPEATS)

    def check(self, model: Model, change: Change) -> None:
        require_still_out(model, change)
        recipe_for(model, self.recipe, self.optimizer)
        self._federation(model)

    def apply(self, model: Model, change: Change, context: Context) -> Outcome:
        recipe, federation = recipe_for(model, self.recipe, self.optimizer), self._federation(model)
        watch, guarantee = watched(recipe, model, change, context)
        simulation = Simulation(recipe, change.after, federation, context.seed, context.mesh)
        watch.require_retrained(new := simulation.trained(None, progress=context.progress))
        old = after_change(with_record(as_federated(model), recipe=recipe, federation=federation), change)
        retrained = simulation.server.admit(in_place_of(old, new))
        diagnostics = simulation.costs | new_ticket(model, old)
        return Outcome(retrained, guarantee=guarantee, status="ok", diagnostics=diagnostics, retrained=True)

    def training(self, model: Model) -> Training:
        """How it trains a model to take the place of this one."""
        recipe, federation = recipe_for(model, self.recipe, self.optimizer), self._federation(model)

        def run(data: Dataset, context: Context) -> Model:
            return Simulation(recipe, data, federation, context.seed, context.mesh).trained(None, progress=False)

        return Training(run, recipe)

    def _federation(self, model: Model) -> Federation:
        trained = record_of(model).federation
        if self.rounds is not None:
            return dataclasses.replace(trained, rounds=self.rounds) if trained else Federation(self.rounds)
        if trained is None:
            raise InputError("This model was not made by ju.federated.train. Pass rounds= to ju.federated.Retrain.")
        return trained


@dataclasses.dataclass(frozen=True)
class Pooled:
    """Consent to run a method that reads the clients' rows in one place, such as any of `ju.deep`.

    Pruned channels are silenced again afterwards. If the method had revived any, its "ok" becomes "unchecked".

    Attributes:
        clients: Only this many clients, drawn at random, give their retained rows. By default all do.
    """

    method: Method
    _: dataclasses.KW_ONLY
    clients: int | None = None

    def __post_init__(self) -> None:
        require_method(self.method)
        if self.clients is not None:
            require_count("clients", self.clients)

    @property
    def needs(self) -> frozenset[str]:
        return self.method.needs

    def check(self, model: Model, change: Change) -> None:
        if not isinstance(model, FederatedModel):
            raise UnsupportedError(f"Only a federated model needs Pooled. Pass {type(self.method).__name__} itself.")
        if self.clients is not None:
            require_clients(change.before)
            if "all_rows" in self.needs:
                raise UnsupportedError(f"{type(self.method).__name__} needs all the rows. Leave clients= out.")
        record_of(model)
        require_same_holders(model, change)
        self.method.check(as_plain(model), change)

    def training(self, model: FederatedModel) -> Training | None:
        """How it trains a model to take the place of this one, if its method is `ju.Retrain`."""
        if type(self.method) is not PooledRetrain:
            return None
        pooled = self.method.training(as_plain(model))
        return pooled._replace(run=lambda data, context: as_federated(pooled.run(data, context)))

    def apply(self, model: FederatedModel, change: Change, context: Context) -> Outcome:
        recorded = after_change(model, change)
        if self.clients is not None:
            change = _of_participants(change, self.clients, context.seed)
        outcome = self.method.apply(as_plain(model), change, context)
        outcome = dataclasses.replace(outcome, diagnostics={**outcome.diagnostics, **new_ticket(model, recorded)})
        shared = in_place_of(recorded, as_federated(outcome.model))
        if outcome.retrained:
            return dataclasses.replace(outcome, model=shared)
        shared = with_record(shared, pruned=record_of(model).pruned)
        weights = weights_of(shared)
        if not any(weights[path][~mask].any() for path, mask in masks_of(shared).items()):
            return dataclasses.replace(outcome, model=shared)
        status = "unchecked" if outcome.status == "ok" else outcome.status
        return dataclasses.replace(outcome, model=with_weights(shared, weights), status=status, guarantee=EMPIRICAL)


def _of_participants(change: Change, count: int, seed: int) -> Change:
    chosen = np.random.default_rng(seed).permutation(np.unique(change.after.clients))[:count]

    def pooled(data: Dataset) -> Dataset:
        return as_partial(data[np.isin(data.clients, chosen) | np.isin(data.ids, change.forget.ids)])

    before, retain, after = map(pooled, (change.before, change.retain, change.after))
    return dataclasses.replace(change, before=before, retain=retain, after=after)
