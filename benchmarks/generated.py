"""Data and models that need no download. Each is fixed by its sizes."""

from typing import Any

import jax
import numpy as np
import optax

import jaxunlearn as ju

CLASSES, FEATURES, BATCH = 10, 64, 128
UNSEEN, RATE = 2000, 2e-3
_CLUSTERS = 4
# With no schedule, one compiled program serves every number of rows.
_ADAM = optax.adam(RATE)


def logistic(rows: int, features: int) -> ju.Dataset:
    """Features whose scales span a factor of ten, since a solver finds equal ones unusually easy."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, features))
    x *= np.geomspace(0.3, 3, features)
    return ju.Dataset(x, x @ rng.standard_normal(features) * 2 / features**0.5 + rng.logistic(size=rows) > 0)


def clusters(rows: int, shape: tuple[int, ...] = (FEATURES,)) -> tuple[ju.Dataset, ju.Dataset, ju.Dataset]:
    """Training, validation and holdout rows. Each class is several Gaussian clusters, which overlap a little."""
    rng, total = np.random.default_rng(0), rows + 2 * UNSEEN
    centres = rng.standard_normal((CLASSES * _CLUSTERS, shape[-1]), np.float32) * 4.5 / float(np.prod(shape)) ** 0.5
    # An image has its centre at every position, as our networks end in a mean over positions.
    centres = centres.reshape(len(centres), *[1] * (len(shape) - 1), -1)
    own = rng.integers(len(centres), size=total)
    x, y = centres[own] + rng.standard_normal((total, *shape), np.float32), own % CLASSES
    parts = np.split(np.arange(total), [rows, rows + UNSEEN])
    training, validation, holdout = (ju.Dataset(x[part], y[part], ids=part) for part in parts)
    return training, validation, holdout


def mlp_sizes(width: int) -> list[int]:
    return [FEATURES, width, width, CLASSES]


def mlp_recipe(width: int, epochs: int) -> ju.Recipe:
    sizes = mlp_sizes(width)
    return ju.Recipe(lambda key: ju.nets.mlp(sizes, key=key), _ADAM, epochs=epochs, batch_size=BATCH)


def random_rows(data: ju.Dataset, count: int, seed: int) -> ju.Request:
    return ju.Request.rows(np.random.default_rng(seed).choice(data.ids, count, replace=False))


def parameters(model: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(model.params))
