"""The stored inverse Hessian.

Two of them, or one and the remaining rows, give a deleted row back exactly. So it lives in memory as a cache, and is
saved only while `built_from` matches the model.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxunlearn.core.batches import pad
from jaxunlearn.core.errors import SolverError
from jaxunlearn.linear.objective import Objective

# Inverting needs about four times this at its peak.
MAX_BYTES = 1 << 30

_UNROLL = 16


def hessian_bytes(objective: Objective, theta: np.ndarray) -> int:
    return 8 * math.prod(objective.hessian_shape(theta))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Inverse:
    """
    Attributes:
        matrices: Shaped as `Objective.hessian`.
        built_live: Which columns of θ were live when it was built.
        live: Which are live now. The difference is taken out by a Schur complement, which is never formed.
    """

    matrices: Any
    built_live: np.ndarray
    live: np.ndarray
    built_from: bytes | None = None
    _schur: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    @classmethod
    def at(cls, objective: Objective, theta: np.ndarray) -> "Inverse":
        matrices, finite = _invert(objective.hessian(theta))
        if not finite:
            raise SolverError(
                "The Hessian is singular to float64 precision: some features are far too large for this l2, or "
                "are large and nearly copies of each other. Standardise the features, or raise l2."
            )
        return cls(matrices, objective.live, objective.live)

    def restricted(self, live: np.ndarray) -> "Inverse":
        """The inverse of the Hessian without the columns revoked since: P − P[:, S] P[S, S]⁻¹ P[S, :]."""
        if np.array_equal(live, self.live):
            return self
        revoked = np.flatnonzero(np.resize(self.built_live & ~live, self.matrices.shape[1]))
        rows = np.asarray(self.matrices)[:, revoked]
        schur = (revoked, rows, np.linalg.inv(rows[:, :, revoked])) if len(revoked) else None
        return Inverse(self.matrices, self.built_live, live, _schur=schur)

    def mixed(self, mixing: np.ndarray) -> "Inverse":
        """Carried over to the outputs `mixing @ θ`, after classes have left. It is then only an approximation."""
        matrices, (kept, outputs), width = np.asarray(self.matrices), mixing.shape, len(self.live)
        if matrices.shape[1] == width:
            matrices = matrices[mixing.argmax(axis=1)]
        else:
            pairs = matrices.reshape(outputs, width, outputs, width)
            matrices = np.einsum("ak,kilj,bl->aibj", mixing, pairs, mixing, optimize=True)
            matrices = matrices.reshape(1, kept * width, kept * width)
        return Inverse(jnp.asarray(matrices), self.built_live, self.built_live).restricted(self.live)

    def __call__(self, gradient: np.ndarray) -> np.ndarray:
        vectors = (gradient * self.live).reshape(self.matrices.shape[:2])
        used = np.flatnonzero(vectors.any(axis=0))
        if 2 * len(used) < vectors.shape[1]:
            size = vectors.shape[1] + _UNROLL
            step = _few_times(self.matrices, pad(used, size), pad(vectors.T[used], size), len(used))
        else:
            step = _times(self.matrices, vectors)
        step = np.asarray(step)
        if self._schur is not None:
            revoked, rows, corner = self._schur
            # einsum keeps BLAS threads asleep; once woken they spin, and take a core from XLA.
            step = step - np.einsum("bs,bsi->bi", np.einsum("bst,bt->bs", corner, step[:, revoked]), rows)
        return step.reshape(gradient.shape) * self.live


@jax.jit
def _invert(hessians: Array) -> tuple[Array, Array]:
    # A unit diagonal makes the accuracy independent of the features' scales.
    scale = jax.lax.rsqrt(jnp.diagonal(hessians, axis1=1, axis2=2))
    scaling = scale[:, :, None] * scale[:, None, :]
    identity = jnp.broadcast_to(jnp.eye(hessians.shape[1]), hessians.shape)
    root = jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(hessians * scaling), identity, lower=True)
    inverses = root.mT @ root * scaling
    return inverses, jnp.isfinite(inverses).all()


@jax.jit
def _times(matrices: Array, vectors: Array) -> Array:
    if len(matrices) == 1:  # the plain product is about twice as quick as a batch of one
        return (matrices[0] @ vectors[0])[None]
    return jnp.einsum("bij,bj->bi", matrices, vectors)


@jax.jit
def _few_times(matrices: Array, used: Array, values: Array, count: Array) -> Array:
    """`_times` for vectors with few non-zeros, as sparse rows give. By symmetry it reads only those rows."""

    def add(turn: Array, total: Array) -> Array:
        slots = [turn * _UNROLL + offset for offset in range(_UNROLL)]
        return total + sum(matrices[:, used[slot]] * values[slot][:, None] for slot in slots)

    return jax.lax.fori_loop(0, -(-count // _UNROLL), add, jnp.zeros(matrices.shape[:2]))
