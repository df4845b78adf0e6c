"""The sheets of Excel and OpenDocument files."""

import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError
from jaxunlearn.core.extras import require_extra
from jaxunlearn.core.text import suggestion
from jaxunlearn.tables import limits
from jaxunlearn.tables.columns import Column, cell_text
from jaxunlearn.tables.headers import HEADER_WITHIN, Line, candidates

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SMALLER = "Delete the rows and columns that are not in use, or save the sheet as CSV."


class Sheet:
    """One sheet.

    Attributes:
        top: Its first rows that are not empty.
    """

    def __init__(self, path: Path, sheet: Any) -> None:
        self.name, self.source, self._sheet = sheet.name, f"{path} (sheet {sheet.name!r})", sheet
        self._start: int = sheet.start[0] if sheet.start else 0
        limits.require_within(self.source, sheet.height * sheet.width, limits.MOST_WORKBOOK_CELLS, "cells", _SMALLER)
        rows = enumerate(sheet.to_python(nrows=HEADER_WITHIN), self._start + 1)
        self.top = [line for row, cells in rows if (line := Line(row, list(map(cell_text, cells)))).filled]

    def below(self, header: Line) -> tuple[list[Column], np.ndarray]:
        """The columns under a header, and the number of each row."""
        rows = self._sheet.to_python()[header.row - self._start :]
        return list(map(Column.from_objects, zip(*rows, strict=True))), header.row + 1 + np.arange(len(rows))


def read_sheets(path: Path, name: str | None) -> list[Sheet]:
    """The named sheet, or all of them."""
    calamine = require_extra("python_calamine", "tables")
    limits.require_file(path, limits.MOST_WORKBOOK_BYTES)
    try:
        if zipfile.is_zipfile(path):
            _require_small(path)
        # Given a file and not a path, calamine goes by the content, whatever the suffix.
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
            names = [each.name for each in book.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
            chosen = names if name is None else candidates(name, names)
            if name is not None and not chosen:
                raise InputError(f"{path} has no sheet {name!r}. {suggestion(name, names)}")
            return [Sheet(path, book.get_sheet_by_name(each)) for each in chosen]
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, OSError) as error:
        raise InputError(
            f"{path} cannot be read as a workbook: {error}. Save it again without a password or, if it is text, "
            "name it .csv."
        ) from error


def _require_small(path: Path) -> None:
    """calamine unpacks a sheet into a full rectangle, which one stray cell in a far corner makes vast."""
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        limits.require_within(str(path), unpacked, limits.MOST_WORKBOOK_BYTES, "bytes when unpacked", _SMALLER)
        for member in archive.namelist():
            if re.fullmatch(r"xl/worksheets/[^/]+\.xml", member):
                with archive.open(member) as file:
                    corner = re.search(rb'dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"', file.read(4096))
                if corner:
                    width = sum((letter - ord("@")) * 26**power for power, letter in enumerate(corner[1][::-1]))
                    cells = width * int(corner[2])
                    limits.require_within(str(path), cells, limits.MOST_WORKBOOK_CELLS, "cells in a sheet", _SMALLER)
