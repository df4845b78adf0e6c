"""Warnecke et al. (2023), the second-order update."""

import dataclasses
from typing import Literal

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import SolverError, UnsupportedError, require_choice
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.models.model import Model
from jaxunlearn.curvature.convex.losses import QUADRATIC
from jaxunlearn.curvature.convex.preconditioners.inverse import MAX_BYTES, SINGULAR, Inverse, hessian_bytes
from jaxunlearn.curvature.convex.rows.device import in_float64
from jaxunlearn.curvature.convex.solver import PROMISED
from jaxunlearn.curvature.convex.span import Span
from jaxunlearn.curvature.convex.steps.conjugate import ConjugateGradient
from jaxunlearn.curvature.convex.unpenalised import minimise_any
from jaxunlearn.linear import update
from jaxunlearn.linear.model import DEPENDENT, LinearModel, objective_on, theta_of, with_theta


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
        assert isinstance(model, LinearModel)
        if self.hessian == "stored" and (model.inverse is None or model.inverse.blocks_at is not None):
            raise UnsupportedError(
                "The model has no stored inverse Hessian: one is not saved after a request, nor built if it is "
                "singular or over 1 GiB. Build it with ju.linear.refresh(model, data), or use ju.linear.Newton()."
            )
        stored = model.inverse if self.hessian == "stored" else None
        if stored is not None and (objective_on(model, [], model.revoked).live & ~stored.built_live).any():
            raise UnsupportedError(DEPENDENT)

    @in_float64
    def apply(self, model: LinearModel, change: Change, context: Context) -> Outcome:
        work = update.Update(model, change)
        return _stored(work) if self.hessian == "stored" else _corrected(work)


def _stored(work: update.Update) -> Outcome:
    assert work.model.inverse is not None
    theta, gradient_change, objective = work.gradient_change()
    inverse = work.model.inverse.restricted(objective.live)
    # Rounding the inverse to float32 costs far less accuracy than its staleness does.
    theta = theta - inverse(gradient_change, roughly=True)
    return work.outcome(work.carried(with_theta(work.model, theta, inverse=inverse)))


def _corrected(work: update.Update) -> Outcome:
    objective = work.objective
    theta = objective.settle(theta_of(work.start))
    fits = hessian_bytes(objective, theta) <= MAX_BYTES
    # Without a penalty, the Hessian is that of the independent columns, which the solver finds.
    inverse = Inverse.at(objective, theta) if fits and work.model.l2 else None
    if work.model.loss_name in QUADRATIC:
        # One step is exact in theory. The solver takes it, and then mends and bounds what rounding left.
        minimum = minimise_any(objective, theta, inverse=inverse)
        model, exact = with_theta(work.start, minimum.theta, inverse=minimum.inverse), minimum.guarantee(PROMISED)
        return work.outcome(model, exact, "ok") if exact else work.outcome(model)
    if not work.model.l2:
        if not fits or (Span.of(objective).live != objective.live).any():
            raise UnsupportedError(DEPENDENT)
        inverse = Inverse.at(objective, theta)
    if fits and inverse is None:
        raise SolverError(SINGULAR)
    solve = inverse or ConjugateGradient.at(objective, theta, rtol=1e-10)
    # The whole gradient is G plus whatever training and earlier updates left, so the step mends that too.
    theta = theta - solve(objective(theta)[1] * objective.live)
    if isinstance(solve, ConjugateGradient) and not solve.converged:
        raise SolverError("Conjugate gradients did not converge. Standardise the features, or use ju.linear.Newton().")
    return work.outcome(with_theta(work.start, theta, inverse=inverse))
