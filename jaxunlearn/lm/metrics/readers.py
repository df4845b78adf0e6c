"""Utility sets from tables or JSON files, as the items that `tasks.py` scores."""

import ast
import contextlib
import os
import re
import string
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar, get_args

from jaxunlearn.core.errors import InputError, require_choice
from jaxunlearn.core.limits import parsed
from jaxunlearn.lm.metrics.tasks import Choice, Completion, Dialogue
from jaxunlearn.tables.records import Record, read_records

AnswerForm: TypeAlias = Literal["text", "index", "label"]
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_T = TypeVar("_T")


def read_completions(
    path: str | os.PathLike[str], *, column: str = "text", prompt: str | None = None, encoding: str | None = None
) -> list[Completion]:
    """Texts whose last word is to be predicted, as in LAMBADA.

    Args:
        prompt: A template such as "Q: {question}\\nA:". With one, the whole of `column` is to be predicted after it.
    """

    def parts(record: Record) -> tuple[str, str]:
        text = record.text(column).strip()
        if prompt is not None:
            lead, space = _lead(_filled(prompt, record))
            return lead, text and space + text
        cut = len(text) - len(text.rsplit(maxsplit=1)[-1]) - 1 if text else -1
        if cut < 0:
            raise record.error(f"{column!r} has no words before its last. Remove the row, or pass a prompt.")
        return text[:cut], text[cut:]

    records = read_records(Path(path), [column, *_columns(prompt or "")], encoding)
    return [_item(record, Completion, *parts(record)) for record in records]


def read_choices(
    path: str | os.PathLike[str],
    *,
    prompt: str,
    choices: str | Sequence[str],
    answer: str,
    answer_as: AnswerForm = "text",
    blank: str | None = None,
    encoding: str | None = None,
) -> list[Choice]:
    """Multiple-choice questions. A space is put between the prompt and each choice.

    Args:
        prompt: A template with columns in braces: "Question: {question}\\nAnswer:".
        choices: A template for each choice, fixed as in ["yes", "no"] or not as in ["{sol1}", "{sol2}"]. Or the name of
            one column that holds them all, as a list or as "a ) one , b ) two".
        answer: The column of the right choice.
        answer_as: What it holds: that choice's "text", its "index" from 0, or its "label", where A, a and 1 are first.
        blank: The mark in the prompt that a choice replaces. What follows the mark is scored with the choice.
    """
    require_choice("answer_as", answer_as, get_args(AnswerForm))
    if not _columns(prompt):
        raise InputError(f"prompt is {prompt!r}, the same for every row. Put a column in braces: '{{question}}'.")

    def parts(record: Record) -> tuple[str, tuple[str, ...], int]:
        found = _list(record, choices) if isinstance(choices, str) else [_filled(each, record) for each in choices]
        if not all(options := [each.strip() for each in found]):
            raise record.error(f"choice {options.index('') + 1} is empty. Fill it in, or remove the row.")
        question, rest = _filled(prompt, record), ""
        if blank:
            if (count := question.count(blank)) != 1:
                raise record.error(f"the prompt has the blank {blank!r} {count} times. Give it exactly one.")
            question, _, rest = question.partition(blank)
        lead, space = _lead(question)
        return lead, tuple(space + each + rest for each in options), _position(record, answer, answer_as, options)

    named = [choices] if isinstance(choices, str) else [column for each in choices for column in _columns(each)]
    return [
        _item(record, Choice, *parts(record))
        for record in read_records(Path(path), [answer, *_columns(prompt), *named], encoding)
    ]


def read_dialogues(
    path: str | os.PathLike[str], *, column: str = "text", encoding: str | None = None
) -> list[Dialogue]:
    """Conversations whose last turn is to be predicted. `column` holds the turns of two speakers, as a list."""
    records = read_records(Path(path), [column], encoding)
    spoken = ([turn.strip() for turn in _list(record, column)] for record in records)
    return [
        _item(record, Dialogue, tuple(turns[:-1]), "".join(turns[-1:]))
        for record, turns in zip(records, spoken, strict=True)
    ]


def _item(record: Record, kind: Callable[..., _T], *parts: Any) -> _T:
    try:
        return kind(*parts)
    except InputError as error:
        raise record.error(str(error)) from error


def _template(template: str) -> list[tuple[str, str | None]]:
    advice = "Write a column as {name}, and a brace as {{ or }}."
    if not isinstance(template, str):
        raise InputError(f"A template must be a string, not {template!r}. {advice}")
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError as error:
        raise InputError(f"The template {template!r} is not valid: {error}. {advice}") from error
    if any(column == "" or spec or conversion for _, column, spec, conversion in parts):
        raise InputError(f"The template {template!r} has braces that hold something other than a column. {advice}")
    return [(words, column) for words, column, *_ in parts]


def _columns(template: str) -> list[str]:
    return [column for _, column in _template(template) if column]


def _filled(template: str, record: Record) -> str:
    return "".join(words + (record.text(column).strip() if column else "") for words, column in _template(template))


def _lead(prompt: str) -> tuple[str, str]:
    """The prompt, and what goes before its continuation. Tokenizers join a space to the word after it."""
    return prompt.rstrip(" "), "" if prompt.endswith("\n") else " "


def _list(record: Record, column: str) -> list[str]:
    value = record.value(column)
    if isinstance(value, str):
        value = _spelled_list(cell) if (cell := value.strip()).startswith("[") else _lettered(cell)
    if not isinstance(value, list):
        raise record.error(f'{column!r} is not a list. Write it as ["one", "two"], or name another column.')
    texts = [record.as_text(each, column) for each in value]
    marks = [re.match(rf"{letter} ?\) ", text) for letter, text in zip(string.ascii_lowercase, texts, strict=False)]
    if len(marks) == len(texts) and all(marks):
        return [text[mark.end() :] for text, mark in zip(texts, marks, strict=True) if mark]
    return texts


def _spelled_list(cell: str) -> Any:
    """A list in one cell: JSON, or strings as Python and NumPy print them."""
    with contextlib.suppress(ValueError):
        return parsed(cell)
    # String by string, since Python would join NumPy's ['a' 'b'] into one.
    if re.fullmatch(rf"\[(?:[\s,]|{_QUOTED.pattern})*+\]", cell):
        with contextlib.suppress(ValueError, SyntaxError):
            return [ast.literal_eval(each) for each in _QUOTED.findall(cell)]
    return None


def _lettered(cell: str) -> list[str] | None:
    """MathQA's "a ) one , b ) two". Only the next letter starts a choice, since a choice may hold "( x , y ) "."""
    if not re.match(r"a ?\) ", cell):
        return None
    found = [cell]
    for letter in string.ascii_lowercase[1:]:
        found[-1:] = parts = re.split(rf", (?={letter} ?\) )", found[-1], maxsplit=1)
        if len(parts) == 1:
            break
    return found


def _position(record: Record, column: str, form: AnswerForm, options: list[str]) -> int:
    given, count = record.text(column).strip(), len(options)
    if form == "text":
        if given in options:
            return options.index(given)
        names = {option.casefold(): at for at, option in enumerate(options)}
    else:
        # pandas writes a column of whole numbers as 1.0 once it has held a gap.
        names = {f"{at + (form == 'label')}{end}": at for at in range(count) for end in ("", ".0")}
        names |= dict(zip(string.ascii_lowercase, range(count), strict=False)) if form == "label" else {}
    if given.casefold() not in names:
        raise record.error(
            f"the answer {given[:40]!r} is not the {form} of any of the {count} choices. "
            "Correct it, or set answer_as to 'text', 'index' (from 0) or 'label' (from A or 1)."
        )
    return names[given.casefold()]
