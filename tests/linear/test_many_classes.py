import pickle

import numpy as np
import pytest
import scipy.sparse
import scipy.special

import jaxunlearn as ju
from jaxunlearn.curvature.convex.preconditioners import costs
from jaxunlearn.curvature.convex.preconditioners.class_blocks import class_blocks
from jaxunlearn.curvature.convex.rows.device import in_float64
from jaxunlearn.linear import fitting
from jaxunlearn.linear.model import design_of, objective_of, theta_of
from tests.linear.oracles import error, refit

CLASSES, COLUMNS, L2 = 24, 30, 0.03


def clusters(form=np.asarray):
    """Like sentence embeddings: of unit length, with a direction that all share and one for each class."""
    rng = np.random.default_rng(0)
    y = np.arange(1000) % CLASSES
    x = 1 + rng.normal(size=(CLASSES, COLUMNS))[y] + rng.normal(size=(len(y), COLUMNS))
    return ju.Dataset(form(x / np.linalg.norm(x, axis=1, keepdims=True)), y, weights=rng.uniform(0.5, 2, len(y)))


@pytest.fixture
def too_large(monkeypatch):
    """Room for the blocks, but not for the whole Hessian."""
    limit = 8 * CLASSES * (COLUMNS + 1) ** 2
    monkeypatch.setattr(costs, "MAX_BYTES", limit)
    monkeypatch.setattr(fitting.with_cache, "__defaults__", (limit,))


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@in_float64
def test_the_blocks_are_the_hessians_own_where_a_label_fixes_the_chances(form):
    data, model = clusters(form), ju.linear.fit(clusters(), l2=L2, cache=False)
    objective = objective_of(model, data, design_of(model, data))
    x = np.column_stack([clusters().x, np.ones(len(data))])

    def true_blocks(theta):
        chances = scipy.special.softmax(x @ theta.T, axis=1)
        own = data.weights[:, None] * chances * (1 - chances)
        return np.einsum("rk,ri,rj->kij", own, x, x) + np.diag([L2] * COLUMNS + [0])

    theta = theta_of(model)
    intercepts_only = theta * (np.arange(COLUMNS + 1) == COLUMNS)
    np.testing.assert_allclose(class_blocks(objective, intercepts_only), true_blocks(intercepts_only), atol=1e-10)
    # Elsewhere the mixture only moves curvature between classes.
    np.testing.assert_allclose(class_blocks(objective, theta).sum(0), true_blocks(theta).sum(0), atol=1e-10)


@pytest.mark.parametrize("adopted", [False, True])
def test_blocks_make_every_request_exact_in_few_passes(too_large, adopted):
    data = clusters()
    model = ju.linear.fit(data, l2=L2)
    model = ju.linear.from_sklearn(model.to_sklearn(), data) if adopted else model
    rows = ju.Request.rows([3, 14, 15])
    without = ju.unlearn(model.replace(inverse=None), data, rows, ju.linear.Newton(matrix_free=True))
    assert without.diagnostics["hessians"] == 0
    for request in (rows, ju.Request.classes([2]), ju.Request.features([5])):
        result = ju.unlearn(model, data, request)
        assert result.guarantee.kind == "exact"
        assert error(result.model, refit(result.data, l2=L2)) < 1e-9
        assert result.diagnostics["passes"] < without.diagnostics["passes"] / 2
        model, data = result.model, result.data


def test_blocks_are_neither_kept_in_a_copy_nor_taken_for_the_inverse(too_large):
    data = clusters()
    model = ju.linear.fit(data, l2=L2)
    assert model.inverse.matrices.shape == (CLASSES, COLUMNS + 1, COLUMNS + 1)
    assert len(pickle.dumps(model)) < model.inverse.matrices.nbytes / 4
    with pytest.raises(ju.UnsupportedError, match="no stored inverse"):
        ju.unlearn(model, data, ju.Request.rows([0]), ju.linear.SecondOrder("stored"))
