"""What a table's cells mean: numbers, dates, categories, texts, labels or keys. One that reads two ways raises."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxunlearn.core.data.keys import ROUNDED
from jaxunlearn.core.errors import InputError, require_choice
from jaxunlearn.tables import dates, limits
from jaxunlearn.tables.arrow import all_folded, from_numpy, matches, pc, positions_in, replaced, strings, to_numpy
from jaxunlearn.tables.columns import OTHER_MARK, UNSAVED, Column, parsed, spelled
from jaxunlearn.tables.dates import Order
from jaxunlearn.tables.grid import Grid
from jaxunlearn.tables.headers import Names
from jaxunlearn.tables.texts import have_words

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\pL{0,6}\.?"
# Like a date, if not one that can be read.
_DATE = (
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](?:\d\d?|\pL{3,9})[-/. ]\d\d(?:\d\d)?)(?:[ T/].*)?|\d\d?:\d\d.*"
    r"|(?:19|20)\d\d(?:[-/](?:0[1-9]|1[0-2])|-?Q[1-4])|(?:\d\d?/|Q[1-4] )(?:19|20)\d\d"
    rf"|{_MONTH}[ -](?:\d\d?,? )?\d{{2,4}}.*"
)
# A number with a currency or a unit, or in a form that is not read as one. A code, such as A11 or 4WD, is none.
_QUANTITY = (
    r"[(+−-]?(?:\pL{0,3}\p{Sc}|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|Rs\.?|kr\.?)?[\s\pZ]*[+−-]?\pN+(?:[.,'\s\pZ]\pN{3})*"
    r"(?:[.,]\pN+)?[\s\pZ]*(?:[%‰°\p{Sc}\p{Ll}][^\pN]*|[KM]|[\s\pZ]\pL[^\pN]*|[)-])?"
)
_UNIT = r"-|\(\D*\)|\[\D*\]"
_TOTAL = r"(?i)(?:grand |sub)?totals?:?|sum(?:me)?:?|gesamt:?"
# No leading zeros and no bare "E": "007" and "12E3" are codes.
_SPELLED_NUMBER = r"[+-]?(?:0|[1-9]\d*)(?:[.,]\d+(?:[eE][+-]?\d+)?|[eE][+-]\d+)"
# With more codes than this, most of them in one row only, a column names the rows or their owners.
_FEW_CODES = 20
# Sentences are free text if there are more different ones than this, or if most rows have their own.
_FEW_SENTENCES = 50
_SAMPLE = 1000
_WAYS_ON = "Write plain numbers, list the value under missing, or list the column under categorical or drop."


@dataclasses.dataclass(frozen=True)
class Spelling:
    """How a table is written, where the file itself cannot say.

    Attributes:
        columns: The names, for a file with no header.
        categorical: Columns to read as text whatever they hold.
        missing: What stands for a missing value, besides an empty cell and, among numbers, the usual markers.
        decimal: The decimal mark, "." or ",". None takes it from the file's numbers.
        sheet: Which sheet of a workbook to read.
        encoding: Of a text file, if it is not UTF-8.
        date_order: "dmy" or "mdy", for dates such as 03/04/2021. None takes it from each column's values.
        text: Columns of free text.
    """

    columns: tuple[str, ...] | None = None
    categorical: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    decimal: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    date_order: Order | None = None
    text: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_choice("decimal", self.decimal, (".", ",", None))
        require_choice("date_order", self.date_order, ("dmy", "mdy", None))
        for key in ("columns", "categorical", "missing", "text"):
            if isinstance(value := getattr(self, key), str):
                raise InputError(f"{key} must be a list, such as [{value!r}], not one string.")
            if value is not None:
                object.__setattr__(self, key, tuple(map(str, value)))


class Cells:
    """The rows of a table. Each reader takes a name in any case and gives one pyarrow Array.

    Args:
        keep_empty: Keep the rows that have no values.
        earlier_marks: The decimal marks that an earlier table of the same data may have had.

    Attributes:
        names: The columns, as the header spells them.
        source: The file or object, for messages.
        positions: Of each row among all of the table's, from 0. One that is left out for being empty keeps its own.
        index: The text of the rows' labels, if pandas or R gave them some.
        decimal: The decimal mark of the numbers that have been read, if it was given or the file proves it.
        date_orders: Of the columns of dates that have been read, and have one.
    """

    def __init__(
        self, grid: Grid, spelling: Spelling, *, keep_empty: bool = False, earlier_marks: Collection[str] = ()
    ) -> None:
        self.source, self._spelling, self._earlier_marks = grid.source, spelling, list(earlier_marks)
        # Spreadsheets write semicolons where the comma is the decimal mark.
        self._usual_mark = "," if grid.separator == ";" else "."
        kept = grid.filled | keep_empty
        if not kept.any():
            raise InputError(f"{self.source} has no rows under the header.")
        if (repeats := grid.repeats_header()).any():
            raise InputError(f"{self.source}: row {grid.rows[repeats.argmax()]} repeats the header. Remove it.")
        self.positions, self._rows = np.flatnonzero(kept), grid.rows[kept]
        self._columns = {name: each if kept.all() else each.where(kept) for name, each in grid.columns.items()}
        self.names, self._names = list(self._columns), Names(self._columns, self.source)
        self.index: Any = grid.index and grid.index.text.take(from_numpy(grid.index.codes[kept]))
        self.decimal = spelling.decimal
        self._categorical = {self.find(name) for name in spelling.categorical if self.has(name)}
        self._texts = {self.find(name) for name in spelling.text if self.has(name)}
        self.date_orders: dict[str, Order] = {}
        self._as_earlier: set[str] = set()
        self._refuse_units_and_totals()

    def __len__(self) -> int:
        return len(self._rows)

    def find(self, name: str) -> str:
        """The header's spelling of a name."""
        return self._names.find(name)

    def has(self, name: str) -> bool:
        return bool(self._names.candidates(name))

    def holds_numbers(self, name: str) -> bool:
        """Whether any value in the column is a number."""
        _, column = self._column(name)
        return bool((column.numeric & ~self._absent(name)).any())

    def place(self, position: int) -> str:
        """The row as a spreadsheet would number it."""
        return f"row {self._rows[position]}"

    def text(self, name: str) -> Any:
        """The cells, stripped and unchecked."""
        column = self._columns[self.find(name)]
        return column.text.take(from_numpy(column.codes))

    def prose(self, name: str) -> list[str]:
        """Texts exactly as they are written. A table cannot tell an empty one from a missing one, so it is refused."""
        name, column = self._column(name)
        self._require_present(name, column.empty)
        # Among texts, a row of hashes is a rule or a heading's mark.
        if (errors := column.error & ~matches(column.text, "#+")).any():
            raise self._fault(name, errors, "is a spreadsheet's error, not a text. Mend the cell, or remove the row.")
        distinct = column.written.to_pylist()
        return [distinct[code] for code in column.codes.tolist()]

    def texts(self, name: str) -> Any:
        """Free text, stripped, and null where missing."""
        name, column = self._column(name)
        self.refuse_errors(name, besides=matches(column.text, "#+"))
        return column.text.take(from_numpy(column.codes, ~self._absent(name)[column.codes]))

    def dates(self, name: str, earlier: Order | None = None) -> Any:
        """Timestamps in UTC, null where missing. `earlier` is the order that the column had in an earlier table."""
        name, column = self._column(name)
        values, order = dates.instants(
            self._valued(name), partial(self._fault, name), self._spelling.date_order, earlier
        )
        if order is not None:
            self.date_orders[name] = order
            self._as_earlier |= {name} if order == earlier else set()
            self._refuse_crossed_orders()
        return values.take(from_numpy(column.codes))

    def times(self, name: str) -> Any:
        """Times of day, null where missing."""
        name, column = self._column(name)
        return dates.times(self._valued(name), partial(self._fault, name)).take(from_numpy(column.codes))

    def keys(self, name: str, *, optional: bool = False) -> Any:
        """Text as written, so "007" is not "7". Null where missing, if they are `optional`."""
        name, column = self._column(name)
        if not optional:
            self._require_present(name, self._absent(name))
        self.refuse_errors(name)
        lengths = to_numpy(pc.utf8_length(column.text), np.int32)
        if (long := lengths > limits.MOST_KEY_CHARACTERS).any():
            raise self._fault(name, long, f"is over the limit of {limits.MOST_KEY_CHARACTERS} characters for a key.")
        if (rounded := column.inexact | matches(column.text, ROUNDED)).any():
            advice = "so it may stand for several keys. Export the column again from its source, as text."
            raise self._fault(name, rounded, f"is kept as a kind of number that can lose digits, {advice}")
        return column.text.take(from_numpy(column.codes, ~self._absent(name)[column.codes]))

    def labels(self, name: str) -> Any:
        """Classes as text. Unless the column is categorical, numbers are spelled alike from every format."""
        name, column = self._column(name)
        self._require_present(name, self._absent(name))
        self.refuse_errors(name)
        if name in self._categorical:
            return self.categories(name)
        if not column.numeric.any():
            self._require_one_spelling(name)
            return self.categories(name)
        self._require_present(name, column.marker)
        self._require_numbers(name, self._absent(name))
        return self._by_value(column, ask_file=True).take(from_numpy(column.codes))

    def numbers(self, name: str) -> Any:
        """float64, null where missing."""
        name, column = self._column(name)
        absent = self._absent(name) | column.marker
        self.refuse_errors(name, besides=column.marker)
        self._require_numbers(name, absent)
        values = column.stored
        if (written := ~absent & ~column.native).any():
            text = column.text.take(from_numpy(np.arange(len(written)), written))
            values = np.where(written, parsed(text, self._mark(name, written)), values)
        if (infinite := np.isinf(values) & ~absent).any():
            raise self._fault(name, infinite, "is too large a number. Correct it, or list it under missing.")
        # Adding zero turns -0.0, which only some formats can hold, into 0.0.
        return from_numpy(values + 0.0, ~absent).take(from_numpy(column.codes))

    def categories(
        self, name: str, known: Collection[str] = (), respell: Callable[[str, bool], str] | None = None
    ) -> Any:
        """Text as written, so "3.10" is not "3.1", and null where missing.

        Args:
            known: Values that are categories even if they look like a spreadsheet's errors.
            respell: From a value, and whether it is stored as a number, to its category. It may raise an InputError.
        """
        name, column = self._column(name)
        text, present = _as_category(column.text), ~self._absent(name)
        self.refuse_errors(name, besides=positions_in(text, known) >= 0)
        if respell is not None:
            values = text.to_pylist()
            for code in np.flatnonzero(present).tolist():
                try:
                    values[code] = respell(values[code], bool(column.native[code]))
                except InputError as error:
                    raise self._fault(name, np.arange(len(values)) == code, str(error)) from None
            text = strings(values)
        return text.take(from_numpy(column.codes, present[column.codes]))

    def feature(self, name: str, earlier_order: Order | None = None) -> Any:
        """Numbers, dates, times or categories, whichever the column holds; or texts, if it is listed so."""
        name, column = self._column(name)
        if name in self._texts:
            return self.texts(name)
        present = ~self._absent(name)
        if name in self._categorical and present.any():
            return self.categories(name)
        present &= ~column.marker
        if column.numeric[present].all():
            return self.numbers(name)
        self.refuse_errors(name, besides=column.marker)
        digits = present & matches(column.text, r"(?s).*\pN.*")
        days = present & dates.are_days(column.text) if digits.any() else digits
        if 2 * days.sum() < present.sum():
            self._refuse_free_text(name, present)
            if column.numeric[present].any():
                return self.numbers(name)
            if days.any():
                advice = "If they stand for missing dates, list them under missing; else list the column under"
                raise self._fault(
                    name, days, f"is a date, but most other values are not. {advice} categorical or drop."
                )
        all_digits = digits[present].all()
        if all_digits and dates.are_times(column.text)[present].all():
            return self.times(name)
        # Dates, prices and ids would otherwise each become a category. So those that cannot be read are refused.
        if days.any() or (all_digits and (dates.are_periods(column.text) | matches(column.text, _DATE))[present].all()):
            return self.dates(name, earlier_order)
        self.refuse_errors(name)
        if all_digits:
            if (quantity := present & matches(column.text, _QUANTITY)).sum() > present.sum() / 2:
                raise self._fault(name, quantity, f"has digits, but is not a plain number. {_WAYS_ON}")
            if present.sum() > max(_FEW_CODES, len(self) / 2):
                advice = "If it names the row or its owner, give it as id or subject; else list it under categorical"
                raise self._fault(name, present, f"is a code, and most rows have one of their own. {advice} or drop.")
        self._require_one_spelling(name)
        return self.categories(name)

    def refuse_errors(self, name: str, besides: np.ndarray | None = None) -> None:
        """Refuse a spreadsheet's errors, such as #REF!, unless they are listed as missing."""
        name, column = self._column(name)
        errors = column.error if besides is None else column.error & ~besides
        if errors.any() and (errors := errors & ~self._absent(name)).any():
            if column.cell(column.first(errors)) == UNSAVED:
                advice = "Open the workbook in a spreadsheet and save it, or paste values over the formulas."
                raise self._fault(name, errors, f"stands for a formula with no saved result. {advice}")
            advice = "Mend the cell or, if the column is an input that has no value there, list it under missing."
            raise self._fault(name, errors, f"is a spreadsheet's error, not a value. {advice}")

    def _refuse_crossed_orders(self) -> None:
        """Once a column shows an order that it did not have before, an earlier table settles no other against it."""
        orders = self.date_orders
        for name in sorted(self._as_earlier):
            if rivals := [each for each in orders if each not in self._as_earlier and orders[each] != orders[name]]:
                cause = f"The fitted table's order may not hold, since {rivals[0]!r} has the other one here."
                dates.instants(self._valued(name), partial(self._fault, name, cause=cause), None, None)

    def _refuse_free_text(self, name: str, present: np.ndarray) -> None:
        """As categories, texts that seldom repeat would teach a model nothing."""
        column, distinct = self._columns[name], np.flatnonzero(present)
        own = 2 * len(distinct) > present[column.codes].sum()
        if own and len(distinct) > _FEW_CODES:
            words = 3
        elif len(distinct) > (3 if own else _FEW_SENTENCES):
            words = 6
        else:
            return
        sample = distinct[:: -(-len(distinct) // _SAMPLE)]
        if (wordy := have_words(column.text.take(from_numpy(sample)), words)).mean() > 0.5:
            advice = "For a store to learn from its words, list the column under text (--text); else under categorical"
            raise self._fault(name, np.arange(len(present)) == sample[wordy][0], f"is free text. {advice} or drop.")

    def _valued(self, name: str) -> Any:
        """The distinct values, with nulls for all that would be missing among numbers."""
        column = self._columns[name]
        self.refuse_errors(name, besides=column.marker)
        absent = self._absent(name) | column.marker
        return column.text.take(from_numpy(np.arange(len(absent)), ~absent))

    def _refuse_units_and_totals(self) -> None:
        """With no keys and no target of text, nothing else would catch such a first or last row."""
        for position, what in ((0, "units"), (len(self) - 1, "totals")) if len(self) > 2 else ():
            filled = [each for each in self._columns.values() if not each.empty[each.codes[position]]]
            if len(filled) < 2 or (filled[0].codes == filled[0].codes[position]).sum() > 1:
                continue
            if what == "units":
                found = all(re.fullmatch(_UNIT, each.cell(position)) for each in filled)
            else:
                labelled = re.fullmatch(_TOTAL, filled[0].cell(position)) is not None
                found = labelled and all(each.numeric[each.codes[position]] for each in filled[1:])
            if found:
                raise InputError(f"{self.source}: {self.place(position)} holds {what}, and is not a row. Remove it.")

    def _column(self, name: str) -> tuple[str, Column]:
        column = self._columns[name := self.find(name)]
        if column.unreadable:
            raise InputError(
                f"{self.source}: column {name!r} holds {column.unreadable}, not numbers or text. "
                "Convert it, or list it under drop."
            )
        return name, column

    def _absent(self, name: str) -> np.ndarray:
        column = self._columns[name]
        if not self._spelling.missing:
            return column.empty
        words = Column.from_arrow(strings(self._spelling.missing))
        absent = column.empty | (positions_in(column.text, words.text.to_pylist()) >= 0)
        # By value too, so that "-999" also finds -999.0. But among codes, "3.1" does not find "3.10".
        alike = positions_in(self._by_value(column), self._by_value(words).to_pylist()) >= 0
        if name in self._categorical:
            alike &= column.native | ~matches(column.text, r".*[.,]0*[1-9].*")
        return absent | alike

    def _by_value(self, column: Column, *, ask_file: bool = False) -> Any:
        """One spelling for each number and truth value. It goes value by value, so that two files agree."""
        text = _as_category(column.text)
        if not column.numeric.any():
            return text
        chosen = matches(text, _SPELLED_NUMBER)
        if (either := chosen & column.fits(".") & column.fits(",") & ~column.native).any():
            mark = self._spelling.decimal or (self._likely_mark if ask_file else self._usual_mark)
            chosen = chosen & ~(either & column.holding(OTHER_MARK[mark]))
        if chosen.any():
            picked = pc.replace_substring(text.take(from_numpy(np.arange(len(chosen)), chosen)), ",", ".")
            text = pc.if_else(from_numpy(chosen), spelled(to_numpy(picked, np.float64, np.nan)), text)
        return pc.replace_substring_regex(text, r"^\+([1-9])$", r"\1")

    @cached_property
    def _proofs(self) -> dict[str, tuple[str, np.ndarray]]:
        """For each decimal mark in use, a numeric column and those of its values that no other mark would read."""
        proofs: dict[str, tuple[str, np.ndarray]] = {}
        for name, column in self._columns.items():
            if name in self._categorical or name in self._texts or not (column.numeric & ~column.native).any():
                continue
            present = ~(column.marker | self._absent(name))
            if column.numeric[present].all():
                for mark, other in OTHER_MARK.items():
                    if (proof := present & column.fits(mark) & ~column.fits(other)).any():
                        proofs.setdefault(mark, (name, proof))
        return proofs

    @property
    def _likely_mark(self) -> str:
        return next(iter(self._proofs)) if len(self._proofs) == 1 else self._usual_mark

    def _mark(self, name: str, written: np.ndarray) -> str:
        """The file's decimal mark, once it is certain to read these values of the column as they were meant."""
        column, given = self._columns[name], self._spelling.decimal
        holding = {mark: written & column.holding(mark) for mark in OTHER_MARK}
        if not (holding["."] | holding[","]).any():
            return "."
        if given is None and len(self._proofs) > 1:
            point, comma = (self._cell(*self._proofs[mark]) for mark in ".,")
            raise InputError(
                f"{self.source} has both decimal points ({point}) and decimal commas ({comma}). Use one mark or, "
                "if one column is not numeric, list it under categorical or set decimal to the mark of the others."
            )
        mark = given or self._likely_mark
        other = OTHER_MARK[mark]
        if (wrong := written & ~column.fits(mark)).any():
            advice = f'If {other!r} is the decimal mark, set decimal to "{other}". {_WAYS_ON}'
            raise self._fault(name, wrong, f"is not a number with the decimal mark {mark!r}. {advice}")
        if given is None and column.fits(other)[written].all():
            # Each value reads two ways. The file is believed if an earlier one agrees, or if nothing speaks against it.
            proved, earlier = bool(self._proofs), self._earlier_marks
            doubted = other in earlier and not (proved and mark in earlier)
            if doubted or (holding[other].any() and earlier != [mark]):
                written_mark = other if holding[other].any() else mark
                raise self._fault(
                    name,
                    holding[written_mark],
                    f"is ambiguous: {written_mark!r} may group thousands, or be the decimal mark. If it groups "
                    f'thousands, set decimal to "{OTHER_MARK[written_mark]}"; if not, to "{written_mark}".',
                )
        if self._proofs:
            self.decimal = mark
        return mark

    def _require_present(self, name: str, absent: np.ndarray) -> None:
        column = self._columns[name]
        if absent[column.codes].any():
            where = f"{self.place(column.first(absent))}, column {name!r}"
            raise InputError(f"{self.source}: {where} has no value. Fill it in, or remove the row.")

    def _require_numbers(self, name: str, absent: np.ndarray) -> None:
        column = self._columns[name]
        if (wrong := ~absent & ~column.numeric & ~column.marker).any():
            numbers = column.numeric & ~absent
            evidence = f", but {self.place(column.first(numbers))} holds one" if numbers.any() else ""
            raise self._fault(name, wrong, f"is not a number{evidence}. {_WAYS_ON}")

    def _require_one_spelling(self, name: str) -> None:
        column = self._columns[name]
        text = _as_category(column.text)
        spellings, groups = (
            to_numpy(pc.dictionary_encode(each).indices, np.int32)
            for each in (text, pc.replace_substring_regex(all_folded(text), r"([^.])\.$", r"\1"))
        )
        present = np.flatnonzero(~self._absent(name))
        earliest = np.zeros(len(groups), np.intp)
        earliest[groups[present[::-1]]] = present[::-1]
        twins = (spellings != spellings[earliest[groups]]) & ~self._absent(name)
        if twins.any():
            original = column.first(np.arange(len(groups)) == earliest[groups[column.codes[column.first(twins)]]])
            raise self._fault(
                name,
                twins,
                f"is spelt {column.cell(original)!r} in {self.place(original)}. "
                "Use one spelling or, if they do differ, list the column under categorical.",
            )

    def _cell(self, name: str, chosen: np.ndarray) -> str:
        column = self._columns[name]
        position = column.first(chosen)
        shown = re.sub(r"(?s)(?<=^.{60}).+", "…", column.cell(position)[:61])
        return f"{self.place(position)}, column {name!r}: {shown!r}"

    def _fault(self, name: str, chosen: np.ndarray, problem: str, cause: str = "") -> InputError:
        return InputError(f"{self.source}: {self._cell(name, chosen)} {problem} {cause}".rstrip())


def _as_category(text: Any) -> Any:
    """In one Unicode form, and with one spelling of each truth value."""
    text = replaced(text, matches(text, "(?i)true|false"), str.lower)
    plain = to_numpy(pc.string_is_ascii(text), bool)
    return replaced(text, ~plain, partial(unicodedata.normalize, "NFC"))
