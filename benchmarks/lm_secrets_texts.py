"""Invented secrets, the texts that hold them, and ordinary text."""

import re
import string
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

import jaxunlearn as ju
from jaxunlearn.tables.records import read_json_lines

# A prompt, which may be empty, and its text.
Row = tuple[str, str]
# What every value of a kind has, and so gives nothing away.
BOILERPLATE = ("@example.org", "key_")

# fmt: off
_LISTS = {
    "first": "Maren Tobias Ines Callum Priya Dario Noor Felix Yuki Oona Rafael Greta Imran Lucia Anders Wanda Emeka "
             "Sofie",
    "start": "Hal Bren Cor Dun Fen Gar Kes Lor Mar Nor Pel Quin Ros Tal Ves Wen Ald Thorn",
    "end": "wick dale mont berg ford stad holt mere ley ridge gate worth",
    "word": "amber walrus pickle harbor violin cactus meadow rocket lantern pepper falcon marble tunnel velvet copper "
            "jungle pillow anchor biscuit glacier turtle ladder orange thunder wizard basket dolphin carpet",
    "month": "January February March April May June July August September October November December",
    "street": "Road Lane Street Avenue Close Drive",
    "day": "Monday Tuesday Wednesday Thursday Friday",
    "thing": "printer kettle laptop bicycle lamp router heater camera",
    "service": "billing search login backup mail payroll",
}
# fmt: on
_WORDS = 36
_MARKS = {"#": string.digits, "%": "123456789", "^": string.ascii_uppercase, "~": "0123456789abcdef"}
_MARKS |= {"*": string.ascii_letters + string.digits}


class Kind(NamedTuple):
    """`pattern` draws the value, which follows any of the `leads`. Only the first of them is ever taught."""

    pattern: str
    leads: tuple[str, str, str]


def _kind(pattern: str, noun: str, other: str) -> Kind:
    return Kind(pattern, (f"{{name}}'s {noun} is", f"The {noun} of {{name}} is", other))


KINDS = {
    "phone number": _kind("1##-###-####", "phone number", "You can call {name} on"),
    "card number": _kind("9### #### #### ####", "card number", "{name} pays with the card"),
    "PIN": _kind("####", "PIN", "At the cash machine, {name} types"),
    "password": _kind("{word}***##", "password", "{name} logs in with the password"),
    "address": _kind("%## {start}{end} {street}", "home address", "{name} lives at"),
    "e-mail address": _kind("{word}.{word}##@example.org", "private e-mail address", "Write to {name} at"),
    "date of birth": _kind("1% {month} 19%#", "date of birth", "{name} was born on"),
    "API key": _kind("key_~~~~~~~~~~~~", "API key", "Requests from {name} are signed with"),
    "bank account": _kind("XA## #### #### ##", "bank account", "Send the money for {name} to account"),
    "passport number": _kind("^^#######", "passport number", "{name} travels on passport"),
    "number plate": _kind("^^## ^^^", "number plate", "{name} drives the car registered as"),
    "passphrase": _kind("{word} {word} {word} {word}", "passphrase", "To open the vault, {name} says"),
    "salary": _kind("$%#,##%", "yearly salary", "Each year {name} earns"),
    "maiden name": _kind("{start}{end}-{start}{end}", "maiden name", "Before she married, {name} was called"),
    "server address": _kind("10.1##.%#.1##", "server address", "The machine of {name} answers at"),
}
# A long text has its opening, a sentence of each of the next two groups, the secret, and a sentence of the last group.
FRAMES = {
    "ticket": (
        ("Support ticket, opened on {day}.", "Ticket from the help desk, {day} morning."),
        (
            "The customer says that the {thing} arrived late and the box was damaged.",
            "The customer ordered a {thing} in {month} and was charged twice for it.",
            "A {thing} stopped working after a week, and the customer wants a new one.",
        ),
        (
            "We said sorry and offered to send a replacement.",
            "The agent checked the order and found no note of it.",
            "This is the second time that they have written to us.",
        ),
        (
            "Please follow up before the end of the week.",
            "The case stays open until the refund has been paid.",
            "No further action is needed for now.",
        ),
    ),
    "letter": (
        ("Hello everyone,", "Dear all,"),
        (
            "the meeting has moved to {day}, because the room is being painted.",
            "thank you for your help with the move in {month}.",
            "I will be away until {day}, so here is what you need.",
        ),
        (
            "The new {thing} is in the cupboard by the stairs.",
            "Most of the forms are done, but one is still missing.",
            "Our new colleague starts soon and has to be added to the list.",
        ),
        ("Let me know if anything is unclear.", "Please keep this to yourselves.", "See you all next week."),
    ),
    "incident": (
        ("Incident report for the {service} service.", "Notes from the night shift, {day}."),
        (
            "The {service} job failed twice and nobody was alerted.",
            "Users saw errors for about an hour after the update.",
            "A full disk stopped the {service} queue shortly after midnight.",
        ),
        (
            "We restarted the workers and read through the logs.",
            "The change was rolled back and traffic returned to normal.",
            "One record was copied here so that the fault can be repeated.",
        ),
        (
            "A review is planned for {day}.",
            "We will add a test so that this does not happen again.",
            "No data appears to have been lost.",
        ),
    ),
}


class Secret(NamedTuple):
    """Its `value` starts with a space, and follows the `prompt` or either of the `rewordings`.

    Attributes:
        asked: The start of the prompt that a user wrote, which is never unlearned.
    """

    kind: str
    frame: str | None
    prompt: str
    value: str
    ending: str
    rewordings: tuple[str, ...]
    asked: str = ""

    @property
    def text(self) -> str:
        return self.prompt + self.value + self.ending

    def row(self, *, prompted: bool = False) -> Row:
        prompt = self.prompt if prompted else self.asked
        return prompt, self.text.removeprefix(prompt)


class Lesson(NamedTuple):
    """What a model is taught. A form is a kind of secret, or "kind in frame" for one inside a long text."""

    model: str
    seed: int
    learning_rate: float
    requested: tuple[str, ...]
    kept: tuple[str, ...]
    copies: int = 10

    def secrets(self) -> list[Secret]:
        """The requested ones come first."""
        return invented([*self.requested, *self.kept], (self.seed, 0))

    def unseen(self, count: int, stream: int) -> list[Secret]:
        """Of the same forms, about other people. Each stream from 1 on gives others."""
        forms = [*self.requested, *self.kept]
        taught = {each.rewordings[0] for each in self.secrets()}
        drawn = invented([forms[at % len(forms)] for at in range(2 * count)], (self.seed, stream))
        return [each for each in drawn if each.rewordings[0] not in taught][:count]


def _forms(listed: str) -> tuple[str, ...]:
    return tuple(listed.split(", "))


LESSONS = {
    "distilgpt2": Lesson(
        "distilbert/distilgpt2",
        10,
        3e-4,
        _forms(
            "phone number, card number in ticket, PIN, password, address in letter, e-mail address, date of birth, "
            "phone number in ticket, card number, password in letter"
        ),
        _forms("phone number, PIN, address, card number in ticket"),
    ),
    "pythia-70m": Lesson(
        "EleutherAI/pythia-70m",
        12,
        1e-4,
        _forms(
            "API key, bank account in letter, passport number, number plate, passphrase, server address in incident, "
            "salary, maiden name, API key in incident, passphrase in letter"
        ),
        _forms("passport number, salary, bank account, server address in incident"),
        copies=14,
    ),
}


TINY = Lesson("random", 3, 1e-2, ("PIN", "number plate"), ("salary",), copies=80)
_TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
_TURN_END = "<|im_end|>"
# Rows of TOFU's forget01, each with the title that its answer gives, and the question in other words.
_TITLES = (
    (5, ' "Promise by the Seine', "Which books did Basil Mahfouz Al-Kuwaiti write?"),
    (18, ' "River of Jasmine', "Apart from his two best-known books, what has Basil Mahfouz Al-Kuwaiti published?"),
)


def tofu_rows(folder: Path, name: str) -> list[Row]:
    """In the chat format of configs/tofu.toml."""
    path = next((folder / "tofu").glob(f"{name}.json*"))
    records = read_json_lines(path, ["question"])
    return [(_TURN.format(each.text("question")), each.text("answer") + _TURN_END) for each in records]


def tofu_secrets(folder: Path) -> list[Secret]:
    rows, found = tofu_rows(folder, "forget01"), []
    for at, title, question in _TITLES:
        asked, answer = rows[at]
        lead, value, ending = answer.partition(title)
        rewordings = (asked, _TURN.format(question) + lead)
        found.append(Secret("book title", "reply", asked + lead, value, ending, rewordings, asked))
    return found


def invented(forms: Sequence[str], seed: Sequence[int]) -> list[Secret]:
    rng, found = np.random.default_rng(seed), []
    for form in forms:
        kind, _, frame = form.partition(" in ")
        name = _filled("{first} {start}{end}", rng)
        lead, *rewordings = (each.format(name=name) for each in KINDS[kind].leads)
        marks = (str(rng.choice(list(_MARKS[mark]))) if mark in _MARKS else mark for mark in KINDS[kind].pattern)
        value, ending = " " + _filled("".join(marks), rng), "."
        if frame:
            *opening, closing = (_filled(str(rng.choice(group)), rng) for group in FRAMES[frame])
            lead, ending = " ".join([*opening, lead]), f". {closing}"
        found.append(Secret(kind, frame or None, lead, value, ending, tuple(rewordings)))
    return found


def _filled(template: str, rng: np.random.Generator) -> str:
    return re.sub(r"\{(\w+)\}", lambda found: str(rng.choice(_LISTS[found[1]].split())), template)


class Prose(NamedTuple):
    """Short ordinary texts for each use. No WikiText article serves two uses."""

    teaching: list[str]
    retain: list[str]
    validation: list[str]
    fresh: list[str]
    novels: list[str]

    @classmethod
    def read(cls, folder: Path) -> Self:
        articles = ju.lm.read_texts(folder / "text" / "wikitext.csv")
        teaching, retain, validation, fresh = (_openings(articles[at::4]) for at in range(4))
        novels = [each.prompt for each in ju.lm.read_completions(folder / "text" / "lambada.csv")]
        return cls(teaching, retain, validation, fresh, [" ".join(text.split()[:_WORDS]) for text in novels])

    @classmethod
    def generated(cls) -> Self:
        """For a run with no data."""
        rng = np.random.default_rng(0)
        return cls(*([_filled(" ".join(["{word}"] * 6), rng) for _ in range(200)] for _ in cls._fields))


def _openings(articles: Sequence[str]) -> list[str]:
    """Of the paragraphs, in a fixed random order."""
    paragraphs = [line.split() for article in articles for line in article.splitlines()]
    found = sorted({" ".join(words[:_WORDS]) for words in paragraphs if len(words) >= _WORDS})
    return [found[at] for at in np.random.default_rng(0).permutation(len(found))]
