"""Which columns are combinations of others on the rows that have weight, and the shortest of the weights that tie.

A pivoted Cholesky factor of the centred columns' Gram matrix proposes the combinations. It sees only half of the
digits, so each is refined and then measured on the rows themselves. It counts if it holds to the rounding error of
their values. One that nearly holds is refused: its optimum would have vast weights that are made of that error.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxunlearn.core.errors import SolverError, UnsupportedError, listed
from jaxunlearn.curvature.convex.bounds import EPSILON, norm
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.preconditioners.inverse import MAX_BYTES

# A column is proposed if the others leave less than this share of its variance.
_PROPOSED = 1e-11
_ROUNDING = 16 * EPSILON
_REFINEMENTS = 2
# Columns that are independent on some rows are so on all, so a sample is tried first.
_SAMPLE_ROWS, _SAMPLE_ROWS_A_COLUMN = 2048, 8
# Few enough that a sum of equal terms, which rounds the same way each time, stays well under `_PROPOSED`.
_CHUNK_ROWS = 4096
_HELD_VALUES = 1 << 25


class Span(NamedTuple):
    """
    Attributes:
        live: The columns of θ that are independent. With the rest at zero they can give any outputs that all can.
        constant: The value of each column that has the same in every row; 0 for the others.
        dependent: The positions of the columns that are neither.
        null: For each of those, a column of weights that changes no output. It is 1 there, and 0 at the other such.
        errors: Bounds on how far each is off, in the coefficients and in the intercept.
    """

    live: np.ndarray
    constant: np.ndarray
    dependent: np.ndarray
    null: np.ndarray
    errors: np.ndarray
    intercept: bool

    @classmethod
    @np.errstate(all="ignore")  # whatever overflows is refused
    def of(cls, objective: Objective) -> "Span":
        if 8 * len(objective.live) ** 2 > MAX_BYTES:
            raise UnsupportedError(
                f"A model without a penalty is limited to {math.isqrt(MAX_BYTES // 8):,} columns, but this has "
                f"{len(objective.live):,}. Give it a small penalty, as with Ridge."
            )
        count = sum(int(np.count_nonzero(np.asarray(part.weights))) for part in objective.parts)
        if (stride := count // max(_SAMPLE_ROWS, _SAMPLE_ROWS_A_COLUMN * len(objective.live))) > 4:
            span, _ = _search(objective, stride)
            if np.array_equal(span.live, objective.live):
                return span
        span, doubtful = _search(objective, 1)
        if not len(doubtful):
            return span
        raise SolverError(
            f"The columns {listed(doubtful)} are nearly constant, or nearly combinations of the others, but not to "
            "rounding error. Without a penalty their weights would be vast and arbitrary. Leave them out, compute "
            "them in float64, or give the model a small penalty."
        )

    def onto_live(self, theta: np.ndarray) -> np.ndarray:
        """The weights with the same outputs that use only the independent columns."""
        moved = theta - theta[:, self.dependent] @ self.null.T
        moved[:, -1] += theta @ self.constant
        return moved * self.live

    def shortest(self, theta: np.ndarray, distance: float) -> tuple[np.ndarray, float]:
        """The weights with the outputs of `theta` and the least coefficients, and what becomes of its error's bound."""
        if not len(self.dependent):
            return theta, distance
        coefs = slice(len(self.live) - self.intercept)
        lengths = np.linalg.norm(self.null[coefs], axis=0)
        null, (in_coef, in_intercept) = self.null / lengths, self.errors / lengths
        left, values, right = np.linalg.svd(null[coefs], full_matrices=False)
        amounts = theta[:, coefs] @ left / values @ right
        shortest, size = theta - amounts @ null.T, math.hypot(values[0], norm(null[coefs.stop :]))
        # To first order in the error of `null`, as for any least-squares problem, and doubled.
        tilt = (norm(in_coef) + EPSILON * math.sqrt(len(null)) * values[0]) / values[-1]
        slip = tilt * (norm(amounts) + norm(shortest[:, coefs]) / values[-1])
        own = 2 * (size * slip + math.hypot(norm(in_coef), norm(in_intercept)) * norm(amounts))
        return shortest, own + distance * (1 + size / values[-1]) if tilt < 0.1 else math.inf


def _search(objective: Objective, stride: int) -> tuple[Span, np.ndarray]:
    """The span of every `stride`-th row, and the columns that it cannot account for."""
    intercept, width = objective.form.intercept, len(objective.live) - objective.form.intercept
    rows = _Rows(objective, stride)
    count, sums, varies, gram = 0, np.zeros(width), np.zeros(width, bool), np.zeros((width, width))
    for x in rows:
        count, sums, varies = count + x.shape[0], sums + x.sum(axis=0), varies | ((x != 0).sum(axis=0) > 0)
        gram += _dense(x.T @ x)
    live, mean = objective.live[:width], sums / count * intercept
    gram[~live] = gram[:, ~live] = mean[~live] = 0
    gram -= count * np.outer(mean, mean)
    if not np.isfinite(gram).all():
        raise SolverError("The features' squares overflow float64. Rescale them.")
    spread = np.sqrt(np.maximum(np.diag(gram), 0))
    clear = spread > _ROUNDING * math.sqrt(count) * np.abs(rows.shift)
    kept, dependent, root = _pivoted(gram, np.flatnonzero(live & clear))

    null = np.zeros((width, len(dependent)))
    null[kept], null[dependent] = -root.T @ (root @ gram[np.ix_(kept, dependent)]), np.eye(len(dependent))
    offset, left = mean @ null, np.zeros(len(dependent))
    for remaining in range(_REFINEMENTS, -1, -1) if len(dependent) else ():
        pull, total, squares = np.zeros(null.shape), np.zeros(len(dependent)), np.zeros(len(dependent))
        for x in rows:
            outputs = x @ null - offset
            pull, total, squares = pull + x.T @ outputs, total + outputs.sum(axis=0), squares + (outputs**2).sum(axis=0)
        left = np.sqrt(squares)
        if remaining == 0 or (left <= EPSILON * (spread @ np.abs(null))).all():
            break
        step = root.T @ (root @ (pull - np.outer(mean, total))[kept])
        null[kept] -= step
        offset += total / count * intercept - mean[kept] @ step
    # The length of the terms of each combination: as they were summed here, and as they are in the rows.
    centre = np.where(live, rows.shift + mean, 0)
    summed, whole = ((spread + math.sqrt(count) * np.abs(each)) @ np.abs(null) for each in (mean, centre))
    failed = ~(left <= _ROUNDING * np.maximum(summed, whole))
    # An error in a combination would show on the rows, at least as much as their least variance allows.
    gains = [norm(root), math.hypot(intercept / math.sqrt(count), norm(root @ centre[kept]))]
    errors = np.outer(gains, left + 2 * EPSILON * summed)
    errors[1] += 2 * EPSILON * np.abs(rows.shift) @ np.abs(null)

    independent = np.isin(np.arange(width + intercept), [*kept, width])
    constant = np.append(np.where(live & ~varies, rows.shift, 0), [0.0] * intercept)
    null = np.vstack([null, -(rows.shift @ null + offset)]) if intercept else null
    doubtful = np.union1d(np.flatnonzero(live & varies & ~clear), dependent[failed])
    return Span(independent, constant, dependent, null, errors, intercept), doubtful


def _pivoted(gram: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Those of `columns` that are independent, the rest, and R for which RᵀR inverts the former's Gram matrix."""
    if not len(columns):
        return columns, columns, np.zeros((0, 0))
    spread = np.sqrt(np.diag(gram)[columns])
    unit = gram[np.ix_(columns, columns)] / np.outer(spread, spread)
    np.fill_diagonal(unit, 1.0)
    factor, order, rank, _ = scipy.linalg.lapack.dpstrf(unit, tol=_PROPOSED, lower=True)
    kept, rest = order[:rank] - 1, order[rank:] - 1
    root = scipy.linalg.lapack.dtrtri(np.tril(factor[:rank, :rank]), lower=True)[0]
    return columns[kept], columns[rest], root / spread[kept]


class _Rows:
    """Every `stride`-th of the rows that have weight, in chunks, to be read several times.

    Attributes:
        shift: What is taken from each column if there is an intercept. It is one of the column's own values, so that a
            constant column becomes exactly zero.
    """

    def __init__(self, objective: Objective, stride: int) -> None:
        width, step = len(objective.live) - objective.form.intercept, max(_CHUNK_ROWS, len(objective.live))
        chosen = [(part, np.flatnonzero(np.asarray(part.weights))[::stride]) for part in objective.parts]
        self._chunks = [(part, rows[at : at + step]) for part, rows in chosen for at in range(0, len(rows), step)]
        self._held: list[Any] = []
        part, rows = self._chunks[0]
        first = np.sort(_dense(part.rows(rows[:101], False)), axis=0)
        self.shift = first[len(first) // 2] if objective.form.intercept else np.zeros(width)

    def __iter__(self) -> Iterator[Any]:
        yield from self._held[:]
        room = _HELD_VALUES - sum(x.size for x in self._held)
        for part, rows in self._chunks[len(self._held) :]:
            if isinstance(x := part.rows(rows, False), np.ndarray):
                x = x - self.shift
            elif self.shift.any():
                ones = scipy.sparse.csr_array(np.ones((len(rows), 1)))
                x = scipy.sparse.csr_array(x) - ones @ scipy.sparse.csr_array(self.shift[None])
            if (room := room - x.size) >= 0:
                self._held.append(x)
            yield x


def _dense(x: Any) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.toarray()
