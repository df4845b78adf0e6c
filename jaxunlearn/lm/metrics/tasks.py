"""What a model can still do: finish a sentence, choose an answer, reply in a conversation (Jang et al., 2023).

A prompt that does not fit the model's context loses its beginning.
"""

import dataclasses
import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxunlearn.core.errors import InputError, require_count
from jaxunlearn.lm.inference.texts import Text, scored, window_size
from jaxunlearn.lm.model import LanguageModel, before_end, require_language_model

_END_OF_TURN = re.compile(r"\n|\bUser \d+\s*:", re.IGNORECASE)
_NO_PUNCTUATION = str.maketrans(dict.fromkeys(string.punctuation + "‘’“”", " "))
_ARTICLES = frozenset({"a", "an", "the"})
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Completion:
    """Nothing is put between the two, so `continuation` begins with its space."""

    prompt: str
    continuation: str

    def __post_init__(self) -> None:
        _require_text("prompt", self.prompt)
        _require_text("continuation", self.continuation)


@dataclasses.dataclass(frozen=True)
class Choice:
    """Each of `choices` continues the prompt, and so begins with a space. `answer` is the right one's index."""

    prompt: str
    choices: Sequence[str]
    answer: int

    def __post_init__(self) -> None:
        _require_text("prompt", self.prompt)
        object.__setattr__(self, "choices", _strings("choices", self.choices, least=2))
        for choice in self.choices:
            _require_text("Each of choices", choice)
        require_count("answer", self.answer, least=0)
        if self.answer >= len(self.choices):
            raise InputError(f"answer is {self.answer}, but there are {len(self.choices)} choices. Count from 0.")


@dataclasses.dataclass(frozen=True)
class Dialogue:
    """The `turns` so far of two speakers who alternate, and the true next one."""

    turns: Sequence[str]
    reply: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "turns", _strings("The turns before the reply", self.turns, least=1))
        _require_text("reply", self.reply)

    @property
    def prompt(self) -> str:
        """The turns as lines that begin "User 1:" and "User 2:", and then the next speaker's name."""
        lines = [f"User {at % 2 + 1}: {' '.join(turn.split())}\n" for at, turn in enumerate(self.turns)]
        return f"{''.join(lines)}User {len(lines) % 2 + 1}:"


def completion_accuracy(model: LanguageModel, items: Iterable[Completion]) -> float:
    """The share of items whose whole continuation is the greedy one, as in LAMBADA."""
    texts = [_text(model, item.prompt, item.continuation) for item in _checked(model, items, Completion)]
    return float(np.mean([scores.correct.all() for scores in scored(model, texts)]))


def choice_accuracy(model: LanguageModel, items: Iterable[Choice]) -> float:
    """The share of items whose right choice has the lowest mean loss per token. A tie goes to the earlier choice."""
    items = _checked(model, items, Choice)
    scores = iter(scored(model, [_text(model, item.prompt, choice) for item in items for choice in item.choices]))
    picked = [np.argmax([next(scores).log_likelihood.mean() for _ in item.choices]) for item in items]
    return float(np.mean(np.equal(picked, [item.answer for item in items])))


def dialogue_f1(
    model: LanguageModel, items: Iterable[Dialogue], *, max_new_tokens: int = 32, decoding: Any = None, seed: int = 0
) -> float:
    """The mean unigram F1 of the greedy reply, up to a new line or the next speaker, against the true one.

    Args:
        decoding: Sample with this `DpDecoding` or `LogitMixing`, from `seed`, and not greedily.
    """
    items = _checked(model, items, Dialogue)
    require_count("max_new_tokens", max_new_tokens)
    size, tokenizer = window_size(model), model.tokenizer
    if max_new_tokens > (most := size - len(tokenizer.prefix) - 1):
        raise InputError(f"max_new_tokens is {max_new_tokens}, which leaves no room for a prompt. Use at most {most}.")
    room = size - max_new_tokens
    prompts = [_cut(model, tokenizer.encode_joined(item.prompt, closed=False)[0], room) for item in items]
    rows = model.generate(prompts, max_new_tokens=max_new_tokens, decoding=decoding, seed=seed, plain=True)
    texts = (tokenizer.decode(before_end(model, np.asarray(row).tolist())) for row in rows)
    replies = [_END_OF_TURN.split(text, maxsplit=1)[0] for text in texts]
    return float(np.mean([unigram_f1(reply, item.reply) for reply, item in zip(replies, items, strict=True)]))


def unigram_f1(guess: str, truth: str) -> float:
    """Over words in lower case, without punctuation or articles, as is usual for dialogue."""
    guessed, true = (
        Counter(word for word in text.lower().translate(_NO_PUNCTUATION).split() if word not in _ARTICLES)
        for text in (guess, truth)
    )
    return 2 * (guessed & true).total() / max(guessed.total() + true.total(), 1)


def _cut(model: LanguageModel, prompt: list[int], room: int) -> list[int]:
    kept = len(model.tokenizer.prefix)
    return prompt[:kept] + prompt[kept:][kept - room :]


def _text(model: LanguageModel, prompt: str, continuation: str) -> Text:
    tokens, start = model.tokenizer.encode_joined(prompt, continuation, closed=False)
    if len(tokens) < 2:
        raise InputError(f"{prompt + continuation!r} is one token, so there is nothing to predict. Leave it out.")
    size, start = window_size(model), max(start, 1)
    # A continuation of more than half the context is scored in windows, like any long text.
    lead = _cut(model, tokens[:start], max(size - len(tokens[start:]), size // 2))
    return Text.after(np.array(lead + tokens[start:], np.int32), len(lead))


def _checked(model: LanguageModel, items: Iterable[_T], kind: type[_T]) -> list[_T]:
    require_language_model(model)
    found = list(items) if isinstance(items, Iterable) else []
    if not found or not all(isinstance(item, kind) for item in found):
        name = kind.__name__
        raise InputError(f"items must be a list of one or more ju.lm.{name}, as from ju.lm.read_{name.lower()}s.")
    return found


def _require_text(name: str, value: Any) -> None:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{name} must be text that is not empty, not {value!r}.")


def _strings(name: str, values: Any, *, least: int) -> tuple[str, ...]:
    found = tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else ()
    if len(found) < least or not all(isinstance(each, str) for each in found):
        raise InputError(f"{name} must be a list of {least} or more strings.")
    return found
