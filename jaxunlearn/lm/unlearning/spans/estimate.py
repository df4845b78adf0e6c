"""What a model that never saw a text loses on each token, from the guess's surprise and the token's spelling.

The figures are in nats, and were set beside the losses of distilgpt2 and Pythia-70M on prose and on invented secrets.
"""

import math
import re
import unicodedata

import numpy as np

from jaxunlearn.lm.unlearning.spans.spelling import Spelling

# The share of the surprise that context leaves on a name, and on any other rare word, such as a password.
_NAME_SHARE, _RARE_SHARE = 0.65, 0.85
# A model must also foresee that a number begins, that it has another group, and how many digits a token has.
_DIGIT, _OPENING, _GROUP, _LENGTH = math.log(10), 3.5, 2.0, 1.0
_YEAR, _YEAR_DIGITS = re.compile(r"\s*(19|20)\d\d"), 1.3
# A digit that the guess foresees so well is part of a form, or a repeat.
_FORESEEN = 1.0
# A short word in small letters is most likely in the dictionary, so its last pieces follow from the first.
_WORD, _WORD_LETTERS, _WORD_PIECES = 14.0, 12, 3
# Another script is rare in general, but no surprise once it has begun. Part of a character counts as a letter.
_LETTER, _IDEOGRAPH = 3.0, 7.0


def token_losses(
    spelling: Spelling, tokens: np.ndarray, surprise: np.ndarray, distinctive: np.ndarray, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """With which are unforeseen parts of a number or a date. An ordinary word loses `share` of its surprise."""
    loss, strings = share * surprise, spelling.strings(tokens)
    for own in spelling.by_word(tokens):
        word = spelling.word(tokens[own])
        if distinctive[own[0]]:
            loss[own] = (_NAME_SHARE if word.isalpha() and word.istitle() else _RARE_SHARE) * surprise[own]
        if word.isalpha() and word.islower() and len(word) <= _WORD_LETTERS and len(own) <= _WORD_PIECES:
            loss[own] = np.diff(np.minimum(np.cumsum(loss[own]), _WORD), prepend=0)
    loss = np.minimum(loss, list(map(_most_in_its_script, strings)))
    digits = spelling.digits(tokens)
    is_digits = (digits > 0) & (surprise > _FORESEEN)
    for at in np.flatnonzero(is_digits).tolist():
        loss[at] = min(surprise[at], _number_loss("".join(strings[max(at - 2, 0) : at]), strings[at], digits[at]))
    # Such as a month, which costs little and is part of the secret all the same.
    beside = np.convolve(is_digits, [1, 0, 1])[1:-1] > 0
    is_capital = np.array([each.strip()[:1].isupper() for each in strings])
    return loss, is_digits | (beside & is_capital & (surprise > _FORESEEN))


def _most_in_its_script(token: str) -> float:
    if token.isascii() or any(map(str.isascii, token.strip())):
        return math.inf
    return sum(_IDEOGRAPH if unicodedata.east_asian_width(each) == "W" else _LETTER for each in token.strip() or " ")


def _number_loss(before: str, token: str, digits: int) -> float:
    if before[-1:].isdecimal() and token[0].isdecimal():
        return _DIGIT * digits + _LENGTH * (digits > 1)
    start = _GROUP if any(map(str.isdecimal, before)) else _OPENING
    return start + _DIGIT * (_YEAR_DIGITS if _YEAR.fullmatch(token) else digits)
