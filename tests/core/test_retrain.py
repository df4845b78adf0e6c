"""A trainer that does not train from scratch on the remaining rows is refused, or the guarantee rests on it."""

import dataclasses

import jax
import optax
import pytest

import jaxunlearn as ju
from tests.networks import bits, images, plain_mlp

X, Y = images(48)
DATA, REQUEST = ju.Dataset(X.reshape(48, 36), Y), ju.Request.rows(range(5))
RECIPE = ju.Recipe(plain_mlp, optax.adam(1e-2), epochs=2, batch_size=16)


@pytest.fixture(scope="module")
def old():
    return ju.train(RECIPE, DATA)


def starting(build, **changes):
    return dataclasses.replace(RECIPE, build=build, **changes)


def with_new_head(model, key):
    return model.replace(params=model.params | {"last": plain_mlp(key).params["last"]})


def around(body):
    """A small change to weights that are no leaves of the model."""

    def build(key):
        return ju.Model.from_fn(
            lambda own, x: body.apply(body.params, {}, x)[0] + x @ own, 0.01 * jax.random.normal(key, (36, 4))
        )

    return starting(build)


def pulling_to(old):
    pull = optax.stateless(lambda _, params: jax.tree.map(lambda a, b: (a - b) / 2, old.params, params))
    return dataclasses.replace(RECIPE, optimizer=pull)


def mixing_in(rows):
    bank = jax.numpy.asarray(rows, "float32")
    return dataclasses.replace(RECIPE, augment=lambda key, x: x + 0.1 * jax.random.choice(key, bank, (len(x),)))


CHEATS = {
    "old weights in the optimiser": (pulling_to, "closes over"),
    "old rows in the augmentation": (lambda old: mixing_in(DATA.x), "holds inputs"),
    "old weights in a closure": (around, "closes over"),
    "old weights": (lambda old: starting(lambda key: old), "starts from"),
    "old layer": (lambda old: starting(lambda key: with_new_head(old, key)), "starts from"),
    "old weights in a function": (lambda old: lambda rows, seed: ju.train(starting(lambda key: old), rows), "starts"),
    "old weights in shards": (
        lambda old: lambda rows, seed: ju.sisa.fit(starting(lambda key: old), rows, shards=2),
        "starts from",
    ),
    "old model": (lambda old: lambda rows, seed: old, "returned the weights"),
    "old model rewrapped": (
        lambda old: lambda rows, seed: plain_mlp(jax.random.key(0)).replace(params=old.params),
        "returned the weights",
    ),
    "old rows": (lambda old: lambda rows, seed: ju.train(RECIPE, DATA, seed=1), "ids 0, 1, 2, 3, 4"),
    "one old row": (lambda old: lambda rows, seed: ju.train(RECIPE, DATA[4:30]), "ids 4"),
    "old rows, linear": (lambda old: lambda rows, seed: ju.linear.fit(DATA), "48 rows"),
    "unlearning": (
        lambda old: lambda rows, seed: ju.unlearn(old, DATA, REQUEST, ju.deep.FirstOrder(), throw=False).model,
        "unlearned",
    ),
}


@pytest.mark.parametrize("name", CHEATS)
def test_what_can_be_seen_is_refused(name, old):
    trainer, message = CHEATS[name]
    with pytest.raises(ju.InputError, match=message):
        ju.unlearn(old, DATA, REQUEST, ju.Retrain(trainer(old)))


@pytest.mark.parametrize("fit", [ju.train, lambda recipe, rows: ju.sisa.fit(recipe, rows, shards=2)])
def test_no_default_trains_again_on_rows_that_the_recipe_holds(fit):
    model = fit(mixing_in(DATA.x[4:9]), DATA)
    with pytest.raises(ju.InputError, match="holds inputs"):
        ju.unlearn(model, DATA, REQUEST)
    # It may hold rows that are not recognised, such as scaled ones.
    guarantee = ju.unlearn(model, DATA, ju.Request.rows([20])).guarantee
    assert (guarantee.kind, guarantee.rests_on) == ("exact", "trainer")


def test_a_member_of_the_old_ensemble_is_no_fresh_start():
    ensemble = ju.sisa.fit(RECIPE, DATA, shards=2)
    with pytest.raises(ju.InputError, match="starts from"):
        ju.unlearn(ensemble, DATA, REQUEST, ju.Retrain(starting(lambda key: ensemble.member(1))))


def test_only_a_recipe_that_draws_its_weights_is_bitwise_outright(old):
    result = ju.unlearn(old, DATA, REQUEST, ju.Retrain(RECIPE))
    assert (str(result.guarantee), bits(result.model)) == ("exact (bitwise)", bits(ju.train(RECIPE, DATA[5:])))

    def shrunk(key):
        return old.replace(params=jax.tree.map(lambda a, b: a / 2 + b / 10, old.params, plain_mlp(key).params))

    frozen = optax.partition({"first": optax.set_to_zero(), "last": optax.sgd(0.1)}, {"first": "first", "last": "last"})
    for trainer in (
        lambda rows, seed: ju.train(RECIPE, rows[:30]),
        lambda rows, seed: old.replace(params=ju.train(RECIPE, rows).params),
        starting(shrunk),
        starting(lambda key: with_new_head(old, key), optimizer=frozen),
    ):
        guarantee = ju.unlearn(old, DATA, REQUEST, ju.Retrain(trainer)).guarantee
        assert (guarantee.kind, guarantee.rests_on) == ("exact", "trainer")
        assert "bitwise" not in str(guarantee)


def test_a_retrain_may_end_where_the_old_training_did():
    def fit(rows, seed=0):
        return ju.sisa.fit(RECIPE, rows, shards=2)

    data = ju.Dataset(DATA.x, Y, weights=[0] * 5 + [1] * 43)
    assert bits(ju.unlearn(fit(data), data, REQUEST, ju.Retrain(fit)).model) == bits(fit(data))


def test_other_weights_in_a_closure_rest_on_the_trainer(old):
    result = ju.unlearn(old, DATA, REQUEST, ju.Retrain(around(plain_mlp(jax.random.key(9)))))
    assert (result.guarantee.kind, result.guarantee.rests_on) == ("exact", "trainer")
