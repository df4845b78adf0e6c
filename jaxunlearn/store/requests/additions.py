"""A request to add rows. All that can be refused is refused here."""

import dataclasses
import json
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxunlearn.core.data.keys import ID_NAME
from jaxunlearn.core.errors import InputError, RequestError, listed
from jaxunlearn.store.data.rows import Rows, unique_ids
from jaxunlearn.store.ledger import Kind, Receipt
from jaxunlearn.store.models.coding import Coding
from jaxunlearn.store.requests import naming
from jaxunlearn.store.requests.later_table import LaterTable
from jaxunlearn.store.settings import Settings
from jaxunlearn.store.version import Step, Version
from jaxunlearn.tables.arrow import pa, pc, strings
from jaxunlearn.tables.categories import likeness
from jaxunlearn.tables.identifiers import INDEX, numbers_rows_otherwise, whole_numbers

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Addition:
    """The options are those of `Store.add`."""

    version: Version
    source: Any
    spelling: dict[str, Any]
    drop: list[str]
    allow_new: bool
    bring_back: bool

    erases = False

    @property
    def files(self) -> list[Path]:
        return self._table.files

    def step(self) -> Step:
        version, table = self.version, self._table
        self._require_columns()
        roles = {"id": self._new_ids(), "target": self._targets()}
        if (subject := version.settings.subject) is not None:
            roles["subject"] = naming.as_new(version, "subject", table.cells.keys(table.held.get(subject, subject)))
            table.require_zeros_kept("subject", roles["subject"])
        returned = self._returned("id", roles["id"]) + self._returned("subject", roles.get("subject", strings([])))
        inputs = {name: table.values(name) for name in version.coding.encoder.columns}
        settings = self._settings(roles["id"])
        after = version.segments.changed(added=Rows.given(roles, inputs, settings))
        table.require_one_spelling(coding := Coding.of(after.sums, settings))
        if ignored := [name for name in table.columns if name not in table.held]:
            log.info("The columns %s were dropped or revoked, so they are not stored.", listed(ignored, 20))
        if settings.id is None:
            log.info("The new rows are numbered from %s to %s.", roles["id"][0], roles["id"][-1])
        return Step("add", settings, after, coding, roles["id"], returned=tuple(sorted(set(returned))))

    def wording(self) -> Any:
        return ["add", self._table.wording]

    def contents(self) -> dict[str, Any]:
        table, cells = self._table, self._table.cells
        ids = [] if table.id_column is None else cells.text(table.id_column).to_pylist()
        # Nothing is kept of a column that is not stored, not even a hash.
        names = sorted(table.held)
        values = [cells.text(table.held[name]).to_pylist() for name in names]
        # A column may be revoked before a retry comes, so the columns are not among the names.
        rows = sorted(map(json.dumps, zip(*([ids] if ids else []), *values, strict=True)))
        return {"names": ["add", len(cells), sorted(ids)], "values": [names, rows]}

    def was_done_by(self, receipt: Receipt) -> bool:
        """Whether the rows, apart from any that were erased since, are in the store with these values."""
        table = self._table
        if receipt.action != "add" or receipt.rows != len(table.cells):
            return False
        self._require_columns()
        if table.id_column is not None:
            return table.is_stored(naming.as_new(self.version, "id", unique_ids(table.cells, table.id_column)), receipt)
        since = sum(each.rows for each in self.version.receipts[receipt.number :] if each.action == "add")
        first = self._next_number() - since
        return table.is_stored(strings(map(str, range(first, first + receipt.rows))), receipt)

    @cached_property
    def _table(self) -> LaterTable:
        return LaterTable(
            self.version, self.source, self.spelling, self.allow_new, self.version.settings.id, self._needed, self.drop
        )

    @cached_property
    def _needed(self) -> list[str]:
        """Besides the id."""
        settings = self.version.settings
        names = [settings.target, settings.subject, *self.version.coding.encoder.columns]
        return [name for name in names if name is not None and name != settings.id]

    def _require_columns(self) -> None:
        cells, id_column = self._table.cells, self._table.id_column
        if missing := [name for name in (id_column, *self._needed) if name is not None and not cells.has(name)]:
            raise InputError(
                f"{cells.source} lacks the columns {listed(missing, 20)}. New rows need every column that the store "
                "holds: add them, with empty cells for an input that has no value."
            )
        dropped, known = list(map(cells.find, self.drop)), self._table.known
        if needed := [name for name in (id_column, *self._needed) if name is not None and cells.find(name) in dropped]:
            raise InputError(f"The store holds {listed(needed)}, so new rows cannot drop that. Leave its cells empty.")
        if extra := [name for name in cells.names if name not in dropped and not known.candidates(name)]:
            raise InputError(
                f"{cells.source} has the columns {listed(extra, 20)}, which the store was not fitted with. To leave "
                "them out, list them under drop (--drop); to learn from them, fit a new store."
            )
        if shared := [name for name in self._needed if name not in self._table.held]:
            raise InputError(
                f"{cells.source} has one column for {listed(shared)} and another of the store's. Give each."
            )

    def _new_ids(self) -> Any:
        version, table = self.version, self._table
        if table.id_column is None:
            return self._unused_numbers(len(table.cells))
        names = (ids := naming.as_new(version, "id", unique_ids(table.cells, table.id_column))).to_pylist()
        if held := naming.held(version, "id", names):
            places = [at for at, name in enumerate(names) if name in held]
            raise RequestError(
                f"{table.cells.source}, {table.cells.place(places[0])}: {len(places):,} of {len(names):,} ids are in "
                f"the store already: {listed(names[at] for at in places)}. Nothing was changed. Leave those rows out "
                "or, to change their values, use correct."
            )
        table.require_zeros_kept("id", ids)
        return ids

    def _next_number(self) -> int:
        if (source := self.version.settings.source) and source.numbered is not None:
            return source.numbered
        # The fitted table's empty rows took numbers too, so an erased row may have had a still higher one.
        highest = pc.max(self.version.segments.column("id").cast(pa.int64())).as_py()
        return max(self.version.ledger.rows_taken(), highest + 1)

    def _unused_numbers(self, count: int) -> Any:
        start, numbers = self._next_number(), list[str]()
        while len(numbers) < count:
            tried = list(map(str, range(start, start := start + count)))
            numbers += [each for each, by in zip(tried, self.version.erasures("id", tried), strict=True) if by is None]
        return strings(numbers[:count])

    def _targets(self) -> Any:
        settings, classes, table = self.version.settings, self.version.coding.classes, self._table
        column, values = table.held[settings.target], table.values(settings.target)
        # Among classes that are numbers, a fit takes a marker such as NA for a missing value, and refuses other text.
        numeric = classes and all(isinstance(likeness(each), float) for each in classes)
        checked = table.cells.numbers(column) if numeric and settings.target not in settings.categorical else values
        if checked.null_count:
            place = table.cells.place(pc.indices_nonzero(checked.is_null())[0].as_py())
            raise InputError(
                f"{table.cells.source}, {place}: {settings.target!r} has no value. Fill it in, or remove the row."
            )
        return values

    def _returned(self, kind: Kind, keys: Any) -> list[str]:
        """The keyed hashes of those who were erased, if they may come back."""
        if getattr(self.version.settings, kind) is None:
            return []
        if not (found := naming.returning(self.version, kind, keys.unique().to_pylist())):
            return []
        names, requests = listed(each.name for each in found), listed({each.erased_by.request_id: 0 for each in found})
        if not self.bring_back:
            raise RequestError(
                f"{self._table.cells.source} has the {kind}s {names}, who were erased, under that spelling or one like "
                f"it, by the requests {requests}. Nothing was changed. Leave their rows out or, if they are meant to "
                "be in the store again, pass --bring-back (bring_back=True)."
            )
        log.warning("This brings back the %ss %s, which the requests %s erased.", kind, names, requests)
        return [digest for each in found for digest in each.hashes]

    def _settings(self, ids: Any) -> Settings:
        """With what this table shows and the fitted one did not, once its values have been read."""
        settings, table, cells = self.version.settings, self._table, self._table.cells
        if (source := settings.source) is None:
            return settings
        numberings = dict(source.numberings)
        if settings.id is None:
            texts = {name: cells.text(column) for name, column in table.columns.items() if name not in table.held}
            positions = whole_numbers(ids)
            source = dataclasses.replace(source, numbered=int(positions[-1]) + 1)
            if cells.index is not None and (whole_numbers(cells.index) != cells.positions).any():
                texts[INDEX] = cells.index
            for name, text in texts.items():
                # In a few rows, any column has numbers that all differ.
                is_named = name == INDEX or name in numberings or ID_NAME.search(name)
                if is_named and numbers_rows_otherwise(name, numbers := whole_numbers(text), positions):
                    numberings[name] = numberings.get(name, False) or bool((numbers <= positions[-1]).any())
        source = dataclasses.replace(source, decimal=source.decimal or cells.decimal, numberings=numberings)
        return table.with_date_orders(dataclasses.replace(settings, source=source))
