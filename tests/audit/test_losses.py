import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import jaxunlearn as ju
from tests.core.forms import in_form

RNG = np.random.default_rng(0)
X, W, Y = RNG.normal(size=(600, 3)), RNG.normal(size=(3, 4)), RNG.integers(4, size=600)
EXPECTED = -log_softmax(X @ W, axis=1)[np.arange(600), Y]


def model(loss=None, weights=W):
    return ju.Model.from_fn(lambda params, x: x @ params, weights, loss=loss)


@pytest.mark.parametrize("form", ["array", "memmap", "csr_matrix", "source"])
def test_it_matches_scipy_in_float64_and_ignores_row_weights(form, tmp_path):
    data = ju.Dataset(in_form(form, X, tmp_path), Y, weights=np.full(600, 3))
    losses = ju.audit.per_sample_loss(model(), data)
    assert type(losses) is np.ndarray
    assert_allclose(losses, EXPECTED, rtol=1e-11)
    assert_allclose(ju.audit.per_sample_loss(model(), data[::-7], chunk_size=10), EXPECTED[::-7], rtol=1e-11)


def test_one_compilation_serves_every_row_count():
    traces = []

    def forward(params, x):
        traces.append(("forward", x.shape))
        return x @ params

    def loss(outputs, y):
        traces.append(("loss", outputs.shape))
        return (outputs[:, 0] - y) ** 2

    counted = ju.Model.from_fn(forward, W, loss=loss)
    ju.audit.per_sample_loss(counted, ju.Dataset(X[:2], Y[:2]))
    first = list(traces)
    for count in (1, 0, 255, 256, 257, 600):
        losses = ju.audit.per_sample_loss(counted, ju.Dataset(X[:count], Y[:count]))
        assert_allclose(losses, (X @ W[:, 0] - Y)[:count] ** 2, rtol=1e-9)
    assert traces == first
    assert [shape for name, shape in traces if name == "forward"] == [(256, 3)]


def test_padding_cannot_reach_a_row():
    # This loss is NaN on the padding, and would spread that over a batch.
    spreading = model(lambda outputs, y: y * jnp.mean(outputs / outputs))
    assert_allclose(ju.audit.per_sample_loss(spreading, ju.Dataset(X[:5], Y[:5])), Y[:5])


def test_bfloat16_outputs_are_reduced_in_float32():
    x = X.astype(jnp.bfloat16)
    losses = ju.audit.per_sample_loss(ju.Model.from_fn(lambda params, x: x, {}), ju.Dataset(x, np.zeros(600, int)))
    assert_allclose(losses, -log_softmax(x.astype(float), axis=1)[:, 0], atol=1e-5)


def test_revoked_columns_are_zero():
    old = model().replace(params=np.zeros_like(W))
    result = ju.unlearn(old, ju.Dataset(X, Y), ju.Request.features([1]), ju.Retrain(lambda data, seed: model()))
    expected = -log_softmax(X * [1, 0, 1] @ W, axis=1)[np.arange(600), Y]
    assert_allclose(ju.audit.per_sample_loss(result.model, ju.Dataset(X, Y)), expected, rtol=1e-11)


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        (lambda outputs, y: outputs.mean(), Y, r"one value a row.*shape \(\)"),
        (lambda outputs, y: outputs[:, :1] - y, Y, r"shape \(1, 1\)"),
        (lambda outputs, y: outputs[:, 0], Y.astype(str), "labels are text"),
        (None, None, "no labels"),
        (None, Y + 1, "labels 0 to 3: 4"),
        (None, Y - 1, "labels 0 to 3: -1"),
        (None, np.eye(4)[Y], r"labels of shape \(4,\)"),
    ],
)
def test_a_loss_or_labels_that_do_not_fit_are_named(loss, y, message):
    with pytest.raises(ju.InputError, match=message):
        ju.audit.per_sample_loss(model(loss), ju.Dataset(X, y))


@pytest.mark.parametrize("wrong", [{"model": W}, {"data": X}, {"chunk_size": 0}])
def test_bad_arguments_are_named(wrong):
    with pytest.raises(ju.InputError, match=f"{next(iter(wrong))} must be"):
        ju.audit.per_sample_loss(**{"model": model(), "data": ju.Dataset(X, Y)} | wrong)


def test_a_forgotten_class_has_infinite_loss_under_a_linear_model(table):
    unlearned = ju.unlearn(ju.linear.fit(table), table, ju.Request.classes(["b"])).model
    losses, kept = ju.audit.per_sample_loss(unlearned, table), table.y != "b"
    logits, own = table.x[kept] @ unlearned.coef.T + unlearned.intercept, table.y[kept, None] == unlearned.classes
    # Unlike SciPy's log_softmax, this form keeps the digits of a tiny loss.
    assert_allclose(losses[kept], np.log1p(np.exp(logits - logits[own][:, None]).sum(axis=1, where=~own)), rtol=1e-11)
    assert np.isposinf(losses[~kept]).all()
    assert ju.audit.loss_attack(losses[~kept], losses[kept]).auc == 0
