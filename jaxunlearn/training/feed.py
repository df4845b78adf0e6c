"""Shuffled batches, read from the host as they are needed, so that the data need not fit in memory."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxunlearn.core.data import batches, raw
from jaxunlearn.core.data.dataset import Dataset, sample_of
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.model import CHUNK_ROWS, Model, PyTree
from jaxunlearn.core.models.packing import Packer, balanced
from jaxunlearn.core.models.reading import Reader
from jaxunlearn.core.models.scoring import numeric_targets

# Texts are sorted by length among this many batches. In random ones, most of the tokens would be padding.
_POOLED_BATCHES = 32


class Rows(NamedTuple):
    """One batch. Its weights sum to 1 on average, so `weights @ losses` is the mean loss."""

    x: Any
    y: Any
    weights: Any
    # A value for each row, for objectives that need one.
    extra: Any = None

    def mean(self, values: jax.Array) -> jax.Array:
        if values.shape != self.weights.shape:
            raise InputError(
                f"loss(outputs, y) must give one value a row, but for {len(self.weights)} rows it gave shape "
                f"{values.shape}. Reduce over every axis except the first."
            )
        return (self.weights * values).sum()


@dataclasses.dataclass(eq=False)
class Feed:
    """An endless stream of epochs. The batch of a step depends only on the seed and that step's number.

    An epoch uses every row once. Where the rows do not fill its batches, other rows with no weight make up the
    size: shapes stay fixed, and BatchNorm never sees padding.
    """

    data: Dataset
    targets: PyTree
    batch_size: int
    seed: tuple[int, ...]
    extra: np.ndarray | None = None
    # Batches have `batch_size` rows however few the data has, so that all feeds share one shape.
    full: bool = False
    # With one, each batch is as long as its own rows need, so steps are read one at a time.
    reader: Reader | None = None
    # With one, `x` is a step's rows packed together with their weights, and has no row axis.
    packer: Packer | None = None
    _epoch: tuple[int, np.ndarray, np.ndarray] | None = None

    @classmethod
    def of(
        cls, model: Model, data: Dataset, batch_size: int, seed: tuple[int, ...], extra: np.ndarray | None = None
    ) -> "Feed":
        targets, packer = numeric_targets(model, data), model.packer(data, batch_size)
        return cls(data, targets, batch_size, seed, extra, reader=model.reader, packer=packer)

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.data) // self.batch_size)

    def read(self, steps: range) -> Rows:
        """The batches of those steps, stacked."""
        positions, weights = (np.concatenate(part) for part in zip(*self._by_epoch(steps), strict=True))
        y, extra = batches.take((self.targets, self.extra), positions)
        if self.packer is not None:
            x = jax.tree.map(lambda *parts: np.stack(parts), *map(self.packer, positions, weights))
            return Rows(x, y, weights, extra)
        x = self.data.read(positions.ravel())
        x = batches.dense(x) if self.reader is None else self.reader(x, self.data.ids[positions.ravel()])
        x = jax.tree.map(lambda part: part.reshape(positions.shape + part.shape[1:]), x)
        return Rows(x, y, weights, extra)

    def sample(self) -> Rows:
        """One step's batch, for its shapes and dtypes. They depend on no row's length."""
        rows = self.read(range(1))
        if self.packer is not None:
            return rows._replace(x=jax.tree.map(lambda part: np.asarray(part)[None], self.packer.blank))
        if self.reader is None:
            return rows
        return rows._replace(x=batches.take(self.reader(self.reader.example), np.zeros(rows.weights.shape, int)))

    def _by_epoch(self, steps: range) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The positions and weights of those steps' batches, an epoch's share at a time."""
        while steps:
            epoch, turn = divmod(steps.start, self.steps_per_epoch)
            if self._epoch is None or self._epoch[0] != epoch:
                self._epoch = (epoch, *self._shuffle(epoch))
            positions, weights = (part[turn :: steps.step][: len(steps)] for part in self._epoch[1:])
            yield positions, weights
            steps = steps[len(positions) :]

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        count, steps = len(self.data), self.steps_per_epoch
        order = (rng := np.random.default_rng([*self.seed, epoch])).permutation(count)
        # Sharing the shortfall among all batches avoids a last one of a few rows, whose gradient would be noise.
        edges = np.arange(steps + 1) * count // steps
        if self.packer is not None:
            order = balanced(order, edges, self.packer.sizes)
        elif self._lengths is not None:
            pools = np.repeat(np.arange(steps) // _POOLED_BATCHES, np.diff(edges))
            order = order[np.lexsort((self._lengths[order], pools))]
        slots = edges[:-1, None] + np.arange(
            self.batch_size if self.full else min(self.batch_size, batches.bucket(count, 1))
        )
        positions = order[slots % count]
        weights = (slots < edges[1:, None]) / np.diff(edges)[:, None]
        if self.data.weights is not None:
            weights *= self.data.weights[positions] / (self.data.weights.mean() or 1.0)
        turns = slice(None) if self._lengths is None else rng.permutation(steps)
        return positions[turns], weights[turns].astype(jax.dtypes.canonicalize_dtype(np.float64))

    @cached_property
    def _lengths(self) -> np.ndarray | None:
        """Of each row, if they are texts."""
        if self.reader is None or raw.kind_of(sample_of(self.data)) != "texts":
            return None
        return np.array([len(text) for _, texts in self.data.chunks(CHUNK_ROWS) for text in texts])
