"""Markdown for the parts of the manual that are written from results."""

import re
import textwrap
from collections.abc import Iterable, Sequence

WIDTH = 120
# A line breaks neither in code or a link's text, nor before a unit, nor where it would then begin a list.
_UNBROKEN = re.compile(r"`[^`]*`|\[[^\]]*\]\(|\d (?:%|m?s\b|[MG]i?B\b)| (?:[-+*>×±]|\d+\.) ")
_ITEM = re.compile(r"(?:- |\d+\. )?")
_SPACE = "\0"


def with_table(page: str, name: str, rows: Iterable[Sequence[str]]) -> str:
    """The page with these rows, of which the first is the head, in place of the table under its named comment."""
    head, *body = rows
    lines = "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body))
    marker = f"<!-- The table of {name} is written by `python -m benchmarks.document`. -->\n\n"
    before, after = page.split(marker)
    return before + marker + lines + re.sub(r"\A(\|.*\n)*", "", after)


def wrapped(page: str) -> str:
    """The page with each paragraph or list item that has too long a line filled again."""
    parts = re.split(r"(^```.*?^```\n|^[|#<][^\n]*\n|^\n|^(?=- |\d+\. ))", page, flags=re.MULTILINE | re.DOTALL)
    return "".join(part if at % 2 else _filled(part) for at, part in enumerate(parts))


def _filled(paragraph: str) -> str:
    if all(len(line) <= WIDTH for line in paragraph.splitlines()):
        return paragraph
    text = _UNBROKEN.sub(lambda found: found[0].replace(" ", _SPACE), " ".join(paragraph.split()))
    indent = " " * len(_ITEM.findall(text)[0])
    filled = textwrap.fill(text, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return filled.replace(_SPACE, " ") + "\n"
