"""Solving (H + damping · I) v = b from products with H, in a compiled loop or in a Python one."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxunlearn.core.errors import InputError, require_count, require_number
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.curvature import conjugate, neumann, power, trees
from jaxunlearn.curvature.solution import Solution, rescaled

Matvec: TypeAlias = Callable[..., PyTree]
Number: TypeAlias = float | jax.Array

# The series is stable up to twice its scale. A batch that was not looked at may be steeper than those that were.
_MARGIN = 1.1
_MARGIN_SAMPLED = 2.0
# Power iteration needs one matrix for a few steps in a row. The wider margin allows a rougher estimate.
_STEPS_A_BATCH = 3
_POWER_STEPS, _POWER_STEPS_SAMPLED = 15, 9

_unit = jax.jit(trees.unit)
_cast_like = jax.jit(trees.cast_like)


def cg(
    matvec: Matvec,
    b: PyTree,
    *,
    damping: Number = 0.0,
    rtol: Number | None = None,
    max_steps: int = 1000,
    compiled: bool = True,
) -> Solution:
    """Solve (H + damping · I) v = b by conjugate gradients, where `matvec(v)` is H v and H is symmetric.

    It stops at the first direction whose curvature is not positive. Convergence is confirmed against the true
    residual, which may take one product more than `max_steps`. `rtol` is by default 1e-4, or the machine epsilon of
    `b` if that has 16 bits. On an accelerator, `matvec` multiplies float32 in full unless you have set a precision.

    With `compiled=False` the loop runs in Python, outside any `jit`. That suits a `matvec` that reads host data, or
    has convolutions on a CPU, where XLA's gradient is 25 to 50 times slower inside a compiled loop.
    """
    damping, rtol = _settings(b, damping, rtol, max_steps)
    unit, length = _unit(b)

    def step(state: conjugate.State) -> conjugate.State:
        return conjugate.step(state, _product(matvec, state.probe, b), unit, damping, rtol, max_steps)

    return rescaled(_run(step, conjugate.start(unit), compiled).solution, length, b)


def lissa(
    matvec: Matvec,
    b: PyTree,
    *,
    damping: Number,
    scale: Number | None = None,
    key: jax.Array | None = None,
    rtol: Number | None = None,
    max_steps: int = 1000,
    compiled: bool = True,
) -> Solution:
    """Solve (H + damping · I) v = b by LiSSA (Agarwal et al., 2017): v ← v + (b − (H + damping · I) v) / scale.

    `scale` must exceed half the largest curvature; None estimates it with up to 15 more products. With a `key`,
    `matvec(v, key)` is an unbiased sample of H v, and the answer is the mean of the second half of the iterates.
    Code that writes (1 − d) v and divides H by s has `damping` = d · s. `rtol` and `compiled` are as in `cg`.
    """
    damping, rtol = _settings(b, damping, rtol, max_steps)
    scale_key, key = (None, None) if key is None else jax.random.split(key)
    if scale is None:
        scale = stable_scale(matvec, b, damping=damping, key=scale_key, compiled=compiled)
    else:
        scale = _number("scale", scale, b, zero=False)
    unit, length = _unit(b)

    def step(state: neumann.State) -> neumann.State:
        product = _product(matvec, state.probe, b, key, state.solution.steps)
        return neumann.step(state, product, unit, damping, rtol, max_steps)

    return rescaled(_run(step, neumann.start(unit, scale, sampled=key is not None), compiled).solution, length, b)


def stable_scale(matvec: Matvec, like: PyTree, *, damping: Number, key: jax.Array | None, compiled: bool) -> jax.Array:
    """A `scale` for LiSSA: the largest curvature, with a margin."""
    steps, margin = (_POWER_STEPS, _MARGIN) if key is None else (_POWER_STEPS_SAMPLED, _MARGIN_SAMPLED)
    scale = margin * largest_curvature(matvec, like, steps=steps, key=key, compiled=compiled) + damping
    return jnp.where(scale > 0, scale, 1)


def largest_curvature(
    matvec: Matvec, like: PyTree, *, steps: int = 15, key: jax.Array | None = None, compiled: bool = True
) -> jax.Array:
    """A lower estimate of H's largest absolute eigenvalue; with a `key`, the largest over a few batches."""
    require_count("steps", steps)

    def step(state: power.State) -> power.State:
        return power.step(state, _product(matvec, state.probe, like, key, state.steps // _STEPS_A_BATCH), steps)

    return _run(step, power.start(like), compiled).largest


def _run(step: Callable[[Any], Any], state: Any, compiled: bool) -> Any:
    if compiled:
        return jax.lax.while_loop(lambda state: state.running, step, state)
    while state.running:
        state = step(state)
    return state


def _product(
    matvec: Matvec, vector: PyTree, like: PyTree, key: jax.Array | None = None, draw: jax.Array | int = 0
) -> PyTree:
    vector = _cast_like(vector, like)
    # By default an accelerator rounds float32 factors to 10 bits or fewer, and the residual would stall near 1e-3.
    full = None if jax.default_backend() == "cpu" else "highest"
    with jax.default_matmul_precision(jax.default_matmul_precision.value or full):
        product = matvec(vector) if key is None else matvec(vector, jax.random.fold_in(key, draw))
    trees.require_alike("The result of matvec", product, "b", like)
    return product


def _settings(b: PyTree, damping: Number, rtol: Number | None, max_steps: int) -> tuple[jax.Array, jax.Array]:
    if not jax.tree.leaves(b):
        raise InputError(f"b must hold at least one array, not {b!r}.")
    if not isinstance(max_steps, jax.Array):
        require_count("max_steps", max_steps)
    if rtol is None:  # each product is rounded to the types of `b`
        rtol = max(1e-4, *(float(jnp.finfo(jnp.result_type(leaf, 0.0)).eps) for leaf in jax.tree.leaves(b)))
    return _number("damping", damping, b, zero=True), _number("rtol", rtol, b, zero=True)


def _number(name: str, value: Number, b: PyTree, *, zero: bool) -> jax.Array:
    # An array may be traced, and then has no value to check.
    if not isinstance(value, jax.Array):
        require_number(name, value, zero=zero)
    return jnp.asarray(value, trees.wide_dtype(b))
