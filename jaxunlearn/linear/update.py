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
from jaxunlearn.core.models.model import Model, is_edited
from jaxunlearn.linear.certify import spend
from jaxunlearn.linear.design import Design
from jaxunlearn.linear.inverse import one_blas_thread
from jaxunlearn.linear.labels import Classes
from jaxunlearn.linear.model import LinearModel
from jaxunlearn.linear.objective import Objective

_HOST_ROWS = 256


def check(method: object, model: Model, change: Change, *, learns_classes: bool = False) -> None:
    name = f"ju.linear.{type(method).__name__}"
    if not isinstance(model, LinearModel):
        raise UnsupportedError(f"{name} serves only linear models. Use {model.alternatives(change)}.")
    model.targets(change.forget)
    if model.certificate is not None and is_edited(model):
        raise UnsupportedError(
            "The certified model's weights were changed after its last request, which voids the certificate. Go on "
            "from the model as it was, or fit a new one."
        )
    if model.certificate is not None and change.before.partial:
        raise UnsupportedError(
            "A certified model needs all its training rows to measure the gradient residual, but the data is partial."
        )
    if model._classes is None:
        if change.classes:
            raise UnsupportedError("A regression model has no classes. Name the rows with ju.Request.rows.")
        return
    labels = model._classes.after(change).labels
    if labels != model._classes.labels and model.certificate is not None:
        raise UnsupportedError("A certificate does not cover a change of the classes. Use ju.Retrain(trainer).")
    if (new := sorted(set(labels) - set(model._classes.labels))) and not learns_classes:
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
        objective = self.start._objective(self.change.after, self._design.attach(self.change.after))
        return dataclasses.replace(objective, tilt=self._tilt)

    def gradient_change(self) -> tuple[np.ndarray, np.ndarray, Objective]:
        """θ with revoked columns settled, G = Σ∇loss(replacement) − Σ∇loss(forget), and an objective with no rows."""
        model, theta = self.model, self.model._theta
        gradient = np.zeros(theta.shape)
        for rows, sign in ((self.change.replacement, 1), (self.change.forget, -1)):
            if len(rows) > len(self.change.before) / 10 and not rows.partial:
                # A pass over the rows already on the device is quicker than sending this many.
                parts, _ = self._design.parts(rows, model._encode, len(theta))
                gradient += sign * model._objective_on(parts, rows.revoked).loss(theta)[1]
            elif len(rows):
                gradient += sign * _gradient_on_host(model, rows)
        empty = dataclasses.replace(model._objective_on([], self.change.after.revoked), tilt=self._tilt)
        return empty.settle(theta), gradient * empty.live, empty

    def carried(self, model: LinearModel) -> LinearModel:
        """`model`, which has the classes from before the request, with those after it."""
        old, new = model._classes, self._classes
        if old is None or new is None or new.labels == old.labels:
            return model.replace(_classes=new)
        if not set(new.labels) <= set(old.labels):
            return model._with_theta(np.zeros((new.outputs, model._theta.shape[1])), _classes=new, _inverse=None)
        softmax = model.loss_name == "logistic"
        mixing = old.mixing(new, softmax=softmax)
        if softmax and new.outputs > 1:
            # A shift common to all outputs changes no prediction, and is zero at the optimum.
            theta = mixing @ model._theta - (mixing @ model._theta).mean(axis=0)
        else:
            theta = mixing @ model._theta
        return model._with_theta(theta, _classes=new, _inverse=model._inverse and model._inverse.mixed(mixing))

    def outcome(
        self,
        model: LinearModel,
        guarantee: Guarantee = EMPIRICAL,
        status: Status = "unchecked",
        **diagnostics: Any,
    ) -> Outcome:
        """The result, with a certified model's residual measured and paid for."""
        if not np.isfinite(model._theta).all():
            raise SolverError("The update overflowed. Use a smaller rate, or ju.linear.Newton().")
        if model.certificate is None:
            return Outcome(model, guarantee=guarantee, status=status, diagnostics=diagnostics)
        residual = float(np.linalg.norm(self.objective(model._theta)[1]))
        certificate = spend(model.certificate, residual)
        diagnostics["residual"] = residual
        return Outcome(
            model.replace(certificate=certificate), guarantee=certificate, status="ok", diagnostics=diagnostics
        )

    @cached_property
    def _classes(self) -> Classes | None:
        return self.model._classes and self.model._classes.after(self.change)

    @cached_property
    def _design(self) -> Design:
        return Design.of(self.change.before, len(self.model._theta), inherit=True)

    @cached_property
    def _tilt(self) -> np.ndarray | float:
        if self.model.certificate is None:
            return 0.0
        return -self.model._objective(self.change.before, self._design)(self.model._theta)[1]


def _gradient_on_host(model: LinearModel, rows: Dataset) -> np.ndarray:
    """Of their summed loss. For a few rows, laying them out for the device takes longer than the products."""
    empty, targets = model._objective_on([], rows.revoked), model._encode(rows.y)
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    coef, gradient = np.atleast_2d(model.coef), np.zeros(model._theta.shape)
    with one_blas_thread(), np.errstate(all="ignore"):
        for span, batch in rows.chunks(_HOST_ROWS):
            x = batch.astype(np.float64, copy=False)
            slope = empty.form.terms(x @ coef.T + model.intercept, targets[span]).slope
            slopes = np.where(weights[span, None] != 0, weights[span, None] * slope, 0)
            gradient[:, : coef.shape[1]] += (x.T @ slopes).T
            gradient[:, coef.shape[1] :] += slopes.sum(axis=0)[:, None]
    return empty.unshifted(gradient) * empty.live
