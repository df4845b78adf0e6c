"""A small federation that trains in a second or two."""

from functools import cache

import numpy as np
import optax
import pandas as pd
from flax import nnx

import jaxunlearn as ju
from tests.networks import images


class TwoLayers(nnx.Module):
    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.first = nnx.Conv(1, 8, (3, 3), rngs=rngs)
        self.first_norm = nnx.BatchNorm(8, momentum=0.9, rngs=rngs)
        self.second = nnx.Conv(8, 12, (3, 3), strides=2, rngs=rngs)
        self.second_norm = nnx.BatchNorm(12, momentum=0.9, rngs=rngs)
        self.head = nnx.Linear(108, 4, rngs=rngs)

    def maps(self, x):
        # GELU has a slope at zero, so unlike ReLU it would let a pruned channel grow back.
        first = nnx.gelu(self.first_norm(self.first(x)))
        return {"first/kernel": first, "second/kernel": nnx.gelu(self.second_norm(self.second(first)))}

    def __call__(self, x):
        return self.head(self.maps(x)["second/kernel"].reshape(len(x), -1))


def two_layers(key):
    return ju.Model.from_nnx(TwoLayers(key))


OPTIMIZER = optax.chain(optax.add_decayed_weights(0.01), optax.sgd(0.02, momentum=0.9))
RECIPE = ju.Recipe(two_layers, OPTIMIZER, epochs=1, batch_size=16)
DATA = ju.federated.partition(ju.Dataset(*images(600)), clients=6, bias=0.5)
VALIDATION, HOLDOUT = ju.Dataset(*images(400, seed=1)), ju.Dataset(*images(400, seed=2))
ONE = ju.Request.classes([1])
# Pruning alone does not silence a class of so small a network.
HIDING = ju.federated.ClassPruning(reset_output=True)

COLUMNS, TABLE_ROWS = ["age", "debt", "income", "rent"], 300
TABLE_RECIPE = ju.Recipe(lambda key: ju.nets.mlp([4, 16, 3], key=key), optax.sgd(0.1, 0.9), epochs=2, batch_size=16)


def table(order, **options):
    """The same rows, with their columns in this order."""
    y = np.arange(TABLE_ROWS) % 3
    x = np.random.default_rng(0).normal(0.5 + 2 * np.eye(4)[y + 1], 0.4).astype(np.float32)
    return ju.Dataset(pd.DataFrame(x, columns=COLUMNS)[order], y, **options)


@cache
def trained():
    return ju.federated.train(RECIPE, DATA, rounds=8, clients_per_round=3)


@cache
def unlearned(method=None):
    return ju.unlearn(trained(), DATA, ONE, method)


@cache
def statistics():
    reports = (ju.federated.client_statistics(trained(), DATA[DATA.clients == name]) for name in range(6))
    return ju.federated.aggregate(trained(), reports)


def accuracy(model, classes, data=HOLDOUT):
    rows = data[np.isin(data.y, classes)]
    return np.mean(model.predict(rows) == rows.y)


def assert_silent(model):
    """By the user's own module, in both modes."""
    assert model.pruned
    for mode in ("eval", "train"):
        module = model.to_nnx()
        getattr(module, mode)()
        for layer, values in module.maps(HOLDOUT.x[:16]).items():
            silent = np.flatnonzero(~np.asarray(values).any(axis=(0, 1, 2)))
            assert tuple(silent) == model.pruned.get(layer, ())
            assert not np.asarray(model.params[layer.split("/")[0]]["kernel"])[..., silent].any()
