import dataclasses

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose

import jaxunlearn as ju
from tests.networks import bfloat_cnn, bits, equinox_mlp, images, plain_mlp
from tests.sisa.recipes import PEOPLE, RECIPE, afresh, drawn_request, fit, same, table

SGD = optax.sgd(0.1)
# Stored ensembles depend on these.
PLACES_OF_NUMBERS = [[1, 0, 3, 0, 1, 2, 1, 0], [0, 0, 1, 1, 0, 1, 0, 0]]
PLACES_OF_TEXT = [[3, 3, 3, 3, 0, 2, 2, 1], [0, 2, 2, 0, 2, 1, 2, 1]]


@pytest.fixture(scope="module")
def fitted():
    data = table()
    return fit(data), data


@settings(max_examples=8)
@given(st.data(), st.booleans())
def test_any_sequence_of_requests_gives_the_bits_of_a_fresh_fit(draws, people):
    data = table(subjects=PEOPLE if people else None)
    ensemble = fit(data)
    for _ in range(draws.draw(st.integers(1, 3))):
        request = drawn_request(data, draws.draw)
        touched = set(ensemble.placement(request.resolve(data).forget)[0].tolist())
        result = ju.unlearn(ensemble, data, request, seed=draws.draw(st.integers(0, 9)))
        assert set(result.diagnostics["shards"]) == touched
        for shard in range(4):
            assert (bits(result.model.member(shard)) == bits(ensemble.member(shard))) == (shard not in touched)
        ensemble, data = result.model, result.data
    assert (result.status, result.guarantee) == ("ok", ju.Guarantee("exact", tolerance=0))
    assert same(ensemble, afresh(data))


def test_every_row_is_trained_on_and_can_be_forgotten(fitted):
    ensemble, data = fitted
    shards, slices = ensemble.placement(data)
    for row in range(103):
        # Only the label changes, so the weights differ only if this row's own loss was used.
        relabelled = ju.unlearn(ensemble, data, ju.Request.corrections([row], y=[(data.y[row] + 1) % 4]))
        assert (relabelled.diagnostics["shards"], relabelled.diagnostics["stages"]) == ([shards[row]], 3 - slices[row])
        assert bits(relabelled.model.params) != bits(ensemble.params)


def test_the_last_row_of_a_shard_of_ten():
    data = table(10)
    result = ju.unlearn(fit(data, shards=1), data, ju.Request.rows([9]))
    assert same(result.model, afresh(result.data, shards=1))
    assert not same(result.model, fit(data, shards=1))


def test_convolutions_in_bfloat16_with_augmentation_and_row_weights():
    recipe = ju.Recipe(bfloat_cnn, SGD, epochs=2, batch_size=8, augment=ju.training.CropAndFlip(1))
    x, y = images(60)
    weights, ids = np.arange(60) % 4, np.array([f"row {row}" for row in range(60)])
    data = ju.Dataset(x, y, ids=ids, weights=weights)
    ensemble = ju.sisa.fit(recipe, data, shards=2, slices=2)
    result = ju.unlearn(ensemble, data, ju.Request.rows(["row 7"]))
    kept = (ids != "row 7") & (weights > 0)
    fresh = ju.Dataset(x[kept], y[kept], ids=ids[kept], weights=weights[kept])
    assert same(result.model, ju.sisa.fit(recipe, fresh, shards=2, slices=2))
    assert bits(result.model.state) != bits(ensemble.state)
    assert result.model.params["conv"]["kernel"].shape[0] == 2
    assert np.isfinite(result.model.probabilities(x)).all()


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_an_equinox_network_is_replayed_and_its_members_come_back(mode):
    recipe, data = ju.Recipe(lambda key: equinox_mlp(key, mode), SGD, epochs=2, batch_size=8), ju.Dataset(*images(40))
    result = ju.unlearn(ju.sisa.fit(recipe, data, shards=2), data, ju.Request.rows([7]))
    assert same(result.model, ju.sisa.fit(recipe, result.data, shards=2))
    module, state = result.model.member(1).to_equinox()
    assert_allclose(module(data.x[0], state, key=None)[0], result.model.member(1).logits(data)[0], atol=1e-5)
    with pytest.raises(ju.UnsupportedError, match=r"member\(shard\)\.to_equinox"):
        result.model.to_equinox()


@pytest.mark.parametrize("labelled", [True, False])
def test_several_inputs_and_outputs_with_several_targets_or_none(labelled, tmp_path):
    def forward(weights, x):
        return {"sum": x[0] @ weights + x[1], "gap": x[0] @ weights - x[1]}

    def loss(outputs, y):
        return sum((outputs[name] - (0 if y is None else y[name])) ** 2 for name in outputs)

    def build(key):
        return ju.Model.from_fn(forward, jax.random.normal(key, (3,)), loss=loss)

    rng = np.random.default_rng(0)
    x, truth = (rng.normal(size=(60, 3)), rng.normal(size=60)), np.array([1, 2, 3]) * labelled
    data, recipe = ju.Dataset(x, forward(truth, x) if labelled else None), ju.Recipe(build, SGD, epochs=9, batch_size=8)
    ju.sisa.fit(recipe, data, shards=2, checkpoints=tmp_path)
    result = ju.unlearn(ju.load(tmp_path, recipe=recipe), data, ju.Request.rows([7]))
    assert same(result.model, ju.sisa.fit(recipe, result.data, shards=2))
    assert_allclose(result.model.predict(x)["gap"], forward(truth, x)["gap"], atol=0.05)


def test_requests_keep_the_structure_and_one_trace_even_if_a_shard_empties(fitted):
    (ensemble, data), traces = fitted, []

    @jax.jit
    def inside(model):
        traces.append(model.shards)
        with pytest.raises(ju.UnsupportedError, match="empty"):
            _ = model.active
        return model, model.logits(data.x), model.member(2).logits(data.x)

    emptied = ju.unlearn(ensemble, data, ju.Request.rows(data.ids[ensemble.placement(data)[0] == 1])).model
    assert not jax.tree.map(np.subtract, emptied, ensemble).params[0].any()
    for model in (ensemble, emptied):
        after, logits, own = inside(model)
        assert (after.shards, after.active, after.guarantee) == (4, model.active, None)
        assert_allclose([logits, after.logits(data)], [model.logits(data)] * 2, atol=1e-5)
        assert_allclose([own, after.member(2).logits(data)], [model.member(2).logits(data)] * 2, atol=1e-5)
    assert traces == [4]
    for use in (
        ju.sisa.commit,
        lambda model: model.slices,
        lambda model: ju.unlearn(model, data, ju.Request.rows([0])),
    ):
        with pytest.raises(ju.UnsupportedError, match="came out of one"):
            use(after)


def test_a_changed_row_count_compiles_nothing(fitted):
    (ensemble, data), compiled = fitted, []
    ju.unlearn(ensemble, data, ju.Request.rows([0]))

    def listen(event, seconds, **details):
        compiled.extend([details] if event.endswith("jaxpr_to_mlir_module_duration") else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        steps = {ju.unlearn(ensemble, data, ju.Request.rows(range(n))).diagnostics["steps"] for n in (30, 60, 95)}
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(steps) == 3
    assert not compiled


def test_one_person_costs_one_shard_and_late_ones_one_stage():
    data = table(subjects=PEOPLE)
    ensemble, late = fit(data, late=["p1", "p2"]), data[np.isin(PEOPLE, ["p1", "p2"])]
    assert set(ensemble.placement(late)[1]) == {2} != set(fit(data).placement(late)[1])
    result = ju.unlearn(ensemble, data, ju.Request.subjects(["p1"]))
    assert (len(result.diagnostics["shards"]), result.diagnostics["stages"]) == (1, 1)
    assert same(result.model, afresh(result.data, late=["p1", "p2"]))
    assert len(result.model.lineage.layout.late) == 1
    with pytest.raises(ju.InputError, match="late must name subjects"):
        fit(data, late=[1])


def test_places_are_even_and_never_change_between_releases(fitted):
    ensemble, many = fitted[0], ju.Dataset(np.zeros((12_000, 36)), ids=2**62 + 4096 * np.arange(12_000))
    shards, slices = ensemble.placement(many)
    assert np.abs(np.bincount(3 * shards + slices) - 1000).max() < 120
    assert [part.tolist() for part in ensemble.placement(table(8))] == PLACES_OF_NUMBERS
    assert [part.tolist() for part in ensemble.placement(table(8, ids=list("abcdefgh")))] == PLACES_OF_TEXT


def test_the_same_rows_under_other_ids_or_other_weights_are_refused(fitted):
    ensemble, data = fitted
    with pytest.raises(ju.InputError, match="these ids and subjects"):
        ju.unlearn(ensemble, ju.Dataset(data.x[::-1], data.y[::-1]), ju.Request.rows([0]))
    names = [fit(table(weights=np.full(103, weight))).lineage.identity for weight in (1, 2)]
    assert ensemble.lineage.identity == names[0] != names[1]


@pytest.mark.parametrize("aggregate", ["probability", "vote"])
def test_an_emptied_shard_leaves_the_vote(aggregate):
    data = table()
    ensemble = fit(data, aggregate=aggregate)
    result = ju.unlearn(ensemble, data, ju.Request.rows(data.ids[ensemble.placement(data)[0] == 1]))
    assert result.model.active == (0, 2, 3)
    assert same(result.model, afresh(result.data))
    each = np.stack([ensemble.member(shard).probabilities(data) for shard in (0, 2, 3)])
    expected = (each if aggregate == "probability" else np.eye(4)[each.argmax(axis=-1)]).mean(axis=0)
    assert_allclose([result.model.probabilities(data), np.exp(result.model.logits(data))], [expected] * 2, atol=1e-6)
    assert (result.model.predict(data) == expected.argmax(axis=1)).all()


def test_regression_takes_the_mean():
    def build(key):
        return ju.Model.from_fn(
            lambda w, x: x @ w, jax.random.normal(key, (3,)), loss=lambda outputs, y: (outputs - y) ** 2
        )

    x = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    data, recipe = ju.Dataset(x, x @ [1, 2, 3]), ju.Recipe(build, SGD, epochs=10, batch_size=8)
    ensemble = ju.sisa.fit(recipe, data, shards=3, slices=2)
    assert_allclose(ensemble.predict(x), x @ np.mean(ensemble.params, axis=0), atol=1e-5)
    assert_allclose(ensemble.predict(x), data.y, atol=0.01)
    with pytest.raises(ju.InputError, match='must be "mean"'):
        ju.sisa.fit(recipe, data, shards=3, aggregate="vote")


def test_members_with_one_logit():
    x = np.random.default_rng(0).normal(size=(90, 3)).astype(np.float32)
    data = ju.Dataset(x, (x[:, 0] > x[:, 1]).astype(int))
    recipe = ju.Recipe(lambda key: ju.nets.mlp([3, 1], key=key), optax.adam(0.1), epochs=8, batch_size=8)
    for aggregate in ("probability", "vote"):
        ensemble = ju.sisa.fit(recipe, data, shards=3, aggregate=aggregate)
        logits = np.stack([ensemble.member(shard).logits(x)[:, 0] for shard in range(3)])
        expected = (1 / (1 + np.exp(-logits)) if aggregate == "probability" else logits > 0).mean(axis=0)
        assert_allclose(ensemble.probabilities(x)[:, 1], expected, atol=1e-6)
        assert (ensemble.predict(x) == data.y).mean() > 0.9


def test_the_audit_takes_an_ensemble():
    data, holdout = ju.Dataset(*images(400, noise=4.0)), ju.Dataset(*images(600, seed=1, noise=4.0))
    recipe, request = ju.Recipe(plain_mlp, optax.adam(1e-2), epochs=40, batch_size=100), ju.Request.rows(range(100))

    def trainer(rows, seed):
        return ju.sisa.fit(recipe, rows, shards=2, seed=seed)

    original, references = trainer(data, 0), ju.audit.references(trainer, data, request, count=6)
    verdicts = [
        ju.audit.evaluate(original, each, data, request, holdout=holdout, references=references).verdict
        for each in (ju.unlearn(original, data, request), original)
    ]
    assert verdicts == ["no_leak_detected", "leak"]


def test_what_cannot_be_served_names_what_can(fitted):
    (ensemble, data), request = fitted, ju.Request.rows([0])
    with pytest.raises(ju.UnsupportedError, match=r"ju\.sisa\.Replay"):
        ju.unlearn(ensemble, data, request, ju.deep.Finetune())
    with pytest.raises(ju.UnsupportedError, match=r"ju\.deep\.Finetune"):
        ju.unlearn(ensemble.member(0), data, request, ju.sisa.Replay())
    with pytest.raises(ju.UnsupportedError, match="all the training rows"):
        ju.unlearn(ensemble, table(partial=True), request)
    for wrong in ({"shards": 0}, {"slices": 10**6}, {"aggregate": "median"}, {"mesh": 4}):
        with pytest.raises(ju.InputError, match=next(iter(wrong))):
            ju.sisa.fit(RECIPE, data, **{"shards": 2} | wrong)


def test_edited_weights_are_refused_and_copied_ones_are_not(fitted):
    (ensemble, data), request = fitted, ju.Request.rows([0])
    with pytest.raises(ju.InputError, match="changed after training"):
        ju.unlearn(jax.tree.map(lambda leaf: 2 * leaf, ensemble), data, request)
    assert ju.unlearn(jax.tree.map(np.array, ensemble), data, request).status == "ok"


def test_initial_weights_from_elsewhere_are_refused_or_qualify_the_guarantee(fitted):
    ensemble, data = fitted
    request, trained = ju.Request.rows([0]), ju.train(RECIPE, data)
    warm = dataclasses.replace(RECIPE, build=lambda key: trained)
    with pytest.raises(ju.InputError, match="trained on these rows"):
        ju.sisa.fit(warm, data, shards=4, slices=3)
    # Of other rows, it cannot be told whether the weights saw some.
    some = data[:100]
    assert ju.unlearn(ju.sisa.fit(warm, some, shards=4, slices=3), some, request).guarantee.rests_on == "trainer"
    assert ju.unlearn(ensemble, data, request).guarantee.rests_on is None
