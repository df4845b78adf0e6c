"""Conversations as tokens, of which the assistant's are scored."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.lm.data.marks import checked_spans, marked
from jaxunlearn.lm.hub.chat import Rendered
from jaxunlearn.lm.hub.tokenizer import Tokenizer
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.transformer.tokens import require_vocabulary

# A conversation is tokenised up to each edge of each reply, so its cost is its characters times its replies.
_MOST_WORK = 50_000_000


def conversation_texts(
    model: LanguageModel, conversations: Sequence[Any], names: Sequence[Any], options: Any = None, spans: Any = None
) -> list[Text]:
    marks = checked_spans(spans, len(conversations))
    named = list(zip(names, model.tokenizer.chat.rendered(conversations, names, options), strict=True))
    if silent := [name for name, each in named if not each.replies]:
        raise InputError(
            f"The conversations with ids {listed(silent)} have no assistant turn, and only those turns are scored. "
            "Add the reply or leave them out. To score what a user wrote, pass it as a plain text."
        )
    if long := [name for name, each in named if len(each.text) * len(each.replies) > _MOST_WORK]:
        raise InputError(
            f"The conversations with ids {listed(long)} are over the limit of {_MOST_WORK:,} characters times "
            "assistant turns. Split them."
        )
    texts = [_text(model.tokenizer, each, own, name) for (name, each), own in zip(named, marks, strict=True)]
    require_vocabulary(model.config, np.concatenate([text.tokens for text in texts]))
    return texts


def _text(tokenizer: Tokenizer, rendered: Rendered, spans: Sequence[str], name: Any) -> Text:
    """A token that holds some of a reply is the reply's."""
    tokens = np.array(tokenizer.encode(rendered.text), np.int32)
    if spans:
        return Text(tokens, marked(tokenizer, rendered.text, spans, name) & (np.arange(len(tokens)) > 0))

    def before(place: int) -> tuple[int, bool]:
        """How many tokens lie wholly before that character, and whether the next one straddles it."""
        own = np.array(tokenizer.encode(rendered.text[:place]), np.int32)
        same = own[: len(tokens)] == tokens[: len(own)]
        count = int(np.append(same, False).argmin())
        return count, count < len(own)

    mask = np.zeros(len(tokens), bool)
    for start, end, _ in rendered.replies:
        mask[max(before(start)[0], 1) : sum(before(end))] = start < end
    return Text(tokens, mask)
