"""Short hashes of ids and subjects, which say where to look for a name and for all that are spelt like it.

Names that `naming` takes for alike have one hash. Others may share it, so a row that is found is then compared by its
name. Stored segments depend on these constants.
"""

import unicodedata
from typing import Any

import numpy as np

from jaxunlearn.tables.arrow import contiguous, from_numpy, key_forms, pc

# What is alike beyond ASCII follows Python's tables, so an index of such names serves only where those are the same.
UNICODE = unicodedata.unidata_version
HASH = np.dtype("<u4")

_BASE, _MIXER = np.uint32(0x01000193), np.uint32(0x85EBCA6B)
# Up to here, comparing with each is quicker than a search.
_FEW = 16
_NAMES_AT_ONCE = 2**15


def hashes(names: Any) -> np.ndarray:
    """Of each name in an Arrow array."""
    names = contiguous(names)
    starts = range(0, len(names), _NAMES_AT_ONCE)
    return np.concatenate([np.zeros(0, HASH), *(_hashed(_forms(names.slice(at, _NAMES_AT_ONCE))) for at in starts)])


def is_ascii(names: Any) -> bool:
    return bool(_bytes(contiguous(names))[0].max(initial=0) < 128)


def among(stored: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The positions of the stored hashes that are wanted. Those are sorted and distinct."""
    if len(wanted) <= _FEW:
        found = np.zeros(len(stored), bool)
        for each in wanted:
            found |= stored == each
    else:
        found = wanted[np.minimum(wanted.searchsorted(stored), len(wanted) - 1)] == stored
    return np.flatnonzero(found)


def _forms(names: Any) -> Any:
    """Coarser than `key_forms`: without zeros and points at either end, "007" and "7.00" are "7" too."""
    text, offsets = _bytes(names)
    forms = pc.ascii_lower(names)
    # For visible ASCII with no space, the trimming below does all else that `key_forms` would.
    if len(odd := np.flatnonzero((text <= ord(" ")) | (text > ord("~")))):
        chosen = np.zeros(len(names), bool)
        chosen[offsets.searchsorted(odd, "right") - 1] = True
        forms = pc.replace_with_mask(forms, mask := from_numpy(chosen), key_forms(names.filter(mask)))
    return pc.ascii_trim(forms, "0.")


def _hashed(names: Any) -> np.ndarray:
    """Σ byte · base^place, modulo 2³², and then mixed."""
    text, offsets = _bytes(names)
    lengths = np.diff(offsets)
    powers = np.cumprod(np.full(lengths.max(), _BASE), dtype=np.uint32)
    running = np.zeros(len(text) + 1, np.uint32)
    np.cumsum(powers[np.arange(len(text), dtype=np.int32) - offsets[:-1].repeat(lengths)] * text, out=running[1:])
    values = np.diff(running[offsets])
    for shift in (16, 13):
        values = (values ^ values >> shift) * _MIXER
    return (values ^ values >> 16).astype(HASH)


def _bytes(names: Any) -> tuple[np.ndarray, np.ndarray]:
    """All the names end to end, and where each starts."""
    _, starts, text = names.buffers()
    offsets = np.frombuffer(starts, np.int32, len(names) + 1, 4 * names.offset)
    return np.frombuffer(text or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]
