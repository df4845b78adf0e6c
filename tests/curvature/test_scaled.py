"""Scaled counts on the host, and the head that steers their solves, against dense arithmetic."""

import math
import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import jaxunlearn as ju
from jaxunlearn.curvature.convex import losses, threads
from jaxunlearn.curvature.convex.parts import Form
from jaxunlearn.curvature.convex.preconditioners import costs, head
from jaxunlearn.curvature.convex.preconditioners.head import HeadInverse
from jaxunlearn.curvature.convex.preconditioners.inverse import Inverse
from jaxunlearn.curvature.convex.rows import counts
from jaxunlearn.curvature.convex.rows.counts import Counts
from jaxunlearn.curvature.convex.rows.scaled import Scaled, scaled_objective
from jaxunlearn.curvature.convex.solver import cached, minimise
from jaxunlearn.linear import fitting

FORMS = [("logistic", 1), ("logistic", 3), ("squared", 2), ("squared_hinge", 3), ("poisson", 1)]


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(counts, "_LEAST_ROWS", 64)
    monkeypatch.setattr(costs, "_WIDE", 100)
    monkeypatch.setattr(costs, "_HEAD", 2)


def words(rng, rows, columns, length=12):
    chances = 1 / np.arange(2, columns + 2)
    return scipy.sparse.csr_array(rng.multinomial(length, chances / chances.sum(), rows))


class Table:
    """Numbers, words and a category, both as groups and as the dense matrix that they stand for."""

    def __init__(self, loss, outputs, *, rows=300, columns=300, intercept=True, l2=1.0):
        rng = self.rng = np.random.default_rng(0)
        self.form, self.l2 = Form(losses.terms_for(loss, outputs), intercept), l2
        self.words, self.numbers = words(rng, rows, columns), rng.normal(size=(rows, 2))
        self.category = scipy.sparse.csr_array(np.eye(5)[rng.integers(5, size=rows)])
        self.idf, self.weights = rng.uniform(1, 5, columns), rng.uniform(0.5, 2, rows)
        self.live = np.ones(columns + 7 + intercept, bool)
        self.targets = {
            "squared": rng.normal(size=(rows, outputs)),
            "poisson": rng.poisson(2, rows).astype(float),
        }.get(loss, rng.integers(max(outputs, 2), size=rows))
        self.zero = np.zeros((outputs, len(self.live)))

    @property
    def norms(self):
        return 1 / np.linalg.norm(self.words.toarray() * self.idf, axis=1)

    @property
    def x(self):
        text = self.norms[:, None] * self.words.toarray() * self.idf
        ones = np.ones((len(text), int(self.form.intercept)))
        return np.hstack([self.numbers[:, :1], text, self.numbers[:, 1:], self.category.toarray(), ones]) * self.live

    @property
    def penalty(self):
        return np.append(np.full(len(self.live) - 1, self.l2), 0.0 if self.form.intercept else self.l2)

    @property
    def objective(self):
        """With NaN wherever a value has no say."""
        absent = np.where(self.weights == 0, np.nan, 1.0)
        idf = np.where(self.live[1 : 1 + len(self.idf)], self.idf, np.nan)
        text, numbers = Scaled(Counts.of(self.words), self.norms * absent, idf), self.numbers * absent[:, None]
        groups = [numbers[:, :1], text, numbers[:, 1:], Scaled(Counts.of(self.category))]
        return scaled_objective(self.form, groups, self.targets, self.weights, self.penalty, self.live)

    def derivatives(self, theta):
        x, outputs = self.x, range(len(theta))
        value, slope, own = self.form.terms(x @ theta.T, self.targets)
        pairs = [[own[:, a] * ((a == b) - self.form.coupled * own[:, b]) for b in outputs] for a in outputs]
        hessian = np.block([[(x.T * (self.weights * factors)) @ x for factors in row] for row in pairs])
        return (
            self.weights @ value + (self.penalty * theta**2).sum() / 2,
            (slope.T * self.weights) @ x + self.penalty * theta,
            hessian + np.diag(np.tile(self.penalty, len(theta))),
        )

    def distance(self, theta):
        """To the optimum, by a dense Newton step, and relative to the weights."""
        _, gradient, hessian = self.derivatives(theta)
        if self.form.coupled:
            hessian += np.kron(np.ones((len(theta),) * 2), np.eye(theta.shape[1]))
        return np.linalg.norm(scipy.linalg.solve(hessian, gradient.ravel(), assume_a="pos")) / np.linalg.norm(theta)

    def forget(self, rows):
        self.weights[rows] = 0
        self.idf *= self.rng.uniform(1, 1.001, len(self.idf))
        self.live[1 : 1 + len(self.idf)] = self.weights @ self.words > 0


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("loss", "outputs"), [*FORMS, ("logistic", 6), ("logistic", 8)])
def test_every_sum_is_that_of_the_dense_matrix(loss, outputs, intercept):
    table = Table(loss, outputs, columns=40, intercept=intercept)
    table.forget([0, 70, 299])
    table.live[[0, 3]] = False
    theta, vector = table.rng.normal(size=(2, *table.zero.shape)) * table.live / 3
    objective, (value, gradient, hessian), x = table.objective, table.derivatives(theta), table.x
    close = {"rtol": 1e-10, "atol": 1e-10}

    np.testing.assert_allclose(objective(theta)[0], value, **close)
    np.testing.assert_allclose(objective(theta)[1], gradient, **close)
    np.testing.assert_allclose(objective.product(theta)(vector).ravel(), hessian @ vector.ravel(), **close)
    np.testing.assert_allclose(objective.diagonal(theta).ravel(), np.diag(hessian), **close)
    flat = objective.unshifted(vector).ravel()
    np.testing.assert_allclose(scipy.linalg.block_diag(*objective.hessian(theta)) @ flat, hessian @ flat, **close)
    np.testing.assert_allclose(objective.parts[0].rows(np.array([200, 1, 65]), intercept).toarray(), x[[200, 1, 65]])
    assert (np.abs(x[table.weights > 0]) <= objective.extent * (1 + 1e-12)).all()

    survey, (_, slope, own) = objective.survey(theta), table.form.terms(x @ theta.T, table.targets)
    if not table.form.coupled:
        errors = np.abs(slope) + own * (np.abs(x) @ np.abs(theta).T)
        np.testing.assert_allclose(survey.magnitude, (errors.T * table.weights) @ np.abs(x), **close)
    if intercept:
        pairs = (own.T * table.weights) @ own if table.form.coupled else table.weights @ own
        np.testing.assert_allclose(survey.pairs, pairs, **close)
        trace = (np.diag(hessian).reshape(theta.shape) - table.penalty)[:, :-1].sum()
        assert trace * (1 - 1e-12) <= survey.trace <= 2 * trace
    if loss == "squared_hinge":
        gaps = np.abs(1 - losses.signs_of(slope, table.targets) * (x @ theta.T))[table.weights > 0]
        assert survey.reach == pytest.approx(min(gaps.min(), 1e-3))


def test_appending_in_any_steps_gives_the_stacked_matrix():
    rng = np.random.default_rng(0)
    whole = rng.poisson(0.3, (1500, 30))
    grown, rows, width = Counts.of(scipy.sparse.csr_array((0, 0))), 0, 0
    for more, wider in [(5, 3), (0, 2), (59, 0), (1, 1), (400, 10), (1, 0), (2, 14), (1032, 0)]:
        earlier, before, width = grown, grown.matrix.toarray(), width + wider
        whole[rows : rows + more, width:] = 0
        grown, rows = grown.appended(scipy.sparse.csr_array(whole[rows : rows + more, :width])), rows + more
        scale = rng.normal(size=width)
        np.testing.assert_array_equal(grown.matrix.toarray(), whole[:rows, :width])
        np.testing.assert_array_equal(earlier.matrix.toarray(), before)
        np.testing.assert_allclose(grown.row_squares(scale), np.square(whole[:rows, :width] * scale).sum(axis=1))
        assert more > 2 or rows < 400 or grown.blocks[0] is earlier.blocks[0]


@pytest.mark.parametrize("outputs", [1, 8])
def test_a_gradient_over_sorted_rows_that_are_alike_stays_within_its_rounding_error(outputs, monkeypatch):
    monkeypatch.setattr(counts, "_LEAST_ROWS", 1 << 14)
    rows, form = 16_000, Form(losses.squared, intercept=True)
    targets, ones = np.repeat([0.1, -0.3], rows // 2), np.ones((rows, 1))
    groups = [ones, Scaled(Counts.of(scipy.sparse.csr_array(ones)))]
    objective = scaled_objective(
        form, groups, np.tile(targets[:, None], outputs), np.ones(rows), np.ones(3), np.ones(3, bool)
    )
    error = objective(np.zeros((outputs, 3)))[1] + math.fsum(targets)
    assert np.abs(error).max() <= 2 * np.finfo(float).eps * np.abs(targets).sum()


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("loss", "outputs"), FORMS)
def test_a_head_steers_requests_to_the_optimum(loss, outputs, intercept):
    table = Table(loss, outputs, columns=200 if outputs > 1 else 600, intercept=intercept)
    theta = minimise(table.objective, table.zero).theta
    inverse = cached(table.objective, theta)
    assert isinstance(inverse, HeadInverse)
    table.forget([3, 150])
    minimum = minimise(table.objective, theta, inverse=inverse)
    assert table.distance(minimum.theta) < min(minimum.error, 1e-13)
    assert minimum.guarantee(1e-9) is not None
    assert not minimum.theta[:, ~table.live].any()


def test_the_bits_do_not_depend_on_the_number_of_cores(monkeypatch):
    table, found = Table("logistic", 3, columns=200), []
    for cores in (1, 3):
        monkeypatch.setattr(threads, "_cores", lambda cores=cores: cores)
        found.append(minimise(table.objective, table.zero).theta)
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_head_saves_most_of_the_passes(outputs):
    table = Table("logistic", outputs, rows=3000, columns=1500)
    theta = minimise(table.objective, table.zero).theta
    inverse = cached(table.objective, theta)
    table.forget([3])
    work = minimise(table.objective, theta, inverse=inverse).work
    assert work.hessians == 0
    assert 2 * work.passes < minimise(table.objective, theta, matrix_free=True).work.passes


def test_a_head_does_not_scatter_the_eigenvalues_where_the_columns_far_outnumber_the_rows(monkeypatch):
    table = Table("squared", 1, rows=60, columns=700, l2=1e-3)
    table.words = words(table.rng, 60, 700, length=100)
    objective, hessian = table.objective, table.derivatives(table.zero)[2]

    def steps():
        inverse, taken = cached(objective, table.zero), []
        steer = scipy.sparse.linalg.LinearOperator(hessian.shape, lambda vector: inverse(vector[None]), dtype=float)
        scipy.sparse.linalg.cg(hessian, table.x[0], rtol=1e-8, M=steer, callback=taken.append)
        return len(taken)

    raised = steps()
    monkeypatch.setattr(head, "_MOST_FREEDOM", math.inf)
    assert raised < 0.7 * steps()


def test_a_stale_head_leaves_no_gradient_that_points_at_the_erased_row():
    table = Table("logistic", 1, rows=400, columns=600, intercept=False)
    theta, x = minimise(table.objective, table.zero).theta, table.x.astype(np.longdouble)
    inverse, weights = cached(table.objective, theta), table.weights.copy()

    def likeness(coef, row):
        gradient = ((1 / (1 + np.exp(-x @ coef)) - table.targets) * table.weights) @ x + coef
        # In the words, where no column's rounding error stands out.
        gradient, own = gradient[30:601].astype(float), x[row, 30:601].astype(float)
        return abs(gradient @ own) / np.linalg.norm(gradient) / np.linalg.norm(own)

    left = []
    for row in range(30):
        table.weights = np.where(np.arange(400) == row, 0, weights)
        assert likeness(theta[0], row) > 0.99
        left.append(likeness(minimise(table.objective, theta, inverse=inverse).theta[0], row))
    # By chance it is 0.033 in 571 dimensions.
    assert np.mean(left) < 0.055


@pytest.mark.parametrize("kind", ["head", "whole", "blocks"])
def test_curvature_follows_its_columns_when_they_move(kind):
    table = Table("logistic", 3, columns=120)
    objective = table.objective
    theta = minimise(objective, table.zero).theta
    inverse = {"head": cached, "whole": Inverse.at, "blocks": Inverse.of_blocks}[kind](objective, theta)
    # One word goes, the others are reversed, and two new ones follow them.
    places = np.concatenate([[0, -1], np.arange(119, 0, -1), np.arange(122, 129)])
    kept, live = places >= 0, np.ones(129, bool)
    gradient = objective.unshifted(table.rng.normal(size=(3, 129)))
    before = np.where(kept, gradient[:, places], 0)
    step = inverse.moved(places, live)(gradient)
    np.testing.assert_allclose(step[:, places[kept]], inverse.restricted(kept)(before)[:, kept], atol=1e-9)
    assert (step[:, 120:122] / gradient[:, 120:122] > 0.3).all()


def test_a_wide_model_keeps_a_head_in_memory_alone(monkeypatch):
    monkeypatch.setattr(fitting.with_cache, "__defaults__", (0,))
    table = Table("logistic", 3)
    data = ju.Dataset(scipy.sparse.csr_array(table.x[:, :-1]), table.targets, weights=table.weights)
    model = ju.linear.fit(data)
    result = ju.unlearn(model, data, ju.Request.rows([5]))
    table.weights[5] = 0
    assert isinstance(result.model.inverse, HeadInverse)
    assert table.distance(np.column_stack([result.model.coef, result.model.intercept])) < 1e-13
    assert pickle.loads(pickle.dumps(model)).inverse is pickle.loads(pickle.dumps(result.model)).inverse is None
    assert ju.unlearn(result.model, result.data, ju.Request.classes([0])).guarantee.kind == "exact"
