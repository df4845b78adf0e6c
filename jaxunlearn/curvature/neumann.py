"""The steps of LiSSA's Neumann series, v ← v + (b − (H + damping · I) v) / scale, for b of length 1 or 0."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxunlearn.core.models.model import PyTree
from jaxunlearn.curvature import trees
from jaxunlearn.curvature.solution import Solution

# A convergent series never raises its residual above 1, but one batch's residual can be far above the mean's.
_BLOWN_UP = 10.0
_BLOWN_UP_SAMPLED = 1e4
# Fewer batches say too little about their own variance.
_FEWEST_AVERAGED = 10


class Window(NamedTuple):
    """Running moments of the sampled iterates that are averaged."""

    remainder: PyTree
    spread: jax.Array
    curvature: jax.Array


class State(NamedTuple):
    solution: Solution
    probe: PyTree
    window: Window | None
    running: jax.Array


@jax.jit(static_argnames="sampled")
def start(b: PyTree, scale: jax.Array, *, sampled: bool) -> State:
    length, no = optax.tree.norm(b), jnp.array(False)
    solution = Solution(trees.zeros_like(b), length, jnp.zeros((), jnp.int32), length == 0, no, no, scale)
    window = Window(trees.zeros_like(b), jnp.zeros_like(length), jnp.zeros_like(length)) if sampled else None
    return State(solution, optax.tree.scale(1 / scale, b), window, length > 0)


@jax.jit
def step(state: State, product: PyTree, b: PyTree, damping: jax.Array, rtol: jax.Array, max_steps: int) -> State:
    product = optax.tree.add_scale(trees.cast_like(product, b), damping, state.probe)
    remainder, curvature = optax.tree.sub(b, product), trees.vdot(state.probe, product)
    solution = state.solution._replace(steps=state.solution.steps + 1)
    if state.window is None:
        solution, window = _keep_best(solution, state.probe, remainder, curvature, rtol), None
    else:
        solution, window = _average(solution, state.window, state.probe, remainder, curvature, rtol, max_steps)
    stop = solution.converged | solution.diverged | solution.negative_curvature | (solution.steps >= max_steps)
    assert solution.scale is not None
    return State(solution, optax.tree.add_scale(state.probe, 1 / solution.scale, remainder), window, ~stop)


def _keep_best(old: Solution, probe: PyTree, remainder: PyTree, curvature: jax.Array, rtol: jax.Array) -> Solution:
    residual = optax.tree.norm(remainder)
    better, negative = residual < old.residual, jnp.isfinite(curvature) & (curvature <= 0)
    return old._replace(
        value=optax.tree.where(better, probe, old.value),
        residual=jnp.where(better, residual, old.residual),
        converged=residual <= rtol,
        diverged=~(residual <= _BLOWN_UP),
        negative_curvature=negative,
    )


def _average(
    old: Solution,
    window: Window,
    probe: PyTree,
    remainder: PyTree,
    curvature: jax.Array,
    rtol: jax.Array,
    max_steps: int,
) -> tuple[Solution, Window]:
    """Average the second half of the iterates (Polyak and Juditsky, 1992): single ones never settle."""
    count = jnp.maximum(old.steps - max_steps // 2, 1).astype(curvature.dtype)
    surprise = optax.tree.sub(remainder, window.remainder)
    window = Window(
        optax.tree.add_scale(window.remainder, 1 / count, surprise),
        jnp.where(count > 1, window.spread + (1 - 1 / count) * optax.tree.norm(surprise, squared=True), 0),
        window.curvature + (curvature - window.curvature) / count,
    )
    # The sampled remainders telescope, so their mean alone would hide the sampling error.
    residual = jnp.sqrt(optax.tree.norm(window.remainder, squared=True) + window.spread / count**2)
    value = optax.tree.add_scale(old.value, 1 / count, optax.tree.sub(probe, old.value))
    diverged = ~(optax.tree.norm(remainder, squared=True) <= _BLOWN_UP_SAMPLED**2)
    # One batch may curve downwards where the mean does not, so that alone is no reason to stop.
    negative = jnp.where(diverged, curvature < 0, (old.steps >= max_steps) & (window.curvature <= 0))
    solution = old._replace(
        value=optax.tree.where(diverged, optax.tree.zeros_like(value), value),
        residual=jnp.where(diverged, 1, residual),
        converged=(count >= _FEWEST_AVERAGED) & (residual <= rtol),
        diverged=diverged,
        negative_curvature=negative,
    )
    return solution, window
