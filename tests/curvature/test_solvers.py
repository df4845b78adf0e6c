from functools import partial

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.curvature import cg, hvp, lissa
from jaxunlearn.curvature.solvers import largest_curvature

RNG = np.random.default_rng(0)
ROWS, B = RNG.normal(size=(10, 4)), RNG.normal(size=4)
HESSIAN = ROWS.T @ ROWS / 10
each_solver = pytest.mark.parametrize("solve", [cg, lissa], ids=["cg", "lissa"])


def dense(v):
    return jnp.asarray(HESSIAN) @ v


@partial(jax.jit, static_argnums=0)
def solved(solve, matrix, b, **settings):
    """One program for each solver and size, since compiling takes nearly all the time."""
    return solve(lambda v, *_: matrix @ v, b, **settings)


def run(solve, matrix, b=(1, 1), **settings):
    """A pair stands for a diagonal matrix. Both it and a pair in `b` are repeated, to the size of the others."""
    matrix = np.diag(np.resize(matrix, 4)) if np.ndim(matrix) == 1 else matrix
    settings = {"damping": 0.0, "rtol": 1e-4, "max_steps": 1000} | settings
    return jax.device_get(solved(solve, np.float32(matrix), np.float32(np.resize(b, len(matrix))), **settings))


def sampled(size):
    def matvec(v, key):
        """Of `size` neighbouring rows."""
        chosen = (jnp.arange(10) + (10 * jax.random.uniform(key)).astype(int)) % 10 < size
        return ROWS.T @ (chosen * (ROWS @ v)) / size

    return matvec


@jax.jit
def solved_by_batches(size):
    return lissa(sampled(size), B, damping=0.5, key=jax.random.key(0), max_steps=20_000)


def has_no_nan(solution):
    return not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(solution))


@each_solver
def test_a_jitted_solve_over_a_pytree_matches_float64(solve):
    def loss(params):
        return jnp.mean((ROWS[:, :3] @ params["w"] + ROWS[:, 3] * params["c"]) ** 2) / 2

    jitted = jax.jit(lambda b, damping: solve(partial(hvp, loss, b), b, damping=damping, rtol=1e-5))
    solution = jitted({"w": B[:3], "c": B[3]}, 0.1)
    value, matrix = np.append(solution.value["w"], solution.value["c"]), HESSIAN + 0.1 * np.eye(4)
    np.testing.assert_allclose(value, np.linalg.solve(matrix, B), rtol=1e-3)
    assert solution.residual == pytest.approx(np.linalg.norm(B - matrix @ value) / np.linalg.norm(B), abs=1e-6)
    assert (solution.converged, solution.diverged, solution.negative_curvature) == (True, False, False)


@each_solver
def test_float64_is_kept(solve):
    with jax.enable_x64(True):
        value = solved(solve, HESSIAN, B, damping=0.1, rtol=1e-12).value
    np.testing.assert_allclose(value, np.linalg.solve(HESSIAN + 0.1 * np.eye(4), B), rtol=1e-10)


def test_cg_matches_lineax_in_as_many_steps_as_dimensions():
    operator = lineax.MatrixLinearOperator(jnp.asarray(HESSIAN), lineax.positive_semidefinite_tag)
    expected = lineax.linear_solve(operator, jnp.asarray(B), lineax.CG(rtol=1e-5, atol=1e-5)).value
    solution = run(cg, HESSIAN, B)
    np.testing.assert_allclose(solution.value, expected, rtol=1e-3)
    assert solution.steps == 4 + 1


def test_cg_does_not_claim_more_than_float32_can_give():
    basis = np.linalg.qr(np.random.default_rng(1).normal(size=(20, 20)))[0]
    matrix = basis * np.logspace(0, 5, 20) @ basis.T
    solution = run(cg, matrix, rtol=1e-7, max_steps=5000)
    assert not solution.converged
    assert 1e-6 < solution.residual < 1e-1
    assert solution.steps < 5000


@pytest.mark.parametrize(("damping", "expected"), [(0.0, [1, 0.25]), (0.1 * 10, [0.5, 0.2])])
def test_lissa_reaches_the_limits_worked_by_hand(damping, expected):
    solution = run(lissa, (1, 4), damping=damping, scale=10.0)
    np.testing.assert_allclose(solution.value[:2], expected, rtol=1e-3)
    assert (solution.converged, solution.scale) == (True, 10)


@pytest.mark.parametrize(("steepest", "scale"), [(4, 1.0), (1000, 10.0)])
@pytest.mark.parametrize("seed", [None, 0])
def test_lissa_reports_a_scale_that_is_too_small(steepest, scale, seed):
    solution = run(lissa, (1, steepest), scale=scale, **({} if seed is None else {"key": jax.random.key(seed)}))
    assert (solution.converged, solution.diverged, solution.negative_curvature) == (False, True, False)
    assert np.abs(solution.value).max() <= 1
    assert has_no_nan(solution)


def test_lissa_finds_its_scale():
    solution = run(lissa, (1, 1000), max_steps=20_000)
    assert solution.converged
    assert 1000 <= solution.scale <= 1200
    np.testing.assert_allclose(solution.value[:2], [1, 1e-3], rtol=1e-3)


@pytest.mark.parametrize("size", [1, 3, 10])
def test_every_batch_size_gives_the_dense_solve(size):
    solution = jax.device_get(solved_by_batches(size))
    matrix = HESSIAN + 0.5 * np.eye(4)
    expected = np.linalg.solve(matrix, B)
    assert np.linalg.norm(solution.value - expected) < 0.04 * np.linalg.norm(expected)
    assert solution.converged == (size == 10)
    if size < 10:
        true_residual = np.linalg.norm(B - matrix @ solution.value) / np.linalg.norm(B)
        assert true_residual / 4 < solution.residual < true_residual * 4


@each_solver
def test_right_hand_sides_of_any_length_solve_under_vmap(solve):
    sides = np.outer([0, 1e-30, 1e-6, 1e3, 1e30], B / np.linalg.norm(B))
    solutions = jax.device_get(jax.jit(jax.vmap(lambda b: solve(dense, b, damping=0.1, rtol=1e-5)))(sides))
    np.testing.assert_allclose(solutions.value, np.linalg.solve(HESSIAN + 0.1 * np.eye(4), sides.T).T, rtol=1e-3)
    assert solutions.converged.all()
    assert solutions.steps[0] == 0


@each_solver
@pytest.mark.parametrize("b", [(1.0, 1.0), (1.0, 0.1)])
def test_negative_curvature_is_reported_and_damping_cures_it(solve, b):
    solution = run(solve, (1, -1), b)
    assert (solution.converged, solution.negative_curvature) == (False, True)
    assert has_no_nan(solution)
    np.testing.assert_allclose(run(solve, (1, -1), b, damping=2.0).value[:2], np.divide(b, [3, 1]), rtol=2e-3)


def test_sampled_lissa_reports_negative_curvature():
    solution = run(lissa, (1, -1), scale=2.0, key=jax.random.key(0))
    assert (solution.converged, solution.negative_curvature) == (False, True)


@each_solver
def test_values_that_are_not_finite_are_reported_and_not_returned(solve):
    for bad in ((1, np.nan), (1, np.inf)):
        for solution in (run(solve, bad), run(solve, (1, 1), bad)):
            assert (solution.converged, solution.diverged) == (False, True)
            assert has_no_nan(solution)


@each_solver
def test_running_out_of_steps_is_not_convergence(solve):
    solution = run(solve, HESSIAN, B, max_steps=2)
    assert (solution.steps, solution.converged, solution.diverged) == (2, False, False)
    assert solution.residual == pytest.approx(np.linalg.norm(B - HESSIAN @ solution.value) / np.linalg.norm(B), 1e-4)


@each_solver
def test_bfloat16_is_summed_in_float32_and_kept(solve):
    entries = np.tile(np.array([1, 2, 4], jnp.bfloat16), 1000)
    solution = jax.jit(lambda b: solve(lambda v: entries * v, b, damping=0.0, rtol=1e-2))(np.ones_like(entries))
    assert (solution.value.dtype, solution.residual.dtype, solution.converged) == (jnp.bfloat16, jnp.float32, True)
    np.testing.assert_allclose(np.float32(solution.value), 1 / np.float32(entries), rtol=0.03)


def test_the_host_loop_takes_a_numpy_matvec_and_the_same_steps():
    def with_numpy(v):
        return np.float32(HESSIAN) @ np.asarray(v)

    for solver in (cg, lissa):
        ours, theirs = solver(with_numpy, B, damping=0.1, compiled=False), run(solver, HESSIAN, B, damping=0.1)
        np.testing.assert_allclose(ours.value, theirs.value, rtol=1e-4)
        assert ours.steps == theirs.steps
    settings = {"damping": 0.5, "key": jax.random.key(0), "max_steps": 30}
    ours, theirs = lissa(jax.jit(sampled(3)), B, **settings, compiled=False), lissa(sampled(3), B, **settings)
    np.testing.assert_allclose(ours.value, theirs.value, rtol=1e-4)
    largest = largest_curvature(with_numpy, B, steps=40, compiled=False)
    assert largest == pytest.approx(np.linalg.eigvalsh(HESSIAN)[-1], 1e-3)


@pytest.mark.parametrize("setting", [{"damping": -1.0}, {"scale": 0}, {"rtol": float("nan")}, {"max_steps": 0}])
def test_bad_settings_are_named(setting):
    with pytest.raises(ju.InputError, match=next(iter(setting))):
        lissa(dense, B, **{"damping": 0.0, **setting})


@each_solver
def test_a_product_of_the_wrong_shape_is_refused(solve):
    with pytest.raises(ju.InputError, match="result of matvec"):
        solve(jnp.sum, B, damping=0.0)
