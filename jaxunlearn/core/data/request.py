"""What must be forgotten, corrected or added, and what that means for a given Dataset."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxunlearn.core.data import batches, frames, raw
from jaxunlearn.core.data.additions import with_additions
from jaxunlearn.core.data.batches import Batch, Columns
from jaxunlearn.core.data.categories import narrowed_header
from jaxunlearn.core.data.dataset import Dataset, is_unread, itemised, require_dataset, sample_of, with_view
from jaxunlearn.core.data.hashing import hash_rows
from jaxunlearn.core.data.keys import (
    among,
    as_keys,
    as_values,
    is_text,
    key_form,
    mistyped,
    require_all_digits,
    sorted_set,
)
from jaxunlearn.core.data.mixed import Header, Mixed, in_order
from jaxunlearn.core.data.schema import Names, Schema, column_names, column_order, require_index_follows
from jaxunlearn.core.data.selection import Selection
from jaxunlearn.core.data.table import Table, as_targets, form_of, require_finite
from jaxunlearn.core.data.tokens import width_of
from jaxunlearn.core.errors import RequestError, listed, require_choice

_NOWHERE = np.zeros(0, np.intp)
_FIRST_LABELS = 1000


@dataclasses.dataclass(frozen=True, eq=False)
class Change:
    """A request, resolved against the data.

    Attributes:
        before: The data as it was.
        forget: The affected rows, as they were in training.
        replacement: The corrected versions of those that stay, and then the added rows; empty for a deletion.
        retain: The rows that the request does not touch.
        after: `retain` and `replacement` together, in the order of `before`, with the added rows last.
        classes: The labels that the request names.
        columns: The columns that the request revokes.
        copies: The ids of retained or added rows whose x and y equal those of a deleted or corrected row.
        added: The ids of the added rows.
        clients: The clients that the request names.
    """

    before: Dataset
    forget: Dataset
    replacement: Dataset
    retain: Dataset
    after: Dataset
    classes: tuple[Any, ...]
    columns: Columns
    copies: np.ndarray
    added: np.ndarray = dataclasses.field(default_factory=lambda: _NOWHERE)
    clients: tuple[Any, ...] = ()


class Term(NamedTuple):
    """One of the things that a request names.

    Attributes:
        kind: "x" and "y" are corrections, whose `keys` are ids, with the new `values` and the `names` of their columns.
            The `values` of "additions" are a Dataset.
        lenient: The user has waived the check for other spellings: `leave_similar` or `allow_new`.
        header: That of the DataFrame which corrected inputs came from.
    """

    kind: Literal["ids", "subjects", "clients", "classes", "columns", "x", "y", "additions"]
    keys: np.ndarray
    lenient: bool = False
    values: Batch = None
    names: Names = None
    header: Header | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Request:
    """What must change. Build one with the class methods below, such as `rows`, and join several with `combine`."""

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
    def clients(cls, names: Any) -> "Request":
        """Delete every row that these clients hold. A federated model never trains with them again."""
        return cls((Term("clients", sorted_set(as_keys(names, "clients"))),))

    @classmethod
    def classes(cls, labels: Any) -> "Request":
        """Delete every row with one of these labels."""
        return cls((Term("classes", np.unique(as_values(labels, "labels"))),))

    @classmethod
    def features(cls, columns: Any) -> "Request":
        """Revoke columns, by position or name, or inputs of several: zero in training and in every later input.

        In a DataFrame, text and categories become "", and times become the start of 1970.
        """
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

        def checked(name: Literal["x", "y"], values: Batch, header: Header | None = None) -> tuple[Term]:
            if (count := batches.row_count(values)) != len(keys):
                raise RequestError(f"The correction has {len(keys):,} ids but {name} has length {count:,}.")
            require_finite(values, keys, f"The corrected {name}")
            return (Term(name, keys, allow_new, values, column_names(x if name == "x" else y), header),)

        rows, header = frames.as_columns(x)
        if x is not None and not isinstance(rows, Mixed):
            rows = jax.tree.map(lambda part: part.copy(), batches.as_batch(x))
        new_x = () if x is None else checked("x", rows, header)
        return cls(new_x + (() if y is None else checked("y", as_targets(y))))

    @classmethod
    def additions(cls, rows: Dataset, *, allow_new: bool = False) -> "Request":
        """Add these rows, which have new ids, and the same kinds of inputs, labels, subjects and clients as the data.

        A DataFrame's columns go by name, and rows without weights have weight 1. `allow_new` is as in `corrections`.
        """
        require_dataset("rows", rows)
        require_choice("allow_new", allow_new, (True, False))
        return cls((Term("additions", rows.ids, allow_new, rows),) if len(rows) else ())

    @classmethod
    def combine(cls, requests: Iterable["Request"]) -> "Request":
        """All of these at once. Deletion wins over a correction; corrections that disagree are an error."""
        parts = list(requests) if isinstance(requests, Iterable) else None
        if parts is None or not all(isinstance(part, Request) for part in parts):
            raise RequestError("Request.combine takes a list of requests.")
        return cls(tuple(term for part in parts for term in part.terms))

    def __repr__(self) -> str:
        kinds = {"rows": ["ids"], "subjects": ["subjects"], "classes": ["classes"], "features": ["columns"]}
        kinds |= {"clients": ["clients"], "corrections": ["x", "y"], "additions": ["additions"]}
        counts = {name: len(self._keys(*kind)) for name, kind in kinds.items()}
        return f"Request({', '.join(f'{kind}={count}' for kind, count in counts.items() if count)})"

    def resolve(self, data: Dataset, *, scan: bool = True) -> Change:
        """Find the affected rows. A deletion by id or subject takes a time that does not grow with the data.

        Args:
            scan: Read the rest of a source that has not been read in full. If not, such a source gives no `copies`.
        """
        require_dataset("data", data)
        data = self._with_room(data)
        table, selection = data.view.table, data.view.selection
        if table.positional_ids and self._of("ids", "x", "y"):
            raise RequestError(
                "An id could mean two rows here: the Dataset numbers them from 0, but they came with a pandas index or "
                "an id column that numbers them otherwise. Make the Dataset with ids=frame.index, ids= that column, or "
                "ids=range(len(frame)) for positions. The model stays valid."
            )
        if self._of("x", "additions"):
            _ = data.fingerprint  # before the hashes are copied, or a source would be read once for each copy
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
        grown = self._grown(data, edited)
        added = np.arange(table.count, grown.count)
        if not len(affected) and not len(added):
            reason = f"columns {listed(columns)} are already zero in every row" if columns else "it is empty"
            raise RequestError(f"The request matches nothing: {reason}.")

        kept = selection.without(deleted).extended(grown.count)
        header = narrowed_header(grown.inputs, kept, table.inputs, named)
        edited, grown = (
            (grown.with_header(header),) * 2
            if grown is edited
            else (edited.with_header(header), grown.with_header(header))
        )
        forget = with_view(data, table, Selection.of(table.count, affected))
        replaced = np.concatenate([affected[~among(affected, deleted)], added])
        replacement = with_view(data, grown, Selection.of(grown.count, replaced))
        retain = with_view(data, edited, selection.without(affected))
        after = with_view(data, grown, kept)
        copies = table.ids[:0]
        if scan or not is_unread(data):
            after.fingerprint = itemised(data.fingerprint.after(forget.fingerprint, replacement.fingerprint), after)
            copies = _copies(data, named)
            if len(added) and len(named):
                copies = np.append(copies, grown.ids[added[np.isin(grown.content(added), table.content(named))]])
        classes, clients = self._keys("classes"), self._keys("clients")
        return Change(data, forget, replacement, retain, after, classes, columns, copies, grown.ids[added], clients)

    def _with_room(self, data: Dataset) -> Dataset:
        """A language model's new rows may be longer than any that it has, and a frame's may have its first NaN."""
        new = [term.values for term in self._of("x")] + [sample_of(term.values) for term in self._of("additions")]
        table = data.view.table
        inputs = table.inputs.widened(max(map(width_of, new), default=0))
        if any(isinstance(rows, Mixed) for rows in new):
            inputs = inputs.as_mixed(table.names.x)
        if inputs is table.inputs:
            return data
        return with_view(data, table.with_inputs(inputs, table.hashes), data.view.selection)

    def _of(self, *kinds: str) -> list[Term]:
        return [term for kind in kinds for term in self.terms if term.kind == kind]

    def _keys(self, *kinds: str) -> tuple[Any, ...]:
        return _distinct(term.keys for term in self._of(*kinds))

    def _deleted(self, data: Dataset, edited: Table) -> np.ndarray:
        if self._of("subjects") and data.view.table.subjects is None:
            raise RequestError("The data has no subjects. Pass subjects= to ju.Dataset, or name rows by id.")
        found = [_locate(data, term.keys, term.kind) for term in self._of("ids", "subjects")]
        for _, names, *_ in self._of("clients"):
            if data.clients is None:
                raise RequestError("The data has no clients. Pass clients= to ju.Dataset, or name rows by id.")
            _require_all(names, among(names, np.unique(data.clients)), data.clients, "clients")
            found.append(data.view.selection.positions[among(data.clients, names)])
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
            rows = [
                table.inputs.conform(_by_name(term, table), "corrected", in_order(term.header, _order(term, table)))
                for term in new_x
            ]
            positions, x = _merged(data, new_x, rows)
            table = table.with_x(positions, x)
        if new_y := self._of("y"):
            labels = [_by_name(term, table) for term in new_y]
            for y in labels:
                if form_of(y) != form_of(table.y):
                    raise RequestError(f"The corrected labels ({listed(y)}) are not of the kind that the data holds.")
            _require_no_slips(data, [term.values for term in new_y if not term.lenient], "corrected")
            relabelled, y = _merged(data, new_y, labels)
            positions, table = np.union1d(positions, relabelled), table.with_y(relabelled, y)
        return positions, table

    def _grown(self, data: Dataset, edited: Table) -> Table:
        if not (additions := self._of("additions")):
            return edited
        table = with_additions(data, edited, [term.values for term in additions])
        _require_no_slips(data, [term.values.y for term in additions if not term.lenient], "added")
        for kind, keys, lenient, *_ in self._of("subjects", "clients", "classes"):
            new = np.unique(getattr(table, "y" if kind == "classes" else kind)[edited.count :])
            if is_text(new) and kind == "subjects" and not lenient:
                both = np.isin([*map(key_form, new.tolist())], [*map(key_form, keys.tolist())])
            else:
                both = among(new, keys)
            if both.any():
                raise RequestError(
                    f"The request deletes the {kind} {listed(new[both])}, and also adds rows of them. Leave those rows "
                    "out or, if they are meant to stay, add them in the next request."
                )
        return table


def _named(keys: Any, name: Literal["ids", "subjects"], leave_similar: bool) -> tuple[Term]:
    require_choice("leave_similar", leave_similar, (True, False))
    require_all_digits(distinct := sorted_set(as_keys(keys, name)), name)
    return (Term(name, distinct, leave_similar),)


def _distinct(parts: Iterable[np.ndarray]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(value for part in parts for value in part.tolist()))


def _order(correction: Term, table: Table) -> list[int] | None:
    return column_order(correction.names, getattr(table.names, correction.kind), f"The corrected {correction.kind}")


def _by_name(correction: Term, table: Table) -> Batch:
    order = _order(correction, table)
    return correction.values if order is None else correction.values[:, order]


def _require_no_slips(data: Dataset, given: list[np.ndarray], what: str) -> None:
    """Partial data does not show which labels are new."""
    if data.partial or not given or not isinstance(data.y, np.ndarray) or not is_text(data.y):
        return
    # Most labels are among the first rows, and listing them all takes longer than the rest of a request.
    if not (rare := set(_distinct(map(np.unique, given))).difference(data.y[:_FIRST_LABELS].tolist())):
        return
    known = set(np.unique(data.y).tolist())
    for label in sorted(rare - known):
        if near := mistyped(label, sorted(known)):
            raise RequestError(
                f"The {what} label {label!r} is new, but is like {listed(near)}. Spell it as the data does or, if "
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
    if raw.is_raw(table.inputs.sample):
        raise RequestError(
            "The rows are raw texts or images, which have no columns to revoke. To take something out of them, pass "
            "the new rows to ju.Request.corrections."
        )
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
    """For each kind of request that names rows, and each one of that kind that was combined, a mask of its rows."""
    columns = {"ids": rows.ids, "subjects": rows.subjects, "clients": rows.clients, "x": rows.ids, "y": rows.ids}
    return {
        kind: [np.isin(column, term.keys) for term in request.terms if term.kind == kind]
        for kind, column in columns.items()
    }


def counts_columns(term: Term) -> bool:
    """Whether it leans on the order of the data's columns."""
    if term.kind == "columns":
        return not is_text(term.keys)
    if term.kind == "additions":
        x, y, _ = term.values.schema
        return (x is None and getattr(sample_of(term.values), "ndim", 1) == 2) or (
            y is None and getattr(term.values.y, "ndim", 1) == 2
        )
    return term.kind in ("x", "y") and term.names is None and getattr(term.values, "ndim", 1) != 1


def require_placeable(request: Request, data: Schema, model: Schema) -> None:
    """Data without names goes by position, so new values must have their columns in the order that the model knows."""
    for term in request.terms:
        given = term.values.schema._asdict() if term.kind == "additions" else {term.kind: term.names}
        for name in ("x", "y"):
            names = getattr(model, name)
            if getattr(data, name) is None and names is not None and given.get(name) not in (None, names):
                raise RequestError(
                    f"The request's {name} has the columns {listed(given[name] or (), 20)}, but the model's are "
                    f"{listed(names, 20)}, and the data has no names. Put them in the model's order."
                )


def require_request(request: Any) -> None:
    if not isinstance(request, Request):
        raise RequestError(f"request must be a Request, such as ju.Request.rows(ids), not {type(request).__name__}.")
