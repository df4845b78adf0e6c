"""How large a table may be. Each limit is checked before the work that it bounds."""

from pathlib import Path

from jaxunlearn.core.errors import InputError

# Under 2³¹, so that a column's text always fits one Arrow array.
MOST_BYTES = 2_000_000_000
MOST_ROWS = 20_000_000
MOST_COLUMNS = 20_000
MOST_CELLS = 500_000_000
# A workbook's cells each become a Python object.
MOST_WORKBOOK_BYTES = 1_000_000_000
MOST_WORKBOOK_CELLS = 50_000_000
MOST_KEY_CHARACTERS = 256


def require_within(source: str, count: int, most: int, what: str, advice: str = "Use a part of it.") -> None:
    if count > most:
        raise InputError(f"{source} has {count:,} {what}, over the limit of {most:,}. {advice}")


def require_shape(source: str, rows: int, columns: int) -> None:
    require_within(source, rows, MOST_ROWS, "rows")
    require_within(source, columns, MOST_COLUMNS, "columns")
    require_within(source, rows * columns, MOST_CELLS, "cells")


def require_file(path: Path, most_bytes: int) -> None:
    try:
        with path.open("rb") as file:
            size = file.seek(0, 2)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    require_within(str(path), size, most_bytes, "bytes")
