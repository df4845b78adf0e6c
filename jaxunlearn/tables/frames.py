"""Tables in memory, whose columns come with names and types: pyarrow, pandas and mappings."""

import datetime
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError
from jaxunlearn.tables import limits
from jaxunlearn.tables.arrow import from_numpy, pa, to_numpy
from jaxunlearn.tables.columns import Column
from jaxunlearn.tables.grid import Grid

_WHERE = "The table"
# A name of None is that of an index that has none.
_Named = list[tuple[Any, Column]]


def read_frame(source: Any) -> Grid:
    if isinstance(source, pa.Table | pa.RecordBatch):
        limits.require_shape(_WHERE, source.num_rows, source.num_columns)
        return arrow_grid(_WHERE, source.schema, list(map(arrow_column, source.schema, source.columns)))
    if not isinstance(source, Mapping) and not (hasattr(source, "iloc") and hasattr(source, "columns")):
        raise InputError(
            "A table is a path, a pyarrow Table, a pandas DataFrame or a mapping of names to columns, "
            f"not {type(source).__name__}."
        )
    named: list[tuple[Any, Any]] = [(str(name), values) for name, values in source.items()]
    _require_rectangle(named)
    if indexes := [(name, values.index) for name, values in named if hasattr(values, "iloc")]:
        first, index = indexes[0]
        if other := next((name for name, each in indexes if not each.equals(index)), None):
            raise InputError(
                f"{_WHERE}: the columns {first!r} and {other!r} have different indexes, so their rows could be paired "
                "by label or by position. Make a DataFrame of them, or pass their values."
            )
        taken = dict(named)
        levels = [(None if name in taken else name, index.get_level_values(at)) for at, name in enumerate(index.names)]
        named = levels + named
    return _grid(_WHERE, [(name, _column(name, values)) for name, values in named], 0 if indexes else None)


def arrow_column(field: Any, values: Any) -> Column:
    # pyarrow hands over the bare storage of an extension type that nobody has registered.
    if (extension := (field.metadata or {}).get(b"ARROW:extension:name")) and extension != b"arrow.uuid":
        return Column.opaque(to_numpy(values.is_valid(), bool), extension.decode(errors="replace"))
    return Column.from_arrow(values)


def arrow_grid(where: str, schema: Any, columns: Sequence[Column]) -> Grid:
    names = [None if re.fullmatch(r"__index_level_\d+__", name) else name for name in schema.names]
    named: _Named = list(zip(names, columns, strict=True))
    level = None
    try:
        for index in (schema.pandas_metadata or {}).get("index_columns", ())[:1] if named else ():
            if not isinstance(index, dict):
                level = schema.names.index(index) if index in schema.names else None
            # pandas keeps an evenly spaced index, such as the ids 1 to 40, only here.
            elif len(labels := range(index["start"], index["stop"], index["step"])) == len(columns[0].codes):
                values, level = from_numpy(np.arange(labels.start, labels.stop, labels.step)), 0
                named.insert(0, (None if index["name"] in names else index["name"], Column.from_arrow(values)))
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{where} has pandas metadata that cannot be read: {error!r}. Save it again.") from error
    return _grid(where, named, level)


def _grid(where: str, named: _Named, level: int | None) -> Grid:
    """`level` is where the index's first level is among the columns."""
    index = next((column for name, column in named if name is None), None if level is None else named[level][1])
    if not (named := [(str(name).strip(), column) for name, column in named if name is not None]):
        raise InputError(f"{where} is empty.")
    header, columns = zip(*named, strict=True)
    return Grid(where, header, columns, np.arange(len(columns[0].codes)) + 1, index)


def _require_rectangle(named: list[tuple[str, Any]]) -> None:
    for name, values in named:
        if isinstance(values, str | bytes | Mapping | set) or not hasattr(values, "__len__"):
            raise InputError(f"{_WHERE}: column {name!r} must be a list or array, not {type(values).__name__}.")
        if getattr(values, "ndim", 1) != 1:
            raise InputError(f"{_WHERE}: column {name!r} must have one dimension, not the shape {values.shape}.")
        if len(values) != len(named[0][1]):
            raise InputError(
                f"{_WHERE}: column {name!r} has {len(values):,} values, but {named[0][0]!r} has {len(named[0][1]):,}."
            )
    limits.require_shape(_WHERE, len(named[0][1]) if named else 0, len(named))


def _column(name: str | None, values: Any) -> Column:
    try:
        if (array := _as_arrow(values)) is not None:
            return Column.from_arrow(array)
        cells = values.to_numpy(dtype=object, na_value=None) if hasattr(values, "isna") else values
        return Column.from_objects([cell if np.iterable(cell) is False else str(cell) for cell in cells])
    except UnicodeEncodeError as error:
        raise InputError(f"{_WHERE}: column {name!r} has half of a character, which is not valid text.") from error


def _as_arrow(values: Any) -> Any:
    """None for a mix of types, such as numbers and "?", and for periods and intervals, which only pandas can spell."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return None
    # If a date comes first, pyarrow drops the time of each datetime after it.
    if pa.types.is_date(array.type) and any(isinstance(each, datetime.datetime) for each in values):
        return None
    return None if isinstance(getattr(array.type, "value_type", array.type), pa.BaseExtensionType) else array
