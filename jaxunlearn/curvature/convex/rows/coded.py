"""Numbers beside one-hot columns, held as codes: a product is then a few gathers, and a Gram matrix a few tables.

Columns of few categories share one joint code. A pass works on slots, one for each number and then one for each value
of each joint code, so its cost follows the number of codes and not the number of one-hot columns.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from jaxunlearn.core.spans import spans
from jaxunlearn.curvature.convex.compensated import by_short_runs
from jaxunlearn.curvature.convex.threads import on_threads

# Of a joint code. Within these limits, a table of two has no more cells than there are rows.
_LEAST_CELLS, _MOST_CELLS = 256, 1024
CHUNK_ROWS = 1 << 15
_CHUNK_VALUES = 1 << 20


class Joint(NamedTuple):
    """
    Attributes:
        places: For each column of categories, which of all the one-hot columns are its own.
        codes: Each row's cell in a table with an axis for each column, along which 0 stands for no category.
    """

    places: tuple[range, ...]
    codes: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(place) + 1 for place in self.places)

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> np.ndarray:
        return np.concatenate([np.arange(place.start, place.stop) for place in self.places])

    def spread(self, coef: np.ndarray) -> np.ndarray:
        """For each output and cell, the sum of the cell's coefficients."""
        table = none = np.zeros((len(coef), 1))
        for place in self.places:
            own = np.concatenate([none, coef[:, place.start : place.stop]], axis=1)
            table = (table[:, :, None] + own[:, None]).reshape(len(coef), -1)
        return table

    def margins(self, sums: np.ndarray) -> np.ndarray:
        """From a last axis of cells to one of `columns`."""
        table, axes = sums.reshape(len(sums), *self.shape), set(range(1, len(self.places) + 1))
        return np.concatenate([table.sum(tuple(axes - {axis}))[:, 1:] for axis in sorted(axes)], axis=1)


@dataclasses.dataclass(frozen=True, eq=False)
class CodedRows:
    """The matrix has the numbers first, and then the one-hot columns of each column of categories in turn.

    Attributes:
        numbers: Shaped (columns, rows).
    """

    numbers: np.ndarray
    joints: list[Joint]

    @classmethod
    def empty(cls, rows: int, numbers: int, categories: Sequence[int]) -> Self:
        """For so many numbers, and columns with so many categories. The caller fills `numbers`, and calls `put`."""
        groups: list[tuple[range, ...]] = []
        most = min(max(math.isqrt(rows), _LEAST_CELLS), _MOST_CELLS)
        places = itertools.starmap(range, itertools.pairwise(itertools.accumulate(categories, initial=0)))
        for place in sorted(places, key=len, reverse=True):
            sizes = [math.prod(len(each) + 1 for each in (*group, place)) for group in groups]
            if fitting := [at for at, size in enumerate(sizes) if size <= most]:
                groups[fitting[0]] += (place,)
            else:
                groups.append((place,))
        joints = [Joint(group, np.zeros(rows, np.min_scalar_type(max(len(group[0]), most - 1)))) for group in groups]
        return cls(np.empty((numbers, rows)), joints)

    def put(self, span: slice, categories: Sequence[np.ndarray]) -> None:
        """Some rows' codes in each column of categories. They count from 0, and −1 is no category."""
        starts = sorted(place.start for joint in self.joints for place in joint.places)
        codes = dict(zip(starts, categories, strict=True))
        for joint in self.joints:
            cells = np.zeros(span.stop - span.start, np.int32)
            for place in joint.places:
                cells *= len(place) + 1
                cells += codes[place.start]
                cells += 1
            joint.codes[span] = cells

    def __len__(self) -> int:
        return self.numbers.shape[1]

    @cached_property
    def width(self) -> int:
        return len(self.numbers) + sum(len(place) for joint in self.joints for place in joint.places)

    @property
    def extent(self) -> np.ndarray:
        """A bound on the size of each column's values."""

        def sizes(span: slice) -> np.ndarray:
            return np.maximum(self.numbers[:, span].max(axis=1), -self.numbers[:, span].min(axis=1))

        largest = np.max(list(on_threads(sizes, self.chunks(1))), axis=0)
        return np.append(largest, np.ones(self.width - len(largest)))

    @cached_property
    def _slots(self) -> list[slice]:
        """Of each joint code."""
        ends = itertools.accumulate([joint.cells for joint in self.joints], initial=len(self.numbers))
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    @property
    def slots(self) -> int:
        return self._slots[-1].stop if self.joints else len(self.numbers)

    def chunks(self, outputs: int) -> list[slice]:
        """Spans whose temporaries stay in the cache, and are long enough to pay for a call and for the slots."""
        rows = max(min(CHUNK_ROWS, _CHUNK_VALUES // max(8 * outputs, len(self.numbers))), min(self.slots, CHUNK_ROWS))
        return list(spans(len(self), max(rows, CHUNK_ROWS // 16)))

    def spread(self, coef: np.ndarray) -> np.ndarray:
        """From a last axis of columns to one of slots."""
        numbers, one_hot = np.split(coef, [len(self.numbers)], axis=1)
        return np.concatenate([numbers, *(joint.spread(one_hot) for joint in self.joints)], axis=1)

    def collected(self, sums: np.ndarray) -> np.ndarray:
        """The transpose of `spread`."""
        total, count = np.empty((len(sums), self.width)), len(self.numbers)
        total[:, :count] = sums[:, :count]
        for joint, slots in zip(self.joints, self._slots, strict=True):
            total[:, count + joint.columns] = joint.margins(sums[:, slots])
        return total

    def times(self, spread: np.ndarray, span: slice, entrywise: Callable[[Any], Any] = np.asarray) -> np.ndarray:
        """Shaped (outputs, rows). `entrywise` is applied to the matrix first, and must keep 0 and 1."""
        z = spread[:, : len(self.numbers)] @ entrywise(self.numbers[:, span])
        for joint, slots in zip(self.joints, self._slots, strict=True):
            z += spread[:, slots].take(joint.codes[span], axis=1, mode="clip")
        return z

    def sums(self, factors: np.ndarray, span: slice, entrywise: Callable[[Any], Any] = np.asarray) -> np.ndarray:
        """For each output and slot, the sum of `factors`, which are shaped (outputs, rows), times the entries."""
        total = np.empty((len(factors), self.slots))
        total[:, : len(self.numbers)] = factors @ entrywise(self.numbers[:, span]).T
        for joint, slots in zip(self.joints, self._slots, strict=True):
            codes = joint.codes[span].astype(np.intp)
            for own, each in zip(total, factors, strict=True):
                own[slots] = np.bincount(codes, each, slots.stop - slots.start)
        return total

    def fine_sums(self, factors: np.ndarray, span: slice) -> np.ndarray:
        """`sums` to within a rounding error or two.

        Rows that are alike have equal terms, which a running sum would round the same way each time.
        """
        total, numbers = np.zeros((len(factors), self.slots), np.complex128), self.numbers[:, span]
        total.real[:, : len(numbers)] = by_short_runs(factors, numbers)
        if not self.joints:
            return total.real
        # Rounded to the last bit of a power of two above their total size, the terms add up with no error. What that
        # leaves is summed in the imaginary part, which costs less than a second scatter.
        grid = np.ldexp(4.0, np.frexp(np.abs(factors).sum(axis=1, keepdims=True))[1])
        split = np.empty(factors.shape, np.complex128)
        np.subtract(factors + grid, grid, out=split.real)
        np.subtract(factors, split.real, out=split.imag)
        for joint, slots in zip(self.joints, self._slots, strict=True):
            codes = joint.codes[span].astype(np.intp)
            for own, each in zip(total, split, strict=True):
                np.add.at(own[slots], codes, each)
        return total.real + total.imag

    def gram(self, factors: np.ndarray) -> np.ndarray:
        """Σ factor · x xᵀ, where x ends with a one."""
        count, matrix = len(self.numbers), np.zeros((self.width + 1, self.width + 1))
        one_hot = matrix[count:, count:]

        def with_numbers(span: slice) -> np.ndarray:
            weighted = np.empty((count + 1, span.stop - span.start))
            np.multiply(self.numbers[:, span], factors[span], out=weighted[:-1])
            weighted[-1] = factors[span]
            return np.column_stack([self.sums(weighted, span), weighted.sum(axis=1)])

        def crossed(pair: tuple[Joint, Joint]) -> None:
            first, second = pair
            table = np.zeros((first.cells, second.cells))
            for span in spans(len(self), CHUNK_ROWS):
                cells = first.codes[span] * np.intp(second.cells) + second.codes[span]
                np.add.at(table.reshape(-1), cells, factors[span])
            block = first.margins(second.margins(table).T)
            one_hot[np.ix_(second.columns, first.columns)] = block
            one_hot[np.ix_(first.columns, second.columns)] = block.T

        sums: Any = sum(on_threads(with_numbers, self.chunks(1)))
        dense = np.append(np.arange(count), self.width)
        matrix[dense] = edge = np.column_stack([self.collected(sums), sums[:, -1]])
        matrix[:, dense] = edge.T
        for joint, slots in zip(self.joints, self._slots, strict=True):
            one_hot[np.ix_(joint.columns, joint.columns)] = joint.margins(joint.margins(np.diag(sums[-1, slots])).T)
        list(on_threads(crossed, list(itertools.combinations(self.joints, 2))))
        return matrix

    def matrix(self, positions: np.ndarray, intercept: bool) -> Any:
        """Some rows: dense if there are only numbers, and otherwise in CSR form."""
        count, width = len(positions), self.width + intercept
        if not self.joints:
            return np.hstack([self.numbers[:, positions].T, np.ones((count, int(intercept)))])
        entries: list[tuple[Any, Any]] = [*enumerate(self.numbers[:, positions])]
        for joint in self.joints:
            for place, codes in zip(joint.places, np.unravel_index(joint.codes[positions], joint.shape), strict=True):
                entries.append((len(self.numbers) + place.start + np.maximum(codes - 1, 0), codes > 0))
        entries += [(self.width, 1.0)] * intercept
        indices, values = np.empty((count, len(entries)), np.int32), np.empty((count, len(entries)))
        for at, entry in enumerate(entries):
            indices[:, at], values[:, at] = entry
        starts = np.arange(count + 1) * len(entries)
        matrix = scipy.sparse.csr_array((values.ravel(), indices.ravel(), starts), (count, width))
        matrix.eliminate_zeros()
        matrix.sort_indices()
        return matrix
