"""The linear model, and its objective on given rows."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.data.schema import column_order
from jaxunlearn.core.errors import InputError, UnsupportedError, listed
from jaxunlearn.core.guarantee import EMPIRICAL, Guarantee
from jaxunlearn.core.history import History, inherited_guarantee, is_edited, stamped
from jaxunlearn.core.models.model import Model, PyTree, Source
from jaxunlearn.core.models.pytree import CACHE, PROVENANCE
from jaxunlearn.core.models.scoring import only_y, scores_on_host
from jaxunlearn.curvature.convex.labels import Labels, indices
from jaxunlearn.curvature.convex.losses import LOG_LINK, RowLoss, terms_for
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.parts import Form, Part
from jaxunlearn.curvature.convex.preconditioners.inverse import Inverse
from jaxunlearn.curvature.convex.rows.design import Design
from jaxunlearn.linear.class_weights import ClassWeights, weighed, weighed_part
from jaxunlearn.linear.estimators import Origin, Settings, unfitted

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

DEPENDENT = (
    "The model has no penalty, and some columns are combinations of the others or nearly so, so its Hessian has no "
    "inverse. Use ju.linear.Newton(), which needs none, or give the model a small penalty."
)


def _affine(params: PyTree, state: PyTree, x: Batch, key: Any, train: bool) -> tuple[Any, PyTree]:
    outputs = x @ params["coef"].T
    outputs = outputs + params["intercept"].reshape((1, -1) if outputs.ndim == 2 else ())
    return outputs[:, 0] if outputs.shape[1:] == (1,) else outputs, state


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LinearModel(Model):
    """A linear classifier or regressor, made by `fit` or `from_sklearn`.

    Attributes:
        l2: The strength of the penalty on the coefficients.
        intercept_l2: That on the intercept: 0 if it is free, None if there is none.
        class_weight: What multiplies each row's weight, according to its class.
        mean_loss: Whether the penalties are set against the mean loss, and so grow with the rows' total weight.
    """

    l2: float
    intercept_l2: float | None
    class_weight: ClassWeights | None = None
    mean_loss: bool = False
    labels: Labels | None = None
    origin: Origin = dataclasses.field(default_factory=Origin)
    # The rows of each label, so that a class's end can be told from the affected rows alone.
    counts: tuple[int, ...] | None = dataclasses.field(default=None, metadata=PROVENANCE)
    # The latest certificate, which holds only for the weights that it was issued for.
    issued: Guarantee | None = dataclasses.field(default=None, metadata=PROVENANCE)
    inverse: Inverse | None = dataclasses.field(default=None, metadata=CACHE)

    kind: ClassVar[str] = "linear"
    is_network: ClassVar[bool] = False

    def __reduce__(self) -> tuple[Any, ...]:
        # As `save` does, so that an inverse is kept for just as long as it holds no forgotten row.
        history = self.history._replace(guarantee=inherited_guarantee(self))
        return _rebuilt, (*self.export(), history)

    @property
    def coef(self) -> np.ndarray:
        """Float64, shaped as scikit-learn's `coef_`."""
        return np.asarray(self.params["coef"], np.float64)

    @property
    def intercept(self) -> Any:
        """Float64, shaped as scikit-learn's `intercept_`; zero if the model has none."""
        return np.asarray(self.params["intercept"], np.float64)[()]

    @property
    def classes(self) -> Any:
        """The sorted labels, or None for regression. A class leaves when its last row does."""
        return None if self.labels is None else np.array(self.labels)

    @property
    def certificate(self) -> Guarantee | None:
        """For a model fitted with `Certify`, its level and the budget left; None once anything else has changed it."""
        return None if inherited_guarantee(self) == EMPIRICAL else self.issued

    @property
    def loss_name(self) -> str:
        """The `loss` that it was fitted with."""
        assert isinstance(self.loss, RowLoss)
        return self.loss.name

    def probabilities(self, x: Any) -> Any:
        """One column for each of `classes`."""
        if self.loss_name != "logistic":
            raise UnsupportedError(f"A {self.loss_name!r} model gives no probabilities. Use logits or predict.")
        return super().probabilities(x)

    def predict(self, x: Any) -> Any:
        """Labels, or values for regression: for "poisson" and "gamma", the exponential of `logits`."""
        logits = self.logits(x)
        if self.labels is None:
            return logits.__array_namespace__().exp(logits) if self.loss_name in LOG_LINK else logits
        chosen = (logits > 0).astype(int) if logits.ndim == 1 else logits.argmax(axis=1)
        return logits.__array_namespace__().asarray(self.classes)[chosen]

    def to_sklearn(self) -> "BaseEstimator":
        """A fitted estimator that predicts as this model does, of the kind that was adopted or that suits the loss."""
        estimator = unfitted(settings_of(self), self.origin, self.labels)
        # The estimator cannot mask its inputs, so revoked columns get zero coefficients.
        coef = batches.zero_columns(np.atleast_2d(self.coef), self.revoked)
        names = self.origin.feature_names or self.history.schema.x
        coef = coef[:, column_order(self.history.schema.x, names, "The model") or slice(None)]
        estimator.coef_, estimator.intercept_ = coef.reshape(self.coef.shape).copy(), self.intercept.copy()
        estimator.n_features_in_ = coef.shape[1]
        if names is not None and all(isinstance(name, str) for name in names):
            estimator.feature_names_in_ = np.array(names, object)
        if self.labels is not None:
            estimator.classes_ = self.classes
        if (self.loss_name == "squared_signs" or self.origin.kind == "Ridge") and len(coef) == 1:
            estimator.coef_ = estimator.coef_.ravel()  # these two keep one output flat, even if y was a column
        return estimator

    def alternatives(self, change: Change | None) -> str:
        if change is not None and change.before.partial:
            if is_balanced(self):
                return 'ju.linear.Newton() with all the training rows, since class_weight="balanced" follows them'
            return 'ju.linear.SecondOrder("stored") or ju.linear.FirstOrder(rate), which need only the affected rows'
        return "ju.linear.Newton(), ju.linear.SecondOrder() or ju.Retrain(trainer)"

    @property
    def claims_guarantee(self) -> bool:
        return self.issued is not None or super().claims_guarantee

    def class_logits(self, outputs: Any) -> Any:
        xp = outputs.__array_namespace__()
        return xp.stack([xp.zeros_like(outputs), outputs], axis=1) if outputs.ndim == 1 else outputs

    def class_labels(self, data: Dataset) -> np.ndarray | None:
        return self.classes

    def check_inputs(self, batch: Batch) -> None:
        super().check_inputs(batch)
        if (shape := batches.row_shape(batch)) != self.params["coef"].shape[-1:]:
            raise InputError(f"The model takes rows of {self.coef.shape[-1]} features, not rows of shape {shape}.")

    def chunk_outputs(self, batch: Batch, size: int) -> Any:
        # On the host, where sparse rows stay sparse and float64 outputs stay float64.
        self.check_inputs(batch)
        params = {"coef": self.coef, "intercept": np.asarray(self.intercept)}
        return batches.pad(np.asarray(self.apply(params, self.state, batch)[0]), size)

    chunk_scores = scores_on_host

    def targets(self, data: Dataset) -> np.ndarray:
        y = only_y(data)
        require_in_range(self.loss_name, data)
        return _encoded(self, y)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        settings = {
            "loss": self.loss_name,
            "l2": self.l2,
            "intercept_l2": self.intercept_l2,
            "class_weight": self.class_weight and self.class_weight._asdict(),
            "mean_loss": self.mean_loss,
            "classes": self.labels and {"labels": self.labels, "counts": self.counts},
            "feature_names": self.origin.feature_names,
            "estimator": dict(self.origin.settings),
            "estimator_kind": self.origin.kind,
            "certificate": None if is_edited(self) else self.issued and dataclasses.asdict(self.issued),
        }
        arrays = {"coef": self.coef, "intercept": np.asarray(self.intercept)}
        if (inverse := fresh_inverse(self)) is not None:
            arrays["inverse"] = np.asarray(inverse.matrices)
        return settings, arrays

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], history: History, source: Source | None
    ) -> "LinearModel":
        classes, certificate = settings["classes"], settings["certificate"]
        names, weights = tuple(settings.get("feature_names") or ()) or None, settings.get("class_weight")
        model = linear_model(
            arrays["coef"],
            arrays["intercept"],
            settings["loss"],
            l2=settings["l2"],
            intercept_l2=settings["intercept_l2"],
            class_weight=weights and ClassWeights(weights["balance"], tuple(map(tuple, weights["given"]))),
            mean_loss=settings.get("mean_loss", False),
            labels=classes and tuple(classes["labels"]),
            origin=Origin(names, tuple(settings.get("estimator", {}).items()), settings.get("estimator_kind")),
            counts=classes and classes["counts"] and tuple(classes["counts"]),
            issued=certificate and Guarantee(**certificate),
            history=history.reading(history.schema._replace(x=history.schema.x or names)),
        )
        if "inverse" not in arrays:
            return model
        live = objective_on(model, [], model.revoked).live
        with jax.enable_x64(True):
            return model.replace(inverse=Inverse(jnp.asarray(arrays["inverse"]), live, live, hessian_key(model)))


def linear_model(coef: np.ndarray, intercept: np.ndarray, loss: str, **fields: Any) -> LinearModel:
    params = {"coef": np.array(coef, np.float64), "intercept": np.array(intercept, np.float64)}
    return LinearModel(params=params, state={}, loss=RowLoss(loss), forward=_affine, **fields)


def settings_of(model: LinearModel) -> Settings:
    return Settings(model.loss_name, model.l2, model.intercept_l2, model.class_weight, model.mean_loss)


def is_balanced(model: LinearModel) -> bool:
    """Whether each row's weight depends on all the others."""
    return model.class_weight is not None and model.class_weight.balance is not None


def require_in_range(loss: str, data: Dataset) -> None:
    if loss not in LOG_LINK or data.y.dtype.kind == "U":
        return
    if len(outside := np.nonzero(data.y < 0 if loss == "poisson" else data.y <= 0)[0]):
        raise InputError(
            f"A {loss} regression needs targets {'of 0 or more' if loss == 'poisson' else 'above 0'}, but the rows "
            f"{listed(data.ids[outside])} have {listed(data.y[outside].ravel())}. Correct them, or leave them out."
        )


def theta_of(model: LinearModel) -> np.ndarray:
    """The weights with one row an output: the coefficients, then the intercept if there is one."""
    coef = np.atleast_2d(model.coef)
    return coef if model.intercept_l2 is None else np.column_stack([coef, np.atleast_1d(model.intercept)])


def with_theta(model: LinearModel, theta: np.ndarray, **fields: Any) -> LinearModel:
    coef, intercept = (theta, np.zeros(len(theta))) if model.intercept_l2 is None else (theta[:, :-1], theta[:, -1])
    if model.coef.ndim == 1:
        coef, intercept = coef[0], intercept[0]
    return model.replace(params={"coef": np.array(coef), "intercept": np.array(intercept)}, **fields)


def design_of(model: LinearModel, data: Dataset, *, inherit: bool = True) -> Design:
    return Design.of(data, len(np.atleast_2d(model.coef)), inherit=inherit)


def objective_of(model: LinearModel, data: Dataset, design: Design) -> Objective:
    """The training objective on `data`, whose rows are among those of `design`."""
    return share_of(model, data, design, class_factors(model, data))


def share_of(model: LinearModel, data: Dataset, design: Design, factors: np.ndarray | None) -> Objective:
    """The same for some rows of a training set, whose classes have these weights."""
    require_in_range(model.loss_name, data)
    parts, extent = design.parts(data, partial(_encoded, model), len(np.atleast_2d(model.coef)))
    if factors is not None:
        parts = [weighed_part(part, factors, own_output=_weighs_own_output(model)) for part in parts]
    objective = objective_on(model, parts, data.revoked, total_weight(data))
    extent = np.append(extent, 1.0) if objective.form.intercept else extent
    return dataclasses.replace(objective, extent=extent * objective.live)


def class_factors(model: LinearModel, data: Dataset) -> np.ndarray | None:
    """The weight of each class, if the model has class weights and `data` is its whole training set."""
    return (
        None if model.class_weight is None or model.labels is None else model.class_weight.factors(model.labels, data)
    )


def weighed_rows(
    model: LinearModel, targets: np.ndarray, weights: np.ndarray, factors: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Targets and weights as the objective has them, given the class weight of each row."""
    if factors is None:
        return targets, weights
    return weighed(targets, weights, factors, own_output=_weighs_own_output(model))


def total_weight(data: Dataset) -> float:
    return float(len(data) if data.weights is None else data.weights.sum())


def objective_on(model: LinearModel, parts: Sequence[Part], revoked: tuple[Any, ...], total: float = 1.0) -> Objective:
    """`total` is the sum of the rows' weights."""
    outputs, width = theta_of(model).shape
    penalty, live = np.full(width, model.l2), np.ones(width, bool)
    if model.intercept_l2 is not None:
        penalty[-1] = model.intercept_l2
    live[list(revoked)] = False
    penalty *= total if model.mean_loss else 1.0
    return Objective(Form(terms_for(model.loss_name, outputs), model.intercept_l2 is not None), parts, penalty, live)


def hessian_key(model: LinearModel) -> bytes:
    """Changes whenever the Hessian at these weights would."""
    settings = repr((model.history.trained_on, model.revoked, settings_of(model)))
    return hashlib.sha256(settings.encode() + theta_of(model).tobytes()).digest()


def fresh_inverse(model: LinearModel) -> Inverse | None:
    """The stored inverse, if it is that of the whole Hessian for the present rows and weights."""
    return model.inverse if model.inverse is not None and model.inverse.built_from == hessian_key(model) else None


def _weighs_own_output(model: LinearModel) -> bool:
    """With over two classes, liblinear weighs a class only where it stands against the rest."""
    return model.loss_name == "squared_hinge" and len(model.coef) > 1


def _encoded(model: LinearModel, y: np.ndarray) -> np.ndarray:
    if model.labels is not None:
        return indices(model.labels, y)
    if y.dtype.kind == "U" or y.size != len(y) * len(np.atleast_2d(model.coef)):
        raise InputError(f"The model needs {len(theta_of(model))} numeric target(s) a row, not {y.dtype} {y.shape}.")
    return y.astype(np.float64)


def _rebuilt(settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], history: History) -> LinearModel:
    return stamped(LinearModel.restore(settings, arrays, history, None))
