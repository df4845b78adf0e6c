"""The one reader of tables, whatever their format. `cells.py` decides what the cells mean."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.tables import limits, parquet, workbooks
from jaxunlearn.tables.cells import Cells, Spelling
from jaxunlearn.tables.delimited import UNSPLIT, Delimited
from jaxunlearn.tables.frames import read_frame
from jaxunlearn.tables.grid import Grid
from jaxunlearn.tables.headers import Line, best_header, given_header, no_header
from jaxunlearn.tables.titles import Likeness, titles_above
from jaxunlearn.tables.workbooks import Sheet

log = logging.getLogger(__name__)

_PLAIN = Spelling()
_Page: TypeAlias = Delimited | Sheet


class KeyList(NamedTuple):
    """
    Attributes:
        column: The name in its header, if it has one.
        titles: The cells above the header and on other sheets. Only the store can be sure that none is a key.
    """

    column: str | None
    keys: list[str]
    titles: list[str]


def read_table(source: Any, *, expect: Sequence[str], spelling: Spelling = _PLAIN) -> Cells:
    """Read the rows of a table that are not empty. The arguments are those of `read_grid`."""
    return Cells(read_grid(source, expect=expect, spelling=spelling), spelling)


def read_grid(
    source: Any,
    *,
    expect: Sequence[str],
    spelling: Spelling = _PLAIN,
    prose: bool = False,
    most_bytes: int | None = None,
) -> Grid:
    """Read a table. Every line with a value is read, or is plainly a title, or is named in an error.

    Args:
        source: A pyarrow Table, a pandas DataFrame, a mapping of names to columns, or a path. A path that does not
            end as Parquet or a workbook does is delimited text.
        expect: Names that the header may have. In a text file or a sheet, the header is the line with the most of
            them, which settles the separator and passes over any title.
        spelling: What the file cannot say for itself.
        prose: Whether the cells are texts, which are kept as they are written, and which no error may quote.
        most_bytes: A lower limit than the usual one, on the file and on its text once unpacked.
    """
    if isinstance(source, str | os.PathLike):
        source = Path(source)
    suffix = source.suffix.lower() if isinstance(source, Path) else None
    where, most_bytes = "The table" if suffix is None else str(source), most_bytes or limits.MOST_BYTES
    if spelling.sheet is not None and suffix not in workbooks.SUFFIXES:
        raise InputError(f"{where} is not a workbook, so it has no sheet {spelling.sheet!r}. Omit sheet.")
    if suffix is None or suffix in parquet.SUFFIXES:
        if spelling.columns is not None:
            raise InputError(f"{where} names its own columns. columns is for files without a header: omit it.")
        grid = read_frame(source) if suffix is None else parquet.read_parquet(source, most_bytes)
    else:
        pages = _pages(source, spelling, most_bytes, prose=prose)
        if spelling.columns is not None:
            page = _only(source, pages, "that are not empty", "Choose one with sheet.")
            header = given_header(page.source, page.top, spelling.columns)
        else:
            if not (headers := _headers(pages, expect)):
                raise no_header(where, [line for page in pages for line in page.top], expect, private=prose)
            advice = "Save one as a file of its own." if prose else "Choose one with sheet."
            header = headers[page := _only(source, list(headers), "with a matching header", advice)]
        grid = _grid(page, header, [each for each in pages if each is not page], prose=prose)
    limits.require_bytes(where, sum(column.size for column in grid.columns.values()), most_bytes)
    return grid


def read_keys(path: str | os.PathLike[str], names: Sequence[str], encoding: str | None = None) -> KeyList:
    """Read one key a line, or a table whose header has one of `names`."""
    path = Path(path)
    if path.suffix.lower() in parquet.SUFFIXES:
        return _key_column(read_grid(path, expect=names), names)
    pages = _pages(path, Spelling(encoding=encoding), limits.MOST_BYTES)
    advice = "Save the list as a file of its own."
    if headers := _headers(pages, names):
        page = _only(path, list(headers), "with a matching header", advice)
        found = _key_column(_grid(page, headers[page]), names)
        others = [
            column for each in pages if each is not page for column in each.below(Line(each.top[0].row - 1, []))[0]
        ]
        return found._replace(titles=found.titles + [cell for each in others for cell in each.text.to_pylist() if cell])
    page = _only(path, pages, "that are not empty", advice)
    first = page.top[0]
    if isinstance(page, Sheet) and len(first.fields) > 1:
        raise InputError(
            f"{page.source} has several columns, and no header with one of {listed(names)}. "
            "Name the column of keys, or remove the others."
        )
    return _key_column(_grid(page, Line(first.row - 1, ["key"], UNSPLIT)), ["key"])._replace(column=None)


def _pages(path: Path, spelling: Spelling, most_bytes: int, *, prose: bool = False) -> list[_Page]:
    pages: Sequence[_Page]
    if path.suffix.lower() in workbooks.SUFFIXES:
        pages = workbooks.read_sheets(path, spelling.sheet)
    else:
        pages = [Delimited(path, spelling.encoding, most_bytes, prose=prose, texts=spelling.text)]
    if filled := [page for page in pages if page.top]:
        return filled
    raise InputError(f"{pages[0].source if len(pages) == 1 else path} is empty.")


def _headers(pages: Sequence[_Page], expect: Sequence[str]) -> dict[_Page, Line]:
    return {page: line for page in pages if (line := best_header(page.top, expect))}


def _only(path: Path, pages: Sequence[_Page], which: str, advice: str) -> _Page:
    if len(pages) > 1:
        names = [page.name for page in pages if isinstance(page, Sheet)]
        raise InputError(f"{path} has {len(pages)} sheets {which}: {listed(names)}. {advice}")
    return pages[0]


def _grid(page: _Page, header: Line, others: Sequence[_Page] = (), *, prose: bool = False) -> Grid:
    columns, rows = page.below(header)
    titles = titles_above(page.source, page.top, header, columns, prose=prose)
    likeness = Likeness(header, columns)
    for other in others:
        if line := next((line for line in other.top if prose or likeness.is_row(line)), None):
            raise InputError(
                f"{other.source} has no header, but its row {line.row} may belong to the table in {page.source}. "
                "Move its rows there or, if it holds something else, remove it or choose the other with sheet."
            )
    if titles:
        log.info("%s: the header is in row %d, and what is above it is read as a title.", page.source, header.row)
    return Grid(page.source, header.fields, columns, rows, None, header.separator, titles)


def _key_column(grid: Grid, names: Sequence[str]) -> KeyList:
    cells = Cells(grid, _PLAIN)
    found = {cells.find(name): name for name in reversed(names) if cells.has(name)}
    if not found:
        raise InputError(f"{cells.source} has none of the columns {listed(names)}, only {listed(cells.names, 15)}.")
    if len(found) > 1:
        raise InputError(
            f"{cells.source} has both {' and '.join(map(repr, reversed(found)))}, so it is not clear which says "
            "what to erase. Keep one of these columns."
        )
    ((column, name),) = found.items()
    return KeyList(name, cells.keys(column).to_pylist(), [cell for line in grid.titles for cell in line.filled])
