"""A table of any format as named columns, before anything is made of the cells."""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.tables.arrow import matches, pc, positions_in, strings
from jaxunlearn.tables.columns import Column
from jaxunlearn.tables.headers import Line

log = logging.getLogger(__name__)


class Grid:
    """
    Attributes:
        source: The file or object, for messages.
        columns: By name, as the header spells it.
        index: The labels of the rows, if pandas or R gave them some. If they have a name they are a column too.
        rows: Where each row is in the file. Rows with no values are among them.
        filled: Which rows have a value.
        separator: Of a text file.
        titles: The lines above the header.
    """

    def __init__(
        self,
        source: str,
        header: Sequence[str],
        columns: Sequence[Column],
        rows: np.ndarray,
        index: Column | None = None,
        separator: str = "",
        titles: Sequence[Line] = (),
    ) -> None:
        self.source, self.rows, self.index, self.separator, self.titles = source, rows, index, separator, titles
        if repeated := [name for name, count in Counter(filter(None, header)).items() if count > 1]:
            raise InputError(f"{source}: the column names {listed(repeated)} are repeated. Rename one of each.")
        self.columns = {name: column for name, column in zip(header, columns, strict=False) if name}
        self.filled, self._width = np.zeros(len(rows), bool), len(header)
        for column in self.columns.values():
            self.filled |= ~column.empty[column.codes]
        for number, column in enumerate(columns):
            if any(header[number : number + 1]) or column.empty.all():
                continue
            if self.index is not None or any(header[:number]) or not self._labels_rows(column):
                raise InputError(
                    f"{source}: column {number + 1} has values but no name (see row {rows[column.first(~column.empty)]}"
                    "). Name it in the header, or remove it."
                )
            log.info("%s: the first column has no name, so it is read as the index and not as data.", source)
            self.index = column

    def _labels_rows(self, column: Column) -> bool:
        """Whole numbers, which repeat once frames are joined, or else a value of its own for each row."""
        codes = column.codes[self.filled & ~self.repeats_header()]
        if column.marker[codes].any():
            return False
        return bool(matches(column.text, r"\d+")[codes].all()) or len(np.unique(codes)) == len(codes)

    def repeats_header(self) -> np.ndarray:
        """Which rows do. Joined exports have them, and among columns of text nothing else would catch one."""
        same = np.full(len(self.rows), self._width > 1)
        for name, column in self.columns.items():
            if not same.any():
                break
            lowered = pc.utf8_lower(strings([name])).to_pylist()
            same &= (positions_in(pc.utf8_lower(column.text), lowered) >= 0)[column.codes]
        return same
