"""A model is a pytree like any other, and what it claims belongs to its weights."""

import copy
import dataclasses

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import jaxunlearn as ju
from tests.networks import attempt, images, plain_mlp

RECIPE = ju.Recipe(plain_mlp, optax.adam(1e-2), epochs=2, batch_size=32)
DATA = ju.Dataset(*images(128))


class Claim:
    """Changes nothing, and says what it is told to."""

    needs = frozenset()

    def __init__(self, **claims):
        self.claims = claims

    def check(self, model, change):
        pass

    def apply(self, model, change, context):
        return ju.Outcome(model, **self.claims)


EXACT = Claim(guarantee=ju.Guarantee("exact", tolerance=0), status="ok")


@pytest.fixture(scope="module")
def model():
    return ju.train(RECIPE, DATA)


@pytest.fixture(scope="module")
def exact(model):
    return ju.unlearn(model, DATA, ju.Request.rows([0]), ju.Retrain(RECIPE))


def test_one_trace_serves_a_network_and_what_three_requests_make_of_it(model):
    traces = []

    @jax.jit
    def outputs(model):
        traces.append(None)
        return model.logits(DATA.x)

    models, data = [model], DATA
    for row, method in enumerate([ju.Retrain(RECIPE), None, Claim(status="utility_lost")]):
        result = attempt(models[-1], data, ju.Request.rows([row]), method)
        models, data = [*models, result.model], result.data
    for each in models:
        np.testing.assert_allclose(outputs(each), each.logits(DATA.x), atol=1e-5)
        jax.tree.map(np.subtract, model, each)
    assert len(traces) == 1


def test_a_request_that_names_the_columns_keeps_the_structure_but_a_revocation_does_not():
    data = ju.Dataset(pd.DataFrame({"a": [1.0, 2, 3], "b": [4.0, 5, 6]}), [0, 1, 0])
    model = ju.Model.from_fn(lambda params, x: x * params, np.ones(2, np.float32))
    named = ju.unlearn(model, data, ju.Request.rows([0]), EXACT).model
    assert jax.tree.structure(named) == jax.tree.structure(model)
    revoked = ju.unlearn(model, data, ju.Request.features(["a"]), EXACT).model
    outputs = jax.jit(lambda model: model.logits(data.x))
    assert [outputs(each)[0].tolist() for each in (model, revoked)] == [[1, 4], [0, 4]]


def test_columns_still_go_by_name_after_a_transformation():
    frame = pd.DataFrame({"a": [1.0], "b": [4.0]})
    model = ju.Model.from_fn(lambda params, x: x * params, np.ones(2, np.float32)).trained_on(ju.Dataset(frame))
    assert jax.jit(lambda model: model)(model).logits(frame[["b", "a"]]).tolist() == [[1, 4]]


def test_edited_weights_carry_no_guarantee_and_the_true_one_is_saved(model, exact, tmp_path):
    assert exact.model.guarantee.kind == "exact"
    for same in (jax.device_put(exact.model), jax.device_get(exact.model), copy.deepcopy(exact.model)):
        assert same.guarantee == exact.guarantee
    for edited in (jax.tree.map(lambda w: w * 0, exact.model), jax.tree.map(lambda _, w: w, exact.model, model)):
        assert edited.guarantee is None
        assert ju.unlearn(edited, exact.data, ju.Request.rows([1]), EXACT).guarantee.kind == "empirical"
    ju.save(exact.model, tmp_path)
    loaded = ju.load(tmp_path, recipe=RECIPE)
    assert loaded.guarantee == exact.guarantee
    assert jax.tree.structure(loaded) == jax.tree.structure(model)


def test_a_compiled_function_does_not_hand_one_models_past_to_another(model, exact):
    same = jax.jit(lambda model: model)
    assert same(exact.model).guarantee is None
    # With the past of the first, this would be refused as other data, or be called exact.
    assert ju.unlearn(same(model), DATA, ju.Request.rows([0]), EXACT).guarantee.kind == "empirical"


def test_jit_does_not_wash_a_failure_away(model):
    failed = attempt(model, DATA, ju.Request.rows([0]), Claim(status="target_not_reached"))
    through = jax.jit(lambda model: model)
    later = attempt(through(failed.model), failed.data, ju.Request.rows([1]), EXACT)
    assert later.status == "target_not_reached"
    assert attempt(through(model), DATA, ju.Request.rows([1]), EXACT).status == "ok"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Own(ju.Model):
    rows: object = dataclasses.field(default=None, metadata={"cache": True, "doc": "what it was fitted on"})


def own(key):
    plain = plain_mlp(key)
    return Own(params=plain.params, state={}, loss=plain.loss, forward=plain.forward, rows=DATA.x)


def test_an_own_kind_that_is_edited_before_its_first_request_claims_nothing():
    for fitted in (own(jax.random.key(0)).trained_on(DATA), ju.train(dataclasses.replace(RECIPE, build=own), DATA)):
        assert ju.unlearn(fitted, DATA, ju.Request.rows([0]), EXACT).guarantee.kind == "exact"
        edited = jax.tree.map(lambda weights: weights + 1, fitted)
        assert ju.unlearn(edited, DATA, ju.Request.rows([0]), EXACT).guarantee.kind == "empirical"


def test_a_cache_is_dropped_whatever_else_its_metadata_holds():
    assert copy.deepcopy(own(jax.random.key(0))).rows is None
