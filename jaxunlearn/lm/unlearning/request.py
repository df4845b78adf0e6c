"""What a request on a language model must be, and its texts."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, UnsupportedError, listed
from jaxunlearn.core.method import Context
from jaxunlearn.core.models.model import Model
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.inference.texts import Text, window_size
from jaxunlearn.lm.model import LanguageModel


def require_texts_request(method: Any, model: Model, change: Change) -> None:
    name = f"ju.lm.{type(method).__name__}"
    if not isinstance(model, LanguageModel):
        raise UnsupportedError(f"{name} serves a model from ju.lm.load. Use {model.alternatives(change)}.")
    if len(change.replacement) or change.columns:
        raise UnsupportedError(f"{name} forgets whole texts. Name them with ju.Request.rows or subjects.")


def require_reference(model: Any, reference: LanguageModel) -> None:
    ours, theirs = model.config.vocabulary, reference.config.vocabulary
    if ours != theirs or not model.tokenizer.has_tokens_of(reference.tokenizer):
        fault = "another tokenizer" if ours == theirs else f"a vocabulary of {theirs:,} tokens, not {ours:,}"
        raise InputError(f"reference has {fault}. Pass a model with the same tokenizer, or leave it out.")
    if window_size(reference) < window_size(model):
        raise InputError(
            f"reference reads {window_size(reference):,} tokens at a time, and the model {window_size(model):,}. Pass "
            "one with as long a context, or leave it out."
        )


class Texts(NamedTuple):
    forget: list[Text]
    retain: list[Text]
    validation: list[Text]

    @classmethod
    def of(cls, model: LanguageModel, change: Change, context: Context, earlier: Sequence[Text] = ()) -> Self:
        forget, retain = texts_of(model, change.forget), texts_of(model, change.retain)
        validation = [] if context.validation is None else texts_of(model, context.validation)
        for name, texts in (("a forget", forget), ("a retain", retain), ("an earlier", earlier)):
            seen = {text.tokens.tobytes() for text in texts}
            if shared := [at for at, text in enumerate(validation) if text.tokens.tobytes() in seen]:
                raise InputError(f"The validation text at position {listed(shared)} is also {name} text. Leave it out.")
        seen = {text.tokens.tobytes() for text in earlier}
        if len(held := change.retain.ids[np.array([text.tokens.tobytes() in seen for text in retain], bool)]):
            raise InputError(
                f"The data's rows with ids {listed(held)} are earlier texts, and would be retained. Go on with the "
                "earlier result's data."
            )
        return cls(forget, retain, validation)
