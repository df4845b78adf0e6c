"""What the linear methods share: the checks before an update, the objectives during it, the bookkeeping after."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import SolverError, UnsupportedError, listed
from jaxunlearn.core.guarantee import EMPIRICAL, Guarantee
from jaxunlearn.core.history import Status
from jaxunlearn.core.method import Outcome
from jaxunlearn.core.models.model import Model
from jaxunlearn.curvature.convex.labels import Classes
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.rows.design import Design
from jaxunlearn.curvature.convex.threads import one_blas_thread
from jaxunlearn.linear.certify import spend
from jaxunlearn.linear.model import (
    LinearModel,
    class_factors,
    design_of,
    is_balanced,
    objective_of,
    objective_on,
    theta_of,
    total_weight,
    weighed_rows,
    with_theta,
)

_HOST_ROWS = 256


def check(method: object, model: Model, change: Change, *, learns_classes: bool = False) -> None:
    name = f"ju.linear.{type(method).__name__}"
    if not isinstance(model, LinearModel):
        raise UnsupportedError(f"{name} serves only linear models. Use {model.alternatives(change)}.")
    model.targets(change.forget)
    if model.issued is not None and model.certificate is None:
        raise UnsupportedError(
            "The certified model's weights were changed after its last request, which voids the certificate. Go on "
            "from the model as it was, or fit a new one."
        )
    if model.issued is not None and change.before.partial:
        raise UnsupportedError(
            "A certified model needs all its training rows to measure the gradient residual, but the data is partial."
        )
    if is_balanced(model) and change.before.partial:
        raise UnsupportedError(
            'With class_weight="balanced" a request moves the weight of every row, but the data is partial. Pass all '
            "the training rows."
        )
    if model.labels is None:
        if not change.columns and len(change.replacement):
            model.targets(change.replacement)
        if change.classes:
            raise UnsupportedError("A regression model has no classes. Name the rows with ju.Request.rows.")
        return
    labels = Classes(model.labels, model.counts).after(change).labels
    if labels != model.labels and model.issued is not None:
        raise UnsupportedError("A certificate does not cover a change of the classes. Use ju.Retrain(trainer).")
    if (new := sorted(set(labels) - set(model.labels))) and not learns_classes:
        raise UnsupportedError(f"{name} cannot add the new classes {listed(new)}. Use ju.linear.Newton().")


@dataclasses.dataclass(frozen=True)
class Update:
    """One request on one model. Everything is computed on demand, so a method pays only for what it uses."""

    model: LinearModel
    change: Change

    @cached_property
    def start(self) -> LinearModel:
        """The model with the classes that remain."""
        return self.carried(self.model)

    @cached_property
    def objective(self) -> Objective:
        """The objective that a retrain would minimise, in the outputs of `start`."""
        after = self.change.after
        design = design_of(self.start, after, inherit=False) if self.refits else self._design.attach(after)
        return dataclasses.replace(objective_of(self.start, after, design), noise=self._noise)

    @property
    def refits(self) -> bool:
        """Whether so few rows are left as they were that their layout and curvature are better made anew."""
        # A revoked column is masked where it lies, so it changes no row's layout.
        change = self.change
        unmoved = len(change.after) - len(change.added) if change.columns else len(change.retain)
        return 2 * unmoved < max(len(change.before), len(change.after))

    def gradient_change(self) -> tuple[np.ndarray, np.ndarray, Objective]:
        """θ with revoked columns settled, G = Σ∇loss(replacement) − Σ∇loss(forget), and an objective with no rows."""
        model, theta = self.model, theta_of(self.model)
        gradient, change = np.zeros(theta.shape), self.change
        came, went = (change.after, change.before) if is_balanced(model) else (change.replacement, change.forget)
        for rows, sign in ((came, 1), (went, -1)):
            if len(rows) > len(self.change.before) / 10 and not rows.partial:
                # A pass over the rows already on the device is quicker than sending this many.
                gradient += sign * objective_of(model, rows, self._design).loss(theta)[1]
            elif len(rows):
                gradient += sign * _gradient_on_host(model, rows)
        if model.mean_loss:  # each row brings its share of the penalty
            gradient += objective_on(model, [], (), total_weight(came) - total_weight(went)).pull(theta)
        empty = objective_on(model, [], change.after.revoked, total_weight(change.after))
        empty = dataclasses.replace(empty, noise=self._noise)
        return empty.settle(theta), gradient * empty.live, empty

    def carried(self, model: LinearModel) -> LinearModel:
        """`model`, which has the classes from before the request, with those after it."""
        if model.labels is None:
            return model
        old, new = model.labels, Classes(model.labels, model.counts).after(self.change)
        if new.labels == old:
            return model.replace(counts=new.counts)
        if not set(new.labels) <= set(old):
            return with_theta(model, np.zeros((new.outputs, theta_of(model).shape[1])), inverse=None, **new._asdict())
        softmax = model.loss_name == "logistic"
        mixing = new.mixing(old, softmax=softmax)
        theta = mixing @ theta_of(model)
        if softmax and new.outputs > 1:
            # A shift common to all outputs changes no prediction, and is zero at the optimum.
            theta = theta - theta.mean(axis=0)
        return with_theta(model, theta, inverse=model.inverse and model.inverse.mixed(mixing), **new._asdict())

    def outcome(
        self,
        model: LinearModel,
        guarantee: Guarantee = EMPIRICAL,
        status: Status = "unchecked",
        **diagnostics: Any,
    ) -> Outcome:
        """The result, with a certified model's residual measured and paid for."""
        if not np.isfinite(theta_of(model)).all():
            raise SolverError("The update overflowed. Use a smaller rate, or ju.linear.Newton().")
        if model.issued is None:
            return Outcome(model, guarantee=guarantee, status=status, diagnostics=diagnostics)
        residual = float(np.linalg.norm(self.objective(theta_of(model))[1]))
        certificate = spend(model.issued, residual)
        diagnostics["residual"] = residual
        return Outcome(model.replace(issued=certificate), guarantee=certificate, status="ok", diagnostics=diagnostics)

    @cached_property
    def _design(self) -> Design:
        return design_of(self.model, self.change.before)

    @cached_property
    def _noise(self) -> np.ndarray | float:
        if self.model.issued is None:
            return 0.0
        return -objective_of(self.model, self.change.before, self._design)(theta_of(self.model))[1]


def _gradient_on_host(model: LinearModel, rows: Dataset) -> np.ndarray:
    """Of their summed loss. For a few rows, laying them out for the device takes longer than the products."""
    empty, targets = objective_on(model, [], rows.revoked), model.targets(rows)
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    factors = class_factors(model, rows)
    targets, weights = weighed_rows(model, targets, weights, None if factors is None else factors[targets])
    coef, gradient = np.atleast_2d(model.coef), np.zeros(theta_of(model).shape)
    with one_blas_thread(), np.errstate(all="ignore"):
        for span, batch in rows.chunks(_HOST_ROWS):
            x = batch.astype(np.float64, copy=False)
            slope = empty.form.terms(x @ coef.T + model.intercept, targets[span]).slope
            slopes = np.where(weights[span, None] != 0, weights[span, None] * slope, 0)
            gradient[:, : coef.shape[1]] += (x.T @ slopes).T
            gradient[:, coef.shape[1] :] += slopes.sum(axis=0)[:, None]
    return empty.unshifted(gradient) * empty.live
