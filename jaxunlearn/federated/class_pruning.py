"""Federated class unlearning by channel pruning (Wang et al., 2022)."""

import dataclasses
from typing import Any, ClassVar, Literal

import numpy as np

from jaxunlearn.core.data.dataset import Dataset, sample_of
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_choice, require_count, require_number
from jaxunlearn.core.history import Status
from jaxunlearn.core.limits import MOST_REPEATS
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.models.model import Model, output_shape
from jaxunlearn.core.models.scoring import is_classifier
from jaxunlearn.federated.channels import Anatomy, anatomy, no_rows
from jaxunlearn.federated.gauge import Gauge, Reading
from jaxunlearn.federated.messages import Exchange
from jaxunlearn.federated.model import FederatedModel, Federation
from jaxunlearn.federated.pruning import prune, prune_at_random, require_convolutions, reset_outputs
from jaxunlearn.federated.repair import MOST_RECOVERED, Repair
from jaxunlearn.federated.server import Server
from jaxunlearn.federated.simulation import Simulation, first_global_model, recipe_for, require_clients
from jaxunlearn.training.recipe import Recipe, require_recipe

_RATIOS = (0.001, 0.003, 0.01, 0.02, 0.035, 0.06, 0.1)
# The accuracy that pruning may cost the other classes before fine-tuning: what a round or two wins back or, if
# pruning must do the job alone, what many can.
_QUICK_DAMAGE, _MOST_DAMAGE = 0.01, 0.2
_SHRINK, _FEWEST_ROUNDS = 0.7, 20
_RESET_NOTE = "The forgotten classes' output weights were reset, which hides a class more than it removes it."
_HIDDEN_NOTE = "A forgotten class comes back with its old output weights, so it may only be hidden."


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
        require_number("shrink", self._shrink, zero=True, below=1)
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
        self._require_layers(anatomy(FederatedModel._of(model), no_rows(sample_of(change.before))))
        require_clients(change.before)
        recipe_for(model, self.recipe)

    def apply(self, model: Model, change: Change, context: Context) -> Outcome:
        recipe = recipe_for(model, self.recipe)
        model = FederatedModel._of(model)
        model = model.replace(_recipe=model._recipe or recipe)
        simulation = Simulation(recipe, change.before, self._federation(model), context.seed, context.mesh)
        classes, fresh = tuple(map(int, change.classes)), self._fresh(model, context.seed)
        exchange = self._exchange(simulation.server, model, fresh, classes, context.validation)
        outcome = simulation.run(exchange, progress=context.progress)
        # Partial data may lack whole classes, whose accuracy nobody has then measured.
        known = len({*np.unique(change.before.y).tolist(), *model._forgotten})
        if outcome.status == "ok" and change.before.partial and known < output_shape(model, change.before)[1]:
            return dataclasses.replace(outcome, status="unchecked")
        return outcome

    @property
    def _shrink(self) -> float:
        return _SHRINK * (self.reset_output is None) if self.shrink is None else self.shrink

    def _fresh(self, model: FederatedModel, seed: int) -> FederatedModel | None:
        """The untrained model to shrink towards, if any."""
        if not self._shrink:
            return None
        # Training or an earlier request may have had this same seed, and the weights still resemble their start.
        own = np.random.default_rng([seed, 1 + len(model._forgotten)]).integers(2**31)
        fresh = first_global_model(recipe_for(model, self.recipe), int(own))
        ours, theirs = ({path: a.shape for path, a in each._weights().items()} for each in (model, fresh))
        if differing := [path for path in ours | theirs if ours.get(path) != theirs.get(path)]:
            raise InputError(f"The recipe builds another network: they differ in {listed(differing)}. Pass its own.")
        return fresh

    def _require_layers(self, parts: Anatomy) -> None:
        if self.ratio != 0:
            require_convolutions(parts)
        if self.reset_output and parts.output is None:
            raise UnsupportedError("ClassPruning cannot find this network's output layer. Leave reset_output out.")

    def _federation(self, model: FederatedModel) -> Federation:
        given: dict[str, Any] = {name: getattr(self, name) for name in ("clients_per_round", "dropout")}
        trained = model._federation or Federation(1)
        return dataclasses.replace(trained, **{name: value for name, value in given.items() if value is not None})

    def _exchange(
        self,
        server: Server,
        model: FederatedModel,
        fresh: FederatedModel | None,
        classes: tuple[int, ...],
        validation: Dataset | None,
    ) -> Exchange[Outcome]:
        """The server's whole part."""
        gauge = yield from Gauge.of(server, model, classes, validation)
        self._require_layers(parts := anatomy(model, gauge.statistics.inputs))
        ratio = (yield from self._tuned_ratio(gauge, model)) if self.ratio is None else self.ratio
        repair = Repair(gauge, self.max_class_accuracy, self.max_drop, self._shrink, fresh)
        pruned = self._pruned(gauge, model, ratio).replace(_forgotten=tuple(sorted({*model._forgotten, *classes})))
        if self.reset_output:
            pruned = reset_outputs(pruned, gauge.statistics.inputs, classes)
        enough = max(_FEWEST_ROUNDS, 2 * server.federation.rounds if self._shrink else 0)
        best = yield from repair.run(pruned, enough if self.rounds is None else self.rounds)
        before, after = pruned._weights(), best.model._weights()
        # Frozen statistics, or any after no round at all, still hold the forgotten rows.
        stale = [path for path in before if "/batch_stats/" in path and np.array_equal(before[path], after[path])]
        diagnostics = {
            "ratio": ratio,
            "pruned_channels": sum(map(len, best.model.pruned.values())) - sum(map(len, model.pruned.values())),
            "channels": sum(layer.width for layer in parts.convolutions),
            "shrinks": best.shrinks,
            "edits_output_layer": bool(self.reset_output),
            **({"note": _HIDDEN_NOTE} if best.reading.recovered > MOST_RECOVERED else {}),
            **({"note": _RESET_NOTE} if self.reset_output else {}),
            **({"stale_statistics": stale} if stale else {}),
            "measured_on": gauge.source,
            **best.figures,
            "history": repair.history,
            **server.traffic,
            "refused": server.refused,
        }
        unchanged = not (diagnostics["pruned_channels"] or self.reset_output or best.tuned)
        status = "target_not_reached" if unchanged else self._status(best.reading, gauge.learnt, stale=bool(stale))
        return Outcome(best.model, status=status, diagnostics=diagnostics)

    def _pruned(self, gauge: Gauge, model: FederatedModel, ratio: float) -> FederatedModel:
        if not ratio:
            return model
        if self.channels == "random":
            return prune_at_random(model, gauge.statistics.inputs, len(gauge.classes), ratio, gauge.server.seed)
        return prune(model, gauge.statistics, gauge.classes, ratio=ratio)

    def _tuned_ratio(self, gauge: Gauge, model: FederatedModel) -> Exchange[float]:
        """By bisection, since each trial may cost a survey."""
        best, low, high = _RATIOS[0], 0, len(_RATIOS)
        while low < high:
            middle = (low + high) // 2
            reading = yield from gauge.read(self._pruned(gauge, model, _RATIOS[middle]), among_others=True)
            bearable = reading.drop <= (_QUICK_DAMAGE if self.reset_output or self._shrink else _MOST_DAMAGE)
            best = _RATIOS[middle] if bearable else best
            too_weak = bearable and not reading.class_accuracy <= self.max_class_accuracy
            low, high = (middle + 1, high) if too_weak else (low, middle)
        return best

    def _status(self, reading: Reading, learnt: np.ndarray, *, stale: bool) -> Status:
        if reading.drop > self.max_drop:
            return "utility_lost"
        if reading.class_accuracy > self.max_class_accuracy:
            return "target_not_reached"
        # A few rows cannot show a drop this small, and a class that was never learnt cannot show that it is gone.
        telling = reading.rows * self.max_drop >= 1 and learnt.min() > self.max_class_accuracy
        removed = reading.recovered <= MOST_RECOVERED and not self.reset_output and not stale
        return "ok" if telling and removed else "unchecked"
