"""Start again from fresh weights, and train only until the old accuracy is back."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import numpy as np

from jaxunlearn.core import shards
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, SolverError, UnsupportedError, require_number
from jaxunlearn.core.method import Context, Method, Outcome
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.credit import credited, is_witnessed
from jaxunlearn.core.models.layers import network_of
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.models.on_mesh import layout_of
from jaxunlearn.core.scratch import Watch, initial_model
from jaxunlearn.deep import mislabelled
from jaxunlearn.deep.base import DeepMethod, setting
from jaxunlearn.deep.gradients import leaves_of
from jaxunlearn.deep.methods.finetune import Finetune
from jaxunlearn.deep.methods.fresh import fresh_weights, has_fixed_arrays
from jaxunlearn.deep.methods.neg_grad_plus import NegGradPlus
from jaxunlearn.deep.methods.restart_plan import Plan, Trial, is_brief
from jaxunlearn.deep.outcome import outcome_of
from jaxunlearn.deep.problem import Problem
from jaxunlearn.training import retrain
from jaxunlearn.training.closures import Held
from jaxunlearn.training.comparison import same_form, same_function
from jaxunlearn.training.judge import Check, judge
from jaxunlearn.training.loop import Descent, finished
from jaxunlearn.training.recipe import MeanLoss, Recipe, in_full, require_recipe, starts_trained
from jaxunlearn.training.short import quick_rate, shrunk

_KEPT = "Some of the old weights stay, and the rows' losses cannot show that they are gone. See ju.audit."
_FIXED = (
    "The trainable weights are new, but the network also holds fixed arrays, which may have seen the rows. If they did "
    "not, give ju.deep.Restart the recipe."
)
_BEHIND = (
    "This is the whole recipe's retrain, but it is behind the old model by more than the budget. Two trainings can "
    "differ by so much, and so can another recipe."
)
_ON_TRUST = "The rows are gone, but it takes validation rows to show that this recipe is as good as the old training."


@dataclasses.dataclass(frozen=True)
class Restart(DeepMethod):
    """Train briefly from fresh weights on the data after the request, and go on only if accuracy is not back.

    No old weight is used, so the rows are gone by construction, however few they are. With a recipe, the first run is
    the short retrain, which is exact. With validation rows, all runs together are shorter than the recipe's own.

    Attributes:
        recipe: By default the one that `ju.train` or `ju.load` was given. Without one, it takes validation rows.
        keep: Start from this share of the old weights, and the rest of fresh ones. Above 0 it is never "ok".
        epochs: Train for just so long.
    """

    recipe: Recipe | None = None
    _: dataclasses.KW_ONLY
    keep: float = 0.0
    epochs: int | None = setting(8)

    _corrects: ClassVar = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("keep", self.keep, zero=True, below=1)
        if self.recipe is not None:
            require_recipe(self.recipe)

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"all_rows"})

    def check(self, model: Model, change: Change) -> None:
        super().check(model, change)
        recipe = self._recipe_of(model)
        if recipe and model.history.guarantee is not None and starts_trained(recipe):
            raise UnsupportedError(
                "The recipe starts from a trained model, so ju.deep.Restart could bring back what earlier requests "
                "removed. Use ju.deep.NegGradPlus(), or ju.Retrain(recipe) if that model never saw those rows."
            )
        if is_tuned_whole(model) and not (recipe or self.layers):
            raise UnsupportedError(
                "ju.deep.Restart would throw away what this network learnt in pretraining. Give it the recipe, whose "
                "build() has those weights, or use ju.deep.NegGradPlus()."
            )

    def apply(self, model: Model, change: Change, context: Context) -> Outcome:
        outcome, recipe = super().apply(model, change, context), self._recipe_of(model)
        if recipe is None and not outcome.retrained:
            return outcome
        return dataclasses.replace(
            outcome, model=credited(outcome.model, recipe, witnessed=is_witnessed(model, recipe))
        )

    def without_validation(self, model: Model, change: Change) -> Method:
        """The default in its place when there are no validation rows, which only a recipe can make up for."""
        return self if self._recipe_of(model) else in_place(change)

    def training(self, model: Model) -> retrain.Training | None:
        """How it trains when its result is exact, so that an audit can do it again."""
        if (recipe := self._recipe_of(model)) is None:
            return None

        def run(data: Dataset, context: Context) -> Model:
            return retrain.Retrain(_first_run(recipe, data)).training(model).run(data, context)

        return retrain.Retrain(recipe).training(model)._replace(run=run)

    def _recipe_of(self, model: Model) -> Recipe | None:
        recipe = self.recipe or model.trained_by
        return recipe and in_full(recipe)

    def _solved(self, problem: Problem, given: Model, context: Context) -> Outcome:
        if problem.searching and problem.needs_only_fresh_entries and not problem.doubt:
            return super()._solved(problem, given, context)
        if (recipe := self._recipe_of(given)) is None and context.validation is None and problem.searching:
            raise UnsupportedError(
                "Without a recipe, ju.deep.Restart needs unseen rows to tell when it is as good as the old model. "
                "Pass validation= to ju.unlearn, or give it a recipe or epochs=."
            )
        built = _built(recipe, given, problem.change, context) if recipe else None
        if recipe and built:
            rows = problem.change.after
            Held.by(_first_run(recipe, rows), built, rows).require_no_deleted_rows(problem.change)
        # The weights that a recipe starts from are its owner's word, unless they are known to have been trained here.
        kept = self.keep or not all(problem.trainable) or (recipe and starts_trained(recipe))
        # Any other setting asks for another training than the one that an audit would repeat.
        plain = self == Restart(self.recipe, max_drop=self.max_drop, max_loss_increase=self.max_loss_increase)
        # Weights that were trained for another function are no retrain of this one.
        is_own = built is not None and same_function(given.replace(forward=built.forward), given, problem.change)
        repeatable = plain and not kept and is_own and built is not None and _dtypes(built) == _dtypes(given)
        if repeatable and recipe and is_brief(recipe, problem.change.after):
            return _by_whole_retrain(problem, recipe, given, context)
        if repeatable and recipe and (exact := _short_retrain(problem, recipe, given, context)):
            first = self._trial(problem, exact.model, is_first=True)
            if context.validation is None and not first.suffices:
                # To fit the retain rows as before can take every epoch, and says nothing of accuracy on new ones.
                return _by_whole_retrain(problem, recipe, given, context)
            best = first if first.suffices else self._trained(problem, recipe, exact.model, first)
            if best is first and first.utility.suffices:
                return dataclasses.replace(_outcome(problem, first), guarantee=exact.guarantee)
        else:
            best = self._trained(problem, recipe, self._start(problem, built), None)
        if kept:
            return _of_kept_weights(problem, best.model)
        fixed = not is_own and has_fixed_arrays(problem.model, problem.change.after)
        return _outcome(problem, best, problem.statistics_doubt or (_FIXED if fixed else None))

    def _trial(self, problem: Problem, model: Model, *, is_first: bool) -> Trial:
        can_gain = is_first and problem.searching and mislabelled.are_deleted(problem, model)
        return Trial(model, problem.utility(model), can_gain)

    def _start(self, problem: Problem, built: Model | None) -> Model:
        old = problem.model
        if built is None:
            new = fresh_weights(old, network_of(old, problem.change.after), problem.next_generator())
        else:
            new = leaves_of(fresh := _holding(problem, built))
            old = old.replace(state=fresh.state) if all(problem.trainable) else old
        if self.keep:
            new = shrunk(shards.fetched(leaves_of(old)), shards.fetched(new), self.keep)
        # A layer may read its running statistics in training too.
        return problem.renewed(problem.edited(old, new))

    def _trained(self, problem: Problem, recipe: Recipe | None, start: Model, best: Trial | None) -> Trial:
        objective = MeanLoss(recipe.augment if recipe else None)
        # Each stage is planned from the trials before it.
        trials = [best] if best else []
        for stage in Plan(problem, trials, self.epochs, self.batch_size).stages(recipe):
            if not (steps := problem.budget.take(stage.steps)):
                break
            ours = stage.rate * quick_rate(np.arange(steps), steps) if stage.rate else np.full(steps, stage.damping)
            rates = None if self.optimizer else ours
            descent, model = Descent(objective, self.optimizer or stage.optimizer, problem.trainable), start
            # Not `problem.train`, whose mask would mark the entries that only the forget rows used.
            options: dict[str, Any] = {"key": problem.next_key(), "rates": rates, "bar": problem.bar}
            carry = descent.run(model, descent.start(model), [stage.feed], range(steps), **options)
            model = problem.renewed(finished(model, carry))
            trials.append(self._trial(problem, model, is_first=not trials))
            problem.diagnostics["runs"] = len(trials)
            best = min(trials, key=lambda trial: trial.utility.check.value)
            start = best.model if math.isfinite(best.utility.check.value) else start
            if sufficient := [trial for trial in trials if trial.utility.suffices and not trials[-1].can_gain]:
                return min(sufficient, key=lambda trial: trial.utility.check.value)
        assert best is not None
        if not shards.all_finite(jax.tree.leaves(best.model.params)):
            raise SolverError("Training from fresh weights diverged. Pass an optimizer= that suits this network.")
        return best


def in_place(change: Change) -> Method:
    """The default that works on the old weights."""
    return NegGradPlus() if len(change.forget) > len(change.replacement) else Finetune()


def is_tuned_whole(model: Model) -> bool:
    """Whether its trainable weights came from pretraining."""
    return model.reader is not None and not frozen.parts(model.state)


def _first_run(recipe: Recipe, data: Dataset) -> Recipe:
    return recipe if is_brief(recipe, data) else recipe.shortened()


def _retrained(problem: Problem, recipe: Recipe, given: Model, context: Context) -> Outcome:
    problem.budget.take(recipe.epochs * math.ceil(len(problem.change.after) / recipe.batch_size))
    exact = retrain.Retrain(recipe).apply(given, problem.change, dataclasses.replace(context, validation=None))
    problem.diagnostics["runs"] = problem.diagnostics.get("runs", 0) + 1
    return dataclasses.replace(exact, model=_holding(problem, exact.model))


def _short_retrain(problem: Problem, recipe: Recipe, given: Model, context: Context) -> Outcome | None:
    """None if it diverges, where the recipe's own optimiser may not."""
    try:
        return _retrained(problem, recipe.shortened(), given, context)
    except SolverError:
        return None


def _built(recipe: Recipe, old: Model, change: Change, context: Context) -> Model:
    with Watch(old, change).active(), jax.set_mesh(None):
        # With a key of its own, since the old weights still resemble those that they began as.
        built = initial_model(recipe, jax.random.fold_in(context.key, 1))
    if not same_form((built.params, built.state), (old.params, old.state)):
        raise InputError(
            "The recipe builds a network with other weights than this model has. Give ju.deep.Restart the model's own "
            "recipe, or go without one by model.replace(trained_by=None)."
        )
    return built


def _dtypes(model: Model) -> list[Any]:
    return [getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(model)]


def _holding(problem: Problem, other: Model) -> Model:
    """The problem's model with the other's arrays, on its mesh if it has one."""
    layout, arrays = layout_of(problem.model), (other.params, other.state)
    params, state = arrays if layout is None else layout.put(arrays)
    return problem.model.replace(params=params, state=state)


def _outcome(problem: Problem, trial: Trial, doubt: str | None = None) -> Outcome:
    """Of weights that hold nothing of the old ones, so that only their utility is in question."""
    verdict = judge([Check.that(True)], [trial.utility.check], [doubt, trial.utility.doubt])
    diagnostics = verdict.figures | {"steps": problem.budget.spent, "runs": problem.diagnostics["runs"]}
    diagnostics |= {"stale_statistics": problem.stale_statistics} if doubt and problem.stale_statistics else {}
    return Outcome(trial.model, status=verdict.status, diagnostics=diagnostics | verdict.note, retrained=not doubt)


def _by_whole_retrain(problem: Problem, recipe: Recipe, given: Model, context: Context) -> Outcome:
    """It is the yardstick itself, unless the old weights had more training than the recipe tells of."""
    exact = _retrained(problem, recipe, given, context)
    counts = {"steps": problem.budget.spent, "runs": problem.diagnostics["runs"]}
    if context.validation is None and is_witnessed(given, recipe):
        return dataclasses.replace(exact, diagnostics=counts)
    utility = problem.utility(exact.model)
    check = utility.check
    # A loss on training rows can be near zero, so it takes a doubling to show more than another seed.
    if utility.is_far_short and (problem.classifies or context.validation is not None or check.value > 1):
        return dataclasses.replace(_outcome(problem, Trial(exact.model, utility)), guarantee=exact.guarantee)
    diagnostics: dict[str, Any] = counts | ({check.name: check.value} if check.name else {})
    if note := _BEHIND if check.excess else _ON_TRUST if context.validation is None else None:
        return dataclasses.replace(exact, status="unchecked", diagnostics=diagnostics | {"note": note})
    return dataclasses.replace(exact, diagnostics=diagnostics)


def _of_kept_weights(problem: Problem, model: Model) -> Outcome:
    outcome = outcome_of(problem, problem.candidate(model, thorough=True))
    if outcome.status != "ok":
        return outcome
    return dataclasses.replace(outcome, status="unchecked", diagnostics={**outcome.diagnostics, "note": _KEPT})
