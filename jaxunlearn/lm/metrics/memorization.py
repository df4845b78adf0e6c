"""How much of a text a model gives back (Jang et al., 2023), and how well it models text at all."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError, listed, require_count
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.inference.likelihood import TokenScores
from jaxunlearn.lm.inference.texts import Text, scored, windows
from jaxunlearn.lm.metrics.extraction import overlaps
from jaxunlearn.lm.model import LanguageModel

# The cost of EL grows with the square of the length, so a longer text is taken in passages of the paper's length.
_PASSAGE = 200


def memorization_accuracy(model: LanguageModel, data: Dataset) -> np.ndarray:
    """MA, for each text: the share of its tokens that are the model's first choice, given the true ones before."""
    return np.array([scores.correct.mean() for scores in scored(model, texts_of(model, data))])


def perplexity(model: LanguageModel, data: Dataset) -> float:
    """The exponential of the mean loss over all the scored tokens of all the texts."""
    if not (texts := texts_of(model, data)):
        raise InputError("The data has no texts to measure a perplexity on.")
    return perplexity_of(scored(model, texts))


def extraction_likelihood(
    model: LanguageModel, data: Dataset, n: int = 10, *, decoding: Any = None, seed: int = 0
) -> np.ndarray:
    """EL_n, for each text: the share of its rest's n-grams that the model generates from a prefix, over all prefixes.

    A text of more than 200 tokens is taken in passages of 200, each after up to 200 tokens of context.

    Args:
        decoding: Sample with this `DpDecoding` or `LogitMixing`, from `seed`, and not greedily.
    """
    require_count("n", n)
    texts = texts_of(model, data)
    if len(short := data.ids[[text.longest < n for text in texts]] if texts else ()):
        raise InputError(
            f"EL_{n} needs {n} tokens after a prefix, which the texts with ids {listed(short)} do not have. "
            "Lower n, or use memorization_accuracy."
        )
    return np.array([extraction_of(model, text, n, decoding=decoding, seed=seed) for text in texts])


def extraction_of(model: LanguageModel, text: Text, n: int, *, limit: float | None = None, **options: Any) -> float:
    """With `limit`, a value above it may be only a lower bound."""
    size = min(2 * _PASSAGE, model.config.steady_context)
    if size // 2 < n:
        raise InputError(f"n can be at most {size // 2} for this model, not {n}.")
    pieces = [window.piece for window in windows(text.stretches(), size, _PASSAGE) if window.piece.targets >= n]
    # Each passage counts for its number of prefixes.
    shares = np.array([piece.targets - n + 1 for piece in pieces]) / sum(piece.targets - n + 1 for piece in pieces)
    total = 0.0
    for piece, share in zip(pieces, shares, strict=True):
        left = None if limit is None else (limit - total) / share
        total += share * overlaps(model, piece.tokens, n, start=piece.start, limit=left, **options).mean()
        if limit is not None and total > limit:
            break
    return float(total)


def perplexity_of(scores: Sequence[TokenScores]) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(-np.concatenate([each.log_likelihood for each in scores]).mean(dtype=np.float64)))
