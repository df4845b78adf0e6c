"""The linear model, and its objective on given rows."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.data.schema import Names
from jaxunlearn.core.errors import InputError, UnsupportedError
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.core.history import History
from jaxunlearn.core.models.losses import row_losses
from jaxunlearn.core.models.model import (
    CACHE,
    PROVENANCE,
    Model,
    PyTree,
    Source,
    inherited_guarantee,
    is_edited,
    stamped,
)
from jaxunlearn.linear.design import Design, Part
from jaxunlearn.linear.inverse import Inverse
from jaxunlearn.linear.kernels import Form
from jaxunlearn.linear.labels import Classes
from jaxunlearn.linear.losses import RowLoss, terms_for
from jaxunlearn.linear.objective import Objective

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
        certificate: For a model fitted with `Certify`, its level and the budget left.
    """

    l2: float
    intercept_l2: float | None
    certificate: Guarantee | None = dataclasses.field(default=None, metadata=PROVENANCE)
    _classes: Classes | None = None
    # Of an adopted estimator, for the one that is handed back.
    _feature_names: Names = None
    _estimator_settings: tuple[tuple[str, Any], ...] = ()
    _inverse: Inverse | None = dataclasses.field(default=None, metadata=CACHE)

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
        return None if self._classes is None else np.array(self._classes.labels)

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
        if self._classes is None:
            return logits
        chosen = (logits > 0).astype(int) if logits.ndim == 1 else logits.argmax(axis=1)
        return logits.__array_namespace__().asarray(self.classes)[chosen]

    def to_sklearn(self) -> "BaseEstimator":
        """A fitted `LogisticRegression`, `Ridge` or `LinearSVC` that predicts as this model does."""
        from jaxunlearn.linear.scikit import to_sklearn

        return to_sklearn(self)

    def alternatives(self, change: Change | None) -> str:
        if change is not None and change.before.partial:
            return 'ju.linear.SecondOrder("stored") or ju.linear.FirstOrder(rate), which need only the affected rows'
        return "ju.linear.Newton(), ju.linear.SecondOrder() or ju.Retrain(trainer)"

    @property
    def claims_guarantee(self) -> bool:
        return self.certificate is not None or super().claims_guarantee

    def class_logits(self, outputs: Any) -> Any:
        xp = outputs.__array_namespace__()
        return xp.stack([xp.zeros_like(outputs), outputs], axis=1) if outputs.ndim == 1 else outputs

    def class_labels(self, data: Dataset) -> np.ndarray | None:
        return self.classes

    def check_inputs(self, batch: Batch) -> None:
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
        if data.y is None:
            raise InputError("The data has no labels. Pass y to ju.Dataset.")
        return self._encode(data.y)

    def _encode(self, y: np.ndarray) -> np.ndarray:
        if self._classes is not None:
            return self._classes.indices(y)
        if y.dtype.kind == "U" or y.size != len(y) * len(np.atleast_2d(self.coef)):
            raise InputError(f"The model needs {len(self._theta)} numeric target(s) a row, not {y.dtype} {y.shape}.")
        return y.astype(np.float64)

    @property
    def _theta(self) -> np.ndarray:
        coef = np.atleast_2d(self.coef)
        return coef if self.intercept_l2 is None else np.column_stack([coef, np.atleast_1d(self.intercept)])

    def _with_theta(self, theta: np.ndarray, **fields: Any) -> Self:
        coef, intercept = (theta, np.zeros(len(theta))) if self.intercept_l2 is None else (theta[:, :-1], theta[:, -1])
        if self.coef.ndim == 1:
            coef, intercept = coef[0], intercept[0]
        return self.replace(params={"coef": np.array(coef), "intercept": np.array(intercept)}, **fields)

    def _objective(self, data: Dataset, design: Design) -> Objective:
        parts, extent = design.parts(data, self._encode, len(self._theta))
        objective = self._objective_on(parts, data.revoked)
        extent = np.append(extent, 1.0) if objective.form.intercept else extent
        return dataclasses.replace(objective, extent=extent * objective.live)

    def _objective_on(self, parts: list[Part], revoked: tuple[Any, ...]) -> Objective:
        outputs, width = self._theta.shape
        penalty, live = np.full(width, self.l2), np.ones(width, bool)
        if self.intercept_l2 is not None:
            penalty[-1] = self.intercept_l2
        live[list(revoked)] = False
        return Objective(Form(terms_for(self.loss_name, outputs), self.intercept_l2 is not None), parts, penalty, live)

    def _identity(self) -> bytes:
        """Changes whenever the Hessian at these weights would."""
        settings = repr((self.history.trained_on, self.revoked, self.l2, self.intercept_l2))
        return hashlib.sha256(settings.encode() + self._theta.tobytes()).digest()

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        settings = {
            "loss": self.loss_name,
            "l2": self.l2,
            "intercept_l2": self.intercept_l2,
            "classes": self._classes and self._classes._asdict(),
            "feature_names": self._feature_names,
            "estimator": dict(self._estimator_settings),
            "certificate": None if is_edited(self) else self.certificate and dataclasses.asdict(self.certificate),
        }
        arrays = {"coef": self.coef, "intercept": np.asarray(self.intercept)}
        if self._inverse is not None and self._inverse.built_from == self._identity():
            arrays["inverse"] = np.asarray(self._inverse.matrices)
        return settings, arrays

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], history: History, source: Source | None
    ) -> Self:
        classes, certificate = settings["classes"], settings["certificate"]
        names = tuple(settings.get("feature_names") or ()) or None
        model = cls._of(
            arrays["coef"],
            arrays["intercept"],
            settings["loss"],
            l2=settings["l2"],
            intercept_l2=settings["intercept_l2"],
            certificate=certificate and Guarantee(**certificate),
            _classes=classes and Classes(tuple(classes["labels"]), tuple(classes["counts"])),
            _feature_names=names,
            _estimator_settings=tuple(settings.get("estimator", {}).items()),
            history=history.reading(history.schema._replace(x=history.schema.x or names)),
        )
        if "inverse" not in arrays:
            return model
        live = model._objective_on([], model.revoked).live
        with jax.enable_x64(True):
            return model.replace(_inverse=Inverse(jnp.asarray(arrays["inverse"]), live, live, model._identity()))

    @classmethod
    def _of(cls, coef: np.ndarray, intercept: np.ndarray, loss: str, **fields: Any) -> Self:
        params = {"coef": np.array(coef, np.float64), "intercept": np.array(intercept, np.float64)}
        return cls(params=params, state={}, loss=RowLoss(loss), forward=_affine, **fields)


def _rebuilt(settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], history: History) -> LinearModel:
    return stamped(LinearModel.restore(settings, arrays, history, None))
