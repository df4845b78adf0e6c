"""The objective on the host, with outputs and gradients at twice the precision of float64."""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from jaxunlearn.core.spans import spans
from jaxunlearn.curvature.convex import bounds, losses
from jaxunlearn.curvature.convex.bounds import EPSILON
from jaxunlearn.curvature.convex.compensated import Wide, product
from jaxunlearn.curvature.convex.parts import Survey
from jaxunlearn.curvature.convex.steps.conjugate import ConjugateGradient

Solve = Callable[[np.ndarray], np.ndarray]

_BLOCK_VALUES = 1 << 22
# Keeps a preconditioner's inverse positive definite in spite of rounding.
_JITTER = 1e-9


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """One output, or all those of a softmax.

    Attributes:
        x: A CSR matrix, with a last column of ones if there is an intercept.
        noise: Shaped as θ.
    """

    terms: losses.LossTerms
    x: Any
    targets: np.ndarray
    weights: np.ndarray
    penalty: np.ndarray
    noise: np.ndarray

    @property
    def coupled(self) -> bool:
        return self.terms is losses.softmax

    def outputs(self, theta: Wide) -> Wide:
        return product(self._entries, Wide(theta.high.T, theta.low.T))

    def at(self, z: Wide) -> losses.Terms:
        """The value and the slope are weighted, and the curvature is not."""
        low = [z.low] if self.terms is losses.squared_hinge else []
        value, slope, curvature = self.terms(z.high, self.targets, *low)
        return losses.Terms(self.weights * value, self.weights[:, None] * slope, curvature)

    def value(self, theta: np.ndarray) -> float:
        loss = self.at(self.outputs(Wide.of(theta))).value.sum()
        return float(loss + ((self.penalty * theta / 2 + self.noise) * theta).sum())

    def gradient(self, slope: np.ndarray, rest: np.ndarray) -> np.ndarray:
        """Xᵀ slope + rest, rounded once."""
        gradient = product(self._entries.T, self._balanced(slope)).plus(rest.T).high.T
        return gradient - gradient.mean(axis=0) if self.coupled else gradient

    def gradient_error(self, theta: np.ndarray, z: Wide, rng: "np.random.Generator") -> np.ndarray:
        """A random gradient as large as the rounding error of the one at `theta`, and made in the same way."""
        _, slope, curvature = self.at(z)
        error = np.abs(slope)
        if self.terms is not losses.squared_hinge:
            own = np.minimum(self.weights[:, None] * curvature, error if self.coupled else np.inf)
            error = error + own * np.abs(z.high).max(axis=1, keepdims=True)
        summing = EPSILON * math.sqrt(len(slope)) * (abs(self.x).T @ np.abs(slope)).T
        rest = summing + np.abs(self.penalty * theta) + np.abs(self.noise)
        return EPSILON * self.gradient(error * rng.normal(size=error.shape), rest * rng.normal(size=rest.shape))

    def factored(self, curvature: np.ndarray) -> tuple[Solve, float]:
        """H⁻¹ through the QR factorisation of H's square root, and the condition number of that root.

        It is the square root of H's own, so columns that H cannot tell apart in float64 are still solved for.
        """
        outputs, width = self.noise.shape
        # A softmax is solved among the weights that sum to zero over the classes.
        basis = scipy.linalg.helmert(outputs) if self.coupled else np.ones((1, 1))
        size = len(basis) * width
        triangle = np.diag(np.tile(np.sqrt(self._floor(curvature)), len(basis)))
        curved = np.flatnonzero(curvature.any(axis=1))
        for span in spans(len(curved), max(size // outputs, _BLOCK_VALUES // (size * outputs), 1)):
            rows = curved[span]
            roots = np.sqrt(self.weights[rows, None] * curvature[rows])[:, :, None]
            if self.coupled:
                roots = roots * (basis.T[None] - (curvature[rows] @ basis.T)[:, None])
            block = (roots[..., None] * self.x[rows].toarray()[:, None, None]).reshape(-1, size)
            triangle = scipy.linalg.qr(np.vstack([block, triangle]), mode="r", check_finite=False)[0][:size]
        unit = triangle / np.linalg.norm(triangle, axis=0)
        inverse, failed = scipy.linalg.lapack.dtrtri(unit)

        def solve(gradient: np.ndarray) -> np.ndarray:
            step = scipy.linalg.cho_solve((triangle, False), (basis @ gradient).ravel(), check_finite=False)
            return basis.T @ step.reshape(-1, width)

        return solve, math.inf if failed else bounds.norm(inverse)

    def iterative(self, curvature: np.ndarray, *, with_blocks: bool) -> ConjugateGradient:
        dense = 2 * self.x.nnz > math.prod(self.x.shape)
        x = self.x.toarray() if dense else self.x

        def times(vector: np.ndarray) -> np.ndarray:
            change = curvature * (x @ vector.T)
            if self.coupled:
                change -= curvature * change.sum(axis=1, keepdims=True)
            return (x.T @ (self.weights[:, None] * change)).T + self.penalty * vector

        diagonal = self._diagonal(curvature) + self._floor(curvature)
        blocks = self._inverse_blocks(x, curvature, diagonal) if with_blocks and dense and self.coupled else None
        return ConjugateGradient(times, diagonal, self.coupled, 1e-12, blocks)

    def by_penalty(self, gradient: np.ndarray, curvature: np.ndarray) -> tuple[float, float]:
        weighted = self.weights[:, None] * curvature
        pairs = curvature.T @ weighted if self.coupled else weighted.sum(axis=0)
        survey = Survey(None, self._diagonal(curvature)[:, :-1].sum(), pairs)
        return bounds.by_penalty(gradient, self.penalty, survey, coupled=self.coupled)

    @cached_property
    def _entries(self) -> Any:
        return self.x.tocoo(copy=False)

    def _balanced(self, slope: np.ndarray) -> Wide:
        """A softmax's slopes must sum to exactly zero, or their rounding would swamp a class that is well apart."""
        if not self.coupled:
            return Wide.of(slope)
        true, own = self.targets[:, None] == np.arange(slope.shape[1]), Wide.of(np.zeros((len(slope), 1)))
        for other in np.where(true, 0, slope).T:
            own = own.plus(-other[:, None])
        return Wide(np.where(true, own.high, slope), np.where(true, own.low, 0))

    def _diagonal(self, curvature: np.ndarray) -> np.ndarray:
        own = curvature * (1 - curvature) if self.coupled else curvature
        return (self.x.power(2).T @ (self.weights[:, None] * own)).T

    def _inverse_blocks(self, x: np.ndarray, curvature: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
        """A diagonal cannot see that rows far from the origin all point the same way."""
        blocks = np.empty((*diagonal.shape, x.shape[1]))
        for block, chances, own in zip(blocks, curvature.T, diagonal, strict=True):
            root = np.sqrt(self.weights * chances * (1 - chances))[:, None] * x / np.sqrt(own)
            scaled = root.T @ root
            np.fill_diagonal(scaled, 1 + _JITTER)
            block[:] = np.linalg.inv(scaled)
        return blocks

    def _floor(self, curvature: np.ndarray) -> np.ndarray:
        # With every row past the hinge, a free intercept has no curvature, and no slope either.
        return self.penalty if curvature.any() else np.where(self.penalty > 0, self.penalty, 1.0)
