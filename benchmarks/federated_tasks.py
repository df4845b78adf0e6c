"""The federations that `benchmarks.federated` removes classes from."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxunlearn as ju
from benchmarks import fashion_cnn
from jaxunlearn.nets.convolution import convolution
from jaxunlearn.nets.pooling import max_pool

CHECKPOINT = "timm/resnet18.a1_in1k"
CLASSES = 10
# The side to which images are enlarged, and the width of the layers that the clients train.
_SIDE, _WIDTH = 128, 128
_VALIDATION_ROWS, _TEST_ROWS = 1000, 2000
_ROUNDS = 42


class Task(NamedTuple):
    """
    Attributes:
        federation: The keywords of `ju.federated.train`.
        whole: If the rows are the outputs of frozen layers, `whole(model)` gives the model with those layers in front,
            and the clients' and the test images.
    """

    recipe: ju.Recipe
    data: ju.Dataset
    validation: ju.Dataset
    holdout: ju.Dataset
    federation: dict[str, Any]
    whole: Callable[[ju.Model], tuple[ju.Model, ju.Dataset, ju.Dataset]] | None = None


class Front(nnx.Module):
    """The pretrained network without its last block. It gives the outputs of the two blocks before, side by side."""

    def __init__(self, encoder: Any) -> None:
        blocks = [block for name in sorted(encoder.stages) for block in encoder.stages[name]]
        self.stem, self.blocks, self.last = encoder.stem["first"], nnx.List(blocks[:-2]), blocks[-2]
        self.mean, self.std = encoder.config.preprocessing.mean, encoder.config.preprocessing.std

    def __call__(self, images: jax.Array) -> jax.Array:
        mean, std = (np.array(each, np.float32) for each in (self.mean, self.std))
        x = jax.image.resize((images - mean) / std, (len(images), _SIDE, _SIDE, 3), "linear")
        x = nnx.relu(max_pool(self.stem(x), 3))
        for block in self.blocks:
            x = block(x)
        return jnp.concatenate([nnx.avg_pool(x, (2, 2), (2, 2)), self.last(x)], axis=3).astype(np.float16)


class Top(nnx.Module):
    """It has no shortcut, by which a class could get past its pruned channels."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        conv = partial(nnx.Conv, use_bias=False, conv_general_dilated=convolution, rngs=rngs)
        self.first, self.second = conv(256 + 512, _WIDTH, (1, 1)), conv(_WIDTH, _WIDTH, (3, 3), 2)
        self.first_norm, self.second_norm = (nnx.BatchNorm(_WIDTH, momentum=0.9, rngs=rngs) for _ in range(2))
        self.head = nnx.Linear(_WIDTH, CLASSES, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        # A few of the frozen activations are far larger than the rest.
        x = nnx.relu(self.first_norm(self.first(jnp.sqrt(x.astype(np.float32)))))
        return self.head(nnx.relu(self.second_norm(self.second(x))).mean((1, 2)))


def cifar10(folder: Path, kept: Path) -> Task:
    """New last layers for the pretrained ResNet-18, whose activations are computed once and kept in that folder."""
    front = Front(ju.pretrained.classifier(CHECKPOINT, classes=CLASSES).to_nnx().encoder)
    train, test = (ju.datasets.read_parquet(folder / f"cifar10/{name}.parquet") for name in ("train", "test"))
    data, validation, holdout = _parts(train, test, rows=30_000, clients=100)

    def activations(name: str, rows: ju.Dataset) -> ju.Dataset:
        if not (path := kept / f"{name}.npy").exists():
            np.save(path, ju.Model.from_nnx(front).logits(rows))
        return ju.Dataset(np.load(path), rows.y, clients=rows.clients)

    def whole(model: ju.Model) -> tuple[ju.Model, ju.Dataset, ju.Dataset]:
        return ju.Model.from_nnx(nnx.Sequential(front, model.to_nnx())), data, holdout

    recipe = ju.Recipe(lambda key: ju.Model.from_nnx(Top(nnx.Rngs(key))), _sgd(0.05), epochs=1, batch_size=20)
    parts = activations("clients", data), activations("validation", validation), activations("test", holdout)
    return Task(recipe, *parts, {"rounds": _ROUNDS, "clients_per_round": 10}, whole)


def fashion(folder: Path, kept: Path) -> Task:
    """The two-layer CNN, from scratch."""
    train, test = (
        ju.datasets.read_idx(folder / f"{name}-images-idx3-ubyte.gz", folder / f"{name}-labels-idx1-ubyte.gz")
        for name in ("train", "t10k")
    )
    recipe = ju.Recipe(lambda key: fashion_cnn.build(CLASSES, key=key), _sgd(0.05), epochs=1, batch_size=20)
    return Task(recipe, *_parts(train, test, rows=12_000, clients=50), {"rounds": _ROUNDS, "clients_per_round": 5})


TASKS = {"cifar10": cifar10, "fashion": fashion}


def _parts(train: ju.Dataset, test: ju.Dataset, rows: int, clients: int) -> tuple[ju.Dataset, ju.Dataset, ju.Dataset]:
    data = ju.federated.partition(train[:rows], clients=clients, bias=0.5)
    return data, train[rows : rows + _VALIDATION_ROWS], test[:_TEST_ROWS]


def _sgd(rate: float) -> Callable[[int], optax.GradientTransformation]:
    def optimizer(steps: int) -> optax.GradientTransformation:
        return optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(optax.cosine_decay_schedule(rate, steps), 0.9))

    return optimizer
