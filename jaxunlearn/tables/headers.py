"""Column names: matching them as people type them, and finding the line that holds them."""

import difflib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxunlearn.core.data.keys import folded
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


def plain_name(name: str) -> str:
    return folded(name.replace("_", " "))


class Names:
    """Finds names as people type them, each in constant time. `where` says whose they are, to begin a message."""

    def __init__(self, names: Iterable[str], where: str) -> None:
        self._exact, self._where = dict.fromkeys(names), where
        self._alike: dict[str, list[str]] = {}
        for name in self._exact:
            self._alike.setdefault(plain_name(name), []).append(name)

    def candidates(self, name: str) -> list[str]:
        """The exact match if there is one, else all that differ only in case and spacing."""
        exact = [each for each in (name, name.strip()) if each in self._exact]
        return exact[:1] or self._alike.get(plain_name(name), [])

    def find(self, name: str) -> str:
        found = self.candidates(name)
        if not found:
            raise InputError(f"{self._where} has no column {name!r}. {suggestion(name, self._exact)}")
        if len(found) > 1:
            raise InputError(
                f"{self._where} has the columns {listed(found)}, so {name!r} is ambiguous. Spell one exactly."
            )
        return found[0]


def best_header(lines: Sequence[Line], expect: Sequence[str]) -> Line | None:
    """The first line with the most expected names. A lone name gives way to a line of several, as a title would."""
    wanted = set(map(plain_name, expect))

    def merit(line: Line) -> tuple[int, bool, int, int]:
        return len(wanted.intersection(map(plain_name, line.filled))), len(line.filled) > 1, -line.row, len(line.fields)

    best = max(lines, key=merit, default=None)
    return best if best is not None and merit(best)[0] else None


def no_header(source: str, lines: Sequence[Line], expect: Sequence[str], *, private: bool) -> InputError:
    fields = [field[:80] for field in max((line.filled for line in lines), key=len)]
    if private:
        hint, advice = near_miss(expect[0], fields), "Add a header, or name another column."
    else:
        hint, advice = f" {suggestion(expect[0], fields)}", "If there is no header, give the names under columns."
    return InputError(
        f"{source} has no header with {'any of ' * (len(expect) > 1)}{listed(expect)} in its first {HEADER_WITHIN} "
        f"rows.{hint} Columns are separated by commas, semicolons, tabs or bars. {advice}"
    )


def near_miss(name: str, names: Iterable[str]) -> str:
    """A hint that quotes nothing else: in a file of secrets with no header, the supposed names are the secrets."""
    by_plain = {plain_name(each): each for each in names}
    near = difflib.get_close_matches(plain_name(name), by_plain, n=1, cutoff=0.7)
    return f" Did you mean {by_plain[near[0]]!r}?" if near else ""


def given_header(source: str, lines: Sequence[Line], names: Sequence[str]) -> Line:
    """A header for a file that has none, placed just above its first row."""
    first = [line for line in lines if line.row == lines[0].row]
    fitting = [line for line in first if len(line.fields) >= len(names) and not any(line.fields[len(names) :])]
    line = max(fitting or first, key=lambda each: len(each.fields))
    if not fitting:
        raise InputError(f"{source}: columns has {len(names)} names, but row {line.row} has {len(line.fields)} fields.")
    if set(map(plain_name, line.filled)) & set(map(plain_name, names)):
        raise InputError(f"{source}: row {line.row} looks like a header. columns is for files without one: omit it.")
    return Line(line.row - 1, [name.strip() for name in names], line.separator)
