"""What the cells of a table mean: numbers, categories, labels or keys. A column that could be read two ways raises."""

import dataclasses
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError


@dataclasses.dataclass(frozen=True)
class Spelling:
    """How a table writes its values.

    Attributes:
        categorical: Columns to read as text whatever they hold.
        missing: What stands for a missing value, besides an empty cell.
        decimal: The decimal mark. None is a point, in a file where a point might group thousands instead.
    """

    categorical: Collection[str] = ()
    missing: Collection[str] = ()
    decimal: str | None = "."

    def feature(self, cells: Any) -> np.ndarray:
        """Floats with NaN where missing, or text with "" where missing."""
        values = self._values(cells)
        present = cells[values != ""] if values.dtype.kind == "U" else cells[:0]
        # Prices, dates and decimal commas would otherwise each become a category.
        if len(present) and cells.name not in self.categorical and present.str.contains(r"\d").all():
            raise self._not_a_number(present, "every value in the column has digits")
        return values

    def labels(self, cells: Any) -> np.ndarray:
        self._require_present(cells)
        values = self._values(cells)
        whole = values.dtype.kind == "f" and (values == values.round()).all() and abs(values).max() < 2**53
        return values.astype(np.int64) if whole else values

    def keys(self, cells: Any) -> np.ndarray:
        """Integers if that loses nothing, so "007" stays text."""
        self._require_present(cells)
        text = cells.to_numpy(dtype=str)
        return text.astype(np.int64) if cells.str.fullmatch(r"0|-?[1-9][0-9]{0,17}").all() else text

    def _absent(self, cells: Any) -> np.ndarray:
        return cells.isin(["", *self.missing]).to_numpy()

    def _require_present(self, cells: Any) -> None:
        if (absent := self._absent(cells)).any():
            raise InputError(f"{_where(cells[absent])} has no value. Fill it in, or remove the row.")

    def _values(self, cells: Any) -> np.ndarray:
        absent = self._absent(cells)
        present = cells[~absent]
        if cells.name not in self.categorical:
            mark = re.escape(self.decimal or ".")
            numeric = present.str.fullmatch(rf"[+-]?([0-9]+{mark}?[0-9]*|{mark}[0-9]+)([eE][+-]?[0-9]+)?")
            if numeric.all():
                if self.decimal is None:
                    _require_decimal_point(present)
                values = np.full(len(cells), np.nan)
                values[~absent] = present.str.replace(",", ".").to_numpy(dtype=float)
                if np.isinf(values).any():
                    raise InputError(f"{_where(cells[np.isinf(values)])} is too large a number. Correct it.")
                return values
            if numeric.any():
                raise self._not_a_number(present[~numeric], f"row {present[numeric].index[0]} holds one")
            _require_one_spelling(present)
        return np.where(absent, "", cells.to_numpy(dtype=str))

    def _not_a_number(self, cells: Any, evidence: str) -> InputError:
        other_mark = "." if self.decimal == "," else ","
        advice = "Write plain numbers, list the value in data.missing, or the column in data.categorical or data.drop."
        if re.fullmatch(rf"[+-]?\d*{re.escape(other_mark)}\d+", cells.iloc[0]):
            advice = f'If {other_mark!r} is the decimal mark, set data.decimal = "{other_mark}"; if not, remove it.'
        return InputError(f"{_where(cells)}: {cells.iloc[0]!r} is not a number, but {evidence}. {advice}")


def _require_decimal_point(cells: Any) -> None:
    dotted = cells[cells.str.contains(".", regex=False)]
    if len(dotted) and dotted.str.fullmatch(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}").all():
        raise InputError(
            f"{_where(dotted)}: in a file with semicolons, the point in {dotted.iloc[0]!r} may group thousands. "
            'If it does, remove it; if not, set data.decimal = ".".'
        )


def _require_one_spelling(cells: Any) -> None:
    distinct = cells.drop_duplicates()
    folded = distinct.str.normalize("NFKC").str.casefold().str.replace(r"\s+", " ", regex=True)
    if folded.duplicated().any():
        twins = distinct[folded == folded[folded.duplicated()].iloc[0]]
        raise InputError(
            f"{_where(twins[1:])}: {twins.iloc[1]!r} is spelt {twins.iloc[0]!r} in row {twins.index[0]}. "
            "Use one spelling or, if they do differ, list the column in data.categorical."
        )


def _where(cells: Any) -> str:
    return f"Row {cells.index[0]}, column {cells.name!r}"
