"""SalUn (Fan et al., 2024): train on random labels, moving only the weights that matter most to the forget rows."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.deep.base import DeepMethod, Setting
from jaxunlearn.deep.gradients import summed_gradient
from jaxunlearn.deep.job import Job, Trial, sgd
from jaxunlearn.deep.objectives import still_known, together
from jaxunlearn.deep.search import by_rounds
from jaxunlearn.training.feed import Rows


def random_label_loss(
    model: Model, rows: tuple[Rows, ...], key: jax.Array, given: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, PyTree]:
    """`given` holds the classes that a new label may take, and the forget rows' share of the loss."""
    (retain, forget), (allowed, share), (label_key, model_key) = rows, given, jax.random.split(key)
    outputs, forget_outputs, state = together(model, retain, forget, model_key)
    labels = jax.random.categorical(label_key, jnp.where(allowed, 0, -jnp.inf), shape=forget.y.shape)
    known = still_known(model.loss(forget_outputs, forget.y), forget)
    relabelled = forget.mean(jnp.where(known, model.loss(forget_outputs, labels), 0))
    return (1 - share) * retain.mean(model.loss(outputs, retain.y)) + share * relabelled, state


def saliency_mask(job: Job, forget: Dataset, fraction: float) -> PyTree:
    """The top `fraction` of all weights by the size of the forget rows' summed gradient."""
    sizes = [np.abs(leaf) for leaf in jax.device_get(summed_gradient(job.model, forget))]
    free = np.concatenate([size.ravel() for size, trains in zip(sizes, job.trainable, strict=True) if trains])
    threshold = np.quantile(free, 1 - fraction)
    return jax.tree.unflatten(jax.tree.structure(job.model.params), [jnp.asarray(size > threshold) for size in sizes])


@dataclasses.dataclass(frozen=True, kw_only=True)
class SalUn(DeepMethod):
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
    def _paper_batch_size(self) -> int:
        return 256

    def _fixed(self, job: Job, learning_rate: float, epochs: int, fraction: float, weight_decay: float) -> Model:
        feeds = [job.feed(job.change.after), job.forget_feed(bounded=False)]
        rates = np.full(epochs * feeds[0].steps_per_epoch, learning_rate)
        given = np.ones(job.class_count, bool), len(job.deleted) / len(job.change.before)
        job.mask = saliency_mask(job, job.deleted, fraction)
        return job.descend(job.model, random_label_loss, feeds, rates, sgd(weight_decay), given=given)

    def _search(self, job: Job) -> Trial:
        feeds = [job.feed(job.change.after), job.forget_feed(bounded=True)]
        # A label from a class that an earlier request removed would bring that class back.
        classes, after = np.arange(job.class_count), job.change.after
        given = ~np.isin(classes, job.gone) if after.partial else np.isin(classes, after.y), 0.2
        job.mask = saliency_mask(job, job.sample(job.deleted, 1024), 0.5)
        return by_rounds(job, lambda model, rates: job.descend(model, random_label_loss, feeds, rates, given=given))
