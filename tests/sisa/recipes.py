"""A recipe with all that could break a replay: running statistics, dropout and a schedule over the steps."""

import jax
import numpy as np
import optax
from hypothesis import strategies as st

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


def hidden(first, x):
    return jax.numpy.tanh(x @ first)


def two_layers(weights, x):
    return hidden(weights[0], x) @ weights[1]


def _two_layers(key):
    first, second = jax.random.split(key)
    return ju.Model.from_fn(two_layers, (jax.random.normal(first, (36, 6)) / 6, jax.random.normal(second, (6, 4))))


# With a hidden layer, for a joint head.
JOINT = ju.Recipe(_two_layers, scheduled, epochs=2, batch_size=8)
PEOPLE = np.array([f"p{row % 40}" for row in range(103)])


def table(count=103, **columns):
    x, y = images(count)
    return ju.Dataset(x.reshape(count, 36), y, **columns)


def fit(data, **options):
    return ju.sisa.fit(RECIPE, data, **{"shards": 4, "slices": 3} | options)


def shuffled(data):
    """New arrays, in another order, so that a fit on them shares nothing with the views of a request."""
    order = np.random.default_rng(0).permutation(len(data))
    columns = {name: getattr(data, name) for name in ("ids", "subjects", "weights")}
    columns = {name: None if column is None else column[order] for name, column in columns.items()}
    return ju.Dataset(np.asarray(data.x)[order], data.y[order], **columns)


def afresh(data, **options):
    return fit(shuffled(data), **options)


def drawn_request(data, draw):
    ids = draw(st.lists(st.sampled_from(data.ids.tolist()), min_size=1, max_size=4, unique=True))
    rows = data[np.isin(data.ids, ids)]
    requests = [
        ju.Request.rows(ids),
        ju.Request.corrections(rows.ids, y=(rows.y + 1) % 4),
        ju.Request.corrections(rows.ids, x=rows.x + 1),
        ju.Request.features([draw(st.sampled_from(sorted(set(range(36)) - set(data.revoked))))]),
    ]
    requests += [ju.Request.classes(rows.y[:1])] if len(set(data.y)) > 2 else []
    requests += [] if data.subjects is None else [ju.Request.subjects(rows.subjects)]
    return draw(st.sampled_from([*requests, ju.Request.combine([requests[0], requests[3]])]))


def same(first, second):
    return bits(first) == bits(second) and first.active == second.active
