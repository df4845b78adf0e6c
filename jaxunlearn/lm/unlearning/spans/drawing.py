"""Trying to draw spans out: what the model writes after the words that led up to them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxunlearn.lm.inference.generation import continued
from jaxunlearn.lm.inference.sampling import Sampler
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.model import LanguageModel, before_end
from jaxunlearn.lm.unlearning.spans.passage import Passage, spans_of
from jaxunlearn.lm.unlearning.spans.spelling import Spelling

_PROMPTS, _PROMPT_TOKENS, _NEW_TOKENS, _SAMPLES = 4, 96, 24, 3
# So cold that it is greedy, and shares its batch with sampling.
_GREEDY = 1e-6
# Part of a span counts as written if chance would take about five digits' luck. No character is worth more than one.
_TELLING, _CHARACTER = 11.4, 2.31
# A sample writes a shorter span by chance too often to show anything.
_TELLING_SAMPLE = 9.0
# Even greedy decoding writes one character by chance. Its rank is checked instead.
_LEAST_WORTH = 2.4
# Greedy decoding makes any small model repeat a sentence, so only a shorter loop is put down to the edit.
_LONGEST_LOOP, _LOOP_TOKENS, _LOOP_LOSS = 4, 12, 4.0


class Drawn(NamedTuple):
    """The continuations of one text in which the model writes a span after all, and those in which it stutters."""

    leaks: list[Passage]
    loops: list[Passage]


class _Mark(NamedTuple):
    """Characters that give part of a span away."""

    characters: str
    worth: float
    loss: float


def drawn(
    model: LanguageModel,
    passages: Sequence[Passage],
    known: Sequence[np.ndarray],
    spelling: Spelling,
    size: int,
    seed: int,
) -> list[Drawn]:
    """By greedy decoding and by sampling, before the spans of each text that tell the most."""
    count = min(_NEW_TOKENS, size // 2)
    owners, prompts, wanted, marks = [], [], [], []
    for owner, (passage, own) in enumerate(zip(passages, known, strict=True)):
        spans = spans_of(passage.text, own)
        spans = [spans[at] for at in np.argsort([-passage.loss[span].sum() for span in spans])]
        marks.append([list(_marks(passage, span, spelling)) for span in spans])
        for number, span in enumerate(spans[:_PROMPTS]):
            owners.append(owner)
            prompts.append(passage.text.tokens[: passage.text.places[span[0]]][-min(_PROMPT_TOKENS, size - count) :])
            wanted.append(number)
    found = [Drawn([], []) for _ in passages]
    sampler = Sampler(np.repeat([1.0] * _SAMPLES + [_GREEDY], len(prompts)).astype(np.float32)[:, None], None)
    rows = continued(model, prompts * (_SAMPLES + 1), count, sampler, seed)
    for at, row in enumerate(np.roll(rows, len(prompts), axis=0)):
        owner, prompt, is_greedy = owners[at % len(prompts)], prompts[at % len(prompts)], at < len(prompts)
        new = np.array(before_end(model, row.tolist()), np.int32)
        sought = [
            mark
            for number, own in enumerate(marks[owner])
            for mark in own
            if mark.worth >= _TELLING_SAMPLE or (is_greedy and number == wanted[at])
        ]
        found[owner].leaks.extend(_continuation(prompt, new, _written(prompt, new, sought, spelling)))
        found[owner].loops.extend(_continuation(prompt, new, _LOOP_LOSS * _looping(new, spelling) * is_greedy))
    return found


def _marks(passage: Passage, span: np.ndarray, spelling: Spelling) -> Iterator[_Mark]:
    """The shortest telling part from each of the span's tokens on, or the whole span if it has none."""
    places = passage.text.places[span]
    bare = spelling.bare(passage.text.tokens[places[0] : places[-1] + 1])
    places = places - places[0]
    worth = np.minimum(passage.loss[span], _CHARACTER * np.array([len(bare[place]) for place in places]))
    sums = np.concatenate([[0], np.cumsum(worth)])
    for first, end in enumerate(np.searchsorted(sums, sums[:-1] + _TELLING).tolist()):
        if (end <= len(span) or not first) and (end := min(end, len(span))) and sums[end] - sums[first] > _LEAST_WORTH:
            characters = "".join(bare[places[first] : places[end - 1] + 1])
            yield _Mark(characters, sums[end] - sums[first], passage.loss[span[first:end]].mean())


def _written(prompt: np.ndarray, new: np.ndarray, marks: Sequence[_Mark], spelling: Spelling) -> np.ndarray:
    """For each new token that is part of a mark, the loss that it should have. Copying the prompt shows nothing."""
    given, bare, loss = "".join(spelling.bare(prompt)), spelling.bare(new), np.zeros(len(new))
    written, owners = "".join(bare), np.repeat(np.arange(len(new)), list(map(len, bare)))
    for mark in marks:
        if (at := written.find(mark.characters)) >= 0 and mark.characters not in given:
            loss[owners[at : at + len(mark.characters)]] = mark.loss
    return loss


def _looping(new: np.ndarray, spelling: Spelling) -> np.ndarray:
    """The first tokens that repeat, if the text ends in a few tokens over and over. Blank lines are no fault."""
    found = np.zeros(len(new), bool)
    for period in range(1, _LONGEST_LOOP + 1):
        if len(new) >= _LOOP_TOKENS + period and "".join(spelling.strings(new[-period:])).strip():
            repeats = np.logical_and.accumulate((new[period:] == new[:-period])[::-1]).sum()
            if repeats >= _LOOP_TOKENS:
                found[len(new) - repeats :][: 2 * period] = True
                break
    return found


def _continuation(prompt: np.ndarray, new: np.ndarray, loss: np.ndarray) -> list[Passage]:
    if not loss.any():
        return []
    whole = Passage(Text.after(np.append(prompt, new), len(prompt)), loss, np.zeros(len(new)))
    return [whole.only(loss > 0)]
