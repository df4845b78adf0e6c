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
from jaxunlearn.curvature.convex.inverse import MAX_BYTES
from jaxunlearn.curvature.convex.objective import Objective

# A column is proposed if the others leave less than this share of its variance.
_PROPOSED = 1e-11
_ROUNDING = 16 * EPSILON
_REFINEMENTS = 2
# Columns that are independent on some rows are so on all, so a sample is tried first.
_SAMPLE_ROWS, _SAMPLE_ROWS_A_COLUMN = 2048, 8
_CHUNK_VALUES = 1 << 20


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
        count = sum(np.count_nonzero(np.asarray(part.weights)) for part in objective.parts)
        stride = count // max(_SAMPLE_ROWS, _SAMPLE_ROWS_A_COLUMN * len(objective.live))
        for each in (stride, 1) if stride > 2 else (1,):
            span, doubtful = _search(objective, each)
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
    """The span of every `stride`-th row, and the columns for which it does not hold on all the rows."""
    intercept, width = objective.form.intercept, len(objective.live) - objective.form.intercept
    shift = np.zeros(width)
    if intercept:  # one of each column's own values, so that a constant one becomes exactly zero
        first = next(_rows(objective, stride, shift))[:101]
        shift = np.sort(_dense(first), axis=0)[first.shape[0] // 2]
    count, sums, sizes, gram = 0, np.zeros(width), np.zeros(width), np.zeros((width, width))
    for x in _rows(objective, stride, shift):
        count, sums, sizes = count + x.shape[0], sums + x.sum(axis=0), sizes + abs(x).sum(axis=0)
        gram += _dense(x.T @ x)
    mean, constant = sums / count * intercept, np.flatnonzero(objective.live[:width] & (sizes == 0))
    gram -= count * np.outer(mean, mean)
    varied = np.flatnonzero(objective.live[:width] & (sizes > 0))
    spread = np.sqrt(np.diag(gram))
    if not np.isfinite(gram[np.ix_(varied, varied)]).all():
        raise SolverError("The features' squares overflow float64. Rescale them.")
    clear = spread[varied] > _ROUNDING * math.sqrt(count) * np.abs(shift[varied])
    kept, dependent, root = _pivoted(gram, varied[clear])

    null = np.zeros((width, len(dependent)))
    null[dependent, np.arange(len(dependent))] = 1
    errors, failed, moved = np.zeros((2, len(dependent))), np.zeros(len(dependent), bool), constant[:0]
    if len(dependent):
        null[kept] = -root.T @ (root @ gram[np.ix_(kept, dependent)])
        for _ in range(_REFINEMENTS):
            pull = np.zeros(null.shape)
            for x in _rows(objective, stride, shift):
                left = x @ null - mean @ null
                pull += x.T @ left - np.outer(mean, left.sum(axis=0))
            null[kept] -= root.T @ (root @ pull[kept])
        # An error in a combination would show on the rows, at least as much as their least variance allows.
        left = _lengths(objective, stride, shift, mean, null, constant)[0]
        left += 2 * EPSILON * ((spread + math.sqrt(count) * np.abs(mean))[varied] @ np.abs(null[varied]))
        errors = np.outer([norm(root), math.hypot(intercept / count**0.5, norm(root @ (shift + mean)[kept]))], left)
        errors[1] += 2 * EPSILON * np.abs(shift + mean) @ np.abs(null)
    if len(dependent) or (stride > 1 and len(constant)):
        left, moved, rows = _lengths(objective, 1, shift, mean, null, constant)
        typical = (spread / math.sqrt(count) + np.abs(shift) + np.abs(mean))[varied] @ np.abs(null[varied])
        failed = ~(left <= _ROUNDING * math.sqrt(rows) * typical)

    live, values = np.arange(width + intercept) >= width, np.zeros(width + intercept)
    live[kept], values[constant] = True, shift[constant]
    null = np.vstack([null, -(shift + mean) @ null]) if intercept else null
    doubtful = np.concatenate([varied[~clear], dependent[failed], moved])
    return Span(live, values, dependent, null, errors, intercept), np.sort(doubtful)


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


def _lengths(
    objective: Objective, stride: int, shift: np.ndarray, mean: np.ndarray, null: np.ndarray, constant: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """Of the outputs of each column of `null`; which of the `constant` columns are not; and the number of rows."""
    squares, sizes, count = np.zeros(null.shape[1]), np.zeros(len(constant)), 0
    for x in _rows(objective, stride, shift):
        squares += ((x @ null - mean @ null) ** 2).sum(axis=0)
        sizes, count = sizes + abs(x[:, constant]).sum(axis=0), count + x.shape[0]
    return np.sqrt(squares), constant[sizes > 0], count


def _rows(objective: Objective, stride: int, shift: np.ndarray) -> Iterator[Any]:
    """Every `stride`-th of the rows that have weight, less `shift`, in chunks."""
    for part in objective.parts:
        rows = np.flatnonzero(np.asarray(part.weights))[::stride]
        for start in range(0, len(rows), step := max(_CHUNK_VALUES // len(shift), _SAMPLE_ROWS)):
            x = part.rows(rows[start : start + step], False)
            if isinstance(x, np.ndarray):
                yield x - shift
            else:
                ones = scipy.sparse.csr_array(np.ones((x.shape[0], 1)))
                yield scipy.sparse.csr_array(x) - ones @ scipy.sparse.csr_array(shift[None])


def _dense(x: Any) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.toarray()
