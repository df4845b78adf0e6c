"""A store's rows, in the table's own units: all that it keeps of the table."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.store.settings import Settings
from jaxunlearn.tables.arrow import from_numpy, pa, pc, pq, to_numpy
from jaxunlearn.tables.cells import Cells

# Keeps the table's own column names apart from "id", "subject" and "target".
_FEATURE = "feature:"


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
        return cls(pa.table(columns | {_FEATURE + name: cells.feature(name) for name in inputs}))

    @classmethod
    def read(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(pq.ParquetFile(file, page_checksum_verification=True).read().combine_chunks())

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            pq.write_table(self.table, file, compression="zstd", write_page_checksum=True)

    def __len__(self) -> int:
        return self.table.num_rows

    def __getitem__(self, column: str) -> Any:
        """The column "id", "subject" or "target", as one array."""
        return self.table[column].combine_chunks()

    @cached_property
    def features(self) -> Any:
        names = [name for name in self.table.column_names if name.startswith(_FEATURE)]
        return self.table.select(names).rename_columns([name.removeprefix(_FEATURE) for name in names])

    def where(self, mask: Any) -> Self:
        return type(self)(self.table.filter(mask).combine_chunks())

    def without_features(self, names: Sequence[str]) -> Self:
        return type(self)(self.table.drop_columns([_FEATURE + name for name in names]))

    def corrected(self, places: Any, roles: dict[str, Any], features: dict[str, Any]) -> Self:
        """Each row takes the values at its entry of `places`; where that is null it keeps its own."""
        columns, changed = dict(zip(self.table.column_names, self.table.columns, strict=True)), pc.is_valid(places)
        for name, values in (roles | {_FEATURE + name: values for name, values in features.items()}).items():
            columns[name] = pc.if_else(changed, values.take(places), columns[name].cast(values.type))
        return type(self)(pa.table(columns).combine_chunks())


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
