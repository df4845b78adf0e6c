"""All of a store's rows: which segment holds each, how names are found, and which segments a change makes again.

A row's segment follows from a hash of its subject or else its id, so one person is in one segment, and the sizes of the
segments do not show where in the table an erased row stood. Later rows wait in one tail until all are dealt again.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from jaxunlearn.core.errors import InputError
from jaxunlearn.store.data import index
from jaxunlearn.store.data.parts import Part, side_by_side
from jaxunlearn.store.data.rows import FEATURE, Rows
from jaxunlearn.store.data.segment import Segment
from jaxunlearn.store.data.sums import Sums
from jaxunlearn.store.settings import Settings
from jaxunlearn.tables.arrow import contiguous, from_numpy, pa, pc, strings, to_numpy

# Every request opens each segment, and rewrites one. These keep both costs small.
LEAST_ROWS, MOST_SEGMENTS = 3_000, 64
# With a segment of its own and the tail, one person is then in about 4 % of the rows.
_TAIL_SHARE = 1 / 40


class _Draft(NamedTuple):
    """A segment that is yet to be made."""

    rows: Rows
    tail: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Segments:
    """None is empty, and all have the same columns."""

    each: tuple[Segment, ...]
    settings: Settings

    @classmethod
    def of(cls, rows: Rows, settings: Settings) -> "Segments":
        table = rows.table.combine_chunks()

        def segment(places: np.ndarray) -> Segment:
            return Segment.of(Rows(table.take(from_numpy(places))), settings)

        dealt = _dealt(rows["id" if settings.subject is None else "subject"])
        return cls(tuple(side_by_side(segment, dealt)), settings)

    def __iter__(self) -> Iterator[Segment]:
        return iter(self.each)

    @property
    def count(self) -> int:
        return sum(map(len, self.each))

    @cached_property
    def sums(self) -> Sums:
        return Sums.merged([each.sums for each in self.each])

    @property
    def rows(self) -> Rows:
        """All of them, which takes decoding."""
        return _joined([each.rows for each in self.fetched("inputs", "names")])

    @property
    def schema(self) -> Any:
        return self.none.table.schema

    def fetched(self, *roles: str) -> "Segments":
        """With those files of every segment read and checked, on all cores."""
        side_by_side(Part.read, [each.parts[role] for each in self.each for role in roles])
        return self

    def column(self, name: str) -> Any:
        """A whole column of `Rows.table`."""
        return pa.concat_arrays([each.column(name) for each in self.each])

    def is_empty(self, name: str) -> bool:
        """Whether no row has a value in that column of `Rows.table`."""
        return all(each.column(name).null_count == len(each) for each in self.each)

    def matching(self, **names: Iterable[str]) -> Rows:
        """Every row whose `id` or `subject` is spelt like one of those names, and perhaps a few others."""
        found = [dict(self._found(kind, strings(each))) for kind, each in names.items()]
        places = {each: [some[each] for some in found if each in some] for each in self.each}
        pieces = [each.at(reduce(np.union1d, some)) for each, some in places.items() if some]
        return _joined(pieces) if pieces else self.none

    def names_matching(self, kind: str, names: Iterable[str]) -> Any:
        """The ids or the subjects of the rows that match by them."""
        found = [each.column(kind, places) for each, places in self._found(kind, strings(names))]
        return pa.concat_arrays([strings([]), *found])

    def changed(
        self,
        *,
        removed: Any = None,
        replaced: Rows | None = None,
        added: Rows | None = None,
        revoked: Sequence[str] = (),
    ) -> "Segments":
        """Those that the change does not touch are kept as they are, unread.

        Args:
            removed: The ids of rows to take out, as an Arrow array.
            replaced: Whole rows, each to take the place of the one that has its id.
            added: Rows with new ids.
            revoked: Input columns to take out.
        """
        schema = self._schema_with([each for each in (replaced, added) if each is not None])
        replaced, added = (_cast(self.none if each is None else each, schema) for each in (replaced, added))
        # For each id, the place of its replacement; −1 if it goes.
        fates = {name: at for at, name in enumerate(replaced["id"].to_pylist())}
        fates |= dict.fromkeys([] if removed is None else removed.to_pylist(), -1)
        found, kept, later = dict(self._found("id", strings(fates))), list[Segment | _Draft](), list[Rows]()
        for segment in self.each:
            near = found.get(segment)
            named = () if near is None else zip(near.tolist(), segment.column("id", near).to_pylist(), strict=True)
            own = {at: fates[name] for at, name in named if name in fates}
            if not own and not revoked and schema == self.schema:
                kept.append(segment)
                continue
            rows, moved = _edited(_cast(segment.rows, schema), own, replaced)
            # Left here, a row would still show something of the subject that it had.
            if moved.any() and len(self.each) > 1 and not segment.tail:
                later.append(rows.where(from_numpy(moved)))
                rows = rows.where(from_numpy(~moved))
            if len(rows):
                kept.append(_Draft(rows, segment.tail))
        return self._assembled(kept, [*later, added] if len(added) else later, revoked)

    def _assembled(self, kept: list[Segment | _Draft], later: list[Rows], revoked: Sequence[str]) -> "Segments":
        """`later` rows join the tail."""

        def made(each: Segment | _Draft) -> Segment:
            if isinstance(each, Segment):
                return each
            return Segment.of(each.rows.without_features(revoked), self.settings, tail=each.tail)

        if later:
            waiting = _joined([*(each.rows for each in kept if each.tail), *later])
            kept = [*(each for each in kept if not each.tail), _Draft(waiting, tail=True)]
            if len(waiting) > _TAIL_SHARE * self.count:
                return Segments.of(_joined([each.rows for each in kept]).without_features(revoked), self.settings)
        return Segments(tuple(side_by_side(made, kept)), self.settings)

    def _found(self, kind: str, names: Any) -> Iterator[tuple[Segment, np.ndarray]]:
        wanted = np.sort(index.hashes(names))
        for each in self.each if len(wanted) else ():
            if len(places := index.among(each.hashes(kind), wanted)):
                yield each, places

    def _schema_with(self, incoming: list[Rows]) -> Any:
        """A column that has no values takes the type of the first that it is given."""
        schema = self.schema
        for table in (each.table for each in incoming):
            for at, field in enumerate(schema):
                if (given := table[field.name]).type != field.type and given.null_count < len(given):
                    if not self.is_empty(field.name):
                        name = field.name.removeprefix(FEATURE)
                        raise InputError(f"The store holds {name!r} as {field.type}, and cannot take {given.type}.")
                    schema = schema.set(at, field.with_type(given.type))
        return schema

    @cached_property
    def none(self) -> Rows:
        """The columns, with no rows."""
        return self.each[0].none


def _dealt(keys: Any) -> list[np.ndarray]:
    """The rows of each segment, in the table's order."""
    if (count := min(len(keys) // LEAST_ROWS, MOST_SEGMENTS)) < 2:
        return [np.arange(len(keys))]
    hashes, dealt = index.hashes(keys), list[np.ndarray]()
    numbers = (hashes % count).astype(np.uint8)
    for places in np.split(np.argsort(numbers, kind="stable"), np.bincount(numbers).cumsum()[:-1]):
        # One subject with very many rows must not make the requests of its neighbours dear.
        if (pieces := len(places) * count // len(keys)) > 1:
            dealt += map(np.sort, np.array_split(places[np.argsort(hashes[places], kind="stable")], pieces))
        elif len(places):
            dealt.append(places)
    return dealt


def _edited(rows: Rows, fates: dict[int, int], replacements: Rows) -> tuple[Rows, np.ndarray]:
    """The rows after those fates, and which of them now have another subject."""
    places, chosen = (np.fromiter(each, np.int64, len(fates)) for each in (fates, fates.values()))
    sources, swapped = np.arange(len(rows)), chosen >= 0
    sources[places] = np.where(swapped, len(rows) - 1 + swapped.cumsum(), -1)
    both, stays = _joined([rows, _taken(replacements, chosen[swapped])]), sources >= 0
    after = _taken(both, sources[stays])
    if "subject" not in rows.table.column_names:
        return after, np.zeros(len(after), bool)
    return after, to_numpy(pc.not_equal(after["subject"], rows["subject"].filter(from_numpy(stays))), bool)


def _joined(pieces: list[Rows]) -> Rows:
    return Rows(pa.concat_tables([each.table for each in pieces]).combine_chunks())


def _taken(rows: Rows, places: np.ndarray) -> Rows:
    return Rows(rows.table.take(from_numpy(places)))


def _cast(rows: Rows, schema: Any) -> Rows:
    """Only a column with no values can be of another type."""
    columns = [contiguous(rows.table[field.name]) for field in schema]
    pairs = zip(columns, schema.types, strict=True)
    return Rows(pa.table([each if each.type == kind else pa.nulls(len(each), kind) for each, kind in pairs], schema))
