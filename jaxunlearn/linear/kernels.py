"""The summed loss of one block and its derivatives.

θ has one row an output: the coefficients, then the intercept if there is one. Each kernel adds to a running total,
so that a pass over many blocks never waits for the device.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxunlearn.linear.blocks import Block, Dense
from jaxunlearn.linear.losses import LossTerms, Terms, softmax


class Form(NamedTuple):
    terms: LossTerms
    intercept: bool

    @property
    def coupled(self) -> bool:
        """Whether the outputs share one Hessian, rather than each having its own."""
        return self.terms is softmax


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
def slopes(form: Form, z: Array, targets: Array, weights: Array) -> Array:
    """Of the weighted loss, in the outputs z."""
    return weights[:, None] * form.terms(jnp.where(weights[:, None] != 0, z, 0), targets).slope


@_kernel
def add_gradient(form: Form, block: Block, targets: Array, weights: Array, theta: Array, total: Array) -> Array:
    """`total` is the flattened gradient followed by the value."""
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
def add_diagonal(form: Form, block: Block, curvature: Array, weights: Array, total: Array) -> Array:
    own = curvature * (1 - curvature) if form.coupled else curvature
    return total + _backward(form, block.squared(), weights[:, None] * own, total)


@partial(_kernel, donate_argnums=4)
def add_hessian(form: Form, block: Dense, curvature: Array, weights: Array, total: Array) -> Array:
    """`total` has one square matrix an output, or a single one over all of θ if they are coupled."""
    x = jnp.concatenate([block.x, jnp.ones((len(weights), 1))], axis=1) if form.intercept else block.x
    x *= jnp.sqrt(weights)[:, None]
    spread = curvature[:, :, None] * x[:, None, :]
    outputs, width = spread.shape[1:]
    flat = spread.reshape(len(x), -1)
    own = (flat.T @ x).reshape(outputs, width, width)
    if not form.coupled:
        return total + own
    return total + (jax.scipy.linalg.block_diag(*own) - flat.T @ flat)[None]
