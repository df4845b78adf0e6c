"""The training objective  Σ wᵢ loss(θ; zᵢ) + ½ Σ penalty · θ² + noise · θ  and its derivatives, as NumPy arrays."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxunlearn.curvature.convex import kernels
from jaxunlearn.curvature.convex.design import Part
from jaxunlearn.curvature.convex.kernels import Form, Survey

P = ParamSpec("P")
R = TypeVar("R")


def in_float64(function: Callable[P, R]) -> Callable[P, R]:
    """Run in a float64 scope, which leaves the caller's JAX settings alone. A TPU has none, so the host serves."""

    @functools.wraps(function)
    def scoped(*args: P.args, **kwargs: P.kwargs) -> R:
        host = jax.local_devices(backend="cpu")[0] if jax.default_backend() == "tpu" else None
        with jax.enable_x64(True), jax.default_device(host or jax.default_device.value):
            return function(*args, **kwargs)

    return scoped


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """
    Attributes:
        penalty: The l2 strength of each column of θ.
        live: False for revoked columns. The blocks may still hold their values, so they are masked here.
        noise: The linear term that perturbs a certified model's objective.
        extent: For each column of θ, a bound on the size of the values that it multiplies.
    """

    form: Form
    parts: list[Part]
    penalty: np.ndarray
    live: np.ndarray
    noise: np.ndarray | float = 0.0
    extent: np.ndarray | float = np.inf

    @property
    def free_intercept(self) -> bool:
        return self.form.intercept and self.penalty[-1] == 0

    def loss(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and gradient of the summed loss alone."""
        total: Any = np.zeros(theta.size + 1)
        seen = self._seen(theta)
        for part in self.parts:
            total = kernels.add_gradient(self.form, part.block, part.targets, part.weights, seen, total)
        total = np.asarray(total)
        return float(total[-1]), self.unshifted(total[:-1].reshape(theta.shape)) * self.live

    def __call__(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.loss(theta)
        pull = self.pull(theta)
        return value + float(((pull / 2 + self.noise) * theta).sum()), gradient + pull + self.noise

    def pull(self, theta: np.ndarray) -> np.ndarray:
        """The gradient of the quadratic terms, which is also their Hessian times `theta`."""
        return self.penalty * theta

    def settle(self, theta: np.ndarray) -> np.ndarray:
        """θ at its optimum wherever no row has a say: revoked columns, and a softmax's common shift.

        Free intercepts can take any common shift, and get the one that sums to zero.
        """
        if self.form.coupled:
            theta = self.unshifted(theta) + np.broadcast_to(self.rest, theta.shape).mean(axis=0)
        return np.where(self.live, theta, self.rest)

    @property
    def rest(self) -> np.ndarray | float:
        """The optimum of the weights that no row bears on."""
        return (0.0 - self.noise) / np.where(self.penalty > 0, self.penalty, 1.0)

    def unshifted(self, step: np.ndarray) -> np.ndarray:
        """`step` without the part that is common to all outputs, if the loss is a softmax and so ignores it."""
        return step - step.mean(axis=0) if self.form.coupled else step

    def product(self, theta: np.ndarray, dtype: Any = np.float64) -> Callable[[np.ndarray], np.ndarray]:
        """The Hessian at `theta` as a function of a vector. A narrower `dtype` takes a copy of the rows."""
        operands = [
            (part.block, own, part.weights) for part, own in zip(self.parts, self.curvatures(theta), strict=True)
        ]
        if dtype != np.float64:
            operands = [kernels.narrowed(dtype, each) for each in operands]

        def times(vector: np.ndarray) -> np.ndarray:
            total: Any = np.zeros(theta.shape, dtype)
            seen = self._seen(vector.astype(dtype, copy=False))
            for each in operands:
                total = kernels.add_product(self.form, *each, seen, total)
            return np.asarray(total) * self.live + self.pull(vector)

        return times

    def diagonal(self, theta: np.ndarray) -> np.ndarray:
        total: Any = np.zeros(theta.shape)
        for part, curvature in zip(self.parts, self.curvatures(theta), strict=True):
            total = kernels.add_diagonal(self.form, part.block, curvature, part.weights, total)
        return np.where(self.live, total, 0) + self.floor

    def survey(self, theta: np.ndarray) -> Survey:
        total, seen = Survey.empty(self.form, theta.shape), self._seen(theta)
        for part in self.parts:
            total = kernels.add_survey(self.form, part.block, part.targets, part.weights, seen, total)
        total = jax.device_get(total)
        # `unshifted` spreads each output's rounding error over them all.
        magnitude = total.magnitude + self.form.coupled * total.magnitude.mean(axis=0)
        return total._replace(magnitude=np.where(self.live, magnitude, 0))

    def movement(self, step: np.ndarray) -> float:
        """A bound on how far a step moves any row's outputs."""
        return float((np.abs(step) * self.extent).sum(axis=1).max())

    def hessian_shape(self, theta: np.ndarray) -> tuple[int, int, int]:
        size = theta.size if self.form.coupled else theta.shape[1]
        return theta.size // size, size, size

    def hessian(self, theta: np.ndarray) -> np.ndarray:
        """One matrix an output, or a single one over all of θ for the softmax.

        A softmax's common shift has only l2 for curvature, which large features would drown in rounding. `settle`
        solves for the shift, so here it is as stiff as the rest: the matrix is true only for `unshifted` vectors.
        """
        shape = self.hessian_shape(theta)
        total: Any = jnp.zeros(shape) if self.parts[0].host is None else np.zeros(shape)
        for part, curvature in zip(self.parts, self.curvatures(theta), strict=True):
            if part.host is None:
                total = kernels.add_hessian(self.form, part.block, curvature, part.weights, total)
            else:
                _add_sparse_hessian(self.form, part, np.asarray(curvature), total)
        total = self.penalised(np.require(total, requirements="W"))
        if self.form.coupled:
            same_column = np.einsum("aibi->abi", total.reshape(theta.shape * 2))
            same_column += np.einsum("aai->i", same_column) / len(theta) ** 2
        return total

    def penalised(self, matrices: np.ndarray) -> np.ndarray:
        """The rows' curvature with the penalty's added and revoked columns masked, in place."""
        columns = np.arange(matrices.shape[1]) % len(self.live)
        matrices[:, ~self.live[columns]] = matrices[:, :, ~self.live[columns]] = 0
        np.einsum("bii->bi", matrices)[:] += self.floor[columns]
        return matrices

    @property
    def floor(self) -> np.ndarray:
        # Away from the optimum a free intercept can have no curvature at all: every hinge slack may be zero.
        return np.maximum(self.penalty, 1e-12 * min(self.penalty[0], 1.0))

    def curvatures(self, theta: np.ndarray) -> list[Any]:
        seen = self._seen(theta)
        return [kernels.terms(self.form, part.block, part.targets, part.weights, seen).curvature for part in self.parts]

    def _seen(self, theta: np.ndarray) -> Any:
        """Masked, and sent to the device once if several blocks need it."""
        return jax.device_put(theta * self.live) if len(self.parts) > 1 else theta * self.live


def _add_sparse_hessian(form: Form, part: Part, curvature: np.ndarray, total: np.ndarray) -> None:
    """On the host, since XLA has no product of two sparse matrices."""
    rows = part.host.shape[0]
    x = part.rows(np.arange(rows), form.intercept)
    transposed, weights, width = x.T.tocsr(), np.asarray(part.weights)[:rows], x.shape[1]

    def gram(factors: np.ndarray) -> np.ndarray:
        return (transposed @ (scipy.sparse.diags_array(weights * factors[:rows]) @ x)).toarray()

    outputs = curvature.shape[1]
    for first in range(outputs):
        if not form.coupled:
            total[first] += gram(curvature[:, first])
            continue
        pairs = total.reshape(outputs, width, outputs, width)
        for second in range(first + 1):
            matrix = gram(curvature[:, first] * ((first == second) - curvature[:, second]))
            pairs[first, :, second] += matrix
            if first != second:
                pairs[second, :, first] += matrix
