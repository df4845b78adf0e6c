"""A trained model as an immutable pytree."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import jax
import numpy as np

from jaxunlearn.core import shards
from jaxunlearn.core.data import batches, raw
from jaxunlearn.core.data.batches import Batch, Columns
from jaxunlearn.core.data.dataset import Dataset, borrowed, in_column_order, is_mixed, sample_of
from jaxunlearn.core.data.keys import is_text
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, UnsupportedError
from jaxunlearn.core.extras import require_extra
from jaxunlearn.core.families import FAMILIES
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.core.history import History, is_edited, stamped
from jaxunlearn.core.method import Context, Method
from jaxunlearn.core.models import confident, leaves, losses, pytree, reading
from jaxunlearn.core.models.credit import Credit, credited, current_credit
from jaxunlearn.core.models.functions import Function
from jaxunlearn.core.models.losses import Loss, cross_entropy, is_single, paired, row_losses, softmax
from jaxunlearn.core.models.on_mesh import placed, traced_outputs
from jaxunlearn.core.models.packing import Packer
from jaxunlearn.core.verification import Verification

PyTree: TypeAlias = Any
Forward: TypeAlias = Callable[[PyTree, PyTree, Batch, jax.Array | None, bool], tuple[Any, PyTree]]

CHUNK_ROWS = 256


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """A function with its weights. The leaves of the pytree are those of `params` and `state`.

    Attributes:
        params: The trainable weights.
        state: Other arrays, such as BatchNorm statistics.
        loss: `loss(outputs, y)`, one value a row.
        reader: For a pretrained network, what turns raw rows into its `inputs`, and names its classes.
    """

    params: PyTree
    state: PyTree
    loss: Loss
    forward: Forward
    reader: reading.Reader | None = None
    history: History = dataclasses.field(default=History(), metadata=pytree.PROVENANCE)
    credit: Credit | None = dataclasses.field(default=None, metadata=pytree.CODE)

    # The name under which `save` records a model that can be rebuilt without the user's code.
    kind: ClassVar[str] = "model"
    # Whether it is one network, with features under an output layer, that gradient descent can train further.
    is_network: ClassVar[bool] = True
    # Whether its training rows may be brought together in one place.
    may_pool: ClassVar[bool] = True
    # Whether it is a language model. Its rows are packed for training, and are only ever those of a fine-tuning.
    is_language: ClassVar[bool] = False
    # Whether it saves scikit-learn estimators, so that `ju.load` takes as `recipe` what vouches for their code.
    holds_estimators: ClassVar[bool] = False
    # Whether it reads a DataFrame of mixed columns, as a scikit-learn pipeline does.
    takes_frames: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        pytree.register(cls)

    @staticmethod
    def from_fn(fn: Callable[..., Any], params: PyTree, *, state: PyTree = None, loss: Loss | None = None) -> "Model":
        """Wrap a batched function `fn(params, x) -> outputs`. The default loss is cross-entropy on logits.

        With `state`, which may be `{}`, it is `fn(params, state, x, *, key, train) -> (outputs, state)`.
        """
        if not callable(fn):
            raise InputError(f"fn must be a function (params, x) -> outputs, not {type(fn).__name__}.")
        return _wrapped(Function(fn, state is not None), params, {} if state is None else state, loss)

    @staticmethod
    def from_equinox(module: Any, state: Any = None, *, loss: Loss | None = None) -> "Model":
        """Wrap an Equinox module that maps one row, with its `eqx.nn.State` if it has one.

        It is called with `state` and `key` where it takes them. Modes are set by `eqx.nn.inference_mode`.
        """
        require_extra("equinox", "equinox")
        from jaxunlearn.core.models import equinox_models

        return _wrapped(*equinox_models.from_equinox(module, state), loss)

    @staticmethod
    def from_nnx(
        module: Any,
        *,
        loss: Loss | None = None,
        train_kwargs: Mapping[str, Any] | None = None,
        eval_kwargs: Mapping[str, Any] | None = None,
    ) -> "Model":
        """Wrap a Flax NNX module, which is never changed. Modes are set by its `train()` and `eval()`.

        The keyword arguments are as in `from_linen`.
        """
        from jaxunlearn.core.models import flax_models

        return _wrapped(*flax_models.from_nnx(module, train_kwargs, eval_kwargs), loss)

    @staticmethod
    def from_linen(
        module: Any,
        variables: Mapping[str, Any],
        *,
        loss: Loss | None = None,
        train_kwargs: Mapping[str, Any] | None = None,
        eval_kwargs: Mapping[str, Any] | None = None,
    ) -> "Model":
        """Wrap a Flax Linen module with its variables.

        Args:
            loss: `loss(outputs, y)`, one value a row; by default cross-entropy on logits.
            train_kwargs, eval_kwargs: Passed to the module's call in each mode. By default they set whichever of
                `train`, `training`, `is_train`, `is_training`, `deterministic` and `use_running_average` it takes.
        """
        from jaxunlearn.core.models import flax_models

        return _wrapped(*flax_models.from_linen(module, variables, train_kwargs, eval_kwargs), loss)

    def to_nnx(self) -> Any:
        """A new NNX module with these weights, in evaluation mode. Zero any `revoked` columns in its inputs."""
        from jaxunlearn.core.models.flax_models import Nnx

        if not isinstance(self.forward, Nnx):
            raise UnsupportedError("This model did not come from an NNX module. Use its .params and .state.")
        return self.forward.module(self.params, self.state)

    def to_equinox(self) -> Any:
        """A new Equinox module in inference mode, or `(module, state)`. Zero any `revoked` columns in its inputs."""
        require_extra("equinox", "equinox")
        from jaxunlearn.core.models.equinox_models import Equinox

        if not isinstance(self.forward, Equinox):
            raise UnsupportedError("This model is not one Equinox module. Use its .params and .state, or a member.")
        module, state = self.forward.module(self.params, self.state)
        return module if state is None else (module, state)

    def __repr__(self) -> str:
        size = sum(np.size(leaf) for leaf in jax.tree.leaves(self.params))
        return f"{type(self).__name__}({size:,} weights{f', {self.guarantee}' if self.guarantee else ''})"

    def __reduce__(self) -> tuple[Any, ...]:
        # As a pytree it has no caches, which may hold forgotten rows.
        return pytree.reduced(self)

    @property
    def guarantee(self) -> Guarantee | None:
        """The weakest guarantee of the requests since training; None before the first, or if the weights changed."""
        return None if is_edited(self) else self.history.guarantee

    @property
    def trained_by(self) -> Any:
        """The recipe that `ju.train` or `ju.load` was given; None if the weights changed. It is never saved."""
        return None if (credit := current_credit(self)) is None else credit.recipe

    @property
    def revoked(self) -> Columns:
        """The input columns that the model treats as zero."""
        return self.history.revoked

    def replace(self, **fields: Any) -> Self:
        """A copy with other `params`, `state` or `loss`. Other weights carry no guarantee."""
        if "trained_by" in fields:
            recipe = fields.pop("trained_by")
            return credited(self.replace(**fields), recipe)
        if "loss" in fields:
            fields.setdefault("credit", None)
        return dataclasses.replace(self, **fields)

    def trained_on(self, data: Dataset) -> Self:
        """A copy that is recorded as trained from scratch on `data`, so that a request with other rows is refused."""
        history = History(data.fingerprint, data.revoked).reading(data.schema)
        data.view.table.prepare()
        return stamped(self.replace(history=history, credit=None))

    def inputs(self, rows: Batch, ids: Any = None) -> Batch:
        """Rows as `Dataset.read` gives them, made into the dense arrays that `apply` takes. Errors name `ids`."""
        return batches.dense(rows) if self.reader is None else self.reader(rows, ids)

    def apply(
        self, params: PyTree, state: PyTree, x: Batch, *, key: jax.Array | None = None, train: bool = False
    ) -> tuple[Any, PyTree]:
        """The pure forward pass: `(outputs, state)`."""
        return self.forward(params, state, batches.zero_columns(x, self.revoked), key, train)

    def logits(self, x: Any) -> Any:
        """The outputs in evaluation mode, computed in chunks so that memory stays bounded."""
        if batches.is_traced(x):
            return traced_outputs(self, x)
        data = aligned_rows(self, x if isinstance(x, Dataset) else borrowed(x))
        if batches.is_traced((self.params, self.state)):
            return traced_outputs(self, self.inputs(data.read()))
        size = min(CHUNK_ROWS, batches.bucket(len(data)))
        outputs = []
        for span, batch in data.chunks(size):
            with precision_scope(self), reading.naming_rows(self.reader, batch, data, span):
                outputs.append(self.chunk_outputs(batch, size))
        return batches.take(batches.concatenate(outputs), slice(0, len(data)))

    def probabilities(self, x: Any) -> Any:
        """A column for each class, so two for one logit; or, for a multi-label model, the sigmoid of each output."""
        outputs = self.logits(x)
        if (logits := self.class_logits(outputs)) is not None:
            return softmax(logits)
        if losses.task_of(self.loss, outputs) != "signs":
            raise UnsupportedError("The model's loss does not treat its outputs as logits. Use .logits(x) for them.")
        return softmax(paired(outputs))[:, 1].reshape(outputs.shape)

    def predict(self, x: Any) -> Any:
        """The class; for a multi-label model, 0 or 1 for each output; for a regression, the outputs.

        The loss tells which of those the model is. If it is none of them, this raises.
        """
        outputs = self.logits(x)
        if (logits := self.class_logits(outputs)) is not None:
            columns, names = logits.argmax(axis=-1), self.reader and self.reader.labels
            return np.array(names)[columns] if names and not batches.is_traced(columns) else columns
        if (task := losses.task_of(self.loss, outputs)) is None:
            raise UnsupportedError(
                "The model's loss treats its outputs neither as logits for labels from 0 nor as estimates of the "
                "targets, so what they predict is unknown. Use .logits(x) for the outputs themselves."
            )
        return (outputs > 0).astype(int) if task == "signs" else outputs

    def default_method(self, change: Change | None = None) -> Method:
        """The method that `unlearn` uses for this change when it is given none."""
        if self.kind not in FAMILIES:
            raise UnsupportedError(f"A {type(self).__name__} has no default method. Pass one to ju.unlearn.")
        return FAMILIES[self.kind]().default_method(self, change)

    def verify(self, unlearned: "Model", change: Change, context: Context | None) -> Verification | None:
        """For the audit: whether `unlearned` is what this model's own settings give on `change.after`.

        Nothing that `unlearned` says of itself may count. `context` is that of its request, if that is known. None
        means that this kind of model has no such check, so the audit repeats the training if it can.
        """
        check = FAMILIES[self.kind]().verify if self.kind in FAMILIES else None
        return None if check is None else check(self, unlearned, change, context)

    def alternatives(self, change: Change | None) -> str:
        """The methods that can serve this model, for error messages."""
        if change is not None and not len(change.after):
            return "ju.deep.GradientAscent() or FirstOrder() if there is no BatchNorm, or ju.Retrain on all the rows"
        return "ju.deep.Finetune(), ju.deep.SecondOrder() or ju.Retrain(recipe)"

    def class_logits(self, outputs: Any) -> Any:
        """The outputs with one column for each class, so [0, z] for one logit; None if they choose no one class."""
        task = losses.task_of(self.loss, outputs)
        if task == "signs" and is_single(outputs.shape[1:]):
            return paired(outputs)
        return outputs if task == "classes" else None

    def class_labels(self, data: Dataset) -> np.ndarray | None:
        """The label of each of those columns; None unless the model classifies these rows, and `y` is flat labels."""
        if self.loss is not cross_entropy and not isinstance(data.y, np.ndarray):
            return None
        targets, outputs = self.targets(data[:1] if self.loss is cross_entropy else data), _abstract_outputs(self, data)
        shape: tuple[int, ...] = getattr(outputs, "shape", ())
        if data.y.ndim != 1 or len(shape) > 2 or is_text(targets):
            return None
        if losses.task_of(self.loss, outputs) != ("signs" if is_single(shape[1:]) else "classes"):
            return None
        labels = np.arange(2 if is_single(shape[1:]) else shape[1])
        if self.reader is not None and self.reader.labels and is_text(data.y):
            return np.array(self.reader.labels)
        return labels if np.isin(targets, labels).all() else None

    def check_inputs(self, batch: Batch) -> None:
        """Raise if rows like these cannot be this model's inputs, where that can be told."""
        if self.reader is None and not self.takes_frames:
            raw.require_numbers(batch)

    def chunk_outputs(self, batch: Batch, size: int) -> Any:
        """Outputs for the batch padded to `size` rows, which is the only shape that gets compiled."""
        if self.reader is not None and size > reading.PIECE_ROWS:
            return reading.in_pieces(partial(self.chunk_outputs, size=reading.PIECE_ROWS), size, batch)
        with placed(self) as model:
            return shards.readable(
                _evaluate(model.forward, model.params, model.state, padded_inputs(self, batch, size))
            )

    def chunk_scores(self, batch: Batch, targets: np.ndarray, size: int) -> tuple[Any, Any]:
        """The same with each row's loss, which for a classifier is in float64 and does not round to zero."""
        if self.reader is not None and size > reading.PIECE_ROWS:
            return reading.in_pieces(partial(self.chunk_scores, size=reading.PIECE_ROWS), size, batch, targets)
        x, targets = padded_inputs(self, batch, size), batches.pad(targets, size)
        with placed(self) as model:
            scored = _score(model.forward, model.loss, model.params, model.state, x, targets)
            outputs, scores = jax.device_get(shards.readable(scored))
        if not losses.has_answers(self.loss, outputs, targets):
            return outputs, scores
        loss = None if self.loss is cross_entropy else partial(row_losses, self.loss)
        signs = losses.task_of(self.loss, outputs) == "signs"
        return outputs, confident.refined(scores, outputs, targets, loss, signs=signs)

    def packer(self, data: Dataset, batch_size: int) -> Packer | None:
        """For a language model, what packs these rows for training."""
        return None

    def packed_loss(self, batch: Batch) -> jax.Array:
        """The mean loss of what its `packer` gave."""
        raise NotImplementedError

    def targets(self, data: Dataset) -> Any:
        """The labels as `loss` takes them: an array, a tuple or dict of arrays, or None."""
        if data.y is None and (self.loss is cross_entropy or not _scores_without_targets(self, data)):
            raise InputError("The data has no labels. Pass y to ju.Dataset, or give the model a loss that needs none.")
        y = data.y
        if self.reader is not None and self.reader.labels and isinstance(y, np.ndarray):
            y = reading.columns_of(self.reader.labels, y)
        if self.loss is not cross_entropy:
            return y
        if not isinstance(y, np.ndarray):
            raise InputError("The data has several targets, which cross-entropy cannot take. Give the model a loss=.")
        return losses.checked_labels(y, output_shape(self, data))

    @property
    def claims_guarantee(self) -> bool:
        """Whether anything is claimed of these very weights."""
        # A method from outside may build on the weights as training left them. Ours check that for themselves.
        outside = not type(self).__module__.startswith("jaxunlearn.")
        return self.history.guarantee is not None or (outside and self.history.trained_on is not None)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The JSON settings and the named arrays that `ju.save` writes; by default, the leaves."""
        return leaves.export_leaves(self)

    def write_parts(self, folder: Path) -> list[str]:
        """Write any further checkpoints under the folder's `parts/`, and name all that this model needs there."""
        return []

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], history: History, source: "Source"
    ) -> Self:
        """The inverse of `export`. `source` has the `folder`, `like` and `recipe` given to `ju.load`."""
        return leaves.restore_leaves(settings, arrays, source.like, source.folder).replace(history=history)


class Source(NamedTuple):
    """The arguments of `load`."""

    folder: Path
    like: Model | None
    recipe: Any
    encoder: Any = None
    rows: Any = None


def require_readable(model: Model, data: Dataset) -> None:
    if is_mixed(data) and not model.takes_frames:
        raw.require_unmixed(data.view.table.read(data.view.selection.rows))


def aligned_rows(model: Model, data: Dataset) -> Dataset:
    """`data` as this model reads it: named columns go by name. Raises if the rows cannot be its inputs."""
    require_readable(model, data)
    data = in_column_order(data, model.history.schema)
    model.check_inputs(sample_of(data))
    return data


def precision_scope(model: Model) -> contextlib.AbstractContextManager[Any]:
    """A scope in which JAX keeps float64 weights as they are."""
    wide = any(getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(model.params))
    return jax.enable_x64(True) if wide else contextlib.nullcontext()


def padded_inputs(model: Model, batch: Batch, size: int) -> Batch:
    return batches.pad(model.inputs(batches.zero_columns(batch, model.revoked)), size)


def sample_inputs(model: Model, data: Dataset) -> Batch:
    """One row of inputs, for tracing. Its shape depends on no row's length."""
    return model.inputs(sample_of(data) if model.reader is None else model.reader.example)


def output_shape(model: Model, data: Dataset) -> tuple[int, ...]:
    """That of the outputs for one row of the data, with its row axis; empty unless they are one array."""
    return getattr(_abstract_outputs(model, data), "shape", ())


def require_model(model: Any, name: str = "model", advice: str = "Of a Result, pass .model.") -> None:
    if not isinstance(model, Model):
        raise InputError(f"{name} must be a Model, not {type(model).__name__}. {advice}")


def _abstract_outputs(model: Model, data: Dataset) -> Any:
    with precision_scope(model), placed(model) as own:
        outputs = _evaluate.eval_shape(own.forward, own.params, own.state, sample_inputs(model, data))
    # Without their shardings, which belong to another mesh than the caller's.
    return jax.tree.map(lambda part: jax.ShapeDtypeStruct(part.shape, part.dtype), outputs)


def _scores_without_targets(model: Model, data: Dataset) -> bool:
    outputs = _abstract_outputs(model, data)
    with precision_scope(model):
        try:
            row_losses.eval_shape(model.loss, outputs, None)
        except InputError:
            raise
        except (TypeError, AttributeError, ValueError):
            return False
    return True


def _wrapped(forward: Forward, params: PyTree, state: PyTree, loss: Loss | None) -> Model:
    if loss is not None and not callable(loss):
        raise InputError(f"loss must be a function (outputs, y) -> one value a row, not {loss!r}.")
    return Model(params=params, state=state, loss=loss or cross_entropy, forward=forward)


@partial(jax.jit, static_argnums=0)
def _evaluate(forward: Forward, params: PyTree, state: PyTree, x: Batch) -> Any:
    return forward(params, state, x, None, False)[0]


@partial(jax.jit, static_argnums=(0, 1))
def _score(forward: Forward, loss: Loss, params: PyTree, state: PyTree, x: Batch, targets: Any) -> tuple[Any, Any]:
    outputs = forward(params, state, x, None, False)[0]
    return outputs, row_losses(loss, outputs, targets)


pytree.register(Model)
