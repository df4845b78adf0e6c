"""Training from scratch."""

import dataclasses
import inspect
import math
import os
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

from jaxunlearn.core.data.batches import bucket
from jaxunlearn.core.data.dataset import Dataset, require_dataset
from jaxunlearn.core.errors import InputError, SolverError, require_count, require_number
from jaxunlearn.core.history import stamped
from jaxunlearn.core.limits import MOST_REPEATS
from jaxunlearn.core.models.credit import credited
from jaxunlearn.core.models.layout import chosen_mesh
from jaxunlearn.core.models.model import Model, PyTree, precision_scope
from jaxunlearn.core.models.on_mesh import placed, require_same_call, returned
from jaxunlearn.core.scratch import check_rows, initial_model, related, unless_afresh
from jaxunlearn.training.augment import Augment, Pinned
from jaxunlearn.training.feed import Feed, Rows
from jaxunlearn.training.loop import Descent, finished, progress_bar
from jaxunlearn.training.resume import Checkpoints
from jaxunlearn.training.schedule import made
from jaxunlearn.training.short import Shortened

_ALWAYS_FILLABLE = 8192
_SMALL_BATCH = 32


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to train a model from scratch.

    Attributes:
        build: `build(key) -> Model`, with fresh weights.
        optimizer: An optax transformation, or a function of the total step count that returns one.
        augment: `augment(key, x) -> x`, run on the device on each batch.
    """

    build: Callable[[jax.Array], Model]
    optimizer: optax.GradientTransformation | Callable[[int], optax.GradientTransformation]
    _: dataclasses.KW_ONLY
    epochs: int
    batch_size: int
    augment: Augment | None = None

    def __post_init__(self) -> None:
        if not callable(self.build):
            raise InputError(f"build must be a function (key) -> Model, not {type(self.build).__name__}.")
        if not (callable(self.optimizer) or hasattr(self.optimizer, "update")):
            raise InputError(f"optimizer must come from optax, or be a function of the steps, not {self.optimizer!r}.")
        if callable(self.optimizer) and next(iter(inspect.signature(self.optimizer).parameters), "") == "learning_rate":
            raise InputError("This optimizer would get the step count as its rate. Call it, as in optax.adam(1e-3).")
        if not (self.augment is None or callable(self.augment)):
            raise InputError(f"augment must be a function (key, x) -> x, not {self.augment!r}.")
        require_count("epochs", self.epochs, most=MOST_REPEATS)
        require_count("batch_size", self.batch_size)

    def shortened(self, share: float = 0.1) -> "Recipe":
        """This recipe for that share of its epochs, rounded up, and tuned for so short a run.

        `ju.Retrain(recipe.shortened())` is the short retrain. Weights that `build` draws get half the batch size and an
        optimiser of ours. If some are pretrained, the recipe's own stays, at a higher rate that warms up and falls.
        """
        require_number("share", share, below=1)
        if self.is_shortened:
            raise InputError("This recipe is shortened already. Shorten the full one, by a smaller share.")
        epochs = math.ceil(round(share * self.epochs, 6)) or 1
        quick = draws_its_weights(self)
        size = max(self.batch_size // 2, min(self.batch_size, _SMALL_BATCH)) if quick else self.batch_size
        optimizer = Shortened(self.optimizer, epochs / self.epochs, quick, self)
        return dataclasses.replace(self, optimizer=optimizer, epochs=epochs, batch_size=size)

    @property
    def is_shortened(self) -> bool:
        """Whether it came from `shortened`, so that its models may be worse than the full recipe's."""
        return isinstance(self.optimizer, Shortened)


def in_full(recipe: Recipe) -> Recipe:
    """The recipe that this one was shortened from, or else itself."""
    return recipe.optimizer.full if isinstance(recipe.optimizer, Shortened) else recipe


def draws_its_weights(recipe: Recipe) -> bool:
    """Whether all that it builds comes from its key, and nothing from pretraining."""
    with jax.set_mesh(None):
        return not related(*(initial_model(recipe, jax.random.key(seed)) for seed in range(2)))


def starts_trained(recipe: Recipe) -> bool:
    """Whether it builds on a model that was trained here, on rows that may include those of a request."""
    with jax.set_mesh(None):
        first = initial_model(recipe, jax.random.key(0))
        # A model with fresh weights has the record of any that lent it its function.
        is_recorded = first.history.trained_on is not None or first.history.guarantee is not None
        return is_recorded and related(first, initial_model(recipe, jax.random.key(1)))


@dataclasses.dataclass(frozen=True)
class MeanLoss:
    """The training objective."""

    augment: Augment | None = None

    def __call__(self, model: Model, rows: tuple[Rows, ...], key: jax.Array, given: Any) -> tuple[jax.Array, PyTree]:
        (batch,), (augment_key, model_key) = rows, jax.random.split(key)
        if model.is_language:
            if getattr(self.augment, "augment", self.augment) is not None:
                raise InputError("A language model's rows are tokens, and take no augment. Add variants as rows.")
            return model.packed_loss(batch.x), model.state
        x = batch.x if self.augment is None else self.augment(augment_key, batch.x)
        outputs, state = model.apply(model.params, model.state, x, key=model_key, train=True)
        return batch.mean(model.loss(outputs, batch.y)), state


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """A recipe set up for some data and a seed: all that decides the trained model."""

    model: Model
    feed: Feed
    descent: Descent
    steps: int
    key: jax.Array
    recipe: Recipe

    @classmethod
    def of(cls, recipe: Recipe, data: Dataset, seed: int) -> "Run":
        require_trainable(recipe, data, seed)
        with jax.set_mesh(None):
            build_key, step_key = jax.random.split(jax.random.key(seed))
        model = with_history(initial_model(recipe, build_key), data)
        with precision_scope(model):
            feed = Feed.of(model, data, recipe.batch_size, (seed,))
            steps = recipe.epochs * feed.steps_per_epoch
            optimizer = made(recipe.optimizer, steps)
        return cls(model, feed, Descent(MeanLoss(recipe.augment), optimizer), steps, step_key, recipe)

    def credited(self, trained: Model) -> Model:
        """What this run gave, made to know its recipe."""
        return credited(trained, self.recipe, witnessed=True)

    def stretches(self, done: int = 0, *, epochwise: bool = False) -> list[range]:
        """The steps from `done` on, cut where the loss is looked at."""
        # A stretch spans short epochs where it may, so that the compiled loop stays full.
        length = self.feed.steps_per_epoch if epochwise else max(self.feed.steps_per_epoch, 2048)
        return [range(first, min(first + length, self.steps)) for first in range(done, self.steps, length)]


def train(
    recipe: Recipe,
    data: Dataset,
    *,
    seed: int = 0,
    mesh: jax.sharding.Mesh | None = None,
    batch_axis: str | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> Model:
    """Train from scratch. The same recipe, rows, order and seed give the same bits on the same set-up.

    Args:
        mesh: Split each batch over these devices. Weights that `build` shards stay sharded, and bring their own mesh.
        batch_axis: The mesh's axis to split batches over; by default, all that split no weight.
        checkpoints: A folder to save to after each epoch. If it holds this run's checkpoint, training resumes. One
            that was made with another recipe, other rows or another seed is refused.
        progress: Show a progress bar on standard error.
    """
    checkpoints = unless_afresh(checkpoints)
    run = Run.of(recipe if checkpoints is None else _as_it_is_now(recipe), data, seed)
    store = None if checkpoints is None else Checkpoints(checkpoints, run.model, run.feed, run.steps, run.descent)
    run = dataclasses.replace(run, recipe=recipe)
    return stamped(completed(run, chosen_mesh(mesh), batch_axis, store, progress=progress))


def completed(
    run: Run,
    mesh: jax.sharding.Mesh | None = None,
    batch_axis: str | None = None,
    store: Checkpoints | None = None,
    *,
    progress: bool = False,
) -> Model:
    with precision_scope(run.model), placed(run.model, mesh, batch_axis) as model:
        require_same_call(model, run.feed.seed[0], run.feed.data)
        carry, done = run.descent.start(model), 0
        if store is not None:
            carry, done = store.resumed(carry)
        with progress_bar(run.steps - done, "Training", progress) as bar:
            for steps in run.stretches(done, epochwise=store is not None):
                carry = run.descent.run(model, carry, [run.feed], steps, key=run.key, bar=bar)
                require_finite_loss(loss := float(carry.loss), steps.stop)
                bar.set_postfix(loss=loss)
                if store is not None:
                    store.save(carry, steps.stop)
        return run.credited(returned(finished(model, carry), run.model))


def _as_it_is_now(recipe: Recipe) -> Recipe:
    """With functions that no cache knows, since a variable that they read, such as a rate, may have changed."""
    require_recipe(recipe)
    optimizer = partial(recipe.optimizer) if callable(recipe.optimizer) else recipe.optimizer
    augment = Pinned(recipe.augment, frozenset({secrets.token_hex(16)}))
    return dataclasses.replace(recipe, optimizer=optimizer, augment=augment)


def require_recipe(recipe: Recipe) -> None:
    if not isinstance(recipe, Recipe):
        raise InputError(f"recipe must be a ju.Recipe, not {type(recipe).__name__}.")


def require_trainable(recipe: Recipe, data: Dataset, seed: int) -> None:
    require_recipe(recipe)
    require_dataset("data", data)
    require_count("seed", seed, least=0)
    if not len(data) or (data.weights is not None and not data.weights.any()):
        raise InputError("The data has no rows to train on.")
    check_rows(data)


def require_fillable(recipe: Recipe, data: Dataset) -> None:
    """For shards and clients, whose batches are filled up to `batch_size` however few rows they have."""
    if recipe.batch_size > (most := bucket(len(data), _ALWAYS_FILLABLE)):
        raise InputError(
            f"batch_size is {recipe.batch_size:,}, over the limit of {most:,} for {len(data):,} rows, as every batch "
            "is filled up to that size. Lower it."
        )


def require_finite_loss(loss: float, step: int) -> None:
    if not np.isfinite(loss):
        raise SolverError(f"Training diverged: the loss is {loss} by step {step:,}. Lower the rate.")


def with_history(model: Model, data: Dataset) -> Model:
    """`model`, recorded as trained from scratch on `data`. Partial data cannot identify a training set."""
    past, model = model.history, model.trained_on(data)
    if model.is_language:
        # Texts are always partial, for want of those of pretraining. But these are all the rows of this fine-tuning.
        return model.replace(history=model.history._replace(earlier=past.tunings))
    return model.replace(history=model.history._replace(trained_on=None)) if data.partial else model
