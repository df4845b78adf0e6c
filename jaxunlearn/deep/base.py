"""The settings and checks that every deep method shares, and the two kinds of method: one trains, one edits."""

import dataclasses
import math
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import optax

from jaxunlearn.core import shards
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, UnsupportedError, require_count, require_number
from jaxunlearn.core.limits import MOST_REPEATS
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.models.layout import chosen_mesh
from jaxunlearn.core.models.model import Model, precision_scope, sample_inputs
from jaxunlearn.core.models.on_mesh import placed, require_same_call, returned
from jaxunlearn.core.models.paths import Layers, selected
from jaxunlearn.core.models.scoring import is_classifier
from jaxunlearn.deep.outcome import outcome_of
from jaxunlearn.deep.problem import Candidate, Problem, Training
from jaxunlearn.deep.search import Edit, by_edits, by_rounds
from jaxunlearn.training.loop import progress_bar, require_floats, require_optimizer
from jaxunlearn.training.statistics import has_statistics

# A recipe holds a rate for each step of all its epochs.
_MOST = {"epochs": 10_000, "forget_epochs": 10_000, "steps": MOST_REPEATS}
_KEEP_SHARDING = (
    "ju.deep.Restart(), NegGradPlus(), Finetune(), GradientAscent(), Scrub(), FirstOrder(), SecondOrder() or ju.Retrain"
)


def setting(paper: float, *, search: float | None = None, **limits: Any) -> Any:
    """A field for one number of a paper's recipe. Giving any selects that recipe, with its values for the others.

    Args:
        search: Its value in a search, if not the paper's.
        limits: Its range, as `require_number` takes it.
    """
    return dataclasses.field(default=None, metadata={"paper": paper, "search": search or paper, "limits": limits})


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepMethod:
    """
    Attributes:
        max_class_accuracy: The target for a forgotten class.
        max_drop: The utility budget of a classifier: the accuracy, as a fraction, that the other rows may lose.
        max_loss_increase: The utility budget of any other model: the share by which its loss may rise.
        layers: Paths of the weights that may change, such as "head" or "blocks/3/*"; by default all.
        batch_size: Rows in a training step; by default 128, or the paper's in a fixed recipe.
        optimizer: Any optax transformation, for all training. It keeps its own learning rate.
        max_steps: The most training steps. By default a search takes up to 800 or two epochs, whichever is more.
    """

    max_class_accuracy: float = 0.01
    max_drop: float = 0.02
    max_loss_increase: float = 0.1
    layers: Layers = None
    batch_size: int | None = None
    optimizer: optax.GradientTransformation | None = None
    max_steps: int | None = None

    _corrects: ClassVar[bool] = False
    _needs_classifier: ClassVar[bool] = False
    _needs_remaining_rows: ClassVar[bool] = True
    _works_on_host: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_number("max_class_accuracy", self.max_class_accuracy, zero=True, below=1)
        require_number("max_drop", self.max_drop, zero=True, below=1)
        require_number("max_loss_increase", self.max_loss_increase, zero=True)
        for name in ("batch_size", "max_steps"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if isinstance(self.layers, list):
            object.__setattr__(self, "layers", tuple(self.layers))
        for name, value in self._given.items():
            if isinstance(self._recipe("paper")[name], int):
                require_count(name, value, most=_MOST.get(name, math.inf))
            else:
                require_number(name, value, **self._recipe("limits")[name])
        if self.optimizer is not None:
            self._check_optimizer()

    @property
    def needs(self) -> frozenset[str]:
        # A correction can touch every row, and its replacement rows then serve in place of retain rows.
        return frozenset({"retain"} if self._needs_remaining_rows and not self._corrects else ())

    def check(self, model: Model, change: Change) -> None:
        name, others = f"ju.deep.{type(self).__name__}", model.alternatives(change)
        if type(model).kind not in ("model", "classifier"):
            raise UnsupportedError(f"{name} does not serve a {type(model).__name__}. Use {others}.")
        require_floats(model)
        if self._works_on_host:
            shards.require_whole(model.params, name, _KEEP_SHARDING)
        selected(model.params, self.layers)
        if len(change.replacement) and not self._corrects:
            raise UnsupportedError(f"{name} deletes rows; it cannot correct them or revoke features. Use {others}.")
        if not len(change.after) and self._needs_remaining_rows:
            raise UnsupportedError(f"{name} needs retain rows, but the data holds only forget rows. Use {others}.")
        if not len(change.after) and has_statistics(model, sample_inputs(model, change.before)):
            raise UnsupportedError(
                "The model's BatchNorm statistics hold the forget rows, and only retain rows can replace them. "
                "Add some to the partial data."
            )
        has_no_classes = bool(change.classes) and model.class_labels(change.before) is None
        if has_no_classes or (self._needs_classifier and not is_classifier(model, change.before)):
            what = "Forgetting a class" if has_no_classes else name
            raise UnsupportedError(
                f"{what} needs integer labels from 0 and a logit for each class. Name the rows by id, and use {others}."
            )

    def apply(self, model: Model, change: Change, context: Context) -> Outcome:
        with precision_scope(model), placed(model, chosen_mesh(context.mesh), context.batch_axis) as own:
            sets = change.before, change.forget, change.replacement, context.validation
            require_same_call(own, context.seed, *sets)
            defaults = self._published if self._given else {"batch_size": 128} | self._recipe("search")
            unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
            with progress_bar(None, "Unlearning", context.progress) as bar:
                settings = SimpleNamespace(**vars(self) | unset)
                problem = Problem(own, change, context, settings, bar, searching=not self._given)
                outcome = self._solved(problem, model, context)
            return dataclasses.replace(outcome, model=returned(outcome.model, model))

    def _solved(self, problem: Problem, given: Model, context: Context) -> Outcome:
        """`given` is the model as the user has it, and the problem's may be on a mesh."""
        if not problem.searching:
            candidate = problem.candidate(self._run_recipe(problem), thorough=True)
        elif problem.needs_only_fresh_entries:
            candidate = problem.candidate(problem.model, thorough=True)
        elif not len(problem.evaluator.sets.utility):
            raise UnsupportedError(
                f"ju.deep.{type(self).__name__} needs retain or validation rows to find its own strength. "
                f"Pass some, or set {next(iter(self._published))}."
            )
        else:
            candidate = self._search(problem)
        return outcome_of(problem, candidate)

    def _recipe(self, column: str) -> dict[str, Any]:
        """That part of each `setting`, by name."""
        return {field.name: field.metadata[column] for field in dataclasses.fields(self) if column in field.metadata}

    @property
    def _given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._recipe("paper") if getattr(self, name) is not None}

    @property
    def _published(self) -> dict[str, Any]:
        return self._recipe("paper") | {"batch_size": 128}

    def _check_optimizer(self) -> None:
        require_optimizer(self.optimizer)
        if ours := sorted({"learning_rate", "weight_decay"} & self._given.keys()):
            raise InputError(f"{ours[0]} is a setting of the default optimiser. Set it in your optimizer instead.")
        if self._given and "epochs" not in self._published:
            raise InputError(f"With {next(iter(self._given))} set, nothing is trained. Leave it out, or the optimizer.")

    def _run_recipe(self, problem: Problem) -> Model:
        raise NotImplementedError

    def _search(self, problem: Problem) -> Candidate:
        raise NotImplementedError


class TrainingMethod(DeepMethod):
    """A method that descends on a loss."""

    def _training(self, problem: Problem) -> Training:
        raise NotImplementedError

    def _schedule(self, epochs: int, steps_per_epoch: int) -> np.ndarray:
        """The paper's factor on the learning rate, for each step."""
        return np.ones(epochs * steps_per_epoch)

    def _run_recipe(self, problem: Problem) -> Model:
        settings, training = problem.settings, self._training(problem)
        rates = settings.learning_rate * self._schedule(settings.epochs, training.feeds[0].steps_per_epoch)
        return problem.train(training.start or problem.model, training, rates)

    def _search(self, problem: Problem) -> Candidate:
        return by_rounds(problem, self._training(problem))


class EditingMethod(DeepMethod):
    """A method that changes the weights in one go."""

    def _edit(self, problem: Problem, model: Model) -> Edit:
        raise NotImplementedError

    def _run_recipe(self, problem: Problem) -> Model:
        edit = self._edit(problem, problem.model)
        return edit.apply(edit.setting)

    def _search(self, problem: Problem) -> Candidate:
        return by_edits(problem, lambda model: self._edit(problem, model).at)
