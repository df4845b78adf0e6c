"""The one reader of tables, whatever their format. `cells.py` decides what the cells mean."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.tables import frames, workbooks
from jaxunlearn.tables.cells import Cells, Spelling
from jaxunlearn.tables.delimited import UNSPLIT, Delimited
from jaxunlearn.tables.headers import Line, best_header, find_name, given_header, no_header
from jaxunlearn.tables.workbooks import Sheet

__all__ = ["Cells", "Spelling", "find_name", "read_keys", "read_table"]

log = logging.getLogger(__name__)

_PLAIN = Spelling()


def read_table(source: Any, *, expect: Sequence[str], spelling: Spelling = _PLAIN) -> Cells:
    """Read a table.

    Args:
        source: A pyarrow Table, a pandas DataFrame, a mapping of names to columns, or a path. A path that does not
            end as Parquet or a workbook does is delimited text.
        expect: Names that the header may have. In a text file or a sheet, the header is the line with the most of
            them, which settles the separator and passes over any title.
        spelling: What the file cannot say for itself.
    """
    if isinstance(source, str | os.PathLike):
        source = Path(source)
    suffix = source.suffix.lower() if isinstance(source, Path) else None
    where = "The table" if suffix is None else str(source)
    if spelling.sheet is not None and suffix not in workbooks.SUFFIXES:
        raise InputError(f"{where} is not a workbook, so it has no sheet {spelling.sheet!r}. Omit sheet.")
    if suffix is None or suffix in frames.SUFFIXES:
        if spelling.columns is not None:
            raise InputError(f"{where} names its own columns. columns is for files without a header: omit it.")
        names, columns = frames.read_frame(source, where)
        return Cells(where, names, columns, np.arange(len(columns[0].codes)) + 1, spelling)
    pages = _pages(source, spelling.sheet)
    if spelling.columns is not None:
        page = _only(source, pages, "that are not empty", "Choose one with sheet.")
        return _cells(page, given_header(page.source, page.top, spelling.columns), spelling)
    headers = {page: header for page in pages if (header := best_header(page.top, expect))}
    if not headers:
        raise no_header(where, [line for page in pages for line in page.top], expect)
    page = _only(source, list(headers), "with a matching header", "Choose one with sheet.")
    return _cells(page, headers[page], spelling)


def read_keys(path: str | os.PathLike[str], names: Sequence[str]) -> tuple[str | None, list[str]]:
    """Read one key a line, or a table whose header has one of `names`. Returns that name, if any, and the keys.

    A line that may be a title or a header but is not clearly one is kept: an unknown key gets noticed, and a person
    who was passed over does not.
    """
    path = Path(path)
    if path.suffix.lower() in frames.SUFFIXES:
        return _key_column(read_table(path, expect=names), names)
    page = _only(path, _pages(path, None), "that are not empty", "Save the list as a file of its own.")
    header = best_header(page.top, names)
    if header is None or (len(header.filled) == 1 and header.row > page.top[0].row):
        return None, _bare_keys(page, names)
    name, keys = _key_column(_cells(page, header, _PLAIN), names)
    return name, _keys_above(page, header, keys) + keys


def _pages(path: Path, sheet: str | None) -> list[Delimited | Sheet]:
    is_workbook = path.suffix.lower() in workbooks.SUFFIXES
    pages: Sequence[Delimited | Sheet] = workbooks.read_sheets(path, sheet) if is_workbook else [Delimited(path)]
    if filled := [page for page in pages if page.top]:
        return filled
    raise InputError(f"{pages[0].source if len(pages) == 1 else path} is empty.")


def _only(path: Path, pages: Sequence[Delimited | Sheet], which: str, advice: str) -> Delimited | Sheet:
    if len(pages) > 1:
        names = [page.name for page in pages if isinstance(page, Sheet)]
        raise InputError(f"{path} has {len(pages)} sheets {which}: {listed(names)}. {advice}")
    return pages[0]


def _cells(page: Delimited | Sheet, header: Line, spelling: Spelling) -> Cells:
    # Spreadsheets write semicolons where the comma is the decimal mark.
    return Cells(page.source, header.fields, *page.below(header), spelling, "," if header.separator == ";" else ".")


def _key_column(cells: Cells, names: Sequence[str]) -> tuple[str, list[str]]:
    found = {cells.find(name): name for name in reversed(names) if cells.has(name)}
    if not found:
        raise InputError(f"{cells.source} has none of the columns {listed(names)}, only {listed(cells.names, 15)}.")
    if len(found) > 1:
        raise InputError(
            f"{cells.source} has both {' and '.join(map(repr, reversed(found)))}, so it is not clear which says "
            "what to erase. Keep one of these columns."
        )
    ((column, name),) = found.items()
    return name, cells.keys(column).to_pylist()


def _bare_keys(page: Delimited | Sheet, names: Sequence[str]) -> list[str]:
    first = page.top[0]
    if isinstance(page, Sheet) and len(first.fields) > 1:
        raise InputError(
            f"{page.source} has several columns, and no header with one of {listed(names)}. "
            "Name the column of keys, or remove the others."
        )
    return _cells(page, Line(first.row - 1, ["key"], UNSPLIT), _PLAIN).keys("key").to_pylist()


def _keys_above(page: Delimited | Sheet, header: Line, keys: list[str]) -> list[str]:
    """The lines above a header that could be keys. A title is clearly one if it has spaces and no key does."""
    # A line's split at the header's separator comes after its unsplit reading, and replaces it.
    above = {
        line.row: line for line in page.top if line.row < header.row and line.separator in (UNSPLIT, header.separator)
    }
    spaced = any(" " in key for key in keys)
    doubtful = [line for line in above.values() if spaced or not any(" " in field for field in line.filled)]
    for line in doubtful:
        if len(line.filled) > 1:
            raise InputError(
                f"{page.source}: row {line.row} is above the header in row {header.row}, but may name someone. "
                "Move it under the header or, if it is a title, remove it."
            )
    if titles := [line.filled[0] for line in above.values() if line not in doubtful]:
        log.warning(
            "%s: these lines above the header are read as a title, not as names: %s", page.source, listed(titles)
        )
    return [line.filled[0] for line in doubtful if not line.filled[0].startswith("sep=")]
