"""Tables of texts, and JSON, as records that know where they came from.

A file may hold what must be forgotten, so an error gives the line and never the content.
"""

import dataclasses
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.limits import parsed
from jaxunlearn.core.text import read_text
from jaxunlearn.tables import limits, parquet, workbooks
from jaxunlearn.tables.arrow import matches
from jaxunlearn.tables.cells import Spelling
from jaxunlearn.tables.headers import near_miss, plain_name
from jaxunlearn.tables.reader import read_grid

MOST_BYTES = 2**26
MOST_RECORDS = 200_000
# Each cell or JSON value becomes a Python object.
MOST_VALUES = 5_000_000
_JSON = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", *_JSON, *parquet.SUFFIXES, *workbooks.SUFFIXES)
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
# JSON can spell half of a character, which no tokenizer accepts.
_SURROGATE = re.compile("[\ud800-\udfff]")

_T = TypeVar("_T")


class _Error:
    """Stands for a cell in which a spreadsheet has an error, or a formula with no result."""


@dataclasses.dataclass(frozen=True)
class Record:
    """
    Attributes:
        place: "line 3", "row 3" in a workbook or Parquet file, or "record 3" in a JSON file.
    """

    path: Path
    place: str
    fields: dict[str, Any]

    def error(self, message: str) -> InputError:
        return InputError(f"{self.path}, {self.place}: {message}")

    def has(self, column: str) -> bool:
        return plain_name(column) in map(plain_name, self.fields)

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
        if isinstance(value, _Error):
            raise self.error(f"{column!r} holds a spreadsheet's error, or a formula with no result. Mend the cell.")
        if isinstance(value, list | dict):
            kind = "a list" if isinstance(value, list) else "an object"
            raise self.error(f"{column!r} holds {kind}, not text. Name a column of text.")
        text = "" if value is None else value if isinstance(value, str) else json.dumps(value)
        if _SURROGATE.search(text):
            raise self.error(f"{column!r} has a \\u escape that is half of a character. Complete or remove it.")
        return text

    def _field(self, fields: Any, name: str) -> Any:
        keys = list(fields) if isinstance(fields, dict) else []
        if not (found := [key for key in keys if plain_name(key) == plain_name(name)]):
            raise self.error(f"there is no {name!r}.{near_miss(name, keys)} Add it, or name another column.")
        if len(found) > 1:
            raise self.error(f"{len(found)} columns are named {name!r}, counting any case. Rename all but one.")
        return fields[found[0]]


def read_records(path: Path, columns: Sequence[str], encoding: str | None) -> list[Record]:
    """`columns` tell a header from a title. A JSON value that is not an object is taken as the first of them."""
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise InputError(f"The format of {path} is not known. Its name must end in one of {listed(SUFFIXES, 20)}.")
    if suffix not in _JSON:
        return limited(path, _table_records(path, columns, encoding))
    return _json_records(path, read_text(path, most_bytes=MOST_BYTES, encoding=encoding), columns, suffix != ".json")


def read_json_lines(path: Path, columns: Sequence[str]) -> list[Record]:
    """A file with a JSON value on each line, whatever its name. One that ends in .gz is unpacked."""
    if path.suffix != ".gz":
        return _json_records(path, read_text(path, most_bytes=MOST_BYTES), columns, lines=True)
    try:
        with gzip.open(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(MOST_BYTES + 1)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise InputError(f"{path} is not whole, gzipped UTF-8 text. Fetch it again.") from error
    if len(text) > MOST_BYTES:
        raise InputError(f"{path} unpacks to more than the limit of {MOST_BYTES:,} characters. Split it.")
    return _json_records(path, text, columns, lines=True)


def _json_records(path: Path, text: str, columns: Sequence[str], lines: bool) -> list[Record]:
    if not text.strip():
        raise InputError(f"{path} is empty. Pass a file that holds texts.")
    limits.require_within(str(path), _count_values(text), MOST_VALUES, "values", "Split it.")
    values = _jsonl_values(path, text) if lines else _json_values(path, text, columns)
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


def _table_records(path: Path, columns: Sequence[str], encoding: str | None) -> Iterator[Record]:
    limits.require_file(path, MOST_BYTES, MOST_VALUES)
    grid = read_grid(path, expect=columns, spelling=Spelling(encoding=encoding), prose=True, most_bytes=MOST_BYTES)
    if not len(grid.rows):
        return
    if missing := [name for name in columns if plain_name(name) not in map(plain_name, grid.columns)]:
        raise InputError(
            f"{grid.source} has no header with {listed(missing)}.{near_miss(missing[0], grid.columns)} "
            "Add it, or name another column."
        )
    limits.require_within(grid.source, len(grid.rows) * len(grid.columns), MOST_VALUES, "cells", "Split it.")
    unit, kept = "line" if grid.separator else "row", grid.filled & ~grid.repeats_header()
    values = {}
    for name, column in grid.columns.items():
        cells: list[Any] = [{}] * 2 if column.unreadable else column.written.to_pylist()
        # Among texts, a row of hashes is a rule or a heading's mark.
        for code in np.flatnonzero(column.error & ~matches(column.text, "#+")).tolist():
            cells[code] = _Error()
        values[name] = cells, column.codes.tolist()
        if grid.separator and len(grid.columns) == 1:
            kept |= np.array([cell == "" for cell in cells])[column.codes]  # a lone "" spells an empty text
    for at in np.flatnonzero(kept).tolist():
        yield Record(
            path, f"{unit} {grid.rows[at]}", {name: cells[codes[at]] for name, (cells, codes) in values.items()}
        )


def _count_values(text: str) -> int:
    """At least as many as the JSON has, counted without building them."""
    count = text.count(",") + text.count("[") + text.count("{")
    if count > MOST_VALUES:
        for string in itertools.islice(_STRING.finditer(text), 2 * MOST_VALUES):
            count -= sum(map(string[0].count, ",[{"))
    return count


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
    wanted = plain_name(columns[0].partition(".")[0])
    if wanted not in map(plain_name, whole):
        lists = [name for name, value in whole.items() if isinstance(value, list)]
        if len(lists) != 1:
            return [whole]
        _require_no_more(path, [value for name, value in whole.items() if name != lists[0]], wanted)
        return whole[lists[0]]
    if not all(isinstance(value, list | dict) for value in whole.values()):
        _require_no_more(path, [value for value in whole.values() if isinstance(value, list)], wanted)
        return [whole]
    table = {name: cells if isinstance(cells, dict) else dict(enumerate(cells)) for name, cells in whole.items()}
    keys = next(iter(table.values())).keys()
    if any(cells.keys() != keys for cells in table.values()):
        raise InputError(f"The columns of {path} do not have the same rows. Give each a value in every row.")
    return [{name: cells[key] for name, cells in table.items()} for key in keys]


def _require_no_more(path: Path, values: list[Any], wanted: str) -> None:
    """Records beside those that are read would be passed over in silence."""
    while values:
        if any(isinstance(value, dict) and wanted in map(plain_name, value) for value in values):
            raise InputError(f"{path} has {wanted!r} at more than one level. Write all the records as one list.")
        nested = [each.values() if isinstance(each, dict) else each for each in values if isinstance(each, dict | list)]
        values = list(itertools.chain.from_iterable(nested))


def _parsed(path: Path, text: str, line: int | None) -> Any:
    try:
        return parsed(text, partial(json.loads, object_pairs_hook=_object, parse_constant=lambda _: None))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {line or error.lineno}, column {error.colno}: this is not valid JSON ({error.msg}). "
            "A .jsonl file holds a record on each line, and a .json file one list."
        ) from None  # the cause carries the file's text
    except ValueError as error:
        raise InputError(f"{path}{f', line {line}' if line else ''}: {error}") from error


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise InputError("an object has the same key twice, so one value would be lost. Rename or remove one.")
    return fields
