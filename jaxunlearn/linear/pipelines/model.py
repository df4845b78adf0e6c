"""A fitted pipeline as a model of raw rows."""

import copy
import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from jaxunlearn.checkpoint.estimators import export_estimator, held_by, probes, restore_estimator, saved_version
from jaxunlearn.core.data import batches, frames, raw
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset, borrowed, is_frame, revoking
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, UnlearningError, UnsupportedError
from jaxunlearn.core.history import History
from jaxunlearn.core.models.model import Model, PyTree, Source, aligned_rows
from jaxunlearn.core.models.scoring import scores_on_host
from jaxunlearn.linear.model import LinearModel
from jaxunlearn.linear.pipelines import revocation
from jaxunlearn.linear.pipelines.flows import as_matrix
from jaxunlearn.linear.pipelines.last_step import install
from jaxunlearn.linear.pipelines.reading import Reading
from jaxunlearn.linear.pipelines.settings import is_tuned, transformers
from jaxunlearn.training.estimators import unfitted

T = TypeVar("T")


def _untraceable(params: PyTree, state: PyTree, x: Batch, key: Any, train: bool) -> Any:
    raise UnsupportedError("A pipeline runs on the host, so JAX cannot trace it. Use .logits(x) outside jit.")


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted:
    """All of a pipeline but its weights. Nothing in it is ever changed.

    Attributes:
        head: The last step, for its settings and classes.
        seed: What steps without a seed of their own drew from; None if they are as the user fitted them.
        blanks: What each column holds once it is revoked, by the pipeline's count.
    """

    estimator: Any
    head: LinearModel
    reading: Reading
    seed: int | None = None
    blanks: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fitted, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @cached_property
    def lenient(self) -> list[Any]:
        return _lenient(copy.deepcopy(transformers(self.estimator)))


def _lenient(steps: T) -> T:
    """Make them take a category that they do not know, as that of a forgotten or made-up row may be."""
    for part in held_by(steps):
        if isinstance(part, OneHotEncoder) and part.handle_unknown == "error":
            part.handle_unknown = "ignore"
        elif isinstance(part, OrdinalEncoder) and part.handle_unknown == "error":
            part.handle_unknown, part.unknown_value = "use_encoded_value", -1
    return steps


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PipelineModel(Model):
    """A scikit-learn pipeline or search that ends in a linear model, made by `from_sklearn`. It takes raw rows.

    Its `params` are the last step's `coef` and `intercept`.
    """

    fitted: Fitted

    kind: ClassVar[str] = "pipeline"
    is_network: ClassVar[bool] = False
    takes_frames: ClassVar[bool] = True
    holds_estimators: ClassVar[bool] = True

    @property
    def head(self) -> LinearModel:
        """The last step, as a model of the rows that the other steps give."""
        return self.fitted.head.replace(params=self.params)

    @property
    def classes(self) -> Any:
        """The sorted labels, or None for regression. A class leaves when its last row does."""
        return self.fitted.head.classes

    def logits(self, x: Any) -> Any:
        """The last step's `decision_function`, or its linear outputs for a regression."""
        return self._outputs(self._encoded(x, transformers(self.fitted.estimator)))

    def probabilities(self, x: Any) -> Any:
        """One column for each of `classes`."""
        return self.head.probabilities(self._encoded(x, transformers(self.fitted.estimator)))

    def predict(self, x: Any) -> Any:
        """Labels, or values for regression."""
        return self.head.predict(self._encoded(x, transformers(self.fitted.estimator)))

    def to_sklearn(self) -> Any:
        """A new, fitted copy of the whole pipeline or search, which predicts as this model does."""
        estimator, reading = copy.deepcopy(self.fitted.estimator), self.fitted.reading
        install(estimator, self.head)
        if self.revoked:
            revocation.add_mask(estimator, reading, reading.columns_at(self.revoked), self.fitted.blanks)
        return estimator

    def alternatives(self, change: Change | None) -> str:
        return "ju.linear.Newton() or ju.Retrain(trainer), with all the training rows"

    def class_logits(self, outputs: Any) -> Any:
        return self.fitted.head.class_logits(outputs)

    def class_labels(self, data: Dataset) -> np.ndarray | None:
        return self.classes

    def check_inputs(self, batch: Batch) -> None:
        reading = self.fitted.reading
        if raw.is_raw(batch) != (reading.form == "texts") and batches.row_count(batch):
            wanted = "a list of texts" if reading.form == "texts" else f"rows of {len(reading.order)} columns"
            raise InputError(f"The pipeline was fitted on {wanted}. Pass the same kind of rows.")
        if reading.form != "texts" and hasattr(batch, "shape"):
            self._require_width(batch.shape[1:])

    def chunk_outputs(self, batch: Batch, size: int) -> Any:
        try:
            return batches.pad(self.logits(batch), size)
        except InputError:
            return batches.pad(self._outputs(self._encoded(batch, self.fitted.lenient)), size)

    chunk_scores = scores_on_host

    def targets(self, data: Dataset) -> np.ndarray:
        return self.fitted.head.targets(data)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        fitted, (head, arrays) = self.fitted, self.head.export()
        settings = {"head": head, "reading": fitted.reading._asdict(), "seed": fitted.seed}
        answers = probes.probes_of([_lenient(self.to_sklearn())], fitted.reading.probe_form)
        # Loading checks unfitted estimators for settings that scikit-learn has dropped since.
        refitted = [fitted.estimator] if is_tuned(fitted.estimator) else transformers(fitted.estimator)
        parts = [fitted.estimator, list(fitted.blanks), answers, list(map(unfitted, refitted))]
        return settings, arrays | {"estimator": export_estimator(parts)}

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], history: History, source: Source
    ) -> "PipelineModel":
        like = source.like.fitted.estimator if isinstance(source.like, PipelineModel) else None
        saved, trusted = arrays["estimator"], like if source.recipe is None else source.recipe
        estimator, blanks, answers, _ = restore_estimator(saved, trusted, where=source.folder, any_version=True)
        head = LinearModel.restore(settings["head"], arrays, History(), None)
        reading = Reading.from_json(settings["reading"])
        model = pipeline_model(Fitted(estimator, head, reading, settings["seed"], tuple(blanks)), history)
        if version := saved_version(saved):
            probes.require_repeated([_lenient(model.to_sklearn())], reading.probe_form, answers, source.folder, version)
        return model

    def _require_width(self, shape: tuple[int, ...]) -> None:
        if shape != (width := len(self.fitted.reading.order),):
            raise InputError(f"The pipeline takes rows of {width} columns, not of {shape}.")

    def _outputs(self, encoded: Any) -> np.ndarray:
        return np.asarray(self.head.forward(self.params, self.state, encoded, None, False)[0])

    def _encoded(self, x: Any, steps: list[Any]) -> Any:
        if isinstance(x, str):
            raise InputError("x must be a list of rows, not one text. Pass [text].")
        if batches.is_traced((None if frames.is_pandas(x) else x, self.params)):
            return _untraceable(self.params, self.state, x, None, False)
        rows = self._rows(x)
        if len(rows) if isinstance(rows, list) else rows.shape[0]:
            return as_matrix(transformed(rows, steps))
        return np.zeros((0, self.params["coef"].shape[-1]))

    def _rows(self, x: Any) -> Any:
        reading = self.fitted.reading
        revoked = reading.columns_at(self.revoked)
        if frames.is_pandas(x) and x.ndim == 2 and reading.names is not None:
            # As in scikit-learn, a ColumnTransformer needs only the columns that it uses.
            rows = x[[name for name in reading.names if name in x.columns]].copy()
            names = [reading.names[at] for at in revoked if reading.names[at] in rows.columns]
            return frames.blanked(rows, names) if names else rows
        if reading.form == "array" and isinstance(x, np.ndarray) and x.ndim == 2:
            # Not by way of a Dataset, which would refuse texts, and the NaN that an imputer is there for.
            self._require_width(x.shape[1:])
            rows = x[:, list(reading.order)]
            return revocation.array_blanking(reading, revoked, self.fitted.blanks)(rows) if revoked else rows
        data = revoking(aligned_rows(self, x if isinstance(x, Dataset) else borrowed(x)), self.revoked)
        return reading.rows(data) if is_frame(data) or len(data) else []


def pipeline_model(fitted: Fitted, history: History) -> PipelineModel:
    head = fitted.head
    # The weights stand once, so that a copy with others holds nothing of these.
    blank = head.replace(params={name: np.zeros_like(each) for name, each in head.params.items()}, inverse=None)
    blank = blank.replace(history=History())
    install(fitted.estimator, blank)
    return PipelineModel(
        params=head.params,
        state={},
        loss=head.loss,
        forward=_untraceable,
        history=history,
        fitted=dataclasses.replace(fitted, head=blank),
    )


def transformed(rows: Any, steps: list[Any]) -> Any:
    for step in steps:
        try:
            rows = step.transform(rows)
        except (UnlearningError, MemoryError):
            raise
        except Exception as error:  # a step may fail in any way
            raise InputError(f"The pipeline's {type(step).__name__} cannot take these rows: {error}") from error
    return rows
