"""A tile is the features that one shard's model gives for one shard's rows, in bytes.

It is computed in chunks that follow from those rows alone, and a chunk is kept only if all its rows are. So it has the
bits of a fresh fit's, even if a row's features round differently beside other rows.
"""

import dataclasses
import secrets
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, Self

import jax
import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import SolverError, listed
from jaxunlearn.core.models.model import CHUNK_ROWS, Model, padded_inputs, precision_scope, sample_inputs
from jaxunlearn.core.models.reading import PIECE_ROWS, naming_rows
from jaxunlearn.sisa.joint.features import LARGEST, Head, features, scaled
from jaxunlearn.sisa.layout import Placed, Stage
from jaxunlearn.training.digests import program_digest
from jaxunlearn.training.stacked import REPEATABLE

# The fewest chunks, on average, between two fixed starts. Each start wastes half a chunk.
_RUN_CHUNKS = 4

_features = jax.jit(features, static_argnums=0, compiler_options=REPEATABLE)


def width_of(member: Model, data: Dataset) -> int:
    """How many features it gives."""
    return int(_features.eval_shape(member.forward, member.params, member.state, sample_inputs(member, data)).shape[1])


def features_digest(member: Model, data: Dataset) -> str:
    """Equal for models whose code gives the same features. One that calls back into Python equals no other."""
    leaves, structure = jax.tree.flatten((member.params, member.state, sample_inputs(member, data)))

    def flat(leaves: list[Any]) -> jax.Array:
        return features(member.forward, *jax.tree.unflatten(structure, leaves))

    with precision_scope(member), jax.set_mesh(None):
        return program_digest(flat, leaves) or secrets.token_hex(16)


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """One shard's rows.

    Attributes:
        chunks: Those in which their features are computed, each padded to `size` rows.
        tiles: By the shard whose model gave them. They are filled in as they come.
    """

    rows: Dataset
    chunks: list[slice]
    size: int
    tiles: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, placed: Placed, shard: int, member: Model) -> Self:
        """The rows are sorted by a hash. Chunks start anew at fixed values of it, so a row that goes shifts few."""
        rows = placed.rows(Stage(shard, placed.layout.slices))
        size = CHUNK_ROWS if member.reader is None else PIECE_ROWS
        runs = 1 << (max(1, len(rows) // (_RUN_CHUNKS * size)).bit_length() - 1)
        fixed = np.array([(run << 64) // runs for run in range(runs)], np.uint64)
        edges = pairwise([*placed.layout.hashed(rows.ids).searchsorted(fixed).tolist(), len(rows)])
        chunks = [slice(at, min(at + size, stop)) for start, stop in edges for at in range(start, stop, size)]
        return cls(rows, chunks, size)

    def scales(self, member: Model) -> tuple[Any, Any]:
        """The centre and the gain for the model that was trained on these rows. So they change only when it does."""
        if not self.chunks:
            return 0, 0
        ends = [(values.min(axis=0), values.max(axis=0)) for *_, values in self._computed({0: member}, self.chunks)]
        low, high = np.min(ends, axis=(0, 1)).astype(np.float64), np.max(ends, axis=(0, 1))
        return (low + high) / 2, 2 * LARGEST / np.where(high - low > 1e-30, high - low, np.inf)

    def compute(self, shards: Sequence[int], members: Sequence[Model], head: Head, old: "Block | None" = None) -> None:
        """Those shards' tiles. `old` has them for the rows as they were, and serves for chunks that are unchanged."""
        self.tiles.update({shard: np.zeros((len(self.rows), head.gain.shape[1]), np.int8) for shard in shards})
        missing = self.chunks if old is None else self._copied_from(old)
        # An empty shard has no gain, and its model may not even give numbers.
        asked = {shard: members[shard] for shard in shards if head.gain[shard].any()}
        for shard, span, values in self._computed(asked, missing):
            self.tiles[shard][span] = np.rint(scaled(values, head.centre[shard], head.gain[shard]))

    def _copied_from(self, old: "Block") -> list[slice]:
        """Returns the chunks that it lacks."""
        then, now = old.rows.row_hashes, self.rows.row_hashes
        known, missing = {then[span].tobytes(): span for span in old.chunks}, []
        for span in self.chunks:
            if (source := known.get(now[span].tobytes())) is None:
                missing.append(span)
                continue
            for shard, tile in old.tiles.items():
                self.tiles[shard][span] = tile[source]
        return missing

    def _computed(self, members: dict[int, Model], chunks: list[slice]) -> Iterator[tuple[int, slice, np.ndarray]]:
        for span in chunks if members else ():
            batch, first = self.rows.read(span), next(iter(members.values()))
            with naming_rows(first.reader, batch, self.rows, span):
                x = padded_inputs(first, batch, self.size)
            for shard, member in members.items():
                values = np.asarray(_features(member.forward, member.params, member.state, x))[: span.stop - span.start]
                if not np.isfinite(values).all():
                    ids = self.rows.ids[span][~np.isfinite(values).all(axis=1)]
                    raise SolverError(
                        f"A shard's features are not finite for the rows with ids {listed(ids)}, so no head can be "
                        "fitted. Correct or remove those rows, or scale the inputs."
                    )
                yield shard, span, values
