"""Curvature times a vector, without the matrix.

Only reverse mode is used on the caller's network, because forward mode does not pass through `jax.custom_vjp`.
"""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from jaxunlearn.core import shards
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.core.models.paths import Layers, selected
from jaxunlearn.curvature import trees

# From the chosen leaves to all the weights.
_Whole: TypeAlias = Callable[[list[jax.Array]], PyTree]


def hvp(loss_fn: Callable[..., jax.Array], params: PyTree, vector: PyTree, *args: Any, layers: Layers = None) -> PyTree:
    """H · `vector`, where H = ∇²`loss_fn(params, *args)` (Pearlmutter, 1994), in the types of `params`.

    With `layers`, H is the block of those layers: the rest of `vector` is ignored and the rest of the result is zero.
    """

    def at(chosen: list[jax.Array], whole: _Whole, *args: Any) -> Partial:
        return hessian_at(lambda leaves: loss_fn(whole(leaves), *args), chosen)

    return _product(at, params, vector, args, layers)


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

    def at(chosen: list[jax.Array], whole: _Whole, *args: Any) -> Partial:
        return gauss_newton_at(
            lambda leaves: outputs_fn(whole(leaves), *args), lambda outputs: loss_fn(outputs, *args), chosen
        )

    return _product(at, params, vector, args, layers)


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


def _product(at: Callable[..., Partial], params: PyTree, vector: PyTree, args: Any, layers: Layers) -> PyTree:
    """`at(chosen, whole, *args)` times the chosen leaves of `vector`, with zeros for the other leaves."""
    trees.require_alike("vector", vector, "params", params)
    flags, (others, structure) = selected(params, layers), jax.tree.flatten(args)

    def into(tree: PyTree, chosen: list[jax.Array]) -> PyTree:
        new = iter(chosen)
        merged = [next(new) if flag else leaf for flag, leaf in zip(flags, jax.tree.leaves(tree), strict=True)]
        return jax.tree.unflatten(jax.tree.structure(tree), merged)

    def multiply(params: PyTree, vector: PyTree, arrays: dict[int, jax.Array]) -> PyTree:
        chosen = [jnp.asarray(leaf) for leaf in compress(jax.tree.leaves(params), flags)]
        direction = trees.cast_like(list(compress(jax.tree.leaves(vector), flags)), chosen)
        given = jax.tree.unflatten(structure, [arrays.get(place, leaf) for place, leaf in enumerate(others)])
        product = at(chosen, partial(into, params), *given)(trees.sharded_like(direction, chosen))
        return trees.sharded_like(into(optax.tree.zeros_like(params), product), params)

    if not shards.any_split(params):
        return multiply(params, vector, {})
    # Run one at a time, an operation would not know where its result is to go, and might make a whole gradient.
    arrays = {place: leaf for place, leaf in enumerate(others) if isinstance(leaf, jax.Array)}
    return jax.jit(multiply, out_shardings=jax.tree.map(shards.named_sharding, params))(params, vector, arrays)
