"""CSV and its kin, as columns of text."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.text import read_text
from jaxunlearn.tables import limits
from jaxunlearn.tables.arrow import binary, from_numpy, matches, pyarrow, strings
from jaxunlearn.tables.columns import Column
from jaxunlearn.tables.headers import HEADER_WITHIN, Line

# `read_text` refuses zero bytes and turns every line ending into "\n", but pyarrow takes neither as a separator.
# The unit separator stands in for none: with it, a file of one column keeps its commas.
UNSPLIT = "\x1f"
_SEPARATORS = UNSPLIT + ",;\t|"


class Delimited:
    """A text file.

    Attributes:
        top: Its first lines that are not empty, each split at every separator that it has, and at none.
    """

    def __init__(self, path: Path) -> None:
        self.source = str(path)
        self._data = read_text(path, most_bytes=limits.MOST_BYTES).encode()
        self._lines = self._data.count(b"\n")
        limits.require_within(self.source, self._lines, limits.MOST_ROWS + HEADER_WITHIN, "lines")
        lines = list(itertools.islice(_lines(self._data), 2 * HEADER_WITHIN))
        self.top = [
            line
            for number, text in enumerate(lines[:HEADER_WITHIN])
            if not _is_blank(text)
            for separator in _SEPARATORS
            if (line := _split(lines[number:], separator, number + 1)).filled
            and (separator == UNSPLIT or len(line.fields) > 1)
        ]

    def below(self, header: Line) -> tuple[list[Column], np.ndarray]:
        """The columns under a header, and the number of each row."""
        limits.require_shape(self.source, self._lines - header.row, len(header.fields))
        above = itertools.islice(_lines(self._data), header.row + header.breaks)
        body = self._well_quoted(self._data[sum(len(line.encode()) for line in above) :], header)
        if not body.strip():
            return [], np.empty(0, int)
        named = max(number for number, name in enumerate(header.fields, 1) if name)
        # Separators at the end of a line may be in the header only, or in the rows only.
        lines = itertools.dropwhile(_is_blank, _lines(body))
        first = _split(list(itertools.islice(lines, HEADER_WITHIN)), header.separator, 0).fields
        width = len(first) if len(first) >= named and not any(first[named:]) else len(header.fields)
        odd: dict[int, list[str]] = {}
        wrong: list[Line] = []

        def judge(row: Any) -> str:
            line = _split([row.text], header.separator, header.row + row.number)
            fits = named <= len(line.fields) <= max(width, len(header.fields)) and not any(line.fields[named:])
            if fits or _is_blank(row.text):
                odd[line.row] = (line.fields[:named] * fits + [""] * width)[:width]
                return "skip"
            wrong.append(line)
            return "error"

        pa = pyarrow()
        try:
            columns = _parse(body, header.separator, width, judge)
        except pa.ArrowInvalid as error:
            raise (
                self._misfit(wrong[0], named) if wrong else InputError(f"{self.source} is not valid CSV: {error}")
            ) from error
        rows = header.row + 1 + np.arange(len(columns[0]) + len(odd))
        if odd:
            order = from_numpy(np.argsort(np.argsort(np.isin(rows, list(odd)), kind="stable"), kind="stable"))
            columns = [
                pa.chunked_array([*column.chunks, strings(extra)]).take(order)
                for column, extra in zip(columns, zip(*odd.values(), strict=True), strict=True)
            ]
        # Each column's text is freed as soon as it is reduced to its distinct values.
        return [Column.from_arrow(columns.pop(0)) for _ in range(width)], rows

    def _well_quoted(self, body: bytes, header: Line) -> bytes:
        """pyarrow lets an open quote swallow the rest of the file, and takes a quote after a space for text."""
        if b'"' not in body:
            return body
        end = rf"[{header.separator}\n]"
        quoted, bare = '"(?:[^"]|"")*"', rf'[^" {header.separator}\n][^{header.separator}\n]*'
        field, whole = f" *(?:{quoted} *|{bare})?", binary([body])
        if not matches(whole, f"(?:{field}{end})*{field}")[0]:
            # Possessive, since Python's own engine would otherwise keep a state for every character.
            sound = re.compile(f"(?:{field.replace(')*', ')*+')}{end})*+".encode()).match(body)
            line = header.row + header.breaks + 1 + body.count(b"\n", 0, sound.end() if sound else 0)
            raise InputError(
                f"{self.source} is not valid CSV: line {line} has a quote that is not closed, or text after a closing "
                'quote. Put the whole value in quotes, and write a quote inside it as "".'
            )
        pc = pyarrow("compute")
        if b' "' not in body or not pc.match_substring_regex(whole, f'(?:^|{end}) +"')[0].as_py():
            return body
        # Each match takes in a whole quoted field, so what is inside one is never touched.
        return pc.replace_substring_regex(whole, f"(^|{end}) *({quoted})", r"\1\2")[0].as_py()

    def _misfit(self, line: Line, named: int) -> InputError:
        where, count = f"{self.source}: row {line.row}", len(line.fields)
        shown = listed((field[:60] for field in line.fields), 3)
        if count < named:
            return InputError(f"{where} has {count} of the {named} fields: {shown}. Complete or remove it.")
        return InputError(
            f"{where} has {count} fields, but the header has {named}: {shown}. Look for a value that holds "
            f"{line.separator!r} without quotes{', such as a decimal comma' * (line.separator == ',')}."
        )


def _lines(data: bytes) -> Iterator[str]:
    return (line[0].decode() for line in re.finditer(rb"[^\n]*\n|[^\n]+", data))


def _is_blank(line: str) -> bool:
    return re.fullmatch(r'(?:[\s,;|]|"")*+', line) is not None


def _split(lines: list[str], separator: str, row: int) -> Line:
    """The record that begins at the first of these lines."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        fields = next(reader, [])
    except csv.Error:  # a field past the csv module's limit, as a wide line is when split at the wrong separator
        return Line(row, lines[0].strip().split(separator), separator)
    return Line(row, [field.strip() for field in fields], separator, max(reader.line_num - 1, 0))


def _parse(body: bytes, separator: str, width: int, judge: Any) -> list[Any]:
    pa, reader = pyarrow(), pyarrow("csv")
    names = [str(number) for number in range(width)]
    return reader.read_csv(
        pa.py_buffer(body),
        # With threads, pyarrow cannot say which row is wrong.
        reader.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
        reader.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=judge
        ),
        reader.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    ).columns
