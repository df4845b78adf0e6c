"""A preconditioner for wide sparse rows, such as texts: whole in the head of the columns, and diagonal in their tail.

The head is the columns of most curvature, which are also those that occur together. The tail's are rare enough to be
all but independent, once their means are taken out through the intercept. Each output has a head of its own.

It only steers. Like any stored curvature it holds the rows that it was built from, so it is never saved.
"""

import dataclasses
import math
from typing import Any

import numpy as np
import scipy

from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.parts import sparse_gram
from jaxunlearn.curvature.convex.preconditioners.inverse import Inverse
from jaxunlearn.curvature.convex.rows.counts import FEW_OUTPUTS
from jaxunlearn.curvature.convex.threads import one_blas_thread

_MOST_BYTES = 1 << 28
# A head for one solve is this many times narrower than one that is kept for many.
_BRIEF = 8
# The rows that are sampled for each of the head's columns.
_SAMPLE = 64
# A column with less curvature than this share of the penalty gains nothing from a place in the head.
_FAINT = 0.25
# The most degrees of freedom, for each row, that a diagonal can stand in for.
_MOST_FREEDOM = 0.15
# Added to a unit diagonal, so that float32 can hold the factor.
_JITTER = 1e-9


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HeadInverse(Inverse):
    """Its `matrices` are the upper Cholesky factors of the head, at a unit diagonal and in float32.

    Attributes:
        columns: The head's positions in θ, which end with the intercept if there is one; −1 for one that has gone.
        scale: What brings the head to a unit diagonal.
        tail: Shaped as θ, the inverse of the diagonal.
        means: Shaped as θ, each tail column's mean by curvature; None without an intercept.
        lasting: Whether it was built to serve many solves.
    """

    columns: np.ndarray
    scale: np.ndarray
    tail: np.ndarray
    means: np.ndarray | None
    lasting: bool

    @classmethod
    def of(cls, objective: Objective, theta: np.ndarray, *, lasting: bool) -> "HeadInverse | None":
        """None if the curvature overflows."""
        # On the outputs that sum to zero, a softmax has this much more curvature than each class's own block shows.
        gain = len(theta) / (len(theta) - 1) if objective.form.coupled else 1.0
        diagonal = gain * np.maximum(objective.diagonal(theta) - objective.floor, 0)
        if not np.isfinite(diagonal).all():
            return None
        columns, curvatures = _head(objective, diagonal, lasting), _own_curvatures(objective, theta)
        diagonal[:, columns] = 0
        floor = _floor(objective, diagonal, int(np.count_nonzero(np.concatenate(curvatures))))
        x, factors = _sample(objective, curvatures, _SAMPLE * len(columns))
        head, means = x[:, columns], None
        if objective.form.intercept:
            means = np.ascontiguousarray((x.T @ (factors / np.maximum(factors.sum(axis=0), 1e-300))).T)
            means[diagonal == 0] = 0
        roots = np.empty((len(theta), len(columns), len(columns)), np.float32)
        scale = np.empty(roots.shape[:2])
        for output, own in enumerate(gain * factors.T):
            rows = np.flatnonzero(own)
            matrix = sparse_gram(head[rows], own[rows])(np.ones(len(rows)))
            np.einsum("ii->i", matrix)[:] += floor[columns]
            scale[output] = np.diagonal(matrix) ** -0.5
            matrix *= scale[output]
            matrix *= scale[output, :, None]
            np.fill_diagonal(matrix, 1 + _JITTER)
            root, failed = scipy.linalg.lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
            if failed or not np.isfinite(np.diagonal(root)).all():
                return None
            roots[output] = root.T
        parts = {"columns": columns, "scale": scale, "tail": 1 / (diagonal + floor), "means": means}
        return cls(roots, objective.live, objective.live, blocks_at=theta, lasting=lasting, **parts)

    def restricted(self, live: np.ndarray) -> "HeadInverse":
        return dataclasses.replace(self, live=live)

    def mixed(self, mixing: np.ndarray) -> "HeadInverse":
        assert self.blocks_at is not None
        kept = mixing.argmax(axis=1)
        parts = {"matrices": self.matrices[kept], "scale": self.scale[kept], "tail": self.tail[kept]}
        means = None if self.means is None else self.means[kept]
        return dataclasses.replace(self, blocks_at=mixing @ self.blocks_at, means=means, **parts)

    def moved(self, places: np.ndarray, live: np.ndarray) -> "HeadInverse":
        assert self.blocks_at is not None
        # A column that has no source reads the last, which is appended here.
        sources = np.full(len(live) + 1, -1)
        sources[places] = np.arange(len(places))

        def placed(values: np.ndarray, new: Any) -> np.ndarray:
            return np.column_stack([values, np.broadcast_to(new, len(values))]).take(sources[:-1], axis=1)

        return dataclasses.replace(
            self,
            built_live=live,
            live=live,
            blocks_at=placed(self.blocks_at, 0.0),
            columns=np.append(places, -1)[self.columns],
            # A new column is rare, so it has little curvature but the penalty's.
            tail=placed(self.tail, self.tail[:, :-1].max()),
            means=None if self.means is None else placed(self.means, 0.0),
        )

    def __call__(self, gradient: np.ndarray, *, roughly: bool = False) -> np.ndarray:
        present = (self.columns >= 0) & self.live[self.columns]
        step = gradient * self.live
        vectors = step[:, self.columns] * (self.scale * present)
        if self.means is not None:
            step -= self.means * step[:, -1:]
        step *= self.tail
        largest = np.abs(vectors).max() or 1.0
        solve = scipy.linalg.blas.strsv
        with one_blas_thread():
            for root, vector in zip(self.matrices, vectors, strict=True):
                half = solve(root.T, (vector / largest).astype(np.float32), lower=True)
                vector[:] = solve(root.T, half, lower=True, trans=1)
        step[:, self.columns[present]] = (vectors * (largest * self.scale))[:, present]
        step *= self.live
        if self.means is not None:
            step[:, -1] -= np.einsum("ij,ij->i", self.means, step)
        return step


def _head(objective: Objective, diagonal: np.ndarray, lasting: bool) -> np.ndarray:
    """As many columns as make a step with them cost about a quarter of a pass."""
    # A pass takes many outputs together, at a fraction of the cost for each.
    entries = sum(part.entries for part in objective.parts) / (1 if len(diagonal) <= FEW_OUTPUTS else 4)
    most = int(min(math.sqrt(2 * entries), math.sqrt(_MOST_BYTES / 4 / len(diagonal))))
    strength = diagonal.max(axis=0)[: diagonal.shape[1] - objective.form.intercept]
    count = min(most if lasting else most // _BRIEF, np.count_nonzero(strength > _FAINT * objective.penalty[0]))
    strongest = np.argsort(-strength, kind="stable")[: max(count, 1)]
    return np.append(strongest, len(strength)) if objective.form.intercept else strongest


def _floor(objective: Objective, tail: np.ndarray, rows: int) -> np.ndarray:
    """The penalty, raised until the tail's columns have few degrees of freedom.

    With more of them than rows, most of the Hessian's eigenvalues sit together at the penalty, and a diagonal would
    only scatter them.
    """
    penalty = objective.penalty[0]
    while (tail / (tail + penalty)).sum() > _MOST_FREEDOM * max(rows, 1):
        penalty *= 2
    return np.where(objective.penalty > 0, np.maximum(objective.penalty, penalty), objective.floor)


def _own_curvatures(objective: Objective, theta: np.ndarray) -> list[np.ndarray]:
    """For each part, each row's weighted curvature in each output alone."""
    curvatures = map(np.asarray, objective.curvatures(theta))
    return [
        np.asarray(part.weights)[:, None] * (own * (1 - own) if objective.form.coupled else own)
        for part, own in zip(objective.parts, curvatures, strict=True)
    ]


def _sample(objective: Objective, curvatures: list[np.ndarray], size: int) -> tuple[Any, np.ndarray]:
    """At most about `size` rows for each output, drawn by their curvature, and factors that make up for the rest."""
    rng, least = np.random.default_rng(0), sum(own.sum(axis=0) for own in curvatures) / size
    blocks, factors = [], []
    for part, own in zip(objective.parts, curvatures, strict=True):
        drawn = own > least * rng.random((len(own), 1))
        rows = np.flatnonzero(drawn.any(axis=1))
        blocks.append(scipy.sparse.csr_array(part.rows(rows, objective.form.intercept)))
        factors.append((drawn * np.maximum(own, least))[rows])
    return scipy.sparse.vstack(blocks, format="csr") if len(blocks) > 1 else blocks[0], np.concatenate(factors)
