"""A store's rows, in the table's own units: all that it keeps of the table."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.store.data import texts
from jaxunlearn.store.difference import Difference
from jaxunlearn.store.settings import Settings
from jaxunlearn.tables.arrow import contiguous, from_numpy, pa, pc, to_numpy
from jaxunlearn.tables.cells import Cells

# Keeps the table's own column names apart from "id", "subject" and "target".
FEATURE = "feature:"
# A column of free text is kept under this, and under the other is what the model reads in its place.
TEXT = "text:"


@dataclasses.dataclass(frozen=True)
class Rows:
    """Text is never dictionary-encoded here, as a dictionary would keep the values of erased rows."""

    table: Any

    @classmethod
    def of(cls, cells: Cells, settings: Settings) -> Self:
        apart = dict.fromkeys(filter(None, (settings.target, settings.id, settings.subject, *settings.ignored)))
        if not (inputs := [name for name in cells.names if name not in apart]):
            raise InputError(f"{cells.source} has no input column besides {listed(apart)}. Drop fewer.")
        columns = {"id": unique_ids(cells, settings.id), "target": _targets(cells, settings)}
        if settings.subject is not None:
            columns["subject"] = cells.keys(settings.subject)
        return cls.given(columns, {name: cells.feature(name) for name in inputs}, settings)

    @classmethod
    def given(cls, roles: dict[str, Any], inputs: dict[str, Any], settings: Settings) -> Self:
        """From the columns "id", "target" and "subject", and the inputs as a table has them."""
        columns = dict(roles)
        for name, values in inputs.items():
            if name in settings.text:
                columns[TEXT + name], values = values, texts.derived(values, settings)
            columns[FEATURE + name] = values
        return cls(pa.table(columns))

    def __len__(self) -> int:
        return self.table.num_rows

    def __getitem__(self, column: str) -> Any:
        """The column "id", "subject" or "target", as one array."""
        return self.table[column].combine_chunks()

    @cached_property
    def features(self) -> Any:
        """The inputs as the model reads them."""
        names = [name for name in self.table.column_names if name.startswith(FEATURE)]
        return self.table.select(names).rename_columns([name.removeprefix(FEATURE) for name in names])

    def written(self, name: str) -> Any:
        """An input as a table has it, as one array."""
        return contiguous(self.table[TEXT + name if TEXT + name in self.table.column_names else FEATURE + name])

    def difference(self, settings: Settings) -> Difference | None:
        """If what the model reads is not what the texts give."""
        for name in self.features.column_names:
            if name in settings.text and not texts.follows(self.features[name], self.written(name), settings):
                return Difference(f"The stored features of {name!r} are not those of its texts.")
        return None

    def where(self, mask: Any) -> Self:
        return type(self)(self.table.filter(mask).combine_chunks())

    def without_features(self, names: Sequence[str]) -> Self:
        gone = {prefix + name for name in names for prefix in (FEATURE, TEXT)}
        return type(self)(self.table.select([name for name in self.table.column_names if name not in gone]))

    def corrected(self, places: Any, roles: dict[str, Any], inputs: dict[str, Any], settings: Settings) -> Self:
        """Each row takes the values at its entry of `places`; where that is null it keeps its own."""
        columns = dict(zip(self.table.column_names, self.table.columns, strict=True))
        changed = to_numpy(places.is_valid(), bool)
        for role, values in roles.items():
            columns[role] = _replaced(columns[role], changed, values.take(places.drop_null()))
        for name, given in inputs.items():
            chosen, values = changed, given.take(places.drop_null())
            if name in settings.text:
                same = to_numpy(pc.equal(values, self.written(name).filter(from_numpy(changed))), bool)
                chosen, values = changed.copy(), values.filter(from_numpy(~same))
                chosen[changed] = ~same
                columns[TEXT + name] = _replaced(columns[TEXT + name], chosen, values)
                values = texts.derived(values, settings)
            columns[FEATURE + name] = _replaced(columns[FEATURE + name], chosen, values)
        return type(self)(pa.table(columns))


def _replaced(column: Any, chosen: np.ndarray, values: Any) -> Any:
    """With `values` at the chosen rows. A column that has none yet takes their type."""
    column = pa.nulls(len(column), values.type) if column.null_count == len(column) else contiguous(column)
    sources = np.arange(len(column))
    sources[chosen] = len(column) + np.arange(len(values))
    return pa.concat_arrays([column, contiguous(values).cast(column.type)]).take(from_numpy(sources))


def row_numbers(cells: Cells) -> Any:
    return from_numpy(cells.positions).cast(pa.string())


def unique_ids(cells: Cells, name: str | None) -> Any:
    if name is None:
        return row_numbers(cells)
    ids = cells.keys(name)
    if len(distinct := ids.unique()) < len(ids):
        second = int(np.flatnonzero(to_numpy(pc.index_in(ids, distinct), np.int32) != np.arange(len(ids)))[0])
        raise InputError(
            f"{cells.source}, {cells.place(second)}: the id {ids[second].as_py()!r} is repeated. An id names one row; "
            "a column that names a person's several rows is the subject."
        )
    return ids


def _targets(cells: Cells, settings: Settings) -> Any:
    if settings.classifies:
        return cells.labels(settings.target)
    values = cells.numbers(settings.target)
    if values.null_count:
        place = cells.place(pc.indices_nonzero(values.is_null())[0].as_py())
        raise InputError(f"{cells.source}, {place}: {settings.target!r} has no value. Fill it in, or remove the row.")
    return values
