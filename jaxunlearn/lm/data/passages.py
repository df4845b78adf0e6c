"""Files of texts: plain text, or a column of a table. No error quotes a text."""

import io
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias, get_args

from jaxunlearn.core.errors import InputError, require_choice
from jaxunlearn.core.text import read_text
from jaxunlearn.tables.headers import plain_name
from jaxunlearn.tables.records import MOST_BYTES, SUFFIXES, Record, limited, read_records

Split: TypeAlias = Literal["paragraphs", "lines", "file"]
MOST_CHARACTERS = 1_000_000


class Passage(NamedTuple):
    """A text, and where its file has it. `prompt` and `id` are empty if the file gives none."""

    place: str
    text: str
    prompt: str = ""
    id: str = ""


def read_texts(
    path: str | os.PathLike[str], *, column: str = "text", split: Split = "paragraphs", encoding: str | None = None
) -> list[str]:
    """The texts of a file, as they are written, for `ju.lm.dataset`.

    Args:
        column: Where a table or a JSON file has them, in any case. Its other columns are not returned.
        split: What one text is in any other file: the lines between blank ones, one line, or the whole "file".
        encoding: Of a text file, if it is not UTF-8.
    """
    return [passage.text for passage in read_passages(Path(path), column=column, split=split, encoding=encoding)]


def read_passages(
    path: Path, *, column: str = "text", split: Split = "paragraphs", encoding: str | None = None
) -> list[Passage]:
    require_choice("split", split, get_args(Split))
    if is_table(path):
        passages = [_passage(record, column) for record in read_records(path, [column], encoding)]
    else:
        passages = limited(path, _pieces(read_text(path, most_bytes=MOST_BYTES, encoding=encoding), split))
    if empty := [each.place for each in passages if not each.text.strip()]:
        raise InputError(f"{path} has an empty text at {places(empty)}. Fill it in, or remove the row.")
    if long := [each.place for each in passages if len(each.prompt) + len(each.text) > MOST_CHARACTERS]:
        raise InputError(
            f"{path} has a text over the limit of {MOST_CHARACTERS:,} characters at {places(long)}. Split it."
        )
    return passages


def is_table(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def places(found: Sequence[str], most: int = 5) -> str:
    return ", ".join(found[:most]) + (f" and {len(found) - most:,} more" if len(found) > most else "")


def _passage(record: Record, column: str) -> Passage:
    # The texts' own column is never also the id, which a report would quote.
    prompt, name = (
        record.text(each) if record.has(each) and each != plain_name(column) else "" for each in ("prompt", "id")
    )
    return Passage(record.place, record.text(column), prompt, name.strip())


def _pieces(text: str, split: Split) -> Iterator[Passage]:
    if split == "file":
        yield from [Passage("line 1", text.strip("\n"))] if text.strip() else []
        return
    for filled, group in itertools.groupby(enumerate(io.StringIO(text), 1), key=lambda each: bool(each[1].strip())):
        if filled and split == "lines":
            yield from (Passage(f"line {number}", line.rstrip("\n")) for number, line in group)
        elif filled:
            number, first = next(group)
            yield Passage(f"line {number}", (first + "".join(line for _, line in group)).rstrip("\n"))
