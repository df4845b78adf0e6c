"""Texts as rows of a Dataset. One row is one text, however long."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxunlearn.core.data.dataset import Dataset, require_dataset
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.lm.inference.texts import CONTEXT, TARGET, Text, unpacked
from jaxunlearn.lm.model import LanguageModel, require_language_model
from jaxunlearn.lm.transformer.tokens import packed, require_vocabulary

_MOST_CELLS = 2**28


def dataset(model: LanguageModel, texts: Any, *, prompts: Any = None, ids: Any = None, subjects: Any = None) -> Dataset:
    """Tokenise texts for this model. The result is partial: it need not hold the model's other training text.

    Every token of a text is scored, apart from a first one that nothing precedes.

    Args:
        texts: Strings; or token ids, as an array or as lists of any lengths.
        prompts: What comes before each text, in the same form. It is read, but neither scored nor unlearned. A prompt
            and its text are tokenised as one string, with nothing put between them.
        ids, subjects: As in `ju.Dataset`.
    """
    require_language_model(model)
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
    width = max(len(own) for own, _ in rows)
    if width * len(bodies) > _MOST_CELLS:
        raise InputError(
            f"{len(bodies):,} texts of up to {width:,} tokens are over the limit of {_MOST_CELLS:,} in all, as each "
            "takes the room of the longest. Split the long ones, or pass fewer at once."
        )
    tokens, roles = packed([own for own, _ in rows], width), np.zeros((len(rows), width), np.int8)
    for row, (own, start), body in zip(roles, rows, bodies, strict=True):
        row[: len(own)] = CONTEXT
        row[max(start, 1) : len(own)] = TARGET if body else CONTEXT
    data = Dataset({"tokens": tokens, "roles": roles}, ids=ids, subjects=subjects, partial=True)
    if len(empty := data.ids[~(roles == TARGET).any(axis=1)]):
        raise InputError(f"The texts with ids {listed(empty)} are empty, or one token with no prompt. Leave them out.")
    return data


def _checked(model: LanguageModel, name: str, texts: Any) -> list[Any]:
    if isinstance(texts, str | bytes | Mapping) or not hasattr(texts, "__len__") or not len(texts):
        raise InputError(f"{name} must be a list of one or more strings or token lists. For one text, pass [text].")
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
