"""A part of the rows that JAX holds, and the scope in which to compute with it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np
import scipy.sparse

from jaxunlearn.curvature.convex.parts import Form, Survey, add_grams, sparse_gram
from jaxunlearn.curvature.convex.rows import kernels
from jaxunlearn.curvature.convex.rows.blocks import Block, DenseColumns

P = ParamSpec("P")
R = TypeVar("R")


def in_float64(function: Callable[P, R]) -> Callable[P, R]:
    """Run in a float64 scope, which leaves the caller's JAX settings alone. A TPU has none, so the host serves."""

    @functools.wraps(function)
    def scoped(*args: P.args, **kwargs: P.kwargs) -> R:
        host = jax.local_devices(backend="cpu")[0] if jax.default_backend() == "tpu" else None
        with jax.enable_x64(True), jax.default_device(host or jax.default_device.value):
            return function(*args, **kwargs)

    return scoped


class DevicePart(NamedTuple):
    """A `parts.Part`."""

    block: Block
    targets: Any
    weights: Any
    host: Any

    @property
    def entries(self) -> int:
        return 0 if self.host is None else int(self.host.nnz)

    def operations(self, outputs: int) -> tuple[float, float]:
        rows = len(self.weights)
        if self.host is not None:
            return self.host.nnz * outputs, 5 * self.host.nnz**2 / rows
        # A dense matrix product does a dozen operations in the time of one entry.
        width = np.size(self.block[0]) // rows + 1
        return rows * width * (1 + outputs / 8), rows * width**2 / 12

    def rows(self, positions: np.ndarray, intercept: bool) -> Any:
        ones = np.ones((len(positions), int(intercept)))
        if self.host is None:
            x = np.asarray(self.block[0])
            x = (x.T if isinstance(self.block, DenseColumns) else x)[positions]
            return np.hstack([x, ones]) if intercept else x
        x = scipy.sparse.csr_array(self.host[positions], dtype=np.float64)
        # Blocks that are all CSR are joined without a detour through COO.
        return scipy.sparse.hstack([x, scipy.sparse.csr_array(ones)], "csr") if intercept else x

    def placed(self, values: np.ndarray) -> Any:
        return jax.device_put(values)

    def inverted(self, hessians: np.ndarray) -> tuple[Any, Any]:
        return kernels.invert(hessians)

    def curvature(self, form: Form, theta: Any) -> Any:
        return kernels.terms(form, self.block, self.targets, self.weights, theta).curvature

    def product(self, form: Form, curvature: Any, dtype: Any) -> Callable[[Any, Any], Any]:
        operands = self.block, curvature, self.weights
        if dtype != np.float64:
            operands = kernels.narrowed(dtype, operands)
        return functools.partial(kernels.add_product, form, *operands)

    def add_gradient(self, form: Form, theta: Any, total: Any) -> Any:
        return kernels.add_gradient(form, self.block, self.targets, self.weights, theta, total)

    def add_diagonal(self, form: Form, curvature: Any, total: Any) -> Any:
        return kernels.add_diagonal(form, self.block, curvature, self.weights, total)

    def add_survey(self, form: Form, theta: Any, total: Survey) -> Survey:
        return kernels.add_survey(form, self.block, self.targets, self.weights, theta, total)

    def add_hessian(self, form: Form, curvature: Any, total: Any) -> Any:
        if self.host is None:
            return kernels.add_hessian(form, self.block, curvature, self.weights, total)
        # On the host, since XLA has no product of two sparse matrices.
        gram = sparse_gram(self.rows(np.arange(self.host.shape[0]), form.intercept), np.asarray(self.weights))
        return add_grams(form, gram, np.asarray(curvature), total)
