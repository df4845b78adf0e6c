import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxunlearn as ju
from jaxunlearn.curvature import ridge
from jaxunlearn.curvature.random_features import RandomFeatures, cosines
from jaxunlearn.curvature.ridge import LARGEST, Ridge, Rows

WIDTH, OUTPUTS, PENALTY = 70, 3, 1e9


def whole(random, *shape):
    return random.integers(-LARGEST, LARGEST + 1, shape).astype(float)


@given(st.integers(0, 2**31), st.lists(st.tuples(st.integers(0, 200), st.integers(0, 120)), min_size=1, max_size=8))
def test_any_history_leaves_the_sums_and_the_solution_of_the_rows_that_remain(seed, steps):
    random = np.random.default_rng(seed)
    x, t = whole(random, 300, WIDTH), whole(random, 300, OUTPUTS)
    head = Ridge.fit([Rows(x, t)], WIDTH, OUTPUTS, PENALTY)
    for leaving, joining in steps:
        gone = random.permutation(len(x))[: min(leaving + 1, len(x) - 1)]
        new = Rows(whole(random, joining + 1, WIDTH), whole(random, joining + 1, OUTPUTS))
        head = head.changed([Rows(x[gone], t[gone], -1)] * bool(len(gone)) + [new], len(gone) + joining + 1)
        x, t = np.vstack([np.delete(x, gone, 0), new.features]), np.vstack([np.delete(t, gone, 0), new.targets])
    gram, moments = (x.astype(np.int64).T @ each.astype(np.int64) for each in (x, t))
    saved = head.export()
    assert saved["gram"].tobytes() == gram[np.tril_indices(WIDTH)].astype(float).tobytes()
    assert saved["moments"].tobytes() == moments.astype(float).tobytes()
    np.testing.assert_allclose(head.solution, np.linalg.solve(gram + PENALTY * np.eye(WIDTH), moments), atol=1e-12)


def test_a_kept_solution_that_has_drifted_is_refined_against_the_sums():
    random = np.random.default_rng(0)
    x, t = whole(random, 100, WIDTH), whole(random, 100, OUTPUTS)
    head = Ridge.fit([Rows(x, t)], WIDTH, OUTPUTS, PENALTY)
    head.solution[0, 0] += 1e-7
    after = head.changed([Rows(x[:2], t[:2], -1)], 2)
    expected = np.linalg.solve(x[2:].T @ x[2:] + PENALTY * np.eye(WIDTH), x[2:].T @ t[2:])
    np.testing.assert_allclose(after.solution, expected, atol=1e-13)


def test_a_penalty_too_small_for_float64_and_too_many_rows_are_refused():
    x = whole(np.random.default_rng(0), 5, WIDTH)
    with pytest.raises(ju.SolverError, match="l2 is too small"):
        Ridge.fit([Rows(x, x[:, :OUTPUTS])], WIDTH, OUTPUTS, 1e-9)
    with pytest.raises(ju.InputError, match="at most 8,388,608 rows"):
        ridge.require_size(2**23 + 1, WIDTH, OUTPUTS, "")


def test_random_features_approximate_the_gaussian_kernel():
    x = np.random.default_rng(0).normal(size=(20, 6)).astype(np.float32)
    features = RandomFeatures.draw(6, 40_000, 0)(x, 2.5) / LARGEST
    kernel = np.exp(-((x[:, None] - x) ** 2).sum(-1) / (2 * 2.5**2))
    np.testing.assert_allclose(2 * features @ features.T / 40_000, kernel, atol=0.025)


@given(st.integers(0, 2**31), st.floats(-30, 30))
def test_a_row_has_the_same_whole_features_in_any_batch(seed, power):
    random = np.random.default_rng(seed)
    x = (random.normal(size=(9, 33)) * 10 ** (power * random.random((9, 1)))).astype(np.float32)
    features = RandomFeatures.draw(33, 50, seed)
    together = features(x, 1.25)
    assert np.array_equal(together, np.vstack([features(row[None], 1.25) for row in x]))
    assert np.array_equal(together, np.rint(together))
    assert np.abs(together).max() <= LARGEST


def test_no_cosine_is_near_enough_to_a_tie_to_round_otherwise_on_another_machine():
    turn = len(cosines())
    exact = LARGEST * np.cos(2 * np.pi * (np.arange(turn) + 0.5) / turn)
    assert np.abs(exact - cosines()).max() < 0.5 - 1e-8


@pytest.mark.parametrize("l2", [0.01, 1, 100])
def test_a_handful_of_rows_is_solved_like_any_number(l2):
    for seed in range(12):
        random, rows, width = np.random.default_rng(seed), 1 + seed % 4, 512
        x = np.rint(LARGEST * np.cos(random.uniform(0, 7, width) + 0.01 * random.normal(size=(rows, width))))
        t, penalty = LARGEST * np.eye(2)[np.arange(rows) % 2], l2 * width / 2 * LARGEST**2
        by_rows = x.T @ np.linalg.solve(x @ x.T + penalty * np.eye(rows), t)
        solution = Ridge.fit([Rows(x, t)], width, 2, penalty).solution
        assert np.linalg.norm(solution - by_rows) < 1e-11 * np.linalg.norm(by_rows)
