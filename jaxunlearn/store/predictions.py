"""A store's answers for a table, and the CSV that a spreadsheet can open safely."""

import csv
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, TextIO

import numpy as np

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.printing import escape_formula
from jaxunlearn.store.data import texts
from jaxunlearn.store.data.rows import row_numbers
from jaxunlearn.store.models.coding import Coding
from jaxunlearn.store.settings import Settings
from jaxunlearn.tables.arrow import pa
from jaxunlearn.tables.cells import Cells, Spelling
from jaxunlearn.tables.headers import Names
from jaxunlearn.tables.reader import read_grid


@dataclasses.dataclass(frozen=True, eq=False)
class Predictions:
    """What `Store.predict` returns.

    Attributes:
        ids: From the table's id column or else its index, if it has one; otherwise row numbers from 0. Always text.
        predicted: Class labels as text, or numbers for a regression.
        probabilities: A column for each of `classes`. None for an SVM or a regression.
        unseen: For each column that has any, how many rows had a category that no training row has. Such a value
            counts as missing.
    """

    ids: list[str] = dataclasses.field(repr=False)
    predicted: np.ndarray
    classes: tuple[str, ...] | None
    probabilities: np.ndarray | None
    unseen: dict[str, int]

    def write_csv(self, file: TextIO) -> None:
        """Text that a spreadsheet would take for a formula gets an apostrophe in front."""
        columns: dict[str, Any] = {"id": map(escape_formula, self.ids), "prediction": self.predicted.tolist()}
        if self.classes is not None:
            columns["prediction"] = map(functools.cache(escape_formula), columns["prediction"])
            if self.probabilities is not None:
                names = [f"probability_{label}" for label in self.classes]
                columns |= dict(zip(names, self.probabilities.T.tolist(), strict=True))
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))


def predictions(
    outputs: Callable[[Any], Any], settings: Settings, coding: Coding, table: Any, spelling: dict[str, Any]
) -> Predictions:
    """`outputs` is the learner's, for the store's model."""
    encoder, id_column = coding.encoder, settings.id or "id"
    written = Spelling(**settings.spelling | spelling)
    grid = read_grid(table, expect=encoder.columns, spelling=written)
    has_ids = bool(Names(grid.columns, grid.source).candidates(id_column))
    # Without ids, a row with no values has an answer too, or the answers below it would pair with the wrong rows.
    cells = Cells(grid, written, keep_empty=not has_ids, earlier_marks=settings.marks)
    used = [name for name, places in encoder.positions.items() if places]
    roles = [settings.id] if settings.id and has_ids and cells.find(settings.id) not in used else []
    if shared := [name for name, count in Counter(map(cells.find, used + roles)).items() if count > 1]:
        raise InputError(f"{cells.source}: {listed(shared)} could be several of the store's columns. Give each one.")

    def column(name: str) -> Any:
        if not encoder.positions[name]:
            values = pa.nulls(len(cells), pa.string() if name in settings.text else pa.float64())
        else:
            values = coding.read(cells, name, name, settings, coding.categories(name, settings).meant)
        return texts.derived(values, settings) if name in settings.text else values

    features = pa.table({name: column(name) for name in encoder.positions})
    if has_ids and (settings.id is None or roles):
        ids = cells.keys(id_column) if settings.id else cells.text(id_column)
    else:
        ids = cells.index if cells.index is not None and len(cells.index.unique()) == len(cells) else row_numbers(cells)
    chosen, probabilities = outputs(features)
    predicted = chosen if coding.classes is None else np.array(coding.classes)[chosen]
    return Predictions(ids.to_pylist(), predicted, coding.classes, probabilities, encoder.unseen(features))
