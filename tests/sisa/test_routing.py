"""Models with a row of weights for each person."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxunlearn as ju
from tests.core.forms import Records
from tests.sisa.recipes import same, shuffled

USERS, ITEMS = 40, 12
_RNG = np.random.default_rng(0)
PAIRS = np.array([(item, user) for user in range(USERS - 1) for item in range(ITEMS)], np.int32)
RATINGS = (_RNG.normal(size=USERS)[PAIRS[:, 1]] + 0.3 * _RNG.normal(size=len(PAIRS))).astype(np.float32)
EVERYTHING = ju.Dataset(PAIRS, RATINGS, subjects=[f"u{user}" for user in PAIRS[:, 1]])
DATA, HOLDOUT = EVERYTHING[PAIRS[:, 0] < 8], EVERYTHING[PAIRS[:, 0] >= 8]
# The last one has no rows.
EVERYONE = np.stack([np.zeros(USERS, np.int32), np.arange(USERS, dtype=np.int32)], axis=1)
# Stored ensembles depend on these.
SHARDS_OF_NUMBERS = [3, 2, 1, 3, 0, 3, 1, 1, 1, 0, 3]


def _squared(outputs, y):
    return (outputs - y) ** 2


def _own(table, x):
    return table[x[:, 1].astype(np.int32)]


def means(data, seed, forward=_own, people=lambda x: x[:, 1]):
    """Each person's mean, from a start that depends on the seed."""
    table, users = 0.05 * np.random.default_rng(seed).normal(size=USERS), people(data.x).astype(int).ravel()
    table += np.bincount(users, data.y, USERS) / np.bincount(users, minlength=USERS).clip(1)
    return ju.Model.from_fn(forward, table.astype(np.float32), loss=_squared)


def _drawn(key):
    return ju.Model.from_fn(_own, 0.05 * jax.random.normal(key, (USERS,)), loss=_squared)


RECIPE = ju.Recipe(_drawn, optax.sgd(0.5), epochs=8, batch_size=8)


def fit(data, trainer=means, **options):
    return ju.sisa.fit(trainer, data, **{"shards": 4, "route": 1} | options)


def error(model):
    return np.mean((model.predict(HOLDOUT) - HOLDOUT.y) ** 2)


@pytest.mark.parametrize("trainer", [means, RECIPE])
def test_a_person_is_answered_by_the_shard_that_has_their_rows(trainer, tmp_path):
    ensemble = fit(DATA, trainer, checkpoints=tmp_path)
    shards = ensemble.placement(ju.Dataset(EVERYONE))[0]
    assert_array_equal(ensemble.placement(DATA)[0], shards[DATA.x[:, 1]])
    expected = np.asarray(ensemble.params)[shards, np.arange(USERS)]
    for model in (ensemble, ju.load(tmp_path, recipe=trainer)):
        assert_array_equal(model.predict(EVERYONE), expected)
        assert_array_equal(jax.jit(ju.Model.logits)(model, EVERYONE), expected)
    one = ju.train(RECIPE, DATA) if trainer is RECIPE else means(DATA, 0)
    assert error(ensemble) < 1.2 * error(one) < error(fit(DATA, trainer, route=None, aggregate="mean")) / 2


@settings(max_examples=8)
@given(st.lists(st.integers(0, USERS - 2), min_size=3, max_size=3, unique=True), st.booleans())
def test_a_forgotten_person_is_like_one_who_was_never_seen(users, by_recipe):
    options = {"trainer": RECIPE, "slices": 2} if by_recipe else {}
    gone, moved, other = users
    ensemble = fit(DATA, **options)
    result = ju.unlearn(ensemble, DATA, ju.Request.subjects([f"u{gone}"]))
    assert len(result.diagnostics["shards"]) == 1
    # A row that turns out to be someone else's goes to their shard.
    row = DATA.ids[DATA.x[:, 1] == moved][:1]
    result = ju.unlearn(result.model, result.data, ju.Request.corrections(row, x=[[0, other]]))
    fresh = fit(shuffled(result.data), **options)
    assert same(result.model, fresh)
    assert jax.tree.structure(result.model) == jax.tree.structure(ensemble)
    assert_array_equal(result.model.predict(EVERYONE), fresh.predict(EVERYONE))
    assert abs(result.model.predict(EVERYONE)[gone]) < 0.25


def test_a_request_reads_only_the_remaining_rows_of_its_shard_from_a_source():
    def trainer(data, seed):
        return means(data, seed, people=lambda x: np.asarray(x)[:, 1])

    data = ju.Dataset(source := Records(list(DATA.x)), DATA.y, ids=DATA.ids, subjects=DATA.subjects, threads=0)
    ensemble, request = fit(data, trainer), ju.Request.subjects(["u3"])
    shards, gone = ensemble.placement(DATA)[0], DATA.subjects == "u3"
    source.read.clear()
    result = ju.unlearn(ensemble, data, request)
    assert sorted(source.read) == np.flatnonzero((shards == shards[gone][0]) & ~gone).tolist()
    assert same(result.model, fit(DATA[~gone]))


def test_the_other_shards_answer_for_an_empty_one_and_a_classifier_is_routed():
    def classifier(data, seed):
        table = np.random.default_rng(seed).normal(size=(USERS, 3))
        np.add.at(table, (data.x[:, 1], data.y), 1)
        return ju.Model.from_fn(_own, table.astype(np.float32))

    data = ju.Dataset(DATA.x, DATA.x[:, 1] % 3)
    ensemble = fit(data, classifier)
    emptied = ju.unlearn(ensemble, data, ju.Request.rows(data.ids[ensemble.placement(data)[0] == 1])).model
    shards = ensemble.placement(ju.Dataset(EVERYONE))[0]
    each = np.stack([ensemble.member(shard).probabilities(EVERYONE) for shard in range(4)])
    expected = np.where(shards[:, None] == 1, each[[0, 2, 3]].mean(axis=0), each[shards, np.arange(USERS)])
    assert_allclose(np.exp(emptied.logits(EVERYONE)), expected, atol=1e-6)


def test_routes_are_even_the_same_under_jit_and_never_change_between_releases():
    ensemble = fit(DATA)
    numbers = np.array([*range(8), -1, 2**31, 2**40 + 3, *range(4096, 4096 * 4000, 4096)])
    x = np.stack([numbers, numbers], axis=1)
    shards = ensemble.placement(ju.Dataset(x))[0]
    assert shards[:11].tolist() == SHARDS_OF_NUMBERS
    assert np.abs(np.bincount(shards) - 1000).max() < 100
    assert_array_equal(jax.jit(ensemble.forward.route)(x), shards)


def test_the_person_may_be_a_named_column_or_one_of_several_arrays():
    expected, frame = fit(DATA).predict(DATA), pd.DataFrame(DATA.x.astype(float), columns=["item", "user"])
    assert_array_equal(fit(ju.Dataset(frame, DATA.y), route="user").predict(frame[["user", "item"]]), expected)
    for x, key in (({"item": DATA.x[:, 0], "user": DATA.x[:, 1]}, "user"), ((DATA.x[:, 0], DATA.x[:, 1:]), 1)):

        def trainer(data, seed, key=key):
            return means(data, seed, lambda table, rows: table[rows[key].ravel()], lambda rows: rows[key])

        data = ju.Dataset(x, DATA.y, subjects=DATA.subjects)
        assert_array_equal(fit(data, trainer, route=key).predict(x), expected)
        assert fit(data, trainer, route=None).route == key


def test_a_route_that_cannot_name_a_person_is_refused():
    for wrong in (2, -1, "user", True, 1.0, [1]):
        with pytest.raises(ju.InputError, match="route must name"):
            fit(DATA, route=wrong)
    for x in (DATA.x / 2, DATA.x + 2.0**24):
        with pytest.raises(ju.InputError, match="each person's number"):
            fit(ju.Dataset(x, DATA.y))
    with pytest.raises(ju.InputError, match="could mean"):
        fit(ju.Dataset(pd.DataFrame(DATA.x, columns=[1, 0]), DATA.y))
    with pytest.raises(ju.InputError, match="routes by column 1"):
        fit(DATA).predict(EVERYONE[:, :1])


class Embedding(nnx.Module):
    def __init__(self, key):
        self.users = nnx.Embed(USERS, 2, rngs=nnx.Rngs(key))

    def __call__(self, x):
        return self.users(x[:, 1]).sum(axis=1)


@pytest.mark.parametrize(
    "trainer",
    [
        RECIPE,
        ju.Recipe(lambda key: ju.Model.from_nnx(Embedding(key), loss=_squared), optax.sgd(1), epochs=1, batch_size=8),
        lambda data, seed: means(data, seed, lambda table, x: jax.nn.one_hot(x[:, 1], USERS) @ table),
        lambda data, seed: means(data, seed, lambda table, x: jax.vmap(lambda row: table[(row[1] + 1) % 30])(x)),
    ],
)
def test_the_mean_is_not_the_default_for_a_table_of_people(trainer):
    assert fit(DATA, trainer, route=None).route == 1


def test_a_route_that_was_found_is_like_one_that_was_named_and_one_in_doubt_is_refused():
    result = ju.unlearn(fit(DATA, route=None), DATA, ju.Request.subjects(["u3"]))
    assert same(result.model, fit(result.data))
    assert same(result.model, fit(shuffled(result.data), route=None))
    frame = pd.DataFrame(DATA.x, columns=["item", "user"])
    for subjects in (np.where(DATA.subjects == "u5", "u6", DATA.subjects), [*DATA.subjects[:-1], "someone else"]):
        with pytest.raises(ju.InputError, match=r"most rows, not all.*route='user'"):
            fit(ju.Dataset(frame, DATA.y, subjects=subjects), route=None)

    def two_tables(data, seed):
        return means(data, seed, lambda table, x: table[x[:, 0]] + table[x[:, 1]])

    with pytest.raises(ju.InputError, match="each of which may name"):
        fit(ju.Dataset(DATA.x[:, [1, 1]], DATA.y, subjects=DATA.subjects), two_tables, route=None)


def test_a_table_of_items_beside_a_number_for_each_person_is_no_table_of_people():
    def by_item(table, x):
        return table[x[:, 0]] + x.astype(np.float32) @ table[:2]

    assert fit(DATA, lambda data, seed: means(data, seed, by_item), route=None).route is None


def test_the_audit_takes_a_routed_ensemble_of_a_trainer():
    def ensembles(rows, seed):
        return fit(rows, seed=seed)

    request = ju.Request.subjects([f"u{user}" for user in range(10)])
    original, references = fit(DATA), ju.audit.references(ensembles, DATA, request, count=6)
    reports = [
        ju.audit.evaluate(original, each, DATA, request, holdout=HOLDOUT[HOLDOUT.x[:, 1] >= 10], references=references)
        for each in (ju.unlearn(original, DATA, request), original)
    ]
    assert [report.verdict for report in reports] == ["no_leak_detected", "leak"]
