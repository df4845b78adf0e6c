"""Arrays of token ids: checking them, packing them, and choosing one from logits."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.lm.transformer.config import Config


def checked(config: Config, tokens: Any) -> Any:
    """The ids as int32, [tokens] or [rows, tokens]. The values of a traced array cannot be checked."""
    traced, form = isinstance(tokens, jax.core.Tracer), type(tokens).__name__
    if not traced and isinstance(tokens, list | tuple) | hasattr(tokens, "__array__"):
        with contextlib.suppress(ValueError):
            tokens = np.asarray(tokens)
    if is_array := traced or isinstance(tokens, np.ndarray):
        form = f"{tokens.dtype} of shape {tokens.shape}"
    if not is_array or tokens.dtype.kind not in "iu" or tokens.ndim not in (1, 2) or not tokens.shape[-1]:
        raise InputError(
            f"Token ids must be integers of shape [tokens] or [rows, tokens], with at least one token, not {form}. "
            "For a text, see model.tokenizer.encode."
        )
    if tokens.shape[-1] > config.context:
        raise InputError(
            f"{tokens.shape[-1]:,} tokens do not fit this model's context of {config.context:,}. Pass fewer at once."
        )
    if not traced:
        require_vocabulary(config, tokens)
    return tokens.astype(np.int32)


def require_vocabulary(config: Config, tokens: np.ndarray) -> None:
    if len(unknown := np.unique(tokens[(tokens < 0) | (tokens >= config.vocabulary)])):
        raise InputError(
            f"The token ids {listed(unknown)} are outside this model's {config.vocabulary:,}. "
            "Tokenise the text for this model."
        )


def packed(rows: Sequence[Any], length: int, dtype: Any = np.int32) -> np.ndarray:
    """Rows of any lengths as one array, with zeros to their right. `batches.pad` adds whole rows."""
    array = np.zeros((len(rows), length), dtype)
    for padded, row in zip(array, rows, strict=True):
        padded[: len(row)] = row
    return array


def likeliest(logits: jax.Array) -> jax.Array:
    """The argmax. Logits with a NaN give an id past the last."""
    chosen = jax.lax.argmax(logits, logits.ndim - 1, jnp.int32)  # the first NaN, if there is one
    return jnp.where(jnp.isnan(jnp.take_along_axis(logits, chosen[..., None], -1)[..., 0]), logits.shape[-1], chosen)


def require_finite(config: Config, chosen: np.ndarray) -> np.ndarray:
    """What `likeliest` chose, unless it met a NaN."""
    if (chosen >= config.vocabulary).any():
        raise InputError("The model's logits are not finite. If an update diverged, repeat it at a lower rate.")
    return chosen


def cache_length(length: int, least: int = 16) -> int:
    """The next of 16, 24, 32, 48, 64, 96 and so on, so that few programs compile and at most a third is padding."""
    power = batches.bucket(length, least)
    return power * 3 // 4 if least < power and length <= power * 3 // 4 else power
