"""The sheets of Excel and OpenDocument files."""

import contextlib
import io
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError
from jaxunlearn.core.extras import require_extra
from jaxunlearn.core.text import suggestion
from jaxunlearn.tables import limits
from jaxunlearn.tables.columns import Column, cell_text
from jaxunlearn.tables.headers import HEADER_WITHIN, Line, Names
from jaxunlearn.tables.survey import surveyed

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


class Sheet:
    """One sheet.

    Attributes:
        top: Its first rows that are not empty.
    """

    def __init__(self, path: Path, sheet: Any) -> None:
        self.name, self.source, self._sheet = sheet.name, f"{path} (sheet {sheet.name!r})", sheet
        self._start: int = sheet.start[0] if sheet.start else 0
        rows = enumerate(self._rows(HEADER_WITHIN), self._start + 1)
        self.top = [line for row, cells in rows if (line := Line(row, list(map(cell_text, cells)))).filled]

    def below(self, header: Line) -> tuple[list[Column], np.ndarray]:
        """The columns under a header, and the number of each row."""
        rows = self._rows(None)[header.row - self._start :]
        return list(map(Column.from_objects, zip(*rows, strict=True))), header.row + 1 + np.arange(len(rows))

    def _rows(self, count: int | None) -> list[list[Any]]:
        with _reading(self.source):
            return self._sheet.to_python(nrows=count)


def read_sheets(path: Path, name: str | None) -> list[Sheet]:
    """The named sheet, or all of them."""
    calamine = require_extra("python_calamine", "tables")
    limits.require_file(path, limits.MOST_WORKBOOK_BYTES)
    # Given a file and not a path, calamine goes by the content, whatever the suffix.
    with _reading(str(path)), calamine.CalamineWorkbook.from_filelike(io.BytesIO(surveyed(path))) as book:
        names = [each.name for each in book.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
        chosen = names if name is None else Names(names, str(path)).candidates(name)
        if name is not None and not chosen:
            raise InputError(f"{path} has no sheet {name!r}. {suggestion(name, names)}")
        return [Sheet(path, book.get_sheet_by_name(each, load_merged_cells=False)) for each in chosen]


@contextlib.contextmanager
def _reading(source: str) -> Iterator[None]:
    faults = (zipfile.BadZipFile, zlib.error, EOFError, OSError, OverflowError, RuntimeError, IndexError)
    try:
        yield
    except BaseException as error:
        # A panic in Rust is not an Exception, and its class cannot be imported.
        panic = type(error).__name__ == "PanicException"
        if not (panic or isinstance(error, (*faults, require_extra("python_calamine", "tables").CalamineError))):
            raise
        raise InputError(
            f"{source} cannot be read as a workbook: {error}. Save it again as .xlsx without a password or, if it is "
            "text, name it .csv."
        ) from error
