"""`[data]` of the kind `images`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal, Self, TypeAlias

import numpy as np
import pydantic
from pydantic import Field, PositiveInt

from jaxunlearn import datasets
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.keys import is_text
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.datasets.images import local_path
from jaxunlearn.experiment.config.section import Section, Share
from jaxunlearn.experiment.config.split import Named, Split, stream, subset


class Tfds(Section):
    kind: Literal["tfds"]
    name: str
    split: str
    data_dir: str | None = None

    def read(self, folder: Path) -> Dataset:
        data_dir = None if self.data_dir is None else folder / local_path("data_dir", self.data_dir)
        return datasets.load(self.name, self.split, data_dir=data_dir)


class Idx(Section):
    kind: Literal["idx"]
    images: str
    labels: str

    def read(self, folder: Path) -> Dataset:
        return datasets.read_idx(folder / self.images, folder / self.labels)


class Archive(Section):
    kind: Literal["parquet", "npz"]
    path: str
    x: str | None = None
    y: str | None = None
    ids: str | None = None
    subjects: str | None = None

    def read(self, folder: Path) -> Dataset:
        read = datasets.read_parquet if self.kind == "parquet" else datasets.read_npz
        return read(folder / self.path, **self.model_dump(exclude={"kind", "path"}, exclude_none=True))


Source: TypeAlias = Annotated[Tfds | Idx | Archive, Field(discriminator="kind")]


class Images(Section):
    """Training images, and test images that are halved into validation and holdout rows."""

    kind: Literal["images"]
    train: Source
    test: Source
    rows: PositiveInt | None = None
    poison: Share | None = None

    @pydantic.model_validator(mode="after")
    def _require_unseen_rows(self) -> Self:
        if self.train == self.test:
            raise ValueError("test names the training images. Give it unseen ones.")
        return self

    def load(self, folder: Path, named: Named, seed: int) -> Split:
        test, training = self.test.read(folder), self.train.read(folder)
        if test.x.shape[1:] != training.x.shape[1:]:
            raise InputError(
                f"The test images have shape {test.x.shape[1:]}, but the training images {training.x.shape[1:]}. "
                "Check that they belong together."
            )
        if is_text(test.y) != is_text(training.y):
            raise InputError("Only one of data.train and data.test has text labels. Save the labels in one form.")
        if len(test) < 2:
            raise InputError("data.test has one image. Validation and holdout each need some.")
        held = stream(seed, "holdout").permutation(len(test)) >= len(test) // 2
        labels = np.union1d(training.y, test.y)
        training = subset(training, self.rows, named, seed, "images")
        poisoned = None
        if self.poison is not None:
            training, poisoned = _poisoned(training, labels, self.poison, seed)
        return dataclasses.replace(Split.of(training, test[held], test[~held]), poisoned=poisoned)


def _poisoned(data: Dataset, labels: np.ndarray, share: float, seed: int) -> tuple[Dataset, Dataset]:
    """Warnecke's attack: class k becomes classes − 1 − k. Also gives the flipped rows as they were."""
    if is_text(labels):
        raise InputError(f"data.poison needs classes numbered from 0, not {listed(labels)}.")
    flipped, count = labels.max() - data.y, round(share * len(data))
    # The middle one of an odd number of classes is its own opposite.
    pool = np.flatnonzero(flipped != data.y)
    if not 0 < count <= len(pool):
        raise InputError(f"data.poison = {share:g} asks for {count:,} labels, but 1 to {len(pool):,} can be flipped.")
    rows = np.sort(stream(seed, "poison").choice(pool, count, replace=False))
    y = data.y.copy()
    y[rows] = flipped[rows]
    return Dataset(data.x, y, ids=data.ids, subjects=data.subjects), data[rows]
