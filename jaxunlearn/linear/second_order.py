"""Warnecke et al. (2023), the second-order update."""

import dataclasses
from typing import Literal

import numpy as np

from jaxunlearn.core.errors import SolverError, UnsupportedError, require_choice
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.model import Model
from jaxunlearn.core.request import Change
from jaxunlearn.linear import update
from jaxunlearn.linear.inverse import MAX_BYTES, Inverse, hessian_bytes
from jaxunlearn.linear.model import LinearModel
from jaxunlearn.linear.objective import in_float64
from jaxunlearn.linear.solver import PROMISED, ConjugateGradient


@dataclasses.dataclass(frozen=True)
class SecondOrder:
    """θ − H⁻¹G: one step, with no step size. Revoked columns go straight to their optimum.

    Attributes:
        hessian: "corrected" builds H on the data after the request. That is a true Newton step, and exact for ridge.
            "stored" uses the model's cached inverse, and needs only the affected rows.
    """

    hessian: Literal["corrected", "stored"] = "corrected"

    def __post_init__(self) -> None:
        require_choice("hessian", self.hessian, ("corrected", "stored"))

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"all_rows"} if self.hessian == "corrected" else ())

    def check(self, model: Model, change: Change) -> None:
        update.check(self, model, change)
        if self.hessian == "stored" and isinstance(model, LinearModel) and model._inverse is None:
            raise UnsupportedError(
                "The model has no stored inverse Hessian: one is not saved after a request, nor built if it is over "
                "1 GiB. Build it with ju.linear.refresh(model, data), or use ju.linear.Newton() or FirstOrder(rate)."
            )

    @in_float64
    def apply(self, model: LinearModel, change: Change, context: Context) -> Outcome:
        work = update.Update(model, change)
        return _stored(work) if self.hessian == "stored" else _corrected(work)


def _stored(work: update.Update) -> Outcome:
    assert work.model._inverse is not None
    theta, gradient_change, objective = work.gradient_change()
    inverse = work.model._inverse.restricted(objective.live)
    # Rounding the inverse to float32 costs far less accuracy than its staleness does.
    theta = theta - inverse(gradient_change, roughly=True)
    return work.outcome(work.carried(work.model._with_theta(theta, _inverse=inverse)))


def _corrected(work: update.Update) -> Outcome:
    objective = work.objective
    theta = objective.settle(work.start._theta)
    inverse = Inverse.at(objective, theta) if hessian_bytes(objective, theta) <= MAX_BYTES else None
    solve = inverse or ConjugateGradient(objective, theta, rtol=1e-10)
    # The whole gradient is G plus whatever training and earlier updates left, so the step mends that too.
    theta = theta - solve(objective(theta)[1])
    if isinstance(solve, ConjugateGradient) and not solve.converged:
        raise SolverError("Conjugate gradients did not converge. Standardise the features, or use ju.linear.Newton().")
    model = work.start._with_theta(theta, _inverse=inverse)
    if model.loss_name == "squared":
        # Exact in theory; a second step measures what rounding left.
        remainder = np.linalg.norm(solve(objective(theta)[1]))
        if remainder <= PROMISED / 10 * np.linalg.norm(theta):
            return work.outcome(model, Guarantee("exact", tolerance=PROMISED), "ok")
    return work.outcome(model)
