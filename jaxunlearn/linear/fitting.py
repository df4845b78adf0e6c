"""Training from scratch, and building the cache."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from jaxunlearn.core.data import batches, raw
from jaxunlearn.core.data.dataset import Dataset, require_dataset, revoking, sample_of
from jaxunlearn.core.errors import InputError, SolverError, UnsupportedError, require_choice, require_number
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.core.history import stamped
from jaxunlearn.core.models.model import aligned_rows
from jaxunlearn.core.resolving import training_rows
from jaxunlearn.curvature.convex import losses
from jaxunlearn.curvature.convex.labels import Classes
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.preconditioners.inverse import MAX_BYTES, SINGULAR, Inverse, hessian_bytes
from jaxunlearn.curvature.convex.rows.device import in_float64
from jaxunlearn.curvature.convex.solver import PROMISED, Minimum, cached
from jaxunlearn.curvature.convex.span import Span
from jaxunlearn.curvature.convex.unpenalised import minimise_any
from jaxunlearn.linear.certify import Certify, draw_noise, spend
from jaxunlearn.linear.class_weights import ClassWeights
from jaxunlearn.linear.model import (
    DEPENDENT,
    LinearModel,
    design_of,
    fresh_inverse,
    hessian_key,
    linear_model,
    objective_of,
    require_in_range,
    theta_of,
    with_theta,
)


@in_float64
def fit(
    data: Dataset,
    *,
    loss: str = "logistic",
    l2: float = 1.0,
    intercept: bool = True,
    penalize_intercept: bool = False,
    class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
    certify: Certify | None = None,
    cache: bool = True,
) -> LinearModel:
    """Minimise  Σ weight · loss + (l2 / 2) ‖coef‖²  to rounding error.

    Args:
        loss: For classes, "logistic" (binary or multinomial), "squared_hinge" (one-vs-rest SVM) or "squared_signs"
            (a ridge classifier). For numbers, "squared" (ridge), or "poisson" or "gamma" with the log link.
        l2: scikit-learn's 1 / C, or its alpha. As there, "poisson" and "gamma" multiply it by the rows' total weight.
            With 0, of the weights that tie it gives those with the least coefficients.
        intercept: Whether to fit one.
        penalize_intercept: Penalise the intercept like a coefficient, as liblinear does.
        class_weight: A weight for each label, or "balanced", which follows the rows that remain. It is applied as by
            scikit-learn's estimator for this loss.
        certify: Perturb the objective, so that removals can be certified.
        cache: Keep the inverse Hessian, which makes requests fast, if it takes at most 1 GiB and is not singular.
    """
    require_choice("loss", loss, losses.NAMES)
    require_number("l2", l2, zero=loss != "squared_hinge")
    for name, flag in (("intercept", intercept), ("penalize_intercept", penalize_intercept), ("cache", cache)):
        require_choice(name, flag, (True, False))
    intercept_l2 = (float(l2) if penalize_intercept else 0.0) if intercept else None
    weights = ClassWeights.of(class_weight, "rows" if loss == "squared_signs" else "weights")
    model = untrained(data, loss, float(l2), intercept_l2, weights, loss in losses.LOG_LINK)
    if weights is not None and model.labels is not None:
        weights.require_known(model.labels)
    objective = objective_of(model, data, design_of(model, data, inherit=False))
    if certify is not None:
        _check_certifiable(certify, loss, l2, intercept_l2)
        objective = dataclasses.replace(objective, noise=draw_noise(certify, theta_of(model).shape))

    model = _at_minimum(model, minimise_any(objective, plain_start(model, data)))
    if certify is not None:
        whole = Guarantee("certified", epsilon=certify.epsilon, delta=certify.delta, budget_left=certify.budget)
        residual = float(np.linalg.norm(objective(theta_of(model))[1]))
        model = stamped(model.replace(issued=spend(whole, residual)))
    return with_cache(model, objective) if cache else model


def _at_minimum(model: LinearModel, minimum: Minimum) -> LinearModel:
    if minimum.guarantee(PROMISED) is None:
        raise SolverError(
            f"After {minimum.work.steps} steps the weights cannot be shown to be within {PROMISED:g} of the optimum: "
            "the problem is too badly conditioned. Standardise the features, or raise l2."
        )
    return with_theta(model, minimum.theta)


@in_float64
def refresh(model: LinearModel, data: Dataset, *, max_bytes: int = MAX_BYTES) -> LinearModel:
    """The same model with its inverse Hessian rebuilt from `data`, its current training rows.

    The new inverse holds nothing of forgotten rows, so `ju.save` stores it.
    """
    require_number("max_bytes", max_bytes)
    _require_linear(model)
    _require_complete(data)
    data = training_rows(model, data)
    objective = objective_of(model, data, design_of(model, data))
    if (size := hessian_bytes(objective, theta_of(model))) > max_bytes:
        raise UnsupportedError(
            f"The inverse Hessian would take {size:,} bytes, over the limit of {max_bytes:,}. Raise max_bytes, or use "
            "ju.linear.Newton(), which needs none."
        )
    if fresh_inverse(refreshed := with_cache(model, objective, max_bytes)) is None:
        raise SolverError(SINGULAR if model.l2 else DEPENDENT)
    return refreshed


@in_float64
def gradient_residual(model: LinearModel, data: Dataset) -> float:
    """The norm of the training objective's gradient on `data`: zero for a model retrained on it.

    `data` need not be the model's own training rows. For a certified model the secret noise is part of the result.
    """
    _require_linear(model)
    require_dataset("data", data)
    if not len(data):
        raise InputError("The data has no rows.")
    data = aligned_rows(model, data)
    if (model.targets(data) < 0).any() and model.classes is not None:
        return float("inf")
    data = revoking(data, model.revoked)
    return float(np.linalg.norm(objective_of(model, data, design_of(model, data))(theta_of(model))[1]))


def untrained(
    data: Dataset,
    loss: str,
    l2: float,
    intercept_l2: float | None,
    class_weight: ClassWeights | None = None,
    mean_loss: bool = False,
) -> LinearModel:
    """A model of zeros, shaped for `data` and recorded as trained on it."""
    _require_complete(data)
    raw.require_numbers(sample_of(data))
    shape = batches.row_shape(sample_of(data))
    if batches.is_several(sample_of(data)) or len(shape) != 1 or not shape[0]:
        raise InputError(f"A linear model needs x of shape (rows, features), but a row has shape {shape}.")
    outputs: tuple[int, ...]
    if loss not in losses.REGRESSIONS:
        classes = Classes.of(data)
        fields, outputs = classes._asdict(), (classes.outputs,)
    elif not isinstance(data.y, np.ndarray) or data.y.dtype.kind == "U" or data.y.ndim > 2 or not data.y.size:
        raise InputError("Regression needs numeric targets: pass y of shape (rows,) or (rows, targets) to ju.Dataset.")
    elif class_weight is not None:
        raise InputError(f"A {loss!r} regression has no classes. Leave class_weight out, or give the Dataset weights.")
    elif loss in losses.LOG_LINK and data.y.shape[1:] not in ((), (1,)):
        raise InputError(f"A {loss} regression takes one target a row, but y has shape {data.y.shape}.")
    else:
        require_in_range(loss, data)
        fields, outputs = {}, () if loss in losses.LOG_LINK else data.y.shape[1:]
    fields |= {"class_weight": class_weight, "mean_loss": mean_loss}
    coef, intercept = np.zeros(outputs + shape), np.zeros(outputs)
    return linear_model(coef, intercept, loss, l2=l2, intercept_l2=intercept_l2, **fields).trained_on(data)


def plain_start(model: LinearModel, data: Dataset) -> np.ndarray:
    """Zeros, but for the log of the targets' mean as the intercept of a log link."""
    theta = np.zeros(theta_of(model).shape)
    if model.loss_name in losses.LOG_LINK and model.intercept_l2 == 0:
        if not (mean := np.average(data.y.ravel().astype(np.float64), weights=data.weights)) > 0:
            raise InputError("Every target would be 0, so a poisson regression's intercept has no optimum.")
        theta[:, -1] = np.log(mean)
    return theta


def with_cache(model: LinearModel, objective: Objective, max_bytes: int = MAX_BYTES) -> LinearModel:
    """With its inverse Hessian; or, if that is too large, with a softmax's blocks or the head of sparse rows."""
    if hessian_bytes(objective, theta_of(model)) > max_bytes:
        return model.replace(inverse=cached(objective, theta_of(model)))
    if not model.l2 and not np.array_equal((span := Span.of(objective)).live, objective.live):
        # That of the independent columns steers `Newton`, but is never fresh.
        narrow = dataclasses.replace(objective, live=span.live)
        return model.replace(inverse=Inverse.at(narrow, span.onto_live(theta_of(model))))
    inverse = Inverse.at(objective, theta_of(model))
    return model.replace(inverse=inverse and dataclasses.replace(inverse, built_from=hessian_key(model)))


def _require_linear(model: LinearModel) -> None:
    if not isinstance(model, LinearModel):
        raise InputError(f"model must come from ju.linear.fit or from_sklearn, not be a {type(model).__name__}.")


def _require_complete(data: Dataset) -> None:
    require_dataset("data", data)
    if data.partial:
        raise InputError("This needs all the training rows, but the data is marked partial.")
    if not len(data) or (data.weights is not None and not data.weights.any()):
        raise InputError("The data has no rows to train on.")


def _check_certifiable(certify: Certify, loss: str, l2: float, intercept_l2: float | None) -> None:
    if not isinstance(certify, Certify):
        raise InputError(f"certify must be ju.linear.Certify(epsilon, delta, budget=...), not {certify!r}.")
    if loss == "squared_hinge":
        raise InputError('Certified removal needs a smooth loss, which "squared_hinge" is not. Use "logistic".')
    if not l2:
        raise InputError("Certified removal needs a strongly convex objective. Pass an l2 above 0.")
    if intercept_l2 == 0:
        raise InputError(
            "Certified removal needs a strongly convex objective, which a free intercept breaks. "
            "Pass intercept=False or penalize_intercept=True."
        )
