"""Curvature times a vector, without the matrix.

Only reverse mode is used on the caller's network, because forward mode does not pass through `jax.custom_vjp`.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from jaxunlearn.core.models.model import PyTree
from jaxunlearn.core.models.paths import Layers, selected
from jaxunlearn.curvature import trees


def hvp(loss_fn: Callable[..., jax.Array], params: PyTree, vector: PyTree, *args: Any, layers: Layers = None) -> PyTree:
    """H · `vector`, where H = ∇²`loss_fn(params, *args)` (Pearlmutter, 1994), in the types of `params`.

    With `layers`, H is the block of those layers: the rest of `vector` is ignored and the rest of the result is zero.
    """
    chosen, direction, into = _choose(params, vector, layers)
    product = hessian_at(lambda leaves: loss_fn(into(params, leaves), *args), chosen)(direction)
    return into(optax.tree.zeros_like(params), product)


def gauss_newton_product(
    outputs_fn: Callable[..., PyTree],
    loss_fn: Callable[..., jax.Array],
    params: PyTree,
    vector: PyTree,
    *args: Any,
    layers: Layers = None,
) -> PyTree:
    """JᵀLJ · `vector`: J is the Jacobian of `outputs_fn(params, *args)`, L the Hessian of `loss_fn(outputs, *args)`.

    Unlike the Hessian it has no negative curvature if the loss is convex in the outputs (Schraudolph, 2002).
    `layers` is as in `hvp`.
    """
    chosen, direction, into = _choose(params, vector, layers)
    times = gauss_newton_at(
        lambda leaves: outputs_fn(into(params, leaves), *args), lambda outputs: loss_fn(outputs, *args), chosen
    )
    return into(optax.tree.zeros_like(params), times(direction))


def hessian_at(loss_fn: Callable[[PyTree], jax.Array], params: PyTree) -> Partial:
    """v ↦ H · v, as a pytree that holds all that does not depend on v. So `jit` can return it, for many products."""
    # H is symmetric, so vᵀH is Hv.
    return Partial(_pulled_back, jax.vjp(jax.grad(loss_fn), params)[1])


def gauss_newton_at(
    outputs_fn: Callable[[PyTree], PyTree], loss_fn: Callable[[PyTree], jax.Array], params: PyTree
) -> Partial:
    """v ↦ JᵀLJ · v, as in `hessian_at`."""
    outputs, pull_back = jax.vjp(outputs_fn, params)
    return Partial(_gauss_newton, outputs, pull_back, hessian_at(loss_fn, trees.widened(outputs)))


def _pulled_back(pull_back: Callable[[PyTree], PyTree], vector: PyTree) -> PyTree:
    return pull_back(vector)[0]


def _gauss_newton(outputs: PyTree, pull_back: Callable[[PyTree], PyTree], curve: Partial, vector: PyTree) -> PyTree:
    # The pull-back is the linear map Jᵀ, so its own pull-back is J.
    (pushed,) = jax.vjp(pull_back, optax.tree.zeros_like(outputs))[1]((vector,))
    return pull_back(trees.cast_like(curve(trees.widened(pushed)), outputs))[0]


def _choose(
    params: PyTree, vector: PyTree, layers: Layers
) -> tuple[list[jax.Array], list[jax.Array], Callable[[PyTree, list[jax.Array]], PyTree]]:
    """The chosen leaves of both trees, and a function that puts such leaves back into a whole tree."""
    trees.require_alike("vector", vector, "params", params)
    flags = selected(params, layers)

    def into(tree: PyTree, chosen: list[jax.Array]) -> PyTree:
        leaves, structure = jax.tree.flatten(tree)
        new = iter(chosen)
        merged = [next(new) if flag else leaf for flag, leaf in zip(flags, leaves, strict=True)]
        return jax.tree.unflatten(structure, merged)

    chosen = [jnp.asarray(leaf) for leaf in compress(jax.tree.leaves(params), flags)]
    return chosen, trees.cast_like(list(compress(jax.tree.leaves(vector), flags)), chosen), into
