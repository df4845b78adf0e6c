"""Newton steps for a Hessian that is too large to hold.

The products come from the host, where SciPy's loop costs 4 to 18 times less a step than `curvature.cg`, and compiles
nothing.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxunlearn.curvature.convex.objective import Objective


@dataclasses.dataclass
class ConjugateGradient:
    """H⁻¹ at one point, from products with H and from its diagonal.

    Attributes:
        blocks: For a softmax, the inverse of each class's own block of H, scaled to a unit diagonal.
    """

    times: Callable[[np.ndarray], np.ndarray]
    diagonal: np.ndarray
    coupled: bool
    rtol: float
    blocks: np.ndarray | None = None
    converged: bool = False
    products: int = 0

    @classmethod
    def at(cls, objective: Objective, theta: np.ndarray, rtol: float) -> "ConjugateGradient":
        return cls(objective.product(theta), objective.diagonal(theta), objective.form.coupled, rtol)

    def __call__(self, gradient: np.ndarray) -> np.ndarray:
        from scipy.sparse.linalg import LinearOperator, cg

        # As in `Objective.hessian`, a softmax's common shift is made as stiff as the rest.
        size, scale, stiffness = gradient.size, 1 / np.sqrt(self.diagonal), self.diagonal.mean(axis=0) * self.coupled

        def scaled(vector: np.ndarray) -> np.ndarray:
            self.products += 1
            vector = scale * vector.reshape(scale.shape)
            return (scale * (self.times(vector) + stiffness * vector.mean(axis=0))).ravel()

        def by_blocks(vector: np.ndarray) -> np.ndarray:
            assert self.blocks is not None
            vector = vector.reshape(scale.shape) / scale
            shift = vector.mean(axis=0)
            step = scale * (self.blocks @ (scale * (vector - shift))[..., None])[..., 0]
            return ((step - step.mean(axis=0) + shift / stiffness) / scale).ravel()

        solution, unfinished = cg(
            LinearOperator((size, size), scaled, dtype=np.float64),
            (scale * gradient).ravel(),
            rtol=self.rtol,
            maxiter=min(50 * size, 20_000),
            M=None if self.blocks is None else LinearOperator((size, size), by_blocks, dtype=np.float64),
        )
        self.converged = not unfinished
        return scale * solution.reshape(scale.shape)
