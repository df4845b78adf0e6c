"""Entries of lookup tables that only forget rows reached."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from sklearn.datasets import load_digits

import jaxunlearn as ju
from jaxunlearn.deep.lookups import private_tables
from tests.deep.conftest import DECAY, images
from tests.networks import attempt, plain_mlp

USERS, ITEMS = 40, 60
USER, IN_PLACE = ju.Request.subjects([7]), ju.deep.NegGradPlus()


class Recommender(nnx.Module):
    def __init__(self, key):
        rngs, start = nnx.Rngs(key), nnx.initializers.normal(0.1)
        self.users, self.items = (nnx.Embed(count, 16, embedding_init=start, rngs=rngs) for count in (USERS, ITEMS))
        self.head = nnx.Linear(16, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.users(x[:, 0]) * self.items(x[:, 1]))


RECIPE = ju.Recipe(lambda key: ju.Model.from_nnx(Recommender(key)), optax.adam(1e-2), epochs=20, batch_size=64)


@pytest.fixture(scope="module")
def ratings():
    rng = np.random.default_rng(0)
    tastes, traits = rng.normal(size=(USERS, 2)), rng.normal(size=(ITEMS, 2))
    pairs = rng.permutation(np.indices((USERS, ITEMS)).reshape(2, -1).T).astype(np.int32)
    liked = (tastes[pairs[:, 0]] * traits[pairs[:, 1]]).sum(axis=1) > 0
    rows = ju.Dataset(pairs, liked.astype(int), subjects=pairs[:, 0])
    return ju.train(RECIPE, rows[:1600]), rows[:1600], rows[1600:]


def embeddings(model):
    return np.asarray(model.params["users"]["embedding"])


def test_a_users_embedding_is_drawn_afresh_at_no_cost(ratings):
    model, data, validation = ratings
    result = ju.unlearn(model, data, USER, validation=validation)
    assert (result.status, result.diagnostics["redrawn"]) == ("ok", {"users/embedding": 16})
    others = validation[validation.subjects != 7]
    np.testing.assert_array_equal(result.model.logits(others), model.logits(others))
    # The new entry is the same whatever the old one was.
    flipped = jax.tree.map(np.array, model.params)
    flipped["users"]["embedding"][7] *= -1
    again = ju.unlearn(model.replace(params=flipped), data, USER, validation=validation)
    np.testing.assert_array_equal(embeddings(again.model), embeddings(result.model))


def test_with_no_validation_rows_the_entry_goes_and_nothing_is_confirmed(ratings):
    model, data, _ = ratings
    result = ju.unlearn(model, data, USER, IN_PLACE)
    assert result.status == "unchecked"
    assert np.flatnonzero((embeddings(result.model) != embeddings(model)).any(axis=1)).tolist() == [7]


def test_a_user_who_was_one_of_two_to_rate_an_item_is_not_confirmed(ratings):
    _, data, validation = ratings
    item = data.x[data.subjects == 7][0, 1]
    raters = np.flatnonzero((data.x[:, 1] == item) & (data.subjects != 7))
    data = data[np.delete(np.arange(len(data)), raters[1:])]
    result = ju.unlearn(ju.train(RECIPE, data), data, USER, IN_PLACE, validation=validation[validation.x[:, 1] != item])
    assert (result.status, result.diagnostics["redrawn"]) == ("unchecked", {"users/embedding": 16})
    assert "Few other rows" in result.diagnostics["note"]


def test_an_annotator_whose_labels_the_shared_weights_learnt_is_not_ok():
    pixels, digits = load_digits(return_X_y=True)
    theirs = (digits == 7) & (np.arange(len(digits)) < 1300)
    annotators = np.where(theirs, 7, np.arange(len(digits)) % 7).astype(np.int32)
    x = {"image": pixels.astype(np.float32) / 16, "annotator": annotators}
    rows = ju.Dataset(x, np.where(theirs, 1, digits), subjects=annotators)

    def build(key):
        params = {"dense": np.zeros((64, 10), np.float32), "own": np.zeros((8, 10), np.float32)}
        return ju.Model.from_fn(lambda w, x: x["image"] @ w["dense"] + 0.1 * w["own"][x["annotator"]], params)

    model = ju.train(ju.Recipe(build, optax.adam(1e-2), epochs=10, batch_size=32), rows[:1300])
    validation = rows[1300:][digits[1300:] != 7]
    result = attempt(model, rows[:1300], USER, IN_PLACE, validation=validation)
    assert (result.model.predict(rows[theirs]) == 1).mean() > 0.5
    assert result.status != "ok"
    default = attempt(model, rows[:1300], USER, validation=validation)
    assert (default.model.predict(rows[theirs]) == 1).mean() < 0.3


def test_a_fresh_entry_is_not_enough_if_other_weights_remember_the_rows():
    x, y = images(1600, noise=4.0)
    users = np.arange(1600, dtype=np.int32) % 20
    rows = ju.Dataset({"image": x, "user": users}, y, subjects=users)

    def build(key):
        deep = plain_mlp(key)
        params = {"deep": deep.params, "users": np.zeros((20, 4), np.float32)}
        return ju.Model.from_fn(lambda w, x: deep.apply(w["deep"], {}, x["image"])[0] + w["users"][x["user"]], params)

    model = ju.train(ju.Recipe(build, optax.adam(1e-2), epochs=40, batch_size=32), rows[:600])
    result = attempt(model, rows[:600], USER, IN_PLACE, validation=rows[600:])
    assert result.status != "ok"
    assert (result.diagnostics["redrawn"], result.diagnostics["steps"] > 0) == ({"users": 4}, True)


@pytest.mark.parametrize("method", [ju.deep.FirstOrder(0.1), ju.deep.SalUn(epochs=1, optimizer=DECAY)])
def test_no_method_writes_the_rows_back_into_the_entry(method, ratings):
    model, data, validation = ratings
    fresh = ju.unlearn(model, data, USER, validation=validation).model
    result = ju.unlearn(model, data, USER, method, validation=validation, throw=False)
    np.testing.assert_array_equal(embeddings(result.model)[7], embeddings(fresh)[7])
    assert not np.array_equal(embeddings(result.model)[7], embeddings(model)[7])


def test_an_entry_that_may_be_shared_or_may_not_change_is_kept_and_not_ok(ratings):
    model, data, validation = ratings
    part = ju.Dataset(data.x[:800], data.y[:800], subjects=data.subjects[:800], partial=True)
    for rows, layers in ((part, None), (data, "head")):
        method = ju.deep.Finetune(learning_rate=1e-6, layers=layers)
        result = ju.unlearn(model, rows, USER, method, validation=validation, throw=False)
        assert result.status != "ok"
        np.testing.assert_allclose(embeddings(result.model), embeddings(model), atol=1e-4)


LOOKUPS = {
    "index": lambda table, ids: table[ids],
    "take": lambda table, ids: jnp.take(table, ids, axis=0),
    "scaled": lambda table, ids: (3 * table.astype(jnp.bfloat16))[ids],
    "transposed": lambda table, ids: jnp.moveaxis(table.T[:, ids], 0, -1),
    "one-hot": lambda table, ids: jax.nn.one_hot(ids, len(table)) @ table,
    "vmap": lambda table, ids: jax.vmap(lambda row: table[row])(ids),
    "remat": jax.checkpoint(lambda table, ids: table[ids]),
    "scan": lambda table, ids: jax.lax.scan(lambda _, row: (_, table[row]), 0, ids.T)[1].swapaxes(0, 1),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_the_private_entries_are_those_that_only_forget_rows_name(name):
    rng = np.random.default_rng(len(name))
    params = {"hidden": rng.normal(size=(4, 3)), "table": rng.normal(size=(900, 4))}
    params = jax.tree.map(np.float32, params)
    model = ju.Model.from_fn(lambda w, x: jax.nn.relu(LOOKUPS[name](w["table"], x).sum(axis=1)) @ w["hidden"], params)
    # Reading more than one chunk takes a second program, and is the same for every kind of lookup.
    x = rng.integers(0, 900, (600 if name == "index" else 250, 3)).astype(np.int32)
    (table,) = private_tables(model, ju.Request.rows(range(30)).resolve(ju.Dataset(x, x[:, 0] % 3)))
    expected = np.isin(range(900), np.setdiff1d(x[:30], x[30:]))
    assert (table.leaf, expected.any()) == (1, True)
    np.testing.assert_array_equal(table.private, np.tile(expected[:, None], 4))


def test_a_dense_network_has_no_private_entries(network, mlp, data):
    for model in (network, mlp):
        assert private_tables(model, ju.Request.classes([0]).resolve(data)) == []
