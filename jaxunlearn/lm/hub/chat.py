"""A checkpoint's chat template, and the text that it makes of conversations."""

import json
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from jaxunlearn.core.errors import InputError, StorageError, listed
from jaxunlearn.hub.tokenizer_files import content

Messages: TypeAlias = list[dict[str, str]]

TEMPLATE, NAMED = "chat_template.jinja", "additional_chat_templates"
ROLES = ("system", "developer", "user", "assistant", "tool")
MOST_MESSAGES, MOST_CHARACTERS = 1000, 1_000_000
# For the template on one conversation. It needs milliseconds.
MOST_SECONDS = 20.0


class Reply(NamedTuple):
    """Where an assistant's turn lies in a text, with the special token that ends it if there is one."""

    start: int
    end: int
    end_id: int | None


class Rendered(NamedTuple):
    text: str
    replies: list[Reply]


class Chat(NamedTuple):
    """
    Attributes:
        templates: As they are stored: none, one, or several by name. They are checked only when they are used.
        variables: The special tokens by their roles, such as `bos_token`.
        special: The id of each special token.
    """

    templates: Any
    variables: dict[str, str]
    special: dict[str, int]

    @classmethod
    def of(cls, files: Mapping[str, bytes], spec: Mapping[str, Any], settings: Mapping[str, Any]) -> Self:
        """Files come before the entry in the tokenizer's settings, as in transformers."""
        named = {Path(name).stem: files[name] for name in files if name.startswith(NAMED)}
        named = ({"default": files[TEMPLATE]} if TEMPLATE in files else {}) | named
        tokens = {name: content(settings[name]) for name in settings if name.endswith("_token")}
        special = {token["content"]: token["id"] for token in spec["added_tokens"] if token["special"]}
        variables = {name: token for name, token in tokens.items() if isinstance(token, str)}
        return cls(named or settings.get("chat_template"), variables, special)

    def rendered(
        self, conversations: Sequence[Any], names: Sequence[Any], options: Any = None, *, opened: bool = False
    ) -> list[Rendered]:
        """Errors call the conversations by `names`. With `opened`, each text ends where a new reply begins."""
        if not isinstance(options := {} if options is None else options, Mapping):
            raise InputError(f"chat_options must be a dict, as {{'enable_thinking': False}} is, not {options!r}.")
        job = {
            "source": self._chosen(options.get("chat_template")),
            "variables": self.variables | dict(options),
            "conversations": [
                checked_messages(each, f"the conversation {listed([name])}")
                for each, name in zip(conversations, names, strict=True)
            ],
            "opened": opened,
            "seconds": MOST_SECONDS,
            "characters": 2 * MOST_CHARACTERS,
        }
        found, failure = _in_sandbox(job)
        if failure is not None:
            raise InputError(
                f"The model's chat template failed on the conversation {listed([names[len(found)]])}: {failure!r}. "
                "Change the conversation to suit it, or pass another as chat_options={'chat_template': ...}."
            )
        return [Rendered(each["text"], [self._reply(*reply) for reply in each["replies"]]) for each in found]

    def _reply(self, start: int, end: int, closing: str) -> Reply:
        """The turn ends with the first special token of what closes it."""
        if not (found := [(closing.index(token), -len(token), token) for token in self.special if token in closing]):
            return Reply(start, end, None)
        at, _, token = min(found)
        return Reply(start, end + at + len(token), self.special[token])

    def _chosen(self, chosen: Any) -> str:
        try:
            named = {"default": self.templates} if isinstance(self.templates, str) else self.templates or {}
            named = named if isinstance(named, dict) else {each["name"]: each["template"] for each in named}
            source = named.get("default" if chosen is None else str(chosen))
            # Python's text mode, in which transformers reads the file, turns each line ending into one character.
            source = source.decode().replace("\r\n", "\n") if isinstance(source, bytes) else source
        except (TypeError, KeyError, UnicodeDecodeError) as error:
            raise StorageError(f"The model's chat template is damaged ({error!r}). Restore its files.") from error
        if isinstance(source, str) and source:
            return source
        if isinstance(chosen, str) and "{" in chosen:
            return chosen
        if named and any(named.values()):
            raise InputError(
                f"The model has no chat template named {chosen or 'default'!r}, but has {listed(named)}. Choose one "
                "with chat_options={'chat_template': name}."
            )
        raise InputError(
            f"The model has no chat template: neither {TEMPLATE} nor an entry in tokenizer_config.json. Load its "
            "instruction-tuned variant, add that file, pass chat_options={'chat_template': ...}, or pass plain texts."
        )


def is_conversation(value: Any) -> bool:
    """Whether it is meant as one, however faulty."""
    is_list = isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == "O"
    )
    return is_list and any(isinstance(each, Mapping) for each in value)


def are_conversations(values: Any, options: Any) -> bool:
    may_be = isinstance(values, Collection) and getattr(values, "dtype", "O") == "O" and getattr(values, "ndim", 1)
    found = bool(may_be) and any(map(is_conversation, values))
    if options is not None and not found:
        raise InputError("chat_options is given, but these are not conversations. Leave it out.")
    return found


def checked_messages(conversation: Any, subject: str) -> Messages:
    """Errors call it `subject`, and never quote a message."""
    if not is_conversation(conversation):
        raise InputError(f"There is no message in {subject}. Pass a list of {{'role': ..., 'content': ...}} for each.")
    if len(conversation) > MOST_MESSAGES:
        raise InputError(f"There are more messages in {subject} than the limit of {MOST_MESSAGES:,}. Split it.")
    for at, message in enumerate(conversation):
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise InputError(f"Message {at} of {subject} needs a 'role' and a 'content', both of them text. Mend it.")
        if message["role"] not in ROLES:
            raise InputError(f"Message {at} of {subject} has an unknown role. Use one of {listed(ROLES)}.")
        # A table fills the fields that only other messages have with nulls.
        if others := [key for key in message if key not in ("role", "content") and message[key] is not None]:
            raise InputError(
                f"Message {at} of {subject} has {listed(others)}, but only 'role' and 'content' are read. Write the "
                "rest into the content, or remove it."
            )
    if sum(len(message["content"]) for message in conversation) > MOST_CHARACTERS:
        raise InputError(f"There are more characters in {subject} than the limit of {MOST_CHARACTERS:,}. Split it.")
    return [{"role": str(message["role"]), "content": str(message["content"])} for message in conversation]


def _in_sandbox(job: dict[str, Any]) -> tuple[list[Any], str | None]:
    """What was rendered, and why the next conversation was not."""
    try:
        given = json.dumps(job).encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"chat_options must hold only text, numbers, lists and dicts: {error}.") from error
    command = [sys.executable, "-P", str(Path(__file__).with_name("chat_sandbox.py"))]
    run = subprocess.run(command, input=given, capture_output=True, check=False)
    found = list(map(json.loads, run.stdout.split(b"\n")[:-1]))
    if len(found) == len(job["conversations"]) and not any("error" in each for each in found[-1:]):
        return found, None
    if found and "error" in found[-1]:
        return found[:-1], found[-1]["error"]
    if b"Timeout (" in run.stderr:
        return found, f"it ran for more than the limit of {job['seconds']:g} seconds"
    last = run.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return found, f"its process ended with status {run.returncode} {last}".strip()
