"""Tables whose columns come with names and types: Parquet, pyarrow, pandas and mappings."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError
from jaxunlearn.tables import limits
from jaxunlearn.tables.arrow import pyarrow
from jaxunlearn.tables.columns import Column

SUFFIXES = (".parquet", ".pq", ".parq")


def read_frame(source: Any, where: str) -> tuple[list[str], list[Column]]:
    pa = pyarrow()
    if isinstance(source, Path):
        source = _read_parquet(source)
    if isinstance(source, pa.Table | pa.RecordBatch):
        # pandas saves the row numbers of a filtered frame under such a name. They are not data.
        pairs = zip(source.schema.names, source.columns, strict=True)
        named = [(name, values) for name, values in pairs if not re.fullmatch(r"__index_level_\d+__", name)]
    elif isinstance(source, Mapping):
        named = list(source.items())
    elif hasattr(source, "iloc") and hasattr(source, "columns"):
        levels = [name for name in source.index.names if name is not None and name not in source.columns]
        named = [*((name, source.index.get_level_values(name)) for name in levels), *source.items()]
    else:
        raise InputError(
            "A table is a path, a pyarrow Table, a pandas DataFrame or a mapping of names to columns, "
            f"not {type(source).__name__}."
        )
    for name, values in named:
        if isinstance(values, str | bytes | Mapping | set) or not hasattr(values, "__len__"):
            raise InputError(f"{where}: column {name!r} must be a list or array, not {type(values).__name__}.")
        if getattr(values, "ndim", 1) != 1:
            raise InputError(f"{where}: column {name!r} must have one dimension, not the shape {values.shape}.")
        if len(values) != len(named[0][1]):
            raise InputError(
                f"{where}: column {name!r} has {len(values):,} values, but {named[0][0]!r} has {len(named[0][1]):,}."
            )
    if not named:
        raise InputError(f"{where} is empty.")
    limits.require_shape(where, len(named[0][1]), len(named))
    return [str(name).strip() for name, _ in named], [_column(values) for _, values in named]


def _read_parquet(path: Path) -> Any:
    limits.require_file(path, limits.MOST_BYTES)
    try:
        with pyarrow("parquet").ParquetFile(path) as file:
            metadata = file.metadata
            limits.require_shape(str(path), metadata.num_rows, metadata.num_columns)
            unpacked = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
            limits.require_within(str(path), unpacked, limits.MOST_BYTES, "bytes when unpacked")
            return file.read()
    except (pyarrow().ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from error


def _column(values: Any) -> Column:
    pa = pyarrow()
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return Column.from_arrow(values)
    try:
        return Column.from_arrow(pa.array(values, from_pandas=True))
    except (pa.ArrowException, OverflowError):  # a mix of types, such as numbers and "?"
        cells = values.to_numpy(dtype=object, na_value=None) if hasattr(values, "isna") else values
        return Column.from_objects([cell if np.iterable(cell) is False else str(cell) for cell in cells])
