"""One request on one network: its rows in the groups that methods use, and the ways to train and to measure."""

import dataclasses
from collections import deque
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import optax

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.method import Context
from jaxunlearn.core.models.model import CHUNK_ROWS, Model, PyTree
from jaxunlearn.core.models.paths import Layers, selected
from jaxunlearn.deep.forget_rows import BalancedFeed, Singles
from jaxunlearn.deep.judge import Goal, Judge, Reading
from jaxunlearn.deep.lookups import FreshEntries
from jaxunlearn.deep.probes import QUICK_ROWS, THOROUGH_ROWS, Probes, in_classes
from jaxunlearn.deep.strangers import Finding, entries_held_the_rows
from jaxunlearn.training.feed import Feed
from jaxunlearn.training.loop import Descent, Objective, finished, progress_bar, widened
from jaxunlearn.training.statistics import Estimator

_STATISTICS_ROWS, _RETAINED_ROWS = 1024, 2048

# Both take steps of size 1, scaled by each run's rates, so that a new rate needs no new program.
ADAM = optax.adam(1.0)


@cache
def sgd(weight_decay: float) -> optax.GradientTransformation:
    """With momentum 0.9, and the decay added before it as in PyTorch, whose recipes the papers give."""
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(1.0, momentum=0.9))


class Trial(NamedTuple):
    model: Model
    reading: Reading


class Job:
    """
    Attributes:
        model: Where methods start: the original, with the lookup entries that only forget rows reached drawn afresh.
        deleted: The forget rows that have no replacement.
        gone: The classes whose last rows this request deletes.
        rebuilt: Training won back a great deal of utility.
        trainable: A flag for each leaf of the weights.
        mask: A factor on each weight's updates, in repairs too; None for all ones.
    """

    def __init__(
        self, model: Model, change: Change, context: Context, goal: Goal, layers: Layers, batch_size: int
    ) -> None:
        self.model, self.change, self.context, self.batch_size = model, change, context, batch_size
        self.trainable = selected(model.params, layers)
        self.mask: PyTree = None
        self.rebuilt = False
        self.diagnostics: dict[str, Any] = {"steps": 0, "edits_output_layer": False}
        self._goal, self._rng = goal, np.random.default_rng(context.seed)
        self.deleted = change.forget[~np.isin(change.forget.ids, change.replacement.ids)]
        self._verdicts: deque[Trial] = deque(maxlen=2)
        self._labels = model.class_labels(change.before)
        self.classifies = self._labels is not None
        self.gone = np.array(change.classes, int)
        if self.classifies and not change.after.partial:
            self.gone = np.setdiff1d(self.deleted.y, change.after.y).astype(int)
        self._original, self._entries = model, FreshEntries(model, change, self.trainable, self.next_generator)
        self.model = self._entries.model
        self.diagnostics |= {"redrawn": self._entries.counts} if self._entries.counts else {}

    def __enter__(self) -> Self:
        self._bar = progress_bar(None, "Unlearning", self.context.progress)
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()

    def next_key(self) -> jax.Array:
        return jax.random.key(self._rng.integers(2**31))

    def next_generator(self) -> np.random.Generator:
        return np.random.default_rng(jax.random.key_data(self.next_key()).tolist())

    def sample(self, data: Dataset, count: int) -> Dataset:
        """At most `count` rows, in random order."""
        return data[self._rng.permutation(len(data))[:count]]

    def feed(self, data: Dataset, batch_size: int | None = None, extra: np.ndarray | None = None) -> Feed:
        return Feed.of(self.model, data, batch_size or self.batch_size, (int(self._rng.integers(2**31)),), extra)

    def forget_feed(self, *, bounded: bool, batch_size: int | None = None) -> Feed:
        """The deleted rows, each with the loss up to which it is pushed. By default as a `side_feed`."""
        ceilings = self._ceilings() if bounded else np.full(len(self.deleted), np.inf, np.float32)
        feed = self.feed(self.deleted, batch_size, ceilings) if batch_size else self.side_feed(self.deleted, ceilings)
        parts = np.where(self._in_class, feed.targets, -1) if bounded and self._in_class.any() else np.zeros(1)
        return BalancedFeed(**vars(feed), parts=parts) if len(np.unique(parts)) > 1 else feed

    def side_feed(self, data: Dataset, extra: np.ndarray | None = None) -> Feed:
        """Rows that join a batch of remaining rows. Being few, they hardly shift its BatchNorm statistics."""
        return self.feed(data, max(1, self.batch_size // 4), extra)

    def descend(
        self,
        model: Model,
        objective: Objective,
        feeds: Sequence[Feed],
        rates: np.ndarray,
        optimizer: optax.GradientTransformation = ADAM,
        *,
        given: Any = None,
    ) -> Model:
        """One step for each of `rates`, from a fresh optimiser."""
        descent, first = Descent(objective, optimizer, self.trainable), self.diagnostics["steps"]
        # Numbering on from earlier runs lets the feeds go on to rows that those have not seen.
        steps = range(first, first + len(rates)) if optimizer is ADAM else range(len(rates))
        options: dict[str, Any] = {
            "given": given,
            "mask": self._entries.frozen(self.mask),
            "mesh": self.context.mesh,
            "bar": self._bar,
        }
        carry = descent.run(model, descent.start(model), feeds, steps, key=self.next_key(), rates=rates, **options)
        self.diagnostics["steps"] += len(rates)
        return finished(model, carry)

    def edited(self, model: Model, leaves: Sequence[Any]) -> Model:
        """`model` with these weights in its own dtypes, apart from layers that may not change."""
        old, structure = jax.tree.flatten(model.params)
        new = [
            jax.numpy.asarray(leaf, kept.dtype) if free else kept
            for leaf, kept, free in zip(leaves, old, self.trainable, strict=True)
        ]
        return model.replace(params=jax.tree.unflatten(structure, new))

    def trial(self, model: Model, *, thorough: bool = False) -> Trial:
        """`model` with its statistics estimated again on remaining rows, and how it then does."""
        model = self._entries.restored(model)
        if jax.tree.leaves(model.state) and len(self.change.after):
            model = self._estimator(model)
        trial = Trial(model, self.judge.read(model)) if not thorough else self.verdict(model)
        self._bar.set_postfix(trial.reading.figures)
        return trial

    def verdict(self, model: Model) -> Trial:
        """The reading on the larger probes. The last few are remembered, as a search comes back to its best."""
        known = [trial for trial in self._verdicts if trial.model is model]
        self._verdicts.extend([] if known else [Trial(model, self._thorough_judge.read(model))])
        return known[0] if known else self._verdicts[-1]

    @cached_property
    def judge(self) -> Judge:
        return self._judge(QUICK_ROWS)

    @property
    def needs_only_fresh_entries(self) -> bool:
        return len(self._singles.rows) == len(self.change.forget) and self._strangers.held

    @cached_property
    def _strangers(self) -> Finding:
        return entries_held_the_rows(self._singles, self.change.after, self._probes.unseen)

    def _ceilings(self) -> np.ndarray:
        """For each deleted row, the loss at which it counts as forgotten, so that ascent can leave it alone."""
        chance = np.log(self.class_count) if self.classifies else np.inf
        # For a class, a probability some fifty times under chance.
        losses = np.full(len(self.deleted), chance + 4, np.float32)
        losses[~self._in_class] = self._singles.ceilings(self._probes.unseen, chance)
        return losses

    @cached_property
    def _in_class(self) -> np.ndarray:
        return in_classes(self.deleted, self.gone if self.classifies else None)

    @cached_property
    def _singles(self) -> Singles:
        rows = self.deleted[~self._in_class]
        retained = self.sample(self.change.retain, _RETAINED_ROWS) if len(rows) else rows
        return Singles(rows, retained, self._original, self.model, self.classifies)

    @cached_property
    def natural_rate(self) -> float:
        """A rate for Adam, which moves each weight by about that much: a small share of the weights' own size."""
        leaves = jax.device_get(jax.tree.leaves(widened(self.model.params)))
        sizes = [np.sqrt(np.mean(leaf**2)) for leaf in [leaf for leaf in leaves if leaf.ndim > 1] or leaves]
        return 0.015 * max(float(np.median(sizes)), 1e-3)

    @cached_property
    def class_count(self) -> int:
        assert self._labels is not None
        return len(self._labels)

    @cached_property
    def ordinary_rows(self) -> Dataset:
        """A few rows of the classes that remain."""
        return self.sample(self.change.after if len(self.change.after) else self._probes.unseen, CHUNK_ROWS)

    @property
    def class_rows(self) -> Dataset:
        return self._probes.few_of_each_class

    @property
    def doubt(self) -> str | None:
        """Why no reading could confirm this request."""
        if self.stale_statistics:
            return "Some running statistics could not be estimated again."
        if self._entries.some_are_left:
            return "Entries of a lookup table may be the forget rows' alone, but partial data or layers= kept them."
        if self._strangers.doubt:
            return self._strangers.doubt
        if len(self.change.replacement) or (len(self._singles.rows) and not self._strangers.held):
            return "The rows' losses cannot show that they are gone. Only retrained models can: see ju.audit."
        # Retain rows that a repair has just learnt again say little about new ones.
        if not self._probes.cover(self.change, classifies=self.classifies) or (
            self.rebuilt and not len(self._probes.unseen)
        ):
            return "It takes validation rows, of all the classes that remain, to confirm this request."
        return None

    @property
    def stale_statistics(self) -> list[str]:
        return self._estimator.stale if jax.tree.leaves(self.model.state) and len(self.change.after) else []

    @cached_property
    def _thorough_judge(self) -> Judge:
        return self.judge if max(map(len, self._probes)) <= QUICK_ROWS else self._judge(THOROUGH_ROWS)

    def _judge(self, rows: int) -> Judge:
        probes, known = self._probes.first(rows), self._singles.known
        if self._strangers.held:
            probes = probes._replace(deleted=probes.deleted[:0])
        return Judge(self._original, probes, self._goal, known, classifies=self.classifies)

    @cached_property
    def _probes(self) -> Probes:
        gone = self.gone if self.classifies else None
        validation = self.context.validation
        if validation is not None and self._entries.counts:
            # A retrain would not know the erased user's unseen rows either.
            shared = ~dataclasses.replace(self._singles, rows=validation).own_entry
            validation = validation[shared | in_classes(validation, gone)]
        return Probes.of(self.change, self.deleted, validation, gone, self.sample)

    @cached_property
    def _estimator(self) -> Estimator:
        rows = self.sample(self.change.after, _STATISTICS_ROWS)
        # The last batch overlaps the one before, so that all have one shape and none is padded.
        spans = [slice(max(span.stop - CHUNK_ROWS, 0), span.stop) for span in batches.spans(len(rows), CHUNK_ROWS)]
        return Estimator(self.model, [batches.dense(rows.read(span)) for span in spans], self.next_key())
