"""Each loss with its first two derivatives in the outputs z, of shape (rows, outputs).

Classification targets are class indices. A single output stands for the second of two classes.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Terms(NamedTuple):
    value: Array
    slope: Array
    # The second derivative is diag(curvature), less curvature · curvatureᵀ for the softmax.
    curvature: Array


def logistic(z: Array, targets: Array) -> Terms:
    signs = _signs(z, targets)
    margin = signs * z
    tail = jnp.exp(-jnp.abs(margin))
    wrong = jnp.where(margin > 0, tail, 1.0) / (1 + tail)
    return Terms((jnp.maximum(-margin, 0) + jnp.log1p(tail)).sum(1), -signs * wrong, tail / (1 + tail) ** 2)


def softmax(z: Array, targets: Array) -> Terms:
    true = _signs(z, targets) > 0
    z = z - jax.lax.stop_gradient(z.max(1, keepdims=True))
    odds = jnp.exp(z)
    # For a confident row 1 − p would round to nothing, so the other classes are summed instead.
    own, others = jnp.where(true, odds, 0).sum(1), jnp.where(true, 0, odds).sum(1)
    total = (own + others)[:, None]
    value = jnp.log1p(own - 1 + others) - jnp.where(true, z, 0).sum(1)
    return Terms(value, jnp.where(true, -others[:, None], odds) / total, odds / total)


def squared(z: Array, targets: Array) -> Terms:
    error = z - targets.reshape(z.shape)
    return Terms((error**2).sum(1) / 2, error, jnp.ones_like(z))


def squared_hinge(z: Array, targets: Array) -> Terms:
    signs = _signs(z, targets)
    slack = jnp.maximum(1 - signs * z, 0)
    return Terms((slack**2).sum(1), -2 * signs * slack, jnp.where(slack > 0, 2.0, 0.0))


def _signs(z: Array, targets: Array) -> Array:
    positive = jnp.arange(z.shape[1]) if z.shape[1] > 1 else jnp.array([1])
    return jnp.where(targets[:, None] == positive[None, :], 1.0, -1.0).astype(z.dtype)


LossTerms = Callable[[Array, Array], Terms]
NAMES = {"logistic": logistic, "squared": squared, "squared_hinge": squared_hinge}


def terms_for(name: str, outputs: int) -> LossTerms:
    return softmax if name == "logistic" and outputs > 1 else NAMES[name]


@dataclasses.dataclass(frozen=True)
class RowLoss:
    """`Model.loss` for a linear model. A class that the model does not have (index −1) costs infinity."""

    name: str

    def __call__(self, outputs: Array, targets: Array) -> Array:
        z = outputs.reshape(len(outputs), -1)
        value = terms_for(self.name, z.shape[1])(z, targets).value
        return value if self.name == "squared" else jnp.where(targets < 0, jnp.inf, value)
