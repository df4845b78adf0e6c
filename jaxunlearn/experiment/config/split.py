"""Training, validation and holdout rows, and the way from a config's column names and values to theirs."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from sklearn.preprocessing import normalize

from jaxunlearn.core.data import batches, raw
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.keys import Index, among, as_keys
from jaxunlearn.core.errors import InputError
from jaxunlearn.tables.encoder import Encoder
from jaxunlearn.tables.headers import Names


class Named(NamedTuple):
    """The ids and subjects that requests name. Only a training row can be forgotten, so these are not held out."""

    ids: Sequence[Any] = ()
    subjects: Sequence[Any] = ()

    def rows(self, ids: np.ndarray, subjects: np.ndarray | None) -> np.ndarray:
        """A mask of them among rows with these ids and subjects."""
        mask = among(ids, np.unique(as_keys(self.ids, "ids")))
        return mask if subjects is None else mask | among(subjects, np.unique(as_keys(self.subjects, "subjects")))


def stream(seed: int, purpose: str) -> np.random.Generator:
    """A generator for each purpose, so that one draw neither moves nor mirrors another."""
    return np.random.default_rng([seed, *purpose.encode()])


def subset(data: Dataset, rows: int | None, named: Named, seed: int, noun: str) -> Dataset:
    """That many of the rows at random, among them those that are named."""
    if rows is None:
        return data
    chosen = named.rows(data.ids, data.subjects)
    if not chosen.sum() <= rows <= len(data):
        raise InputError(
            f"data.rows is {rows:,}, but there are {len(data):,} training {noun} and the requests name "
            f"{chosen.sum():,}. Choose a number between those."
        )
    chosen[stream(seed, "rows").choice(np.flatnonzero(~chosen), rows - chosen.sum(), replace=False)] = True
    return data[chosen]


@dataclasses.dataclass(frozen=True)
class Split:
    """What a kind of data loads.

    Attributes:
        unscaled: The training inputs before `unit_rows` or embedding, from which a corrected row is rebuilt.
        encoder: For a table; the columns of other data go by number.
        poisoned: The training rows whose labels were flipped, with their true labels.
        embedding_seconds: If the rows are a pretrained encoder's features, the time that the training rows took.
    """

    training: Dataset
    holdout: Dataset
    validation: Dataset | None
    unscaled: Any
    unit_rows: bool
    encoder: Encoder | None
    poisoned: Dataset | None = None
    embedding_seconds: float | None = None

    @classmethod
    def of(
        cls,
        training: Dataset,
        holdout: Dataset,
        validation: Dataset,
        unit_rows: bool = False,
        encoder: Encoder | None = None,
    ) -> "Split":
        def finished(data: Dataset) -> Dataset:
            return Dataset(_scaled(data.x, unit_rows), data.y, ids=data.ids, subjects=data.subjects)

        unseen = finished(holdout), finished(validation) if len(validation) else None
        return cls(finished(training), *unseen, training.x, unit_rows, encoder)

    @property
    def columns(self) -> Sequence[int | str]:
        if self.unscaled.ndim > 2 or raw.is_raw(self.unscaled):
            kind = (raw.kind_of(self.unscaled) or "images").capitalize()
            raise InputError(f"{kind} have no columns to revoke or correct. Request rows, classes or new labels.")
        return list(self.encoder.positions) if self.encoder else range(self.unscaled.shape[1])

    def positions(self, column: int | str) -> Sequence[int]:
        """Where a column is in x. A table's text column takes a position for each category."""
        if self.encoder:
            return self.encoder.positions[self._names.find(str(column))]
        columns = self.columns
        if not str(column).isdecimal() or int(column) not in columns:
            raise InputError(f"{column!r} is not a column: they are numbered 0 to {len(columns) - 1}.")
        return [int(column)]

    @cached_property
    def _names(self) -> Names:
        return Names(map(str, self.columns), "The model's input")

    def corrected(self, ids: Sequence[Any], values: Mapping[str, float | str]) -> np.ndarray:
        """The inputs of those training rows, had they held `values`."""
        rows, _ = Index(self.training.ids).find(as_keys(ids, "ids"))
        places = {column: self.positions(column) for column in values}
        x = np.array(batches.dense(self.unscaled[rows]), dtype=np.float64)
        for column, value in values.items():
            positions = places[column]
            if not self.encoder and isinstance(value, str):
                raise InputError(f"Column {column} holds numbers, not {value!r}.")
            x[:, positions] = self.encoder.encode_value(self._names.find(column), value) if self.encoder else value
        return _scaled(x, self.unit_rows)


def _scaled(x: Any, unit_rows: bool) -> Any:
    return normalize(x.astype(np.float64)) if unit_rows else x
