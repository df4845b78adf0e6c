"""The audit of plain arrays, for models that live in another framework."""

from collections.abc import Iterable, Sequence
from datetime import date
from typing import Any

import numpy as np

from jaxunlearn.audit.assembly import assemble
from jaxunlearn.audit.reporting import provenance
from jaxunlearn.audit.reporting.report import Report
from jaxunlearn.audit.scoring.rows import Groups, Roles
from jaxunlearn.audit.scoring.scores import LEAST_PROBABILITY, RowScores, Scores, as_numbers, without_copy
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict.internals import Inside
from jaxunlearn.core.data.keys import as_keys
from jaxunlearn.core.errors import InputError, listed


def evaluate_scores(
    original: Sequence[Any],
    unlearned: Sequence[Any],
    *,
    references: Iterable[Sequence[Any]] | None = None,
    labels: Sequence[Any] | None = None,
    classes: Iterable[int] = (),
    ids: Any = None,
    max_drop: float = 0.02,
    max_loss_increase: float = 0.1,
    alpha: float = 0.05,
    seed: int = 0,
    request_id: str | None = None,
    requested_at: date | str | None = None,
) -> Report:
    """`evaluate` for a deletion, from arrays alone.

    Each model is a pair: its values on the forget rows, and on the holdout rows. With `labels` the values are
    logits, as rows by classes. Without, they are one loss a row, best a cross-entropy, and fewer attacks apply.

    Args:
        labels: A pair too: the class index of each forget row, and of each holdout row.
        classes: The classes that were forgotten whole.
        ids: Puts the ids of the most exposed forget rows in the report, in place of their positions.
        max_drop, max_loss_increase, alpha, seed, request_id, requested_at: As in `evaluate`.
    """
    asked = provenance.begun(request_id, requested_at)
    settings = Settings(max_drop, max_loss_increase, alpha, name_rows=True, seed=seed)
    if references is not None and not isinstance(references, Iterable):
        raise InputError(f"references must be a list with a pair of arrays for each, not {type(references).__name__}.")
    references = [] if references is None else list(references)
    if any(each is other for at, each in enumerate(references) for other in (unlearned, original, *references[:at])):
        raise InputError(
            "A reference is the unlearned model, the original or another reference. Each needs its own training."
        )
    named = {"unlearned": unlearned, "original": original}
    named |= {f"Reference {at}": each for at, each in enumerate(references)}
    pairs = {name: [as_numbers(name, side) for side in _pair(name, each)] for name, each in named.items()}
    shapes = [side.shape for side in pairs["original"]]
    for name, pair in pairs.items():
        if [side.shape for side in pair] != shapes:
            raise InputError(f"{name} has shapes {pair[0].shape} and {pair[1].shape}, unlike the original's {shapes}.")
    y = None if labels is None else _labels(labels, shapes)
    # A loss that was rounded to zero would be an infinite signal. It was under about 1e-8, if it was a float32.
    least = LEAST_PROBABILITY if all(side.all() for pair in pairs.values() for side in pair) else 1e-8
    scores = [_of_losses(name, pair, least) if y is None else _of_logits(pair, y) for name, pair in pairs.items()]
    kept, notes = without_copy(scores[0], scores[2:])
    models = scores[:2] + [scores[2 + at] for at in kept]
    roles = _roles(shapes[0][0], shapes[1][0], y, as_keys(classes, "classes"), ids)
    reason = "They need the models, not only their scores."
    inside = Inside.empty(reason)
    return assemble(
        models, roles, settings, inside=inside, weights=reason, kit_accuracies={}, notes=notes, provenance=asked
    )


def _pair(name: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise InputError(f"{name} must be a pair of arrays, (forget, holdout), not {type(value).__name__}.")
    return value


def _labels(labels: Sequence[Any], shapes: list[tuple[int, ...]]) -> Groups[np.ndarray]:
    forget, holdout = (as_numbers("labels", side).ravel() for side in _pair("labels", labels))
    width = shapes[0][-1] if shapes[0] else 0
    if shapes != [(len(forget), width), (len(holdout), width)] or width < 2 or not (len(forget) and len(holdout)):
        raise InputError(
            f"With {len(forget):,} and {len(holdout):,} labels, each model needs logits of that many rows by two or "
            f"more classes, not shapes {shapes}. For losses, leave labels out."
        )
    if len(unknown := np.setdiff1d(np.concatenate([forget, holdout]), np.arange(width))):
        raise InputError(f"With {width} logits a row, labels must be 0 to {width - 1}, not {listed(unknown)}.")
    return Groups(*(side.astype(int) for side in (forget, holdout, holdout[:0])))


def _of_logits(pair: list[np.ndarray], y: Groups[np.ndarray]) -> Scores:
    classes = np.arange(pair[0].shape[1])
    groups = (RowScores.of_logits(side, classes, own) for side, own in zip([*pair, pair[1][:0]], y, strict=True))
    return Scores(Groups(*groups), classes)


def _of_losses(name: str, pair: list[np.ndarray], least: float) -> Scores:
    if any(side.ndim != 1 or not len(side) for side in pair):
        raise InputError(
            f"{name} must hold one loss a row, not shapes {[side.shape for side in pair]}. Logits need labels=."
        )
    if not all((side >= 0).all() for side in pair):
        raise InputError(f"{name} holds losses that are negative or NaN. Pass losses, not log-probabilities.")
    return Scores(Groups(*(RowScores.of_cross_entropies(side, least) for side in [*pair, pair[1][:0]])), None)


def _roles(forget: int, holdout: int, y: Groups[np.ndarray] | None, classes: np.ndarray, ids: Any) -> Roles:
    ids = np.arange(forget) if ids is None else as_keys(ids, "ids")
    if len(ids) != forget:
        raise InputError(f"There are {forget:,} forget rows but {len(ids):,} ids.")
    if len(classes) and (y is None or not np.isin(classes, y.forget).all()):
        raise InputError(f"classes needs logits and labels, with forget rows of each of {listed(classes)}.")
    named = np.unique(classes).tolist()
    request = {"deleted_rows": forget, "changed_rows": 0, "classes": named, "columns": [], "remaining_copies": 0}
    return Roles(ids, np.ones(forget, bool), holdout, y, tuple(named), request)
