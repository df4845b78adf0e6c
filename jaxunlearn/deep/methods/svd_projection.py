"""Kodge et al. (2024): project out of each layer the input directions that only the forget rows use."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxunlearn.core import shards
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import UnsupportedError
from jaxunlearn.core.models.layers import Network, network_of
from jaxunlearn.core.models.model import Model
from jaxunlearn.deep.base import EditingMethod, setting
from jaxunlearn.deep.eval_sets import balanced
from jaxunlearn.deep.gradients import Leaves, chunks, leaves_of
from jaxunlearn.deep.problem import Problem
from jaxunlearn.deep.search import Edit, log_range
from jaxunlearn.training.feed import Rows

_ROWS, _CHUNK_ROWS, _CHUNK_PATCHES = 1024, 128, 1280


class Subspace(NamedTuple):
    """The directions of some inputs, as columns, and the share of their energy along each."""

    directions: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(cls, gram: np.ndarray) -> "Subspace":
        energies, directions = np.linalg.eigh(gram)
        used = energies > 1e-7 * energies[-1]
        return cls(directions[:, used], energies[used] / energies[used].sum())

    def scaled(self, matrix: np.ndarray, alpha: float) -> np.ndarray:
        """U diag(λ) Uᵀ · matrix, with λ = α r / ((α − 1) r + 1)."""
        weights = alpha * self.shares / ((alpha - 1) * self.shares + 1)
        return self.directions @ (weights[:, None] * (self.directions.T @ matrix))


def projected(kernel: np.ndarray, forget: Subspace, retain: Subspace, alpha_f: float, alpha_r: float) -> np.ndarray:
    """(I − M_forget (I − M_retain)) · kernel, for a kernel of inputs by outputs."""
    return kernel - forget.scaled(kernel - retain.scaled(kernel, alpha_r), alpha_f)


def _sample(problem: Problem, data: Dataset) -> tuple[Dataset, np.ndarray]:
    """Rows and their weights. Each class weighs the same, or a small one's directions would go unprotected."""
    if not problem.classifies:
        return (sample := problem.sample(data, _ROWS)), np.ones(len(sample))
    sample = balanced(data, _ROWS, problem.sample)
    _, label, counts = np.unique(sample.y, return_inverse=True, return_counts=True)
    return sample, 1 / counts[label]


def _projecting(problem: Problem, model: Model) -> Callable[[tuple[float, float]], Model]:
    network = network_of(model, problem.deleted, _CHUNK_ROWS)
    chosen = [number for number, layer in enumerate(network.layers) if problem.trainable[layer.leaf]]
    if not chosen:
        raise UnsupportedError(
            "SvdProjection found no dense or convolutional layer to edit. Use ju.deep.NegGradPlus()."
        )

    @jax.jit
    def grams(model: Model, rows: Rows, key: jax.Array) -> list[jax.Array]:
        # Traced again, since batches of texts differ in length.
        inputs, results = Network.of(model, rows.x).inputs(model, rows.x), []
        for number in chosen:
            samples = network.layers[number].rows(inputs[number].astype(jnp.float32))
            weights = jnp.repeat(rows.weights, len(samples) // _CHUNK_ROWS, total_repeat_length=len(samples))
            if len(samples) > _CHUNK_PATCHES:
                picks = jax.random.randint(key, (_CHUNK_PATCHES,), 0, len(samples))
                samples, weights = samples[picks], weights[picks]
            results.append(jnp.matmul(samples.T * weights, samples, precision="highest"))
        return results

    def subspaces(data: Dataset) -> list[Subspace]:
        totals: Leaves = [0.0] * len(chosen)
        sample, weights = _sample(problem, data)
        for rows in chunks(model, sample, _CHUNK_ROWS, weights):
            totals = optax.tree.add(totals, jax.device_get(shards.readable(grams(model, rows, problem.next_key()))))
        return [Subspace.of(total) for total in totals]

    spaces = list(zip(chosen, subspaces(problem.deleted), subspaces(problem.change.after), strict=True))

    def edit(alphas: tuple[float, float]) -> Model:
        leaves = jax.device_get(leaves_of(model))
        for number, forget, retain in spaces:
            layer = network.layers[number]
            matrix = projected(layer.as_matrix(leaves[layer.leaf]), forget, retain, *alphas)
            leaves[layer.leaf] = layer.as_kernel(matrix, leaves[layer.leaf].shape)
        return problem.edited(model, leaves)

    return edit


@dataclasses.dataclass(frozen=True, kw_only=True)
class SvdProjection(EditingMethod):
    """Remove from every kernel the part of the forget rows' input space that the retain rows do not share.

    It is meant for classes: random rows have no directions of their own. It uses up to 1,024 rows of each set,
    balanced over the classes.

    Attributes:
        alpha_forget, alpha_retain: How much weight each set's weaker directions get.
    """

    alpha_forget: float | None = setting(3.0)
    alpha_retain: float | None = setting(100.0)

    _works_on_host: ClassVar = True

    def _edit(self, problem: Problem, model: Model) -> Edit:
        return Edit(
            _projecting(problem, model),
            (problem.settings.alpha_forget, problem.settings.alpha_retain),
            # Protecting less of the retain space strengthens the edit where the two overlap.
            lambda strength: (log_range(0.3, 1000, strength), log_range(300, 10, strength)),
        )
