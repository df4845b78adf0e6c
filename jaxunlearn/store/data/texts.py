"""What a store's model reads in place of a text. It follows from that text alone, so it is made once and kept."""

from typing import Any

import numpy as np

from jaxunlearn.store.settings import Settings
from jaxunlearn.tables.arrow import contiguous, pc
from jaxunlearn.tables.texts import hashed_terms, term_lists, vector_column, vectors_in

# Of an embedding's length. Another processor rounds a network's sums otherwise.
_ROUNDING = 1e-4


def derived(texts: Any, settings: Settings) -> Any:
    """The embedding of each text; or without an encoder its terms, which for SISA are hashed. Null for a null."""
    coded = pc.dictionary_encode(contiguous(texts))
    if settings.encoder is None:
        lists = term_lists(coded.dictionary)
        return (
            vector_column(hashed_terms(lists), coded.indices) if settings.model == "sisa" else lists.take(coded.indices)
        )
    if not len(coded.dictionary):
        return vector_column(np.zeros((0, settings.encoder.width), np.float32), coded.indices)
    from jaxunlearn.store.data.pinned import embedded  # it imports JAX, which an erasure should not wait for

    return vector_column(embedded(coded.dictionary.to_pylist(), settings.encoder), coded.indices)


def follows(stored: Any, texts: Any, settings: Settings) -> bool:
    """Whether what is kept for each text is what it gives now."""
    if (stored := contiguous(stored)).equals(again := derived(texts, settings)):
        return True
    if settings.encoder is None or stored.type != again.type or not stored.is_valid().equals(again.is_valid()):
        return False
    gaps = np.linalg.norm(vectors_in(stored) - (vectors := vectors_in(again)), axis=1)
    return bool((gaps <= _ROUNDING * np.linalg.norm(vectors, axis=1)).all())
