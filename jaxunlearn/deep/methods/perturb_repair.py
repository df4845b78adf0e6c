"""Damage some weights, then train on what remains: the shape of the NeurIPS 2023 challenge's best entries."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, get_args

import jax
import numpy as np
import optax

from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_choice, require_count
from jaxunlearn.core.models.layers import Layer, Network, network_of
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.models.paths import paths
from jaxunlearn.deep.base import TrainingMethod, setting
from jaxunlearn.deep.gradients import Leaves, is_vector, leaves_of, summed_gradient
from jaxunlearn.deep.methods.finetune import finetuning
from jaxunlearn.deep.problem import Problem, Training
from jaxunlearn.deep.search import REPAIRABLE

Preset = Literal["msg", "ct", "cf-k", "eu-k"]

# Each preset's published learning rate, epochs and batch size.
_PUBLISHED = {"msg": (1e-3, 5, 64), "ct": (1e-3, 3, 64), "cf-k": (0.01, 10, 128), "eu-k": (0.01, 10, 128)}


def _redrawn(problem: Problem, kernel: np.ndarray, fan: int) -> np.ndarray:
    return problem.next_generator().normal(scale=math.sqrt(2 / fan), size=kernel.shape)


def _salience(problem: Problem) -> Leaves:
    """|∇loss(retain sample) − ∇loss(forget)|, on samples of equal size."""
    forget = problem.sample(problem.change.forget, min(1024, len(problem.change.after)))
    retain = problem.sample(problem.change.after, len(forget))
    difference = optax.tree.sub(summed_gradient(problem.model, retain), summed_gradient(problem.model, forget))
    return [np.abs(leaf) for leaf in difference]


def _redraw_least(problem: Problem, layers: list[Layer], salience: Leaves, share: float) -> tuple[Model, Leaves]:
    """Redraw the least salient weights of each kernel. The others then learn at a tenth of the rate."""
    leaves = jax.device_get(leaves_of(problem.model))
    factors: Leaves = [np.float32(1)] * len(leaves)
    for layer in layers:
        kernel = leaves[layer.leaf]
        ranks = salience[layer.leaf].ravel().argsort(kind="stable").argsort().reshape(kernel.shape)
        redraw = ranks < share * kernel.size
        fan_out = kernel.size // kernel.shape[layer.axes[0]]
        leaves[layer.leaf] = np.where(redraw, _redrawn(problem, kernel, fan_out), kernel)
        factors[layer.leaf] = jax.numpy.where(redraw, 1.0, 0.1)
    return problem.edited(problem.model, leaves), factors


def _transposed(problem: Problem, layers: list[Layer]) -> Model:
    leaves = jax.device_get(leaves_of(problem.model))
    for layer in layers:
        leaves[layer.leaf] = leaves[layer.leaf].swapaxes(*layer.axes[1:3])
    return problem.edited(problem.model, leaves)


def _reset(problem: Problem, network: Network) -> Model:
    leaves, layers = jax.device_get(leaves_of(problem.model)), {layer.leaf: layer for layer in network.layers}
    gains = network.gains(len(leaves))
    for leaf in range(len(leaves)):
        if leaf in layers:
            leaves[leaf] = _redrawn(problem, leaves[leaf], len(layers[leaf].as_matrix(leaves[leaf])))
        elif is_vector(leaves[leaf]):
            leaves[leaf] = np.full_like(leaves[leaf], leaf in gains)
    problem.diagnostics["edits_output_layer"] = problem.trainable[network.layers[-1].leaf]
    return problem.edited(problem.model, leaves)


@dataclasses.dataclass(frozen=True)
class PerturbRepair(TrainingMethod):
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
    learning_rate: float | None = setting(1e-3)
    epochs: int | None = setting(5)

    _corrects: ClassVar = True
    _works_on_host: ClassVar = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("preset", self.preset, get_args(Preset))
        require_count("k", self.k, least=0)
        if self.k != 1 and self.preset in ("msg", "ct"):
            raise InputError(f'k is a setting of the presets "cf-k" and "eu-k", not of {self.preset!r}.')

    @property
    def _published(self) -> dict[str, Any]:
        return dict(zip(("learning_rate", "epochs", "batch_size"), _PUBLISHED[self.preset], strict=True))

    def _schedule(self, epochs: int, steps_per_epoch: int) -> np.ndarray:
        progress = (np.arange(steps := epochs * steps_per_epoch) + 0.5) / steps
        shapes = {"msg": 1 - np.abs(2 * progress - 1), "ct": (1 + np.cos(np.pi * progress)) / 2}
        return shapes.get(self.preset, np.ones(steps))

    def _training(self, problem: Problem) -> Training:
        perturbed = self._perturbations(problem)
        for extent in (1.0, 0.5, 0.25, 0.1) if self.preset in ("msg", "ct") else (1.0,):
            model, mask = perturbed(extent)
            if not problem.searching or problem.candidate(model).evaluation.lost <= REPAIRABLE:
                break
        problem.diagnostics["extent"], problem.mask = extent, None if problem.searching else mask
        return finetuning(problem, start=model)

    def _perturbations(self, problem: Problem) -> Callable[[float], tuple[Model, Leaves | None]]:
        """The perturbed model and its mask, as a function of the share of the preset's damage to do."""
        network = network_of(problem.model, problem.change.forget)
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(problem.model.params)]
        layers = [layer for layer in network.layers if problem.trainable[layer.leaf]]
        convolutions = [layer for layer in layers if layer.convolves]
        if self.preset == "ct":
            windows = [(layer, [shapes[layer.leaf][axis] for axis in layer.axes[1:-1]]) for layer in convolutions]
            layers = [layer for layer, window in windows if len(window) == 2 and window[0] == window[1] > 1]
        if not layers:
            wanted = "convolution with a square window" if self.preset == "ct" else "dense or convolutional layer"
            raise UnsupportedError(
                f"The preset {self.preset!r} found no {wanted} among {listed(paths(problem.model.params), 40)}. "
                "Use another preset, or ju.deep.Finetune()."
            )
        if self.preset == "ct":
            return lambda extent: (_transposed(problem, layers[-math.ceil(extent * len(layers)) :]), None)
        if self.preset == "msg":
            salience, chosen = _salience(problem), convolutions or layers[:-1] or layers
            return lambda extent: _redraw_least(problem, chosen, salience, 0.3 * extent)
        if self.layers is None:
            last = network.from_layer(layers[max(0, len(layers) - 1 - self.k)])
            problem.trainable = tuple(leaf in last for leaf in range(len(shapes)))
        return lambda extent: (_reset(problem, network) if self.preset == "eu-k" else problem.model, None)
