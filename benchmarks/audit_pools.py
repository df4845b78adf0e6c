"""Pools of small networks with a known share of a request left in them, for `audit_calibration`."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax

import jaxunlearn as ju
from benchmarks.audit_references import adult
from jaxunlearn.training.many import train_groups

ROWS, HOLDOUT, FORGET = 1000, 2000, 300
TRIALS, SPARES = 10, 16


class Task(NamedTuple):
    """
    Attributes:
        planted: Whether the forget rows get wrong labels, which only memorising can fit.
    """

    load: Callable[[Path], tuple[np.ndarray, np.ndarray]]
    recipe: ju.Recipe
    planted: bool


class Pool(NamedTuple):
    """One draw of rows, and the logits of its models as models by rows by classes. The forget rows come first.

    Attributes:
        own: For each kind of model, that of each trial. Those of one trial start from the same weights, as a user's
            would, except for the second original.
        spares: Further retrains, from which each trial draws its references.
    """

    labels: np.ndarray
    own: dict[str, np.ndarray]
    spares: np.ndarray


def fashion(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    data = ju.datasets.read_idx(folder / "train-images-idx3-ubyte.gz", folder / "train-labels-idx1-ubyte.gz")
    halved = np.asarray(data.x, np.float32).reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4))
    return halved.reshape(-1, 196) / halved.max(), data.y


def _mlp(sizes: list[int], rate: float, epochs: int) -> ju.Recipe:
    return ju.Recipe(lambda key: ju.nets.mlp(sizes, key=key), optax.adam(rate), epochs=epochs, batch_size=100)


TASKS = {
    "fashion": Task(fashion, _mlp([196, 48, 10], 5e-3, 60), planted=False),
    "adult": Task(lambda folder: adult(folder)[0], _mlp([108, 48, 2], 1e-2, 60), planted=True),
}


def pool(task: Task, x: np.ndarray, y: np.ndarray, seed: int) -> Pool:
    rng = np.random.default_rng(seed)
    drawn = rng.choice(len(y), ROWS + HOLDOUT, replace=False)
    x, y = x[drawn], y[drawn]
    if task.planted:
        y[:FORGET] = y.max() - y[:FORGET]
    data, scored = ju.Dataset(x[:ROWS], y[:ROWS]), np.r_[:FORGET, ROWS : ROWS + HOLDOUT]
    seeds = rng.choice(2**30, TRIALS + SPARES, replace=False).tolist()

    def trained(datasets: list[ju.Dataset]) -> list[ju.Model]:
        return [model for group in train_groups(task.recipe, datasets, seeds[: len(datasets)]) for model in group]

    def logits(models: list[ju.Model]) -> np.ndarray:
        return np.stack([model.logits(x[scored]) for model in models])

    def between(original: ju.Model, retrain: ju.Model) -> ju.Model:
        params = jax.tree.map(lambda a, b: (np.asarray(a) + np.asarray(b)) / 2, original.params, retrain.params)
        return original.replace(params=params)

    originals, retrains = trained([data] * TRIALS), trained([data[FORGET:]] * (TRIALS + SPARES))
    halves = [np.r_[np.sort(rng.choice(FORGET, FORGET // 2, replace=False)), FORGET:ROWS] for _ in range(TRIALS)]
    own = {
        "original": logits(originals),
        "honest retrain": logits(retrains[:TRIALS]),
        "half of the rows kept": logits(trained([data[rows] for rows in halves])),
        "weights half-way": logits(list(map(between, originals, retrains))),
    }
    own["second original"] = np.roll(own["original"], 1, axis=0)
    return Pool(y[scored], own, logits(retrains[TRIALS:]))
