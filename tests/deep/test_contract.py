"""What every deep method must do."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from sklearn.metrics import roc_auc_score

import jaxunlearn as ju
from tests.deep.conftest import ADAM, DECAY, images
from tests.networks import attempt, bits, plain_mlp

METHODS = [getattr(ju.deep, name)() for name in ju.deep.__all__]
VARIANTS = [*(ju.deep.PerturbRepair(preset) for preset in ("ct", "cf-k", "eu-k")), ju.deep.SecondOrder(solver="lissa")]
FIXED = [
    ju.deep.Dampening(alpha=2.0),
    ju.deep.Finetune(epochs=1, optimizer=DECAY),
    ju.deep.FirstOrder(1e-3),
    ju.deep.FisherNoise(alpha=1e-7),
    ju.deep.GradientAscent(epochs=1, optimizer=DECAY),
    ju.deep.NegGradPlus(epochs=1, optimizer=DECAY),
    ju.deep.PerturbRepair(epochs=1, optimizer=DECAY),
    ju.deep.Restart(epochs=1, optimizer=DECAY),
    ju.deep.SalUn(epochs=1, optimizer=DECAY),
    ju.deep.Scrub(epochs=1, optimizer=DECAY),
    ju.deep.SecondOrder(damping=1.0, steps=5),
    ju.deep.SvdProjection(alpha_forget=3.0),
]
CORRECTING = (ju.deep.Finetune, ju.deep.FirstOrder, ju.deep.PerturbRepair, ju.deep.Restart, ju.deep.SecondOrder)
# These work on the old weights. test_restart.py has the same questions for the one that does not.
IN_PLACE = [method for method in METHODS if not isinstance(method, ju.deep.Restart)]
# These only call the model, and the MLP's programs serve other tests too. test_losses.py has the modes that they use.
BLIND_TO_LAYERS = (ju.deep.FirstOrder, ju.deep.GradientAscent, ju.deep.SalUn, ju.deep.Scrub, ju.deep.SecondOrder)
CLASS = ju.Request.classes([0])
SGD = optax.sgd(0.1)


def name(method):
    return "-".join(
        [type(method).__name__, *(getattr(method, key) for key in ("preset", "solver") if hasattr(method, key))]
    )


def accuracies(model, holdout):
    x, y = holdout
    correct = model.predict(x) == y
    return correct[y == 0].mean(), correct[y != 0].mean()


def test_the_fixed_recipes_cover_every_method():
    assert list(map(type, FIXED)) == list(map(type, METHODS))


@pytest.mark.parametrize("method", IN_PLACE + VARIANTS, ids=name)
def test_a_class_is_forgotten_at_the_defaults(method, network, mlp, data, validation, holdout):
    network = mlp if isinstance(method, BLIND_TO_LAYERS) else network
    before = bits(network)
    result = attempt(network, data, CLASS, method, validation=validation)
    forgotten, others = accuracies(result.model, holdout)
    assert others >= accuracies(network, holdout)[1] - 0.02
    assert forgotten <= (0.01 if result.status == "ok" else 0.05)
    assert result.guarantee.kind == "empirical"
    assert bits(network) == before


@pytest.fixture(scope="module")
def memorising():
    """On noisier images, which the network can only memorise."""
    data, validation, holdout = (ju.Dataset(*images(count, seed, 4.0)) for seed, count in enumerate((600, 1000, 4000)))
    return ju.train(ju.Recipe(plain_mlp, ADAM, epochs=40, batch_size=32), data), data, validation, holdout


@pytest.mark.parametrize("method", IN_PLACE, ids=name)
def test_rows_pass_only_if_they_look_unseen_and_are_never_ok(method, memorising):
    model, data, validation, holdout = memorising
    method = dataclasses.replace(method, max_steps=300)
    result = attempt(model, data, ju.Request.rows(range(120)), method, validation=validation)

    def exposure(model):
        losses = [ju.audit.per_sample_loss(model, rows) for rows in (data[:120], holdout)]
        return roc_auc_score(np.repeat([1, 0], [120, 4000]), -np.concatenate(losses))

    assert exposure(model) > 0.6
    assert result.status == "target_not_reached" or (result.status == "unchecked" and exposure(result.model) < 0.56)
    before, after = ((each.predict(holdout.x) == holdout.y).mean() for each in (model, result.model))
    assert after > before - 0.05


@pytest.mark.parametrize("method", IN_PLACE, ids=name)
def test_rows_with_nothing_to_compare_them_with_are_never_ok_and_give_the_same_bits_twice(method, mlp, data):
    method = dataclasses.replace(method, max_steps=40)
    result, again = (attempt(mlp, data, ju.Request.rows(range(30)), method) for _ in range(2))
    assert bits(again.model) == bits(result.model)
    assert result.status in ("unchecked", "target_not_reached")
    assert result.status != "unchecked" or bits(result.model) != bits(mlp)


@pytest.mark.parametrize("method", FIXED, ids=name)
def test_a_fixed_recipe_keeps_bfloat16_and_the_layers_left_out(method, mlp, data):
    model = mlp.replace(params=optax.tree.cast(mlp.params, jax.numpy.bfloat16))
    result = attempt(model, data, CLASS, dataclasses.replace(method, layers=["first/w", "last/w*"]))
    assert [leaf.dtype for leaf in jax.tree.leaves(result.model)] == [leaf.dtype for leaf in jax.tree.leaves(model)]
    assert np.isfinite(result.diagnostics["accuracy_drop"])
    new, old = result.model.params, model.params
    assert bits([new["first"]["b"], new["last"]["b"]]) == bits([old["first"]["b"], old["last"]["b"]])
    assert bits(new["first"]) != bits(old["first"])


@pytest.fixture(scope="module")
def poisoned():
    x, y = images(400)
    data = ju.Dataset(x, np.where(np.arange(400) < 120, 3 - y, y))
    return ju.train(ju.Recipe(plain_mlp, SGD, epochs=60, batch_size=32), data), data, y


@pytest.mark.parametrize("method", METHODS, ids=name)
def test_corrections_and_features_are_served_or_refused(method, poisoned):
    (model, data, y), (x_new, y_new) = poisoned, images(1000, seed=1)
    repair, revoke = ju.Request.corrections(range(120), y=y[:120]), ju.Request.features([0, 1])
    if not isinstance(method, CORRECTING):
        for request in (repair, revoke):
            with pytest.raises(ju.UnsupportedError, match=r"ju\.deep\.Finetune"):
                attempt(model, data, request, method)
        return
    repaired = attempt(model, data, repair, method, validation=ju.Dataset(x_new[:500], y_new[:500])).model
    assert (repaired.predict(x_new) == y_new)[500:].mean() > (model.predict(x_new) == y_new)[500:].mean() + 0.05
    result = attempt(model, data, revoke, dataclasses.replace(method, max_steps=5))
    assert result.status != "ok"
    np.testing.assert_array_equal(result.model.logits(data.x), result.model.logits(result.data.x))


@pytest.fixture(scope="module")
def linear(data):
    return ju.linear.fit(data, cache=False)


@pytest.mark.parametrize("method", IN_PLACE, ids=name)
def test_what_cannot_be_served_is_named(method, linear, network, data):
    with pytest.raises(ju.UnsupportedError, match=r"ju\.linear\.Newton"):
        attempt(linear, data, CLASS, method)
    with pytest.raises(ju.UnsupportedError, match="retain rows"):
        attempt(network, ju.Dataset(data.x[:5], data.y[:5], partial=True), ju.Request.rows(range(5)), method)
    with pytest.raises(ju.InputError, match=r"'classifier'.*'conv/weight'.*'head/weight'"):
        attempt(network, data, CLASS, dataclasses.replace(method, layers="classifier"))
    with pytest.raises(ju.InputError, match="max_drop"):
        dataclasses.replace(method, max_drop=2)


def test_the_default_depends_on_the_request(mlp, data, validation, holdout):
    first = attempt(mlp, data, CLASS, validation=validation)
    assert (first.status, accuracies(first.model, holdout)[0] <= 0.01) == ("ok", True)
    # The validation rows still hold the class that is gone, which must not count as lost utility.
    second = attempt(first.model, first.data, ju.Request.classes([1]), validation=validation)
    assert second.status == "ok"
    assert np.isin(second.model.predict(holdout[0]), [0, 1]).mean() < 0.01
    corrected = attempt(mlp, data, ju.Request.corrections([0], y=[(data.y[0] + 1) % 4]))
    assert type(corrected.method) is ju.deep.Finetune is not type(first.method)


def test_a_regression_model_is_judged_by_its_loss():
    x, y = images(900)
    y = np.eye(4, dtype=np.float32)[y]
    data, validation = ju.Dataset(x[:300], y[:300]), ju.Dataset(x[300:], y[300:])

    def build(key):
        return plain_mlp(key).replace(loss=lambda outputs, y: ((outputs - y) ** 2).mean(axis=1))

    model = ju.train(ju.Recipe(build, optax.adam(3e-3), epochs=100, batch_size=32), data)
    result = attempt(model, data, ju.Request.rows(range(30)), validation=validation)
    before, after = (ju.audit.per_sample_loss(each, validation).mean() for each in (model, result.model))
    assert result.diagnostics["loss_increase"] == pytest.approx(after / before - 1, abs=1e-4)
    assert after < 1.1 * before
    assert (
        ju.audit.per_sample_loss(result.model, data[:30]).mean() > 2 * ju.audit.per_sample_loss(model, data[:30]).mean()
    )
    with pytest.raises(ju.UnsupportedError, match="integer labels"):
        attempt(model, data, ju.Request.rows([0]), ju.deep.Scrub())


@pytest.mark.parametrize("labelled", [True, False], ids=["two targets", "none"])
def test_several_inputs_with_any_targets(labelled):
    x = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    y = {"sum": x.sum(axis=1), "first": x[:, 0]} if labelled else None
    rows = ju.Dataset((x[:, :2], x[:, 2:]), y)

    def loss(outputs, y):
        return (
            ((outputs[0][:, 0] - y["sum"]) ** 2 + (outputs[1][:, 0] - y["first"]) ** 2) if y else outputs[0][:, 0] ** 2
        )

    model = ju.Model.from_fn(lambda w, x: (x[0] @ w[0], x[1] @ w[1]), [np.ones((2, 1), np.float32)] * 2, loss=loss)
    request = ju.Request.rows(range(10))
    # One for each way of reading rows: in steps, for a Hessian, one by one, and for a layer's inputs.
    methods = [ju.deep.NegGradPlus(), ju.deep.SecondOrder(), ju.deep.Dampening(), ju.deep.SvdProjection()]
    for method in methods if labelled else methods[::2]:
        result = attempt(model, rows[:100], request, dataclasses.replace(method, max_steps=5), validation=rows[100:])
        assert result.status != "ok"
        assert np.isfinite(result.diagnostics["loss_increase"])
    for kind in (ju.deep.Scrub, ju.deep.SalUn, ju.deep.FisherNoise):
        with pytest.raises(ju.UnsupportedError, match="integer labels"):
            attempt(model, rows, request, kind())
