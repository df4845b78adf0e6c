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
    total = 1 + tail
    wrong = xp.maximum(tail, (margin <= 0).astype(z.dtype)) / total
    return Terms((xp.maximum(-margin, 0) + xp.log1p(tail)).sum(1), -signs * wrong, tail / total**2)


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


def squared_signs(z: Any, targets: Any) -> Terms:
    return squared(z, signs_of(z, targets))


def poisson(z: Any, targets: Any) -> Terms:
    """Half the deviance, for a mean of exp(z)."""
    xp, y = z.__array_namespace__(), targets.reshape(z.shape)
    mean, gap = xp.exp(z), z - xp.log(xp.where(y > 0, y, 1))
    return Terms(xp.where(y > 0, y * (xp.expm1(gap) - gap), mean).sum(1), _excess_mean(z, y), mean)


def gamma(z: Any, targets: Any) -> Terms:
    """Half the deviance, for a mean of exp(z)."""
    xp, y = z.__array_namespace__(), targets.reshape(z.shape)
    scale, gap = xp.exp(-z), z - xp.log(xp.where(y > 0, y, 1))
    slope = xp.where(xp.abs(z) < 1, _excess_mean(z, y) * scale, 1 - y * scale)
    return Terms((xp.expm1(-gap) + gap).sum(1), slope, y * scale)


def _excess_mean(z: Any, y: Any) -> Any:
    """exp(z) − y, with an error no larger than rounding z and the result would cause, as the bounds assume."""
    xp = z.__array_namespace__()
    return xp.where(xp.abs(z) < 1, xp.expm1(z) - (y - 1), xp.exp(z) - y)


def squared_hinge(z: Any, targets: Any, low: Any = 0.0) -> Terms:
    """`low` is what rounding took from z. On separable rows the whole slack can be smaller than that.

    A second column of `targets` weighs each row in its own class's output alone, as liblinear's class weights do.
    """
    xp, signs = z.__array_namespace__(), signs_of(z, targets)
    slack = xp.maximum((1 - signs * z) - signs * low, 0)
    weight = 1.0 if targets.ndim == 1 else xp.where(signs > 0, targets[:, 1:], 1.0)
    return Terms((weight * slack**2).sum(1), -2 * weight * signs * slack, xp.where(slack > 0, 2.0 * weight, 0.0))


def signs_of(z: Any, targets: Any) -> Any:
    xp = z.__array_namespace__()
    positive = xp.arange(z.shape[1]) if z.shape[1] > 1 else xp.asarray([1])
    classes = targets if targets.ndim == 1 else targets[:, 0]
    # Laid out by output and without a branch, which in NumPy is several times quicker.
    return 2 * (positive[:, None] == classes[None, :]).T.astype(z.dtype) - 1


LossTerms = Callable[..., Terms]
NAMES: dict[str, LossTerms] = {
    "logistic": logistic,
    "squared": squared,
    "squared_hinge": squared_hinge,
    "squared_signs": squared_signs,
    "poisson": poisson,
    "gamma": gamma,
}
LOG_LINK = ("poisson", "gamma")
REGRESSIONS = ("squared", *LOG_LINK)
# Those for which one Newton step is exact.
QUADRATIC = ("squared", "squared_signs")


def for_one_output(terms: LossTerms, targets: Any, output: int) -> Any:
    """The targets of one among several outputs that do not bear on each other, as a problem of its own."""
    if terms is squared:
        return targets[:, [output]]
    if targets.ndim == 1:
        return (targets == output).astype(targets.dtype)
    return targets.__array_namespace__().column_stack([targets[:, 0] == output, targets[:, 1]])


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
        return value if self.name in REGRESSIONS else jnp.where(targets.reshape(len(z), -1)[:, 0] < 0, jnp.inf, value)
