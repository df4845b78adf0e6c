"""Federated class unlearning by channel pruning (Wang et al., 2022)."""

import dataclasses
from typing import Any, ClassVar, Literal

import numpy as np
import optax

from jaxunlearn.core.data.dataset import Dataset, sample_of
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import UnsupportedError, require_choice, require_count, require_number
from jaxunlearn.core.limits import MOST_REPEATS
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.models.scoring import is_classifier
from jaxunlearn.federated.channels import Architecture, architecture, no_rows
from jaxunlearn.federated.holdings import with_holdings
from jaxunlearn.federated.messages import Exchange
from jaxunlearn.federated.methods.evaluation import Evaluator, Metrics
from jaxunlearn.federated.methods.fine_tuning import FineTuning
from jaxunlearn.federated.methods.requests import require_still_out
from jaxunlearn.federated.model import FederatedModel, Federation, as_federated, recipe_for, record_of, with_record
from jaxunlearn.federated.server.pruning import prune, prune_at_random, require_convolutions, reset_outputs
from jaxunlearn.federated.server.rounds import Server
from jaxunlearn.federated.simulation import Simulation
from jaxunlearn.federated.weights import weights_of
from jaxunlearn.training.judge import Check, Verdict, judge
from jaxunlearn.training.recipe import Recipe, require_recipe
from jaxunlearn.training.search import Bisection

# The authors' own run from 0.04 to 0.17.
_RATIOS = (0.003, 0.01, 0.02, 0.035, 0.06, 0.1, 0.17)
# The accuracy that pruning may cost the other classes before fine-tuning: what a round or two wins back or, if
# pruning must do the job alone, what many can.
_QUICK_DAMAGE, _MOST_DAMAGE = 0.01, 0.2
_ROUNDS = 20
_RESET_NOTE = "The forgotten classes' output weights were reset, which hides a class more than it removes it."
_STALE_NOTE = "Some running statistics were not renewed, so they still hold the forgotten rows."
_RELEARN_NOTE = (
    "The classes are no longer predicted, but weights that saw them remain, and may relearn them far sooner than a "
    "retrain would. Audit the model, or use ju.federated.Restart()."
)


@dataclasses.dataclass(frozen=True)
class ClassPruning:
    """Prune the channels that speak most for the classes, and fine-tune until accuracy is back (Wang et al., 2022).

    Its status is at best "unchecked", since only a retrain could show that the classes are not relearnt too soon.

    Attributes:
        recipe: For the clients' training; by default the one that trained the model.
        ratio: The share of all channels to prune for each class. By default, the least that silences the classes, or
            else the most that costs the others 20 points (1 with `reset_output`).
        reset_output: True is the control that also resets the classes' output weights, which hides them.
        channels: "random" is the control that prunes as many channels, whatever they do.
        optimizer: For the clients' local steps in this request, in place of the recipe's.
        rounds: The most rounds of fine-tuning. By default 20.
        clients_per_round, dropout: As in `train`, and by default as the model was trained.
        max_class_accuracy: The target for each forgotten class.
        max_drop: The accuracy, as a fraction, that the other classes may lose.
    """

    recipe: Recipe | None = None
    _: dataclasses.KW_ONLY
    ratio: float | None = None
    reset_output: bool = False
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
        require_choice("reset_output", self.reset_output, (True, False))
        require_choice("channels", self.channels, ("tf_idf", "random"))
        require_count("rounds", 0 if self.rounds is None else self.rounds, least=0, most=MOST_REPEATS)
        Federation(1, self.clients_per_round, self.dropout or 0.0)
        require_number("max_class_accuracy", self.max_class_accuracy, zero=True, below=1)
        require_number("max_drop", self.max_drop, zero=True, below=1)

    def check(self, model: Model, change: Change) -> None:
        others = model.alternatives(change if model.may_pool else None)
        only_classes = change.classes and not change.clients and not len(change.replacement)
        if not (only_classes and np.isin(change.forget.y, change.classes).all()):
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
        model = with_holdings(with_record(model, recipe=record_of(model).recipe or self.recipe), change.after)
        simulation = Simulation(recipe, change.before, federation_for(self, model), context.seed, context.mesh)
        exchange = class_removal(self, simulation.server, model, tuple(map(int, change.classes)), context.validation)
        return simulation.run(exchange, progress=context.progress)


def federation_for(method: ClassPruning, model: FederatedModel) -> Federation:
    given: dict[str, Any] = {"clients_per_round": method.clients_per_round, "dropout": method.dropout}
    trained = record_of(model).federation or Federation(1)
    return dataclasses.replace(trained, **{name: value for name, value in given.items() if value is not None})


def class_removal(
    method: ClassPruning, server: Server, model: FederatedModel, classes: tuple[int, ...], validation: Dataset | None
) -> Exchange[Outcome]:
    """The server's whole part."""
    model = server.admit(model)
    evaluator = yield from Evaluator.of(server, model, classes, validation)
    _require_layers(method, parts := architecture(model, evaluator.statistics.inputs))
    ratio = (yield from _tuned_ratio(method, evaluator, model)) if method.ratio is None else method.ratio
    forgotten = tuple(sorted({*record_of(model).forgotten, *classes}))
    pruned = with_record(_pruned(method.channels, evaluator, model, ratio), forgotten=forgotten)
    if method.reset_output:
        pruned = reset_outputs(pruned, evaluator.statistics.inputs, classes)
    tuning = FineTuning(evaluator, method.max_class_accuracy, method.max_drop)
    best = yield from tuning.run(pruned, _ROUNDS if method.rounds is None else method.rounds)
    before, after = weights_of(pruned), weights_of(best.model)
    # Frozen statistics, or any state after no round at all, still hold the forgotten rows.
    learnt = [path for path in before if "/batch_stats/" in path or (path.startswith("state") and not best.tuned)]
    stale = [path for path in learnt if np.array_equal(before[path], after[path])]
    count = sum(map(len, best.model.pruned.values())) - sum(map(len, model.pruned.values()))
    verdict = _judged(method, best.metrics, changed=bool(count or method.reset_output or best.tuned), stale=bool(stale))
    diagnostics = {
        "ratio": ratio,
        "pruned_channels": count,
        "channels": sum(layer.width for layer in parts.convolutions),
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


def _require_layers(method: ClassPruning, parts: Architecture) -> None:
    if method.ratio != 0:
        require_convolutions(parts)
    if method.reset_output and parts.output is None:
        raise UnsupportedError("ClassPruning cannot find this network's output layer. Leave reset_output out.")


def _pruned(channels: str, evaluator: Evaluator, model: FederatedModel, ratio: float) -> FederatedModel:
    if not ratio:
        return model
    if channels == "random":
        return prune_at_random(model, evaluator.statistics.inputs, len(evaluator.classes), ratio, evaluator.server.seed)
    return prune(model, evaluator.statistics, evaluator.classes, ratio=ratio)


def _tuned_ratio(method: ClassPruning, evaluator: Evaluator, model: FederatedModel) -> Exchange[float]:
    """By bisection, since each trial may cost a query. Always by TF-IDF, so that the control prunes as many."""
    best, search = _RATIOS[0], Bisection(_RATIOS)
    for ratio in search:
        metrics = yield from evaluator.evaluate(_pruned("tf_idf", evaluator, model, ratio), among_others=True)
        bearable = metrics.drop <= (_QUICK_DAMAGE if method.reset_output else _MOST_DAMAGE)
        best = ratio if bearable else best
        search.tell(too_weak=bearable and not metrics.class_accuracy <= method.max_class_accuracy)
    return best


def _judged(method: ClassPruning, metrics: Metrics, *, changed: bool, stale: bool) -> Verdict:
    """A model that did not change has missed the target, whatever it scores."""
    if not changed:
        return judge([Check.that(False)], [])
    return judge(
        [Check("class_accuracy", metrics.class_accuracy, method.max_class_accuracy)],
        [Check("accuracy_drop", metrics.drop, method.max_drop)],
        [_RESET_NOTE if method.reset_output else None, _STALE_NOTE if stale else None, _RELEARN_NOTE],
    )
