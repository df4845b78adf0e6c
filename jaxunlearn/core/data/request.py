"""What must be forgotten, and what that means for a given Dataset."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch, Columns
from jaxunlearn.core.data.dataset import Dataset, is_unread, itemised, require_dataset, with_view
from jaxunlearn.core.data.hashing import hash_rows
from jaxunlearn.core.data.keys import among, as_keys, as_values, is_text, mistyped, require_all_digits, sorted_set
from jaxunlearn.core.data.schema import Names, column_names, column_order, require_index_follows
from jaxunlearn.core.data.selection import Selection
from jaxunlearn.core.data.table import Table, as_targets, require_finite
from jaxunlearn.core.errors import RequestError, listed, require_choice

_NOWHERE = np.zeros(0, np.intp)


@dataclasses.dataclass(frozen=True, eq=False)
class Change:
    """A request, resolved against the data.

    Attributes:
        before: The data as it was.
        forget: The affected rows, as they were in training.
        replacement: The corrected versions of those that stay; empty for a deletion.
        retain: The rows that the request does not touch.
        after: `retain` and `replacement` together, in the order of `before`.
        classes: The labels that the request names.
        columns: The columns that the request revokes.
        copies: The ids of retained rows whose x and y equal those of a deleted or corrected row.
    """

    before: Dataset
    forget: Dataset
    replacement: Dataset
    retain: Dataset
    after: Dataset
    classes: tuple[Any, ...]
    columns: Columns
    copies: np.ndarray


class Term(NamedTuple):
    """One of the things that a request names.

    Attributes:
        kind: "x" and "y" are corrections, whose `keys` are ids, with the new `values` and the `names` of their columns.
        lenient: The user has waived the check for other spellings: `leave_similar` or `allow_new`.
    """

    kind: Literal["ids", "subjects", "classes", "columns", "x", "y"]
    keys: np.ndarray
    lenient: bool = False
    values: Batch = None
    names: Names = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Request:
    """What must be forgotten. Build one with `rows`, `subjects`, `classes`, `features` or `corrections`."""

    terms: tuple[Term, ...] = ()

    @classmethod
    def rows(cls, ids: Any, *, leave_similar: bool = False) -> "Request":
        """Delete the rows with these ids. An id may be repeated. `leave_similar` is as in `subjects`."""
        return cls(_named(ids, "ids", leave_similar))

    @classmethod
    def subjects(cls, names: Any, *, leave_similar: bool = False) -> "Request":
        """Delete every row of these subjects.

        Args:
            leave_similar: Keep subjects whose names differ from these only in case, spacing or Unicode form. Without
                it, such names must be in the request too, since they are often the same person.
        """
        return cls(_named(names, "subjects", leave_similar))

    @classmethod
    def classes(cls, labels: Any) -> "Request":
        """Delete every row with one of these labels."""
        return cls((Term("classes", np.unique(as_values(labels, "labels"))),))

    @classmethod
    def features(cls, columns: Any) -> "Request":
        """Revoke columns, by position or name, or inputs of several: zero in training and in every later input."""
        return cls((Term("columns", np.unique(as_keys(columns, "columns"))),))

    @classmethod
    def corrections(cls, ids: Any, x: Any = None, y: Any = None, *, allow_new: bool = False) -> "Request":
        """Replace the inputs, the labels or both of these rows.

        `x` and `y` have one row for each id. A DataFrame's columns go by name, and `x` must fit the data's dtype.

        Args:
            allow_new: Take a new label that is spelt like one in the data, as "yse" is like "yes", instead of refusing.
        """
        require_choice("allow_new", allow_new, (True, False))
        keys = as_keys(ids, "ids")
        if x is None and y is None:
            raise RequestError("A correction needs new values: pass x, y or both.")
        require_index_follows(keys, {"x": x, "y": y})

        def checked(name: Literal["x", "y"], values: Batch) -> tuple[Term]:
            if (count := batches.row_count(values)) != len(keys):
                raise RequestError(f"The correction has {len(keys):,} ids but {name} has length {count:,}.")
            require_finite(values, keys, f"The corrected {name}")
            return (Term(name, keys, allow_new, values, column_names(x if name == "x" else y)),)

        new_x = () if x is None else checked("x", jax.tree.map(lambda part: part.copy(), batches.as_batch(x)))
        return cls(new_x + (() if y is None else checked("y", as_targets(y))))

    @classmethod
    def combine(cls, requests: Iterable["Request"]) -> "Request":
        """All of these at once. Deletion wins over a correction; corrections that disagree are an error."""
        parts = list(requests) if isinstance(requests, Iterable) else None
        if parts is None or not all(isinstance(part, Request) for part in parts):
            raise RequestError("Request.combine takes a list of requests.")
        return cls(tuple(term for part in parts for term in part.terms))

    def __repr__(self) -> str:
        kinds = {"rows": ["ids"], "subjects": ["subjects"], "classes": ["classes"], "features": ["columns"]}
        counts = {name: len(self._keys(*kind)) for name, kind in {**kinds, "corrections": ["x", "y"]}.items()}
        return f"Request({', '.join(f'{kind}={count}' for kind, count in counts.items() if count)})"

    def resolve(self, data: Dataset, *, scan: bool = True) -> Change:
        """Find the affected rows. A deletion by id or subject takes a time that does not grow with the data.

        Args:
            scan: Read the rest of a source that has not been read in full. If not, such a source gives no `copies`.
        """
        require_dataset("data", data)
        table, selection = data.view.table, data.view.selection
        if table.positional_ids and self._of("ids", "x", "y"):
            raise RequestError(
                "An id could mean two rows here: the Dataset numbers them from 0, but they came with a pandas index or "
                "an id column that numbers them otherwise. Make the Dataset with ids=frame.index, ids= that column, or "
                "ids=range(len(frame)) for positions. The model stays valid."
            )
        corrected, edited = self._corrected(data)
        deleted = self._deleted(data, edited)
        named = np.union1d(deleted, corrected) if len(corrected) else deleted

        columns = _checked_columns(self._keys("columns"), table)
        affected = named
        if columns:
            edited, altered = edited.without_columns(columns, selection.rows)
            touched = np.zeros(table.count, bool)
            touched[altered[selection.holds(altered)]] = touched[named] = True
            affected = np.flatnonzero(touched)
        if not len(affected):
            reason = f"columns {listed(columns)} are already zero in every row" if columns else "it is empty"
            raise RequestError(f"The request matches nothing: {reason}.")

        forget = with_view(data, table, Selection.of(table.count, affected))
        replacement = with_view(data, edited, Selection.of(table.count, affected[~among(affected, deleted)]))
        retain = with_view(data, edited, selection.without(affected))
        after = with_view(data, edited, selection.without(deleted))
        copies = table.ids[:0]
        if scan or not is_unread(data):
            after.fingerprint = itemised(data.fingerprint.after(forget.fingerprint, replacement.fingerprint), after)
            copies = _copies(data, named)
        return Change(data, forget, replacement, retain, after, self._keys("classes"), columns, copies)

    def _of(self, *kinds: str) -> list[Term]:
        return [term for kind in kinds for term in self.terms if term.kind == kind]

    def _keys(self, *kinds: str) -> tuple[Any, ...]:
        return _distinct(term.keys for term in self._of(*kinds))

    def _deleted(self, data: Dataset, edited: Table) -> np.ndarray:
        if self._of("subjects") and data.view.table.subjects is None:
            raise RequestError("The data has no subjects. Pass subjects= to ju.Dataset, or name rows by id.")
        found = [_locate(data, term.keys, term.kind) for term in self._of("ids", "subjects")]
        for _, labels, *_ in self._of("classes"):
            if getattr(data.y, "ndim", None) != 1:
                raise RequestError("Forgetting a class needs data with one label a row, such as y.argmax(axis=1).")
            _require_all(labels, among(labels, np.unique(data.y)), data.y, "classes")
            # A row that this request relabels into a forgotten class goes with that class.
            inside = among(data.y, labels) | among(batches.take(edited.y, data.view.selection.rows), labels)
            found.append(data.view.selection.positions[inside])
        deleted = sorted_set(np.concatenate([_NOWHERE, *found]))
        for name, keys, lenient, *_ in self._of("ids", "subjects"):
            if not lenient and len(similar := _similar(data, keys, name, deleted)):
                raise RequestError(
                    f"The data also has the {name} {listed(similar, 20)}, which are spelt like ones in this request. "
                    "Name them too if they are the same, or pass leave_similar=True to keep them."
                )
        return deleted

    def _corrected(self, data: Dataset) -> tuple[np.ndarray, Table]:
        table, positions = data.view.table, _NOWHERE
        if new_x := self._of("x"):
            positions, x = _merged(data, new_x, [table.inputs.conform(_by_name(term, table)) for term in new_x])
            _ = data.fingerprint  # before the hashes are copied, or a source would be read once for each copy
            table = table.with_x(positions, x)
        if new_y := self._of("y"):
            labels = [_by_name(term, table) for term in new_y]
            for y in labels:
                if _form(y) != _form(table.y):
                    raise RequestError(f"The corrected labels ({listed(y)}) are not of the kind that the data holds.")
            _require_no_slips(data, [term.values for term in new_y if not term.lenient])
            relabelled, y = _merged(data, new_y, labels)
            positions, table = np.union1d(positions, relabelled), table.with_y(relabelled, y)
        return positions, table


def _named(keys: Any, name: Literal["ids", "subjects"], leave_similar: bool) -> tuple[Term]:
    require_choice("leave_similar", leave_similar, (True, False))
    require_all_digits(distinct := sorted_set(as_keys(keys, name)), name)
    return (Term(name, distinct, leave_similar),)


def _distinct(parts: Iterable[np.ndarray]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(value for part in parts for value in part.tolist()))


def _form(y: Batch) -> Any:
    return jax.tree.map(lambda part: (part.shape[1:], is_text(part)), y)


def _by_name(correction: Term, table: Table) -> Batch:
    order = column_order(correction.names, getattr(table.names, correction.kind), f"The corrected {correction.kind}")
    return correction.values if order is None else correction.values[:, order]


def _require_no_slips(data: Dataset, corrected: list[np.ndarray]) -> None:
    """Partial data does not show which labels are new."""
    if data.partial or not corrected or batches.is_several(data.y) or not is_text(corrected[0]):
        return
    known = set(np.unique(data.y).tolist())
    for label in _distinct(map(np.unique, corrected)):
        if label not in known and (near := mistyped(label, sorted(known))):
            raise RequestError(
                f"The corrected label {label!r} is new, but is like {listed(near)}. Spell it as the data does or, if "
                "it is meant to be a new class, pass allow_new=True."
            )


def _locate(data: Dataset, keys: np.ndarray, name: str) -> np.ndarray:
    positions, which = data.view.table.indexes[name].find(keys)
    held = data.view.selection.holds(positions)
    found = np.bincount(which[held], minlength=len(keys)) > 0
    _require_all(keys, found, getattr(data.view.table, name), name, _similar(data, keys[~found], name))
    return positions[held]


def _similar(data: Dataset, keys: np.ndarray, name: str, gone: np.ndarray = _NOWHERE) -> np.ndarray:
    """The other spellings of those keys among the rows, apart from rows that are `gone`."""
    positions = data.view.table.indexes[name].alike(keys)
    return np.unique(
        getattr(data.view.table, name)[positions[data.view.selection.holds(positions) & ~among(positions, gone)]]
    )


def _require_all(
    keys: np.ndarray, found: np.ndarray, column: np.ndarray, name: str, similar: np.ndarray = _NOWHERE
) -> None:
    if found.all():
        return
    advice = "If they were forgotten earlier, leave them out of this request."
    if len(similar):
        advice = f"It has {listed(similar)}: did you mean those?"
    if is_text(keys) != is_text(column):
        advice = f"The data's {name} are {'text' if is_text(column) else 'numbers'}, and these are not."
    missing = keys[~found]
    raise RequestError(f"{len(missing):,} of {len(keys):,} {name} are not in the data: {listed(missing)}. {advice}")


def _merged(data: Dataset, corrections: list[Term], parts: list[Batch]) -> tuple[np.ndarray, Batch]:
    positions = np.concatenate([_locate(data, term.keys, "ids") for term in corrections])
    name, values = corrections[0].kind, batches.concatenate(parts)
    distinct, first, group = np.unique(positions, return_index=True, return_inverse=True)
    hashes = hash_rows(values)
    if (disputed := hashes != hashes[first][group]).any():
        ids = np.unique(data.view.table.ids[positions[disputed]])
        raise RequestError(f"These ids are repeated with different corrections of {name}: {listed(ids)}. Keep one.")
    return distinct, batches.take(values, first)


def _checked_columns(columns: Columns, table: Table) -> Columns:
    if not columns:
        return ()
    shape, several = batches.row_shape(table.inputs.sample), batches.is_several(table.inputs.sample)
    if not several and len(shape) != 1:
        raise RequestError(f"Revoking features needs a matrix or several arrays, but a row has shape {shape}.")
    names = table.names.x or ()
    if repeated := [column for column in columns if names.count(column) > 1]:
        raise RequestError(f"Several columns have the names {listed(repeated)}. Give their positions.")
    places = {name: at for at, name in enumerate(names)}
    if doubtful := [each for each in columns if each in range(len(names)) and places.get(each, each) != each]:
        raise RequestError(
            f"{listed(doubtful)} could be labels of columns or positions, which differ here. Give the columns text "
            "names, as frame.rename(columns=str) does, or make the Dataset from frame.to_numpy() to go by position."
        )
    columns = tuple(dict.fromkeys(places.get(column, column) for column in columns))
    valid = batches.parts_of(shape) if several else range(shape[0])
    if unknown := [column for column in columns if column not in valid]:
        known = listed(names or valid, 20) if names or several else f"0 to {shape[0] - 1}"
        raise RequestError(f"These columns are not in the data: {listed(unknown)}. It has columns {known}.")
    return tuple(sorted(columns))


def _copies(data: Dataset, positions: np.ndarray) -> np.ndarray:
    table = data.view.table
    if not len(positions):
        return table.ids[:0]
    content = table.content(positions)
    twins, _ = table.by_content.find(sorted_set(content[among(content, table.by_content.repeated)]))
    return table.ids[np.sort(twins[data.view.selection.holds(twins) & ~among(twins, positions)])]


def named_rows(request: Request, rows: Dataset) -> dict[str, list[np.ndarray]]:
    """For each kind of request by id or subject, and each one of that kind that was combined, a mask of its rows."""
    columns = {"ids": rows.ids, "subjects": rows.subjects, "x": rows.ids, "y": rows.ids}
    return {
        kind: [np.isin(column, term.keys) for term in request.terms if term.kind == kind]
        for kind, column in columns.items()
    }


def counts_columns(term: Term) -> bool:
    """Whether it leans on the order of the data's columns."""
    if term.kind == "columns":
        return not is_text(term.keys)
    return term.kind in ("x", "y") and term.names is None and getattr(term.values, "ndim", 1) != 1


def require_request(request: Any) -> None:
    if not isinstance(request, Request):
        raise RequestError(f"request must be a Request, such as ju.Request.rows(ids), not {type(request).__name__}.")
