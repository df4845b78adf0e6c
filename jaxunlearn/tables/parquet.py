"""Parquet files, a column at a time. The sizes that they state count a repeated value once, so it is kept packed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError
from jaxunlearn.tables import limits
from jaxunlearn.tables.arrow import pa, pq
from jaxunlearn.tables.columns import Column
from jaxunlearn.tables.frames import arrow_column, arrow_grid
from jaxunlearn.tables.grid import Grid

SUFFIXES = (".parquet", ".pq", ".parq")
_BATCH_BYTES = 2**27


def read_parquet(path: Path, most_bytes: int) -> Grid:
    where = str(path)
    limits.require_file(path, most_bytes)
    try:
        with path.open("rb") as handle:
            file = pq.ParquetFile(handle, page_checksum_verification=True)
            metadata, schema = file.metadata, file.schema_arrow
            groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
            rows = max(metadata.num_rows, sum(group.num_rows for group in groups))
            limits.require_shape(where, rows, metadata.num_columns)
            size = sum(group.total_byte_size for group in groups) + rows * sum(leaf.length for leaf in file.schema)
            limits.require_bytes(where, size, most_bytes)
            packed = pq.ParquetFile(
                handle, metadata=metadata, read_dictionary=range(metadata.num_columns), page_checksum_verification=True
            )
            # A list's length is not bounded by the rows, and no cell of a table is one. Those are left unread.
            flat = {leaf.path for leaf in file.schema if leaf.path == leaf.name}
            columns = []
            for field in schema:
                foreign = getattr(field.type, "extension_name", "arrow.uuid") != "arrow.uuid"
                if field.name not in flat or foreign:
                    columns.append(Column.opaque(np.ones(rows, bool), field.type))
                    continue
                try:
                    values = packed.read([field.name]).column(0)
                except (pa.ArrowException, OSError):
                    # pyarrow cannot keep DELTA_BYTE_ARRAY packed, so that is measured first. Damage raises again.
                    # A column's metadata would name its encoding, but aborts the process if it is damaged.
                    for batch in _batches(file, field.name, groups):
                        size += batch.nbytes
                        limits.require_bytes(where, size, most_bytes, "or more bytes when unpacked")
                    values = file.read([field.name]).column(0)
                # Most files have no checksums, and pyarrow trusts their text and their counts.
                values.validate(full=True)
                if len(values) != rows:
                    raise OSError(f"Column {field.name!r} has {len(values):,} of the {rows:,} rows.")
                columns.append(arrow_column(field, values))
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {str(error).strip()} Export or copy it again.") from error
    return arrow_grid(where, schema, columns)


def _batches(file: Any, name: str, groups: list[Any]) -> Iterator[Any]:
    """Small enough for memory even if each value were as long as a whole row group."""
    longest = max((group.total_byte_size for group in groups), default=1)
    return file.iter_batches(max(1, _BATCH_BYTES // max(longest, 1)), columns=[name], use_threads=False)
