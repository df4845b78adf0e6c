"""Curvature kernels: pure functions over pytrees, usable inside the caller's `jit` and `vmap`."""

from jaxunlearn.curvature.dense import dense_hessian, influence_step, inverse_hessian

__all__ = ["dense_hessian", "influence_step", "inverse_hessian"]
