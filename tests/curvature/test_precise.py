import numpy as np
import scipy.sparse
from scipy.special import softmax

from jaxunlearn.curvature.convex import losses
from jaxunlearn.curvature.convex.steps.precise import Problem


def test_class_blocks_shorten_the_solve_for_rows_far_from_the_origin():
    random, rows, width, classes = np.random.default_rng(0), 200, 12, 8
    x = np.column_stack([10 + random.normal(size=(rows, width)) * np.geomspace(1, 0.01, width), np.ones(rows)])
    chances, penalty = softmax(3 * random.normal(size=(rows, classes)), axis=1), np.append(np.full(width, 0.01), 0)
    gradient = random.normal(size=(classes, width + 1))
    gradient -= gradient.mean(axis=0)
    problem = Problem(
        losses.softmax, scipy.sparse.csr_array(x), chances.argmax(axis=1), np.ones(rows), penalty, 0 * gradient
    )
    hessian = sum(np.kron(np.diag(p) - np.outer(p, p), np.outer(row, row)) for p, row in zip(chances, x, strict=True))
    expected = np.linalg.lstsq(hessian + np.diag(np.tile(penalty, classes)), gradient.ravel(), rcond=1e-13)[0]

    plain, blocked = (problem.iterative(chances, with_blocks=flag) for flag in (False, True))
    for solve in (plain, blocked):
        assert np.linalg.norm(solve(gradient).ravel() - expected) < 1e-6 * np.linalg.norm(expected)
    assert blocked.converged
    assert 5 * blocked.products < plain.products
