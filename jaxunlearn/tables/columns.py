"""One column as its distinct values, so that each is parsed once however many rows hold it."""

import datetime
import decimal
import math
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxunlearn.tables.arrow import contiguous, from_numpy, matches, positions_in, pyarrow, strings, to_numpy

OTHER_MARK = {".": ",", ",": "."}
MARKERS = ("", "na", "n/a", "nan", "null", "none", "?", "-", "#n/a")


def number_pattern(mark: str) -> str:
    """A number with this decimal mark, whose thousands the other mark, a space or an apostrophe may group."""
    point, grouped = re.escape(mark), "|".join(rf"(?:[{each}]\d{{3}})+" for each in (OTHER_MARK[mark], _GROUPERS))
    plain = rf"(?:\d+(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?"
    return rf"[+−-]?(?:{plain}|[1-9]\d{{0,2}}(?:{grouped})(?:{point}\d*)?)"


# A plain space is left out: "12 345" may as well be a postcode or a list.
_GROUPERS = "\u00a0\u202f'’"


def parsed(text: Any, mark: str) -> np.ndarray:
    """Text that fits `number_pattern(mark)` as correctly rounded floats, with NaN for nulls."""
    pc = pyarrow("compute")
    if to_numpy(pc.match_substring_regex(text, rf"[^0-9eE+{mark}-]"), bool).any():
        text = pc.replace_substring(pc.replace_substring_regex(text, f"[{OTHER_MARK[mark]}{_GROUPERS}]", ""), "−", "-")
    return to_numpy(pc.replace_substring(text, ",", ".") if mark == "," else text, np.float64, np.nan)


def spelled(values: np.ndarray) -> Any:
    """The shortest text that gives these floats back: "7" for 7.0, and "" for NaN."""
    pa, pc = pyarrow(), pyarrow("compute")
    whole = (values == np.floor(values)) & (np.abs(values) < 2**63)
    integers = from_numpy(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
    text = pc.if_else(from_numpy(whole), integers, from_numpy(values, ~np.isnan(values)).cast(pa.string()))
    return pc.coalesce(text, strings([""])[0])


class Column:
    """A column of any format. Every array here but `codes` has an entry for each distinct value.

    Attributes:
        codes: For each row, which distinct value it holds.
        stored: The value where the file holds a number as such, to which no decimal mark applies, else NaN.
        exact: Whether those numbers were integers or decimals, whose text has every digit.
        unreadable: The type of a column that holds neither numbers nor text. It is an error only if it is read.
    """

    def __init__(self, codes: np.ndarray, text: Any, stored: np.ndarray | None = None, *, exact: bool = False) -> None:
        self.codes, self._text, self.exact = codes, text, exact
        self.stored = np.full(len(text), np.nan) if stored is None else stored
        self.unreadable: str | None = None
        self._fits: dict[str, np.ndarray] = {}

    @classmethod
    def from_arrow(cls, array: Any) -> "Column":
        pa, pc = pyarrow(), pyarrow("compute")
        if pa.types.is_dictionary(array.type):
            array = array.cast(array.type.value_type)
        kind = array.type
        if pa.types.is_float16(kind):
            array = array.cast(pa.float32())
        elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            try:
                array = array.cast(pa.int64() if pa.types.is_duration(kind) else pa.string())
            except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
                return cls._unreadable(array)
        if pa.types.is_duration(kind):
            return cls._unreadable(array.cast(kind))
        encoded = pc.dictionary_encode(contiguous(array), null_encoding="encode")
        codes, distinct = to_numpy(encoded.indices, np.int32), encoded.dictionary
        if pa.types.is_floating(kind):
            # By way of text, a float32 0.1 is the 0.1 that a CSV export of it would hold.
            wide = distinct if pa.types.is_float64(kind) else distinct.cast(pa.string())
            return cls(codes, None, to_numpy(wide, np.float64, np.nan))
        text = distinct.cast(pa.string())
        stored = to_numpy(text, np.float64, np.nan) if pa.types.is_integer(kind) or pa.types.is_decimal(kind) else None
        if pa.types.is_decimal(kind) or pa.types.is_temporal(kind):
            text = pc.replace_substring_regex(text, r"( 00:00:00)?(\.0+)?$", "")
        return cls(codes, pc.utf8_trim_whitespace(pc.coalesce(text, strings([""])[0])), stored, exact=True)

    @classmethod
    def _unreadable(cls, array: Any) -> "Column":
        column = cls(to_numpy(array.is_valid(), np.int32), strings(["", "?"]))
        column.unreadable = str(array.type)
        return column

    @classmethod
    def from_objects(cls, cells: Sequence[Any]) -> "Column":
        """From Python values of any mix of types, as a workbook has."""
        # The type is part of the key because True == 1.
        typed = list(zip(map(type, cells), cells, strict=True))
        code = {key: number for number, key in enumerate(dict.fromkeys(typed))}
        stored = np.array([value if _is_number(value) else np.nan for _, value in code], dtype=np.float64)
        numbers = spelled(stored).to_pylist()
        text = [
            n if isinstance(v, float | np.floating) else cell_text(v) for n, (_, v) in zip(numbers, code, strict=True)
        ]
        return cls(np.fromiter(map(code.__getitem__, typed), np.int32, len(typed)), strings(text), stored)

    @cached_property
    def text(self) -> Any:
        """Stripped, and "" where the cell is empty. Floats are spelled only if their text is asked for."""
        return spelled(self.stored) if self._text is None else self._text

    @cached_property
    def native(self) -> np.ndarray:
        return ~np.isnan(self.stored)

    @cached_property
    def empty(self) -> np.ndarray:
        if self._text is None:
            return ~self.native
        return to_numpy(pyarrow("compute").binary_length(self.text), np.int32) == 0

    @cached_property
    def marker(self) -> np.ndarray:
        """The values that are missing if the column is numeric."""
        if self._text is None:
            return self.empty
        return positions_in(pyarrow("compute").ascii_lower(self.text), MARKERS) >= 0

    def fits(self, mark: str) -> np.ndarray:
        """The values that are numbers if this is the decimal mark."""
        if mark not in self._fits:
            written = not (self.native | self.empty).all()
            self._fits[mark] = self.native | matches(self.text, number_pattern(mark)) if written else self.native
        return self._fits[mark]

    @cached_property
    def numeric(self) -> np.ndarray:
        return self.fits(".") | self.fits(",")

    def holding(self, mark: str) -> np.ndarray:
        """The numbers that are written with this character."""
        written = self.numeric & ~self.native
        return (
            written & to_numpy(pyarrow("compute").match_substring(self.text, mark), bool) if written.any() else written
        )

    def first(self, chosen: np.ndarray) -> int:
        """The position of the first row that holds one of the chosen values."""
        return int(chosen[self.codes].argmax())

    def cell(self, position: int) -> str:
        return self.text[int(self.codes[position])].as_py()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | decimal.Decimal | np.integer | np.floating) and not isinstance(value, bool)


def cell_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float):
        return spelled(np.array([value]))[0].as_py()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value).strip()
