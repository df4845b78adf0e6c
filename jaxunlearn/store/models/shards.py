"""The recipe of a store's shards, and the ids that place its rows. Stored models of every format depend on both."""

import hashlib
from functools import cache
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from jaxunlearn.core.data.hashing import mix
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.ranks import turns
from jaxunlearn.nets.building import build
from jaxunlearn.tables.arrow import pc, to_numpy
from jaxunlearn.training.recipe import Recipe


@cache
def shard_recipe(kind: type[nnx.Module], inputs: int, classes: int, epochs: int) -> Recipe:
    def network(key: jax.Array) -> Model:
        return build(kind, inputs, classes, key=key, dtype=np.float32)

    return Recipe(network, _optimizer, epochs=epochs, batch_size=64)


def _optimizer(steps: int) -> optax.GradientTransformation:
    return optax.adamw(optax.cosine_decay_schedule(5e-3, steps), weight_decay=0.1)


def key_hashes(keys: Any) -> np.ndarray:
    coded = pc.dictionary_encode(keys)
    digests = b"".join(hashlib.blake2b(key.encode(), digest_size=8).digest() for key in coded.dictionary.to_pylist())
    return np.frombuffer(digests, "<u8")[to_numpy(coded.indices, np.int32)]


def made_distinct(hashes: np.ndarray) -> np.ndarray:
    """Equal rows are told apart by their count so far, so it does not matter which of them is erased."""
    order, counts = turns(hashes)
    repeats = np.empty(len(hashes), np.uint64)
    repeats[order] = counts
    return mix(mix(hashes) + repeats)
