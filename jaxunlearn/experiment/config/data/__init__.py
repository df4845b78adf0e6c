"""The kinds of `[data]`. A new kind is a Section with `load`, added to `DataKind`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
import sklearn.datasets
from pydantic import Discriminator, Field, Tag

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.keys import is_text
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.datasets.arrays import read_array
from jaxunlearn.experiment.config.data.images import Images
from jaxunlearn.experiment.config.section import Section, Share
from jaxunlearn.experiment.config.split import Named, Split
from jaxunlearn.tables.arrow import from_numpy, matches, pa, to_numpy
from jaxunlearn.tables.cells import Cells, Spelling
from jaxunlearn.tables.encoder import Encoder
from jaxunlearn.tables.identifiers import described, other_numberings, require_target
from jaxunlearn.tables.reader import read_table

log = logging.getLogger(__name__)


class _Flat(Section):
    """The keys of every kind whose rows are vectors."""

    holdout: Share = 0.2
    validation: Share | None = None
    unit_rows: bool = False

    def _unseen(self, ids: np.ndarray, subjects: np.ndarray | None, named: Named, seed: int) -> list[np.ndarray]:
        """Masks of the holdout and the validation rows. Subjects, if there are any, are drawn whole."""
        pinned, masks = named.rows(ids, subjects), []
        distinct, group = np.unique(np.arange(len(ids)) if subjects is None else subjects, return_inverse=True)
        free, left, rng = np.setdiff1d(group, group[pinned]), len(distinct), np.random.default_rng(seed)
        for key, share in {"holdout": self.holdout, "validation": self.validation}.items():
            share = share if isinstance(share, float) else 0  # there is none, or it has files of its own
            count = round(share * len(distinct))
            if share and (not 0 < count < left or count > len(free)):
                raise InputError(
                    f"data.{key} = {share:g} asks for {count:,} of {len(distinct):,} "
                    f"{'rows' if subjects is None else 'subjects'}, and {len(free):,} are neither named by a request "
                    f"nor held out. Training and {key} each need some: change the share, or add rows."
                )
            chosen = rng.choice(free, count, replace=False)
            free, left = np.setdiff1d(free, chosen), left - count
            masks.append(np.isin(group, chosen))
        return masks


class Bundled(_Flat):
    """A data set that ships with scikit-learn."""

    kind: Literal["sklearn"]
    name: Literal["breast_cancer", "diabetes", "digits", "iris", "wine"]

    def load(self, folder: Path, named: Named, seed: int) -> Split:
        data = Dataset(*getattr(sklearn.datasets, f"load_{self.name}")(return_X_y=True))
        held, tuning = self._unseen(data.ids, None, named, seed)
        return Split.of(data[~held & ~tuning], data[held], data[tuning], self.unit_rows)


class ArrayFiles(Section):
    x: str
    y: str
    subjects: str | None = None

    def read(self, folder: Path) -> Dataset:
        x, y = read_array(folder / self.x), read_array(folder / self.y)
        if x.ndim != 2 or x.dtype.kind not in "biuf" or not all(x.shape):
            raise InputError(f"{self.x} must hold a matrix of numbers, not {x.dtype} of shape {x.shape}.")
        if not isinstance(y, np.ndarray) or y.shape not in (x.shape[:1], (x.shape[0], 1)):
            raise InputError(f"{self.y} must be a dense array of {x.shape[0]:,} labels, not of shape {y.shape}.")
        return Dataset(x, y.ravel(), subjects=None if self.subjects is None else read_array(folder / self.subjects))


class Arrays(_Flat, ArrayFiles):
    """NumPy or SciPy files."""

    kind: Literal["arrays"]
    holdout: Annotated[
        Annotated[Share, Tag("share")] | Annotated[ArrayFiles, Tag("files")],
        Discriminator(lambda value: "files" if isinstance(value, dict | ArrayFiles) else "share"),
    ] = 0.2  # type: ignore[assignment]

    def load(self, folder: Path, named: Named, seed: int) -> Split:
        data = self.read(folder)
        held, tuning = self._unseen(data.ids, data.subjects, named, seed)
        if not isinstance(self.holdout, ArrayFiles):
            return Split.of(data[~held & ~tuning], data[held], data[tuning], self.unit_rows)
        holdout = self.holdout.read(folder)
        if self.holdout.x == self.x:
            raise InputError(f"data.holdout names the training file {self.x}. Give unseen rows, or a share like 0.2.")
        if holdout.x.shape[1] != data.x.shape[1]:
            raise InputError(f"{self.holdout.x} has {holdout.x.shape[1]} columns, but {self.x} has {data.x.shape[1]}.")
        if is_text(holdout.y) != is_text(data.y):
            raise InputError(f"Only one of {self.y} and {self.holdout.y} holds text. Save the labels in one form.")
        return Split.of(data[~tuning], holdout, data[tuning], self.unit_rows)


class Table(_Flat):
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

    def load(self, folder: Path, named: Named, seed: int) -> Split:
        columns = None if self.columns is None else tuple(self.columns)
        spelling = Spelling(
            columns, tuple(self.categorical), tuple(self.missing), self.decimal, self.sheet, self.encoding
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


DataKind: TypeAlias = Annotated[Bundled | Arrays | Table | Images, Field(discriminator="kind")]
