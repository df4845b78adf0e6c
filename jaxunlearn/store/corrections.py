"""A request to replace values. Only the cells that it gives change, and all that can be refused is refused here."""

import dataclasses
import logging
import os
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError, RequestError, listed
from jaxunlearn.store import naming
from jaxunlearn.store.coding import Coding
from jaxunlearn.store.ledger import Receipt
from jaxunlearn.store.rows import FEATURE, Rows, unique_ids
from jaxunlearn.store.version import Step, Version
from jaxunlearn.tables.arrow import from_numpy, pa, pc, strings
from jaxunlearn.tables.categories import likeness
from jaxunlearn.tables.cells import Cells, Spelling
from jaxunlearn.tables.headers import Names
from jaxunlearn.tables.reader import read_grid

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Correction:
    """The options are those of `Store.correct`."""

    version: Version
    table: Any
    spelling: dict[str, Any]
    blanks: str | None
    allow_new: bool
    row_numbers: bool

    @property
    def files(self) -> list[Path]:
        return [Path(self.table)] if isinstance(self.table, str | os.PathLike) else []

    @property
    def erases(self) -> bool:
        return self.blanks == "erase"

    def step(self) -> Step:
        version, settings, ids = self.version, self.version.settings, self._ids
        if settings.id is None and not self.row_numbers:
            naming.require_row_numbers(version, ids.to_pylist())
        naming.require_known(version, "id", ids.to_pylist(), skip_unknown=False)
        if not self._held:
            raise RequestError(f"{self._cells.source} has no column to correct besides the id.")
        if ignored := [name for name in self._columns if name not in self._held]:
            log.warning("The store does not hold the columns %s, so they are not corrected.", listed(ignored))
        places = pc.index_in(ids, self._near["id"])
        values = {name: self._settled(name, self._values(name), self._stored(name).take(places)) for name in self._held}
        if settings.subject in values:
            named = values[settings.subject].unique().to_pylist()
            if erased := [name for name, by in zip(named, version.erasures("subject", named), strict=True) if by]:
                raise RequestError(f"The subjects {listed(erased)} were erased, and cannot be given rows again.")
        roles = {role: values.pop(name) for name, role in self._roles.items() if name in values}
        replaced = Rows(self._near.table.take(places)).corrected(
            from_numpy(np.arange(len(ids))), roles, values, settings
        )
        after = version.segments.changed(replaced=replaced)
        coding = Coding.of(after.sums, settings)
        self._require_one_spelling(coding)
        return Step("correct", settings, after, coding, ids)

    def wording(self) -> Any:
        spelling = {name: str(value) for name, value in self.spelling.items() if value is not None}
        return ["correct", self.blanks, spelling]

    def contents(self) -> dict[str, Any]:
        order, ids = pc.sort_indices(written := self._cells.text(self._id_column)), written.sort().to_pylist()
        values = {name: self._cells.text(column).take(order).to_pylist() for name, column in self._columns.items()}
        return {"names": ["correct", ids, sorted(values)], "values": [ids, values, self.blanks == "keep"]}

    def was_done_by(self, receipt: Receipt) -> bool:
        """Whether the rows, apart from any that were erased since, have these values."""
        version, ids = self.version, self._ids
        if receipt.action != "correct" or receipt.rows != len(ids):
            return False
        places = pc.index_in(ids, self._near["id"])
        gone = version.erasures("id", ids.filter(places.is_null()).to_pylist())
        if not all(each and each.number > receipt.number for each in gone):
            return False
        for name in self._held:
            values = self._values(name, checked=False)
            asked = pc.and_(places.is_valid(), values.is_valid()) if self.blanks == "keep" else places.is_valid()
            if values.filter(asked).to_pylist() != self._stored(name).take(places).filter(asked).to_pylist():
                return False
        return True

    @cached_property
    def _cells(self) -> Cells:
        settings = self.version.settings
        spelling = Spelling(**settings.spelling | self.spelling)
        grid = read_grid(self.table, expect=[self._id_column], spelling=spelling)
        return Cells(grid, spelling, earlier_marks=settings.marks)

    @property
    def _id_column(self) -> str:
        return self.version.settings.id or "id"

    @cached_property
    def _ids(self) -> Any:
        return strings(naming.as_stored(self.version, "id", unique_ids(self._cells, self._id_column).to_pylist()))

    @cached_property
    def _roles(self) -> dict[str, str]:
        settings = self.version.settings
        return {settings.target: "target"} | ({settings.subject: "subject"} if settings.subject else {})

    @cached_property
    def _columns(self) -> dict[str, str]:
        """The table's columns besides the id, by the store's names for them."""
        version, cells, id_column = self.version, self._cells, self._cells.find(self._id_column)
        known = [self._id_column, *self._roles, *version.coding.encoder.columns, *version.settings.ignored]
        names = Names(known, "The store")
        found = {names.find(name): name for name in cells.names if name != id_column}
        if len(found) < len(cells.names) - 1 or self._id_column in found:
            raise InputError(f"{cells.source} has two columns for one of the store's. Keep one of them.")
        return found

    @cached_property
    def _held(self) -> dict[str, str]:
        inputs = self.version.coding.encoder.positions
        return {name: column for name, column in self._columns.items() if name in inputs or name in self._roles}

    @cached_property
    def _near(self) -> Rows:
        """The stored rows that the table names, and perhaps a few others."""
        return self.version.segments.matching(id=self._ids.to_pylist())

    def _stored(self, name: str) -> Any:
        rows = self._near
        return rows[self._roles[name]] if name in self._roles else rows.written(name)

    def _values(self, name: str, *, checked: bool = True) -> Any:
        """Null where the table has none."""
        settings, cells, column, stored = self.version.settings, self._cells, self._held[name], self._stored(name)
        if name == settings.subject:
            return cells.keys(column, optional=True)
        coding, empty = self.version.coding, name not in self._roles and self.version.segments.is_empty(FEATURE + name)
        known, closed = coding.categories(name, settings), name == settings.target
        respell = partial(known.written, closed=closed, allow_new=self.allow_new) if checked else known.meant
        if name not in settings.text and (empty or not pa.types.is_string(stored.type)):
            cells.refuse_errors(column)
        if closed and not settings.classifies:
            return cells.numbers(column)
        # A column with only markers left is not among the categories, but still holds them.
        if closed or (pa.types.is_string(stored.type) and not empty and name not in settings.text):
            return cells.categories(column, known.values, respell)
        return coding.read(cells, column, name, settings, respell)

    def _settled(self, name: str, values: Any, stored: Any) -> Any:
        """The values, once it is clear what each blank over a stored value means."""
        if self.blanks == "keep":
            return values if stored.null_count == len(stored) else pc.coalesce(values, stored.cast(values.type))
        blank = pc.indices_nonzero(pc.and_(values.is_null(), stored.is_valid()))
        if len(blank) and (self.blanks is None or name in self._roles):
            place = self._cells.place(blank[0].as_py())
            erase = "" if name in self._roles else " or, to erase it, --blanks erase"
            raise RequestError(
                f"{self._cells.source}: {place}, column {self._held[name]!r} has no value, where the store has one. "
                f'To keep what is stored, pass --blanks keep (blanks="keep"){erase}.'
            )
        return values

    def _require_one_spelling(self, coding: Coding) -> None:
        """As a fit would."""
        settings, earlier = self.version.settings, self.version.coding
        for name in sorted(self._held.keys() - {*settings.categorical, settings.subject or ""}):
            old, new = (each.categories(name, settings).values for each in (earlier, coding))
            spellings = {likeness(each): each for each in old & new}
            for value in sorted(new - old):
                if (twin := spellings.setdefault(likeness(value), value)) != value:
                    raise InputError(f"The store spells {value!r} in {name!r} as {twin!r}. Use one spelling.")
