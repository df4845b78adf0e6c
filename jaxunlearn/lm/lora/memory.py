"""Keeping a request on an adapter small beside its base. On a CPU, the compiler shares the weights' memory."""

import contextlib
import ctypes
import sys

from jaxunlearn.core.compiling import after_compiling
from jaxunlearn.lm.inference.texts import BATCH_TOKENS
from jaxunlearn.lm.transformer.config import Config

# With fewer, a CPU's time goes on reading the weights.
_FEWEST_TOKENS = 128
# What attention keeps grows with the square of a text's length.
_LONGEST_KEPT = 512


def adapter_batch(config: Config, longest: int) -> tuple[int, bool]:
    """The tokens in a micro-batch, and whether its blocks are computed again in the backward pass.

    A block has about 12 width² weights and keeps 9 to 18 width values a token, so those stay under half the weights.
    """
    tokens = min(max(config.width // 3, _FEWEST_TOKENS), BATCH_TOKENS)
    return tokens, longest > min(2 * tokens, _LONGEST_KEPT)


def returning_freed_memory() -> contextlib.AbstractContextManager[None]:
    """After each compilation. glibc would keep what the compiler freed, and map the program's buffers beside it."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    return contextlib.nullcontext() if trim is None else after_compiling(lambda _: trim(0))
