"""Training a model again: how soon it relearns a class (Golatkar et al., 2020; Chundawat et al., 2023)."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
import optax

from jaxunlearn.audit.attacks.probe import class_labels
from jaxunlearn.core import shards
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError, UnsupportedError, require_count, require_number
from jaxunlearn.core.limits import MOST_REPEATS
from jaxunlearn.core.models.model import CHUNK_ROWS, Model, aligned_rows, precision_scope, require_model
from jaxunlearn.core.models.on_mesh import placed
from jaxunlearn.training.feed import Feed
from jaxunlearn.training.loop import Descent, finished
from jaxunlearn.training.recipe import MeanLoss

# The rate is a factor on each step, so that one compiled program serves them all.
_ADAM = Descent(MeanLoss(), optax.adam(1.0))


@dataclasses.dataclass(frozen=True)
class Relearning:
    """
    Attributes:
        steps: The first measured step at which the target was met, or else the most that were allowed.
        reached: Whether it was met. If not, `steps` is only a lower bound.
        curve: Each measurement, as (step, accuracy). One of a model that is not finite is 0, and is the last.
    """

    steps: int
    reached: bool
    curve: list[tuple[int, float]]


def relearn_time(
    model: Model,
    data: Dataset,
    rows: Dataset,
    target: float,
    *,
    max_steps: int = 300,
    learning_rate: float = 1e-3,
    batch_size: int = 64,
    seed: int = 0,
) -> Relearning:
    """Train a copy of the model with Adam until its accuracy on `rows` is at least `target`.

    Accuracy is measured before any step, after each of the first ten, and then about 20 % apart.

    Adam's first steps move every weight by the whole rate, which can swing a small model towards a class that it has
    never seen. If the retrained models need under about 20 steps, that swing is what is timed: lower the rate.

    Args:
        data: The training rows before the request.
        rows: Rows of the forgotten classes, best unseen. At most 256 are used.
        target: An accuracy, usually from `relearn_target` with the same rows and seed.
        seed: Chooses the batches and the sample of `rows`. Use one seed for all the models that are compared.
    """
    require_model(model)
    class_labels("data", data)
    require_number("target", target, zero=True)
    if target > 1:
        raise InputError(f"target must be an accuracy from 0 to 1, not {target!r}. See relearn_target.")
    require_count("max_steps", max_steps, most=MOST_REPEATS)
    require_number("learning_rate", learning_rate)
    require_count("batch_size", batch_size)
    rows = _sample(model, rows, seed)
    curve = []
    with trained_on(model, data, learning_rate, batch_size, seed) as after:
        for step in _schedule(max_steps):
            accuracy = _accuracy(after(step), rows)
            curve.append((step, accuracy or 0.0))
            if accuracy is None:
                break
            if accuracy >= target:
                return Relearning(step, True, curve)
    return Relearning(int(max_steps), False, curve)


@contextlib.contextmanager
def trained_on(
    model: Model, data: Dataset, learning_rate: float, batch_size: int, seed: int
) -> Iterator[Callable[[int], Model]]:
    """A function that trains a copy of the model on, with Adam, until it has taken so many steps in all."""
    data, done = aligned_rows(model, data), 0
    with precision_scope(model), placed(model) as own:
        feed, carry, key = Feed.of(own, data, batch_size, (seed,)), _ADAM.start(own), jax.random.key(seed)

        def after(steps: int) -> Model:
            nonlocal carry, done
            rates = np.full(steps - done, learning_rate)
            carry, done = _ADAM.run(own, carry, [feed], range(done, steps), key=key, rates=rates), steps
            return finished(own, carry)

        yield after


def relearn_target(original: Model, rows: Dataset, *, margin: float = 0.05, seed: int = 0) -> float:
    """(1 − margin) × the original model's accuracy, on the rows that `relearn_time` uses with this seed."""
    require_model(original)
    require_number("margin", margin, zero=True, below=1)
    if (accuracy := _accuracy(original, _sample(original, rows, seed))) is None:
        raise InputError(
            "The original model has weights or logits that are not finite, so it sets no target. Check them."
        )
    return (1 - margin) * accuracy


def anamnesis_index(unlearned: Relearning, references: Sequence[Relearning]) -> float | None:
    """The unlearned model's steps over the mean of the retrained models'.

    About 1 is ideal. Well under 1, the class was still there; 0 means that it needed no step at all. Well over 1, the
    model is damaged or its logit is blocked, which says nothing of what lies under it.

    A run that never reached the target counts as its step limit. The index is then a lower bound if that run is the
    unlearned model's, and an upper bound if it is a retrained one's. It is None if both sides have such a run, or if
    the retrained models needed no step, since the target then does not tell knowing the class from not knowing it.
    """
    if not isinstance(unlearned, Relearning):
        raise InputError(f"unlearned must be a result of relearn_time, not {type(unlearned).__name__}.")
    if not (isinstance(references, Sequence) and references and all(isinstance(run, Relearning) for run in references)):
        raise InputError(f"references must be a list of one or more results of relearn_time, not {references!r}.")
    steps = sum(run.steps for run in references) / len(references)
    if not steps or not (unlearned.reached or all(run.reached for run in references)):
        return None
    return unlearned.steps / steps


def _schedule(max_steps: int) -> Iterator[int]:
    step = 0
    while step < max_steps:
        yield step
        step += max(1, step // 5)
    yield int(max_steps)


def _sample(model: Model, rows: Dataset, seed: int) -> Dataset:
    class_labels("rows", rows)
    require_count("seed", seed, least=0)
    sample = rows[np.sort(np.random.default_rng(seed).permutation(len(rows))[:CHUNK_ROWS])]
    sample = aligned_rows(model, sample)
    model.targets(sample)  # raises for a label that the model could never predict
    return sample


def _accuracy(model: Model, rows: Dataset) -> float | None:
    """None for a model that is not finite, whose NaN logits would all be read as the first class."""
    if (classes := model.class_labels(rows)) is None:
        raise UnsupportedError("Relearning is timed by accuracy, so it needs a classifier with labels from 0.")
    logits = np.asarray(model.logits(rows))
    if np.isnan(logits).any() or not shards.all_finite(model.params):
        return None
    return float(np.mean(classes[model.class_logits(logits).argmax(axis=-1)] == rows.y))
