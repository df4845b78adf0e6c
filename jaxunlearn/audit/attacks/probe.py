"""What a model's last hidden layer still knows of a class."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.audit.scoring.scores import chunk_rows
from jaxunlearn.core import shards
from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset, require_dataset
from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_count
from jaxunlearn.core.models import jaxprs
from jaxunlearn.core.models.model import CHUNK_ROWS, Model, aligned_rows, precision_scope, require_model
from jaxunlearn.core.models.on_mesh import placed
from jaxunlearn.core.models.reading import PIECE_ROWS
from jaxunlearn.core.ranks import by_turns


def features(model: Model, data: Dataset, *, chunk_size: int = CHUNK_ROWS) -> np.ndarray:
    """What enters the output layer in evaluation mode: one vector a row, in at least float32.

    The output layer is the last product with the weights in the traced program, whatever masks or scales the logits
    afterwards. If it is applied at each position of an image or a sequence, its inputs are averaged over them.

    Args:
        chunk_size: How many rows are on the device at once. Every chunk is padded to this size.

    Raises:
        UnsupportedError: The model has no trained layer under its output, or its output layer cannot be found.
    """
    require_model(model)
    require_dataset("data", data)
    chunk_size = min(chunk_rows(chunk_size, data), chunk_size if model.reader is None else PIECE_ROWS)
    data = aligned_rows(model, data)
    chunks = []
    with precision_scope(model), placed(model) as own:
        for span, batch in data.chunks(chunk_size):
            chunk = shards.readable(_features(own, batches.pad(model.inputs(batch, data.ids[span]), chunk_size)))
            chunks.append(np.asarray(chunk)[: span.stop - span.start])
    return np.concatenate(chunks)


def linear_probe(
    model: Model, data: Dataset, holdout: Dataset, classes: Any, *, seed: int = 0, max_rows: int = 1024
) -> float:
    """How well a logistic regression on the model's `features` tells `classes` from the rest: 0.5 is chance.

    Read it beside a retrained model's. Features that were learnt without a class often separate it nearly as well.

    Args:
        data: The training rows before the request. The probe is fitted on a class-balanced sample of them.
        holdout: Unseen rows. The result is the balanced accuracy on them.
        classes: The forgotten labels.
        max_rows: How many rows to use of `data`, and of `holdout`: at most half of them from either side.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    require_count("seed", seed, least=0)
    require_count("max_rows", max_rows, least=2)
    classes = np.ravel(list(classes) if isinstance(classes, set | frozenset) else classes)
    rng, half = np.random.default_rng(seed), max_rows // 2
    fitted = [side[by_turns(data.y[side])][:half] for side in map(rng.permutation, _sides("data", data, classes))]
    tested = [rng.permutation(side)[:half] for side in _sides("holdout", holdout, classes)]

    def examples(rows: Dataset, sides: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        chosen = rows[np.sort(np.concatenate(sides))]
        values = features(model, chosen).astype(np.float64)
        # Counted and not named, since a report repeats this message.
        if broken := int(np.sum(~np.isfinite(values).all(axis=1))):
            raise InputError(f"The model's features are not finite for {broken:,} rows. Check its weights.")
        return values, np.isin(chosen.y, classes)

    # The sides weigh the same in all, and a row 0.1 on average. That is C = 0.1, which scikit-learn 1.10 deprecates.
    weights = {label: 0.05 * sum(map(len, fitted)) / len(side) for label, side in zip((1, 0), fitted, strict=True)}
    probe = make_pipeline(StandardScaler(), LogisticRegression(class_weight=weights, max_iter=1000))
    probe.fit(*examples(data, fitted))
    values, forgotten = examples(holdout, tested)
    guessed = probe.predict(values)
    return float(guessed[forgotten].mean() + 1 - guessed[~forgotten].mean()) / 2


def class_labels(name: str, data: Dataset) -> np.ndarray:
    """The labels of a data set that has rows, and one label for each."""
    require_dataset(name, data)
    if not len(data):
        raise InputError(f"{name} is empty. Pass at least one row.")
    if getattr(data.y, "ndim", None) != 1:
        found = "none" if data.y is None else f"labels of shape {batches.row_shape(data.y)}"
        raise InputError(f"{name} must have one class label a row, but has {found}. Pass such a y to ju.Dataset.")
    return data.y


def _sides(name: str, data: Dataset, classes: np.ndarray) -> list[np.ndarray]:
    """The positions of the rows of those classes, and of the others."""
    inside = np.isin(class_labels(name, data), classes)
    if inside.all() or not inside.any():
        raise InputError(
            f"{name} has {'only' if inside.any() else 'no'} rows of the classes [{listed(classes)}], and a probe needs "
            "both them and the rest. Pass rows from before the request."
        )
    return [np.flatnonzero(inside), np.flatnonzero(~inside)]


@jax.jit
def _features(model: Model, x: Batch) -> jax.Array:
    program = jaxprs.forward(model, x)
    equation, side = _output_layer(program)
    (inputs,) = program.tap([equation.operands[side]], model.params, model.state, x)
    numbers = equation.settings["dimension_numbers"]
    if equation.name == "dot_general":
        summed = list(numbers[0][side])
        others = [axis for axis in range(inputs.ndim) if axis not in summed]
    else:
        batch, channels, *window = numbers[side]
        summed, others = [channels], [batch, *window]
    rows, width = batches.row_count(x), math.prod(inputs.shape[axis] for axis in summed)
    if not others or inputs.shape[others[0]] != rows:
        raise UnsupportedError(
            f"For {rows} rows the output layer takes an array of shape {inputs.shape}, whose first free axis is not "
            "the rows. Keep the rows on that axis, or use relearn_time."
        )
    inputs = inputs.astype(jnp.promote_types(inputs.dtype, jnp.float32))
    return inputs.transpose(others + summed).reshape(rows, -1, width).mean(axis=1)


def _output_layer(program: jaxprs.Program) -> tuple[jaxprs.Equation, int]:
    """The last equation in which the inputs meet a kernel, and which of its operands comes from the inputs."""
    weights, _, inputs = program.arguments
    from_x, from_weights = program.reached(inputs), program.reached(weights)
    from_kernels = program.reached(filter(_is_matrix, weights))
    for equation in reversed(program.needed()):
        operands = equation.operands
        fixed = [value for value in operands if value in from_weights and value not in from_x]
        if not fixed or from_x.isdisjoint(operands):
            continue
        if equation.name in jaxprs.PRODUCTS:
            side = int(operands[1] in from_x)
            if operands[side] not in from_weights:
                raise UnsupportedError(
                    "This model has no trained layer under its output, so its features are the same whatever it has "
                    "learnt. Compare its weights with a retrained model's instead."
                )
            return equation, side
        # Going on would pass a hidden layer off as the output layer.
        if any(value in from_kernels and _is_matrix(value) for value in fixed):
            break
    raise UnsupportedError(
        "This model's output layer cannot be found: it is not a dense or convolutional layer, or it is inside a "
        "checkpoint, a branch or a custom derivative. Apply it outside them, or use relearn_time."
    )


def _is_matrix(value: jaxprs.Value) -> bool:
    return sum(size > 1 for size in value.shape) > 1
