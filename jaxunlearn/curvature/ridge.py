"""Ridge regression in closed form, on whole numbers, so that a row can be taken out again to the bit.

With values below 2¹⁵ and at most 2²³ rows, every sum of products is a whole number that float64 holds. So the Gram
matrix is the same in any order, on any machine and after any history of rows that came and went.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from jaxunlearn.core.errors import InputError, SolverError
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.core.limits import require_memory

LARGEST, MOST_ROWS = 2**15 - 1, 2**23
# Of the weights in float32, against a fresh fit's.
EXACT = Guarantee("exact", tolerance=1e-6)

# Past this many changed rows, carrying them beside the old factor costs more than a new one.
_MOST_PENDING = 256
_SUMS = 4
# On the rounding error, at each look. After two refinements only the residual's own rounding is left, which with few
# rows is above the trace's.
_SLACKS = (1, 1, 64)


class Rows(NamedTuple):
    """Whole numbers of at most `LARGEST`, in float64. `sign` is 1 for rows that join and −1 for rows that leave."""

    features: np.ndarray
    targets: np.ndarray
    sign: int = 1


class _Pending(NamedTuple):
    """One row of each for a changed row: its features, its sign, and the factor's solution for its features."""

    features: np.ndarray
    signs: np.ndarray
    solved: np.ndarray


def require_size(rows: int, width: int, outputs: int, remedy: str) -> None:
    if rows > MOST_ROWS:
        raise InputError(f"An exact ridge head takes at most {MOST_ROWS:,} rows, not {rows:,}.")
    # A request may hold the old matrix, the new one and the packed copy that a save makes.
    require_memory(f"A ridge head on {width:,} features", 8 * width * (3 * width + 8 * outputs), remedy)


def sharpness(classes: int) -> float:
    """Makes logits of the scores for one-hot labels, which run from 0 to 1. More classes need a wider gap."""
    return 2 + 3.3 * math.log(classes)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Ridge:
    """The minimiser of ‖F W − T‖² + penalty ‖W‖², with what makes the next one quick. It may hold rows that left.

    Attributes:
        matrix: Above the diagonal, FᵀF of the rows up to the pending ones; on and below it, the Cholesky factor.
        diagonal: That of the same FᵀF.
        moments: FᵀT, of all the present rows.
        solution: W, in float64; None if there is no factor yet.
        pending: The rows that have come or gone since the factor was made.
    """

    penalty: float
    matrix: np.ndarray
    diagonal: np.ndarray
    moments: np.ndarray
    solution: np.ndarray | None = None
    pending: _Pending | None = None

    @classmethod
    def fit(cls, rows: Iterable[Rows], width: int, outputs: int, penalty: float) -> "Ridge":
        return _factored(penalty, np.zeros((width, width), order="F"), np.zeros((width, outputs), order="F"), rows)

    @classmethod
    def of_sums(cls, gram: np.ndarray, moments: np.ndarray, penalty: float) -> "Ridge":
        """From the upper triangle of FᵀF, in Fortran order, which is overwritten; and from FᵀT."""
        return _factored(penalty, gram, moments, ())

    def weights(self, scale: float = 1.0) -> np.ndarray:
        """`scale` · W in float32, which rounds away the last digits, the only ones that know how W was reached."""
        assert self.solution is not None
        return np.ascontiguousarray((self.solution * scale).astype(np.float32))

    def changed(self, rows: Iterable[Rows], count: int) -> "Ridge":
        """After `count` rows have come or gone. Those that go must be rows that it holds, and come first."""
        if self.solution is None or count + (len(self.pending.signs) if self.pending else 0) > _MOST_PENDING:
            return _factored(self.penalty, self.gram(), self.moments.copy(order="F"), rows)
        updated = self._updated(list(rows))
        return updated.refined() or _factored(self.penalty, updated.gram(), updated.moments, ())

    def with_outputs(self, columns: np.ndarray) -> "Ridge":
        """With these of its outputs, and at each −1 a new one whose targets so far are zero."""

        def chosen(matrix: np.ndarray) -> np.ndarray:
            return np.where(columns < 0, 0.0, matrix[:, columns])

        solution = None if self.solution is None else chosen(self.solution)
        return dataclasses.replace(self, moments=chosen(self.moments), solution=solution)

    def export(self) -> dict[str, np.ndarray]:
        """The sums over the present rows, and nothing else. Adding zero turns any −0.0 that a row left into 0.0."""
        return {"gram": lapack.dtrttp(self.gram())[0] + 0.0, "moments": np.ascontiguousarray(self.moments) + 0.0}

    @classmethod
    def restore(cls, arrays: Mapping[str, np.ndarray], penalty: float) -> "Ridge":
        gram = lapack.dtpttr(len(arrays["moments"]), arrays["gram"])[0]
        return cls(penalty, gram, gram.diagonal().copy(), arrays["moments"])

    def gram(self) -> np.ndarray:
        """A new array, whose upper triangle is FᵀF of the present rows."""
        gram = self.matrix.copy(order="F")
        np.fill_diagonal(gram, self.diagonal)
        if self.pending:
            for sign in np.unique(self.pending.signs):
                gram = added(gram, self.pending.features[self.pending.signs[:, 0] == sign], sign)
        return gram

    def _updated(self, rows: Sequence[Rows]) -> "Ridge":
        """W + A⁻¹ Nᵀ s (T − N W), for the changed rows N with signs s and the new matrix A."""
        assert self.solution is not None
        features, targets = (np.concatenate([each[part] for each in rows]) for part in (0, 1))
        signs = np.concatenate([np.full((len(each.features), 1), each.sign) for each in rows])
        solved = lapack.dpotrs(self.matrix, features.T, lower=True)[0]
        pending = _Pending(features, signs, solved.T)
        if self.pending:
            pending = _Pending(*map(np.concatenate, zip(self.pending, pending, strict=True)))
        moments = blas.dgemm(1.0, features.T, signs * targets, beta=1.0, c=self.moments)
        new = dataclasses.replace(self, moments=moments, pending=pending)
        errors = signs * (targets - product(features, self.solution))
        return dataclasses.replace(new, solution=blas.dgemm(1.0, new.corrected(solved), errors, 1.0, self.solution))

    def corrected(self, solved: np.ndarray) -> np.ndarray:
        """The factor's solution made that of the present matrix, by the Woodbury identity."""
        if not self.pending:
            return solved
        features, signs, rows = self.pending
        capacitance = np.diagflat(signs) + product(features, rows.T)
        # A singular one gives NaN or nonsense here, which the residual then shows.
        return solved - product(rows.T, lapack.dgesv(capacitance, product(features, solved))[2])

    def refined(self) -> "Ridge | None":
        """With its residual on the exact sums no more than a fresh solve leaves; None if that is out of reach."""
        assert self.solution is not None
        solution, rounding = self.solution, np.finfo(float).eps * (self.diagonal.sum() + self.penalty)
        # A few random sums of the outputs show the residual's size. They understate it 100-fold once in 10⁷ times.
        mixing = np.random.default_rng(0).standard_normal((solution.shape[1], _SUMS)) / math.sqrt(_SUMS)
        for slack in _SLACKS:
            mixed = self._residual(product(solution, mixing), product(self.moments, mixing))
            # No eigenvalue is under the penalty, so the second keeps the distance to a hundredth of `EXACT`'s.
            if _norm(mixed) <= min(slack * rounding, 1e-8 * self.penalty) * _norm(solution):
                return dataclasses.replace(self, solution=solution)
            residual = self._residual(solution, self.moments)
            solution = solution + self.corrected(lapack.dpotrs(self.matrix, residual, lower=True)[0])
        return None

    def _residual(self, solution: np.ndarray, moments: np.ndarray) -> np.ndarray:
        on_diagonal = (self.diagonal - self.matrix.diagonal() + self.penalty)[:, None] * solution
        if solution.shape[1] <= _SUMS:  # a matrix product would first copy the matrix into panels
            upper = np.column_stack([blas.dsymv(1.0, self.matrix, column) for column in solution.T])
        else:
            upper = blas.dsymm(1.0, self.matrix, solution)
        residual = moments - on_diagonal - upper
        if self.pending:
            features, signs, _ = self.pending
            residual -= product(features.T, signs * product(features, solution))
        return residual


def _factored(penalty: float, gram: np.ndarray, moments: np.ndarray, rows: Iterable[Rows]) -> Ridge:
    """`gram` and `moments` are overwritten."""
    for features, targets, sign in rows:
        gram = added(gram, features, sign)
        moments += sign * product(features.T, targets)
    diagonal = gram.diagonal().copy()
    _mirror(gram)
    np.fill_diagonal(gram, diagonal + penalty)
    matrix, failed = lapack.dpotrf(gram, lower=True, clean=False, overwrite_a=True)
    solution = lapack.dpotrs(matrix, moments, lower=True)[0]
    if failed or (ridge := Ridge(penalty, matrix, diagonal, moments, solution).refined()) is None:
        raise SolverError("The ridge head cannot be solved to rounding error: l2 is too small. Raise it.")
    return ridge


def added(gram: np.ndarray, features: np.ndarray, sign: int) -> np.ndarray:
    """The upper triangle of `gram` with those rows put in or taken out, in its own memory."""
    return blas.dsyrk(float(sign), features.T, beta=1.0, c=gram, overwrite_c=True)


def _mirror(gram: np.ndarray, tile: int = 64) -> None:
    """Copy the upper triangle to the lower, in strips that stay in the cache."""
    for start in range(0, len(gram), tile):
        own, rest = slice(start, start + tile), slice(start + tile, None)
        gram[rest, own] = gram[own, rest].T
        gram[own, own] = np.triu(gram[own, own]) + np.triu(gram[own, own], 1).T


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """By SciPy's BLAS, like the rest: NumPy has another, and the idle threads of each take cores from the other."""
    (a, flip_a), (b, flip_b) = ((each.T, True) if each.flags.c_contiguous else (each, False) for each in (left, right))
    return blas.dgemm(1.0, a, b, trans_a=flip_a, trans_b=flip_b)


def _norm(matrix: np.ndarray) -> float:
    return blas.dnrm2(matrix.ravel(order="K"))
