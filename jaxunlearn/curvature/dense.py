"""The Hessian as a matrix, for models small enough to hold one. Rows follow `jax.flatten_util.ravel_pytree`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxunlearn.core import shards
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.model import PyTree


def dense_hessian(loss_fn: Callable[..., jax.Array], params: PyTree, *args: Any) -> jax.Array:
    """∇²`loss_fn(params, *args)` as a square matrix over the flattened parameters."""
    flat, unravel = _flat(params)
    with jax.default_matmul_precision("highest"):
        return jax.hessian(lambda vector: loss_fn(unravel(vector), *args))(flat)


def inverse_hessian(loss_fn: Callable[..., jax.Array], params: PyTree, *args: Any, damping: float = 0.0) -> jax.Array:
    """(H + damping · I)⁻¹, in at least float32. H may be indefinite; if it is singular, add damping."""
    hessian = dense_hessian(loss_fn, params, *args)
    hessian = hessian.astype(jnp.promote_types(hessian.dtype, jnp.float32))
    return jnp.linalg.inv(hessian + damping * jnp.eye(len(hessian), dtype=hessian.dtype))


def influence_step(params: PyTree, gradient_change: PyTree, inverse: jax.Array) -> PyTree:
    """The second-order update θ − H⁻¹G (Warnecke et al., 2023).

    G is the summed gradient of the replacement rows less that of the forget rows, shaped like `params`.
    """
    flat, unravel = _flat(params)
    change, _ = _flat(gradient_change)
    if change.shape != flat.shape or inverse.shape != (flat.size, flat.size):
        raise InputError(
            f"{flat.size} weights need a gradient of that size and a square inverse, "
            f"not {change.size} and {inverse.shape}."
        )
    return unravel((flat - jnp.matmul(inverse, change, precision="highest")).astype(flat.dtype))


def _flat(tree: PyTree) -> tuple[jax.Array, Callable[[jax.Array], PyTree]]:
    shards.require_whole(tree, "A dense Hessian", "ju.curvature.hvp or gauss_newton_product, with cg or lissa")
    return ravel_pytree(tree)
