"""pyarrow, which is optional, and the way between its arrays and NumPy's.

`pyarrow.array`, `pyarrow.scalar` and `Array.to_numpy` import pandas if it is installed. That was measured at 0.3 s,
which every command would pay, so arrays leave by DLPack and are built from buffers.
"""

import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

from jaxunlearn.core.data.keys import DASHES, folded
from jaxunlearn.core.extras import require_extra


class _OnUse:
    """pyarrow or a module of it, imported when one of its names is first used."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._imported: ModuleType | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as doctest and the like ask of every global
            raise AttributeError(name)
        if self._imported is None or sys.modules.get("pyarrow") is None:
            require_extra("pyarrow", "tables")  # so that the error names the package, and not a part of it
            self._imported = require_extra(self._module, "tables")
        return getattr(self._imported, name)


pa, pc, pcsv, pq = map(_OnUse, ("pyarrow", "pyarrow.compute", "pyarrow.csv", "pyarrow.parquet"))


def contiguous(array: Any) -> Any:
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def to_numpy(array: Any, dtype: type, missing: float = 0) -> np.ndarray:
    """The values of a numeric or Boolean array, with `missing` for nulls. The result may be a read-only view."""
    stored = np.uint8 if dtype is bool else dtype  # Arrow packs Booleans into bits
    array = contiguous(array).cast(pa.from_numpy_dtype(stored), safe=False)
    if array.null_count:
        array = pc.coalesce(array, from_numpy(np.array([missing], stored))[0])
    return np.from_dlpack(array).view(dtype)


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
