"""All that an audit keeps of a model: a few numbers for each row."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from scipy import special

from jaxunlearn.audit.scoring.rows import Groups, flat_labels, identity
from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset, require_dataset
from jaxunlearn.core.data.keys import Index
from jaxunlearn.core.errors import InputError, listed, require_count
from jaxunlearn.core.models.confident import log_softmax
from jaxunlearn.core.models.losses import correct_rows, has_answers
from jaxunlearn.core.models.model import CHUNK_ROWS, Model, aligned_rows, require_model
from jaxunlearn.core.models.scoring import scored_chunks

# The NeurIPS 2023 competition floors each probability at 1e-45, which bounds a signal here.
LEAST_PROBABILITY = 1e-45
SIGNAL_LIMIT = -np.log(LEAST_PROBABILITY)
# Distances need every output, so they use only this many references.
WITH_OUTPUTS = 8
_WORST_LOSS = 1e30


class RowScores(NamedTuple):
    """
    Attributes:
        signal: Higher where a row is fitted better, and near enough to Gaussian over retrains.
        outputs: A classifier's log-probabilities, any other model's outputs, or the losses if they are all that is
            known. None once dropped, to save memory.
        confidence, entropy, predicted: A classifier's largest log-probability, its entropy and its label.
        correct: Whether a classifier is right, or a multi-label model is on every label.
    """

    losses: np.ndarray
    signal: np.ndarray
    finite: np.ndarray
    outputs: Any = None
    confidence: Any = None
    entropy: Any = None
    predicted: Any = None
    correct: Any = None

    @classmethod
    def of_logits(cls, logits: np.ndarray, classes: np.ndarray, y: np.ndarray, losses: Any = None) -> Self:
        logits = np.array(logits, np.float64)
        # A logit of -inf is a masked class. Any other that is not finite leaves the row with no answer.
        finite = np.isfinite(logits.max(axis=1))
        logits[~finite] = 0
        columns = np.full(len(y), -1)
        found, rows = Index(classes).find(y)
        columns[rows] = found
        columns[~finite] = -1
        signal = _logit_confidence(logits, columns)
        log_probabilities = log_softmax(logits)
        if losses is None:
            losses = np.where(columns < 0, np.inf, -log_probabilities[np.arange(len(y)), columns])
        return cls(
            losses=np.where(finite & ~np.isnan(losses), losses, np.inf).astype(np.float64),
            signal=signal,
            finite=finite,
            outputs=log_probabilities.astype(np.float32),
            confidence=log_probabilities.max(axis=1),
            entropy=-(np.exp(log_probabilities) * bounded(log_probabilities)).sum(axis=1),
            predicted=classes[logits.argmax(axis=1)],
            correct=logits.argmax(axis=1) == columns,
        )

    @classmethod
    def of_outputs(cls, outputs: Any, losses: np.ndarray, correct: np.ndarray | None) -> Self:
        finite = np.isfinite(losses)
        losses = np.where(finite, losses, np.inf).astype(np.float64)
        parts = [leaf.reshape(len(leaf), int(np.prod(leaf.shape[1:]))) for leaf in jax.tree.leaves(outputs)]
        flat = np.nan_to_num(np.concatenate(parts, axis=1, dtype=np.float64), nan=_WORST_LOSS)
        if correct is None:
            # The root of a squared error is the size of a residual.
            signal = -np.sign(losses) * np.sqrt(np.abs(bounded(losses)))
        else:
            signal = _log_odds(losses, LEAST_PROBABILITY)
        return cls(losses, signal, finite, bounded(flat), correct=correct)

    @classmethod
    def of_cross_entropies(cls, losses: np.ndarray, least: float) -> Self:
        return cls(losses, _log_odds(losses, least), np.ones(len(losses), bool), bounded(losses)[:, None])


def _log_odds(cross_entropies: np.ndarray, least: float) -> np.ndarray:
    return -np.log(np.expm1(np.clip(cross_entropies, least, SIGNAL_LIMIT)))


@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
    """One model's scores on the rows of one audit.

    Attributes:
        classes: The label of each output, for a classifier.
        rows: Identifies the rows that were scored.
    """

    groups: Groups[RowScores]
    classes: np.ndarray | None
    rows: int | None = None

    @classmethod
    def of(cls, model: Model, rows: Groups[Dataset]) -> Self:
        classes = classes_of(model, rows.forget)
        return cls(Groups(*(row_scores(model, group, classes) for group in rows)), classes, identity(rows))

    def __repr__(self) -> str:
        return f"Scores({', '.join(f'{name}={len(each.losses)}' for name, each in self.groups._asdict().items())})"

    def without_outputs(self) -> Self:
        return dataclasses.replace(self, groups=Groups(*(group._replace(outputs=None) for group in self.groups)))


def classes_of(model: Model, data: Dataset) -> np.ndarray | None:
    """A classifier's labels, also where the rows give them as a column or one-hot."""
    data = aligned_rows(model, data)
    if getattr(data.y, "ndim", None) != 2:
        return model.class_labels(data)
    outputs = model.logits(data[:1])
    if not has_answers(model.loss, outputs, model.targets(data)) or (logits := model.class_logits(outputs)) is None:
        return None
    classes = np.arange(logits.shape[1])
    return classes if np.isin(flat_labels(data.y), classes).all() else None


def row_scores(model: Model, data: Dataset, classes: np.ndarray | None) -> RowScores:
    data = aligned_rows(model, data)
    outputs, losses = batches.concatenate(list(scored_chunks(model, data)))
    if classes is not None:
        return RowScores.of_logits(model.class_logits(outputs), classes, flat_labels(data.y), losses)
    correct = None if data.y is None else correct_rows(model.loss, outputs, model.targets(data))
    return RowScores.of_outputs(outputs, losses, correct)


def per_sample_loss(model: Model, data: Dataset, *, chunk_size: int = CHUNK_ROWS) -> np.ndarray:
    """`model.loss` for each row of `data`, in evaluation mode and without the rows' weights.

    A label that a linear model does not have, such as a forgotten class, has a loss of +inf.

    Args:
        model: Any model.
        data: Rows with the targets that its loss takes.
        chunk_size: How many rows are on the device at once. Every chunk is padded to this size, so one compiled
            program serves any number of rows.
    """
    require_model(model)
    require_dataset("data", data)
    return np.concatenate([losses for _, losses in scored_chunks(model, data, chunk_rows(chunk_size, data))])


def chunk_rows(chunk_size: int, data: Dataset) -> int:
    """The size to pad chunks to, which is not allowed to outgrow the data."""
    require_count("chunk_size", chunk_size)
    return min(chunk_size, batches.bucket(len(data), CHUNK_ROWS))


def stacked(models: Sequence[Scores], group: str, field: str) -> np.ndarray:
    """Models by rows."""
    return np.stack([getattr(getattr(model.groups, group), field) for model in models])


def require_alike(models: Sequence[Scores]) -> None:
    if len({(model.classes is None, model.groups.forget.correct is None) for model in models}) > 1:
        raise InputError(
            "Some of the models are classifiers and some are not. Give them all the same outputs and loss."
        )
    widths = {model.groups.forget.outputs.shape[1] for model in models if model.groups.forget.outputs is not None}
    if models[0].classes is None and len(widths) > 1:
        raise InputError(f"The models differ in their number of outputs: {sorted(widths)}.")


def without_copy(unlearned: Scores, references: Sequence[Scores]) -> tuple[list[int], list[str]]:
    """The places of the references to use, and a note if one is the unlearned model over again.

    Where training has no randomness they are all alike, and being the same as them is what exact unlearning means.
    """
    same = (stacked([unlearned, *references], "holdout", "signal")[1:] == unlearned.groups.holdout.signal).all(axis=1)
    same &= (stacked([unlearned, *references], "forget", "signal")[1:] == unlearned.groups.forget.signal).all(axis=1)
    if same.all() or not same.any():
        return list(range(len(references))), []
    note = f"Reference {listed(np.flatnonzero(same))} was left out: it is identical to the unlearned model."
    return np.flatnonzero(~same).tolist(), [note]


def bounded(losses: np.ndarray) -> np.ndarray:
    """Losses whose squares and means stay finite."""
    return np.clip(losses, -_WORST_LOSS, _WORST_LOSS)


def logit_confidence(logits: Any, labels: Any) -> np.ndarray:
    """The signal that LiRA, RMIA and the forgetting score take: ln(p / (1 − p)) for the true label's probability p.

    It is computed from the logits, so it stays exact where p rounds to 1, and is bounded at about ±104.

    Args:
        logits: Rows by classes, after any leading axes such as one for models.
        labels: The index of each row's class.
    """
    logits, labels = as_numbers("logits", logits), np.asarray(labels)
    if logits.ndim < 2 or labels.shape != logits.shape[-2:-1] or labels.dtype.kind not in "iu":
        raise InputError(
            f"Pass logits of shape (..., rows, classes) and one integer label a row, not {logits.shape} and "
            f"{labels.dtype} {labels.shape}."
        )
    if ((labels < 0) | (labels >= logits.shape[-1])).any():
        raise InputError(f"With {logits.shape[-1]} logits a row, the labels must be 0 to {logits.shape[-1] - 1}.")
    if not np.isfinite(logits.max(axis=-1)).all():
        raise InputError("logits holds NaN or +inf. Check the model.")
    return _logit_confidence(logits, labels)


def _logit_confidence(logits: np.ndarray, columns: np.ndarray) -> np.ndarray:
    true = columns[:, None] == np.arange(logits.shape[-1])
    own, others = np.where(true, logits, -np.inf).max(axis=-1), np.where(true, -np.inf, logits)
    return np.clip(own - special.logsumexp(others, axis=-1), -SIGNAL_LIMIT, SIGNAL_LIMIT)


def as_numbers(name: str, values: Any) -> np.ndarray:
    try:
        return np.asarray(values, np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of numbers on the host: {error}") from error
