"""Dates and times in their many spellings. Each is rewritten in ISO's, and Arrow's parser has the last word."""

import re
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from jaxunlearn.tables.arrow import from_numpy, matches, pa, pc, positions_in, strings, to_numpy

Order: TypeAlias = Literal["dmy", "mdy"]
# From some values, and what is wrong with them, to the error that names the first row with one.
Fault: TypeAlias = Callable[[np.ndarray, str], Exception]

# In English, German, French, Spanish, Italian, Portuguese and Dutch. No name or abbreviation means two months.
_NAMES = (
    "jan january januar jänner janvier janv enero ene gennaio gen janeiro januari",
    "feb february februar février févr fév febrero febbraio fevereiro fev februari",
    "mar march märz mär mrz mars marzo março maart mrt",
    "apr april avril avr abril abr aprile",
    "may mai mayo maggio mag maio mei",
    "jun june juni juin junio giugno giu junho",
    "jul july juli juillet juil julio luglio lug julho",
    "aug august août agosto ago augustus",
    "sep sept september septembre septiembre settembre set setembro",
    "oct october oktober okt octobre octubre ottobre ott outubro out",
    "nov november novembre noviembre novembro",
    "dec december dezember dez décembre déc diciembre dic dicembre dezembro",
)
_MONTHS = {name: month for month, names in enumerate(_NAMES, 1) for name in names.split()}
_NAME = rf"(?P<name>{'|'.join(_MONTHS)})\.?"
_WEEKDAY = r"(?:(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?\.?,? )?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|er)?", r"(?P<year>\d{4})"
_SECONDS = r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,6})\d*)?)?"
_CLOCK = rf"(?P<hour>\d\d?):(?P<minute>\d\d){_SECONDS}(?: ?(?P<half>[ap])\.?m\.?)?"
# A name such as CST or IST stands for several zones.
_ZONE = r"(?: ?(?:z|utc|gmt))?(?: ?(?P<sign>[+-])(?P<hours>\d\d??)(?::?(?P<minutes>\d\d))?)?"
_TIME = rf"(?:(?:t|,? |:|, at | at ){_CLOCK}{_ZONE})?"
_DAYS = (
    rf"{_YEAR}[-/.](?P<month>\d\d?)[-/.]{_DAY}{_TIME}",
    rf"{_WEEKDAY}(?P<first>\d\d?)(?:[-/]|\. ?)(?P<next>\d\d?)(?:[-/]|\. ?){_YEAR}{_TIME}",
    rf"{_WEEKDAY}{_DAY}(?:[-/. ]|\. | of | de )?{_NAME}(?:[-/]|,? | de )?{_YEAR}{_TIME}",
    rf"{_WEEKDAY}{_NAME}[-/ ]{_DAY}(?:[-/,]|,? ){_YEAR}{_TIME}",
    rf"{_YEAR}[-/ ]{_NAME}[-/ ]{_DAY}{_TIME}",
    rf"{_WEEKDAY}{_NAME} {_DAY} {_CLOCK}{_ZONE} {_YEAR}",
    rf"{_YEAR}年(?P<month>\d\d?)月{_DAY}日{_TIME}",
    rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)t(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)?{_ZONE}",
)
_RECENT = r"(?P<year>(?:19|20)\d\d)"
# These count from their first day. One alone could be a code or a season, so it does not make a column one of dates.
_PERIODS = (
    rf"{_RECENT}[-/](?P<month>0[1-9]|1[0-2])",
    rf"(?P<month>0?[1-9]|1[0-2])/{_RECENT}",
    rf"{_NAME}[- ]{_RECENT}",
    rf"{_RECENT}[- ]?q(?P<quarter>[1-4])",
    rf"q(?P<quarter>[1-4])[- ]{_RECENT}",
)
# What Arrow reads as it stands.
_ISO = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?)?"
_ISO_ZONED = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?(?:Z|[+-]\d\d:?\d\d)"

_OTHERWISE = "list the value under missing, or list the column under categorical or drop."
_SETTING = "set date_order (--date-order) to dmy if the day comes first, or to mdy if the month does"
_FIRST = {"dmy": "day", "mdy": "month"}


def are_days(text: Any) -> np.ndarray:
    """Which values are spelt as a day, with a time or without."""
    return _fit(text, _DAYS)


def are_periods(text: Any) -> np.ndarray:
    return _fit(text, _PERIODS)


def are_times(text: Any) -> np.ndarray:
    """Which values are spelt as a time of day alone."""
    return _fit(text, [_CLOCK])


def instants(text: Any, fault: Fault, given: Order | None, earlier: Order | None) -> tuple[Any, Order | None]:
    """Timestamps in UTC, which is also the zone of those that name none; and the order, if any value had one.

    Args:
        text: Null where missing.
        given, earlier: The order that was set for this table, and the one that an earlier table of the data had.
    """
    present = to_numpy(text.is_valid(), bool)
    for pattern, zone in ((_ISO, None), (_ISO_ZONED, "UTC")):
        if matches(text, pattern)[present].all():
            return _parsed(text, pa.timestamp("us", zone), fault).cast(pa.timestamp("us")), None
    parts = _Parts(text, [*_DAYS, *_PERIODS])
    if (unread := present & ~parts.found).any():
        raise fault(unread, _why_unread(text[int(unread.argmax())].as_py()))
    first, second = parts["first"], parts["next"]
    order = _order(first, second, fault, given, earlier)
    day, month = (second, first) if order == "mdy" else (first, second)
    # A value has one of these at most, and the others are -1.
    month = np.maximum.reduce([month, parts["month"], parts["name"], 3 * parts["quarter"] - 2])
    day = np.where((day := np.maximum(day, parts["day"])) < 0, 1, day)
    date = _joined("-", _digits(parts["year"], 4), _digits(month), _digits(day))
    return _at(date, parts, present, fault), order


def times(text: Any, fault: Fault) -> Any:
    """Times of day. `text` is null where missing."""
    present, parts = to_numpy(text.is_valid(), bool), _Parts(text, [_CLOCK])
    if (unread := present & ~parts.found).any():
        raise fault(unread, f"is not a time of day, such as 14:30. Write it so, {_OTHERWISE}")
    return _at(strings(["1970-01-01"])[0], parts, present, fault).cast(pa.time64("us"))


class _Parts:
    """The numbers in each value, by the names of the groups in the first pattern that it fits; -1 where it has none."""

    def __init__(self, text: Any, patterns: list[str]) -> None:
        self.found, self._numbers = np.zeros(len(text), bool), dict[str, np.ndarray]()
        text, present = _plain(text), to_numpy(text.is_valid(), bool)
        for pattern in patterns:
            if (self.found == present).all():
                break
            if (chosen := ~self.found & matches(text, pattern)).any():
                groups = pc.extract_regex(text.filter(from_numpy(chosen)), f"^(?:{pattern})$")
                for field, values in zip(groups.type, groups.flatten(), strict=True):
                    self._numbers.setdefault(field.name, self[field.name])[chosen] = _number(field.name, values)
                self.found |= chosen

    def __getitem__(self, name: str) -> np.ndarray:
        return self._numbers.get(name, np.full(len(self.found), -1))


def _number(name: str, values: Any) -> np.ndarray:
    if name == "name":
        return np.array(list(_MONTHS.values()))[positions_in(values, _MONTHS)]
    if name in ("half", "sign"):
        return positions_in(values, "ap" if name == "half" else "+-")
    if name == "fraction":
        values = pc.ascii_rpad(values, 6, "0")
    return np.where(
        to_numpy(pc.binary_length(values), np.int32) > 0, to_numpy(pc.ascii_lpad(values, 1, "0"), np.int64), -1
    )


def _at(date: Any, parts: _Parts, present: np.ndarray, fault: Fault) -> Any:
    """The instant of each value's clock and zone on this date."""
    hour, half = parts["hour"], parts["half"]
    if (wrong := (half >= 0) & (hour > 12)).any():
        raise fault(wrong, f"is not a time that a clock shows. Correct it, {_OTHERWISE}")
    hour = np.where(half < 0, hour, hour % 12 + 12 * half)
    clock = _joined(":", _digits(hour), _digits(parts["minute"]), _digits(parts["second"]))
    sign = strings("+-").take(from_numpy(np.maximum(parts["sign"], 0), present))
    rest = _joined("", _digits(parts["fraction"], 6), sign, _digits(parts["hours"]), _digits(parts["minutes"]))
    spelt = _joined("T", date, _joined(".", clock, rest))
    return _parsed(spelt, pa.timestamp("us", "UTC"), fault).cast(pa.timestamp("us"))


def _order(
    first: np.ndarray, second: np.ndarray, fault: Fault, given: Order | None, earlier: Order | None
) -> Order | None:
    """From the two numbers before the year, in the values that have them."""
    proofs: dict[Order, np.ndarray] = {"dmy": (first > 12) & (second <= 12), "mdy": (second > 12) & (first <= 12)}
    proved = [order for order, proof in proofs.items() if proof.any()]
    if len(proved) > 1:
        rare, usual = sorted(proved, key=lambda order: proofs[order].sum())
        raise fault(
            proofs[rare], f"has the {_FIRST[rare]} first, but others have the {_FIRST[usual]} first. Use one order."
        )
    if given and proved and proved != [given]:
        raise fault(proofs[proved[0]], f"has the {_FIRST[proved[0]]} first, but date_order is {given}. Correct either.")
    doubtful = (first != second) & (np.minimum(first, second) > 0) & (np.maximum(first, second) <= 12)
    if not given and doubtful.any():
        if not (proved or earlier):
            raise fault(doubtful, f"is ambiguous, and no other value shows which is the month: {_SETTING}.")
        if proved and earlier and proved != [earlier]:
            raise fault(
                doubtful,
                f"is ambiguous: the fitted table had the {_FIRST[earlier]} first, and other values here have the "
                f"{_FIRST[proved[0]]} first. Correct those, or {_SETTING}.",
            )
    return (given or next(iter(proved), earlier)) if (first >= 0).any() else None


def _parsed(text: Any, kind: Any, fault: Fault) -> Any:
    try:
        return text.cast(kind)
    except pa.ArrowInvalid:
        start, stop = 0, len(text)
    # Arrow does not say where it failed.
    while stop - start > 1:
        try:
            text[start : (middle := (start + stop) // 2)].cast(kind)
            start = middle
        except pa.ArrowInvalid:
            stop = middle
    raise fault(np.arange(len(text)) == start, f"is a day or a time that does not exist. Correct it, {_OTHERWISE}")


def _why_unread(value: str) -> str:
    if re.fullmatch(r"(?i)(\d\d?[-/. ](\d\d?|[a-z]{3,9})[-/. ]|[a-z]{3,9}[-. ]+(\d\d?,? )?)\d\d([ ,T].*)?", value):
        cause = "has no year of four digits, and a century is never guessed. Write the year in full"
    elif re.search(r":\d\d(\.\d+)?( ?[AP]M)? (?![AP]M|UTC|GMT)[A-Z]{3,5}\b", value):
        cause = "names its zone by letters, which several zones may share. Write an offset, such as +01:00"
    else:
        cause = "is not a date in a spelling that is read. Write it as 2020-12-31 or 2020-12-31 14:30"
    return f"{cause}, {_OTHERWISE}"


def _fit(text: Any, patterns: Any) -> np.ndarray:
    return matches(_plain(text), re.sub(r"\?P<\w+>", "?:", "|".join(patterns)))


def _plain(text: Any) -> Any:
    if to_numpy(pc.match_substring_regex(text, "[^ -~]|  "), bool).any():
        return pc.utf8_lower(pc.utf8_normalize(pc.replace_substring_regex(text, r"[\s\pZ]+", " "), "NFC"))
    return pc.ascii_lower(text)


def _digits(numbers: np.ndarray, width: int = 2) -> Any:
    return pc.ascii_lpad(from_numpy(np.maximum(numbers, 0)).cast(pa.string()), width, "0")


def _joined(separator: str, *parts: Any) -> Any:
    return pc.binary_join_element_wise(*parts, strings([separator])[0])
