"""A program that renders conversations with a chat template, from JSON on its input to a line each on its output.

A template is code from a stranger. Jinja's sandbox keeps it from files and objects, but not from looping or allocating
without end, and only a process of its own can be stopped in the middle of that. So this imports nothing of ours.
"""

import contextlib
import datetime
import faulthandler
import json
import os
import sys
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, TypeAlias

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

Messages: TypeAlias = list[dict[str, str]]

# A row's tokens must not depend on the day. This is the one that Llama 3's template takes when it has no clock.
TODAY = datetime.datetime(2024, 7, 26)
_MOST_BYTES = 2**31


class _Generation(Extension):
    """The tag with which some templates mark the assistant's text. It changes nothing that is written."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _renderer(source: str, variables: dict[str, Any], most: int) -> Callable[[Messages, bool], str]:
    """With the settings, filters and globals that transformers gives a template, less those that draw at random."""
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(raise_exception=_refuse, strftime_now=TODAY.strftime)
    del jinja.filters["random"], jinja.globals["lipsum"]
    template = jinja.from_string(source, {"tools": None, "documents": None} | variables)

    def render(messages: Messages, opened: bool) -> str:
        parts, size = [], 0
        for part in template.generate(messages=messages, add_generation_prompt=opened):
            parts.append(part)
            if (size := size + len(part)) > most:
                _refuse(f"it writes more than the limit of {most:,} characters")
        return "".join(parts)

    return render


def _around(render: Callable[[Messages, bool], str], messages: Messages, at: int, mark: str) -> list[str]:
    """What is written before and after a reply in that place."""
    parts = render([*messages[:at], {"role": "assistant", "content": mark}, *messages[at + 1 :]], False).split(mark)
    if len(parts) != 2:
        _refuse(f"it writes the assistant's message {at} {len(parts) - 1} times, and not once")
    return parts


def _shared(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (they are not paths)


def _rendered(render: Callable[[Messages, bool], str], messages: Messages, opened: bool) -> dict[str, Any]:
    """The text, and for each reply its start, its end and what closes it. An opened text has one, empty, at its end.

    A reply is found by putting a mark in its place. A search for its own text would miss one that the template trims
    or rewrites, and could land in another message.
    """
    text, mark, replies = render(messages, opened), "\ue000r\ue001", []
    while mark in text:
        mark = mark.replace("r", "rr")
    if opened:
        return {"text": text, "replies": [(len(text), len(text), _around(render, messages, len(messages), mark)[1])]}
    for at in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
        before, after = _around(render, messages, at, mark)
        if not text.endswith(after):
            _refuse(f"what it writes after message {at} depends on that message, so the reply has no clear end")
        start, end = len(_shared(before, text)), len(text) - len(after)
        # All that follows the generation prompt is the model's to write, an empty block of reasoning too.
        if at and text.startswith(prompt := render(messages[:at], True)):
            start = min(start, len(prompt))
        replies.append((start, end, _shared(after, _around(render, messages[: at + 1], at, mark)[1])))
    return {"text": text, "replies": replies}


def main() -> None:
    job = json.load(sys.stdin)
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has this limit
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    try:
        faulthandler.dump_traceback_later(job["seconds"], exit=True)
        render = _renderer(job["source"], job["variables"], job["characters"])
        for messages in job["conversations"]:
            print(json.dumps(_rendered(render, messages, job["opened"])), flush=True)
            faulthandler.dump_traceback_later(job["seconds"], exit=True)
    except Exception as error:  # a template can raise whatever Python can
        print(json.dumps({"error": str(error)[:300] or type(error).__name__}))


if __name__ == "__main__":
    main()
