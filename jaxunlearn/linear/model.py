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
from jaxunlearn.core.errors import InputError, UnsupportedError
from jaxunlearn.core.guarantee import EMPIRICAL, Guarantee
from jaxunlearn.core.history import History, inherited_guarantee, is_edited, stamped
from jaxunlearn.core.models.losses import row_losses
from jaxunlearn.core.models.model import Model, PyTree, Source
from jaxunlearn.core.models.pytree import CACHE, PROVENANCE
from jaxunlearn.curvature.convex.design import Design
from jaxunlearn.curvature.convex.inverse import Inverse
from jaxunlearn.curvature.convex.labels import Labels, indices
from jaxunlearn.curvature.convex.losses import RowLoss, terms_for
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.parts import Form, Part
from jaxunlearn.linear.estimators import Origin, unfitted

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator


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
    """

    l2: float
    intercept_l2: float | None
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
        """Labels, or values for regression."""
        logits = self.logits(x)
        if self.labels is None:
            return logits
        chosen = (logits > 0).astype(int) if logits.ndim == 1 else logits.argmax(axis=1)
        return logits.__array_namespace__().asarray(self.classes)[chosen]

    def to_sklearn(self) -> "BaseEstimator":
        """A fitted `LogisticRegression`, `Ridge` or `LinearSVC` that predicts as this model does."""
        estimator = unfitted(self.loss_name, self.l2, self.intercept_l2, self.origin)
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
        return estimator

    def alternatives(self, change: Change | None) -> str:
        if change is not None and change.before.partial:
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

    def chunk_scores(self, batch: Batch, targets: np.ndarray, size: int) -> tuple[Any, Any]:
        outputs = self.chunk_outputs(batch, size)
        return outputs, row_losses(self.loss, outputs, batches.pad(targets, size))

    def targets(self, data: Dataset) -> np.ndarray:
        if not isinstance(data.y, np.ndarray):
            raise InputError("The data has no labels, or several arrays of them. Pass one array as y to ju.Dataset.")
        return _encoded(self, data.y)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        settings = {
            "loss": self.loss_name,
            "l2": self.l2,
            "intercept_l2": self.intercept_l2,
            "classes": self.labels and {"labels": self.labels, "counts": self.counts},
            "feature_names": self.origin.feature_names,
            "estimator": dict(self.origin.settings),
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
        names = tuple(settings.get("feature_names") or ()) or None
        model = linear_model(
            arrays["coef"],
            arrays["intercept"],
            settings["loss"],
            l2=settings["l2"],
            intercept_l2=settings["intercept_l2"],
            labels=classes and tuple(classes["labels"]),
            origin=Origin(names, tuple(settings.get("estimator", {}).items())),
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
    parts, extent = design.parts(data, partial(_encoded, model), len(np.atleast_2d(model.coef)))
    objective = objective_on(model, parts, data.revoked)
    extent = np.append(extent, 1.0) if objective.form.intercept else extent
    return dataclasses.replace(objective, extent=extent * objective.live)


def objective_on(model: LinearModel, parts: Sequence[Part], revoked: tuple[Any, ...]) -> Objective:
    outputs, width = theta_of(model).shape
    penalty, live = np.full(width, model.l2), np.ones(width, bool)
    if model.intercept_l2 is not None:
        penalty[-1] = model.intercept_l2
    live[list(revoked)] = False
    return Objective(Form(terms_for(model.loss_name, outputs), model.intercept_l2 is not None), parts, penalty, live)


def hessian_key(model: LinearModel) -> bytes:
    """Changes whenever the Hessian at these weights would."""
    settings = repr((model.history.trained_on, model.revoked, model.l2, model.intercept_l2))
    return hashlib.sha256(settings.encode() + theta_of(model).tobytes()).digest()


def fresh_inverse(model: LinearModel) -> Inverse | None:
    """The stored inverse, if it is that of the whole Hessian for the present rows and weights."""
    return model.inverse if model.inverse is not None and model.inverse.built_from == hessian_key(model) else None


def _encoded(model: LinearModel, y: np.ndarray) -> np.ndarray:
    if model.labels is not None:
        return indices(model.labels, y)
    if y.dtype.kind == "U" or y.size != len(y) * len(np.atleast_2d(model.coef)):
        raise InputError(f"The model needs {len(theta_of(model))} numeric target(s) a row, not {y.dtype} {y.shape}.")
    return y.astype(np.float64)


def _rebuilt(settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], history: History) -> LinearModel:
    return stamped(LinearModel.restore(settings, arrays, history, None))
