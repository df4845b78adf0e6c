"""Rows on the host whose columns come in groups: dense ones, and sparse counts with a scale on each side.

A request changes every value of a TF-IDF matrix, but only through those scales, so the counts stay laid out. On a CPU,
SciPy's products with such rows take under half the time of XLA's, and compile nothing.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import scipy

from jaxunlearn.curvature.convex.compensated import by_short_runs
from jaxunlearn.curvature.convex.losses import Terms, squared_hinge
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.parts import Form, Survey, add_grams, error_sizes, kink_gaps, sparse_gram
from jaxunlearn.curvature.convex.rows.counts import FEW_OUTPUTS, RUN, CountBlock, Counts, cuts
from jaxunlearn.curvature.convex.rows.host import inverted
from jaxunlearn.curvature.convex.threads import on_threads

_T = TypeVar("_T")

# The most outputs, over all rows, whose derivatives are kept from one pass to the next.
_MOST_KEPT = 1 << 24


class Scaled(NamedTuple):
    """The matrix diag(row_scale) · counts · diag(column_scale)."""

    counts: Counts
    row_scale: np.ndarray | None = None
    column_scale: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.counts.shape


def scaled_objective(
    form: Form,
    groups: Sequence[Scaled | np.ndarray],
    targets: np.ndarray,
    weights: np.ndarray,
    penalty: np.ndarray,
    live: np.ndarray,
) -> Objective:
    """θ has the columns of `groups` end to end, and then the intercept.

    Rows of weight zero and columns that are not live may have any scales or dense values, even NaN.
    """
    weights, width = np.asarray(weights, np.float64), len(live) - form.intercept
    assert sum(group.shape[1] for group in groups) == width
    assert all(group.shape[0] == len(weights) for group in groups)
    absent, start = np.flatnonzero(weights == 0), 0
    scale, extent, lengths = live[:width].astype(np.float64), np.ones(len(live)), np.zeros(len(weights))
    numbers, places, sparse = [np.zeros((0, len(weights)))], [np.zeros(0, np.intp)], []
    for group in groups:
        columns = slice(start, start := start + group.shape[1])
        if isinstance(group, Scaled):
            if group.column_scale is not None:
                scale[columns] = np.where(live[columns], group.column_scale, 0)
            row_scale = None if group.row_scale is None else np.where(weights != 0, group.row_scale, 0.0)
            squares = group.counts.row_squares(scale[columns]) * (1 if row_scale is None else row_scale**2)
            squares[absent] = 0
            extent[columns] = math.sqrt(squares.max(initial=0))
            sparse.append(_Sparse(columns, group.counts, row_scale))
        else:
            values = np.array(group.T, np.float64, order="C")
            values[:, absent] = values[~live[columns]] = 0
            squares, extent[columns] = np.einsum("ij,ij->j", values, values), np.abs(values).max(axis=1, initial=0)
            numbers.append(values)
            places.append(np.arange(columns.start, columns.stop))
        lengths += squares
    part = ScaledPart(np.concatenate(numbers), np.concatenate(places), sparse, scale, lengths, targets, weights)
    return Objective(form, [part], penalty, live, extent=extent)


class _Sparse(NamedTuple):
    columns: slice
    counts: Counts
    row_scale: np.ndarray | None


class _Chunk(NamedTuple):
    """Some rows, without the columns' scales. Operands and results have a row for each output."""

    span: slice
    numbers: np.ndarray
    places: np.ndarray
    # With its first column and its rows' scales.
    blocks: list[tuple[int, CountBlock, np.ndarray | None]]

    def absolute(self) -> "_Chunk":
        blocks = [(at, block.absolute, None if own is None else np.abs(own)) for at, block, own in self.blocks]
        return self._replace(numbers=np.abs(self.numbers), blocks=blocks)

    def squared(self) -> "_Chunk":
        blocks = [(at, block.squared, None if own is None else own**2) for at, block, own in self.blocks]
        return self._replace(numbers=self.numbers**2, blocks=blocks)

    def times(self, weights: np.ndarray) -> np.ndarray:
        """`weights` ends with an intercept, and so do `sums`."""
        z = _laid_out(len(weights), self.numbers.shape[1])
        z[:] = weights[:, -1:]
        if len(self.places):
            z += weights[:, self.places] @ self.numbers
        for first, block, scale in self.blocks:
            for outputs in _batches(len(weights)):
                own = block.times(weights[outputs, first:].T).T
                z[outputs] += own if scale is None else np.multiply(own, scale, out=own)
        return z

    def sums(self, factors: np.ndarray, width: int, *, fine: bool = False) -> np.ndarray:
        total, by_output = _laid_out(len(factors), width + 1), np.ascontiguousarray(factors) if fine else factors
        total.fill(0)
        total[:, self.places] = by_short_runs(by_output, self.numbers, RUN) if fine else factors @ self.numbers.T
        total[:, -1] = by_output.sum(axis=1)
        for first, block, scale in self.blocks:
            for outputs in _batches(len(factors)):
                own = (factors[outputs] if scale is None else factors[outputs] * scale).T
                total[outputs, first:].T[block.columns] = block.fine_sums(own) if fine else block.sums(own)
        return total


def _batches(outputs: int) -> Iterable[int | slice]:
    return range(outputs) if outputs <= FEW_OUTPUTS else [slice(None)]


def _laid_out(outputs: int, length: int) -> np.ndarray:
    """Empty, and contiguous in the way that SciPy reads each of `_batches`."""
    return np.empty((outputs, length), order="C" if outputs <= FEW_OUTPUTS else "F")


@dataclasses.dataclass(frozen=True, eq=False)
class ScaledPart:
    """A `parts.Part`.

    Attributes:
        numbers: The dense columns, shaped (columns, rows).
        places: Where each of `numbers` is in θ.
        scale: Of every column.
        lengths: Each row's squared length.
    """

    numbers: np.ndarray
    places: np.ndarray
    sparse: list[_Sparse]
    scale: np.ndarray
    lengths: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    # The last weights, and their terms by a chunk's first row: products and surveys want them where a gradient did.
    _last: dict[Form, tuple[np.ndarray, dict[int, tuple[np.ndarray, Terms]]]] = dataclasses.field(
        default_factory=dict, init=False
    )

    @functools.cached_property
    def entries(self) -> int:
        return self.numbers.size + sum(group.counts.entries for group in self.sparse)

    def operations(self, outputs: int) -> tuple[float, float]:
        dense, counts = self.numbers.size, self.entries - self.numbers.size
        gram = len(self.numbers) * (dense / 6 + 5 * dense / len(self.scale) + counts / 2)
        one_pass = dense * (1 + outputs / 8) + (counts + 10 * len(self.weights)) * outputs
        return one_pass, gram + 5 * counts**2 / len(self.weights)

    def rows(self, positions: np.ndarray, intercept: bool) -> Any:
        pieces, start = [], 0
        for columns, counts, row_scale in [*self.sparse, (slice(len(self.scale), None), None, None)]:
            between = self.numbers[slice(*self.places.searchsorted([start, columns.start])), positions]
            pieces.append(scipy.sparse.csr_array(between.T))
            if counts is not None:
                x, start = counts.rows(positions), columns.stop
                x.data *= self.scale[columns][x.indices]
                if row_scale is not None:
                    x.data *= np.repeat(row_scale[positions], np.diff(x.indptr))
                pieces.append(x)
        ones = scipy.sparse.csr_array(np.ones((len(positions), int(intercept))))
        return scipy.sparse.hstack([*pieces, ones], "csr")

    def placed(self, values: np.ndarray) -> np.ndarray:
        return values

    def inverted(self, hessians: np.ndarray) -> tuple[np.ndarray, float]:
        return inverted(hessians)

    def curvature(self, form: Form, theta: np.ndarray) -> np.ndarray:
        terms = self._terms(form, theta)
        return np.concatenate(list(self._each(lambda chunk: terms(chunk)[1].curvature.T)), axis=1).T

    def product(self, form: Form, curvature: np.ndarray, dtype: Any) -> Callable[[Any, Any], Any]:
        # A softmax ignores a shift of all its outputs, so the last is taken as zero and costs nothing.
        chances = curvature.T[:-1] if form.coupled else curvature.T
        weighted = chances * self.weights

        def add_product(vector: np.ndarray, total: np.ndarray) -> np.ndarray:
            weights = self._spread(form, vector[:-1] - vector[-1] if form.coupled else vector)

            def sums(chunk: _Chunk) -> np.ndarray:
                change = chunk.times(weights)
                if form.coupled:
                    change -= np.einsum("ki,ki->i", chances[:, chunk.span], change)
                change *= weighted[:, chunk.span]
                return chunk.sums(change, len(self.scale))

            product = self._collected(form, self._each(sums), self.scale)
            total[: len(product)] += product
            if form.coupled:
                total[-1] -= product.sum(axis=0)
            return total

        return add_product

    def add_gradient(self, form: Form, theta: np.ndarray, total: np.ndarray) -> np.ndarray:
        terms = self._terms(form, theta)

        def sums(chunk: _Chunk) -> tuple[float, np.ndarray]:
            (value, slope, _), weights = terms(chunk)[1], self.weights[chunk.span]
            return weights @ value, chunk.sums(slope.T * weights, len(self.scale), fine=True)

        values, gradients = zip(*self._each(sums), strict=True)
        return total + np.append(self._collected(form, gradients, self.scale), sum(values))

    def add_diagonal(self, form: Form, curvature: np.ndarray, total: np.ndarray) -> np.ndarray:
        own = (curvature * (1 - curvature) if form.coupled else curvature).T * self.weights
        sums = self._each(lambda chunk: chunk.squared().sums(own[:, chunk.span], len(self.scale)))
        return total + self._collected(form, sums, self.scale**2)

    def add_survey(self, form: Form, theta: np.ndarray, total: Survey) -> Survey:
        terms, sizes = self._terms(form, theta), np.abs(self._spread(form, theta))

        def survey(chunk: _Chunk) -> Survey:
            (z, (_, slope, curvature)), absolute, weights = terms(chunk), chunk.absolute(), self.weights[chunk.span]
            size = np.where(weights != 0, absolute.times(sizes), 0).T
            errors, own = error_sizes(form, slope, curvature, size)
            return Survey(
                absolute.sums(errors.T * weights, len(self.scale)),
                ((weights * self.lengths[chunk.span]) @ own).sum(),
                (curvature.T * weights) @ curvature if form.coupled else weights @ curvature,
                kink_gaps(z, self.targets[chunk.span], size).min() if form.terms is squared_hinge else math.inf,
            )

        magnitudes, traces, pairs, reaches = zip(*self._each(survey), strict=True)
        return Survey(
            total.magnitude + self._collected(form, magnitudes, np.abs(self.scale)),
            total.trace + form.intercept * sum(traces),
            total.pairs + form.intercept * sum(pairs),
            np.min([total.reach, *reaches]),
        )

    def add_hessian(self, form: Form, curvature: np.ndarray, total: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(self.weights)
        return add_grams(form, sparse_gram(self.rows(rows, form.intercept), self.weights[rows]), curvature[rows], total)

    @functools.cached_property
    def _chunks(self) -> list[_Chunk]:
        def chunk(at: int, span: slice) -> _Chunk:
            blocks = [
                (columns.start, counts.blocks[at], None if scale is None else scale[span])
                for columns, counts, scale in self.sparse
            ]
            return _Chunk(span, self.numbers[:, span], self.places, blocks)

        return [chunk(*each) for each in enumerate(cuts(len(self.weights)))]

    def _each(self, function: Callable[[_Chunk], _T]) -> Iterator[_T]:
        return on_threads(function, self._chunks)

    def _spread(self, form: Form, theta: np.ndarray) -> np.ndarray:
        """As `_Chunk.times` takes it."""
        weights = _laid_out(len(theta), len(self.scale) + 1)
        np.multiply(theta[:, : len(self.scale)], self.scale, out=weights[:, :-1])
        weights[:, -1] = theta[:, -1] if form.intercept else 0
        return weights

    def _collected(self, form: Form, sums: Iterable[np.ndarray], scale: np.ndarray) -> np.ndarray:
        """From each chunk's `sums`, which are used up, to the shape of θ."""
        total = _added_in_pairs(sums)
        total[:, :-1] *= scale
        return total[:, : len(scale) + form.intercept]

    def _terms(self, form: Form, theta: np.ndarray) -> Callable[[_Chunk], tuple[np.ndarray, Terms]]:
        """A chunk's outputs and their terms. Rows without weight are taken at zero, since 0 · ∞ would not mask them."""
        weights, last = self._spread(form, theta), self._last.get(form)
        if last is None or not np.array_equal(last[0], weights):
            last = weights, {}
            if len(theta) * len(self.weights) <= _MOST_KEPT:
                self._last[form] = last
        found = last[1]

        def terms(chunk: _Chunk) -> tuple[np.ndarray, Terms]:
            if (start := chunk.span.start) not in found:
                z = chunk.times(weights)
                z[:, self.weights[chunk.span] == 0] = 0
                found[start] = z.T, form.terms(z.T, self.targets[chunk.span])
            return found[start]

        return terms


def _added_in_pairs(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """In place, and with few of them held at once."""
    pending: list[np.ndarray] = []
    for count, array in enumerate(arrays, 1):
        while count % 2 == 0:
            array, count = np.add(array, pending.pop(), out=array), count // 2
        pending.append(array)
    return functools.reduce(np.add, reversed(pending))
