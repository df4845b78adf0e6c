"""SalUn (Fan et al., 2024): train on random labels, moving only the weights that matter most to the forget rows."""

import dataclasses
from itertools import compress
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn import objectives
from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.deep.base import TrainingMethod, setting
from jaxunlearn.deep.gradients import Leaves, summed_gradient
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


def saliency_mask(gradient: Leaves, trainable: tuple[bool, ...], fraction: float) -> Leaves:
    """The top `fraction` of the trainable weights, by the size of the forget rows' summed gradient."""
    sizes = np.concatenate([np.abs(leaf).ravel() for leaf in compress(gradient, trainable)])
    threshold = np.quantile(sizes, 1 - fraction)
    return [jnp.asarray(np.abs(leaf) > threshold) for leaf in gradient]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SalUn(TrainingMethod):
    """Random labels under a saliency mask. Weights outside the mask keep their bits.

    Attributes:
        fraction: The share of the weights that may move.
    """

    learning_rate: float | None = setting(0.013)
    epochs: int | None = setting(10)
    fraction: float | None = setting(0.5, below=1)
    weight_decay: float | None = setting(5e-4, zero=True)

    _needs_classifier: ClassVar = True
    _works_on_host: ClassVar = True

    @property
    def _published(self) -> dict[str, Any]:
        return super()._published | {"batch_size": 256}

    def _training(self, problem: Problem) -> Training:
        after, classes = problem.change.after, np.arange(problem.class_count)
        feeds = [problem.feed(after), problem.forget_feed()]
        gradient = summed_gradient(problem.model, problem.affordable(problem.deleted, 1024))
        problem.mask = saliency_mask(gradient, problem.trainable, problem.settings.fraction)
        given = np.ones(len(classes), bool), len(problem.deleted) / len(problem.change.before)
        if problem.searching:
            # A label from a class that an earlier request removed would bring that class back.
            kept = np.setdiff1d(classes, problem.removed_classes) if after.partial else problem.outputs_of(after.y)
            given = np.isin(classes, kept), 0.2
        return Training(random_label_loss, feeds, given, weight_decay=problem.settings.weight_decay)
