"""How long each run of a restart trains, and with which optimiser."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import optax

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.model import Model
from jaxunlearn.deep import mislabelled
from jaxunlearn.deep.evaluation import Utility
from jaxunlearn.deep.problem import Problem
from jaxunlearn.training.feed import Feed
from jaxunlearn.training.quick import QUICK
from jaxunlearn.training.recipe import Recipe
from jaxunlearn.training.short import EPOCH_COST, Shortened

# A recipe with fewer epochs or steps has none to spare, so it runs in full.
_FEWEST_EPOCHS, _FEWEST_STEPS = 8, 640
# In utility budgets: what a second short run can be expected to win back.
_NEAR = 3
# The least for the run that follows the deletion of mislabelled rows.
_RELEARNING_EPOCHS = 3
# Without a recipe, the first run takes so many epochs if that is within these steps, and never under one epoch.
_FIRST_EPOCHS, _FIRST_STEPS, _MOST_RUNS = 8, (128, 1024), 6


class Stage(NamedTuple):
    """One run of training, which goes on from the best weights so far.

    Attributes:
        rate: A factor on the quick optimiser's schedule; None for an optimiser that has its own.
        damping: A factor on the updates of one that has.
    """

    feed: Feed
    steps: int
    optimizer: optax.GradientTransformation = QUICK
    rate: float | None = 1.0
    damping: float = 1.0


class Trial(NamedTuple):
    model: Model
    utility: Utility
    # The deleted rows were mislabelled, so the old model is no yardstick, and one more run follows in any case.
    can_gain: bool = False

    @property
    def suffices(self) -> bool:
        return self.utility.suffices and not self.can_gain


@dataclasses.dataclass(frozen=True)
class Plan:
    """
    Attributes:
        trials: The caller adds one after each stage, and the next stage is planned from them.
        epochs, batch_size: The user's, if they set any.
    """

    problem: Problem
    trials: list[Trial]
    epochs: int | None
    batch_size: int | None

    def stages(self, recipe: Recipe | None) -> Iterator[Stage]:
        return self._without_recipe() if recipe is None else self._with_recipe(recipe)

    def _with_recipe(self, recipe: Recipe) -> Iterator[Stage]:
        short, brief = recipe.shortened(), is_brief(recipe, self.problem.change.after)
        if self.epochs or not self.trials:
            yield self._stage(short, self.epochs or (recipe if brief else short).epochs)
        if self.epochs or brief:
            return
        spent = short.epochs
        if self.trials[-1].can_gain:
            epochs = max(2 * short.epochs, _RELEARNING_EPOCHS)
            calmer = self._stage(dataclasses.replace(short, batch_size=recipe.batch_size), epochs)
            yield calmer._replace(damping=mislabelled.RELEARNING_RATE)
            spent += epochs
        elif self.trials[-1].utility.cost <= _NEAR:
            yield self._stage(short, 2 * short.epochs)
            spent *= 3
        # The last run is by the optimiser that is known to suit the network. One epoch pays for the measurements.
        if (left := recipe.epochs - math.ceil(EPOCH_COST * spent) - 1) > 0:
            own = Shortened(recipe.optimizer, left / recipe.epochs, quick=False)
            yield self._stage(dataclasses.replace(recipe, optimizer=own), left)

    def _without_recipe(self) -> Iterator[Stage]:
        size = int(np.clip(2 ** math.floor(math.log2(len(self.problem.change.after) / 256)), 32, 128))
        epoch, rate = self._feed(size).steps_per_epoch, 0.25 if frozen.parts(self.problem.model.state) else 1.0
        if self.epochs:
            yield Stage(self._feed(size), self.epochs * epoch, rate=rate)
            return
        steps, stalls = max(int(np.clip(_FIRST_EPOCHS * epoch, *_FIRST_STEPS)), epoch), 0
        while len(self.trials) < _MOST_RUNS and stalls < 2:
            yield Stage(self._feed(size), steps, rate=rate)
            *earlier, latest = (trial.utility.check for trial in self.trials)
            if latest.value < min((each.value for each in earlier), default=math.inf) - latest.error:
                steps *= 2
            else:
                rate, stalls = rate / 4, stalls + 1

    def _feed(self, size: int) -> Feed:
        seed = int(self.problem.next_generator().integers(2**31))
        return Feed.of(self.problem.model, self.problem.change.after, self.batch_size or size, (seed,))

    def _stage(self, recipe: Recipe, epochs: int) -> Stage:
        rows, made = self._feed(recipe.batch_size), recipe.optimizer
        steps = min(epochs * rows.steps_per_epoch, self.problem.budget.left)
        return Stage(rows, steps, made(max(steps, 1)), None)


def is_brief(recipe: Recipe, data: Dataset) -> bool:
    return recipe.epochs < _FEWEST_EPOCHS or recipe.epochs * math.ceil(len(data) / recipe.batch_size) < _FEWEST_STEPS
