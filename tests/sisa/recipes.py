"""A recipe with all that could break a replay: running statistics, dropout and a schedule over the steps."""

import jax
import numpy as np
import optax

import jaxunlearn as ju
from tests.networks import bits, images


def scheduled(steps):
    return optax.adam(optax.cosine_decay_schedule(0.02, steps))


def _centred(weights, mean, x, *, key, train):
    x = x.reshape(len(x), -1)
    if not train:
        return (x - mean) @ weights, mean
    return (x - x.mean(axis=0)) * jax.random.bernoulli(key, 0.9, x.shape) @ weights, 0.9 * mean + 0.1 * x.mean(axis=0)


def centred(key):
    """Of two arrays, since each takes time to trace and to save."""
    return ju.Model.from_fn(_centred, jax.random.normal(key, (36, 4)) / 6, state=np.zeros(36, np.float32))


RECIPE = ju.Recipe(centred, scheduled, epochs=4, batch_size=8)


def table(count=103, **columns):
    x, y = images(count)
    return ju.Dataset(x.reshape(count, 36), y, **columns)


def fit(data, **options):
    return ju.sisa.fit(RECIPE, data, **{"shards": 4, "slices": 3} | options)


def afresh(data, **options):
    """A fit on new arrays, in another order, so that it shares nothing with the views of a request."""
    order = np.random.default_rng(0).permutation(len(data))
    columns = {name: getattr(data, name) for name in ("ids", "subjects", "weights")}
    columns = {name: None if column is None else column[order] for name, column in columns.items()}
    return fit(ju.Dataset(np.asarray(data.x)[order], data.y[order], **columns), **options)


def same(first, second):
    return bits(first) == bits(second) and first.active == second.active
