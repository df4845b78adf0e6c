"""The summed loss of one block on the device, and its derivatives, as `parts.Part` describes them."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxunlearn.curvature.convex.losses import Terms, squared_hinge
from jaxunlearn.curvature.convex.parts import Form, Survey, error_sizes, kink_gaps
from jaxunlearn.curvature.convex.rows.blocks import Block, Dense

_kernel = partial(jax.jit, static_argnums=0)


def _forward(form: Form, block: Block, theta: Array, rows: int) -> Array:
    return block.times(theta[:, :-1], rows) + theta[:, -1][None] if form.intercept else block.times(theta, rows)


def _backward(form: Form, block: Block, slopes: Array, theta: Array) -> Array:
    coef = block.transposed_times(slopes, theta.shape[1] - form.intercept)
    return jnp.concatenate([coef, slopes.sum(0)[:, None]], axis=1) if form.intercept else coef


@_kernel
def terms(form: Form, block: Block, targets: Array, weights: Array, theta: Array) -> Terms:
    """Unweighted. Rows without weight are evaluated at zero, since 0 · ∞ would not mask them."""
    z = _forward(form, block, theta, len(weights))
    return form.terms(jnp.where(weights[:, None] != 0, z, 0), targets)


@_kernel
def add_gradient(form: Form, block: Block, targets: Array, weights: Array, theta: Array, total: Array) -> Array:
    value, slope, _ = terms(form, block, targets, weights, theta)
    value = jnp.where(weights != 0, weights * value, 0).sum()
    return total + jnp.append(_backward(form, block, weights[:, None] * slope, theta), value)


@_kernel
def add_product(form: Form, block: Block, curvature: Array, weights: Array, vector: Array, total: Array) -> Array:
    change = curvature * jnp.where(weights[:, None] != 0, _forward(form, block, vector, len(weights)), 0)
    if form.coupled:
        change -= curvature * change.sum(1, keepdims=True)
    return total + _backward(form, block, weights[:, None] * change, vector)


@_kernel
def narrowed(dtype: Any, arrays: Any) -> Any:
    return jax.tree.map(lambda array: array.astype(dtype), arrays)


@_kernel
def add_diagonal(form: Form, block: Block, curvature: Array, weights: Array, total: Array) -> Array:
    own = curvature * (1 - curvature) if form.coupled else curvature
    return total + _backward(form, block.mapped(jnp.square), weights[:, None] * own, total)


@_kernel
def add_survey(form: Form, block: Block, targets: Array, weights: Array, theta: Array, total: Survey) -> Survey:
    present, absolute = weights[:, None] != 0, block.mapped(jnp.abs)
    z = jnp.where(present, _forward(form, block, theta, len(weights)), 0)
    size = jnp.where(present, _forward(form, absolute, jnp.abs(theta), len(weights)), 0)
    _, slope, curvature = form.terms(z, targets)
    errors, own = error_sizes(form, slope, curvature, size)
    total = total._replace(magnitude=total.magnitude + _backward(form, absolute, weights[:, None] * errors, theta))
    if form.terms is squared_hinge:
        total = total._replace(reach=jnp.minimum(total.reach, kink_gaps(z, targets, size).min()))
    if not form.intercept:
        return total
    norms = jnp.where(present, block.row_squares(len(weights), theta.shape[1] - 1), 0)
    pairs = curvature.T @ (weights[:, None] * curvature) if form.coupled else weights @ curvature
    return total._replace(trace=total.trace + (weights[:, None] * own * norms).sum(), pairs=total.pairs + pairs)


@partial(_kernel, donate_argnums=4)
def add_hessian(form: Form, block: Dense, curvature: Array, weights: Array, total: Array) -> Array:
    x = jnp.concatenate([block.columns, jnp.ones((1, len(weights)))]) if form.intercept else block.columns
    if curvature.shape[1] == 1:
        x *= jnp.sqrt(weights * curvature[:, 0])
        return total + x @ x.T
    x *= jnp.sqrt(weights)
    spread = (curvature.T[:, None] * x).reshape(-1, len(weights))
    own = (spread @ x.T).reshape(-1, len(x), len(x))
    return total + (jax.scipy.linalg.block_diag(*own) - spread @ spread.T if form.coupled else own)


@jax.jit
def invert(hessians: Array) -> tuple[Array, Array]:
    # A unit diagonal makes the accuracy independent of the features' scales.
    scale = jax.lax.rsqrt(jnp.diagonal(hessians, axis1=1, axis2=2))
    scaling = scale[:, :, None] * scale[:, None, :]
    identity = jnp.broadcast_to(jnp.eye(hessians.shape[1]), hessians.shape)
    scaled = hessians * scaling
    root = jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(scaled), identity, lower=True)
    inverses = root.mT @ root
    return inverses * scaling, jnp.abs(scaled).sum(-1).max() * jnp.abs(inverses).sum(-1).max()
