"""The settings and checks that every deep method shares."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import UnsupportedError, require_count, require_number
from jaxunlearn.core.limits import MOST_REPEATS
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.models.model import Model, precision_scope
from jaxunlearn.core.models.paths import Layers, selected
from jaxunlearn.core.models.scoring import is_classifier
from jaxunlearn.deep.job import Job, Trial
from jaxunlearn.deep.judge import Goal
from jaxunlearn.deep.outcome import outcome_of
from jaxunlearn.training.loop import require_floats
from jaxunlearn.training.statistics import has_statistics

# A recipe holds a rate for each step of all its epochs.
_MOST = {"epochs": 10_000, "forget_epochs": 10_000, "steps": MOST_REPEATS}


class Setting(NamedTuple):
    """One number of a paper's recipe: its published value, and its range."""

    paper: float
    below: float = float("inf")
    zero: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepMethod:
    """
    Attributes:
        max_class_accuracy: The target for a forgotten class.
        max_drop: The utility budget of a classifier: the accuracy, as a fraction, that the other rows may lose.
        max_loss_increase: The utility budget of any other model: the share by which its loss may rise.
        layers: Paths of the weights that may change, such as "head" or "blocks/3/*"; by default all.
        batch_size: Rows in a training step; by default 128, or the paper's in a fixed recipe.
    """

    max_class_accuracy: float = 0.01
    max_drop: float = 0.02
    max_loss_increase: float = 0.1
    layers: Layers = None
    batch_size: int | None = None

    # Giving any of these fields selects the paper's fixed recipe, with its values for the others.
    _recipe: ClassVar[Mapping[str, Setting]] = {}
    _corrects: ClassVar[bool] = False
    _needs_classifier: ClassVar[bool] = False
    _needs_remaining_rows: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_number("max_class_accuracy", self.max_class_accuracy, zero=True, below=1)
        require_number("max_drop", self.max_drop, zero=True, below=1)
        require_number("max_loss_increase", self.max_loss_increase, zero=True)
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size)
        if isinstance(self.layers, list):
            object.__setattr__(self, "layers", tuple(self.layers))
        for name, setting in self._recipe.items():
            if (value := getattr(self, name)) is None:
                continue
            if isinstance(setting.paper, int):
                require_count(name, value, most=_MOST.get(name, math.inf))
            else:
                require_number(name, value, zero=setting.zero, below=setting.below)

    @property
    def needs(self) -> frozenset[str]:
        # A correction can touch every row, and its replacement rows then serve in place of retain rows.
        return frozenset({"retain"} if self._needs_remaining_rows and not self._corrects else ())

    def check(self, model: Model, change: Change) -> None:
        name, others = f"ju.deep.{type(self).__name__}", model.alternatives(change)
        if type(model).kind != "model":
            raise UnsupportedError(f"{name} does not serve a {type(model).__name__}. Use {others}.")
        require_floats(model)
        selected(model.params, self.layers)
        if len(change.replacement) and not self._corrects:
            raise UnsupportedError(f"{name} deletes rows; it cannot correct them or revoke features. Use {others}.")
        if not len(change.after) and self._needs_remaining_rows:
            raise UnsupportedError(f"{name} needs retain rows, but the data holds only forget rows. Use {others}.")
        if not len(change.after) and has_statistics(model):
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
        goal = Goal(self.max_class_accuracy, self.max_drop, self.max_loss_increase)
        given = self._given
        batch_size = self.batch_size or (self._paper_batch_size if given else 128)
        with precision_scope(model), Job(model, change, context, goal, self.layers, batch_size) as job:
            if given:
                paper = {name: setting.paper for name, setting in self._recipe.items()}
                trial = job.trial(self._fixed(job, **paper | given), thorough=True)
            elif job.needs_only_fresh_entries:
                trial = job.trial(job.model, thorough=True)
            elif not job.judge.has_utility_rows:
                raise UnsupportedError(
                    f"ju.deep.{type(self).__name__} needs retain or validation rows to find its own strength. "
                    f"Pass some, or set {next(iter(self._recipe))}."
                )
            else:
                trial = self._search(job)
            return outcome_of(job, trial, searched=not given)

    @property
    def _given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._recipe if getattr(self, name) is not None}

    @property
    def _paper_batch_size(self) -> int:
        return 128

    def _fixed(self, *args: Any, **settings: Any) -> Model:
        """The paper's recipe."""
        raise NotImplementedError

    def _search(self, job: Job) -> Trial:
        """The best trial of a search for the method's strength."""
        raise NotImplementedError
