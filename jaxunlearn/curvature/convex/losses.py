"""Each loss with its first two derivatives in the outputs z, of shape (rows, outputs).

Classification targets are class indices. A single output stands for the second of two classes. The arrays may be
JAX's or NumPy's.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple


class Terms(NamedTuple):
    value: Any
    slope: Any
    # The second derivative is diag(curvature), less curvature · curvatureᵀ for the softmax.
    curvature: Any


def logistic(z: Any, targets: Any) -> Terms:
    xp, signs = z.__array_namespace__(), signs_of(z, targets)
    margin = signs * z
    tail = xp.exp(-xp.abs(margin))
    wrong = xp.where(margin > 0, tail, 1.0) / (1 + tail)
    return Terms((xp.maximum(-margin, 0) + xp.log1p(tail)).sum(1), -signs * wrong, tail / (1 + tail) ** 2)


def softmax(z: Any, targets: Any) -> Terms:
    xp, true = z.__array_namespace__(), signs_of(z, targets) > 0
    z = z - z.max(1, keepdims=True)
    odds = xp.exp(z)
    # For a confident row 1 − p would round to nothing, so the other classes are summed instead.
    own, others = xp.where(true, odds, 0).sum(1), xp.where(true, 0, odds).sum(1)
    total = (own + others)[:, None]
    value = xp.log1p(own - 1 + others) - xp.where(true, z, 0).sum(1)
    return Terms(value, xp.where(true, -others[:, None], odds) / total, odds / total)


def squared(z: Any, targets: Any) -> Terms:
    error = z - targets.reshape(z.shape)
    return Terms((error**2).sum(1) / 2, error, z.__array_namespace__().ones_like(z))


def squared_hinge(z: Any, targets: Any, low: Any = 0.0) -> Terms:
    """`low` is what rounding took from z. On separable rows the whole slack can be smaller than that."""
    xp, signs = z.__array_namespace__(), signs_of(z, targets)
    slack = xp.maximum((1 - signs * z) - signs * low, 0)
    return Terms((slack**2).sum(1), -2 * signs * slack, xp.where(slack > 0, 2.0, 0.0))


def signs_of(z: Any, targets: Any) -> Any:
    xp = z.__array_namespace__()
    positive = xp.arange(z.shape[1]) if z.shape[1] > 1 else xp.asarray([1])
    return xp.where(targets[:, None] == positive[None, :], 1.0, -1.0).astype(z.dtype)


LossTerms = Callable[..., Terms]
NAMES = {"logistic": logistic, "squared": squared, "squared_hinge": squared_hinge}


def terms_for(name: str, outputs: int) -> LossTerms:
    return softmax if name == "logistic" and outputs > 1 else NAMES[name]


@dataclasses.dataclass(frozen=True)
class RowLoss:
    """`Model.loss` for a linear model. A class that the model does not have (index −1) costs infinity."""

    name: str

    def __call__(self, outputs: Any, targets: Any) -> Any:
        import jax.numpy as jnp  # a solve on the host starts without JAX

        z = jnp.asarray(outputs).reshape(len(outputs), -1)
        value = terms_for(self.name, z.shape[1])(z, targets).value
        return value if self.name == "squared" else jnp.where(targets < 0, jnp.inf, value)
