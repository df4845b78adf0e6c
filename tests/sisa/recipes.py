"""A recipe with all that could break a replay: BatchNorm, dropout, augmentation and a schedule over the steps."""

import numpy as np
import optax

import jaxunlearn as ju
from tests.networks import bits, images, linen_mlp


def scheduled(steps):
    return optax.adam(optax.cosine_decay_schedule(0.02, steps))


RECIPE = ju.Recipe(linen_mlp, scheduled, epochs=4, batch_size=8)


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
