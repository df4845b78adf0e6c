"""Which shard and slice a row belongs to. It follows from the row's own id, subject or route, and from nothing else.

Stored ensembles depend on these hashes, so the constants are fixed.
"""

import dataclasses
import hashlib
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.hashing import hash_rows, mix
from jaxunlearn.core.data.keys import among, is_text
from jaxunlearn.core.errors import InputError, require_count
from jaxunlearn.sisa.routing import Route

MOST_SHARDS, MOST_SLICES = 10_000, 1_000
_MOST_STAGES = 100_000
# For each shard, the name of its checkpoint after each stage. The first is that of its initial weights.
Names = tuple[tuple[str, ...], ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """
    Attributes:
        late: The sorted hashes of the subjects, or else the ids, that go in the last slice.
        route: The column of x that decides the shard, if one does.
    """

    shards: int
    slices: int
    seed: int
    late: tuple[int, ...] = ()
    route: int | str | None = None

    def __post_init__(self) -> None:
        require_sizes(self.shards, self.slices)
        require_count("seed", self.seed, least=0)

    @property
    def router(self) -> Route | None:
        return None if self.route is None else Route(self.route, self.shards, self.seed)

    def hashed(self, keys: np.ndarray) -> np.ndarray:
        raw = hash_rows(keys, "key") if is_text(keys) else keys.astype(np.int64).view(np.uint64)
        salts = np.frombuffer(hashlib.sha256(f"sisa {self.seed}".encode()).digest(), "<u8")
        for salt in salts[:3]:
            raw = mix(raw + salt)
        return raw

    def place(self, data: Dataset) -> "Placed":
        table, known = data.view.table, data.view.prepared.get("sisa")
        if known is None or known[0] != self.seed or len(known[1]) != table.count:
            by_id = self.hashed(table.ids)
            owners = by_id if table.subjects is None else self.hashed(table.subjects)
            known = data.view.prepared["sisa"] = self.seed, by_id, owners
        by_id, owners = (hashes[data.view.selection.rows] for hashes in known[1:])
        slices = (owners % 2**32 % self.slices).astype(np.intp)
        slices[among(owners, np.array(self.late, np.uint64))] = self.slices - 1
        shards = self.router.place(data) if self.router else ((owners >> 32) % self.shards).astype(np.intp)
        return Placed(self, data, by_id, owners, shards, slices)

    def with_newcomers(self, before: "Placed", after: Dataset) -> Self:
        """With the subjects, or else the ids, that only `after` has in the last slice. No other row moves."""
        new = np.setdiff1d(self.place(after).owners, before.owners)
        return dataclasses.replace(self, late=tuple(sorted({*self.late, *new.tolist()})))


class Stage(NamedTuple):
    """Stage r of a shard trains on its first r slices."""

    shard: int
    number: int


@dataclasses.dataclass(frozen=True)
class Placed:
    """Rows with their places."""

    layout: Layout
    data: Dataset
    by_id: np.ndarray
    owners: np.ndarray
    shards: np.ndarray
    slices: np.ndarray

    @cached_property
    def counted(self) -> np.ndarray:
        """A row of no weight is left out altogether, or it would reach BatchNorm's statistics."""
        return np.ones(len(self.data), bool) if self.data.weights is None else self.data.weights > 0

    @cached_property
    def sizes(self) -> np.ndarray:
        """The rows in each slice of each shard."""
        return self._summed(np.ones(len(self.data), np.uint64)).astype(int)

    @property
    def active(self) -> np.ndarray:
        """The shards that have rows."""
        return np.flatnonzero(self.sizes.sum(axis=1))

    @cached_property
    def digests(self) -> np.ndarray:
        """A hash of each row's id, values and weight."""
        data = self.data
        contents = data.row_hashes
        if data.weights is not None:
            contents = contents + hash_rows(data.weights - 1, "weights")
        return mix(mix(contents + self.by_id))

    def rows(self, stage: Stage) -> Dataset:
        """In an order that depends on neither the order of the data nor the other slices."""
        own = np.flatnonzero((self.shards == stage.shard) & (self.slices < stage.number) & self.counted)
        return self.data[own[np.lexsort((self.data.ids[own], self.by_id[own]))]]

    def names(self, roots: list[str]) -> Names:
        """Each name is a hash of the one before and of the slice that its stage adds.

        So a name changes exactly when the checkpoint has seen a row that changed, and no request can go unnoticed.
        """
        chains = [[root] for root in roots]
        for chain, digests in zip(chains, self._summed(self.digests).tolist(), strict=True):
            for digest in digests:
                chain.append(name_of(chain[-1], digest))
        return tuple(map(tuple, chains))

    def pruned(self) -> Self:
        """Without the late entries that no row has, since a forgotten person must leave that list too."""
        late = np.unique(self.owners[among(self.owners, np.array(self.layout.late, np.uint64))])
        return dataclasses.replace(self, layout=dataclasses.replace(self.layout, late=tuple(late.tolist())))

    def _summed(self, values: np.ndarray) -> np.ndarray:
        sums = np.zeros(self.layout.shards * self.layout.slices, np.uint64)
        np.add.at(sums, self.shards * self.layout.slices + self.slices, values * self.counted)
        return sums.reshape(self.layout.shards, self.layout.slices)


def differing(first: Names, second: Names) -> list[int]:
    """The shards whose last names differ."""
    return [shard for shard, (a, b) in enumerate(zip(first, second, strict=True)) if a[-1] != b[-1]]


def name_of(*parts: object) -> str:
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:32]


def stage_epochs(epochs: int, slices: int) -> list[int]:
    """2 · epochs / (slices + 1) for each stage, which keeps the total work, rounded so that the errors cancel.

    Never zero, or the stage's new slice would not be trained on.
    """
    ends = [2 * epochs * stage // (slices + 1) for stage in range(slices + 1)]
    return [max(1, int(count)) for count in np.diff(ends)]


def require_sizes(shards: int, slices: int) -> None:
    for name, count, most in (("shards", shards, MOST_SHARDS), ("slices", slices, MOST_SLICES)):
        require_count(name, count)
        if count > most:
            raise InputError(f"{name} can be at most {most:,}, not {count:,}.")


def require_stages(shards: int, slices: int) -> None:
    """For a new ensemble. Each stage has a name and a checkpoint, even if it has no rows."""
    require_sizes(shards, slices)
    require_count("shards × slices", int(shards) * int(slices), most=_MOST_STAGES)
