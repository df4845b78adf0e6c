"""CSV, JSON and JSONL files as records that know where they came from.

A file may hold what must be forgotten, so an error gives the line and never the content.
"""

import contextlib
import csv
import dataclasses
import difflib
import io
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.text import read_text
from jaxunlearn.tables.headers import HEADER_WITHIN

log = logging.getLogger(__name__)

MOST_BYTES = 2**26
MOST_RECORDS = 200_000
SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_SEPARATORS = ",;\t|"
# JSON can spell half of a character, which no tokenizer accepts.
_SURROGATE = re.compile("[\ud800-\udfff]")

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Record:
    """
    Attributes:
        place: "line 3", or "record 3" in a JSON file.
    """

    path: Path
    place: str
    fields: dict[str, Any]

    def error(self, message: str) -> InputError:
        return InputError(f"{self.path}, {self.place}: {message}")

    def has(self, column: str) -> bool:
        return folded(column) in map(folded, self.fields)

    def value(self, column: str) -> Any:
        """A dot steps into an object, or into each object of a list: "choices.text"."""
        value: Any = self.fields
        for name in [column] if self.has(column) else column.split("."):
            value = [self._field(each, name) for each in value] if isinstance(value, list) else self._field(value, name)
        return value

    def text(self, column: str) -> str:
        """A missing value is empty."""
        return self.as_text(self.value(column), column)

    def as_text(self, value: Any, column: str) -> str:
        if isinstance(value, list | dict):
            kind = "a list" if isinstance(value, list) else "an object"
            raise self.error(f"{column!r} holds {kind}, not text. Name a column of text.")
        text = "" if value is None else value if isinstance(value, str) else json.dumps(value)
        if _SURROGATE.search(text):
            raise self.error(f"{column!r} has a \\u escape that is half of a character. Complete or remove it.")
        return text

    def _field(self, fields: Any, name: str) -> Any:
        keys = list(fields) if isinstance(fields, dict) else []
        if not (found := [key for key in keys if folded(key) == folded(name)]):
            raise self.error(f"there is no {name!r}.{_hint(name, keys)} Add it, or name another column.")
        if len(found) > 1:
            raise self.error(f"{len(found)} columns are named {name!r}, counting any case. Rename all but one.")
        return fields[found[0]]


def folded(name: str) -> str:
    return "_".join(name.casefold().split())


def read_records(path: Path, columns: Sequence[str]) -> list[Record]:
    """`columns` tell a header from a title. A JSON value that is not an object is taken as the first of them."""
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise InputError(f"The format of {path} is not known. Its name must end in one of {listed(SUFFIXES)}.")
    if not (text := read_text(path, most_bytes=MOST_BYTES)).strip():
        raise InputError(f"{path} is empty. Pass a file that holds texts.")
    if suffix in (".csv", ".tsv"):
        with _long_fields():
            return limited(path, _csv_records(path, text, columns))
    values = _json_values(path, text, columns) if suffix == ".json" else _jsonl_values(path, text)
    return limited(
        path, (Record(path, place, each if isinstance(each, dict) else {columns[0]: each}) for place, each in values)
    )


def limited(path: Path, items: Iterable[_T]) -> list[_T]:
    found = list(itertools.islice(items, MOST_RECORDS + 1))
    if len(found) > MOST_RECORDS:
        raise InputError(f"{path} has more than {MOST_RECORDS:,} texts, the limit for one file. Split it.")
    if not found:
        raise InputError(f"{path} holds no texts. Pass a file that has some.")
    return found


def _hint(name: str, names: Iterable[str]) -> str:
    """Only a near miss is quoted: in a file with no header, the supposed names are the texts."""
    near = difflib.get_close_matches(folded(name), [folded(each) for each in names], n=1, cutoff=0.7)
    return f" Did you mean {near[0]!r}?" if near else ""


@contextlib.contextmanager
def _long_fields() -> Iterator[None]:
    before = csv.field_size_limit(MOST_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _csv_records(path: Path, text: str, columns: Sequence[str]) -> Iterator[Record]:
    lines = io.StringIO(text).readlines()
    skipped, separator, header = _header(path, lines[:HEADER_WITHIN], columns)
    # A text's first space changes its tokens, so it stays unless the header is spaced out in the same way.
    spaced = f"{separator} " in lines[skipped - 1]
    if len(header) == 1:
        separator = "\0"  # none: where the separator is a semicolon, a spreadsheet does not quote commas
    rows = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=spaced, strict=True)
    width, line = max(number for number, name in enumerate(header, 1) if name), skipped + 1
    advice = 'Put a text in "quotes" if it holds a separator or a new line, and double each quote inside it.'
    try:
        for row in rows:
            # A row with no values is a gap, apart from a lone "", which is how a one-column file spells an empty text.
            filled = any(map(str.strip, row)) or lines[line - 1].strip() == '""'
            if filled and [each.strip() for each in row] != header:
                if len(row) < width or any(map(str.strip, row[width:])):
                    count = "1 field" if len(row) == 1 else f"{len(row)} fields"
                    raise InputError(f"{path}, line {line}: {count}, where the header has {width}. {advice}")
                yield Record(path, f"line {line}", dict(zip(header, row, strict=False)))
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: this is not valid CSV ({error}). {advice}") from error


def _header(path: Path, lines: list[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The number of the first line that has the columns, its separator and its names."""
    separators = "\t" + _SEPARATORS if path.suffix.lower() == ".tsv" else _SEPARATORS
    splits = [
        (number, each, [name.strip() for name in next(csv.reader([line], delimiter=each, skipinitialspace=True), [])])
        for number, line in enumerate(lines, 1)
        for each in separators
    ]
    wanted = set(map(folded, columns))
    number, separator, header = max(splits, key=lambda split: len(wanted.intersection(map(folded, split[2]))))
    if missing := [column for column in columns if folded(column) not in map(folded, header)]:
        hint = _hint(missing[0], (name for *_, names in splits for name in names))
        raise InputError(
            f"{path} has no header with {listed(missing)} in its first {HEADER_WITHIN} lines.{hint} "
            "Add a header, or name another column."
        )
    if len(names := [name for name in header if name]) > len(set(names)):
        raise InputError(f"{path}, line {number}: two columns have the same name. Rename one.")
    if any(map(str.strip, lines[: number - 1])):
        log.warning("%s: the header is on line %d, and the lines above it are left out.", path, number)
    return number, separator, header


def _jsonl_values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(io.StringIO(text), 1):
        if line.strip():
            yield f"line {number}", _parsed(path, line.rstrip(), number)


def _json_values(path: Path, text: str, columns: Sequence[str]) -> Iterator[tuple[str, Any]]:
    values = _parsed(path, text, None)
    if isinstance(values, dict):
        values = _rows_of(path, values, columns)
    if not isinstance(values, list):
        raise InputError(f"{path} holds a single value. Write a list of records.")
    return ((f"record {number}", value) for number, value in enumerate(values, 1))


def _rows_of(path: Path, whole: dict[str, Any], columns: Sequence[str]) -> list[Any]:
    """An object is a table by columns, as pandas writes it, or a list under one name, or a single record."""
    if folded(columns[0].partition(".")[0]) not in map(folded, whole):
        lists = [value for value in whole.values() if isinstance(value, list)]
        return lists[0] if len(lists) == 1 else [whole]
    if not all(isinstance(value, list | dict) for value in whole.values()):
        return [whole]
    table = {name: cells if isinstance(cells, dict) else dict(enumerate(cells)) for name, cells in whole.items()}
    keys = next(iter(table.values())).keys()
    if any(cells.keys() != keys for cells in table.values()):
        raise InputError(f"The columns of {path} do not have the same rows. Give each a value in every row.")
    return [{name: cells[key] for name, cells in table.items()} for key in keys]


def _parsed(path: Path, text: str, line: int | None) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_object, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {line or error.lineno}, column {error.colno}: this is not valid JSON ({error.msg}). "
            "A .jsonl file holds a record on each line, and a .json file one list."
        ) from None  # the cause carries the file's text
    except (ValueError, RecursionError) as error:
        cause = "The values are nested too deeply. Flatten them." if isinstance(error, RecursionError) else error
        raise InputError(f"{path}{f', line {line}' if line else ''}: {cause}") from error


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise InputError("an object has the same key twice, so one value would be lost. Rename or remove one.")
    return fields
