"""Training and holdout rows, and the way from a config's column names and values to theirs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.preprocessing import normalize

from jaxunlearn.core import batches
from jaxunlearn.core.dataset import Dataset
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.keys import Index, among, as_keys
from jaxunlearn.datasets.encoder import Encoder
from jaxunlearn.datasets.text import suggestion


class Named(NamedTuple):
    """The ids and subjects that requests name. Only a training row can be forgotten, so these are not held out."""

    ids: Sequence[Any] = ()
    subjects: Sequence[Any] = ()


def holdout_mask(share: float, ids: np.ndarray, subjects: np.ndarray | None, named: Named, seed: int) -> np.ndarray:
    """A seeded share of the rows or, if there are subjects, of the subjects: nobody is on both sides."""
    pinned = among(ids, np.unique(as_keys(named.ids, "ids")))
    if subjects is not None:
        pinned |= among(subjects, np.unique(as_keys(named.subjects, "subjects")))
    distinct, group = np.unique(np.arange(len(ids)) if subjects is None else subjects, return_inverse=True)
    free = np.setdiff1d(group, group[pinned])
    count = round(share * len(distinct))
    if not 0 < count < len(distinct) or count > len(free):
        raise InputError(
            f"data.holdout = {share:g} asks for {count:,} of {len(distinct):,} "
            f"{'rows' if subjects is None else 'subjects'}, and {len(free):,} are not named by a request. "
            "Training and holdout each need some: change the share, or add rows."
        )
    return np.isin(group, np.random.default_rng(seed).choice(free, count, replace=False))


@dataclasses.dataclass(frozen=True)
class Split:
    """What a kind of data loads.

    Attributes:
        unscaled: The training inputs before `unit_rows`, from which a corrected row is rebuilt.
        encoder: For a table; the columns of other data go by number.
    """

    training: Dataset
    holdout: Dataset
    unscaled: Any
    unit_rows: bool
    encoder: Encoder | None

    @classmethod
    def of(cls, training: Dataset, holdout: Dataset, unit_rows: bool, encoder: Encoder | None = None) -> "Split":
        def finished(data: Dataset) -> Dataset:
            return Dataset(_scaled(data.x, unit_rows), data.y, ids=data.ids, subjects=data.subjects)

        return cls(finished(training), finished(holdout), training.x, unit_rows, encoder)

    @property
    def columns(self) -> Sequence[int | str]:
        return list(self.encoder.positions) if self.encoder else range(self.unscaled.shape[1])

    def positions(self, column: int | str) -> Sequence[int]:
        """Where a column is in x. A table's text column takes a position for each category."""
        if self.encoder:
            if str(column) not in self.encoder.positions:
                hint = suggestion(str(column), self.encoder.positions)
                raise InputError(f"{column!r} is not an input column of the table. {hint}")
            return self.encoder.positions[str(column)]
        if not str(column).isdecimal() or int(column) not in self.columns:
            raise InputError(f"{column!r} is not a column: they are numbered 0 to {len(self.columns) - 1}.")
        return [int(column)]

    def corrected(self, ids: Sequence[Any], values: Mapping[str, float | str]) -> np.ndarray:
        """The inputs of those training rows, had they held `values`."""
        rows, _ = Index(self.training.ids).find(as_keys(ids, "ids"))
        x = np.array(batches.dense(self.unscaled[rows]), dtype=np.float64)
        for column, value in values.items():
            positions = self.positions(column)
            if not self.encoder and isinstance(value, str):
                raise InputError(f"Column {column} holds numbers, not {value!r}.")
            x[:, positions] = self.encoder.encode_value(column, value) if self.encoder else value
        return _scaled(x, self.unit_rows)


def _scaled(x: Any, unit_rows: bool) -> Any:
    return normalize(x.astype(np.float64)) if unit_rows else x
