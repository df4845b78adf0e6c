"""The baseline that every other method is measured against."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, UnsupportedError, require_choice, require_number
from jaxunlearn.core.guarantee import BITWISE, Guarantee, weakest
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.models.credit import credited
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.models.on_mesh import sharded_like
from jaxunlearn.core.scratch import Stored, Watch, constants, initial_model, is_trial, related, trial
from jaxunlearn.training.closures import Held
from jaxunlearn.training.judge import Check, Verdict, judge
from jaxunlearn.training.recipe import Recipe, train
from jaxunlearn.training.scores import score
from jaxunlearn.training.utility import (
    CLASS_HARMED,
    MAX_DROP,
    MAX_LOSS_INCREASE,
    UNMEASURED,
    covers,
    harms_a_class,
    utility_lost,
)

Trainer: TypeAlias = Recipe | Callable[[Dataset, int], Model]
ON_TRUST = dataclasses.replace(BITWISE, rests_on="trainer")


class Training(NamedTuple):
    """How a method trains from scratch, so that an audit can do it again. `recipe` is None for a user's function."""

    run: Callable[[Dataset, Context], Model]
    recipe: Recipe | None


@dataclasses.dataclass(frozen=True)
class Retrain:
    """Train from scratch on the data after the request.

    A trainer is refused if it is seen to start from the old weights, to return them, or to train on the old rows.

    Attributes:
        trainer: A `Recipe`, or a function `(data, seed) -> Model`. Not all that a function does can be seen, nor where
            a recipe got arrays that it does not draw from its key. For those, the guarantee `rests_on` the trainer.
        commit: The new SISA ensemble replaces the old one in its folder. False is a trial, as in `ju.sisa.Replay`.
        max_drop, max_loss_increase: The utility budget, as in `ju.deep`, for a recipe from `Recipe.shortened`. That
            is exact too, but it may cost accuracy, so it is "ok" only if validation rows show that it does not.
    """

    trainer: Trainer
    _: dataclasses.KW_ONLY
    commit: bool = True
    max_drop: float = MAX_DROP
    max_loss_increase: float = MAX_LOSS_INCREASE

    needs: ClassVar[frozenset[str]] = frozenset({"all_rows"})
    serves_additions: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not (callable(self.trainer) or isinstance(self.trainer, Recipe)):
            raise InputError(
                f"trainer must be a Recipe or a function (data, seed) -> Model, not {type(self.trainer).__name__}."
            )
        require_choice("commit", self.commit, (True, False))
        require_number("max_drop", self.max_drop, zero=True, below=1)
        require_number("max_loss_increase", self.max_loss_increase, zero=True)

    def check(self, model: Model, change: Change) -> None:
        if not (model.may_pool or callable(self.trainer)):
            raise UnsupportedError(f"A recipe would pool the clients' rows. Use {model.alternatives(change)}.")

    def apply(self, model: Model, change: Change, context: Context) -> Outcome:
        retrain = partial(self._retrained, model, change, context)
        if isinstance(model, Stored):
            commit = self.commit and not is_trial()
            return model.replaced_by(retrain, change, commit=commit, by_recipe=not callable(self.trainer))
        return retrain()

    def training(self, model: Model) -> Training:
        """How it trains a model to take the place of this one."""
        if callable(trainer := self.trainer):
            return Training(lambda data, context: trainer(data, context.seed), None)
        recipe = _sharding_like(trainer, model)

        def run(data: Dataset, context: Context) -> Model:
            options = {name: getattr(context, name) for name in ("seed", "mesh", "batch_axis", "progress")}
            return train(recipe, data, **options)

        return Training(run, recipe)

    def _retrained(self, model: Model, change: Change, context: Context) -> Outcome:
        _ = change.after.fingerprint  # A trainer may read a source directly, so its rows are checked first.
        watch = Watch(model, change)
        with watch.active(), trial(active=not self.commit):
            retrained = self.training(model).run(change.after, context)
        if not isinstance(retrained, Model):
            raise InputError(f"The trainer returned {type(retrained).__name__}, not a Model. See ju.Model.from_nnx.")
        watch.require_retrained(retrained)
        guarantee = ON_TRUST
        if not callable(self.trainer) and watch.start is not None:
            guarantee = earned(_sharding_like(self.trainer, model), watch, change, context.key)
        if retrained.history is not model.history:
            guarantee = weakest(retrained.guarantee, guarantee)
        retrained = sharded_like(retrained, model)
        if not callable(self.trainer):
            retrained = credited(retrained, self.trainer, witnessed=True)  # the one that ran holds the old model
        outcome = Outcome(retrained, guarantee=guarantee, status="ok", retrained=True)
        if callable(self.trainer) or not self.trainer.is_shortened:
            return outcome
        verdict = self._utility(model, outcome.model, change, context.validation)
        return dataclasses.replace(outcome, status=verdict.status, diagnostics=verdict.figures | verdict.note)

    def _utility(self, old: Model, new: Model, change: Change, validation: Dataset | None) -> Verdict:
        """The old model decides only the status. Nothing of it reaches the weights."""
        classifies = new.class_labels(change.after) is not None
        rows = change.after[:0] if validation is None else validation
        rows = rows[np.isin(rows.y, change.after.y)] if classifies and len(rows) else rows
        before, now = (score(each, rows, classifies=classifies) for each in (old, new))
        lost = utility_lost(before, now, self.max_drop, self.max_loss_increase, classifies=classifies)
        covered = len(rows) and (not classifies or covers(rows.y, change.after.y))
        doubts = [None if covered else UNMEASURED, CLASS_HARMED if harms_a_class(before, now, self.max_drop) else None]
        return judge([Check.that(True)], [lost], doubts)


def earned(recipe: Recipe, watch: Watch, change: Change, key: jax.Array) -> Guarantee:
    """Of training from the start that `watch` saw. Raises if the recipe holds the deleted rows or the old weights."""
    assert watch.start is not None
    held = Held.by(recipe, watch.start, change.after)
    held.require_no_deleted_rows(change)
    watch.require_no_old_constants(closed_over := constants(watch.start, change.after), held.arrays)
    # Training builds from a key that is split from this one, so the two differ.
    return ON_TRUST if closed_over or held.anything or related(watch.start, initial_model(recipe, key)) else BITWISE


def _sharding_like(recipe: Recipe, old: Model) -> Recipe:
    """The old weights may have been sharded after they were built, and the new ones must fit where they did."""

    def build(key: jax.Array) -> Model:
        return sharded_like(built, old) if isinstance(built := recipe.build(key), Model) else built

    return dataclasses.replace(recipe, build=build)
