"""What the cells of a table mean: numbers, categories, labels or keys. A column that could be read two ways raises."""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError, listed, require_choice
from jaxunlearn.tables import limits
from jaxunlearn.tables.arrow import from_numpy, matches, positions_in, pyarrow, strings, to_numpy
from jaxunlearn.tables.columns import OTHER_MARK, Column, parsed, spelled
from jaxunlearn.tables.headers import candidates, find_name

_DATE = r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](?:\d\d?|\pL{3,9})[-/. ]\d\d(?:\d\d)?)(?:[ T].*)?|\d\d?:\d\d.*"
# No leading zeros and no bare "E": "007" and "12E3" are codes.
_SPELLED_NUMBER = r"[+-]?(?:0|[1-9]\d*)(?:[.,]\d+(?:[eE][+-]?\d+)?|[eE][+-]\d+)"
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
    """

    columns: tuple[str, ...] | None = None
    categorical: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    decimal: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        require_choice("decimal", self.decimal, (".", ",", None))
        for key in ("columns", "categorical", "missing"):
            if isinstance(value := getattr(self, key), str):
                raise InputError(f"{key} must be a list, such as [{value!r}], not one string.")
            if value is not None:
                object.__setattr__(self, key, tuple(map(str, value)))


class Cells:
    """The rows of a table that are not empty. Each reader takes a name in any case and gives one pyarrow Array.

    Attributes:
        names: The columns, as the header spells them.
        source: The file or object, for messages.
    """

    def __init__(
        self,
        source: str,
        header: Sequence[str],
        columns: Sequence[Column],
        rows: np.ndarray,
        spelling: Spelling,
        usual_mark: str = ".",
    ) -> None:
        self.source, self._spelling, self._usual_mark = source, spelling, usual_mark
        self.names = [name for name in header if name]
        self._columns = {name: column for name, column in zip(header, columns, strict=False) if name}
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise InputError(f"{source}: the column names {listed(repeated)} are repeated. Rename one of each.")
        filled = np.zeros(len(rows), bool)
        for number, column in enumerate(columns):
            if not any(header[number : number + 1]) and not column.empty.all():
                raise InputError(
                    f"{source}: column {number + 1} has values but no name (see row {rows[column.first(~column.empty)]}"
                    "). Name it in the header, or remove it."
                )
            filled |= ~column.empty[column.codes]
        if not filled.any():
            raise InputError(f"{source} has no rows under the header.")
        self._rows = rows[filled]
        if not filled.all():
            for column in columns:
                column.codes = column.codes[filled]
        self._refuse_second_header()
        self._categorical = {self.find(name) for name in spelling.categorical if self.has(name)}

    def __len__(self) -> int:
        return len(self._rows)

    def find(self, name: str) -> str:
        """The header's spelling of a name."""
        return name if name in self._columns else find_name(name, self.names, self.source)

    def has(self, name: str) -> bool:
        return name in self._columns or bool(candidates(name, self.names))

    def holds_numbers(self, name: str) -> bool:
        """Whether any value in the column is a number."""
        _, column = self._column(name)
        return bool((column.numeric & ~self._absent(column)).any())

    def place(self, position: int) -> str:
        """The row as a spreadsheet would number it."""
        return f"row {self._rows[position]}"

    def keys(self, name: str) -> Any:
        """Text as written, so "007" is not "7"."""
        name, column = self._column(name)
        self._require_present(name, self._absent(column))
        lengths = to_numpy(pyarrow("compute").utf8_length(column.text), np.int32)
        if (long := lengths > limits.MOST_KEY_CHARACTERS).any():
            raise self._fault(name, long, f"is over the limit of {limits.MOST_KEY_CHARACTERS} characters for a key.")
        if not column.exact and (rounded := np.abs(column.stored) >= 1e15).any():
            raise self._fault(name, rounded, "is stored as a number too long to keep every digit. Store keys as text.")
        return column.text.take(from_numpy(column.codes))

    def labels(self, name: str) -> Any:
        """Classes as text, spelled alike from every format."""
        name, column = self._column(name)
        self._require_present(name, self._absent(column))
        if name not in self._categorical:
            if column.numeric.any():
                self._require_present(name, column.marker)
                self._require_numbers(name, self._absent(column))
            else:
                self._require_one_spelling(name)
        return self.categories(name)

    def numbers(self, name: str) -> Any:
        """float64, null where missing."""
        name, column = self._column(name)
        absent = self._absent(column) | column.marker
        self._require_numbers(name, absent)
        values = column.stored
        if (written := ~absent & ~column.native).any():
            text = column.text.take(from_numpy(np.arange(len(written)), written))
            values = np.where(written, parsed(text, self._mark(name, written)), values)
        if (infinite := np.isinf(values) & ~absent).any():
            raise self._fault(name, infinite, "is too large a number. Correct it, or list it under missing.")
        # Adding zero turns -0.0, which only some formats can hold, into 0.0.
        return from_numpy(values + 0.0, ~absent).take(from_numpy(column.codes))

    def categories(self, name: str) -> Any:
        """Text, spelled alike from every format, and null where missing."""
        _, column = self._column(name)
        return self._canonical(column, ask_file=True).take(
            from_numpy(column.codes, ~self._absent(column)[column.codes])
        )

    def feature(self, name: str) -> Any:
        """Numbers or categories, whichever the column holds."""
        name, column = self._column(name)
        present = ~self._absent(column)
        if name in self._categorical and present.any():
            return self.categories(name)
        present &= ~column.marker
        if not present.any() or column.numeric[present].any():
            return self.numbers(name)
        # Dates and prices would otherwise each become a category.
        if matches(column.text, _DATE)[present].all():
            advice = "Turn it into a number, such as an age in days, or list the column under categorical or drop."
            raise self._fault(name, present, f"is a date or time, which cannot be an input as it is. {advice}")
        if matches(column.text, r"(?s).*\d.*")[present].all():
            advice = f"{_WAYS_ON} If it names the row or its owner, give it as id or subject."
            raise self._fault(name, present, f"is not a number, but every value in the column has digits. {advice}")
        self._require_one_spelling(name)
        return self.categories(name)

    def _refuse_second_header(self) -> None:
        """Joined exports have one. Among columns of text, nothing else would catch it."""
        same = np.full(len(self), len(self.names) > 1)
        for name, column in self._columns.items():
            if not same.any():
                return
            same &= (positions_in(column.text, [name]) >= 0)[column.codes]
        if same.any():
            raise InputError(f"{self.source}: {self.place(int(same.argmax()))} repeats the header. Remove it.")

    def _column(self, name: str) -> tuple[str, Column]:
        column = self._columns[name := self.find(name)]
        if column.unreadable:
            raise InputError(
                f"{self.source}: column {name!r} holds {column.unreadable}, not numbers or text. "
                "Convert it, or list it under drop."
            )
        return name, column

    def _absent(self, column: Column) -> np.ndarray:
        if not self._spelling.missing:
            return column.empty
        # Both spellings, so that "-999" also finds -999.0.
        words = [word.strip() for word in self._spelling.missing]
        alike = self._canonical(Column.from_arrow(strings(words))).to_pylist()
        text = self._canonical(column)
        return column.empty | (positions_in(column.text, words) >= 0) | (positions_in(text, alike) >= 0)

    def _canonical(self, column: Column, *, ask_file: bool = False) -> Any:
        """One spelling for each number and truth value. It goes value by value, so that two files agree."""
        pc = pyarrow("compute")
        text = column.text
        if (truth := matches(text, "(?i)true|false")).any():
            text = pc.if_else(from_numpy(truth), pc.ascii_lower(text), text)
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
            if name in self._categorical or not (column.numeric & ~column.native).any():
                continue
            present = ~(column.marker | self._absent(column))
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
        if given is None and holding[other].any() and column.fits(other)[written].all():
            raise self._fault(
                name,
                holding[other],
                f"is ambiguous: {other!r} may group thousands, or be the decimal mark. "
                f'If it groups thousands, set decimal to "{mark}"; if not, to "{other}".',
            )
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
        pc, column = pyarrow("compute"), self._columns[name]
        text = self._canonical(column)
        fold = pc.utf8_lower(pc.utf8_upper(pc.utf8_normalize(text, "NFKC")))
        spellings, groups = (
            to_numpy(pc.dictionary_encode(each).indices, np.int32)
            for each in (text, pc.replace_substring_regex(fold, r"\s+", " "))
        )
        present = np.flatnonzero(~self._absent(column))
        earliest = np.zeros(len(groups), np.intp)
        earliest[groups[present[::-1]]] = present[::-1]
        twins = (spellings != spellings[earliest[groups]]) & ~self._absent(column)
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

    def _fault(self, name: str, chosen: np.ndarray, problem: str) -> InputError:
        return InputError(f"{self.source}: {self._cell(name, chosen)} {problem}")
