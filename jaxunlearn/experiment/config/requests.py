"""The kinds of `[[requests]]`. Kinds and keys are named as in `ju.Request`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
import pydantic
from pydantic import Field, PositiveInt

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Request
from jaxunlearn.core.errors import InputError
from jaxunlearn.datasets.arrays import read_array
from jaxunlearn.experiment.config.section import Section
from jaxunlearn.experiment.config.split import Named, Split

# A list, or the path of a .npy file that holds one.
Listed: TypeAlias = list[int | str] | str | None


class _Choice(Section):
    """The values that a request lists, or `count` of them at random; with no list, `count` of all there are."""

    count: PositiveInt | None = None

    @property
    def _key(self) -> str:
        return next(key for key in ("ids", "names", "labels", "columns") if key in type(self).model_fields)

    @pydantic.model_validator(mode="after")
    def _require_a_choice(self) -> Self:
        given = getattr(self, self._key)
        if given == [] or (given is None and self.count is None):
            raise ValueError(f"Say what to forget: list some {self._key}, give a count, or both.")
        if isinstance(given, str) and ".np" not in given:
            raise ValueError(f'{self._key} must be a list, such as ["{given}"], or the path of a .npy file.')
        return self

    def listed(self, folder: Path) -> list[Any]:
        given = getattr(self, self._key)
        if not isinstance(given, str):
            return given or []
        values = read_array(folder / given)
        if values.ndim != 1 or not values.size or values.dtype.kind not in "iuU":
            raise InputError(f"{given} must list integers or text, not {values.dtype} of shape {values.shape}.")
        return values.tolist()

    def _chosen(self, everything: Any, folder: Path, rng: np.random.Generator) -> list[Any]:
        pool = list(dict.fromkeys(self.listed(folder) or np.asarray(everything).tolist()))
        if self.count is None:
            return pool
        if self.count > len(pool):
            raise InputError(f"count is {self.count:,}, but there are only {len(pool):,} {self._key} to choose from.")
        return [pool[index] for index in np.sort(rng.choice(len(pool), self.count, replace=False))]


class Rows(_Choice):
    kind: Literal["rows"]
    ids: Listed = None

    def build(self, split: Split, folder: Path, rng: np.random.Generator) -> Request:
        return Request.rows(self._chosen(split.training.ids, folder, rng))


class Subjects(_Choice):
    kind: Literal["subjects"]
    names: Listed = None

    def build(self, split: Split, folder: Path, rng: np.random.Generator) -> Request:
        if split.training.subjects is None:
            raise InputError("The data has no subjects. Set data.subject for a table, or data.subjects for arrays.")
        return Request.subjects(self._chosen(split.training.subjects, folder, rng))


class Classes(_Choice):
    kind: Literal["classes"]
    labels: Listed = None

    def build(self, split: Split, folder: Path, rng: np.random.Generator) -> Request:
        return Request.classes(self._chosen(np.unique(split.training.y), folder, rng))


class Features(_Choice):
    kind: Literal["features"]
    columns: Listed = None

    def build(self, split: Split, folder: Path, rng: np.random.Generator) -> Request:
        columns = self._chosen(split.columns, folder, rng)
        return Request.features([position for column in columns for position in split.positions(column)])


class Corrections(_Choice):
    kind: Literal["corrections"]
    ids: Listed = None
    x: dict[str, int | float | str] | None = None
    y: int | float | str | None = None

    @pydantic.model_validator(mode="after")
    def _require_new_values(self) -> Self:
        if not self.x and self.y is None:
            raise ValueError("A correction needs new values: give x = { column = value }, y, or both.")
        return self

    def build(self, split: Split, folder: Path, rng: np.random.Generator) -> Request:
        ids = self._chosen(split.training.ids, folder, rng)
        Request.rows(ids).resolve(split.training)  # names any unknown id before its row is looked up
        x = split.corrected(ids, self.x) if self.x else None
        return Request.corrections(ids, x, None if self.y is None else [self.y] * len(ids))


class RestoreLabels(Section):
    """Correct every label that `data.poison` flipped."""

    kind: Literal["restore_labels"]

    def build(self, split: Split, folder: Path, rng: np.random.Generator) -> Request:
        poisoned = _poisoned(split)
        return Request.corrections(poisoned.ids, y=poisoned.y)


class DeletePoisoned(Section):
    """Delete every row whose label `data.poison` flipped, as when the true labels are not known."""

    kind: Literal["delete_poisoned"]

    def build(self, split: Split, folder: Path, rng: np.random.Generator) -> Request:
        return Request.rows(_poisoned(split).ids)


def _poisoned(split: Split) -> Dataset:
    if split.poisoned is None:
        raise InputError(
            "No label is poisoned, so none can be restored or deleted. Set data.poison, which images take."
        )
    return split.poisoned


RequestKind: TypeAlias = Annotated[
    Rows | Subjects | Classes | Features | Corrections | RestoreLabels | DeletePoisoned, Field(discriminator="kind")
]


def named(entries: Sequence[RequestKind], folder: Path) -> Named:
    ids = [key for entry in entries if isinstance(entry, Rows | Corrections) for key in entry.listed(folder)]
    return Named(ids, [name for entry in entries if isinstance(entry, Subjects) for name in entry.listed(folder)])


def combined(entries: Sequence[RequestKind], split: Split, folder: Path, seed: int) -> Request:
    # A stream for each entry, so that one entry's draw does not move another's.
    streams = np.random.default_rng(seed).spawn(len(entries))
    return Request.combine(entry.build(split, folder, rng) for entry, rng in zip(entries, streams, strict=True))
