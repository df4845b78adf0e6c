"""The steps of conjugate gradients (Hestenes and Stiefel, 1952), for a right-hand side of length 1 or 0."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxunlearn.core.models.model import PyTree
from jaxunlearn.curvature import trees
from jaxunlearn.curvature.solution import Solution


class State(NamedTuple):
    solution: Solution
    remainder: PyTree
    probe: PyTree  # What H multiplies next: the search direction, or the answer when it is being checked.
    checking: jax.Array
    last_checked: jax.Array
    running: jax.Array


@jax.jit
def start(b: PyTree) -> State:
    length, no = optax.tree.norm(b), jnp.array(False)
    solution = Solution(trees.zeros_like(b), length, jnp.zeros((), jnp.int32), length == 0, no, no)
    return State(solution, b, b, no, jnp.full_like(length, jnp.inf), length > 0)


@jax.jit
def step(state: State, product: PyTree, b: PyTree, damping: jax.Array, rtol: jax.Array, max_steps: int) -> State:
    product = optax.tree.add_scale(trees.cast_like(product, b), damping, state.probe)
    state = state._replace(solution=state.solution._replace(steps=state.solution.steps + 1))
    new = jax.lax.cond(state.checking, _check, _descend, state, product, b, rtol)
    return new._replace(running=new.running & (new.checking | (new.solution.steps < max_steps)))


def _descend(state: State, product: PyTree, b: PyTree, rtol: jax.Array) -> State:
    old = state.solution
    curvature = trees.vdot(state.probe, product)
    rate = old.residual**2 / curvature
    value = optax.tree.add_scale(old.value, rate, state.probe)
    remainder = optax.tree.add_scale(state.remainder, -rate, product)
    residual = optax.tree.norm(remainder)
    checking = residual <= rtol
    direction = optax.tree.add_scale(remainder, (residual / old.residual) ** 2, state.probe)
    probe = optax.tree.where(checking, value, direction)
    moved = state._replace(
        solution=old._replace(value=value, residual=residual), remainder=remainder, probe=probe, checking=checking
    )
    negative = jnp.isfinite(curvature) & (curvature <= 0)
    diverged = ~negative & ~jnp.isfinite(residual)
    stopped = state._replace(
        solution=old._replace(negative_curvature=negative, diverged=diverged), running=jnp.array(False)
    )
    return optax.tree.where(negative | diverged, stopped, moved)


def _check(state: State, product: PyTree, b: PyTree, rtol: jax.Array) -> State:
    """Measure the true residual, since the updated one drifts below it, and restart for as long as that helps."""
    remainder = optax.tree.sub(b, product)
    residual = optax.tree.norm(remainder)
    finite = jnp.isfinite(residual)
    solution = state.solution._replace(
        residual=jnp.where(finite, residual, jnp.inf), converged=residual <= rtol, diverged=~finite
    )
    running = (residual > rtol) & (residual < state.last_checked)
    return State(solution, remainder, remainder, jnp.array(False), residual, running)
