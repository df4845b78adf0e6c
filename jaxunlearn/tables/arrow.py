"""Between pyarrow and NumPy by their buffers.

`pyarrow.array` and `Array.to_numpy` import pandas if it is installed, which would add 0.2 s to every command.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxunlearn.core.data.keys import DASHES, folded
from jaxunlearn.core.extras import require_extra


def pyarrow(part: str = "") -> Any:
    """pyarrow, or a module of it such as "compute"."""
    package = require_extra("pyarrow", "tables")
    return require_extra(f"pyarrow.{part}", "tables") if part else package


class _OnUse:
    """pyarrow is optional, so it is imported when one of its names is first used."""

    def __init__(self, part: str = "") -> None:
        self._part = part

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as doctest and the like ask of every global
            raise AttributeError(name)
        return getattr(pyarrow(self._part), name)


pa, pc = _OnUse(), _OnUse("compute")


def contiguous(array: Any) -> Any:
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def to_numpy(array: Any, dtype: type, missing: float = 0) -> np.ndarray:
    """The values of a numeric or Boolean array, with `missing` for nulls. The result may be a read-only view."""
    if not len(array):
        return np.empty(0, dtype)
    array = contiguous(array).cast(pa.uint8() if dtype is bool else pa.from_numpy_dtype(dtype), safe=False)
    values: np.ndarray = np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]
    return np.where(to_numpy(array.is_valid(), bool), values, dtype(missing)) if array.null_count else values


def from_numpy(values: np.ndarray, present: np.ndarray | None = None) -> Any:
    data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    validity = None if present is None else pa.py_buffer(np.packbits(present, bitorder="little"))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, pa.py_buffer(data)])


def strings(values: Iterable[str]) -> Any:
    return binary([value.encode() for value in values]).view(pa.string())


def binary(values: list[bytes]) -> Any:
    offsets = np.cumsum([0, *map(len, values)], dtype=np.int32)
    return pa.Array.from_buffers(pa.binary(), len(values), [None, *map(pa.py_buffer, (offsets, b"".join(values)))])


def matches(text: Any, pattern: str) -> np.ndarray:
    """Which values match the whole of an RE2 pattern, in time linear in their length."""
    return to_numpy(pc.match_substring_regex(text, f"^(?:{pattern})$"), bool)


def replaced(text: Any, chosen: np.ndarray, change: Callable[[str], str]) -> Any:
    """The text, with a Python function applied to the chosen values only."""
    if not chosen.any():
        return text
    mask = from_numpy(chosen)
    return pc.replace_with_mask(text, mask, strings(map(change, text.filter(mask).to_pylist())))


def all_folded(text: Any) -> Any:
    """`folded` of each value, which for plain ASCII is its lower case."""
    return replaced(pc.ascii_lower(text), ~matches(text, "[!-~]+(?: [!-~]+)*"), folded)


def key_forms(keys: Any) -> Any:
    """`key_form` of each value."""
    joined = pc.replace_substring_regex(pc.replace_substring(all_folded(keys), " ", ""), f"[{DASHES}]", "-")
    return pc.replace_substring_regex(joined, r"^([0-9]+)\.0$", r"\1")


def positions_in(text: Any, choices: Iterable[str]) -> np.ndarray:
    """Where each value is among the choices, or -1."""
    return to_numpy(pc.index_in(text, value_set=strings(choices)), np.int32, -1)
