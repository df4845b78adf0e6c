"""Whether a text looks like one that the model was trained on. Each function gives one score a text."""

import math
import zlib

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError, require_number
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.inference.texts import scored
from jaxunlearn.lm.model import LanguageModel

# Where the model is certain, the variance is only rounding error.
_LEAST_VARIANCE = 1e-6


def min_k(model: LanguageModel, data: Dataset, k: float = 0.2) -> np.ndarray:
    """Min-K% (Shi et al., 2024): the mean of the lowest max(1, ⌊k n⌋) of n log-likelihoods. Members score higher."""
    _require_share(k)
    return np.array([mean_of_lowest(each.log_likelihood, k) for each in scored(model, texts_of(model, data))])


def min_k_plus_plus(model: LanguageModel, data: Dataset, k: float = 0.2) -> np.ndarray:
    """Min-K%++ (Zhang et al., 2025): Min-K% of (log p − μ) / σ, with the mean and deviation of log p under p."""
    _require_share(k)
    scores = scored(model, texts_of(model, data), moments=True)
    z = ((each.log_likelihood - each.mean) / np.sqrt(np.maximum(each.variance, _LEAST_VARIANCE)) for each in scores)
    return np.array([mean_of_lowest(values, k) for values in z])


def zlib_ratio(model: LanguageModel, data: Dataset) -> np.ndarray:
    """Minus the mean loss, over the text's size in bytes under zlib (Carlini et al., 2021). Members score higher."""
    texts = texts_of(model, data)
    sizes = []
    for text in texts:
        # With no prompt, the first token is not scored, but it is part of the text.
        own = text.tokens[text.mask] if text.start > 1 or model.tokenizer.prefix else text.tokens
        sizes.append(len(zlib.compress(model.tokenizer.decode(own.tolist()).encode())))
    return np.array([each.log_likelihood.mean(dtype=np.float64) for each in scored(model, texts)]) / sizes


def log_perplexity(model: LanguageModel, data: Dataset) -> np.ndarray:
    """−Σ log₂ p over the scored tokens, which `ju.audit.exposure` ranks. It is a loss, so members score *lower*."""
    scores = scored(model, texts_of(model, data))
    return np.array([-each.log_likelihood.sum(dtype=np.float64) / math.log(2) for each in scores])


def mean_of_lowest(values: np.ndarray, k: float) -> float:
    count = max(1, math.floor(round(k * len(values), 6)))  # in floating point, 0.29 * 100 is under 29
    return float(np.sort(values)[:count].mean(dtype=np.float64))


def _require_share(k: float) -> None:
    require_number("k", k)
    if k > 1:
        raise InputError(f"k is a share of the tokens, at most 1, not {k!r}. For 20 %, pass 0.2.")
