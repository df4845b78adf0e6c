"""Training from scratch, and building the cache."""

import dataclasses

import numpy as np

from jaxunlearn.core import batches
from jaxunlearn.core.dataset import Dataset, require_dataset
from jaxunlearn.core.errors import InputError, SolverError, UnsupportedError, require_choice, require_number
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.core.unlearn import training_rows
from jaxunlearn.linear import losses
from jaxunlearn.linear.certify import Certify, draw_noise, spend
from jaxunlearn.linear.design import Design
from jaxunlearn.linear.inverse import MAX_BYTES, Inverse, hessian_bytes
from jaxunlearn.linear.labels import Classes
from jaxunlearn.linear.model import LinearModel
from jaxunlearn.linear.objective import Objective, in_float64
from jaxunlearn.linear.solver import PROMISED, TIGHT, Minimum, minimise


@in_float64
def fit(
    data: Dataset,
    *,
    loss: str = "logistic",
    l2: float = 1.0,
    intercept: bool = True,
    penalize_intercept: bool = False,
    certify: Certify | None = None,
    cache: bool = True,
) -> LinearModel:
    """Minimise  Σ weight · loss + (l2 / 2) ‖coef‖².

    Args:
        loss: "logistic" (binary or multinomial), "squared" (ridge) or "squared_hinge" (one-vs-rest SVM).
        l2: scikit-learn's 1 / C, or Ridge's alpha.
        intercept: Whether to fit one.
        penalize_intercept: Penalise the intercept like a coefficient, as liblinear does.
        certify: Perturb the objective, so that removals can be certified.
        cache: Keep the inverse Hessian, which makes requests fast, if it takes at most 1 GiB.
    """
    require_choice("loss", loss, losses.NAMES)
    require_number("l2", l2)
    for name, flag in (("intercept", intercept), ("penalize_intercept", penalize_intercept), ("cache", cache)):
        require_choice(name, flag, (True, False))
    intercept_l2 = (float(l2) if penalize_intercept else 0.0) if intercept else None
    model = untrained(data, loss, float(l2), intercept_l2)
    objective = model._objective(data, Design.of(data, len(model._theta), inherit=False))
    if certify is not None:
        _check_certifiable(certify, loss, intercept_l2)
        objective = dataclasses.replace(objective, tilt=draw_noise(certify, model._theta.shape))

    minimum = minimise(objective, model._theta, tolerance=PROMISED / 100 if certify is None else TIGHT)
    model = _at_minimum(model, minimum)
    if certify is not None:
        whole = Guarantee("certified", epsilon=certify.epsilon, delta=certify.delta, budget_left=certify.budget)
        model = model.replace(certificate=spend(whole, float(np.linalg.norm(objective(minimum.theta)[1]))))
    return with_cache(model, objective) if cache else model


@in_float64
def fit_tightly(data: Dataset, loss: str, l2: float, start: np.ndarray | None = None) -> LinearModel:
    """`fit`, nearly to rounding error, so that the result keeps nothing of `start`: coefficients, then intercept."""
    model = untrained(data, loss, float(l2), 0.0)
    objective = model._objective(data, Design.of(data, len(model._theta), inherit=False))
    # Weights that were fitted to an extreme value are so far off that their rounding error would outlast the solve.
    if start is not None and not objective(start)[0] < objective(model._theta)[0]:
        start = None
    theta = model._theta if start is None else start
    # Near the optimum, one Hessian leaves two or three passes to go.
    near = start is not None and hessian_bytes(objective, theta) <= MAX_BYTES
    inverse = Inverse.at(objective, theta) if near else None
    return _at_minimum(model, minimise(objective, theta, tolerance=TIGHT, inverse=inverse))


def _at_minimum(model: LinearModel, minimum: Minimum) -> LinearModel:
    if not minimum.error <= PROMISED:
        raise SolverError(
            f"Training stopped about {minimum.error:.1g} (relative) from the optimum after {minimum.steps} steps: the "
            "problem is too badly conditioned for float64. Standardise the features, or raise l2."
        )
    return model._with_theta(minimum.theta)


@in_float64
def refresh(model: LinearModel, data: Dataset, *, max_bytes: int = MAX_BYTES) -> LinearModel:
    """The same model with its inverse Hessian rebuilt from `data`, its current training rows.

    The new inverse holds nothing of forgotten rows, so `ju.save` stores it.
    """
    require_number("max_bytes", max_bytes)
    objective = _training_objective(model, data)
    if (size := hessian_bytes(objective, model._theta)) > max_bytes:
        raise UnsupportedError(
            f"The inverse Hessian would take {size:,} bytes, over the limit of {max_bytes:,}. Raise max_bytes, or use "
            "ju.linear.Newton(), which needs none."
        )
    return with_cache(model, objective, max_bytes)


@in_float64
def gradient_residual(model: LinearModel, data: Dataset) -> float:
    """The norm of the training objective's gradient on `data`: zero for a model retrained on it.

    `data` need not be the model's own training rows. For a certified model the secret noise is part of the result.
    """
    _require_linear(model)
    require_dataset("data", data)
    if not len(data):
        raise InputError("The data has no rows.")
    model._check_inputs(data._table.inputs.sample)
    if (model._targets(data) < 0).any() and model.classes is not None:
        return float("inf")
    data = data._revoking(model.revoked)
    objective = model._objective(data, Design.of(data, len(model._theta), inherit=True))
    return float(np.linalg.norm(objective(model._theta)[1]))


def untrained(data: Dataset, loss: str, l2: float, intercept_l2: float | None) -> LinearModel:
    """A model of zeros, shaped for `data` and recorded as trained on it."""
    _require_complete(data)
    shape = batches.row_shape(data._table.inputs.sample)
    if not isinstance(shape, tuple) or len(shape) != 1 or not shape[0]:
        raise InputError(f"A linear model needs x of shape (rows, features), but a row has shape {shape}.")
    if loss != "squared":
        classes = Classes.of(data)
        outputs: tuple[int, ...] = (classes.outputs,)
    elif data.y is None or data.y.dtype.kind == "U" or data.y.ndim > 2 or not data.y.size:
        raise InputError("Regression needs numeric targets: pass y of shape (rows,) or (rows, targets) to ju.Dataset.")
    else:
        classes, outputs = None, data.y.shape[1:]
    coef, intercept = np.zeros(outputs + shape), np.zeros(outputs)
    return LinearModel._of(coef, intercept, loss, l2=l2, intercept_l2=intercept_l2, _classes=classes)._trained_on(data)


def with_cache(model: LinearModel, objective: Objective, max_bytes: int = MAX_BYTES) -> LinearModel:
    if hessian_bytes(objective, model._theta) > max_bytes:
        return model
    inverse = Inverse.at(objective, model._theta)
    return model.replace(_inverse=dataclasses.replace(inverse, built_from=model._identity()))


def _training_objective(model: LinearModel, data: Dataset) -> Objective:
    _require_linear(model)
    _require_complete(data)
    data = training_rows(model, data)
    return model._objective(data, Design.of(data, len(model._theta), inherit=True))


def _require_linear(model: LinearModel) -> None:
    if not isinstance(model, LinearModel):
        raise InputError(f"model must come from ju.linear.fit or from_sklearn, not be a {type(model).__name__}.")


def _require_complete(data: Dataset) -> None:
    require_dataset("data", data)
    if data.partial:
        raise InputError("This needs all the training rows, but the data is marked partial.")
    if not len(data) or (data.weights is not None and not data.weights.any()):
        raise InputError("The data has no rows to train on.")


def _check_certifiable(certify: Certify, loss: str, intercept_l2: float | None) -> None:
    if not isinstance(certify, Certify):
        raise InputError(f"certify must be ju.linear.Certify(epsilon, delta, budget=...), not {certify!r}.")
    if loss == "squared_hinge":
        raise InputError('Certified removal needs a smooth loss, which "squared_hinge" is not. Use "logistic".')
    if intercept_l2 == 0:
        raise InputError(
            "Certified removal needs a strongly convex objective, which a free intercept breaks. "
            "Pass intercept=False or penalize_intercept=True."
        )
