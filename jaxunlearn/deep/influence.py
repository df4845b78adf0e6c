"""What a network's validation loss would be without each group of rows, to first order (Koh and Liang, 2017).

One solve, v = (G + damping · I)⁻¹ ∇(validation loss), serves all rows: each scores minus its loss's slope along v.
"""

from collections.abc import Callable

import jax
import numpy as np
import optax

from jaxunlearn.core import shards
from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import SolverError
from jaxunlearn.core.models.layout import chosen_mesh
from jaxunlearn.core.models.model import CHUNK_ROWS, Model, precision_scope, sample_inputs
from jaxunlearn.core.models.on_mesh import placed, require_same_call
from jaxunlearn.core.models.reading import PIECE_ROWS
from jaxunlearn.core.models.scoring import numeric_targets
from jaxunlearn.curvature import trees
from jaxunlearn.curvature.solvers import cg, largest_curvature
from jaxunlearn.deep.gradients import Leaves, chunks, leaves_of, loss_at, summed_gradient
from jaxunlearn.deep.sampled_curvature import SampledCurvature
from jaxunlearn.training.feed import Rows
from jaxunlearn.training.loop import require_floats

# Of the largest curvature. Wrong labels were found best between a hundredth and a tenth.
_DAMPING = 0.03
_RTOL, _MOST_STEPS = 0.02, 100
_CURVATURE_ROWS, _CURVATURE_BYTES = 4096, 1 << 28


def influence(
    model: Model, data: Dataset, validation: Dataset, groups: np.ndarray, advance: Callable[[int], object]
) -> tuple[np.ndarray, str]:
    require_floats(model)
    for rows in (data, validation):
        numeric_targets(model, rows)
    size = min(CHUNK_ROWS if model.reader is None else PIECE_ROWS, batches.bucket(len(data)))
    with precision_scope(model), placed(model, chosen_mesh(None)) as own:
        require_same_call(own, 0, data, validation)
        direction, slopes = _direction(own, data, validation, size), np.empty(len(data))
        for span, chunk in zip(batches.spans(len(data), size), chunks(model, data, size), strict=True):
            slopes[span] = np.asarray(shards.readable(_slopes(direction, own, chunk)))[: span.stop - span.start]
            advance(span.stop - span.start)
    total = len(validation) if validation.weights is None else validation.weights.sum()
    return -np.bincount(groups, slopes) / (total * len(data)), "damped"


def _direction(model: Model, data: Dataset, validation: Dataset, size: int) -> Leaves:
    weighed = np.arange(len(data)) if data.weights is None else np.flatnonzero(data.weights)
    row_bytes = sum(part.nbytes for part in jax.tree.leaves(sample_inputs(model, data)))
    count = int(np.clip(_CURVATURE_BYTES // row_bytes, size, _CURVATURE_ROWS))
    sample = data[np.sort(np.random.default_rng(0).permutation(weighed)[:count])]
    gradient = summed_gradient(model, validation)
    times = SampledCurvature(model, sample, size, [True] * len(gradient), gauss_newton=True)
    vector = times.flat(gradient)
    damping = _DAMPING * largest_curvature(times, vector, steps=8, compiled=False)
    solution = cg(times, vector, damping=damping, rtol=_RTOL, max_steps=_MOST_STEPS, compiled=False)
    if not solution.converged:
        raise SolverError(
            f"The solve for the scores stopped at a residual of {solution.residual:.2g}. The loss must be finite on "
            "data and validation, and convex in the model's outputs with some curvature, which an absolute error lacks."
        )
    # The sample's curvature is a mean over the rows that have a weight.
    return optax.tree.scale(len(data) / len(weighed), times.leaves(solution.value))


@jax.jit
def _slopes(direction: Leaves, model: Model, rows: Rows) -> jax.Array:
    """Of each row's weighted loss. The gradient is linear in the weights, so this needs no forward mode."""

    def slope(weights: jax.Array) -> jax.Array:
        return trees.vdot(jax.grad(loss_at)(leaves_of(model), model, rows._replace(weights=weights)), direction)

    return rows.weights * jax.grad(slope)(rows.weights)
