"""A pass over a workbook's cells before calamine sees them.

calamine gives "" for an error and for a formula with no saved result, and unpacks each sheet into a full rectangle with
a copy of a shared string in every cell. So such cells are turned into text or refused here, and the sizes are checked.
"""

import io
import re
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from jaxunlearn.core.errors import InputError
from jaxunlearn.tables import limits
from jaxunlearn.tables.columns import ERROR, UNSAVED

_SMALLER = "Delete the rows and columns that are not in use, or save the sheet as CSV."


def _element(name: bytes) -> bytes:
    """A pattern with three groups: prefix, attributes and content. A missing end tag ends the search at once."""
    return rb"<((?:\w+:)?)%s(\s[^<>]*?)?(?:/>|>(.*?)(?:</\1%s>|\Z))" % (name, name)


_TAG = re.compile(rb"<[^<>]*>")
_BLANK = re.compile(rb"(?:\s|\xc2\xa0)*+")
_XLSX_CELL = re.compile(_element(b"c") + rb"|<(?:\w+:)?row\b([^<>]*)>", re.DOTALL)
_XLSX_PLACE = re.compile(rb"""\sr=["']([A-Za-z]{0,7})(\d{1,10})""")
_XLSX_TYPE = re.compile(rb"""\st=["'](\w+)["']""")
_XLSX_VALUE = re.compile(rb"<(?:\w+:)?v(?:\s[^<>]*)?>([^<]*)")
_XLSX_FORMULA = re.compile(rb"<(?:\w+:)?f[\s/>]")
_ODS_CELL = re.compile(
    _element(rb"(?:covered-)?table-cell") + rb"|<table:table-row\b([^<>]*)>|</table:table>", re.DOTALL
)
_ODS_REPEATS = re.compile(rb"""number-(?:rows|columns)-repeated=["'](\d{1,18})""")
_ODS_SPACES = re.compile(rb"""text:c=["'](\d{1,18})""")
_ODS_VALUE = re.compile(rb"""office:(?:date-|time-|boolean-|string-)?value=["'][^"']""")
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
# BIFF8's BoolErr record with an error, and its Formula record whose result is an error or nothing.
_XLS_HIDDEN = re.compile(
    rb"\x05\x02\x08\0(..)(.)\0..[\0\x07\x0f\x17\x1d\x24\x2a\x2b]\x01|\x06\0..(..)(.)\0..[\x02\x03]\0.\0\0\0\xff\xff",
    re.DOTALL,
)


def surveyed(path: Path) -> bytes:
    """The workbook for calamine to read."""
    content = path.read_bytes()
    # By its first bytes, since an .xls file has its theme in a zip archive inside it.
    if content.startswith(_COMPOUND_FILE):
        if found := _XLS_HIDDEN.search(content):
            row, column = (int.from_bytes(each, "little") for each in found.groups() if each is not None)
            raise _hidden(path, row + 1, column + 1)
        return content
    extent, copy = _Extent(path), io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as archive, zipfile.ZipFile(copy, "w") as mended:
        unpacked = sum(member.file_size for member in archive.infolist())
        limits.require_bytes(str(path), unpacked, limits.MOST_WORKBOOK_BYTES, advice=_SMALLER)
        parts = {name: archive.read(name) for name in archive.namelist()}
        named = {name.lower().replace("\\", "/").rpartition("/")[2]: content for name, content in parts.items()}
        shared = [
            _size(each[2]) for each in re.findall(_element(b"si"), named.get("sharedstrings.xml", b""), re.DOTALL)
        ]
        shared += [len(body) for kind, body in _records(named.get("sharedstrings.bin", b"")) if kind == 19]
        # A program that cannot calculate writes 0 as each formula's result, and asks Excel to work them out.
        uncalculated = re.search(rb"""fullCalcOnLoad=["'](?:1|true)""", named.get("workbook.xml", b"")) is not None
        for name, content in parts.items():
            if name == "content.xml":
                content = _ods(content, extent)
            elif re.fullmatch(r"(?i).*worksheets[/\\][^/\\]+\.bin", name):
                _xlsb(content, shared, extent)
            elif b"sheetData" in content:
                content = _xlsx(content, shared, extent, uncalculated=uncalculated)
            extent.close_sheet()
            mended.writestr(name, content)
    return copy.getvalue()


class _Extent:
    """What calamine would allocate for the sheets so far. Rows and columns count from 1."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._cells = self._filled = self._bytes = self._rows = self._columns = 0

    def add(self, row: int, column: int, size: int, count: int = 1) -> None:
        if row > self._rows:
            self._rows = row
        if column > self._columns:
            self._columns = column
        self._filled += count
        self._bytes += count * size

    def close_sheet(self) -> None:
        if not self._rows:
            return
        where, advice = str(self.path), f"A sheet reaches to {_address(self._rows, self._columns)}. {_SMALLER}"
        self._cells += self._rows * self._columns
        self._rows = self._columns = 0
        limits.require_within(where, self._cells, limits.MOST_WORKBOOK_CELLS, "cells", advice)
        most_empty = limits.MOST_EMPTY_CELLS + 10 * self._filled
        limits.require_within(where, self._cells - self._filled, most_empty, "empty cells", advice)
        limits.require_bytes(where, self._bytes + 8 * self._cells, limits.MOST_WORKBOOK_BYTES, advice=_SMALLER)


def _xlsx(xml: bytes, shared: list[int], extent: _Extent, *, uncalculated: bool) -> bytes:
    row = column = 0

    def mended(found: re.Match[bytes]) -> bytes:
        nonlocal row, column
        prefix, attributes, content, of_row = found.groups(b"")
        place = _XLSX_PLACE.search(attributes or of_row)
        if found[4] is not None:
            row, column = int(place[2]) if place else row + 1, 0
            return found[0]
        row, column = (int(place[2]), _column_number(place[1])) if place else (row, column + 1)
        if not content:
            return found[0]
        kind = each[1] if (each := _XLSX_TYPE.search(attributes)) else b"n"
        value = each[1].strip() if (each := _XLSX_VALUE.search(content)) else b""
        if kind == b"s" and value.isdigit():
            size = sum(shared[int(value[:18]) : int(value[:18]) + 1])
        else:
            size = _size(content) if kind == b"inlineStr" else len(value)
        start = b"<%sc%s" % (prefix, b' r="%s%s"' % place.groups() if place else b"")
        unsaved = kind != b"str" and (not size or (uncalculated and value == b"0")) and _XLSX_FORMULA.search(content)
        if not (size or unsaved or kind == b"e"):
            return start + b"/>"
        extent.add(row, column, size)
        if unsaved or kind == b"e":
            text = value if re.fullmatch(ERROR, value.decode(errors="replace")) else UNSAVED.encode()
            return b'%s t="str"><%sv>%s</%sv></%sc>' % (start, prefix, text, prefix, prefix)
        # calamine panics on some such numbers if their style is a date's. They are no dates, so the style goes.
        if kind == b"n" and re.fullmatch(rb"-?(?:\d{8}.*|.*[eE]\+?\d+)", value):
            return b"%s>%s</%sc>" % (start, content, prefix)
        return found[0]

    return _XLSX_CELL.sub(mended, xml)


def _ods(xml: bytes, extent: _Extent) -> bytes:
    row = column = height = 0

    def mended(found: re.Match[bytes]) -> bytes:
        nonlocal row, column, height
        _, attributes, content, of_row = found.groups(b"")
        repeats = int(each[1]) if (each := _ODS_REPEATS.search(attributes or of_row)) else 1
        if found[0] == b"</table:table>":
            row = 0
            extent.close_sheet()
        elif found[4] is not None:
            row, column, height = row + repeats, 0, repeats
        else:
            column += repeats
            start, shown = b'<table:table-cell table:number-columns-repeated="%d"' % repeats, _TAG.sub(b"", content)
            valued, formula = _size(content) or _ODS_VALUE.search(attributes), b":formula=" in attributes
            error = re.fullmatch(ERROR, shown.decode(errors="replace").strip())
            unsaved = (formula and not valued and not content) or re.search(rb"""value-type=["']error""", attributes)
            if not (valued or unsaved):
                return start + b"/>"
            spaces = sum(map(int, _ODS_SPACES.findall(content)))
            extent.add(row, column, len(shown) + spaces + len(attributes) * (not shown), repeats * height)
            if error or unsaved:
                text = (error[0] if error else UNSAVED).encode()
                return b'%s office:value-type="string"><text:p>%s</text:p></table:table-cell>' % (start, text)
        return found[0]

    return _ODS_CELL.sub(mended, xml)


def _xlsb(part: bytes, shared: list[int], extent: _Extent) -> None:
    """The kinds of record are those of [MS-XLSB] 2.3.2: 0 begins a row, and 2 to 11 are cells with a value."""
    row = 0
    for kind, body in _records(part):
        first = int.from_bytes(body[:4], "little") + 1
        if kind == 0:
            row = first
        elif kind in (3, 11):
            raise _hidden(extent.path, row, first)
        elif 2 <= kind <= 10:
            string = int.from_bytes(body[8:12], "little")
            extent.add(row, first, sum(shared[string : string + 1]) if kind == 7 else len(body))


def _records(part: bytes) -> Iterator[tuple[int, bytes]]:
    """Each has its kind and its length in groups of seven bits, and then its body."""
    at = 0
    while at < len(part):
        numbers = [0, 0]
        for which, most in enumerate((2, 4)):
            for group in range(most):
                numbers[which] |= (part[at] & 0x7F) << 7 * group
                at += 1
                if part[at - 1] < 0x80:
                    break
        yield numbers[0], part[at : (at := at + numbers[1])]


def _size(xml: bytes) -> int:
    """Of the text in it, or 0 if that is blank."""
    text = _TAG.sub(b"", xml)
    return 0 if _BLANK.fullmatch(text) else len(text)


def _hidden(path: Path, row: int, column: int) -> InputError:
    return InputError(
        f"{path}: cell {_address(row, column)} of a sheet holds an error or a formula with no result, which in this "
        "format cannot be told from an empty cell. Mend it, or save the workbook as .xlsx."
    )


@cache
def _column_number(letters: bytes) -> int:
    return sum((letter - ord("@")) * 26**power for power, letter in enumerate(letters.upper()[::-1]))


def _address(row: int, column: int) -> str:
    letters = ""
    while column:
        column, last = divmod(column - 1, 26)
        letters = chr(ord("A") + last) + letters
    return f"{letters}{row}"
