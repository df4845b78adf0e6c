"""How large a table may be. Each limit is checked before the work that it bounds."""

from functools import partial
from pathlib import Path

from jaxunlearn.core.errors import InputError
from jaxunlearn.core.limits import require_memory

# Under 2³¹, so that a column's text always fits one Arrow array.
MOST_BYTES = 2_000_000_000
MOST_ROWS = 20_000_000
MOST_COLUMNS = 20_000
MOST_CELLS = 500_000_000
# A workbook's cells each become a Python object.
MOST_WORKBOOK_BYTES = 1_000_000_000
MOST_WORKBOOK_CELLS = 50_000_000
# calamine keeps a sheet as a full rectangle. Its empty cells may number this many, and ten for each filled one.
MOST_EMPTY_CELLS = 5_000_000
MOST_KEY_CHARACTERS = 256

_ADVICE = "Use a part of it."
# Reading holds about this many copies of a table's text.
_COPIES = 4


def require_within(source: str, count: int, most: int, what: str, advice: str = _ADVICE) -> None:
    if count > most:
        raise InputError(f"{source} has {count:,} {what}, over the limit of {most:,}. {advice}")


def require_shape(source: str, rows: int, columns: int) -> None:
    require_within(source, rows, MOST_ROWS, "rows")
    require_within(source, columns, MOST_COLUMNS, "columns")
    require_within(source, rows * columns, MOST_CELLS, "cells")
    require_memory(f"Reading {source}", 8 * rows * columns, _ADVICE)


def require_bytes(source: str, size: int, most: int, what: str = "bytes when unpacked", advice: str = _ADVICE) -> None:
    require_within(source, size, most, what, advice)
    require_memory(f"Reading {source}", _COPIES * size, advice)


def require_file(path: Path, most_bytes: int, most_lines: int | None = None) -> None:
    """A pipe has no size, and is left unread."""
    try:
        require_bytes(str(path), size := path.stat().st_size, most_bytes, "bytes")
        if most_lines is not None and size > most_lines:
            with path.open("rb") as file:
                lines = sum(block.count(b"\n") for block in iter(partial(file.read, 2**24), b""))
            require_within(str(path), lines, most_lines, "lines")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
