"""Column names: matching them as people type them, and finding the line that holds them."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.text import suggestion

HEADER_WITHIN = 50


class Line(NamedTuple):
    """One way to read a line near the top of a file.

    Attributes:
        row: Its number, from 1.
        fields: Its cells, stripped.
        separator: What split them, in a text file.
        breaks: The line breaks inside its quoted cells.
    """

    row: int
    fields: list[str]
    separator: str = ""
    breaks: int = 0

    @property
    def filled(self) -> list[str]:
        return [field for field in self.fields if field]


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def candidates(name: str, names: Iterable[str]) -> list[str]:
    """The exact match if there is one, else all that differ only in case and spacing."""
    names, wanted = list(names), folded(name)
    exact = [each for each in (name, name.strip()) if each in names]
    return exact[:1] or [each for each in names if folded(each) == wanted]


def find_name(name: str, names: Iterable[str], where: str) -> str:
    """The one of `names` that `name` means. `where` says whose names they are, to begin a message."""
    names = list(names)
    found = candidates(name, names)
    if not found:
        raise InputError(f"{where} has no column {name!r}. {suggestion(name, names)}")
    if len(found) > 1:
        raise InputError(f"{where} has the columns {listed(found)}, so {name!r} is ambiguous. Spell one exactly.")
    return found[0]


def best_header(lines: Sequence[Line], expect: Sequence[str]) -> Line | None:
    """The first line with the most expected names. A lone name gives way to a line of several, as a title would."""
    wanted = set(map(folded, expect))

    def merit(line: Line) -> tuple[int, bool, int, int]:
        return len(wanted.intersection(map(folded, line.filled))), len(line.filled) > 1, -line.row, len(line.fields)

    best = max(lines, key=merit, default=None)
    return best if best is not None and merit(best)[0] else None


def no_header(source: str, lines: Sequence[Line], expect: Sequence[str]) -> InputError:
    widest = max((line.filled for line in lines), key=len)
    return InputError(
        f"{source}: no header in the first {HEADER_WITHIN} rows has {'any of ' * (len(expect) > 1)}{listed(expect)}. "
        f"{suggestion(expect[0], [field[:80] for field in widest])} Columns are separated by commas, semicolons, "
        "tabs or bars. If there is no header, give the names under columns."
    )


def given_header(source: str, lines: Sequence[Line], names: Sequence[str]) -> Line:
    """A header for a file that has none, placed just above its first row."""
    first = [line for line in lines if line.row == lines[0].row]
    fitting = [line for line in first if len(line.fields) >= len(names) and not any(line.fields[len(names) :])]
    line = max(fitting or first, key=lambda each: len(each.fields))
    if not fitting:
        raise InputError(f"{source}: columns has {len(names)} names, but row {line.row} has {len(line.fields)} fields.")
    if set(map(folded, line.filled)) & set(map(folded, names)):
        raise InputError(f"{source}: row {line.row} looks like a header. columns is for files without one: omit it.")
    return Line(line.row - 1, [name.strip() for name in names], line.separator)
