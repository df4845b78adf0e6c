"""Model inversion (Graves et al., 2021): the input that a model takes most surely for a class."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.audit.attacks.probe import class_labels
from jaxunlearn.core import shards
from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset, revoking, sample_of
from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_count
from jaxunlearn.core.history import History
from jaxunlearn.core.limits import MOST_REPEATS
from jaxunlearn.core.models import jaxprs
from jaxunlearn.core.models.model import Model, aligned_rows, output_shape, precision_scope, require_model
from jaxunlearn.core.models.on_mesh import placed

_SAMPLE_ROWS = 1024
_SAMPLE_VALUES = 1 << 24
# Shares of the data's range. These and the next two were chosen on Fashion-MNIST, where they matter little.
_STEP, _NOISE = 0.05, 0.3
# How far each step draws a value back to the start, and a pixel to its neighbours.
_DECAY, _BLUR = 0.1, 0.25
# A first axis of up to this size, with a longer last one, holds an image's channels.
_CHANNELS = 4
_REARRANGING = ("reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "rev", "copy", *jaxprs.PLACEMENTS)


@dataclasses.dataclass(frozen=True, eq=False)
class Inversion:
    """
    Attributes:
        image: The input that was found: floats in the shape and the units of one row.
        similarity: The cosine between (image − mean row) and (the class's mean − mean row), or 0 if either is zero.
            Read it beside a retrained model's, which need not be near 0.
    """

    image: np.ndarray
    similarity: float


class _Space(NamedTuple):
    """Where the search starts and what bounds it, each in the shape of one row."""

    blank: np.ndarray
    low: np.ndarray
    high: np.ndarray


def invert(model: Model, data: Dataset, label: Any, *, steps: int = 100, seed: int = 0) -> Inversion:
    """Search for an input of class `label`, by gradient ascent on its logit less the log-sum-exp of the others.

    The search starts from the mean row, which favours no class, and is drawn back to it. It stays inside the range of
    the data. Rows of two or three axes are taken for images and are mildly smoothed.

    Args:
        data: The training rows before the request. A sample gives the range and the means.
        steps: Each is one forward and one backward pass on a single row.

    Raises:
        UnsupportedError: The model has several inputs or outputs, or takes integers that it does not simply
            convert, such as tokens.
    """
    require_model(model)
    labels = class_labels("data", data)
    require_count("steps", steps, most=MOST_REPEATS)
    require_count("seed", seed, least=0)
    if np.ndim(label) or not len(members := np.flatnonzero(np.isin(labels, label))):
        raise InputError(
            f"label must be one of the data's labels ({listed(np.unique(labels))}), not {label!r}. Pass the data from "
            "before the request."
        )
    if model.reader is not None:
        raise UnsupportedError("Inversion needs a model that takes arrays, not raw texts or images. Use linear_probe.")
    sample = batches.dense(sample_of(data))
    data = aligned_rows(model, data)
    if batches.is_several(sample) or not output_shape(model, data):
        raise UnsupportedError(
            "Inversion needs one array of inputs and one of outputs, not a dict or a tuple. Use linear_probe."
        )

    rng = np.random.default_rng(seed)
    data = revoking(data, model.revoked)
    everyone, own = (_sample(data, rows, rng) for rows in (np.arange(len(data)), members))
    space = _space(everyone, own)
    # Revoked columns have no range, so they stay at zero without the model's help.
    image, total = space.blank, np.zeros_like(space.blank)
    with precision_scope(model), placed(model.replace(history=History())) as bare:
        target = _target(model, data[members[:1]])
        dtype = jax.dtypes.canonicalize_dtype(sample.dtype)
        # A loop on the host: in a compiled one, a CPU is many times slower at the gradient of a convolution.
        for step in range(steps):
            noise = rng.standard_normal(image.shape, np.float32)
            image = np.asarray(shards.readable(_step(bare, image, noise, target, space, dtype)))
            # Averaging the second half removes what the noise left.
            total += (image - space.blank) * (step >= steps // 2)
    image = np.clip(space.blank + total / (steps - steps // 2), space.low, space.high)
    return Inversion(image, _cosine(image - space.blank, own.mean(axis=0, dtype=np.float64) - space.blank))


def _sample(data: Dataset, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    size = int(np.prod(sample_of(data).shape[1:]))
    count = min(len(positions), _SAMPLE_ROWS, max(16, _SAMPLE_VALUES // max(size, 1)))
    return np.asarray(batches.dense(data.read(np.sort(rng.choice(positions, count, replace=False)))), np.float32)


def _space(everyone: np.ndarray, own: np.ndarray) -> _Space:
    # Each column of a table has its own range. A range for each pixel would draw the data's outline in the picture.
    axes = (0, *(axis + 1 for axis in _picture_axes(everyone.shape[1:])))
    low = np.minimum(everyone.min(axes, keepdims=True), own.min(axes, keepdims=True))[0]
    high = np.maximum(everyone.max(axes, keepdims=True), own.max(axes, keepdims=True))[0]
    blank = everyone.mean(axis=0, dtype=np.float64).astype(np.float32)
    return _Space(blank, np.broadcast_to(low, blank.shape), np.broadcast_to(high, blank.shape))


def _picture_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The height and width of an image; none for other rows."""
    if len(shape) == 3 and shape[0] <= _CHANNELS < shape[2]:
        return (1, 2)
    return (0, 1) if len(shape) in (2, 3) else ()


def _target(model: Model, row: Dataset) -> np.int32:
    """The place of the row's label among the logits."""
    (target,) = model.targets(row)
    if not isinstance(target, np.number | np.bool_) or target.item() % 1:
        raise InputError(
            f"Inversion needs labels that number the model's outputs, not {listed([target])}. Encode them."
        )
    return np.int32(target)


@partial(jax.jit, static_argnames="dtype")
def _step(model: Model, image: jax.Array, noise: jax.Array, target: jax.Array, space: _Space, dtype: Any) -> jax.Array:
    def margin(x: jax.Array) -> jax.Array:
        logits = jnp.atleast_1d(_logits(model, x[None], dtype)[0]).astype(jnp.float32)
        if logits.ndim > 1:
            raise UnsupportedError(f"Inversion needs one vector of logits a row, not outputs of shape {logits.shape}.")
        logits = jnp.append(0.0, logits) if logits.size == 1 else logits
        own = jnp.arange(len(logits)) == target
        # Unlike the loss, this keeps its gradient once the model is sure.
        return jnp.where(own, logits, 0).sum() - jax.nn.logsumexp(jnp.where(own, -jnp.inf, logits))

    span = space.high - space.low
    # The noise averages the gradient over the kinks of the network, which would otherwise speckle the picture.
    gradient = span * jax.grad(margin)(jnp.clip(image + _NOISE * span * noise, space.low, space.high))
    gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
    # Steps of one length give a model with a faint logit the same search as one with a strong logit.
    largest = jnp.abs(gradient).max()
    gradient /= jnp.where(largest > 0, largest, 1)  # first, so that the squares stay in range
    gradient /= jnp.sqrt(jnp.maximum(jnp.sum(gradient**2), 1) / gradient.size)
    change = (1 - _DECAY) * (image - space.blank) + _STEP * span * gradient
    for axis in _picture_axes(image.shape):
        places = np.arange(image.shape[axis])
        before, after = (jnp.take(change, places + shift, axis, mode="clip") for shift in (-1, 1))
        change += _BLUR * ((before + after) / 2 - change)
    return jnp.clip(space.blank + change, space.low, space.high)


def _logits(model: Model, x: jax.Array, dtype: Any) -> jax.Array:
    """The outputs for rows of that dtype, as a differentiable function of their values."""
    if jnp.issubdtype(dtype, jnp.floating):
        return model.apply(model.params, model.state, x.astype(dtype))[0]
    # A model may scale integer pixels and leave floats alone, so the program for integers is run on floats.
    program = jaxprs.forward(model, x.astype(dtype))
    integers = {program.inputs[-1]}
    for equation in program.equations:
        if integers.isdisjoint(equation.operands):
            continue
        name, result = equation.name, equation.results[0].dtype
        if name in _REARRANGING:
            integers.update(equation.results)
        elif name not in ("convert_element_type", "dot_general") or not jnp.issubdtype(result, jnp.floating):
            raise UnsupportedError(
                f"This model uses its {dtype} inputs as integers (in {name}), as it would tokens, so they have no "
                "gradient. Convert them to floats first if they are quantities, or use relearn_time or linear_probe."
            )
    return program.tap(program.outputs, model.params, model.state, x)[0]


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first.ravel().astype(np.float64), second.ravel().astype(np.float64)
    lengths = np.linalg.norm(first) * np.linalg.norm(second)
    return float(np.clip(first @ second / lengths, -1, 1)) if lengths else 0.0
