"""A table that comes after the fit, to correct rows or to add some. It is read as the fitted one was."""

import dataclasses
import os
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.store.data.rows import FEATURE, Rows
from jaxunlearn.store.ledger import Receipt
from jaxunlearn.store.models.coding import Coding
from jaxunlearn.store.requests import naming
from jaxunlearn.store.settings import Settings
from jaxunlearn.store.version import Version
from jaxunlearn.tables.arrow import from_numpy, pa, pc
from jaxunlearn.tables.categories import likeness
from jaxunlearn.tables.cells import Cells, Spelling
from jaxunlearn.tables.encoder import MOST_CATEGORIES
from jaxunlearn.tables.headers import Names
from jaxunlearn.tables.reader import read_grid


@dataclasses.dataclass(frozen=True)
class LaterTable:
    """
    Attributes:
        id_column: The name of the one that it must have, if any.
        expect: Further names by which to know its header.
        drop: Columns to pass over, which the store does not know.
        allow_new: As in `Store.correct`.
    """

    version: Version
    source: Any
    spelling: dict[str, Any]
    allow_new: bool
    id_column: str | None
    expect: Sequence[str] = ()
    drop: Sequence[str] = ()

    @property
    def files(self) -> list[Path]:
        return [Path(self.source)] if isinstance(self.source, str | os.PathLike) else []

    @property
    def wording(self) -> dict[str, str]:
        return {name: str(value) for name, value in self.spelling.items() if value is not None}

    @cached_property
    def cells(self) -> Cells:
        settings = self.version.settings
        spelling = Spelling(**settings.spelling | self.spelling)
        grid = read_grid(self.source, expect=[*filter(None, [self.id_column]), *self.expect], spelling=spelling)
        return Cells(grid, spelling, earlier_marks=settings.marks)

    @cached_property
    def roles(self) -> dict[str, str]:
        settings = self.version.settings
        return {settings.target: "target"} | ({settings.subject: "subject"} if settings.subject else {})

    @cached_property
    def known(self) -> Names:
        """The store's columns, with those that it does not keep."""
        own = [*filter(None, [self.id_column]), *self.roles, *self.version.coding.encoder.columns]
        return Names([*own, *self.version.settings.ignored], "The store")

    @cached_property
    def columns(self) -> dict[str, str]:
        """Its columns besides the id, by the store's names for them."""
        cells = self.cells
        apart = {cells.find(name) for name in (self.id_column, *self.drop) if name is not None}
        found = {self.known.find(name): name for name in cells.names if name not in apart}
        if len(found) < len(cells.names) - len(apart) or self.id_column in found:
            raise InputError(f"{cells.source} has two columns for one of the store's. Keep one of them.")
        return found

    @cached_property
    def held(self) -> dict[str, str]:
        """Those that the store keeps."""
        inputs = self.version.coding.encoder.positions
        return {name: column for name, column in self.columns.items() if name in inputs or name in self.roles}

    def holds_categories(self, name: str) -> bool:
        """Or classes. A column with only markers left is not among the coding's categories, but still holds them."""
        settings, segments = self.version.settings, self.version.segments
        if name in self.roles:
            return name == settings.target and settings.classifies
        is_string = pa.types.is_string(segments.schema.field(FEATURE + name).type)
        return is_string and name not in settings.text and not segments.is_empty(FEATURE + name)

    def values(self, name: str, *, checked: bool = True) -> Any:
        """Null where it has none. Unless they are `checked`, new categories and classes pass."""
        settings, coding, cells, column = self.version.settings, self.version.coding, self.cells, self.held[name]
        if name == settings.subject:
            return cells.keys(column, optional=True)
        known, closed = coding.categories(name, settings), name == settings.target
        respell = partial(known.written, closed=closed, allow_new=self.allow_new) if checked else known.meant
        if self.holds_categories(name):
            # Each new value is compared with every known one. Twice the limit leaves room for other spellings.
            if (count := len(cells.text(column).unique())) > 2 * MOST_CATEGORIES:
                raise InputError(
                    f"{cells.source}: column {column!r} has {count:,} different values, over the limit of "
                    f"{MOST_CATEGORIES:,} categories. Check that it is the store's {name!r}."
                )
            return cells.categories(column, known.values, respell)
        return cells.numbers(column) if closed else coding.read(cells, column, name, settings, respell)

    def with_date_orders(self, settings: Settings) -> Settings:
        """With those of the values that have been read. A column that has now come in both orders has neither."""
        if (source := settings.source) is None:
            return settings
        orders, shown = dict(source.date_orders), self.cells.date_orders
        for name, column in self.held.items():
            if column in shown:
                orders[name] = shown[column] if orders.get(name, shown[column]) == shown[column] else None
        return dataclasses.replace(settings, source=dataclasses.replace(source, date_orders=orders))

    def stored(self, rows: Rows, name: str) -> Any:
        return rows[self.roles[name]] if name in self.roles else rows.written(name)

    def is_stored(self, ids: Any, receipt: Receipt, *, besides_blanks: bool = False) -> bool:
        """Whether the rows with these ids have its values, apart from any that were erased after that receipt."""
        names = ids.to_pylist()
        rows, erasures = self.version.segments.matching(id=names), self.version.erasures("id", names)
        places = pc.index_in(ids, rows["id"])
        stayed = from_numpy(np.array([by is None or by.number < receipt.number for by in erasures]))
        if places.filter(stayed).null_count:
            return False
        for name in self.held:
            values = self.values(name, checked=False)
            if receipt.action == "add" and self.roles.get(name) == "subject":
                values = naming.as_new(self.version, "subject", values) if not values.null_count else values
            asked = pc.and_(stayed, values.is_valid()) if besides_blanks else stayed
            if values.filter(asked).to_pylist() != self.stored(rows, name).take(places.filter(asked)).to_pylist():
                return False
        return True

    def require_zeros_kept(self, kind: str, keys: Any) -> None:
        """A spreadsheet turns "007" into "7", whose rows an erasure of "007" would leave."""
        if not self.allow_new and (pairs := naming.padded_otherwise(self.version, kind, keys.unique().to_pylist())):
            raise InputError(
                f"{self.cells.source} has the new {kind}s {listed(pairs)}, which differ only in leading zeros from the "
                f"store's {listed(pairs.values())}. Nothing was changed. Write them as the store has them or, if they "
                "are others, pass --allow-new (allow_new=True)."
            )

    def require_one_spelling(self, coding: Coding) -> None:
        """Of the categories that the store would have, as a fit does."""
        settings, earlier = self.version.settings, self.version.coding
        for name in sorted(self.held.keys() - {*settings.categorical, settings.subject or ""}):
            old, new = (each.categories(name, settings).values for each in (earlier, coding))
            spellings = {likeness(each): each for each in old & new}
            for value in sorted(new - old):
                if (twin := spellings.setdefault(likeness(value), value)) != value:
                    raise InputError(f"The store spells {value!r} in {name!r} as {twin!r}. Use one spelling.")
