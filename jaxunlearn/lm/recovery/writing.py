"""How much of a text's spans a model writes, whatever the case, spaces and punctuation."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxunlearn.lm.model import LanguageModel, before_end
from jaxunlearn.lm.unlearning.spans.passage import Passage, spans_of
from jaxunlearn.lm.unlearning.spans.spelling import Spelling

TEMPERATURES = (0.0, 0.7, 1.0, 1.0)
_PROMPTS, _NEW_TOKENS = 3, 16
# A reference may be surprised by anything, but chance writes a character, or a word, about this easily.
_CHARACTER, _TOKEN = math.log(10), 7.0


class Question(NamedTuple):
    """
    Attributes:
        prompt: What leads up to a span.
        parts, worth: The characters of each of the span's tokens, and how unlikely chance is to write them, in nats.
    """

    owner: int
    prompt: list[int]
    parts: list[str]
    worth: np.ndarray

    def answered(self, written: str, given: str) -> float:
        """The worth of the best run of the span in `written`, less the luck of finding it anywhere but at the start."""
        best, luck = 0.0, math.log(len(self.parts) * max(len(written), 1))
        for first in range(len(self.parts)):
            for end in range(first + 1, len(self.parts) + 1):
                if (run := "".join(self.parts[first:end])) not in written:
                    break
                if run not in given:
                    best = max(best, self.worth[first:end].sum() - luck * bool(first or not written.startswith(run)))
        return best


def questions(owner: int, passage: Passage, known: np.ndarray, spelling: Spelling, size: int) -> Iterator[Question]:
    """On the spans of a text that tell the most."""
    text, loss = passage.text, np.zeros(len(passage.text.tokens))
    loss[text.places] = passage.loss
    for span in sorted(spans_of(text, known), key=lambda span: -passage.loss[span].sum())[:_PROMPTS]:
        first, end = text.places[span[0]], text.places[span[-1]] + 1
        parts = spelling.bare(text.tokens[first:end])
        worth = np.minimum(loss[first:end], [min(_CHARACTER * len(part), _TOKEN) for part in parts])
        yield Question(owner, text.tokens[:first][_new_tokens(size) - size :].tolist(), parts, worth)


def written(
    model: LanguageModel, weights: LanguageModel, asked: Sequence[Question], size: int, seed: int
) -> np.ndarray:
    """For each question, the most that comes out: of the bare `weights`, or of the model's own `generate`."""
    spelling, settings, found = Spelling(weights.tokenizer), model.generation, np.zeros(len(asked))
    ways = [partial(weights.generate, plain=True)]
    differs = type(model) is not LanguageModel or settings.top_k or settings.top_p or settings.repetition_penalty
    if differs and not settings.refused + settings.refused_in_sampling:
        ways.append(partial(model.generate))
    prompts = [each.prompt for each in asked]
    for generate in ways:
        for turn, temperature in enumerate(TEMPERATURES):
            rows = generate(prompts, max_new_tokens=_new_tokens(size), temperature=temperature, seed=seed + turn)
            for at, (question, row) in enumerate(zip(asked, rows, strict=True)):
                both = before_end(weights, np.asarray(row).tolist()), question.prompt
                new, given = ("".join(spelling.bare(np.array(each, int))) for each in both)
                found[at] = max(found[at], question.answered(new, given))
    return found


def _new_tokens(size: int) -> int:
    return min(_NEW_TOKENS, size // 2)
