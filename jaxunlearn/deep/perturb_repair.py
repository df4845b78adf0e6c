"""Damage some weights, then train on what remains: the shape of the NeurIPS 2023 challenge's best entries."""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, Literal, get_args

import jax
import numpy as np

from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_choice, require_count
from jaxunlearn.core.models.layers import Layer, Network, network_of
from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.core.models.paths import paths
from jaxunlearn.deep.base import DeepMethod, Setting
from jaxunlearn.deep.finetune import finetuning
from jaxunlearn.deep.gradients import Leaves, leaves_of, summed_gradient
from jaxunlearn.deep.job import Job, Trial, sgd
from jaxunlearn.deep.objectives import remaining_loss
from jaxunlearn.deep.search import REPAIRABLE, by_rounds

Preset = Literal["msg", "ct", "cf-k", "eu-k"]

# Each preset's published learning rate and epochs.
_SCHEDULES = {"msg": (1e-3, 5), "ct": (1e-3, 3), "cf-k": (0.01, 10), "eu-k": (0.01, 10)}


def _redrawn(job: Job, kernel: np.ndarray, fan: int) -> np.ndarray:
    rng = job.next_generator()
    return rng.normal(scale=math.sqrt(2 / fan), size=kernel.shape)


def _salience(job: Job) -> Leaves:
    """|∇loss(retain sample) − ∇loss(forget)|, on samples of equal size."""
    forget = job.sample(job.change.forget, min(1024, len(job.change.after)))
    pairs = (summed_gradient(job.model, rows) for rows in (job.sample(job.change.after, len(forget)), forget))
    return [np.abs(retain - forget) for retain, forget in zip(*map(jax.device_get, pairs), strict=True)]


def _masked_small_gradients(job: Job, layers: list[Layer], salience: Leaves, share: float) -> tuple[Model, PyTree]:
    """Redraw the least salient weights of each kernel. The others then learn at a tenth of the rate."""
    leaves = jax.device_get(leaves_of(job.model))
    factors: Leaves = [np.float32(1)] * len(leaves)
    for layer in layers:
        kernel = leaves[layer.leaf]
        ranks = salience[layer.leaf].ravel().argsort(kind="stable").argsort().reshape(kernel.shape)
        redraw = ranks < share * kernel.size
        fan_out = kernel.size // kernel.shape[layer.axes[0]]
        leaves[layer.leaf] = np.where(redraw, _redrawn(job, kernel, fan_out), kernel)
        factors[layer.leaf] = jax.numpy.where(redraw, 1.0, 0.1)
    return job.edited(job.model, leaves), jax.tree.unflatten(jax.tree.structure(job.model.params), factors)


def _transposed(job: Job, layers: list[Layer]) -> Model:
    leaves = jax.device_get(leaves_of(job.model))
    for layer in layers:
        leaves[layer.leaf] = leaves[layer.leaf].swapaxes(*layer.axes[1:3])
    return job.edited(job.model, leaves)


def _reset(job: Job, network: Network) -> Model:
    leaves, layers = jax.device_get(leaves_of(job.model)), {layer.leaf: layer for layer in network.layers}
    gains = network.gains(len(leaves))
    for leaf in range(len(leaves)):
        if leaf in layers:
            leaves[leaf] = _redrawn(job, leaves[leaf], layers[leaf].fan_in(leaves[leaf].shape))
        elif leaves[leaf].ndim == 1:
            leaves[leaf] = np.full_like(leaves[leaf], leaf in gains)
    job.diagnostics["edits_output_layer"] = job.trainable[network.layers[-1].leaf]
    return job.edited(job.model, leaves)


@dataclasses.dataclass(frozen=True)
class PerturbRepair(DeepMethod):
    """Perturb, then fine-tune. The search perturbs only as much as a short repair can mend.

    Attributes:
        preset: "msg" redraws the 30 % of each convolution's weights whose gradients differ least between retain and
            forget rows (of each hidden dense layer, if there is no convolution). "ct" transposes the convolutions'
            windows. "cf-k" trains only the output layer and the `k` layers before it; "eu-k" resets those first,
            which is not exact, as the other layers saw the forget rows.
        k: For "cf-k" and "eu-k", unless `layers` names the layers.
    """

    preset: Preset = "msg"
    _: dataclasses.KW_ONLY
    k: int = 1
    learning_rate: float | None = None
    epochs: int | None = None

    _recipe: ClassVar = {"learning_rate": Setting(1e-3), "epochs": Setting(5)}
    _corrects: ClassVar = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("preset", self.preset, get_args(Preset))
        require_count("k", self.k, least=0)
        if self.k != 1 and self.preset in ("msg", "ct"):
            raise InputError(f'k is a setting of the presets "cf-k" and "eu-k", not of {self.preset!r}.')

    @property
    def _paper_batch_size(self) -> int:
        return 64 if self.preset in ("msg", "ct") else 128

    def _fixed(self, job: Job, **_: float) -> Model:
        rate, epochs = _SCHEDULES[self.preset]
        model, job.mask = self._perturbations(job)(1.0)
        feed = job.feed(job.change.after)
        steps = (self.epochs or epochs) * feed.steps_per_epoch
        progress = (np.arange(steps) + 0.5) / steps
        shape = {"msg": 1 - np.abs(2 * progress - 1), "ct": (1 + np.cos(np.pi * progress)) / 2}.get(self.preset, 1)
        rates = np.full(steps, self.learning_rate or rate) * shape
        return job.descend(model, remaining_loss, [feed], rates, sgd(5e-4))

    def _search(self, job: Job) -> Trial:
        perturbed = self._perturbations(job)
        for extent in (1.0, 0.5, 0.25, 0.1) if self.preset in ("msg", "ct") else (1.0,):
            model, _ = perturbed(extent)
            if job.trial(model).reading.lost <= REPAIRABLE:
                break
        job.diagnostics["extent"] = extent
        return by_rounds(job, finetuning(job), start=model)

    def _perturbations(self, job: Job) -> Callable[[float], tuple[Model, PyTree]]:
        """The perturbed model and its mask, as a function of the share of the preset's damage to do."""
        network, shapes = (
            network_of(job.model, job.change.forget),
            [np.shape(a) for a in jax.tree.leaves(job.model.params)],
        )
        layers = [layer for layer in network.layers if job.trainable[layer.leaf]]
        convolutions = [layer for layer in layers if layer.convolves]
        if self.preset == "ct":
            windows = [(layer, [shapes[layer.leaf][axis] for axis in layer.axes[1:-1]]) for layer in convolutions]
            layers = [layer for layer, window in windows if len(window) == 2 and window[0] == window[1] > 1]
        if not layers:
            wanted = "convolution with a square window" if self.preset == "ct" else "dense or convolutional layer"
            raise UnsupportedError(
                f"The preset {self.preset!r} found no {wanted} among {listed(paths(job.model.params), 40)}. "
                "Use another preset, or ju.deep.Finetune()."
            )
        if self.preset == "ct":
            return lambda extent: (_transposed(job, layers[-math.ceil(extent * len(layers)) :]), None)
        if self.preset == "msg":
            salience, chosen = _salience(job), convolutions or layers[:-1] or layers
            return lambda extent: _masked_small_gradients(job, chosen, salience, 0.3 * extent)
        if self.layers is None:
            last = network.from_layer(layers[max(0, len(layers) - 1 - self.k)])
            job.trainable = tuple(leaf in last for leaf in range(len(shapes)))
        return lambda extent: (_reset(job, network) if self.preset == "eu-k" else job.model, None)
