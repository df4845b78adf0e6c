"""Tables and text for terminals, logs and spreadsheets, where what users wrote must stay text."""

import re
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime

# What a spreadsheet would run as a formula, even in quotes. A plain signed number is not one.
_FORMULA = re.compile(r"(?![+-][0-9]+(\.[0-9]+)?\Z)\s*[=+\-@＝＋－＠]|[\t\r]")


def table(columns: Mapping[str, Sequence[str]], *, left: Collection[str]) -> str:
    """Cells under their headings, aligned to the right except in the columns that `left` names."""
    from tabulate import tabulate  # A tenth of a second, which most commands need not pay.

    cells = [list(map(printable, each)) for each in columns.values()]
    alignment = ["left" if heading in left else "right" for heading in columns]
    return tabulate(zip(*cells, strict=True), list(columns), colalign=alignment, disable_numparse=True)


def printable(text: str) -> str:
    """With control characters escaped, so that a label cannot move the cursor or begin a line of its own."""
    return "".join(each if each.isprintable() else in_ascii(each) for each in text)


def timestamp(time: datetime | None = None) -> str:
    """In UTC, as in ISO 8601; by default, now."""
    return (time or datetime.now(UTC)).astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def in_ascii(text: str) -> str:
    """The text with Python's escapes for all but printable ASCII, which any terminal or log can hold."""
    return "".join(each if " " <= each <= "~" else ascii(each)[1:-1] for each in text)


def escape_formula(cell: str) -> str:
    """A cell of a CSV file, with an apostrophe in front if a spreadsheet would otherwise run it."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
