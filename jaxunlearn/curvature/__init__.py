"""Curvature kernels: pure functions over pytrees, usable inside the caller's `jit` and `vmap`."""

from jaxunlearn.curvature.dense import dense_hessian, influence_step, inverse_hessian
from jaxunlearn.curvature.products import gauss_newton_product, hvp
from jaxunlearn.curvature.solution import Solution
from jaxunlearn.curvature.solvers import cg, lissa

__all__ = [
    "Solution",
    "cg",
    "dense_hessian",
    "gauss_newton_product",
    "hvp",
    "influence_step",
    "inverse_hessian",
    "lissa",
]
