"""Texts as rows of a Dataset. One row is one text, however long."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxunlearn.core.data.dataset import Dataset, require_dataset
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.lm.data.conversations import conversation_texts
from jaxunlearn.lm.data.marks import checked_spans, marked
from jaxunlearn.lm.hub.chat import are_conversations, is_conversation
from jaxunlearn.lm.inference.texts import CONTEXT, TARGET, Text, unpacked
from jaxunlearn.lm.model import LanguageModel, require_language_model
from jaxunlearn.lm.transformer.tokens import packed, require_vocabulary

_MOST_CELLS = 2**28


def dataset(
    model: LanguageModel,
    texts: Any,
    *,
    prompts: Any = None,
    spans: Any = None,
    ids: Any = None,
    subjects: Any = None,
    chat_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Tokenise texts for this model. The result is partial: it need not hold the model's other training text.

    Every token of a text is scored, apart from a first one that nothing precedes. Of a conversation, each of the
    assistant's turns is, with the token that ends it.

    Args:
        texts: Strings; token ids, as an array or as lists of any lengths; or conversations, each a list of
            `{"role": ..., "content": ...}`, which the model's chat template renders.
        prompts: What comes before each text, in the same form. It is read, but neither scored nor unlearned. A prompt
            and its text are tokenised as one string, with nothing put between them.
        spans: For each text, the substrings to forget, as in `[["4929 1736"], []]`. Every occurrence is scored, in any
            turn of a conversation, and the rest is context. A text that has none is scored as usual.
        ids, subjects: As in `ju.Dataset`.
        chat_options: Variables for the chat template, such as `enable_thinking`. Under "chat_template", the name or
            the source of another one.
    """
    require_language_model(model)
    if is_conversation(texts) and not any("role" in each for each in texts if isinstance(each, Mapping)):
        raise InputError("texts is a list of records. Pass one field of each, as in [row['messages'] for row in rows].")
    if is_conversation(texts):
        raise InputError("texts is one list of messages. For one conversation, pass [messages].")
    if not are_conversations(texts, chat_options):
        return as_dataset(plain_texts(model, texts, prompts, spans, ids), ids, subjects)
    if prompts is not None:
        raise InputError("A conversation holds its own prompts, as the user's turns. Leave prompts out.")
    names = Dataset(np.zeros((len(texts), 1)), ids=ids).ids
    return as_dataset(conversation_texts(model, list(texts), names.tolist(), chat_options, spans), ids, subjects)


def plain_texts(model: LanguageModel, texts: Any, prompts: Any, spans: Any = None, ids: Any = None) -> list[Text]:
    bodies = _checked(model, "texts", texts)
    are_strings = isinstance(bodies[0], str)
    empty_prompt: Any = "" if are_strings else []
    leads = [empty_prompt] * len(bodies) if prompts is None else _checked(model, "prompts", prompts)
    if len(leads) != len(bodies):
        raise InputError(f"There are {len(bodies):,} texts but {len(leads):,} prompts. Pass one for each, or none.")
    if isinstance(leads[0], str) != are_strings:
        raise InputError("A prompt is tokenised with its text, so pass both as strings, or both as token ids.")
    pairs, encode = zip(leads, bodies, strict=True), model.tokenizer.encode_joined
    rows = [encode(lead, body) if are_strings else (lead + body, len(lead)) for lead, body in pairs]
    found = [
        Text.after(np.array(own, np.int32), max(start, 1) if body else len(own))
        for (own, start), body in zip(rows, bodies, strict=True)
    ]
    if not any(marks := checked_spans(spans, len(bodies))):
        return found
    if not are_strings:
        raise InputError("spans are substrings, so they need texts that are strings. With token ids, use prompts.")
    names, prefix = Dataset(np.zeros((len(bodies), 1)), ids=ids).ids.tolist(), model.tokenizer.prefix
    for at in (at for at, own in enumerate(marks) if own):
        whole, tokens = leads[at] + bodies[at], found[at].tokens
        own = marked(model.tokenizer, whole, marks[at], names[at], len(leads[at]))
        added = 0 if tuple(model.tokenizer.encode(whole)[: len(prefix)]) == prefix else len(prefix)
        found[at] = Text(tokens, found[at].mask & np.pad(own, (added, len(tokens) - len(own) - added)))
    return found


def as_dataset(texts: Sequence[Text], ids: Any = None, subjects: Any = None) -> Dataset:
    width = max(len(text.tokens) for text in texts)
    if width * len(texts) > _MOST_CELLS:
        raise InputError(
            f"{len(texts):,} texts of up to {width:,} tokens are over the limit of {_MOST_CELLS:,} in all, as each "
            "takes the room of the longest. Split the long ones, or pass fewer at once."
        )
    tokens = packed([text.tokens for text in texts], width)
    roles = packed([np.where(text.mask, TARGET, CONTEXT) for text in texts], width, np.int8)
    data = Dataset({"tokens": tokens, "roles": roles}, ids=ids, subjects=subjects, partial=True)
    if len(empty := data.ids[~(roles == TARGET).any(axis=1)]):
        raise InputError(
            f"The texts with ids {listed(empty)} are empty, or one token with no prompt, or have a span of only that "
            "first token. Leave them out, or give the words before."
        )
    return data


def _checked(model: LanguageModel, name: str, texts: Any) -> list[Any]:
    if isinstance(texts, str | bytes | Mapping) or not hasattr(texts, "__len__") or not len(texts):
        raise InputError(f"{name} must be a list of one or more strings or token lists. For one text, pass [text].")
    if hasattr(texts, "columns"):  # to iterate over a table gives its columns' names
        raise InputError(f"{name} is a whole table. Pass one of its columns, as in table['text'].")
    if all(isinstance(text, str) for text in texts):
        return list(texts)
    rows = [np.asarray(row) for row in texts]
    if odd := [at for at, row in enumerate(rows) if row.ndim != 1 or (row.size and row.dtype.kind not in "iu")]:
        raise InputError(f"{name} must be all strings or all lists of token ids, unlike positions {listed(odd)}.")
    require_vocabulary(model.config, np.concatenate(rows))
    return [row.tolist() for row in rows]


def texts_of(model: LanguageModel, data: Dataset) -> list[Text]:
    require_language_model(model)
    require_dataset("data", data)
    return unpacked(model, data.read())
