"""The lines outside a table. Each must plainly not be a row of it, or the file is refused."""

import re
from collections.abc import Sequence
from functools import cache

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.tables.columns import MARKERS, Column
from jaxunlearn.tables.headers import Line

_SAMPLE = 10_000
_FEW_VALUES = 100
_LONGEST_PROSE_TITLE = 80
# A cell's form is which of these it has: a letter, a digit, a space, nothing but a number, and a caption's marks.
_TRAITS = tuple(map(re.compile, (r"[^\W\d_]", r"\d", r"\s", r"^[+-]?[\d.,]+(?:[eE][+-]?\d+)?$", r"^#\s|:$")))


class Likeness:
    """Whether lines look like the rows under a header."""

    def __init__(self, header: Line, columns: Sequence[Column]) -> None:
        self._width, self._columns = len(header.filled), columns
        self._values = cache(lambda at: set(columns[at].text[:_SAMPLE].to_pylist()) if at < len(columns) else set())
        self._forms = cache(lambda at: set(map(_form, self._values(at))))

    def fits(self, at: int, cell: str) -> bool:
        return _form(cell) in self._forms(at) or (cell != "" and cell.lower() in MARKERS)

    def is_usual(self, at: int, cell: str) -> bool:
        """It fits; and if it is a word, in a column of a few that repeat, it is one of those."""
        if not self.fits(at, cell):
            return False
        few = at < len(self._columns) and len(self._values(at)) <= min(len(self._columns[at].codes) / 2, _FEW_VALUES)
        return not few or cell in self._values(at) or cell.lower() in MARKERS or any(map(str.isdigit, cell))

    def is_row(self, line: Line) -> bool:
        """Beyond doubt: it has all the cells, and each is like its column."""
        cells = [(at, cell) for at, cell in enumerate(line.fields) if cell]
        return len(cells) == self._width > 1 and all(self.fits(*each) for each in cells)

    def is_title(self, line: Line) -> bool:
        """Beyond doubt: it is not full, it begins with a phrase or unlike a row, and half of it is unlike one."""
        cells = [(at, cell) for at, cell in enumerate(line.fields) if cell]
        (at, first), fitting = cells[0], [self.fits(*each) for each in cells]
        letter, digit, space, *_ = _form(first)
        worded = letter and (space or not digit) and first not in self._values(at)
        if len(cells) == self._width:
            return self._width == 1 and worded and not fitting[0]
        return (worded or not fitting[0]) and (len(cells) == 1 or 2 * sum(fitting) <= len(cells))


def titles_above(
    source: str, top: Sequence[Line], header: Line, columns: Sequence[Column], *, prose: bool
) -> list[Line]:
    """The lines above a header, once it is certain that none is a row."""
    hints = {line.row for line in top if re.fullmatch("sep=.?", line.fields[0])}  # Excel's, of the separator
    readings = [line for line in top if line.row < header.row and line.row not in hints]
    above: dict[int, Line] = {}
    for line in readings:
        # A line's first reading is the unsplit one, which its split at the header's separator replaces.
        if line.row not in above or line.separator == header.separator:
            above[line.row] = line
    likeness, set_off = Likeness(header, columns), header.row - 1 not in above
    rows = {line.row for line in readings if likeness.is_row(line)}
    # Any phrase could be a text, so above texts a title is also short, not a sentence, and set off by a blank line.
    rows |= {
        row
        for row, line in above.items()
        if not likeness.is_title(line) or (prose and not (set_off and _is_heading(line, header)))
    }
    if rows:
        unit = ("line" if prose else "row") + "s" * (len(rows) > 1)
        raise InputError(
            f"{source}: the header is in {'line' if prose else 'row'} {header.row}, but {unit} {listed(sorted(rows))} "
            "above it may be data. Move the header to the top, and remove any title."
        )
    return list(above.values())


def _is_heading(line: Line, header: Line) -> bool:
    first = line.fields[0]
    return (
        len(header.filled) > 1
        and line.filled == [first]
        and len(first) <= _LONGEST_PROSE_TITLE
        and not first.endswith((".", "!", "?"))
    )


def _form(cell: str) -> tuple[bool, ...]:
    return tuple(trait.search(cell) is not None for trait in _TRAITS)
