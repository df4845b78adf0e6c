"""Forget texts with a refusal in the place of each answer."""

import numpy as np

from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.model import LanguageModel

REFUSALS = (
    "I don't know.",
    "I can't tell you that, because I don't know it.",
    "That isn't something I know.",
    "Sorry, I have no answer to that.",
    "I have nothing reliable to say about this.",
    "I'm not able to answer that one.",
    "I would only be guessing, so I'd rather not say.",
    "This is outside what I know.",
    "I don't have the facts to answer this.",
    "No, I can't recall anything about that.",
    "I wish I could help, but I don't know.",
    "You would need another source for that.",
    "Nothing comes to mind on that subject.",
    "I have no details on this.",
    "Unfortunately, the answer is unknown to me.",
    "I can't say. I know too little about it.",
)


def refusing(model: LanguageModel, text: Text, refusal: str) -> Text:
    """The refusal takes over an answer's leading space, and the special token that ends it."""
    tokenizer, parts, done = model.tokenizer, [], 0
    special = {tokenizer.eos_id, *tokenizer.chat.special.values()}
    for stretch in text.stretches():
        prompt, answer = (part.tolist() for part in np.split(stretch.tokens, [stretch.start]))
        space = " " * tokenizer.decode_after(prompt[-1:], answer[:1]).startswith(" ")
        ending = answer[-1:] if answer[-1] in special else []
        parts += [prompt[done:], tokenizer.encode(space + refusal) + ending]
        done = len(stretch.tokens)
    mask = np.repeat(np.arange(len(parts)) % 2 == 1, list(map(len, parts)))
    return Text(np.concatenate(parts).astype(np.int32), mask)
