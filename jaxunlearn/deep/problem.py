"""One request on one network: its rows in the groups that methods use, and the ways to train and to measure."""

import dataclasses
import sys
from collections import deque
from collections.abc import Sequence
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from tqdm import tqdm

from jaxunlearn.core import shards
from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.keys import is_text
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.method import Context
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.model import CHUNK_ROWS, Model, PyTree
from jaxunlearn.core.models.paths import selected
from jaxunlearn.deep.eval_sets import QUICK_ROWS, THOROUGH_ROWS, EvalSets, in_classes
from jaxunlearn.deep.evaluation import Evaluation, Evaluator, Utility
from jaxunlearn.deep.forget_rows import BalancedFeed, SingleRows
from jaxunlearn.deep.gradients import Leaves, leaves_of, with_leaves
from jaxunlearn.deep.key_swap import Finding, entries_held_the_rows
from jaxunlearn.deep.lookups import FreshEntries
from jaxunlearn.training.feed import Feed
from jaxunlearn.training.judge import judge
from jaxunlearn.training.loop import Descent, Objective, finished
from jaxunlearn.training.search import Budget
from jaxunlearn.training.statistics import Estimator

_STATISTICS_ROWS, _RETAINED_ROWS = 1024, 2048


@cache
def _default_optimizer(weight_decay: float | None) -> optax.GradientTransformation:
    """Adam for None, or else the papers' SGD, which has the decay added before the momentum as in PyTorch.

    Both take steps of size 1, scaled by each run's rates, so that a new rate needs no new program.
    """
    if weight_decay is None:
        return optax.adam(1.0)
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(1.0, momentum=0.9))


@dataclasses.dataclass
class Training:
    """What a method descends on.

    Attributes:
        given: Arrays for the objective.
        start: Where to begin, if not at the problem's model.
        weight_decay: For the SGD of a fixed recipe.
        optimizer: In place of our usual one, but not of the user's.
        optimizer_state: Of the user's optimiser, whose schedule goes on from one round to the next. Ours start afresh.
    """

    objective: Objective
    feeds: Sequence[Feed]
    given: Any = None
    start: Model | None = None
    weight_decay: float = 5e-4
    optimizer: optax.GradientTransformation | None = None
    optimizer_state: PyTree = None


class Candidate(NamedTuple):
    model: Model
    evaluation: Evaluation


class Problem:
    """
    Attributes:
        model: Where methods start: the original, with the lookup entries that only forget rows reached drawn afresh.
        settings: The method's fields, with the paper's or the search's values for those that were not given.
        searching: False for a fixed recipe.
        deleted: The forget rows that have no replacement.
        removed_classes: The outputs of the classes whose last rows this request deletes.
        rebuilt: Training won back a great deal of utility.
        trainable: A flag for each leaf of the weights.
        mask: A factor on the updates of each leaf, in repairs too; None for all ones.
    """

    def __init__(
        self, model: Model, change: Change, context: Context, settings: SimpleNamespace, bar: tqdm, *, searching: bool
    ) -> None:
        self.change, self.settings, self.searching = change, settings, searching
        self._original, self._context, self.bar = model, context, bar
        self.budget = Budget(settings.max_steps or sys.maxsize)
        self.trainable = selected(model.params, settings.layers)
        self.mask: Leaves | None = None
        self.rebuilt = False
        self._rng = np.random.default_rng(context.seed)
        self.deleted = change.forget[~np.isin(change.forget.ids, change.replacement.ids)]
        self._confirmed: deque[Candidate] = deque(maxlen=2)
        labels = model.class_labels(change.before)
        self.classifies, self.class_count = labels is not None, 0 if labels is None else len(labels)
        self._labels, self._removed = np.zeros(0) if labels is None else labels, np.array(change.classes)
        if self.classifies and not change.after.partial:
            self._removed = np.setdiff1d(self.deleted.y, change.after.y)
        self.removed_classes = self.outputs_of(self._removed)
        self._in_class = in_classes(self.deleted, self._removed)
        self._entries = FreshEntries(model, change, self.trainable, self.next_generator)
        self.model = self._entries.model
        self.diagnostics: dict[str, Any] = {"edits_output_layer": False}
        self.diagnostics |= {"redrawn": self._entries.counts} if self._entries.counts else {}

    def outputs_of(self, labels: np.ndarray) -> np.ndarray:
        """The distinct outputs that stand for those labels, which may be names."""
        return np.flatnonzero(np.isin(self._labels, labels))

    def next_key(self) -> jax.Array:
        return jax.random.key(self._rng.integers(2**31))

    def next_generator(self) -> np.random.Generator:
        return np.random.default_rng(jax.random.key_data(self.next_key()).tolist())

    def sample(self, data: Dataset, count: int) -> Dataset:
        """At most `count` rows, in random order."""
        return data[self._rng.permutation(len(data))[:count]]

    def affordable(self, data: Dataset, count: int) -> Dataset:
        """All of `data` for a fixed recipe, and a sample for a search, which has to be quick."""
        return self.sample(data, count) if self.searching else data

    def feed(self, data: Dataset, extra: np.ndarray | None = None, *, side: bool = False) -> Feed:
        """`side` is for rows that join a batch of remaining rows. Being few, they hardly shift its statistics."""
        size = max(1, self.settings.batch_size // 4) if side else self.settings.batch_size
        return Feed.of(self.model, data, size, (int(self._rng.integers(2**31)),), extra)

    def forget_feed(self, *, side: bool = True) -> Feed:
        """The deleted rows. A search pushes each only up to a ceiling on its loss."""
        ceilings = self._ceilings() if self.searching else np.full(len(self.deleted), np.inf, np.float32)
        feed = self.feed(self.deleted, ceilings, side=side)
        parts = np.where(self._in_class, feed.targets, -1) if self.searching and self._in_class.any() else np.zeros(1)
        return BalancedFeed(**vars(feed), parts=parts) if len(np.unique(parts)) > 1 else feed

    def train(self, model: Model, training: Training, rates: np.ndarray) -> Model:
        """One step for each of `rates`, as far as the budget goes. The user's optimiser keeps its own rate instead."""
        # Numbering on from earlier rounds lets the feeds go on to rows that those have not seen.
        first = self.budget.spent if self.searching else 0
        steps = range(first, first + self.budget.take(len(rates)))
        ours = training.optimizer or _default_optimizer(None if self.searching else training.weight_decay)
        descent = Descent(training.objective, self.settings.optimizer or ours, self.trainable)
        carry = descent.start(model)
        carry = descent.run(
            model,
            carry if training.optimizer_state is None else carry._replace(optimizer_state=training.optimizer_state),
            training.feeds,
            steps,
            key=self.next_key(),
            rates=None if self.settings.optimizer else rates,
            given=training.given,
            mask=self._entries.frozen(self.mask),
            bar=self.bar,
        )
        training.optimizer_state = carry.optimizer_state if self.settings.optimizer else None
        return finished(model, carry)

    def edited(self, model: Model, leaves: Sequence[Any]) -> Model:
        """`model` with these weights in its own dtypes, apart from layers that may not change."""
        free = zip(leaves, jax.tree.leaves(model.params), self.trainable, strict=True)
        return with_leaves(model, [new if is_free else old for new, old, is_free in free])

    def moved(self, model: Model, start: Leaves, direction: Leaves, size: float) -> Model:
        """`model` edited to start − size · direction."""
        # A leaf at a time, so that the scaled direction is never held in full.
        return self.edited(model, [leaf - size * step for leaf, step in zip(start, direction, strict=True)])

    def candidate(self, model: Model, *, thorough: bool = False) -> Candidate:
        """`model` with its statistics estimated again on remaining rows, and how it then does."""
        model = self.renewed(self._entries.restored(model))
        _, evaluation = candidate = self.confirmed(model) if thorough else Candidate(model, self.evaluator(model))
        self.bar.set_postfix(judge(evaluation.targets, [evaluation.utility]).figures)
        return candidate

    def renewed(self, model: Model) -> Model:
        """With its running statistics estimated again on remaining rows."""
        return self._estimator(model) if self._estimator else model

    def utility(self, model: Model) -> Utility:
        seen_all = not self.classifies or self._sets.cover(self.change, classifies=True)
        return self._thorough_evaluator.utility(model, covered=bool(len(self._sets.unseen)) and seen_all)

    def confirmed(self, model: Model) -> Candidate:
        """Evaluated on the larger sets. The last few are remembered, as a search comes back to its best."""
        known = [candidate for candidate in self._confirmed if candidate.model is model]
        self._confirmed.extend([] if known else [Candidate(model, self._thorough_evaluator(model))])
        return known[0] if known else self._confirmed[-1]

    @cached_property
    def evaluator(self) -> Evaluator:
        return self._evaluator(QUICK_ROWS)

    @property
    def needs_only_fresh_entries(self) -> bool:
        return len(self._singles.rows) == len(self.change.forget) and self._key_swap.held

    @cached_property
    def _key_swap(self) -> Finding:
        return entries_held_the_rows(self._singles, self.change.after, self._sets.unseen)

    def _ceilings(self) -> np.ndarray:
        """For each deleted row, the loss at which it counts as forgotten, so that ascent can leave it alone."""
        chance = np.log(self.class_count) if self.classifies else np.inf
        # For a class, a probability some fifty times under chance.
        losses = np.full(len(self.deleted), chance + 4, np.float32)
        losses[~self._in_class] = self._singles.ceilings(self._sets.unseen, chance)
        return losses

    @cached_property
    def _singles(self) -> SingleRows:
        rows = self.deleted[~self._in_class]
        retained = self.sample(self.change.retain, _RETAINED_ROWS) if len(rows) else rows
        return SingleRows(rows, retained, self._original, self.model, self.classifies)

    @cached_property
    def base_rate(self) -> float:
        """A rate for Adam, which moves each weight by about that much: a small share of the weights' own size."""
        leaves = shards.fetched(leaves_of(self.model))
        sizes = [np.sqrt(np.asarray((leaf**2).mean())) for leaf in [leaf for leaf in leaves if leaf.ndim > 1] or leaves]
        return 0.015 * max(float(np.median(sizes)), 1e-3)

    @cached_property
    def ordinary_rows(self) -> Dataset:
        """A few rows of the classes that remain."""
        return self.sample(self.change.after if len(self.change.after) else self._sets.unseen, CHUNK_ROWS)

    @property
    def unseen(self) -> Dataset:
        """Validation rows of the classes that remain."""
        return self._sets.unseen

    @property
    def class_rows(self) -> Dataset:
        return self._sets.few_of_each_class

    @property
    def doubt(self) -> str | None:
        """Why no evaluation could confirm this request."""
        if self.statistics_doubt:
            return self.statistics_doubt
        if self._entries.some_are_left:
            return "Entries of a lookup table may be the forget rows' alone, but partial data or layers= kept them."
        if self._key_swap.doubt:
            return self._key_swap.doubt
        if len(self.change.replacement) or (len(self._singles.rows) and not self._key_swap.held):
            return "The rows' losses cannot show that they are gone. Only retrained models can: see ju.audit."
        # Retain rows that a repair has just learnt again say little about new ones.
        is_relearnt = self.rebuilt and not len(self._sets.unseen)
        if is_relearnt or not self._sets.cover(self.change, classifies=self.classifies):
            return "It takes validation rows, of all the classes that remain, to confirm this request."
        return None

    @property
    def statistics_doubt(self) -> str | None:
        return "Some running statistics could not be estimated again." if self.stale_statistics else None

    @property
    def stale_statistics(self) -> list[str]:
        return self._estimator.stale if self._estimator else []

    @cached_property
    def _thorough_evaluator(self) -> Evaluator:
        return self.evaluator if max(map(len, self._sets)) <= QUICK_ROWS else self._evaluator(THOROUGH_ROWS)

    def _evaluator(self, rows: int) -> Evaluator:
        sets = self._sets.first(rows)
        if self._key_swap.held:
            sets = sets._replace(deleted=sets.deleted[:0])
        return Evaluator(self._original, sets, self.settings, self._singles.baseline, self.classifies)

    @cached_property
    def _sets(self) -> EvalSets:
        rows = self.deleted[:0] if self._context.validation is None else self._context.validation
        if self.classifies and len(rows) and is_text(rows.y) != is_text(self._labels):
            raise InputError(
                "One of data and validation names its classes, and the other numbers them. Do the same in both."
            )
        usable = ~(in_class := in_classes(rows, self._removed))
        if self.classifies and not self.change.after.partial:
            usable = np.isin(rows.y, self.change.after.y)  # leaves out classes forgotten earlier too
        if self._context.validation is not None and self._entries.counts:
            # A retrain would not know the erased user's unseen rows either.
            usable &= ~dataclasses.replace(self._singles, rows=rows).own_entry
        return EvalSets.of(self.change, self.deleted, self._removed, rows[usable], rows[in_class], self.sample)

    @cached_property
    def _estimator(self) -> Estimator | None:
        if not (jax.tree.leaves(frozen.hollow(self.model.state)) and len(self.change.after)):
            return None
        rows = self.sample(self.change.after, _STATISTICS_ROWS)
        # The last batch overlaps the one before, so that all have one shape and none is padded.
        spans = [slice(max(span.stop - CHUNK_ROWS, 0), span.stop) for span in batches.spans(len(rows), CHUNK_ROWS)]
        return Estimator(self.model, [self.model.inputs(rows.read(span)) for span in spans], self.next_key())
