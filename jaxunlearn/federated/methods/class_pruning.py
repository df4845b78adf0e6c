"""Federated class unlearning by channel pruning (Wang et al., 2022)."""

import dataclasses
from typing import Any, ClassVar, Literal

import numpy as np
import optax

from jaxunlearn.core.data.dataset import Dataset, sample_of
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_choice, require_count, require_number
from jaxunlearn.core.limits import MOST_REPEATS
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.models.model import Model, output_shape
from jaxunlearn.core.models.scoring import is_classifier
from jaxunlearn.federated.channels import Architecture, architecture, no_rows
from jaxunlearn.federated.messages import Exchange
from jaxunlearn.federated.methods.evaluation import Evaluator, Metrics
from jaxunlearn.federated.methods.fine_tuning import MOST_RECOVERED, FineTuning
from jaxunlearn.federated.methods.requests import require_still_out
from jaxunlearn.federated.model import (
    FederatedModel,
    Federation,
    as_federated,
    first_global_model,
    recipe_for,
    record_of,
    with_record,
)
from jaxunlearn.federated.server.pruning import prune, prune_at_random, require_convolutions, reset_outputs
from jaxunlearn.federated.server.rounds import Server
from jaxunlearn.federated.simulation import Simulation
from jaxunlearn.federated.weights import mismatched, weights_of
from jaxunlearn.training.judge import Check, Verdict, judge
from jaxunlearn.training.recipe import Recipe, require_recipe
from jaxunlearn.training.search import Bisection

_RATIOS = (0.001, 0.003, 0.01, 0.02, 0.035, 0.06, 0.1)
# The accuracy that pruning may cost the other classes before fine-tuning: what a round or two wins back or, if
# pruning must do the job alone, what many can.
_QUICK_DAMAGE, _MOST_DAMAGE = 0.01, 0.2
_SHRINK, _FEWEST_ROUNDS = 0.7, 20
_RESET_NOTE = "The forgotten classes' output weights were reset, which hides a class more than it removes it."
_HIDDEN_NOTE = "A forgotten class comes back with its old output weights, so it may only be hidden."
_STALE_NOTE = "Some running statistics were not renewed, so they still hold the forgotten rows."
_FEW_ROWS_NOTE = "Too few rows of the other classes were scored to show a drop as small as max_drop."
_UNLEARNT_NOTE = "The original model did not know a forgotten class, so accuracy cannot show that it is gone."
_PARTIAL_NOTE = "The partial data lacks some classes, whose accuracy nobody has measured."


@dataclasses.dataclass(frozen=True)
class ClassPruning:
    """Prune the channels that speak most for the classes, shrink the weights, and fine-tune until accuracy is back.

    Attributes:
        recipe: For the clients' training and for untrained weights; by default the one that trained the model.
        ratio: The share of all channels to prune for each class. By default, the least that silences the classes, or
            else the most that costs the others 1 point (20 for the paper's method alone).
        shrink: How far every weight moves towards an untrained one before fine-tuning, and again if a class is still
            there once accuracy is back. By default 0.7, or 0 if `reset_output` is given.
        reset_output: False is the paper's method alone. True is the control that also resets the classes' output
            weights, which hides them and is never "ok".
        channels: "random" is the control that prunes as many channels, whatever they do.
        optimizer: For the clients' local steps in this request, in place of the recipe's.
        rounds: The most rounds of fine-tuning. By default 20 or, with shrinking, twice those of training if more.
        clients_per_round, dropout: As in `train`, and by default as the model was trained.
        max_class_accuracy: The target for each forgotten class.
        max_drop: The accuracy, as a fraction, that the other classes may lose.
    """

    recipe: Recipe | None = None
    _: dataclasses.KW_ONLY
    ratio: float | None = None
    shrink: float | None = None
    reset_output: bool | None = None
    channels: Literal["tf_idf", "random"] = "tf_idf"
    optimizer: optax.GradientTransformation | None = None
    rounds: int | None = None
    clients_per_round: int | None = None
    dropout: float | None = None
    max_class_accuracy: float = 0.01
    max_drop: float = 0.02

    needs: ClassVar[frozenset[str]] = frozenset({"retain"})

    def __post_init__(self) -> None:
        if self.recipe is not None:
            require_recipe(self.recipe)
        require_number("ratio", 0 if self.ratio is None else self.ratio, zero=True, below=1)
        require_number("shrink", _shrink(self), zero=True, below=1)
        require_choice("reset_output", self.reset_output, (None, True, False))
        require_choice("channels", self.channels, ("tf_idf", "random"))
        require_count("rounds", 0 if self.rounds is None else self.rounds, least=0, most=MOST_REPEATS)
        Federation(1, self.clients_per_round, self.dropout or 0.0)
        require_number("max_class_accuracy", self.max_class_accuracy, zero=True, below=1)
        require_number("max_drop", self.max_drop, zero=True, below=1)

    def check(self, model: Model, change: Change) -> None:
        others = model.alternatives(change if model.may_pool else None)
        if not change.classes or len(change.replacement) or not np.isin(change.forget.y, change.classes).all():
            raise UnsupportedError(
                f"ClassPruning removes whole classes, as in ju.Request.classes, and nothing else. Use {others}."
            )
        if model.kind not in ("model", "federated") or not is_classifier(model, change.before):
            raise UnsupportedError(
                f"ClassPruning needs a network with a logit for each class, and labels from 0. Use {others}."
            )
        _require_layers(self, architecture(as_federated(model), no_rows(sample_of(change.before))))
        require_still_out(model, change)
        recipe_for(model, self.recipe, self.optimizer)

    def apply(self, model: Model, change: Change, context: Context) -> Outcome:
        model, recipe = as_federated(model), recipe_for(model, self.recipe, self.optimizer)
        model = with_record(model, recipe=record_of(model).recipe or self.recipe)
        simulation = Simulation(recipe, change.before, federation_for(self, model), context.seed, context.mesh)
        classes, fresh = tuple(map(int, change.classes)), untrained(self, model, context.seed)
        known = len({*np.unique(change.before.y).tolist(), *record_of(model).forgotten})
        doubt = _PARTIAL_NOTE if change.before.partial and known < output_shape(model, change.before)[1] else None
        exchange = class_removal(self, simulation.server, model, fresh, classes, context.validation, doubt)
        return simulation.run(exchange, progress=context.progress)


def federation_for(method: ClassPruning, model: FederatedModel) -> Federation:
    given: dict[str, Any] = {"clients_per_round": method.clients_per_round, "dropout": method.dropout}
    trained = record_of(model).federation or Federation(1)
    return dataclasses.replace(trained, **{name: value for name, value in given.items() if value is not None})


def untrained(method: ClassPruning, model: FederatedModel, seed: int) -> FederatedModel | None:
    """The model to shrink towards, if any."""
    if not _shrink(method):
        return None
    # Training or an earlier request may have had this same seed, and the weights still resemble their start.
    own = np.random.default_rng([seed, 1 + len(record_of(model).forgotten)]).integers(2**31)
    fresh = first_global_model(recipe_for(model, method.recipe), int(own))
    if differing := mismatched(weights_of(model), weights_of(fresh)):
        raise InputError(f"The recipe builds another network: they differ in {listed(differing)}. Pass its own.")
    return fresh


def class_removal(
    method: ClassPruning,
    server: Server,
    model: FederatedModel,
    fresh: FederatedModel | None,
    classes: tuple[int, ...],
    validation: Dataset | None,
    doubt: str | None = None,
) -> Exchange[Outcome]:
    """The server's whole part. With a `doubt`, it is never "ok"."""
    model = server.admit(model)
    evaluator = yield from Evaluator.of(server, model, classes, validation)
    _require_layers(method, parts := architecture(model, evaluator.statistics.inputs))
    ratio = (yield from _tuned_ratio(method, evaluator, model)) if method.ratio is None else method.ratio
    forgotten = tuple(sorted({*record_of(model).forgotten, *classes}))
    pruned = with_record(_pruned(method, evaluator, model, ratio), forgotten=forgotten)
    if method.reset_output:
        pruned = reset_outputs(pruned, evaluator.statistics.inputs, classes)
    tuning = FineTuning(evaluator, method.max_class_accuracy, method.max_drop, _shrink(method), fresh)
    enough = max(_FEWEST_ROUNDS, 2 * server.federation.rounds if tuning.shrink else 0)
    best = yield from tuning.run(pruned, enough if method.rounds is None else method.rounds)
    before, after = weights_of(pruned), weights_of(best.model)
    # Frozen statistics, or any state after no round at all, still hold the forgotten rows.
    learnt = [path for path in before if "/batch_stats/" in path or (path.startswith("state") and not best.tuned)]
    stale = [path for path in learnt if np.array_equal(before[path], after[path])]
    count = sum(map(len, best.model.pruned.values())) - sum(map(len, model.pruned.values()))
    doubts = [_STALE_NOTE if stale else None, doubt]
    verdict = _judged(
        method, best.metrics, evaluator.learnt, doubts, changed=bool(count or method.reset_output or best.tuned)
    )
    diagnostics = {
        "ratio": ratio,
        "pruned_channels": count,
        "channels": sum(layer.width for layer in parts.convolutions),
        "shrinks": best.shrinks,
        "edits_output_layer": bool(method.reset_output),
        **verdict.note,
        **({"stale_statistics": stale} if stale else {}),
        "measured_on": "clients" if evaluator.validation is None else "validation",
        **best.metrics.figures,
        "history": tuning.history,
        **server.traffic,
        "refused": server.refused,
    }
    return Outcome(best.model, status=verdict.status, diagnostics=diagnostics)


def _shrink(method: ClassPruning) -> float:
    return _SHRINK * (method.reset_output is None) if method.shrink is None else method.shrink


def _require_layers(method: ClassPruning, parts: Architecture) -> None:
    if method.ratio != 0:
        require_convolutions(parts)
    if method.reset_output and parts.output is None:
        raise UnsupportedError("ClassPruning cannot find this network's output layer. Leave reset_output out.")


def _pruned(method: ClassPruning, evaluator: Evaluator, model: FederatedModel, ratio: float) -> FederatedModel:
    if not ratio:
        return model
    if method.channels == "random":
        return prune_at_random(model, evaluator.statistics.inputs, len(evaluator.classes), ratio, evaluator.server.seed)
    return prune(model, evaluator.statistics, evaluator.classes, ratio=ratio)


def _tuned_ratio(method: ClassPruning, evaluator: Evaluator, model: FederatedModel) -> Exchange[float]:
    """By bisection, since each trial may cost a query."""
    best, search = _RATIOS[0], Bisection(_RATIOS)
    for ratio in search:
        metrics = yield from evaluator.evaluate(_pruned(method, evaluator, model, ratio), among_others=True)
        bearable = metrics.drop <= (_QUICK_DAMAGE if method.reset_output or _shrink(method) else _MOST_DAMAGE)
        best = ratio if bearable else best
        search.tell(too_weak=bearable and not metrics.class_accuracy <= method.max_class_accuracy)
    return best


def _judged(
    method: ClassPruning, metrics: Metrics, learnt: np.ndarray, doubts: list[str | None], *, changed: bool
) -> Verdict:
    """A model that did not change has missed the target, whatever it scores."""
    if not changed:
        return judge([Check.that(False)], [])
    # A class that comes back fails nothing, but it must be seen to stay away.
    stays_away = Check.that(metrics.recovered <= MOST_RECOVERED or None)
    own = [
        _RESET_NOTE if method.reset_output else None,
        _HIDDEN_NOTE if metrics.recovered > MOST_RECOVERED else None,
        _FEW_ROWS_NOTE if metrics.rows * method.max_drop < 1 else None,
        _UNLEARNT_NOTE if learnt.min() <= method.max_class_accuracy else None,
    ]
    targets = [Check("class_accuracy", metrics.class_accuracy, method.max_class_accuracy), stays_away]
    return judge(targets, [Check("accuracy_drop", metrics.drop, method.max_drop)], own + doubts)
