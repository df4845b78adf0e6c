"""Columns that name rows, where nobody has said that they do."""

from typing import Any

import numpy as np

from jaxunlearn.core.data.keys import ID_NAME
from jaxunlearn.core.errors import InputError
from jaxunlearn.tables.arrow import from_numpy, matches, pa, to_numpy
from jaxunlearn.tables.cells import Cells

INDEX = "(index)"
# With fewer values than this, a column can be all different by chance.
_FEW = 10


def whole_numbers(values: Any) -> np.ndarray:
    """A pyarrow array of floats or text as floats, with NaN for whatever is not a whole number."""
    if not pa.types.is_floating(values.type):
        values = values.take(from_numpy(np.arange(len(values)), matches(values, r"-?\d{1,18}(?:\.0+)?")))
    numbers = to_numpy(values, np.float64, np.nan)
    return np.where(numbers == np.floor(numbers), numbers, np.nan)


def could_number_rows(name: str, numbers: np.ndarray) -> bool:
    """A quick test, which every column passes that `numbers_rows_otherwise`."""
    if np.isnan(numbers).mean() >= 0.5:
        return False
    span = np.fmax.reduce(numbers) - np.fmin.reduce(numbers) + 1
    return name == INDEX or ID_NAME.search(name) is not None or span >= 0.9 * len(numbers)


def numbers_rows_otherwise(name: str, numbers: np.ndarray, positions: np.ndarray) -> bool:
    """Whether someone could take a column's whole numbers for ids, though they are not the rows' positions."""
    whole = ~np.isnan(numbers)
    if whole.mean() <= 0.5 or (numbers == positions)[whole].all():
        return False
    return name == INDEX or ID_NAME.search(name) is not None or len(np.unique(numbers[whole])) >= 0.9 * len(numbers)


def other_numberings(cells: Cells, names: list[str]) -> dict[str, np.ndarray]:
    """The numbers of those of the columns, and of the index, that number the rows otherwise."""
    texts = {name: cells.text(name) for name in names} | ({} if cells.index is None else {INDEX: cells.index})
    numbers = {name: whole_numbers(text) for name, text in texts.items()}
    return {name: each for name, each in numbers.items() if numbers_rows_otherwise(name, each, cells.positions)}


def described(name: str) -> str:
    return "its index" if name == INDEX else f"the column {name!r}"


def require_target(cells: Cells, name: str, *, classifies: bool | None) -> None:
    """Refuse a target that names the rows. `classifies` is None if the model is not known."""
    text = cells.text(name)
    count, numbers = len(text.unique()), whole_numbers(text)
    if count <= _FEW or 2 * count <= len(text):
        return
    counts_rows = count == len(text) and np.ptp(numbers) == count - 1
    named_so = not np.isnan(numbers).any() and ID_NAME.search(name) is not None
    if classifies or named_so or (classifies is None and (counts_rows or not cells.holds_numbers(name))):
        raise InputError(
            f"The target {name!r} has {count:,} different values in {len(text):,} rows, as an id would. Choose the "
            f"column to predict{' or, to predict a number, the model ridge' if classifies else ''}."
        )
