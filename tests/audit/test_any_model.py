"""Models from Equinox or out of `jit`, and rows with several inputs or targets, or none."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.audit.attacks.probe import features
from jaxunlearn.audit.verdict.internals import _pixels
from tests.networks import images

X, Y = images(600, noise=1.5)
FLAT = X.reshape(600, -1)

pytestmark = pytest.mark.usefixtures("quick_reports")


def test_an_equinox_convolution_has_its_channels_first():
    body, head = eqx.nn.Conv2d(1, 5, 3, key=jax.random.key(0)), eqx.nn.Conv2d(5, 4, 1, key=jax.random.key(1))
    net = eqx.nn.Sequential([body, head, eqx.nn.Lambda(lambda x: x.mean(axis=(1, 2)))])
    x = X[:3].transpose(0, 3, 1, 2)
    found = features(ju.Model.from_equinox(net), ju.Dataset(x))
    np.testing.assert_allclose(found, jax.vmap(body)(x).mean(axis=(2, 3)), atol=1e-5)
    assert _pixels(x) == _pixels(X[:3]) != []


def joined(parts):
    return jnp.concatenate(jax.tree.leaves(parts), axis=1)


def two_layers(params, x):
    return jnp.tanh(joined(x) @ params[0]) @ params[1]


@pytest.mark.parametrize("x", [(FLAT[:, :9], FLAT[:, 9:]), {"a": FLAT[:, :9], "b": FLAT[:, 9:]}], ids=type)
def test_with_several_inputs_only_inversion_is_left_out(x):
    rng, rows = np.random.default_rng(0), ju.Dataset(x, Y)
    model = ju.Model.from_fn(two_layers, [rng.normal(size=shape).astype(np.float32) for shape in ((36, 8), (8, 4))])
    np.testing.assert_allclose(features(model, rows), np.tanh(FLAT @ model.params[0]), atol=1e-4)
    report = ju.audit.evaluate(model, model, rows[:400], ju.Request.classes([2]), holdout=rows[400:])
    assert set(report.internals) == {"feature_change", "probe_accuracy", "relearn_steps"}
    assert "one array of inputs" in report.not_computed["inversion_similarity"]


def look_up(table, x):
    return {"errors": table[x[0]], "other": 0.0 * x[1]}


def squared(outputs, y):
    return (outputs["errors"] + sum(jax.tree.leaves(y))) ** 2


@pytest.mark.parametrize("y", [None, (np.ones(600), -np.ones(600)), {"a": np.ones(600), "b": -np.ones(600)}], ids=type)
def test_several_targets_or_none_are_judged_by_their_loss(y):
    rows = ju.Dataset((np.arange(600), np.ones(600)), y)
    data, request, holdout = rows[:200], ju.Request.rows(range(100)), rows[200:]

    def memorise(data, seed):
        errors = np.abs(np.random.default_rng(seed).normal(1, 0.1, 600) * FLAT[:, 0])
        errors[data.x[0]] *= 0.1
        return ju.Model.from_fn(look_up, errors.astype(np.float32), loss=squared)

    original = memorise(data, 0)
    shadows = ju.audit.shadows(memorise, data, request, holdout=holdout, count=4)
    honest, *references = ju.audit.references(memorise, data, request, count=5)
    options = {"holdout": holdout, "references": references, "shadows": shadows}
    report, control = (ju.audit.evaluate(original, each, data, request, **options) for each in (honest, original))
    assert (report.verdict, control.verdict) == ("no_leak_detected", "leak")
    assert report.utility["holdout_loss"].original == pytest.approx(np.mean(original.params[200:] ** 2))
    assert report.attacks["lira_online"].original.auc.value > 0.9
    with pytest.raises(ju.InputError, match="one class label a row"):
        ju.audit.invert(original, data, 0)


def test_models_out_of_jit_are_audited_but_claim_nothing(rows_case):
    case, through = rows_case, jax.jit(lambda model: model)
    original, honest, *references = map(through, (case.original, case.honest.model, *case.references))
    report = ju.audit.evaluate(original, honest, case.data, case.request, holdout=case.holdout, references=references)
    assert (report.checks, report.guarantee) == (case.audit(case.honest).checks, None)
