"""One column as its distinct values, so that each is parsed once however many rows hold it."""

import copy
import datetime
import decimal
import math
import re
import uuid
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxunlearn.tables.arrow import contiguous, from_numpy, matches, pa, pc, positions_in, replaced, strings, to_numpy

OTHER_MARK = {".": ",", ",": "."}
MARKERS = ("", "na", "n/a", "nan", "null", "none", "?", "-", "#n/a")
# What a workbook's formula with no saved result is read as.
UNSAVED = "#UNSAVED!"
# A spreadsheet's errors, in English and in other languages.
ERROR = r"#[A-Z¡¿ÄÖÜÉÚ][A-ZÄÖÜÉÚ/0_]+[!?]|#N/[ADB]|#NV|#GETTING_DATA|###+|Err:5\d\d"
# Spreadsheets keep 15 digits, so even a float64 past that may have been rounded on its way here.
_EXACT_BELOW = {16: 2.0**11, 32: 2.0**24, 64: 1e15}


def number_pattern(mark: str) -> str:
    """A number with this decimal mark, whose thousands the other mark, a space or an apostrophe may group."""
    point, grouped = re.escape(mark), "|".join(rf"(?:[{each}]\d{{3}})+" for each in (OTHER_MARK[mark], _GROUPERS))
    plain = rf"(?:\d+(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?"
    return rf"[+−-]?(?:{plain}|[1-9]\d{{0,2}}(?:{grouped})(?:{point}\d*)?)"


# A plain space is left out: "12 345" may as well be a postcode or a list.
_GROUPERS = "\u00a0\u202f'’"


def parsed(text: Any, mark: str) -> np.ndarray:
    """Text that fits `number_pattern(mark)` as correctly rounded floats, with NaN for nulls."""
    if to_numpy(pc.match_substring_regex(text, rf"[^0-9eE+{mark}-]"), bool).any():
        text = pc.replace_substring(pc.replace_substring_regex(text, f"[{OTHER_MARK[mark]}{_GROUPERS}]", ""), "−", "-")
    return to_numpy(pc.replace_substring(text, ",", ".") if mark == "," else text, np.float64, np.nan)


def spelled(values: np.ndarray) -> Any:
    """The shortest text that gives these floats back: "7" for 7.0, and "" for NaN."""
    whole = (values == np.floor(values)) & (np.abs(values) < 2**63)
    integers = from_numpy(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
    text = pc.if_else(from_numpy(whole), integers, from_numpy(values, ~np.isnan(values)).cast(pa.string()))
    return pc.coalesce(text, strings([""])[0])


class Column:
    """A column of any format. Every array here but `codes` has an entry for each distinct value.

    Attributes:
        codes: For each row, which distinct value it holds.
        stored: The value where the file holds a number as such, to which no decimal mark applies, else NaN.
        unreadable: The type of a column that holds neither numbers nor text. It is an error only if it is read.
    """

    def __init__(
        self, codes: np.ndarray, text: Any, stored: np.ndarray | None = None, exact_below: Any = np.nan
    ) -> None:
        self.codes, self._text, self._exact_below = codes, text, exact_below
        self.stored = np.full(len(text), np.nan) if stored is None else stored
        self.unreadable: str | None = None
        self._fits: dict[str, np.ndarray] = {}

    @classmethod
    def from_arrow(cls, array: Any) -> "Column":
        kind = array.type
        if pa.types.is_dictionary(kind):
            # Never unpacked, since one long value may stand in every row.
            array = contiguous(array.unify_dictionaries() if isinstance(array, pa.ChunkedArray) else array)
            used = pc.dictionary_encode(array.indices, null_encoding="encode")
            column = cls.from_arrow(array.dictionary.take(used.dictionary))
            column.codes = column.codes[to_numpy(used.indices, np.int32)]
            return column
        if getattr(kind, "storage_type", kind) == pa.binary(16):
            return cls.from_objects([each and uuid.UUID(bytes=each) for each in array.cast(pa.binary(16)).to_pylist()])
        # An extension's storage, such as a period's count of months, is not its value.
        if isinstance(kind, pa.BaseExtensionType) or pa.types.is_duration(kind):
            return cls.opaque(to_numpy(array.is_valid(), bool), kind)
        if pa.types.is_float16(kind):
            array = array.cast(pa.float32())
        elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            try:
                array = array.cast(pa.string())
            except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
                return cls.opaque(to_numpy(array.is_valid(), bool), kind)
        encoded = pc.dictionary_encode(contiguous(array), null_encoding="encode")
        codes, distinct = to_numpy(encoded.indices, np.int32), encoded.dictionary
        if pa.types.is_floating(kind):
            # By way of text, a float32 0.1 is the 0.1 that a CSV export of it would hold.
            wide = distinct if pa.types.is_float64(kind) else distinct.cast(pa.string())
            return cls(codes, None, to_numpy(wide, np.float64, np.nan), _EXACT_BELOW[kind.bit_width])
        text = distinct.cast(pa.string())
        stored = to_numpy(text, np.float64, np.nan) if pa.types.is_integer(kind) or pa.types.is_decimal(kind) else None
        text = pc.coalesce(text, strings([""])[0])
        if pa.types.is_decimal(kind):
            text = replaced(text, matches(text, ".*E.*"), lambda each: cell_text(decimal.Decimal(each)))
        if pa.types.is_decimal(kind) or pa.types.is_temporal(kind):
            text = pc.replace_substring_regex(text, r"( 00:00:00)?(\.0+)?$", "")
        return cls(codes, text, stored)

    @classmethod
    def opaque(cls, present: np.ndarray, kind: Any) -> "Column":
        column = cls(present.astype(np.int32), strings(["", "?"]))
        column.unreadable = str(kind)
        return column

    @classmethod
    def from_objects(cls, cells: Sequence[Any]) -> "Column":
        """From Python values of any mix of types, as a workbook has."""
        # The type is part of the key because True == 1.
        typed = list(zip(map(type, cells), cells, strict=True))
        code = {key: number for number, key in enumerate(dict.fromkeys(typed))}
        stored = np.array([value if _is_number(value) else np.nan for _, value in code], dtype=np.float64)
        bits = [np.finfo(kind).bits if issubclass(kind, float | np.floating) else 0 for kind, _ in code]
        text = [
            value if isinstance(value, str) else number if is_float else cell_text(value)
            for number, is_float, (_, value) in zip(spelled(stored).to_pylist(), bits, code, strict=True)
        ]
        codes = np.fromiter(map(code.__getitem__, typed), np.int32, len(typed))
        return cls(codes, strings(text), stored, np.array([_EXACT_BELOW.get(each, np.nan) for each in bits]))

    def where(self, kept: np.ndarray) -> "Column":
        """Without some rows that are empty."""
        column = copy.copy(self)
        column.codes = self.codes[kept]
        return column

    @cached_property
    def written(self) -> Any:
        """With "" where the cell is empty. Floats are spelled only if their text is asked for."""
        return spelled(self.stored) if self._text is None else self._text

    @cached_property
    def text(self) -> Any:
        """Stripped."""
        return pc.utf8_trim_whitespace(self.written)

    @property
    def size(self) -> int:
        """The bytes of text in all the rows."""
        if self._text is None:
            return 0
        return int(to_numpy(pc.binary_length(self._text), np.int64)[self.codes].sum())

    @property
    def inexact(self) -> np.ndarray:
        """The floats that are not whole, or are too large for their type to keep every digit."""
        fractions = self.stored != np.floor(self.stored)
        return self.native & ~np.isnan(self._exact_below) & (fractions | (abs(self.stored) >= self._exact_below))

    @cached_property
    def error(self) -> np.ndarray:
        """The values that a spreadsheet shows where it has none."""
        return np.zeros(len(self.stored), bool) if self._text is None else matches(self.text, ERROR)

    @cached_property
    def native(self) -> np.ndarray:
        return ~np.isnan(self.stored)

    @cached_property
    def empty(self) -> np.ndarray:
        if self._text is None:
            return ~self.native
        return to_numpy(pc.binary_length(self.text), np.int32) == 0

    @cached_property
    def marker(self) -> np.ndarray:
        """The values that are missing if the column is numeric."""
        if self._text is None:
            return self.empty
        return positions_in(pc.ascii_lower(self.text), MARKERS) >= 0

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
        return written & to_numpy(pc.match_substring(self.text, mark), bool) if written.any() else written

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
    if isinstance(value, decimal.Decimal):
        return "" if value.is_nan() else re.sub(r"\.0+$", "", f"{value:f}")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value).strip()
