"""CSV and its kin, as columns of text."""

import csv
import itertools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError
from jaxunlearn.core.text import read_text
from jaxunlearn.tables import limits
from jaxunlearn.tables.arrow import binary, from_numpy, matches, pa, pc, pcsv, to_numpy
from jaxunlearn.tables.columns import Column
from jaxunlearn.tables.headers import HEADER_WITHIN, Line, plain_name
from jaxunlearn.tables.titles import Likeness

# `read_text` refuses zero bytes and turns every line ending into "\n", but pyarrow takes neither as a separator.
# The unit separator stands in for none: with it, a file of one column keeps its commas.
UNSPLIT = "\x1f"
_SEPARATORS = UNSPLIT + ",;\t|"
_LONGEST_HEADER = 2**21
_QUOTING = 'Put the whole value in quotes, and write a quote inside it as "".'


class Delimited:
    """A text file. No error quotes a value.

    Args:
        texts: The columns that are listed as free text.

    Attributes:
        top: Its first lines that are not empty, each split at every separator that it has, and at none.
        prose: Whether its cells are texts, whose spaces and last commas count, and whose place is a line and not a row.
    """

    def __init__(
        self, path: Path, encoding: str | None, most_bytes: int, *, prose: bool = False, texts: Collection[str] = ()
    ) -> None:
        self.source, self.prose, self._texts = str(path), prose, set(map(plain_name, texts))
        limits.require_file(path, most_bytes, limits.MOST_ROWS + HEADER_WITHIN)
        self._data = read_text(path, most_bytes=most_bytes, encoding=encoding).encode()
        self._spans = [line.span() for line in itertools.islice(re.finditer(b".*\n?", self._data), 2 * HEADER_WITHIN)]
        self._lines = [self._data[a : min(b, a + _LONGEST_HEADER)].decode(errors="ignore") for a, b in self._spans]
        self.top = [
            line
            for number, text in enumerate(self._lines[:HEADER_WITHIN])
            if not _is_blank(text)
            for separator in _SEPARATORS
            if (line := _split(self._lines[number:], separator, number + 1)).filled
            and (separator == UNSPLIT or len(line.fields) > 1)
        ]

    def below(self, header: Line) -> tuple[list[Column], np.ndarray]:
        """The columns under a header, and the number of each row. A blank line is a row only if there is one column."""
        if len(header.fields) > limits.MOST_COLUMNS:
            raise InputError(f"{self.source} has more columns than the limit of {limits.MOST_COLUMNS:,}. Drop some.")
        named = max(number for number, name in enumerate(header.fields, 1) if name)
        separator, above = header.separator, header.row + header.breaks
        spaced = header.row > 0 and f"{separator} " in self._lines[header.row - 1].rstrip()
        if header.breaks and any(
            _rows_in(name, at, named, separator, share=1) for at, name in enumerate(header.fields)
        ):
            raise self._stray_quotes(header.row, above)
        body = self._data[self._spans[above - 1][1] if above else 0 :]
        body = body[: body.find(b"\n", end) + 1 or None] if (end := len(body.rstrip(b" \t\n,;|"))) else b""
        if not body:
            return [], np.empty(0, int)
        if separator == UNSPLIT and not (self.prose or plain_name(header.fields[0]) in self._texts):
            body = pc.replace_substring_regex(binary([body]), r"(?m)[,;\t|][,;\t| ]*$", "")[0].as_py()
        body = self._tidied(body, separator, above, spaced=spaced)
        keeps_blanks = named == 1 and not self.prose
        lines = above + 1 + _filled_lines(body, keeps_blanks)
        limits.require_shape(self.source, len(lines), len(header.fields))
        arrays, blank = self._parsed(body, separator, named, above, keeps_blanks)
        # Each column's text is freed as soon as it is reduced to its distinct values.
        columns = [Column.from_arrow(arrays.pop(0)) for _ in range(len(arrays))]
        breaks = 0
        if len(blank) < len(lines):
            spanned = _count(columns, "\n" if keeps_blanks else "\n+")
            lines = lines[np.cumsum(spanned + 1) - spanned - 1]
            inside = _count(columns, "\n")
            breaks = np.cumsum(inside) - inside
            self._refuse_stray_quotes(header, columns[:named], lines, spaced=spaced)
        rows = lines if self.prose else lines - breaks - header.breaks
        return ([column.where(~blank) for column in columns], rows[~blank]) if blank.any() else (columns, rows)

    def _tidied(self, body: bytes, separator: str, above: int, *, spaced: bool) -> bytes:
        """pyarrow lets an open quote swallow the rest of the file, and takes a quote after a space for text."""
        # A text's first space changes its tokens, so it stays unless the header is spaced out in the same way.
        lead = "" if self.prose and not spaced else " "
        if b'"' not in body and not (self.prose and spaced):
            return body
        end = rf"[{separator}\n]"
        quoted, bare = '"(?:[^"]|"")*"', rf'[^"{lead}{separator}\n][^{separator}\n]*'
        field, whole = f"{lead and ' *'}(?:{quoted} *|{bare})?", binary([body])
        if not matches(whole, f"(?:{field}{end})*{field}")[0]:
            # Possessive, since Python's own engine would otherwise keep a state for every character.
            sound = re.compile(f"(?:{field.replace(')*', ')*+')}{end})*+".encode()).match(body)
            line = above + 1 + body.count(b"\n", 0, sound.end() if sound else 0)
            raise InputError(
                f"{self.source} is not valid CSV: line {line} has a quote that is not closed, or text after a closing "
                f"quote. {_QUOTING}"
            )
        if not lead or not (self.prose or pc.match_substring_regex(whole, f'(?:^|{end}) +"')[0].as_py()):
            return body
        # Each match takes in a whole quoted field, so what is inside one is never touched.
        return pc.replace_substring_regex(whole, f"(^|{end}) *({quoted}|{bare})", r"\1\2")[0].as_py()

    def _parsed(
        self, body: bytes, separator: str, named: int, above: int, keeps_blanks: bool
    ) -> tuple[list[Any], np.ndarray]:
        """The columns, and which of their rows were blank lines. Rows may end in any number of empty fields."""
        first = re.search(rb"(?m)^.*[^\s,;|].*", body[:_LONGEST_HEADER] + b"\nx")
        assert first is not None
        # pyarrow takes rows of one width, and hands the others to `judge`, which is far slower.
        fields = _split([first[0].decode(errors="ignore")], separator, 0).fields
        width = len(fields) if named < len(fields) <= 2 * named + 2 and not any(fields[named:]) else named
        odd: dict[int, str | None] = {}
        wrong = []

        def judge(row: Any) -> str:
            kept, *extra = row.text.rsplit(separator, max(row.actual_columns - named, 0))
            if row.actual_columns >= named and all(field.strip() in ("", '""') for field in extra):
                odd[row.number - 1] = kept + separator * (width - named)
            elif _is_blank(row.text):
                odd[row.number - 1] = None
            else:
                wrong.append(row)
            return "error" if wrong else "skip"

        try:
            arrays = _parse(body, separator, width, keeps_blanks, judge)
        except pa.ArrowInvalid:
            if not wrong:
                raise InputError(
                    f"{self.source} has a row too long to read. Look for a quote that is out of place. {_QUOTING}"
                ) from None  # the cause may carry the file's text
            line = above + 1 + body.count(b"\n", 0, (b"\n" + body + b"\n").find(f"\n{wrong[0].text}\n".encode()))
            raise self._misfit(line, wrong[0].actual_columns, named, separator) from None
        places = np.fromiter(odd, int, len(odd))
        blank = np.zeros(len(arrays[0]) + len(odd), bool)
        if odd:
            blank[places] = [text is None for text in odd.values()]
            rest = "".join(f"{separator * (width - 1) if text is None else text}\n" for text in odd.values())
            moved = np.isin(np.arange(len(blank)), places)
            order = from_numpy(np.argsort(np.argsort(moved, kind="stable"), kind="stable"))
            arrays = [
                pa.chunked_array(array.chunks + extra.chunks).take(order)
                for array, extra in zip(arrays, _parse(rest.encode(), separator, width, True, None), strict=True)
            ]
        return arrays, blank

    def _refuse_stray_quotes(self, header: Line, columns: list[Column], lines: np.ndarray, *, spaced: bool) -> None:
        """Two lone quotes in one column are valid CSV, in which all the rows between them are one value."""
        free = [plain_name(name) in self._texts for name in header.fields]
        if (self.prose or free[0]) and len(columns) == 1:
            return  # any lines at all would look like rows, and each is read as a part of a text
        separator, likeness = header.separator, Likeness(header, columns)
        for at, column in enumerate(columns):
            for code in np.flatnonzero(matches(column.written, r"(?s).*\n.*")).tolist():
                value = column.written[code].as_py()
                # In prose a comma is followed by a space, and is not the last character.
                punctuation = separator in value and not re.search(rf"[{separator}](?:\S|\Z)|\A[{separator}\n]", value)
                if punctuation and not spaced:
                    continue
                rows = _rows_in(value, at, len(columns), separator, share=1 if self.prose else 0.5)
                others = [(place, cell.strip()) for row in rows for place, cell in enumerate(row) if place != at]
                fitting = [likeness.fits(place, cell) for place, cell in others if cell]
                joined = (fitting or len(columns) == 1) and 2 * sum(fitting) >= len(fitting)
                if joined and free[at]:
                    # The lines of a long text often split into cells of the right forms, but seldom into known values.
                    usual = sum(likeness.is_usual(place, cell) for place, cell in others if cell)
                    joined = 2 * sum(fitting) > len(fitting) and 2 * usual >= len(fitting)
                if joined:
                    line = int(lines[(column.codes == code).argmax()])
                    raise self._stray_quotes(line, line + value.count("\n"))

    def _stray_quotes(self, first: int, last: int) -> InputError:
        return InputError(
            f"{self.source}: a quote in line {first} and one in line {last} join those lines into one value, though "
            f"each looks like a row. If the quotes are text, mend them. {_QUOTING} If it is one value, save the table "
            "as Parquet or a workbook."
        )

    def _misfit(self, line: int, count: int, named: int, separator: str) -> InputError:
        where = f"{self.source}: line {line}"
        if count < named:
            return InputError(f"{where} has {count} of the {named} fields. Complete or remove it.")
        return InputError(
            f"{where} has {count} fields, but the header has {named}. Look for a value that holds "
            f"{separator!r} without quotes{', such as a decimal comma' * (separator == ',')}."
        )


def _is_blank(line: str) -> bool:
    return re.fullmatch(r'(?:[\s,;|]|"")*+', line) is not None


def _split(lines: list[str], separator: str, row: int) -> Line:
    """The record that begins at the first of these lines, up to one field past the limit."""
    reader, most = csv.reader(lines, delimiter=separator, skipinitialspace=True), limits.MOST_COLUMNS + 1
    try:
        fields = next(reader, [])
    except csv.Error:  # a field past the csv module's limit, as a wide line is when split at the wrong separator
        return Line(row, lines[0].strip().split(separator)[:most], separator)
    return Line(row, [field.strip() for field in fields[:most]], separator, max(reader.line_num - 1, 0))


def _rows_in(value: str, column: int, width: int, separator: str, *, share: float) -> list[list[str]]:
    """The rows that a value's lines would be, were its quotes text; none unless that share of them would be one."""
    lines = (separator * column + value + separator * (width - 1 - column)).split("\n")
    split = [line.split(separator) for line in lines if line.strip()]
    rows = [row for row in split if len(row) >= width and not "".join(row[width:]).strip()]
    return rows if len(rows) >= max(2, share * len(split)) else []


def _filled_lines(body: bytes, keeps_blanks: bool) -> np.ndarray:
    """The numbers, from 0, of the lines that pyarrow does not pass over."""
    if keeps_blanks or not (b"\n\n" in body or body.startswith(b"\n")):
        return np.arange(body.count(b"\n") + (not body.endswith(b"\n")))
    ends = np.flatnonzero(np.frombuffer(body, np.uint8) == ord("\n"))
    return np.flatnonzero(np.diff(ends, prepend=-1, append=len(body)) > 1)


def _count(columns: list[Column], pattern: str) -> Any:
    """How often a pattern is found in each row."""
    return sum(to_numpy(pc.count_substring_regex(each.written, pattern), np.int32)[each.codes] for each in columns)


def _parse(body: bytes, separator: str, width: int, keeps_blanks: bool, judge: Any) -> list[Any]:
    names = [str(number) for number in range(width)]
    return pcsv.read_csv(
        pa.py_buffer(body),
        # With threads, pyarrow cannot say which row is wrong.
        pcsv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
        pcsv.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=not keeps_blanks, invalid_row_handler=judge
        ),
        pcsv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    ).columns
