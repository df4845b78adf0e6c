"""The kinds of `[data]`. A new kind is a Section with `load`, added to `DataKind`."""

from pathlib import Path
from typing import Annotated, Literal, TypeAlias

import numpy as np
import sklearn.datasets
from pydantic import Discriminator, Field, Tag

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.keys import is_text
from jaxunlearn.core.errors import InputError
from jaxunlearn.datasets.arrays import read_array
from jaxunlearn.experiment.config.data.images import Images
from jaxunlearn.experiment.config.data.shares import Flat
from jaxunlearn.experiment.config.data.tables import Table, Texts
from jaxunlearn.experiment.config.section import Section, Share
from jaxunlearn.experiment.config.split import Named, Split


class Bundled(Flat):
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


class Arrays(Flat, ArrayFiles):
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


DataKind: TypeAlias = Annotated[Bundled | Arrays | Table | Texts | Images, Field(discriminator="kind")]
