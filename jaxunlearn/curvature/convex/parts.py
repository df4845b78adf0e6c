"""What the solver asks of a share of the rows, wherever they are held. Nothing that it imports loads JAX.

θ has one row an output: the coefficients, then the intercept if there is one. Each sum is added to a running total, so
that a pass over many parts never waits for a device.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy

from jaxunlearn.core.spans import spans
from jaxunlearn.curvature.convex.losses import LossTerms, signs_of, softmax

# While no output moves by more than this, a smooth loss keeps its curvature to within a few thousandths.
REACH = 1e-3
# A column in more than this share of the rows is multiplied more quickly as a dense one, in blocks of so many values.
_COMMON_SHARE, _BLOCK_VALUES = 1 / 16, 1 << 20


class Form(NamedTuple):
    terms: LossTerms
    intercept: bool

    @property
    def coupled(self) -> bool:
        """Whether the outputs share one Hessian, rather than each having its own."""
        return self.terms is softmax


class Survey(NamedTuple):
    """What it takes to tell how close some weights are to the optimum.

    Attributes:
        magnitude: The gradient with every term taken in absolute value, and with what rounding the outputs would add.
            Times the machine's epsilon, it is the rounding error of the gradient.
        trace: At least that of the coefficients' Hessian. Like `pairs`, it is summed only if there is an intercept.
        pairs: The curvature of each intercept or, for the softmax, Σ p pᵀ.
        reach: How far the outputs can move before the curvature changes: for the hinge, to the nearest kink.
    """

    magnitude: Any
    trace: Any
    pairs: Any
    reach: Any = REACH

    @classmethod
    def empty(cls, form: Form, shape: tuple[int, ...]) -> "Survey":
        return cls(np.zeros(shape), np.zeros(()), np.zeros(shape[:1] * (1 + form.coupled)), np.array(REACH))


class Part(Protocol):
    """Rows with their targets and weights. Padding and forgotten rows have weight zero."""

    @property
    def targets(self) -> Any: ...

    @property
    def weights(self) -> Any: ...

    @property
    def entries(self) -> int:
        """The values that are stored, if the rows are held as a sparse matrix; otherwise 0."""

    def operations(self, outputs: int) -> tuple[float, float]:
        """What a pass costs, and what one Gram matrix does. The unit is what a pass spends on one dense entry."""

    def rows(self, positions: np.ndarray, intercept: bool) -> Any:
        """In float64 on the host, dense or sparse, with a column for each of θ's."""

    def placed(self, values: np.ndarray) -> Any:
        """Where the rows are."""

    def inverted(self, hessians: np.ndarray) -> tuple[Any, Any]:
        """The inverses, where the rows are, and a bound on their condition number that is NaN if one does not exist."""

    def curvature(self, form: Form, theta: Any) -> Any:
        """Of each row's loss, unweighted."""

    def product(self, form: Form, curvature: Any, dtype: Any) -> Callable[[Any, Any], Any]:
        """A function of a vector and a total, which adds the Hessian times that vector. It may round to `dtype`."""

    def add_gradient(self, form: Form, theta: Any, total: Any) -> Any:
        """`total` is the flattened gradient followed by the value."""

    def add_diagonal(self, form: Form, curvature: Any, total: Any) -> Any: ...

    def add_survey(self, form: Form, theta: Any, total: Survey) -> Survey: ...

    def add_hessian(self, form: Form, curvature: Any, total: Any) -> Any:
        """`total` has one square matrix an output, or a single one over all of θ if they are coupled. It is used up."""


def error_sizes(form: Form, slope: Any, curvature: Any, size: Any) -> tuple[Any, Any]:
    """Each row's unweighted factor in `Survey.magnitude`, and at least the curvature of each of its outputs.

    `size` is the outputs with every term taken in absolute value.
    """
    xp, own = slope.__array_namespace__(), curvature
    if form.coupled:  # p (1 − p) is at most either
        own, size = xp.minimum(curvature, xp.abs(slope)), size.max(1, keepdims=True)
    return xp.abs(slope) + own * size, own


def kink_gaps(z: Any, targets: Any, size: Any) -> Any:
    """How far each output is from the hinge's kink, at the least."""
    return abs(1 - signs_of(z, targets) * z) - 4 * np.finfo(z.dtype).eps * size


def add_grams(form: Form, gram: Callable[[np.ndarray], np.ndarray], curvature: np.ndarray, total: np.ndarray) -> Any:
    """`Part.add_hessian` in place, from a function that gives Σ factor · weight · x xᵀ."""
    outputs = curvature.shape[1]
    for first in range(outputs):
        if not form.coupled:
            total[first] += gram(curvature[:, first])
            continue
        pairs = total.reshape(outputs, total.shape[1] // outputs, outputs, -1)
        for second in range(first + 1):
            matrix = gram(curvature[:, first] * ((first == second) - curvature[:, second]))
            pairs[first, :, second] += matrix
            if first != second:
                pairs[second, :, first] += matrix
    return total


def sparse_gram(x: Any, weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """What `add_grams` needs, for a CSR matrix. Factors past its last row are padding."""
    rows = x.shape[0]
    is_common = np.bincount(x.indices, minlength=x.shape[1]) > _COMMON_SHARE * rows
    common, rare = x[:, np.flatnonzero(is_common)], x[:, np.flatnonzero(~is_common)]
    transposed, order = rare.T.tocsr(), np.argsort(np.argsort(~is_common, kind="stable"))

    def gram(factors: np.ndarray) -> np.ndarray:
        factors = weights[:rows] * factors[:rows]
        corner, edge = np.zeros((common.shape[1],) * 2), np.zeros((rare.shape[1], common.shape[1]))
        for span in spans(rows, max(1, _BLOCK_VALUES // max(common.shape[1], 1))):
            block = common[span].toarray()
            weighted = block * factors[span, None]
            corner += block.T @ weighted
            edge += rare[span].T @ weighted
        rest = (transposed @ (scipy.sparse.diags_array(factors) @ rare)).toarray()
        return np.block([[corner, edge.T], [edge, rest]]).take(order, axis=0).take(order, axis=1)

    return gram
