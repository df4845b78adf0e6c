"""A request to replace values. Only the cells that it gives change, and all that can be refused is refused here."""

import dataclasses
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxunlearn.core.errors import RequestError, listed
from jaxunlearn.store.data.rows import Rows, unique_ids
from jaxunlearn.store.ledger import Receipt
from jaxunlearn.store.models.coding import Coding
from jaxunlearn.store.requests import naming
from jaxunlearn.store.requests.later_table import LaterTable
from jaxunlearn.store.version import Step, Version
from jaxunlearn.tables.arrow import from_numpy, pc, strings

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Correction:
    """The options are those of `Store.correct`."""

    version: Version
    source: Any
    spelling: dict[str, Any]
    blanks: str | None
    allow_new: bool
    row_numbers: bool

    @property
    def files(self) -> list[Path]:
        return self._table.files

    @property
    def erases(self) -> bool:
        return self.blanks == "erase"

    def step(self) -> Step:
        version, settings, ids = self.version, self.version.settings, self._ids
        if settings.id is None and not self.row_numbers:
            naming.require_row_numbers(version, ids.to_pylist())
        naming.require_known(version, "id", ids.to_pylist(), skip_unknown=False)
        if not self._table.held:
            raise RequestError(f"{self._table.cells.source} has no column to correct besides the id.")
        if ignored := [name for name in self._table.columns if name not in self._table.held]:
            log.warning("The store does not hold the columns %s, so they are not corrected.", listed(ignored))
        near = version.segments.matching(id=ids.to_pylist())
        rows = Rows(near.table.take(pc.index_in(ids, near["id"])))
        values = {
            name: self._settled(name, self._values(name), self._table.stored(rows, name)) for name in self._table.held
        }
        if settings.subject in values:
            self._require_none_erased(values[settings.subject])
            self._table.require_zeros_kept("subject", values[settings.subject])
        roles = {role: values.pop(name) for name, role in self._table.roles.items() if name in values}
        replaced = rows.corrected(from_numpy(np.arange(len(ids))), roles, values, settings)
        after = version.segments.changed(replaced=replaced)
        coding = Coding.of(after.sums, settings)
        self._table.require_one_spelling(coding)
        return Step("correct", self._table.with_date_orders(settings), after, coding, ids)

    def wording(self) -> Any:
        return ["correct", self.blanks, self._table.wording]

    def contents(self) -> dict[str, Any]:
        table = self._table
        order, ids = pc.sort_indices(written := table.cells.text(self._id_column)), written.sort().to_pylist()
        values = {name: table.cells.text(column).take(order).to_pylist() for name, column in table.held.items()}
        # Nothing is kept of a column that is not stored. Format 1 hashed those too, so such a hash has its own name.
        part = "values" if len(table.held) == len(table.columns) else "stored values"
        return {"names": ["correct", ids, sorted(table.columns)], part: [ids, values, self.blanks == "keep"]}

    def was_done_by(self, receipt: Receipt) -> bool:
        if receipt.action != "correct" or receipt.rows != len(self._ids):
            return False
        return self._table.is_stored(self._ids, receipt, besides_blanks=self.blanks == "keep")

    @cached_property
    def _table(self) -> LaterTable:
        return LaterTable(self.version, self.source, self.spelling, self.allow_new, self._id_column)

    @property
    def _id_column(self) -> str:
        return self.version.settings.id or "id"

    @cached_property
    def _ids(self) -> Any:
        return strings(naming.as_stored(self.version, "id", unique_ids(self._table.cells, self._id_column).to_pylist()))

    def _values(self, name: str) -> Any:
        """A fit takes #N/A among numbers for a missing value, but here it would erase or keep one by accident."""
        settings, table = self.version.settings, self._table
        if name not in (*settings.text, settings.subject) and not table.holds_categories(name):
            table.cells.refuse_errors(table.held[name])
        return table.values(name)

    def _require_none_erased(self, subjects: Any) -> None:
        if erased := naming.returning(self.version, "subject", subjects.unique().to_pylist()):
            raise RequestError(
                f"The subjects {listed(each.name for each in erased)} were erased, under that spelling or one like "
                "it, and cannot be given rows again by a correction. Only add can bring someone back."
            )

    def _settled(self, name: str, values: Any, stored: Any) -> Any:
        """The values, once it is clear what each blank over a stored value means."""
        if self.blanks == "keep":
            return values if stored.null_count == len(stored) else pc.coalesce(values, stored.cast(values.type))
        blank = pc.indices_nonzero(pc.and_(values.is_null(), stored.is_valid()))
        if len(blank) and (self.blanks is None or name in self._table.roles):
            cells, column = self._table.cells, self._table.held[name]
            place = cells.place(blank[0].as_py())
            erase = "" if name in self._table.roles else " or, to erase it, --blanks erase"
            raise RequestError(
                f"{cells.source}: {place}, column {column!r} has no value, where the store has one. "
                f'To keep what is stored, pass --blanks keep (blanks="keep"){erase}.'
            )
        return values
