"""A part of the rows that NumPy holds. It compiles nothing, so a new process gets its first answer at full speed."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from jaxunlearn.curvature.convex.compensated import Wide
from jaxunlearn.curvature.convex.losses import Terms, squared_hinge
from jaxunlearn.curvature.convex.parts import Form, Survey, add_grams, error_sizes, kink_gaps
from jaxunlearn.curvature.convex.rows.coded import CodedRows
from jaxunlearn.curvature.convex.threads import on_threads

_T = TypeVar("_T")


@dataclasses.dataclass
class _Pass:
    """What is known at some weights. The loss is most of a pass, and is wanted there for a Hessian or a survey too.

    Attributes:
        terms: By a chunk's first row, with the value summed. The next pass writes over their arrays.
    """

    form: Form
    theta: np.ndarray
    terms: dict[int, Terms]
    gradient: np.ndarray | None = None


@dataclasses.dataclass(eq=False)
class HostPart:
    """A `parts.Part` whose rows all have weight one, for a form with an intercept."""

    block: CodedRows
    targets: np.ndarray
    # Whether to keep the last pass's derivatives of the loss, which take two values for each row and output.
    keeps: bool = True
    _last: _Pass | None = dataclasses.field(default=None, init=False)
    # For those derivatives. One large array costs far fewer page faults than new ones for each chunk.
    _room: np.ndarray | None = dataclasses.field(default=None, init=False)

    @property
    def weights(self) -> np.ndarray:
        return np.broadcast_to(1.0, len(self.block))

    @property
    def entries(self) -> int:
        return 0

    def operations(self, outputs: int) -> tuple[float, float]:
        numbers, joints, rows = len(self.block.numbers), len(self.block.joints), len(self.block)
        one_pass = numbers * (1 + outputs / 8) + outputs * (20 + 4 * joints)
        return rows * one_pass, rows * (numbers**2 / 12 + joints * (2 * numbers + joints)) + 4 * self.block.slots**2

    def rows(self, positions: np.ndarray, intercept: bool) -> Any:
        return self.block.matrix(positions, intercept)

    def placed(self, values: np.ndarray) -> np.ndarray:
        return values

    def inverted(self, hessians: np.ndarray) -> tuple[np.ndarray, float]:
        return inverted(hessians)

    def curvature(self, form: Form, theta: np.ndarray) -> np.ndarray:
        terms, curvature = self._terms(form, theta), np.empty((len(theta), len(self.block))).T
        list(self._chunks(lambda span: np.copyto(curvature[span], terms(span).curvature), theta))
        return curvature

    def product(self, form: Form, curvature: np.ndarray, dtype: Any) -> Callable[[Any, Any], Any]:
        def add_product(vector: np.ndarray, total: np.ndarray) -> np.ndarray:
            forward = self._forward(vector)

            def chunk(span: slice) -> np.ndarray:
                change = curvature[span] * forward(span)
                if form.coupled:
                    change -= curvature[span] * change.sum(axis=1, keepdims=True)
                return self._backward(change, span)

            return total + self._collected(sum(self._chunks(chunk, vector)))

        return add_product

    def add_gradient(self, form: Form, theta: np.ndarray, total: np.ndarray) -> np.ndarray:
        if (known := self._pass(form, theta)).gradient is None:
            known.gradient = self._gradient(form, theta)
        return total + known.gradient

    def _gradient(self, form: Form, theta: np.ndarray) -> np.ndarray:
        terms = self._terms(form, theta)

        def chunk(span: slice) -> tuple[float, np.ndarray]:
            value, slope, _ = terms(span)
            slope = np.ascontiguousarray(slope.T)
            return value, np.column_stack([self.block.fine_sums(slope, span), slope.sum(axis=1)])

        value, sums = 0.0, Wide.of(np.zeros((len(theta), self.block.slots + 1)))
        for own, each in self._chunks(chunk, theta):
            value, sums = value + own, sums.plus(each)
        return np.append(self._collected(sums.high), value)

    def add_diagonal(self, form: Form, curvature: np.ndarray, total: np.ndarray) -> np.ndarray:
        def chunk(span: slice) -> np.ndarray:
            own = curvature[span]
            return self._backward(own * (1 - own) if form.coupled else own, span, np.square)

        return total + self._collected(sum(self._chunks(chunk, total)))

    def add_survey(self, form: Form, theta: np.ndarray, total: Survey) -> Survey:
        terms, forward, sizes = self._terms(form, theta), self._forward(theta), self._forward(np.abs(theta), np.abs)
        ones = sum(len(joint.places) for joint in self.block.joints)

        def chunk(span: slice) -> Survey:
            (_, slope, curvature), size, numbers = terms(span), sizes(span), self.block.numbers[:, span]
            errors, own = error_sizes(form, slope, curvature, size)
            hinged = form.terms is squared_hinge
            return Survey(
                self._backward(errors, span, np.abs),
                (np.einsum("ij,ij->j", numbers, numbers) + ones) @ own.sum(axis=1),
                curvature.T @ curvature if form.coupled else curvature.sum(axis=0),
                kink_gaps(forward(span), self.targets[span], size).min() if hinged else math.inf,
            )

        magnitude: Any = 0.0
        for each in self._chunks(chunk, theta):
            magnitude += each.magnitude
            reach = np.minimum(total.reach, each.reach)
            total = Survey(total.magnitude, total.trace + each.trace, total.pairs + each.pairs, reach)
        return total._replace(magnitude=total.magnitude + self._collected(magnitude))

    def add_hessian(self, form: Form, curvature: np.ndarray, total: np.ndarray) -> np.ndarray:
        return add_grams(form, self.block.gram, curvature, total)

    def _chunks(self, function: Callable[[slice], _T], theta: np.ndarray) -> Iterator[_T]:
        return on_threads(function, self.block.chunks(len(theta)))

    def _forward(self, theta: np.ndarray, entrywise: Any = np.asarray) -> Callable[[slice], np.ndarray]:
        """The outputs of a span, shaped (rows, outputs) and laid out by output, along which NumPy's loops are long."""
        spread = self.block.spread(theta)

        def outputs(span: slice) -> np.ndarray:
            z = self.block.times(spread, span, entrywise)
            z += theta[:, -1:]
            return z.T

        return outputs

    def _backward(self, factors: np.ndarray, span: slice, entrywise: Any = np.asarray) -> np.ndarray:
        return np.column_stack([self.block.sums(factors.T, span, entrywise), factors.sum(axis=0)])

    def _collected(self, sums: Any) -> np.ndarray:
        return np.column_stack([self.block.collected(sums), sums[:, -1]])

    def _terms(self, form: Form, theta: np.ndarray) -> Callable[[slice], Terms]:
        """Those of a span, with the value summed."""
        forward, known = self._forward(theta), self._pass(form, theta).terms
        if self.keeps and self._room is None:
            self._room = np.empty((2, len(theta), len(self.block))).transpose(0, 2, 1)
        room = self._room

        def terms(span: slice) -> Terms:
            if span.start in known:
                return known[span.start]
            found = form.terms(forward(span), self.targets[span])
            found = found._replace(value=found.value.sum())
            if room is not None:
                slope, curvature = room[:, span]
                slope[:], curvature[:] = found.slope, found.curvature
                known[span.start] = Terms(found.value, slope, curvature)
            return found

        return terms

    def _pass(self, form: Form, theta: np.ndarray) -> _Pass:
        if self._last is None or self._last.form != form or not np.array_equal(self._last.theta, theta):
            self._last = _Pass(form, theta.copy(), {})
        return self._last


def inverted(hessians: np.ndarray) -> tuple[np.ndarray, float]:
    """`Part.inverted`, in place."""
    norms = np.zeros(2)
    for matrix in hessians:
        # A unit diagonal makes the accuracy independent of the features' scales.
        scale = 1 / np.sqrt(np.diagonal(matrix))
        matrix *= np.outer(scale, scale)
        try:
            root = _inverse_triangle(np.linalg.cholesky(matrix))
        except np.linalg.LinAlgError:
            return hessians, math.nan
        size = np.abs(matrix).sum(axis=1).max()
        np.matmul(root.T, root, out=matrix)
        norms = np.maximum(norms, [size, np.abs(matrix).sum(axis=1).max()])
        matrix *= np.outer(scale, scale)
    return hessians, float(norms.prod())


def _inverse_triangle(lower: np.ndarray) -> np.ndarray:
    """In place. NumPy has no triangular solve, and importing SciPy's takes longer than most inverses."""
    if (half := len(lower) // 2) < 32:
        lower[:] = np.tril(np.linalg.inv(lower))
    else:
        first, second = _inverse_triangle(lower[:half, :half]), _inverse_triangle(lower[half:, half:])
        lower[half:, :half] = -second @ (lower[half:, :half] @ first)
    return lower
