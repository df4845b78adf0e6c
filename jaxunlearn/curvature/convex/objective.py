"""The training objective  Σ wᵢ loss(θ; zᵢ) + ½ Σ penalty · θ² + noise · θ  and its derivatives, as NumPy arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxunlearn.curvature.convex.parts import Form, Part, Survey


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
    parts: Sequence[Part]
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
            total = part.add_gradient(self.form, seen, total)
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
        curvatures = self.curvatures(theta)
        products = [part.product(self.form, own, dtype) for part, own in zip(self.parts, curvatures, strict=True)]

        def times(vector: np.ndarray) -> np.ndarray:
            total: Any = np.zeros(theta.shape, dtype)
            seen = self._seen(vector.astype(dtype, copy=False))
            for add_product in products:
                total = add_product(seen, total)
            return np.asarray(total) * self.live + self.pull(vector)

        return times

    def diagonal(self, theta: np.ndarray) -> np.ndarray:
        total: Any = np.zeros(theta.shape)
        for part, curvature in zip(self.parts, self.curvatures(theta), strict=True):
            total = part.add_diagonal(self.form, curvature, total)
        return np.where(self.live, total, 0) + self.floor

    def survey(self, theta: np.ndarray) -> Survey:
        total, seen = Survey.empty(self.form, theta.shape), self._seen(theta)
        for part in self.parts:
            total = part.add_survey(self.form, seen, total)
        total = Survey(*map(np.asarray, total))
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
        total: Any = np.zeros(self.hessian_shape(theta))
        for part, curvature in zip(self.parts, self.curvatures(theta), strict=True):
            total = part.add_hessian(self.form, curvature, total)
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
        if not self.penalty.any():
            return np.where(self.live, 0.0, 1.0)
        # Away from the optimum a free intercept can have no curvature at all: every hinge slack may be zero.
        return np.maximum(self.penalty, 1e-12 * min(self.penalty[0], 1.0))

    def curvatures(self, theta: np.ndarray) -> list[Any]:
        seen = self._seen(theta)
        return [part.curvature(self.form, seen) for part in self.parts]

    def _seen(self, theta: np.ndarray) -> Any:
        """Masked, and sent to the device once if several blocks need it."""
        return self.parts[0].placed(theta * self.live) if len(self.parts) > 1 else theta * self.live
