"""A later table's categories in the spelling of an earlier one's."""

import difflib
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from jaxunlearn.core.data.keys import SLIP, folded
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.tables.columns import MARKERS, spelled

# No bare "E": "12E3" is a code.
_NUMBER = re.compile(r"[+-]?[0-9]+(?:[.,][0-9]+(?:[eE][+-]?[0-9]+)?|[eE][+-][0-9]+)?")
_LEADING_ZERO = re.compile(r"[+-]?0[0-9]")


class Categories:
    """The values that a column has. An error's message goes on from the value that it is about.

    Attributes:
        by_value: Whether numbers among them stand for their value, as 3.1 for 3.10, and not for their spelling.
    """

    def __init__(self, values: Sequence[str], *, by_value: bool) -> None:
        self.values, self.by_value = set(values), by_value
        self._alike: dict[str | float, list[str]] = {}
        for value in values:
            self._alike.setdefault(likeness(value), []).append(value)

    def meant(self, value: str, stored: bool) -> str:
        """The category that a value means, or the value itself if it is like none.

        Args:
            stored: Whether the file holds it as a number, which has no spelling of its own.
        """
        if (same := self.same(value, stored)) is not None:
            return same
        alike = self._alike.get(form := likeness(value), [])
        if len(alike) > 1 or (alike and isinstance(form, float)):
            raise InputError(f"could mean {listed(alike)}. Spell it so, as text, or leave it empty if it is another.")
        return alike[0] if alike else value

    def written(self, value: str, stored: bool, *, closed: bool, allow_new: bool) -> str:
        """What to keep for a value. A new one that may be a slip of the pen raises, as any does if `closed`."""
        if (same := self.same(value, stored, loosely=self.by_value or not allow_new)) is not None:
            return same
        if not allow_new:
            near = self._alike.get(likeness(value)) or difflib.get_close_matches(value, self.values, 1, SLIP)
            if near or closed or value.lower() in MARKERS:
                hint = f"but is like {listed(near)}" if near else f"and the column has {listed(sorted(self.values))}"
                raise InputError(
                    f"is new, {hint}. Spell it as before or, if it is meant to be new, pass --allow-new "
                    "(allow_new=True)."
                )
        number = self.by_value and isinstance(likeness(value), float) and not _LEADING_ZERO.match(value)
        return spelled(np.array([likeness(value)]))[0].as_py() if number else value

    def same(self, value: str, stored: bool, *, loosely: bool = True) -> str | None:
        """The category that a value is, saved in another format. `loosely` takes "1.0" for "1"."""
        alike = self._alike.get(form := likeness(value), [])
        if stored and isinstance(form, float):
            if len(alike) > 1:
                raise InputError(f"is stored as a number, which could mean any of {listed(alike)}. Store it as text.")
            return next(iter(alike), None)
        if value in self.values:
            return value
        same = [each for each in alike if _neutral(each) == _neutral(value)]
        if not same and loosely and isinstance(form, float):
            same = [each for each in alike if self._plain(each) == self._plain(value)]
        return same[0] if len(same) == 1 else None

    def _plain(self, number: str) -> str:
        """What tells a number from the others of its value."""
        if self.by_value and not _LEADING_ZERO.match(number):
            return ""
        return re.sub(r"\.0+$", "", number.replace(",", "."))


def _neutral(value: str) -> str:
    """Without what a system or a locale chooses: the Unicode form, and a number's decimal mark."""
    return value.replace(",", ".") if _NUMBER.fullmatch(value) else unicodedata.normalize("NFC", value)


def likeness(value: str) -> str | float:
    """What the spellings of one category share."""
    # As floats, long codes that differ would be alike.
    if _NUMBER.fullmatch(value) and not (len(value) > 15 and value.isdigit()):
        return float(value.replace(",", "."))
    return folded(value).rstrip(".") or value
