"""Made-up rows, which owe nothing to the data. No code is saved, so a function is known by its answers to them."""

import string
from typing import Any

import jax
import numpy as np

from jaxunlearn.core.data import batches, raw
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset

_TEXTS = (
    "I would like to know why my card was declined when I tried to pay for it on Monday.",
    "Order 1234567890: 2 items, $45.60, sent to 7 Main Street",
    "Zoë überweist 20 €. Привет, 世界",
)
# So many that they reach most buckets of a function that hashes words, and show where any other stops reading.
_WORDS = 1000


def made_up(sample: Batch) -> Dataset:
    """Rows of the same form as the sample."""
    random = np.random.default_rng(0)
    if raw.kind_of(sample) == "texts":
        words = map("".join, random.choice(list(string.ascii_lowercase), (_WORDS, 3)))
        return Dataset([*_TEXTS, " ".join(words)])
    if raw.is_raw(sample):
        return Dataset([random.integers(256, size=(side, 48, 3), dtype=np.uint8) for side in (32, 40, 64)])

    def like(part: Any) -> Any:
        # Small numbers, since they may be the indices of a table.
        values = random.integers(256 if part.dtype == np.uint8 else 16, size=(4, *part.shape[1:])).astype(part.dtype)
        return type(part)(values) if batches.is_sparse(part) else values

    return Dataset(jax.tree.map(like, sample))
