"""Small networks as a user would write them, and data that they can learn."""

from functools import partial

import equinox as eqx
import jax
import numpy as np
from flax import linen, nnx

import jaxunlearn as ju

# For tests that read the status themselves.
attempt = partial(ju.unlearn, throw=False)


class Cnn(nnx.Module):
    def __init__(self, key, dtype=np.float32, dropout=0.1):
        rngs = nnx.Rngs(key)
        self.conv = nnx.Conv(1, 8, (3, 3), strides=2, dtype=dtype, param_dtype=dtype, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.9, dtype=dtype, param_dtype=dtype, rngs=rngs)
        self.hidden = nnx.Linear(72, 32, dtype=dtype, param_dtype=dtype, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(32, 4, dtype=dtype, param_dtype=dtype, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.norm(self.conv(x))).reshape(len(x), -1)
        return self.head(self.dropout(nnx.relu(self.hidden(x))))


class LinenMlp(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train)(linen.Dense(32)(x.reshape(len(x), -1)))
        return linen.Dense(4)(linen.Dropout(0.1, deterministic=not train)(linen.relu(x)))


class EquinoxMlp(eqx.Module):
    hidden: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self, key, mode="batch"):
        first, last = jax.random.split(key)
        self.hidden, self.head = eqx.nn.Linear(36, 32, key=first), eqx.nn.Linear(32, 4, key=last)
        self.norm, self.dropout = eqx.nn.BatchNorm(32, "rows", momentum=0.9, mode=mode), eqx.nn.Dropout(0.1)

    def __call__(self, x, state, *, key):
        x, state = self.norm(self.hidden(x.ravel()), state)
        return self.head(self.dropout(jax.nn.relu(x), key=key)), state


def equinox_mlp(key, mode="batch"):
    return ju.Model.from_equinox(*eqx.nn.make_with_state(EquinoxMlp)(key, mode))


def normalised_mlp(params, state, x, *, key, train):
    hidden = x.reshape(len(x), -1) @ params["first"]["w"] + params["first"]["b"]
    now = {"mean": hidden.mean(axis=0), "variance": hidden.var(axis=0)} if train else state
    hidden = jax.nn.relu((hidden - now["mean"]) * jax.lax.rsqrt(now["variance"] + 1e-5))
    if train:
        hidden = hidden * jax.random.bernoulli(key, 0.9, hidden.shape) / 0.9
        state = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, state, now)
    return hidden @ params["last"]["w"] + params["last"]["b"], state


def stateful_mlp(key):
    params = plain_mlp(key).params
    zeros = jax.numpy.zeros_like(params["first"]["b"])
    return ju.Model.from_fn(normalised_mlp, params, state={"mean": zeros, "variance": zeros + 1})


def cnn(key):
    return ju.Model.from_nnx(Cnn(key))


def bfloat_cnn(key):
    return ju.Model.from_nnx(Cnn(key, jax.numpy.bfloat16))


def linen_mlp(key):
    return ju.Model.from_linen(LinenMlp(), LinenMlp().init(key, np.zeros((1, 6, 6, 1), np.float32), train=False))


def _mlp(params, x):
    hidden = jax.nn.relu(x.reshape(len(x), -1) @ params["first"]["w"] + params["first"]["b"])
    return hidden @ params["last"]["w"] + params["last"]["b"]


def plain_mlp(key, width=64):
    first, last = jax.random.split(key)
    params = {
        "first": {"w": jax.random.normal(first, (36, width)) / 6, "b": np.zeros(width, np.float32)},
        "last": {"w": jax.random.normal(last, (width, 4)) / 8, "b": np.zeros(4, np.float32)},
    }
    return ju.Model.from_fn(_mlp, params)


def images(count, seed=0, noise=1.0):
    """Four classes of 6×6 images, each a fixed pattern plus noise."""
    patterns = np.random.default_rng(99).normal(size=(4, 6, 6, 1))
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 4, count)
    return (patterns[y] + noise * rng.normal(size=(count, 6, 6, 1))).astype(np.float32), y


def bits(tree):
    def raw(leaf):
        is_key = jax.dtypes.issubdtype(jax.numpy.result_type(leaf), jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()

    return [raw(leaf) for leaf in jax.tree.leaves(tree)]
