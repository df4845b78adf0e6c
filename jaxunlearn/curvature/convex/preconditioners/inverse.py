"""The stored inverse Hessian.

Two of them, or one and the remaining rows, give a deleted row back exactly. So it lives in memory as a cache, and is
saved only while `built_from` matches the model.
"""

import dataclasses
import math
from typing import Any

import numpy as np
import scipy

from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.preconditioners.class_blocks import class_blocks
from jaxunlearn.curvature.convex.threads import one_blas_thread

# Inverting needs about four times this at its peak.
MAX_BYTES = 1 << 30

SINGULAR = (
    "The Hessian is singular to float64 precision: some features are far too large for this l2, or are large and "
    "nearly copies of each other. Use ju.linear.Newton(), which needs no inverse, or standardise the features."
)

_CACHE_BYTES = 1 << 22
# Up to this size, importing SciPy's BLAS takes longer than it saves.
_UNAIDED_BYTES = 1 << 25
_MOST_CONDITION = 1e14


def hessian_bytes(objective: Objective, theta: np.ndarray) -> int:
    return 8 * math.prod(objective.hessian_shape(theta))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Inverse:
    """
    Attributes:
        matrices: Shaped as `Objective.hessian`.
        rough: The same in float32, if they are large and well enough conditioned for that to steer a solver.
        built_live: Which columns of θ were live when it was built.
        live: Which are live now. The difference is taken out by a Schur complement, which is never formed.
        blocks_at: The weights that it was built at, if it inverts only `class_blocks` or a head. That can steer a
            solver, but is no Newton step.
        condition: A bound on its condition number, with the features scaled alike.
    """

    matrices: Any
    built_live: np.ndarray
    live: np.ndarray
    built_from: bytes | None = None
    rough: Any = None
    blocks_at: np.ndarray | None = None
    condition: float = _MOST_CONDITION
    _schur: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    @classmethod
    def at(cls, objective: Objective, theta: np.ndarray) -> "Inverse | None":
        """None if the Hessian is too close to singular for float64 to hold its inverse to a digit or two."""
        return cls._of(objective.hessian(theta), objective)

    @classmethod
    def of_blocks(cls, objective: Objective, theta: np.ndarray) -> "Inverse | None":
        return cls._of(class_blocks(objective, theta), objective, blocks_at=theta)

    @classmethod
    def _of(cls, hessians: np.ndarray, objective: Objective, blocks_at: np.ndarray | None = None) -> "Inverse | None":
        (matrices, condition), live = objective.parts[0].inverted(hessians), objective.live
        if not condition < _MOST_CONDITION:
            return None
        rough = matrices.astype(np.float32) if matrices.nbytes > _CACHE_BYTES and condition < 1e6 else None
        return cls(matrices, live, live, rough=rough, blocks_at=blocks_at, condition=float(condition))

    def restricted(self, live: np.ndarray) -> "Inverse":
        """The inverse of the Hessian without the columns revoked since: P − P[:, S] P[S, S]⁻¹ P[S, :]."""
        if np.array_equal(live, self.live):
            return self
        revoked = np.flatnonzero(np.resize(self.built_live & ~live, self.matrices.shape[1]))
        rows = np.asarray(self.matrices)[:, revoked]
        with one_blas_thread():
            schur = (revoked, rows, np.linalg.inv(rows[:, :, revoked])) if len(revoked) else None
        return dataclasses.replace(self, live=live, built_from=None, _schur=schur)

    def mixed(self, mixing: np.ndarray) -> "Inverse":
        """Carried over to the outputs `mixing @ θ`, after classes have left. It is then only an approximation."""
        matrices, (kept, outputs), width = np.asarray(self.matrices), mixing.shape, len(self.live)
        if matrices.shape[1] == width:
            matrices = matrices[mixing.argmax(axis=1)]
        else:
            pairs = matrices.reshape(outputs, width, outputs, width)
            matrices = np.einsum("ak,kilj,bl->aibj", mixing, pairs, mixing, optimize=True)
            matrices = matrices.reshape(1, kept * width, kept * width)
        blocks_at = None if self.blocks_at is None else mixing @ self.blocks_at
        live, placed = self.built_live, self.matrices.__array_namespace__().asarray(matrices)
        mixed = Inverse(placed, live, live, blocks_at=blocks_at, condition=self.condition)
        return mixed.restricted(self.live)

    def moved(self, places: np.ndarray, live: np.ndarray) -> "Inverse":
        """Carried over to other columns, after which it is only an approximation.

        Args:
            places: For each column of θ, its new position, or −1 if it has gone.
            live: Which of the new columns are live.
        """
        if np.array_equal(places, np.arange(len(live))):
            return self.restricted(live)
        matrices, outputs = np.asarray(self.matrices), self.matrices.shape[1] // len(places)
        kept, size = np.tile(places >= 0, outputs), outputs * len(live)
        gone = matrices[:, ~kept]
        targets = (places + len(live) * np.arange(outputs)[:, None]).ravel()[kept]
        moved = np.zeros((len(matrices), size, size))
        # A new column is rare, so it is taken to have as little curvature as any other coefficient.
        variances = np.einsum("bii->bi", matrices).reshape(-1, len(places))
        np.einsum("bii->bi", moved)[:] = variances[:, : max(len(places) - 1, 1)].max()
        with one_blas_thread():
            taken = gone[:, :, kept].mT @ np.linalg.solve(gone[:, :, ~kept], gone[:, :, kept])
        moved[:, targets[:, None], targets] = matrices[:, kept][:, :, kept] - taken
        built_live, blocks_at = np.ones(len(live), bool), None
        built_live[places[places >= 0]] = self.built_live[places >= 0]
        if self.blocks_at is not None:
            blocks_at = np.zeros((len(self.blocks_at), len(live)))
            blocks_at[:, places[places >= 0]] = self.blocks_at[:, places >= 0]
        placed = self.matrices.__array_namespace__().asarray(moved)
        return Inverse(placed, built_live, built_live, blocks_at=blocks_at, condition=self.condition).restricted(live)

    def __call__(self, gradient: np.ndarray, *, roughly: bool = False) -> np.ndarray:
        vectors = (gradient * self.live).reshape(self.matrices.shape[:2])
        if roughly and self.rough is not None:
            largest = np.abs(vectors).max() or 1.0
            step = _times(self.rough, (vectors / largest).astype(np.float32)) * largest
        else:
            step = _times(self.matrices, vectors)
        if self._schur is not None:
            revoked, rows, corner = self._schur
            # einsum leaves BLAS threads asleep.
            step = step - np.einsum("bs,bsi->bi", np.einsum("bst,bt->bs", corner, step[:, revoked]), rows)
        return step.reshape(gradient.shape) * self.live


def _times(matrices: Any, vectors: np.ndarray) -> np.ndarray:
    """On a CPU the time goes on reading the matrix, so its symmetry is used to read as little as can be."""
    if getattr(matrices.device, "platform", "cpu") != "cpu":
        product = matrices.__array_namespace__().einsum("bij,bj->bi", matrices, vectors, precision="highest")
        return np.asarray(product, np.float64)
    if isinstance(matrices, np.ndarray) and matrices.nbytes <= _UNAIDED_BYTES:
        return np.einsum("bij,bj->bi", matrices, vectors).astype(np.float64)
    step = np.zeros(vectors.shape)
    for product, matrix, vector in zip(step, np.asarray(matrices), vectors, strict=True):
        if 3 * len(used := np.flatnonzero(vector)) < len(vector):
            product[:] = scipy.sparse.csr_array((vector[used], used, [0, len(used)]), (1, len(vector))) @ matrix
        else:
            symv = scipy.linalg.get_blas_funcs("symv", (matrix,))
            with one_blas_thread():
                product[:] = symv(1.0, matrix.T, vector)
    return step
