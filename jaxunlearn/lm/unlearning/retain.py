"""The retain texts of each update, and texts that stand in for them if the user has none."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError, UnsupportedError
from jaxunlearn.lm.inference.texts import Text, padded_length, window_size, windows
from jaxunlearn.lm.metrics.extraction import overlap
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.settings import Settings

log = logging.getLogger(__name__)

_SAMPLED_TEXTS, _SAMPLED_TOKENS = 32, 128
_SHORTEST_WINDOW = 128
_QUESTION = "QUESTION_GOES_HERE"


class Retained:
    """With `epochs`, a whole text at random for each forget text. Otherwise `retain_tokens` of windows, in turn."""

    def __init__(
        self, settings: Settings, model: LanguageModel, forget: Sequence[Text], retain: Sequence[Text], seed: int
    ) -> None:
        self.texts, self._count = retain or sampled_texts(model, forget, settings.n, seed), None
        self._rng, self._order = np.random.default_rng(seed), list[Any]()
        if settings.epochs is None:
            size = min(window_size(model), max(padded_length(forget, window_size(model)), _SHORTEST_WINDOW))
            self.texts = [window.piece for window in windows(self.texts, size)]
            count = round(settings.retain_tokens / padded_length(self.texts, size))
            self._count = int(np.clip(count, 1, len(self.texts)))

    def take(self, forget: int) -> list[Text]:
        """For an update with that many forget texts."""
        if (count := self._count) is None:
            return self.like(forget, self._rng)
        self._order += self._rng.permutation(len(self.texts)).tolist() if len(self._order) < count else []
        chosen, self._order = self._order[:count], self._order[count:]
        return [self.texts[at] for at in chosen]

    def like(self, forget: int, rng: np.random.Generator) -> list[Text]:
        """Texts such as `take` gives."""
        return [self.texts[at] for at in rng.integers(len(self.texts), size=self._count or forget)]


def sampled_texts(
    model: LanguageModel,
    forget: Sequence[Text],
    n: int,
    seed: int,
    tokens: int = _SAMPLED_TOKENS,
    *,
    needed: bool = True,
) -> list[Text]:
    """Samples that stand in for the training text that a user seldom has: conversations, if the forget texts are."""
    log.info("Writing %d texts with the model", _SAMPLED_TEXTS)
    frame = _chat_frame(model, forget)
    samples = _passages(model, seed, tokens) if frame is None else _conversations(model, *frame, seed, tokens)
    # All conversations share the template's words, so only their answers are compared.
    secrets = [text.tokens if frame is None else text.tokens[text.mask] for text in forget]
    # A model may write the very texts that it has memorised, and holding it to those would undo the pushing.
    kept = [each for each in samples if not any(overlap(each.tokens, own, min(n, len(own))) for own in secrets)]
    if needed and not kept:
        raise UnsupportedError("All that the model writes repeats the forget texts. Add retain texts to the data.")
    return kept


def _first_token(model: LanguageModel) -> int:
    return (*model.tokenizer.prefix, model.tokenizer.eos_id or 0)[0]


def _passages(model: LanguageModel, seed: int, tokens: int) -> list[Text]:
    starts = np.full((_SAMPLED_TEXTS, 1), _first_token(model))
    length = min(tokens, model.config.context) - 1
    samples = model.generate(starts, max_new_tokens=length, temperature=1.0, seed=seed, plain=True)
    return [Text.after(tokens, 1) for tokens in np.hstack([starts, samples])]


def _chat_frame(model: LanguageModel, forget: Sequence[Text]) -> tuple[list[int], list[int]] | None:
    """The chat template's tokens before a question and between it and the reply, if a forget text has the latter."""
    tokenizer, prompts = model.tokenizer, [text.tokens[: text.start + 1] for text in forget if text.start > 1]
    if not prompts or not tokenizer.chat.templates:
        return None
    try:
        (rendered,) = tokenizer.chat.rendered([[{"role": "user", "content": _QUESTION}]], [0], opened=True)
    except InputError:  # so the forget texts did not come from this template as it stands
        return None
    opening, _, bridge = rendered.text.partition(_QUESTION)
    if not bridge.strip() or not any(bridge.strip() in tokenizer.decode(prompt) for prompt in prompts):
        return None
    return tokenizer.encode(opening) or [_first_token(model)], tokenizer.encode(bridge)


def _conversations(model: LanguageModel, opening: list[int], bridge: list[int], seed: int, tokens: int) -> list[Text]:
    """The model writes the user's turn too, and only its reply is scored."""
    room = max(min(tokens, model.config.context - len(opening) - len(bridge)), 4)
    special = [*model.tokenizer.chat.special.values(), *model.generation.ends]

    def turns(prompts: list[list[int]], count: int, seed: int, *, closed: bool) -> list[list[int]]:
        rows = model.generate(prompts, max_new_tokens=count, temperature=1.0, seed=seed, plain=True)
        return [row[: np.append(np.isin(row, special), True).argmax() + closed].tolist() for row in rows]

    prompts = [opening + each + bridge for each in turns([opening] * _SAMPLED_TEXTS, room // 4, seed, closed=False)]
    replies = turns(prompts, room - room // 4, seed + 1, closed=True)
    return [Text.after(np.array(prompt + reply), len(prompt)) for prompt, reply in zip(prompts, replies, strict=True)]
