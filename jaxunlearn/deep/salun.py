"""SalUn (Fan et al., 2024): train on random labels, moving only the weights that matter most to the forget rows."""

import dataclasses
from types import SimpleNamespace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn import objectives
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.deep.base import Setting, TrainingMethod
from jaxunlearn.deep.gradients import summed_gradient
from jaxunlearn.deep.problem import Problem, Training
from jaxunlearn.deep.steps import joint_outputs, losses_and_weights
from jaxunlearn.training.feed import Rows


def random_label_loss(
    model: Model, rows: tuple[Rows, ...], key: jax.Array, given: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, PyTree]:
    """`given` holds the classes that a new label may take, and the forget rows' share of the loss."""
    (retain, forget), (allowed, share), (label_key, model_key) = rows, given, jax.random.split(key)
    outputs, forget_outputs, state = joint_outputs(model, retain, forget, model_key)
    _, weights = losses_and_weights(model, forget_outputs, forget)
    relabelled = objectives.random_labels(label_key, forget_outputs, allowed=allowed, loss=model.loss, weights=weights)
    return (1 - share) * retain.mean(model.loss(outputs, retain.y)) + share * relabelled, state


def saliency_mask(problem: Problem, forget: Dataset, fraction: float) -> PyTree:
    """The top `fraction` of all weights by the size of the forget rows' summed gradient."""
    sizes = [np.abs(leaf) for leaf in jax.device_get(summed_gradient(problem.model, forget))]
    free = np.concatenate([size.ravel() for size, trains in zip(sizes, problem.trainable, strict=True) if trains])
    threshold = np.quantile(free, 1 - fraction)
    return jax.tree.unflatten(
        jax.tree.structure(problem.model.params), [jnp.asarray(size > threshold) for size in sizes]
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SalUn(TrainingMethod):
    """Random labels under a saliency mask. Weights outside the mask keep their bits.

    Attributes:
        fraction: The share of the weights that may move.
    """

    learning_rate: float | None = None
    epochs: int | None = None
    fraction: float | None = None
    weight_decay: float | None = None

    _recipe: ClassVar = {
        "learning_rate": Setting(0.013),
        "epochs": Setting(10),
        "fraction": Setting(0.5, below=1),
        "weight_decay": Setting(5e-4, zero=True),
    }
    _needs_classifier: ClassVar = True

    @property
    def _published(self) -> dict[str, Any]:
        return super()._published | {"batch_size": 256}

    def _training(self, problem: Problem, settings: SimpleNamespace) -> Training:
        after, classes = problem.change.after, np.arange(problem.class_count)
        feeds = [problem.feed(after), problem.forget_feed()]
        problem.mask = saliency_mask(problem, problem.affordable(problem.deleted, 1024), settings.fraction)
        given = np.ones(len(classes), bool), len(problem.deleted) / len(problem.change.before)
        if problem.searching:
            # A label from a class that an earlier request removed would bring that class back.
            given = ~np.isin(classes, problem.removed_classes) if after.partial else np.isin(classes, after.y), 0.2
        return Training(random_label_loss, feeds, given, weight_decay=settings.weight_decay)
