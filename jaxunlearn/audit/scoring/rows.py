"""The rows that an audit scores, and the part that each plays."""

import dataclasses
import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from jaxunlearn.audit.reporting.figures import Part
from jaxunlearn.audit.scoring.stand_ins import class_name, stand_ins_for
from jaxunlearn.core.data.dataset import Dataset, in_column_order, overlap, require_dataset, revoking
from jaxunlearn.core.data.request import Change, Request, named_rows, require_request
from jaxunlearn.core.errors import InputError, UnsupportedError, listed

# Below this, a side of an attack says nothing.
FEWEST_ROWS = 10
_MOST_RETAINED = 2_000
_MOST_CHANGED = 5_000
# A label with under this share of the commonest one's deleted rows would not show among them.
_OUTNUMBERED = 0.2
# These names hold no id or subject, since they go into reports.
_KINDS: dict[str, tuple[Part, str]] = {
    "ids": ("rows", "the rows deleted by id"),
    "subjects": ("rows", "the subjects' rows"),
    "clients": ("rows", "the clients' rows"),
    "x": ("changes", "the rows with corrected inputs"),
    "y": ("changes", "the rows with corrected labels"),
}

_T = TypeVar("_T")


class Groups(NamedTuple, Generic[_T]):
    forget: _T
    holdout: _T
    retain: _T


class Subset(NamedTuple):
    """Forget rows that are judged on their own, lest the others hide them.

    Attributes:
        required: A pass needs a positive control on these very rows.
        label: That of a class.
    """

    part: Part
    name: str
    rows: np.ndarray
    required: bool
    label: Any = None


def resolved(data: Dataset, request: Request) -> Change:
    require_request(request)
    return require_auditable(request.resolve(data))


def require_auditable(change: Change, why_unverified: str = "") -> Change:
    if len(change.added):
        raise UnsupportedError(
            "An audit tests whether rows were forgotten, so it cannot judge a request that adds rows, except by "
            f"verifying an exact result. Send the additions on their own, and audit the rest. {why_unverified}".strip()
        )
    return change


def scored_rows(change: Change, request: Request, holdout: Dataset) -> Groups[Dataset]:
    """Every deleted and holdout row, and an even spread of the others. It has no seed, so stored scores stay valid."""
    require_dataset("holdout", holdout)
    if not len(holdout):
        raise InputError("holdout has no rows. An audit compares the forget rows with rows that no model has seen.")
    holdout = revoking(in_column_order(holdout, change.before.schema), change.before.revoked)
    if len(shared := overlap(change.before, holdout)):
        raise InputError(
            f"holdout must be unseen, but it holds the training rows with ids {listed(shared)}. If these only happen "
            "to have the same position and values, give the holdout rows ids= of their own."
        )
    chosen = ~np.isin(change.forget.ids, change.replacement.ids)
    changed = ~chosen
    # From each correction too, which among all the rows of a revoked column could be missed.
    named = named_rows(request, change.forget)
    for rows in (changed, *named["x"], *named["y"]):
        positions = np.flatnonzero(rows & changed)
        chosen[positions[evenly(len(positions), _MOST_CHANGED)]] = True
    return Groups(change.forget[chosen], holdout, change.retain[evenly(len(change.retain), _MOST_RETAINED)])


def identity(rows: Groups[Dataset]) -> int:
    """Equal for the same rows in the same order."""
    return hash(tuple(tuple(group.row_hashes.tolist()) for group in rows))


def evenly(count: int, most: int) -> np.ndarray:
    taken = min(count, most)
    return np.arange(taken) * count // max(taken, 1)


def flat_labels(y: np.ndarray) -> np.ndarray:
    """A classifier's labels, which may have come as a column or one-hot."""
    return y if y.ndim == 1 else y[:, 0] if y.shape[1] == 1 else y.argmax(axis=1)


def request_record(change: Change) -> dict[str, Any]:
    return {
        "deleted_rows": len(change.before) + len(change.added) - len(change.after),
        "changed_rows": len(change.replacement) - len(change.added),
        **({"added_rows": len(change.added)} if len(change.added) else {}),
        "classes": list(change.classes),
        "columns": list(change.columns),
        "remaining_copies": len(change.copies),
    }


@dataclasses.dataclass(frozen=True)
class Roles:
    """
    Attributes:
        ids, deleted: For each forget row, its id, and whether it left the data or was only changed.
        labels: None unless the models classify.
        classes: The labels that are forgotten whole.
        rare: Other labels that lose their last few rows.
        named: The `named_rows` of the request, where that is known.
        stand_ins: What the report calls each label; empty if it may show them.
    """

    ids: np.ndarray
    deleted: np.ndarray
    holdout_rows: int
    labels: Groups[np.ndarray] | None
    classes: tuple[Any, ...]
    request: dict[str, Any]
    rare: tuple[Any, ...] = ()
    named: dict[str, list[np.ndarray]] = dataclasses.field(default_factory=dict)
    stand_ins: dict[Any, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, change: Change, request: Request, rows: Groups[Dataset], *, classifies: bool) -> Self:
        deleted = ~np.isin(rows.forget.ids, change.replacement.ids)
        groups = Groups(*(flat_labels(group.y) for group in rows)) if classifies else None
        classes, gone = set(change.classes if classifies else ()), set()
        if groups is not None and not change.after.partial:
            # Naming every row of a class forgets the class.
            labels, counts = np.unique(groups.forget[deleted], return_counts=True)
            gone = set(np.setdiff1d(labels, flat_labels(change.after.y)).tolist())
            classes |= gone & set(labels[counts >= FEWEST_ROWS].tolist())
        known = tuple(sorted(classes)), request_record(change), tuple(sorted(gone - classes))
        return cls(rows.forget.ids, deleted, len(rows.holdout), groups, *known, named_rows(request, rows.forget))

    def unlabelled(self, outputs: np.ndarray | None) -> Self:
        """With stand-ins: for the labels of the original's `outputs` first, and then for any others."""
        seen = [np.unique(group).tolist() for group in self.labels or ()]
        labels = itertools.chain(() if outputs is None else outputs.tolist(), *seen, self.request["classes"])
        return dataclasses.replace(self, stand_ins=stand_ins_for(labels))

    @cached_property
    def subsets(self) -> list[Subset]:
        """Each class, and each part of the request that is not all of the single rows or all of the changed ones."""
        found = [*self._split("rows", self.single), *self._split("changes", ~self.deleted)]
        if self.labels is not None:
            for label in (*self.classes, *self.rare):
                rows = self.deleted & (self.labels.forget == label)
                found.append(Subset("classes", class_name(label, self.stand_ins), rows, label in self.classes, label))
        return [each for each in found if each.rows.any()]

    def _split(self, part: Part, pool: np.ndarray) -> Iterator[Subset]:
        own = {name: self.named[kind] for kind, (of, name) in _KINDS.items() if of == part and self.named.get(kind)}
        required = {name: np.any(masks, axis=0) for name, masks in own.items()}
        # Requests of one kind are combined to have enough rows, so none of these needs a control of its own.
        others = {f"set {at} of {name}": rows for name, masks in own.items() for at, rows in enumerate(masks, 1)}
        if part == "rows" and self.labels is not None:
            labels, counts = np.unique(self.labels.forget[pool], return_counts=True)
            for label in labels[(counts >= FEWEST_ROWS) & (counts < _OUTNUMBERED * counts.max(initial=0))].tolist():
                others[f"the deleted rows of {class_name(label, self.stand_ins)}"] = self.labels.forget == label
        seen = {pool.tobytes()}
        for name, named in (required | others).items():
            if (rows := pool & named).tobytes() not in seen and (name in required or rows.sum() >= FEWEST_ROWS):
                seen.add(rows.tobytes())
                yield Subset(part, name, rows, name in required)

    @cached_property
    def in_class(self) -> np.ndarray:
        """The forget rows of forgotten classes."""
        return self.deleted & (False if self.labels is None else np.isin(self.labels.forget, self.classes))

    @cached_property
    def single(self) -> np.ndarray:
        """The other deleted rows."""
        return self.deleted & ~self.in_class

    @cached_property
    def attacked(self) -> np.ndarray:
        """The single rows; or the classes' rows, if there are such and too few of the others."""
        return self.in_class if self.in_class.any() and self.single.sum() < FEWEST_ROWS else self.single

    @cached_property
    def remaining(self) -> np.ndarray:
        """The holdout rows of the classes that stay."""
        return np.ones(self.holdout_rows, bool) if self.labels is None else ~np.isin(self.labels.holdout, self.classes)

    @cached_property
    def compared(self) -> np.ndarray:
        """The holdout rows that the attacked ones are told from. With other labels, an attack would tell labels."""
        if self.labels is None:
            return self.remaining
        alike = np.isin(self.labels.holdout, self.labels.forget[self.attacked])
        return alike if alike.sum() >= FEWEST_ROWS or self.attacked is self.in_class else self.remaining
