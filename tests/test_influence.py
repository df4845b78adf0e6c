"""`ju.influence` against real refits, and against a dense solve."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from hypothesis import given, settings, strategies as st
from jax.flatten_util import ravel_pytree
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.svm import LinearSVC

import jaxunlearn as ju
from jaxunlearn.linear import influence as linear_influence

ROWS = 90


def problem(classes=2, seed=0, features=5):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(2 * ROWS, features))
    outputs = x @ rng.normal(size=(features, classes or 1)) + 1.5 * rng.normal(size=(len(x), classes or 1))
    y = outputs.argmax(axis=1) if classes else outputs[:, 0]
    return x[:ROWS], y[:ROWS], x[ROWS:], y[ROWS:]


def falls(loss_without, groups):
    """By real refits: `loss_without(mask)` is the validation loss of a fit on the other rows."""
    base = loss_without(np.zeros(len(groups), bool))
    return np.array([base - loss_without(groups == group) for group in np.unique(groups)])


@settings(max_examples=12, deadline=None)
@given(seed=st.integers(0, 999), people=st.sampled_from([2, 7, 30]), sparse=st.booleans(), weighted=st.booleans())
def test_ridge_scores_are_those_of_refits(seed, people, sparse, weighted):
    x, y, other_x, other_y = problem(0, seed)
    rng = np.random.default_rng(seed)
    x = x * (rng.random(x.shape) < 0.6)
    subjects = np.array([f"p{each}" for each in rng.integers(people, size=ROWS)])
    weights, other_weights = rng.integers(0, 4, (2, ROWS)) / 2 if weighted else np.ones((2, ROWS))
    data = ju.Dataset(scipy.sparse.csr_array(x) if sparse else x, y, subjects=subjects, weights=weights)
    validation = ju.Dataset(other_x, other_y, weights=other_weights)

    def loss_without(gone):
        refit = Ridge(0.5).fit(x[~gone], y[~gone], weights[~gone])
        return np.average((refit.predict(other_x) - other_y) ** 2 / 2, weights=other_weights)

    effect = ju.influence(ju.linear.fit(data, loss="squared", l2=0.5), data, validation, by="subject")
    assert effect.ids.tolist() == sorted(set(subjects))
    np.testing.assert_allclose(effect.scores, falls(loss_without, subjects), rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("classes", [2, 3])
def test_logistic_scores_follow_refits_by_id(classes, monkeypatch):
    x, y, other_x, other_y = problem(classes)
    data, validation = ju.Dataset(x, y, ids=np.arange(ROWS)[::-1] + 100), ju.Dataset(other_x, other_y)

    def loss_without(gone):
        refit = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(x[~gone], y[~gone])
        return log_loss(other_y, refit.predict_proba(other_x))

    # Several chunks, the last of them short.
    monkeypatch.setattr(linear_influence, "_CHUNK_VALUES", 1)
    monkeypatch.setattr(linear_influence, "_LEAST_ROWS", 32)
    effect, true = ju.influence(ju.linear.fit(data), data, validation), falls(loss_without, np.arange(ROWS))
    assert (effect.ids == data.ids).all()
    assert effect.estimate == "newton step"
    assert spearmanr(effect.scores, true).statistic > 0.99
    assert np.linalg.norm(effect.scores - true) < 0.1 * np.linalg.norm(true)


def test_a_far_outlier_gets_the_score_of_its_refit():
    x, y, other_x, other_y = problem()
    x[0], y[0] = 30 * x[y == 1].mean(axis=0), 0
    data = ju.Dataset(x, y)

    def loss_without(gone):
        refit = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(x[~gone], y[~gone])
        return log_loss(other_y, refit.predict_proba(other_x))

    effect = ju.influence(ju.linear.fit(data), data, ju.Dataset(other_x, other_y))
    assert effect.scores.argmax() == 0
    fall = loss_without(np.zeros(ROWS, bool)) - loss_without(np.arange(ROWS) == 0)
    assert effect.scores[0] == pytest.approx(fall, rel=1e-6)


def test_the_last_row_of_a_validated_class_scores_minus_infinity():
    x, y, other_x, other_y = problem(3)
    y[:2], other_y[0] = (8, 9), 9
    data = ju.Dataset(x, y)
    scores = ju.influence(ju.linear.fit(data), data, ju.Dataset(other_x, other_y)).scores
    assert scores[1] == -np.inf
    assert np.isfinite(np.delete(scores, 1)).all()


def test_a_column_far_from_zero_is_scored_rightly_or_refused():
    x, y, other_x, other_y = problem(0)

    def scores(offset):
        data, validation = (
            ju.Dataset(x + np.eye(5)[0] * offset, y),
            ju.Dataset(other_x + np.eye(5)[0] * offset, other_y),
        )
        return ju.influence(ju.linear.fit(data, loss="squared"), data, validation).scores

    np.testing.assert_allclose(scores(5e4), expected := scores(0), atol=1e-4 * np.abs(expected).max())
    with pytest.raises(ju.SolverError, match="Standardise"):
        scores(1e6)


def test_a_hinge_s_scores_follow_refits():
    x, y, other_x, other_y = problem(3)
    data, signs = ju.Dataset(x, y), 2 * np.eye(3)[other_y] - 1

    def fitted(kept):
        return LinearSVC(C=0.1, dual=False, tol=1e-10).fit(x[kept], y[kept])

    def loss_without(gone):
        return (np.maximum(1 - signs * fitted(~gone).decision_function(other_x), 0) ** 2).sum(axis=1).mean()

    model = ju.linear.from_sklearn(fitted(slice(None)), data)
    effect = ju.influence(model, data, ju.Dataset(other_x, other_y))
    assert spearmanr(effect.scores, falls(loss_without, np.arange(ROWS))).statistic > 0.99


@pytest.mark.parametrize("cache", [True, False])
def test_a_large_model_gets_the_first_order_and_says_so(cache, monkeypatch):
    x, y, other_x, other_y = problem(3)
    data = ju.Dataset(x, y)
    monkeypatch.setattr(linear_influence, "MOST_WORK", 0)
    effect = ju.influence(ju.linear.fit(data, cache=cache), data, ju.Dataset(other_x, other_y))

    def loss_with(row, weight):
        weights = np.where(np.arange(ROWS) == row, weight, 1)
        refit = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(x, y, weights)
        return log_loss(other_y, refit.predict_proba(other_x))

    slopes = [(loss_with(row, 1.001) - loss_with(row, 0.999)) / 0.002 for row in range(5)]
    assert effect.estimate == "first order"
    np.testing.assert_allclose(effect.scores[:5], slopes, rtol=1e-3, atol=1e-8)


def test_scores_after_requests_are_those_of_a_fresh_fit():
    x, y, other_x, other_y = problem()
    data = ju.Dataset(x, y)
    result = ju.unlearn(ju.linear.fit(data), data, ju.Request.rows(range(20)))
    result = ju.unlearn(result.model, result.data, ju.Request.features([1]))
    effect = ju.influence(result.model, result.data, ju.Dataset(other_x, other_y))
    rest = ju.Dataset(np.delete(x[20:], 1, axis=1), y[20:])
    fresh = ju.influence(ju.linear.fit(rest), rest, ju.Dataset(np.delete(other_x, 1, axis=1), other_y))
    assert effect.ids.tolist() == list(range(20, ROWS))
    np.testing.assert_allclose(effect.scores, fresh.scores, rtol=1e-5, atol=1e-10)


@jax.custom_vjp
def squashed(x):
    return jnp.tanh(x)


squashed.defvjp(lambda x: (jnp.tanh(x), x), lambda x, slope: (slope / jnp.cosh(x) ** 2,))


def network(params, x, activation=squashed):
    return activation(x @ params["hidden"]) @ params["output"]


def weights_of_network():
    rng = np.random.default_rng(1)
    return {"hidden": jnp.float32(rng.normal(size=(5, 4)) / 2), "output": jnp.float32(rng.normal(size=(4, 3)))}


def test_a_network_s_scores_are_those_of_a_dense_solve():
    x, y, other_x, other_y = problem(3)
    weights, subjects = np.arange(ROWS) % 3, np.arange(ROWS) // 4
    data = ju.Dataset(x, y, weights=weights, subjects=subjects)
    model, validation = ju.Model.from_fn(network, weights_of_network()), ju.Dataset(other_x, other_y)
    flat, unravel = ravel_pytree(model.params)

    def parts(x, y):
        def outputs(flat):
            return network(unravel(flat), jnp.float32(x), jnp.tanh)

        jacobian, p = np.float64(jax.jit(jax.jacobian(outputs))(flat)), np.float64(jax.nn.softmax(outputs(flat)))
        return jacobian, p, np.einsum("nk,nkp->np", p - np.eye(3)[y], jacobian)

    jacobian, p, gradients = parts(x, y)
    curvature = p[:, :, None] * (np.eye(3) - p[:, None])
    matrix = np.einsum("n,nkp,nkl,nlq->pq", weights, jacobian, curvature, jacobian)
    matrix += 0.03 * np.linalg.eigvalsh(matrix)[-1] * np.eye(len(flat))
    expected = -weights * (gradients @ np.linalg.solve(matrix, parts(other_x, other_y)[2].mean(axis=0)))

    effect = ju.influence(model, data, validation)
    assert np.linalg.norm(effect.scores - expected) < 0.05 * np.linalg.norm(expected)
    by_subject = ju.influence(model, data, validation, by="subject")
    np.testing.assert_allclose(by_subject.scores, np.bincount(subjects, effect.scores), atol=1e-9)


def test_a_loss_that_cannot_be_scored_raises():
    x, y, other_x, other_y = problem(3)
    model = ju.Model.from_fn(network, weights_of_network(), loss=lambda outputs, y: -(outputs**2).sum(axis=1))
    with pytest.raises(ju.InputError, match=r"validation has \(3,\)"):
        ju.influence(model, ju.Dataset(x, y), ju.Dataset(other_x[:, :3], other_y))
    with pytest.raises(ju.SolverError, match="convex"):
        ju.influence(model, ju.Dataset(x, y), ju.Dataset(other_x, other_y))


def test_bad_input_names_its_cause():
    x, y, other_x, other_y = problem()
    data, validation = ju.Dataset(x, y), ju.Dataset(other_x, other_y)
    model = ju.linear.fit(data)
    for rows, other, by, cause in [
        (data, validation, "person", "by must be one of"),
        (data, validation, "subject", "subjects="),
        (data[1:], validation, "row", "not trained on this data"),
        (ju.Dataset(x[:9], y[:9], partial=True), validation, "row", "partial"),
        (ju.Dataset(x, y, subjects=["a"] * ROWS), validation, "subject", "only subject"),
        (data, other_x, "row", "must be a Dataset"),
        (data, validation[:0], "row", "no rows"),
        (data, ju.Dataset(other_x), "row", "no targets"),
        (data, ju.Dataset(other_x, other_y + 1), "row", "classes 2"),
        (data, ju.Dataset(other_x[:, :3], other_y), "row", "5 features"),
    ]:
        with pytest.raises(ju.InputError, match=cause):
            ju.influence(model, rows, other, by=by)


def test_an_ensemble_is_refused():
    x, y, other_x, other_y = problem(3)
    recipe = ju.Recipe(
        lambda key: ju.Model.from_fn(network, weights_of_network()), optax.sgd(0.1), epochs=1, batch_size=64
    )
    data = ju.Dataset(x, y)
    with pytest.raises(ju.UnsupportedError, match="single networks"):
        ju.influence(ju.sisa.fit(recipe, data, shards=2), data, ju.Dataset(other_x, other_y))
