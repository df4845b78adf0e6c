"""Fisher forgetting (Golatkar et al., 2020): add noise where the retain rows do not pin the weights down."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import UnsupportedError
from jaxunlearn.core.models.layers import network_of
from jaxunlearn.core.models.losses import cross_entropy
from jaxunlearn.core.models.model import Model
from jaxunlearn.deep.base import EditingMethod, setting
from jaxunlearn.deep.gradients import Leaves, is_vector, leaves_of, squared_gradient
from jaxunlearn.deep.problem import Problem
from jaxunlearn.deep.search import Edit, log_range

_SEARCH_ROWS, _SEARCH_GRADIENTS = 1024, 512


def fisher(model: Model, data: Dataset, batch_size: int, most: int | None = None) -> Leaves:
    """The diagonal of mean over rows of Σ_y p(y) (∇ ln p(y))², from at most `most` gradients if that is given."""
    p = np.asarray(model.probabilities(data), np.float64)
    pairs, weights = np.arange(p.size), p.ravel() / len(data)
    if most is not None and p.size > most:
        # Evenly spaced draws in proportion to each term's likely size.
        odds = (p * (1 - p) ** 2).ravel() + 1e-12
        points = (np.arange(most) + 0.5) / most * odds.sum()
        pairs, counts = np.unique(np.cumsum(odds).searchsorted(points), return_counts=True)
        weights = weights[pairs] * counts / most * odds.sum() / odds[pairs]
    positions, labels = np.divmod(pairs, p.shape[1])
    return squared_gradient(model.replace(loss=cross_entropy), data, positions, labels, weights, batch_size)


def variance(information: np.ndarray, alpha: float, exponent: float, cap: float = 1e3) -> np.ndarray:
    return alpha * np.minimum(1 / (information + 1e-8), cap) ** (2 * exponent)


def _noising(problem: Problem, model: Model, information: Leaves, exponent: float) -> Callable[[float], Model]:
    """A function of α. The draws are fixed, so that the result changes smoothly with it."""
    network, means = network_of(model, problem.deleted), [np.array(leaf) for leaf in leaves_of(model)]
    layers = {layer.leaf: layer for layer in network.layers}
    head, removed = network.from_layer(network.layers[-1]) if layers else [], problem.removed_classes
    widths = [layer.as_matrix(means[layer.leaf]).shape[1] for layer in network.layers[-1:]]
    if len(removed) and widths != [problem.class_count]:
        raise UnsupportedError("FisherNoise cannot find this model's output layer. Use ju.deep.NegGradPlus().")
    problem.diagnostics["edits_output_layer"] = len(removed) > 0 and any(problem.trainable[leaf] for leaf in head)
    rng = problem.next_generator()
    draws = [rng.standard_normal(mean.shape, np.float32) for mean in means]

    def noised(alpha: float) -> Model:
        leaves = []
        for leaf, (mean, draw) in enumerate(zip(means, draws, strict=True)):
            spread = np.array(variance(information[leaf], alpha, exponent, 1e2 if leaf in head else 1e3))
            if leaf in layers:
                spread[...] = spread.mean(axis=layers[leaf].axes[0], keepdims=True)
            axis = layers[leaf].axes[-1] if leaf in layers else -1
            if leaf in head and mean.ndim and mean.shape[axis] == problem.class_count:
                np.moveaxis(mean, axis, 0)[removed], np.moveaxis(spread, axis, 0)[removed] = 0, 1e-4
            boost = 10 if leaf in head or (leaf not in layers and is_vector(mean)) else 1
            leaves.append(mean + np.sqrt(spread * boost) * draw)
        return problem.edited(model, leaves)

    return noised


@dataclasses.dataclass(frozen=True, kw_only=True)
class FisherNoise(EditingMethod):
    """Add noise of variance α / F to each weight, where F is the diagonal Fisher information of the retain rows.

    Like the authors' code, it also zeroes a forgotten class's output weights. That hides the class, so its low
    accuracy does not show that the noise worked. The fixed recipe takes a gradient for every row and class.

    Attributes:
        exponent: The noise's standard deviation goes as F to minus this: 0.5 in the authors' code, 0.25 in the paper.
    """

    alpha: float | None = setting(1e-6)
    exponent: float | None = setting(0.5)

    _needs_classifier: ClassVar = True
    _works_on_host: ClassVar = True

    def _edit(self, problem: Problem, model: Model) -> Edit:
        rows = problem.affordable(problem.change.after, _SEARCH_ROWS)
        information = fisher(model, rows, problem.settings.batch_size, _SEARCH_GRADIENTS if problem.searching else None)
        noised = _noising(problem, model, information, problem.settings.exponent)
        return Edit(noised, problem.settings.alpha, lambda strength: log_range(1e-9, 1e-3, strength))
