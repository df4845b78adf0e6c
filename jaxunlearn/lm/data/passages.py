"""Files of texts or conversations: plain text, or a column of a table. No error quotes a text."""

import contextlib
import io
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from jaxunlearn.core.errors import InputError, require_choice
from jaxunlearn.core.limits import parsed
from jaxunlearn.core.text import read_text
from jaxunlearn.lm.data.marks import MOST_SPANS
from jaxunlearn.lm.hub.chat import MOST_CHARACTERS, Messages, checked_messages, is_conversation
from jaxunlearn.tables.headers import plain_name
from jaxunlearn.tables.records import MOST_BYTES, SUFFIXES, Record, limited, read_records

Split: TypeAlias = Literal["paragraphs", "lines", "file"]
_TEXT, _MESSAGES = "text", "messages"
_NO_HEADER = "has no header with"
_JSON_STRINGS = re.compile(r'\s*\[\s*["\]]')
_OBJECTS, _KEY = re.compile(r"\s*\[\s*\{"), re.compile(r"""["'](role|content|from|value)["']\s*:""")


class Passage(NamedTuple):
    """A text, and where its file has it. `prompt` and `id` are empty if the file gives none.

    Of a conversation, `text` is what the assistant says and `prompt` the rest, a message to a line.
    """

    place: str
    text: str
    prompt: str = ""
    id: str = ""
    messages: Messages | None = None
    spans: tuple[str, ...] = ()


def read_texts(
    path: str | os.PathLike[str], *, column: str | None = None, split: Split = "paragraphs", encoding: str | None = None
) -> list[Any]:
    """The texts or the conversations of a file, as they are written, for `ju.lm.dataset`.

    Args:
        column: Where a table or a JSON file has them, in any case: by default "text", or else "messages". Its other
            columns are not returned. A list of messages is a conversation; in a table, that list is written as JSON.
        split: What one text is in any other file: the lines between blank ones, one line, or the whole "file".
        encoding: Of a text file, if it is not UTF-8.
    """
    passages = read_passages(Path(path), column=column, split=split, encoding=encoding)
    return [passage.messages or passage.text for passage in passages]


def read_passages(
    path: Path,
    *,
    column: str | None = None,
    split: Split = "paragraphs",
    encoding: str | None = None,
    spans: bool = False,
) -> list[Passage]:
    """With `spans`, a table's column of that name or of "span" is read too."""
    require_choice("split", split, get_args(Split))
    if is_table(path):
        records, found = _records(path, column, encoding)
        passages = [_passage(record, found) for record in records]
        passages = list(map(_with_spans, passages, records)) if spans else passages
        if odd := [each.place for each in passages if bool(each.messages) != bool(passages[0].messages)]:
            raise InputError(f"{path} mixes conversations with plain texts, at {places(odd)}. Keep to one kind.")
        if column is None and found == _MESSAGES and not passages[0].messages:
            raise InputError(
                f"{path} has no 'text', and its 'messages' are not lists of a role and a content each. Mend them, or "
                "name the column that holds plain texts."
            )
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


def _records(path: Path, column: str | None, encoding: str | None) -> tuple[list[Record], str]:
    """With the column to read. A file that has neither of the usual ones is faulted for lacking the first."""
    if column is not None:
        return read_records(path, [column], encoding), column
    try:
        records = read_records(path, [_TEXT], encoding)
    except InputError as error:
        # A table's header is found by the column that is wanted.
        if _NO_HEADER not in str(error):
            raise
        try:
            return read_records(path, [_MESSAGES], encoding), _MESSAGES
        except InputError as other:
            raise error if _NO_HEADER in str(other) else other from None
    if any(record.has(_TEXT) for record in records):
        return records, _TEXT
    if not any(record.has(_MESSAGES) for record in records):
        is_one = path.suffix.lower() == ".json" and all(each.has("role") and each.has("content") for each in records)
        whole = Record(path, "record 1", {_MESSAGES: [record.fields for record in records]})
        return ([whole], _MESSAGES) if is_one else (records, _TEXT)
    by_columns = len(records) == 1 and isinstance(records[0].value(_MESSAGES), dict)
    return read_records(path, [_MESSAGES], encoding) if by_columns else records, _MESSAGES


def _spells_messages(text: str) -> bool:
    """Also in ShareGPT's form, which is then refused, and not read as prose."""
    keys = set(_KEY.findall(text)) if _OBJECTS.match(text) else set()
    return bool(keys & {"role", "content"}) or keys == {"from", "value"}


def _conversation(record: Record, column: str) -> Messages | None:
    value, is_meant = record.value(column), plain_name(column) == _MESSAGES
    if isinstance(value, str) and plain_name(column) != _TEXT and _spells_messages(value):
        try:
            value = parsed(value)
        except ValueError:
            raise record.error(f"{column!r} is not valid JSON. Write each conversation with json.dumps.") from None
    if is_meant and isinstance(value, dict):
        raise record.error(f"{column!r} is no list of messages that can be read. Write the file as JSON Lines.")
    if not is_conversation(value):
        return None
    messages = checked_messages(value, f"{record.path}, {record.place}")
    if not any(message["role"] == "assistant" for message in messages):
        raise record.error("the conversation has no assistant turn, and only those are scored. Add the reply.")
    return messages


def _passage(record: Record, column: str) -> Passage:
    # The texts' own column is never also the id, which a report would quote.
    prompt, name = (
        record.text(each) if record.has(each) and each != plain_name(column) else "" for each in ("prompt", "id")
    )
    if (messages := _conversation(record, column)) is None:
        return Passage(record.place, record.text(column), prompt, name.strip())
    contents = [message["content"].strip() for message in messages]
    for field in filter(record.has, ("prompt", "system", "tools")):
        value = value.strip() if isinstance(value := record.value(field), str) else value
        if field != plain_name(column) and value not in (None, "", [], "[]", *contents):
            raise record.error(
                f"its {field!r} is none of its messages, and would not be read. Make it one, or remove it."
            )
    said, asked = (
        "\n".join(record.as_text(each["content"], column) for each in messages if (each["role"] == "assistant") == own)
        for own in (True, False)
    )
    return Passage(record.place, said, asked, name.strip(), messages)


def _with_spans(passage: Passage, record: Record) -> Passage:
    """A cell holds one span, or a JSON list of them unless the text has that very string."""
    searched, spans = [passage.text, *([passage.prompt] if passage.messages else [])], []
    for column in filter(record.has, ("span", "spans")):
        value = record.value(column)
        if isinstance(value, str) and _JSON_STRINGS.match(value) and not any(value in each for each in searched):
            with contextlib.suppress(ValueError):
                value = parsed(value)
        spans += [record.as_text(each, column) for each in (value if isinstance(value, list) else [value])]
    if len(spans := [span for span in spans if span.strip()]) > MOST_SPANS:
        raise record.error(f"it has over {MOST_SPANS:,} spans. Split the text, or mark fewer.")
    for number, span in enumerate(spans, 1):
        if not any(span in each for each in searched):
            raise record.error(f"span {number} is not in the text. Copy it exactly, with its case and spaces.")
    return passage._replace(spans=tuple(spans))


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
