"""`[data]` of the kinds `table` and `texts`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic
from pydantic import Field, PositiveInt

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.keys import is_text
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.experiment.config.data.shares import Flat, Shares
from jaxunlearn.experiment.config.section import Share
from jaxunlearn.experiment.config.split import Named, Split, subset
from jaxunlearn.tables.arrow import from_numpy, matches, pa, to_numpy
from jaxunlearn.tables.cells import Cells, Spelling
from jaxunlearn.tables.encoder import Encoder
from jaxunlearn.tables.identifiers import described, other_numberings, require_target
from jaxunlearn.tables.reader import read_grid, read_table

log = logging.getLogger(__name__)


class Table(Flat):
    """A CSV, Parquet or Excel file."""

    kind: Literal["table"]
    path: str
    target: str
    id: str | None = None
    subject: str | None = None
    columns: list[str] | None = None
    drop: list[str] = Field(default_factory=list)
    categorical: list[str] = Field(default_factory=list)
    missing: list[str] = Field(default_factory=list)
    decimal: Literal[".", ","] | None = None
    sheet: str | None = None
    encoding: str | None = None
    date_order: Literal["dmy", "mdy"] | None = None

    def load(self, folder: Path, named: Named, seed: int) -> Split:
        columns = None if self.columns is None else tuple(self.columns)
        spelling = Spelling(
            columns,
            tuple(self.categorical),
            tuple(self.missing),
            self.decimal,
            self.sheet,
            self.encoding,
            self.date_order,
        )
        apart = [name for name in (self.target, self.id, self.subject, *self.drop) if name is not None]
        cells = read_table(folder / self.path, expect=[*apart, *self.categorical], spelling=spelling)
        apart, categorical = list(map(cells.find, apart)), list(map(cells.find, self.categorical))

        if apart.count(target := cells.find(self.target)) > 1:
            raise InputError(f"The target {target!r} cannot also be the id or the subject, or be dropped.")
        require_target(cells, target, classifies=None)
        y = _targets(cells, target, target in categorical)
        if self.id is None and named.ids:
            _require_plain_positions(cells, target, named.ids)
        ids = cells.positions if self.id is None else _keys(cells.keys(self.id))
        subjects = None if self.subject is None else _keys(cells.keys(self.subject))
        inputs = {name: cells.feature(name) for name in cells.names if name not in apart}
        if not inputs:
            raise InputError(f"{self.path} has no input column besides {listed(apart)}. Drop fewer.")
        features = pa.table(inputs)

        held, tuning = self._unseen(ids, subjects, named, seed)
        encoder = Encoder.fit(features.filter(from_numpy(~held & ~tuning)))
        if empty := [name for name, place in encoder.positions.items() if not place]:
            raise InputError(f"Column {listed(empty)} is empty in every training row. List it under drop.")
        if encoder.categories:
            log.info("Read as categories: %s", listed(encoder.categories, 20))
        if gaps := [name for name in encoder.scales if inputs[name].null_count]:
            log.info("Missing numbers take the training mean in: %s", listed(gaps, 20))
        data = Dataset(encoder.encode(features), y, ids=ids, subjects=subjects)
        return Split.of(data[~held & ~tuning], data[held], data[tuning], self.unit_rows, encoder)


class Texts(Shares):
    """A column of texts in such a file, for a pretrained encoder."""

    kind: Literal["texts"]
    train: str
    test: str | None = None
    text: str
    target: str
    id: str | None = None
    subject: str | None = None
    rows: PositiveInt | None = None
    categorical: list[str] = Field(default_factory=list)
    sheet: str | None = None
    encoding: str | None = None
    holdout: Share | None = 0.2  # type: ignore[assignment]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _hold_out_in_one_way(cls, table: Any) -> Any:
        if not isinstance(table, dict) or table.get("test") is None:
            return table
        if table.get("holdout") is not None:
            raise ValueError("The rows of test are the holdout rows. Leave out test or holdout.")
        return table | {"holdout": None}

    def load(self, folder: Path, named: Named, seed: int) -> Split:
        data = self._read(folder / self.train, named)
        held, tuning = self._unseen(data.ids, data.subjects, named, seed)
        holdout = data[held]
        if self.test is not None:
            holdout = self._read(folder / self.test, None)
            if (folder / self.test).samefile(folder / self.train):
                raise InputError(f"data.test names the training file {self.train}. Give unseen rows, or leave it out.")
            if is_text(holdout.y) != is_text(data.y):
                raise InputError(f"Only one of {self.train} and {self.test} has text labels. Save them in one form.")
        training = data[~held & ~tuning]
        return Split.of(subset(training, self.rows, named, seed, "texts"), holdout, data[tuning])

    def _read(self, path: Path, named: Named | None) -> Dataset:
        """A test file, of which no request names anything, needs no ids or subjects."""
        id_, subject = (None, None) if named is None else (self.id, self.subject)
        spelling = Spelling(categorical=tuple(self.categorical), sheet=self.sheet, encoding=self.encoding)
        used = [name for name in (self.text, self.target, id_, subject) if name is not None]
        cells = Cells(read_grid(path, expect=used, spelling=spelling, prose=True), spelling)
        text, target, *keys = map(cells.find, used)
        if target in (text, *keys):
            raise InputError(f"The target {target!r} cannot also be the text, the id or the subject.")
        require_target(cells, target, classifies=True)
        if id_ is None and named is not None and named.ids:
            _require_plain_positions(cells, target, named.ids)
        return Dataset(
            cells.prose(text),
            _targets(cells, target, target in map(cells.find, self.categorical)),
            ids=cells.positions if id_ is None else _keys(cells.keys(id_)),
            subjects=None if subject is None else _keys(cells.keys(subject)),
        )


def _require_plain_positions(cells: Cells, target: str, ids: Sequence[Any]) -> None:
    wanted = np.array([each for each in ids if isinstance(each, int)])
    for name, numbers in other_numberings(cells, [name for name in cells.names if name != target]).items():
        if len(doubtful := wanted[(np.nanmin(numbers) <= wanted) & (wanted <= np.nanmax(numbers))]):
            raise InputError(
                f"{cells.source}: the ids {listed(doubtful)} could be positions, from 0, or values of "
                f"{described(name)}. Name a column of ids in data.id, adding one to the table if need be."
            )


def _targets(cells: Cells, name: str, categorical: bool) -> np.ndarray:
    """Numbers if the column holds them, since the model may be a regression, and integers if they are whole."""
    labels = cells.labels(name)
    if categorical or not cells.holds_numbers(name):
        return np.array(labels.to_pylist())
    values = to_numpy(cells.numbers(name), np.float64)
    return values.astype(np.int64 if (values == values.round()).all() and abs(values).max() < 2**53 else np.float64)


def _keys(text: Any) -> np.ndarray:
    """Integers if that loses nothing, so "007" stays text."""
    return to_numpy(text, np.int64) if matches(text, r"0|-?[1-9]\d{0,17}").all() else np.array(text.to_pylist())
