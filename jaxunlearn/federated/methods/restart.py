"""The short retrain of a federation: a share of its rounds again, among the clients that remain."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
import optax

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import (
    InputError,
    RequestError,
    SolverError,
    UnsupportedError,
    listed,
    require_count,
    require_number,
)
from jaxunlearn.core.guarantee import BITWISE, EMPIRICAL, Guarantee, weakest
from jaxunlearn.core.history import History, Status
from jaxunlearn.core.limits import MOST_REPEATS
from jaxunlearn.core.method import Context, Method, Outcome
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.models.scoring import is_classifier
from jaxunlearn.federated.messages import Exchange, Round
from jaxunlearn.federated.methods.baselines import Retrain
from jaxunlearn.federated.methods.requests import after_change, fresh_start, new_ticket, require_still_out, watched
from jaxunlearn.federated.methods.utility import Utility, Yardstick
from jaxunlearn.federated.model import (
    FederatedModel,
    Federation,
    Leaving,
    Record,
    after_leaving,
    as_federated,
    in_place_of,
    recipe_for,
    record_of,
    with_record,
)
from jaxunlearn.federated.server.rounds import Server, short_training, training
from jaxunlearn.federated.simulation import Simulation
from jaxunlearn.federated.weights import mismatched, weights_of, with_weights
from jaxunlearn.training.judge import Check, judge
from jaxunlearn.training.recipe import Recipe, draws_its_weights, require_recipe
from jaxunlearn.training.retrain import ON_TRUST, Training
from jaxunlearn.training.short import shrunk
from jaxunlearn.training.utility import MAX_DROP, MAX_LOSS_INCREASE

# A training whose share would be fewer rounds has none to spare, so it runs in full.
_FEWEST_ROUNDS = 2
# With a class gone the task is easier, so fewer rounds will do.
_CLASS_SHARE = 1 / 7
_KEPT = "Some of the old weights stay, and accuracy cannot show that the rows are gone. See ju.audit."
_BEHIND = (
    "Even the whole training fell behind the old model, so this is the best of the runs. The rows that are gone may "
    "have been worth that much."
)


class _Trial(NamedTuple):
    model: FederatedModel
    utility: Utility


@dataclasses.dataclass(frozen=True)
class Restart:
    """Train again from the recipe's start among the clients that remain, in a small share of the rounds.

    More clients take part in each round, their rate rises and then falls to nothing, and the server adds momentum. This
    first run is exact. If accuracy is not back, it goes on for twice as many rounds, and then does the whole training.
    Those use no old weight either, but the old model's accuracy called for them, so their guarantee is empirical.

    Attributes:
        recipe: By default the one that trained the model. What it builds may be pretrained.
        share: Of the training's rounds, for the first run. If that is under 2 rounds, the whole training runs.
        rounds: Train for just so many, and do not go on.
        keep: Start from this share of the old weights, and the rest of fresh ones. Above 0 it is never "ok".
        optimizer: For the clients' local steps in this request, as it is, in place of the short retrain's.
        clients_per_round: By default all, or as many as make no more updates in the first run than training did.
        dropout: As in `train`, and by default as the model was trained.
        max_drop, max_loss_increase: The utility budget, as in `ju.deep`.
    """

    recipe: Recipe | None = None
    _: dataclasses.KW_ONLY
    share: float = 0.2
    rounds: int | None = None
    keep: float = 0.0
    optimizer: optax.GradientTransformation | None = None
    clients_per_round: int | None = None
    dropout: float | None = None
    max_drop: float = MAX_DROP
    max_loss_increase: float = MAX_LOSS_INCREASE

    needs: ClassVar[frozenset[str]] = frozenset({"all_rows"})
    serves_additions: ClassVar[bool] = True
    serves_absent_clients: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.recipe is not None:
            require_recipe(self.recipe)
        require_number("share", self.share, below=1)
        require_count("rounds", 1 if self.rounds is None else self.rounds, most=MOST_REPEATS)
        require_number("keep", self.keep, zero=True, below=1)
        Federation(1, self.clients_per_round, 0.0 if self.dropout is None else self.dropout)
        require_number("max_drop", self.max_drop, zero=True, below=1)
        require_number("max_loss_increase", self.max_loss_increase, zero=True)

    def check(self, model: Model, change: Change) -> None:
        if model.kind not in ("model", "federated"):
            raise UnsupportedError(f"A federation trains one network. Use {model.alternatives(change)}.")
        require_still_out(model, change)
        recipe_for(model, self.recipe, self.optimizer)
        federation_for(self, model)

    def apply(self, model: Model, change: Change, context: Context) -> Outcome:
        watch, earned = watched(recipe_for(model, self.recipe, self.optimizer), model, change, context)
        simulation, old = self._simulation(model, change.after, context), after_change(as_federated(model), change)
        old = old.replace(history=old.history._replace(revoked=change.after.revoked))
        exchange = restarting(self, simulation.server, old, Leaving(), context.validation, change.after)
        outcome = simulation.run(exchange, progress=context.progress)
        if outcome.retrained:
            watch.require_retrained(outcome.model)
        diagnostics = {**outcome.diagnostics, **simulation.costs, **new_ticket(model, old)}
        return dataclasses.replace(outcome, guarantee=weakest(outcome.guarantee, earned), diagnostics=diagnostics)

    def without_validation(self, model: Model, change: Change) -> Method:
        """The default in its place when there are no validation rows. Clients can report only on a classifier."""
        return self if is_classifier(model, change.after) else Retrain()

    def training(self, model: Model) -> Training | None:
        """How it trains when its result is exact, so that an audit can do it again."""

        def run(data: Dataset, context: Context) -> Model:
            simulation, old = self._simulation(model, data, context), as_federated(model)
            # The data says which classes there are, and of the old model only the settings are read.
            old = with_record(old.replace(history=old.history._replace(revoked=data.revoked)), forgotten=())
            return simulation.run(_first_run(self, simulation.server, _start(self, old, context.seed)))

        return None if self.keep else Training(run, recipe_for(model, self.recipe, self.optimizer))

    def _simulation(self, model: Model, data: Dataset, context: Context) -> Simulation:
        recipe = recipe_for(model, self.recipe, self.optimizer)
        return Simulation(recipe, data, federation_for(self, model), context.seed, context.mesh)


def default_method(classes: Collection[Any] = ()) -> Restart:
    """For a request that names these classes."""
    return Restart(share=_CLASS_SHARE) if len(classes) else Restart()


def federation_for(method: Restart, model: Model) -> Federation:
    """The settings of the whole training, from which those of the short runs follow."""
    if (trained := record_of(model).federation) is None and method.rounds is None:
        raise InputError("This model was not made by ju.federated.train. Pass rounds= to ju.federated.Restart.")
    trained = trained or Federation(method.rounds or 1)
    return trained if method.dropout is None else dataclasses.replace(trained, dropout=method.dropout)


def restarting(
    method: Restart,
    server: Server,
    model: FederatedModel,
    leaving: Leaving,
    validation: Dataset | None,
    remaining: Dataset | None = None,
) -> Exchange[Outcome]:
    """The server's whole part. `remaining` are the clients' rows, if they are simulated; only their labels are read."""
    _require_known(record_of(model), server.clients, leaving)
    old = server.admit(after_leaving(model, leaving))
    start, rounds = _start(method, old, server.seed), _first_rounds(method, server.federation)
    yardstick = Yardstick(server, old, validation, remaining, method.max_drop, method.max_loss_increase)
    exact = BITWISE if draws_its_weights(recipe_for(start, None)) else ON_TRUST
    trials, goes_on = list[_Trial](), method.rounds is None
    if rounds is None:
        return (yield from _by_whole_training(start, yardstick, trials, exact))
    try:
        new = yield from _first_run(method, server, start)
        trials.append(_Trial(new, (yield from yardstick(new))))
        if goes_on and not trials[0].utility.suffices:
            new = yield from _short_run(method, server, new, 2 * rounds, turn=1)
            trials.append(_Trial(new, (yield from yardstick(new))))
    except SolverError:
        # The recipe's own rate may not diverge.
        if method.keep or not goes_on:
            raise
    if goes_on and not method.keep and not (trials and trials[-1].utility.suffices):
        return (yield from _by_whole_training(start, yardstick, trials, EMPIRICAL))
    new, utility = trials[-1]
    verdict = judge([Check.that(True)], [utility.check], [_KEPT if method.keep else None, utility.doubt])
    return Outcome(
        new,
        guarantee=exact if len(trials) == 1 and not method.keep else EMPIRICAL,
        status=verdict.status,
        diagnostics=verdict.figures | verdict.note | _costs(server, len(trials)),
        retrained=not method.keep,
    )


def _require_known(record: Record, invited: list[str], leaving: Leaving) -> None:
    """After a slip in a name, the client that was meant would train on. The first release recorded no names."""
    named, known = {*leaving.clients, *(name for name, _ in leaving.erasures)}, record.clients or invited
    if unknown := sorted(named.difference(known, record.left)):
        raise RequestError(f"The clients {listed(unknown)} are not among those of this model: {listed(known)}.")


def _first_rounds(method: Restart, trained: Federation) -> int | None:
    """None for the whole training."""
    rounds = math.floor(round(method.share * trained.rounds, 6))
    return method.rounds or (max(rounds, _FEWEST_ROUNDS) if method.keep or rounds >= _FEWEST_ROUNDS else None)


def _start(method: Restart, old: FederatedModel, seed: int) -> FederatedModel:
    recipe, record = recipe_for(old, method.recipe), record_of(old)
    if method.keep:
        # Training or an earlier request may have had this same seed, and the weights still resemble their start.
        seed = int(
            np.random.default_rng([seed, *map(len, (record.forgotten, record.left, record.erasures))]).integers(2**31)
        )
    fresh = fresh_start(recipe, old, seed)
    if differing := mismatched(theirs := weights_of(old), ours := weights_of(fresh)):
        raise InputError(f"The recipe builds another network: they differ in {listed(differing)}. Pass its own.")
    if method.keep:
        # Weights that the recipe fixes, such as frozen pretrained ones, keep their bits.
        moved = [path for path in ours if path.startswith("params") and not np.array_equal(ours[path], theirs[path])]
        fresh = with_weights(old, ours | {path: shrunk(theirs[path], ours[path], method.keep) for path in moved})
    history = History(revoked=old.revoked, schema=old.history.schema, trained_names=old.history.trained_names)
    return with_record(in_place_of(old, fresh.replace(history=history)), recipe=recipe)


def _first_run(method: Restart, server: Server, start: FederatedModel) -> Exchange[FederatedModel]:
    rounds = _first_rounds(method, server.federation)
    return training(server, start) if rounds is None else _short_run(method, server, start, rounds, turn=0)


def _short_run(
    method: Restart, server: Server, model: FederatedModel, rounds: int, *, turn: int
) -> Exchange[FederatedModel]:
    trained, forgotten = server.federation, record_of(model).forgotten
    share = 1.0 if method.optimizer is not None else min(rounds / trained.rounds, 1.0)
    # From a fresh state, one step of the quick optimiser would keep only the gradient's signs.
    quick = trained.algorithm == "fedavg" and draws_its_weights(recipe_for(model, None))
    # Its steps have one size for every client, which on skewed ones biases their mean. So the recipe's own finishes.
    early = math.ceil(rounds / 2) if quick else 0
    # A seed for each run, or two that share a round's number would share its batches. Running statistics lag behind
    # weights that move so fast, so the last round renews them.
    tasks = [
        Round(at, rounds, server.seed + turn, trained.algorithm, forgotten, at == rounds - 1, share, at < early)
        for at in range(rounds)
    ]
    per_round = method.clients_per_round or max(server.per_round * trained.rounds // rounds, server.per_round)
    return short_training(server, model, tasks, per_round)


def _by_whole_training(
    start: FederatedModel, yardstick: Yardstick, earlier: list[_Trial], guarantee: Guarantee
) -> Exchange[Outcome]:
    """It is what the budget stands in for, so neither it nor a short run that beats it can fail that."""
    model = in_place_of(start, (yield from training(yardstick.server, start)))
    diagnostics, status = _costs(yardstick.server, len(earlier) + 1), cast(Status, "ok")
    if yardstick.validation is not None:
        if not (utility := (yield from yardstick(model))).suffices:
            model, utility = min([_Trial(model, utility), *earlier], key=lambda trial: trial.utility.check.value)
            diagnostics["note"], status = _BEHIND, "unchecked"
        diagnostics |= judge([], [utility.check]).figures
    return Outcome(model, guarantee=guarantee, status=status, diagnostics=diagnostics, retrained=True)


def _costs(server: Server, runs: int) -> dict[str, Any]:
    return {"runs": runs, **server.traffic, "refused": server.refused}
