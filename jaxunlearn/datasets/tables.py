"""CSV files as cells of text. `columns.py` decides what the cells mean."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.datasets.extras import require_extra
from jaxunlearn.datasets.text import read_text, suggestion

MOST_BYTES = 2**28
MOST_COLUMNS = 20_000
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50


def read_table(path: Path, *, target: str, names: Sequence[str] | None = None) -> tuple[Any, str]:
    """A DataFrame of stripped text, indexed by the row numbers that a spreadsheet would show, and the separator.

    The header is the first line that has `target` as a field, which also settles the separator and passes over
    any title. A file with no header needs `names`.
    """
    pandas = require_extra("pandas", "tables")
    text = read_text(path, most_bytes=MOST_BYTES)
    lines = list(itertools.islice(io.StringIO(text), _HEADER_WITHIN))
    if not text.strip():
        raise InputError(f"{path} is empty.")
    try:
        skipped, separator, header = _header(lines, target) if names is None else _layout(lines, names)
        if len(header) > MOST_COLUMNS:
            raise InputError(f"it has {len(header):,} columns, over the limit of {MOST_COLUMNS:,}. Use a .npz file.")
        # Stand-ins for the lines above the data fix the width and keep the line numbers in errors true.
        width = separator.join("x" * len(header))
        cells = pandas.read_csv(
            io.StringIO(f"{width}\n" * skipped + text[sum(map(len, lines[:skipped])) :]),
            sep=separator,
            header=None,
            dtype=object,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            engine="python",  # the C parser pads a short row in silence
        )
        cells.index += 1
        return _tidied(cells.iloc[skipped:], header), separator
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (csv.Error, pandas.errors.ParserError) as error:
        advice = "Look for a value that holds the separator without quotes, or a quote that is not closed."
        raise InputError(f"{path} is not valid CSV: {error}. {advice}") from error


def _fields(line: str, separator: str) -> list[str]:
    return [field.strip() for field in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _header(lines: list[str], target: str) -> tuple[int, str, list[str]]:
    splits = [(number, each, _fields(line, each)) for number, line in enumerate(lines, 1) for each in _SEPARATORS]
    for number, separator, fields in splits:
        if target in fields and sum(map(bool, fields)) > 1:
            return number, separator, fields
    widest = max((fields for *_, fields in splits), key=len)
    raise InputError(
        f"no header in the first {_HEADER_WITHIN} lines has the target {target!r} among other columns, separated by "
        f"commas, semicolons, tabs or bars. {suggestion(target, widest)} If there is no header, set data.columns."
    )


def _layout(lines: list[str], names: Sequence[str]) -> tuple[int, str, list[str]]:
    number, first = next(((number, line) for number, line in enumerate(lines, 1) if line.strip()), (1, ""))
    separator = max(_SEPARATORS, key=lambda each: len(_fields(first, each)) == len(names))
    fields = _fields(first, separator)
    if len(fields) != len(names):
        raise InputError(f"data.columns has {len(names)} names, but row {number} has {len(fields)} fields.")
    if {field.casefold() for field in fields} & {name.casefold() for name in names}:
        raise InputError(f"row {number} looks like a header. data.columns is for files without one: leave it out.")
    return number - 1, separator, list(names)


def _tidied(cells: Any, header: list[str]) -> Any:
    present = cells.notna().to_numpy()
    cells = cells.fillna("").map(str.strip)
    filled = (cells != "").to_numpy()
    named = [bool(name) for name in header]
    if (short := filled.any(axis=1) & ~present[:, named].all(axis=1)).any():
        row = short.argmax()
        raise InputError(
            f"row {cells.index[row]} has {present[row].sum()} of the {sum(named)} fields: "
            f"{listed(cells.iloc[row][present[row]], 3)}. Complete or remove it."
        )
    if unnamed := [number + 1 for number, name in enumerate(header) if not name and filled[:, number].any()]:
        raise InputError(f"column {listed(unnamed)} has values but no name. Name it in the header, or remove it.")
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"the column names {listed(repeated)} are repeated. Rename one of each.")
    if not filled.any():
        raise InputError("it has no rows under the header.")
    return cells.set_axis(header, axis=1).loc[filled.any(axis=1), named]
