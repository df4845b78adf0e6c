"""Rows held as numbers and codes on the host, against the one-hot matrix that they stand for."""

import math
import subprocess
import sys

import numpy as np
import pytest

from jaxunlearn.curvature.convex import losses, threads
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.parts import Form
from jaxunlearn.curvature.convex.rows import coded
from jaxunlearn.curvature.convex.rows.coded import CodedRows
from jaxunlearn.curvature.convex.rows.host import HostPart, inverted

EPSILON = np.finfo(float).eps
# How many numbers there are, and how many categories in each other column.
LAYOUTS = [(2, (3, 40, 1, 2, 9)), (0, (255, 256, 4)), (3, ()), (0, (5,))]
LOSSES = [("logistic", 1), ("logistic", 3), ("squared", 1), ("squared_hinge", 1), ("squared_hinge", 4)]


@pytest.fixture(autouse=True)
def many_chunks_on_threads(monkeypatch):
    monkeypatch.setattr(coded, "CHUNK_ROWS", 300)
    monkeypatch.setattr(threads, "_cores", lambda: 3)


def table(layout, rows, rng):
    """The block, and the same rows as a matrix that ends with ones."""
    count, sizes = layout
    block, codes = CodedRows.empty(rows, count, sizes), [rng.integers(-1, size, rows) for size in sizes]
    block.numbers[:] = rng.normal(size=(count, rows))
    block.put(slice(0, rows), codes)
    one_hot = [each[:, None] == np.arange(size) for each, size in zip(codes, sizes, strict=True)]
    return block, np.column_stack([block.numbers.T, *one_hot, np.ones(rows)])


def objective_on(block, targets, loss, outputs):
    penalty = np.append(np.full(block.width, 0.5), 0.0)
    form = Form(losses.terms_for(loss, outputs), True)
    return Objective(form, [HostPart(block, targets)], penalty, np.ones(len(penalty), bool))


def by_hand(loss, z, y):
    """The summed loss, its slopes, and each row's second derivatives in its outputs."""
    each = np.eye(z.shape[1])
    if loss == "squared":
        return ((z[:, 0] - y) ** 2).sum() / 2, z - y[:, None], np.ones((len(z), 1, 1))
    true = y[:, None] if z.shape[1] == 1 else each[y]
    if loss == "squared_hinge":
        slack = np.maximum(1 - (2 * true - 1) * z, 0)
        return (slack**2).sum(), -2 * (2 * true - 1) * slack, 2 * (slack > 0)[:, None] * each
    total = np.exp(z).sum(axis=1, keepdims=True) + (z.shape[1] == 1)
    chances = np.exp(z) / total
    value = np.log(total).sum() - (true * z).sum()
    return value, chances - true, chances[:, None] * each - chances[:, None] * chances[:, :, None]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("loss", "outputs"), LOSSES)
def test_every_sum_is_that_of_the_one_hot_matrix(layout, loss, outputs):
    rng = np.random.default_rng(0)
    block, x = table(layout, 700, rng)
    y = rng.normal(size=700) if loss == "squared" else rng.integers(max(outputs, 2), size=700)
    objective = objective_on(block, y, loss, outputs)
    earlier, theta, vector = map(objective.unshifted, rng.normal(size=(3, outputs, x.shape[1])))
    objective(earlier)  # what it keeps of these weights must not serve for others
    value, slope, second = by_hand(loss, x @ theta.T, y)
    own = np.einsum("nkk->nk", second)
    product = np.einsum("nkl,nl->kn", second, x @ vector.T) @ x + objective.pull(vector)

    def close(found, expected):
        np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-9)

    times = objective.product(theta)
    objective(earlier)
    close(times(vector), product)
    close(objective.loss(theta)[0], value)
    close(objective.loss(theta)[1], slope.T @ x)
    close(objective.diagonal(theta), own.T @ x**2 + objective.penalty)
    hessians = objective.hessian(theta)
    close((hessians @ vector.reshape(len(hessians), -1, 1)).reshape(theta.shape), product)
    rows = objective.parts[0].rows(some := rng.permutation(700)[:50], True)
    close(rows @ np.eye(x.shape[1]), x[some])

    survey, size = objective.survey(theta), np.abs(x) @ np.abs(theta).T
    assert survey.trace >= (1 - 1e-12) * own.sum(axis=1) @ (x[:, :-1] ** 2).sum(axis=1)
    assert (survey.magnitude >= (1 - 1e-12) * (np.abs(slope) + own * size).T @ np.abs(x)).all()
    if objective.form.coupled:
        close(np.diag(survey.pairs.sum(axis=1)) - survey.pairs, second.sum(axis=0))
    else:
        close(survey.pairs, own.sum(axis=0))
        close(survey.magnitude, (np.abs(slope) + own * size).T @ np.abs(x))
    if loss == "squared_hinge":
        true = y[:, None] if outputs == 1 else np.eye(outputs)[y]
        close(survey.reach, min(np.abs(1 - (2 * true - 1) * (x @ theta.T)).min(), 1e-3))


def test_a_long_sum_of_equal_terms_keeps_within_the_error_that_the_proof_allows(monkeypatch):
    monkeypatch.setattr(coded, "CHUNK_ROWS", 1 << 15)
    rows = 200_001
    block, y = CodedRows.empty(rows, 1, [1]), np.where(np.arange(rows) < rows // 3, 0.1, -0.7)
    block.numbers[:] = 1
    block.put(slice(0, rows), [np.zeros(rows, int)])
    gradient = objective_on(block, y, "squared", 1).loss(np.zeros((1, 3)))[1]
    assert np.abs(gradient + math.fsum(y)).max() <= 2 * EPSILON * np.abs(y).sum()


def test_the_bits_do_not_depend_on_the_cores(monkeypatch):
    rng, found = np.random.default_rng(0), []
    (block, x), y = table(LAYOUTS[0], 3000, rng), rng.integers(3, size=3000)
    theta = rng.normal(size=(3, x.shape[1]))
    for cores in (1, 4):
        monkeypatch.setattr(threads, "_cores", lambda cores=cores: cores)
        objective = objective_on(block, y, "logistic", 3)
        found.append(objective(theta)[1].tobytes() + objective.hessian(theta).tobytes())
    assert found[0] == found[1]


@pytest.mark.parametrize("size", [1, 63, 64, 301])
def test_an_inverse_is_as_accurate_whatever_the_scales(size):
    rng = np.random.default_rng(0)
    x, scales = rng.normal(size=(2, 2 * size, size)), np.logspace(-8, 8, size)
    matrices, scaling = x.mT @ x, np.outer(scales, scales)
    inverses, condition = inverted(matrices * scaling)
    np.testing.assert_allclose(inverses * scaling, np.linalg.inv(matrices), atol=1e-12)
    unit = x[0] / np.linalg.norm(x[0], axis=0)
    assert condition >= 0.999 * np.linalg.cond(unit.T @ unit)
    assert math.isnan(inverted(np.ones((1, size + 1, size + 1)))[1])


def test_the_solver_starts_without_jax_or_the_heavy_parts_of_scipy():
    code = "import sys, jaxunlearn.curvature.convex.rows.host, jaxunlearn.curvature.convex.solver; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "scipy.sparse", "scipy.linalg"} & set(loaded)
