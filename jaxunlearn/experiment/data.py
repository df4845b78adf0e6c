"""The kinds of `[data]`. A new kind is a Section with `load`, added to `DataKind`."""

import logging
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

import numpy as np
import sklearn.datasets
from pydantic import Discriminator, Field, Tag

from jaxunlearn.core.dataset import Dataset
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.keys import is_text
from jaxunlearn.datasets.arrays import read_array
from jaxunlearn.datasets.columns import Spelling
from jaxunlearn.datasets.encoder import Encoder
from jaxunlearn.datasets.tables import read_table
from jaxunlearn.datasets.text import suggestion
from jaxunlearn.experiment.images import Images
from jaxunlearn.experiment.section import Section, Share
from jaxunlearn.experiment.split import Named, Split, unseen_masks

log = logging.getLogger(__name__)


class Bundled(Section):
    """A data set that ships with scikit-learn."""

    kind: Literal["sklearn"]
    name: Literal["breast_cancer", "diabetes", "digits", "iris", "wine"]
    holdout: Share = 0.2
    validation: Share | None = None
    unit_rows: bool = False

    def load(self, folder: Path, named: Named, seed: int) -> Split:
        data = Dataset(*getattr(sklearn.datasets, f"load_{self.name}")(return_X_y=True))
        held, tuning = unseen_masks(self.holdout, self.validation, data.ids, None, named, seed)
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


class Arrays(ArrayFiles):
    """NumPy or SciPy files."""

    kind: Literal["arrays"]
    holdout: Annotated[
        Annotated[Share, Tag("share")] | Annotated[ArrayFiles, Tag("files")],
        Discriminator(lambda value: "files" if isinstance(value, dict | ArrayFiles) else "share"),
    ] = 0.2
    validation: Share | None = None
    unit_rows: bool = False

    def load(self, folder: Path, named: Named, seed: int) -> Split:
        data = self.read(folder)
        share = None if isinstance(self.holdout, ArrayFiles) else self.holdout
        held, tuning = unseen_masks(share, self.validation, data.ids, data.subjects, named, seed)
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


class Table(Section):
    """A CSV file."""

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
    holdout: Share = 0.2
    validation: Share | None = None
    unit_rows: bool = False

    def load(self, folder: Path, named: Named, seed: int) -> Split:
        cells, separator = read_table(folder / self.path, target=self.target, names=self.columns)
        apart = [name for name in (self.target, self.id, self.subject, *self.drop) if name is not None]
        for name in (*apart, *self.categorical):
            if name not in cells:
                raise InputError(f"{self.path} has no column {name!r}. {suggestion(name, cells)}")

        spelling = Spelling(self.categorical, self.missing, self.decimal or (None if separator == ";" else "."))
        y = spelling.labels(cells[self.target])
        ids = np.arange(len(cells)) if self.id is None else spelling.keys(cells[self.id])
        subjects = None if self.subject is None else spelling.keys(cells[self.subject])
        inputs = {name: spelling.feature(cells[name]) for name in cells if name not in apart}
        if not inputs:
            raise InputError(f"{self.path} has no input column besides {listed(apart)}. Drop fewer.")
        _log_reading(inputs)

        held, tuning = unseen_masks(self.holdout, self.validation, ids, subjects, named, seed)
        encoder = Encoder({name: values[~held & ~tuning] for name, values in inputs.items()})
        data = Dataset(encoder.encode(inputs), y, ids=ids, subjects=subjects)
        return Split.of(data[~held & ~tuning], data[held], data[tuning], self.unit_rows, encoder)


def _log_reading(inputs: dict[str, np.ndarray]) -> None:
    if text := [name for name, values in inputs.items() if values.dtype.kind == "U"]:
        log.info("Read as categories: %s", listed(text, 20))
    if gaps := [name for name, values in inputs.items() if name not in text and np.isnan(values).any()]:
        log.info("Missing numbers take the training mean in: %s", listed(gaps, 20))


DataKind: TypeAlias = Annotated[Bundled | Arrays | Table | Images, Field(discriminator="kind")]
