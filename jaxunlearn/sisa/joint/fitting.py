"""Fitting the joint head, and renewing the blocks of the shards that a request has changed.

A tile is computed in chunks of one shard's rows in their fixed order, and a chunk is kept only if all its rows are. So
it has the bits of a fresh fit's, even if a row's features round differently beside other rows.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError, SolverError, StorageError, UnsupportedError, listed
from jaxunlearn.core.limits import require_memory
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.model import CHUNK_ROWS, Model, padded_inputs, precision_scope, sample_inputs
from jaxunlearn.core.models.reading import PIECE_ROWS, naming_rows
from jaxunlearn.core.processes import failing_together, from_first, is_first
from jaxunlearn.curvature import ridge
from jaxunlearn.sisa.checkpoints import Checkpoints
from jaxunlearn.sisa.joint.cache import Cache
from jaxunlearn.sisa.joint.features import LARGEST, Head, features, scaled
from jaxunlearn.sisa.joint.sums import Sums, constant_and_targets
from jaxunlearn.sisa.layout import Placed, Stage
from jaxunlearn.training.placement import stack_mesh
from jaxunlearn.training.stacked import REPEATABLE

log = logging.getLogger(__name__)

# Each pair of shards has a file.
MOST_SHARDS = 128
# Takes arrays, and gives their names.
Keep: TypeAlias = Callable[[Sequence[np.ndarray]], list[str]]

_features = jax.jit(features, static_argnums=0, compiler_options=REPEATABLE)


class Earlier(NamedTuple):
    """The head before a request, with the rows that it was fitted on and the shards that have changed since."""

    head: Head
    cache: Cache
    checkpoints: Checkpoints
    placed: Placed
    touched: Sequence[int]


class Fitted(NamedTuple):
    """Of several processes, only the first has a `cache`."""

    head: Head
    cache: Cache | None
    diagnostics: dict[str, Any]


class _Block(NamedTuple):
    """One shard's rows as `Sums` takes them."""

    rows: Dataset
    tiles: list[np.ndarray]
    factors: np.ndarray


@dataclasses.dataclass(frozen=True)
class Joint:
    """The head to be fitted on these rows, with `width` features from each shard."""

    placed: Placed
    width: int
    classes: int

    @classmethod
    def of(cls, member: Model, placed: Placed, *, in_memory: bool) -> "Joint":
        """Raises if there can be no such head. `member` may have any weights."""
        data, shards = placed.data, placed.layout.shards
        with precision_scope(member), jax.set_mesh(None):
            if (labels := member.class_labels(data)) is None:
                raise UnsupportedError(
                    'head="joint" needs a classifier, and for each row one label that it has an output for. For a '
                    "regression or several labels a row, leave head out."
                )
            width = _features.eval_shape(member.forward, member.params, member.state, sample_inputs(member, data))
        total = shards * width.shape[1]
        ridge.require_size(
            len(data), total + 1 + len(labels), len(labels), "Use fewer shards, or a narrower last hidden layer."
        )
        if in_memory:
            what = f"{total:,} features of each of {len(data):,} rows"
            require_memory(what, total * len(data), "Fit with checkpoints=, which keeps them on disk.")
        return cls(placed, width.shape[1], len(labels))

    def fit(
        self, members: Sequence[Model], keep: Keep, mesh: Mesh | None, earlier: Earlier | None, *, progress: bool
    ) -> Fitted:
        """All processes of the mesh must call. The first does the work, so that all get the same bits."""
        scales = np.zeros((len(members), self.width), np.float32)
        kernel, bias = np.zeros((*scales.shape, self.classes), np.float32), np.zeros(self.classes, np.float32)
        fitted = Fitted(Head(scales, scales, kernel, bias), None, {})
        device = stack_mesh(mesh).local_devices[0]
        with failing_together(mesh), precision_scope(members[0]), jax.set_mesh(None), jax.default_device(device):
            if is_first(mesh):
                own = [frozen.map_others(jax.device_put, member) for member in members]
                fitted = self._by_cache_or_afresh(own, keep, earlier, progress)
        return fitted._replace(head=from_first(mesh, fitted.head))

    def _by_cache_or_afresh(self, members: list[Model], keep: Keep, earlier: Earlier | None, progress: bool) -> Fitted:
        # Weights count as shares of the largest, so with another largest all the sums change.
        if earlier is None or len(earlier.touched) == len(members) or _unit(earlier.placed) != _unit(self.placed):
            return self._renewed(members, keep, None, progress)
        try:
            return self._renewed(members, keep, earlier, progress)
        except _LostError as error:
            log.warning("The joint head's features are all computed again. %s", error)
            fitted = self._renewed(members, keep, None, progress)
            return fitted._replace(diagnostics=fitted.diagnostics | {"damaged_features": str(error)})

    def _renewed(self, members: list[Model], keep: Keep, earlier: Earlier | None, progress: bool) -> Fitted:
        placed, shards = self.placed, range(len(members))
        touched = list(shards if earlier is None else earlier.touched)
        kept = [shard for shard in shards if shard not in touched]
        centre, gain = np.zeros((2, len(members), self.width), np.float32)
        if earlier is not None:
            centre[:], gain[:] = earlier.head.centre, earlier.head.gain
        for shard in touched:
            centre[shard], gain[shard] = _scales(members[shard], _rows(placed, shard))

        packed = None if earlier is None else _read(earlier, earlier.cache.sums, np.float64)
        sums = Sums(packed, np.isin(shards, touched), self.width, self.classes)
        head, names, unit = Head(centre, gain, None, None), [], _unit(placed)
        for shard in tqdm(shards, "Fitting the head", unit="shard", disable=not progress, leave=False):
            rows, new = _rows(placed, shard), list(shards) if shard in touched else touched
            block = self._block(members[0], rows, unit, {})
            self._fill(block, members, head, touched, 0)
            if earlier is not None:
                stored = {each: self._tile(earlier, shard, each) for each in kept}
                if shard in touched:
                    old = self._block(members[0], _rows(earlier.placed, shard), unit, stored)
                    start = _in_common(old.rows, rows, _chunk_rows(members[0]))
                    for each in kept:
                        block.tiles[each][:start] = stored[each][:start]
                    self._fill(block, members, head, kept, start)
                    _amend(sums, old, block, [*kept, -1])
                else:
                    block = block._replace(tiles=[stored.get(at, tile) for at, tile in enumerate(block.tiles)])
            sums.add(block.tiles, block.factors)
            named = dict(enumerate(earlier.cache.tiles[shard] if earlier else ()))
            named |= zip(new, keep([block.tiles[each] for each in new]), strict=True)
            names.append(tuple(named[each] for each in shards))
        weights, packed = sums.solved(int(placed.sizes.sum()))
        head = head._replace(kernel=weights[:-1].reshape(*centre.shape, -1), bias=weights[-1] * LARGEST)
        return Fitted(head, Cache(tuple(names), *keep([packed])), {"blocks": len(touched)})

    def _block(self, member: Model, rows: Dataset, unit: float, known: dict[int, np.ndarray]) -> _Block:
        """With zeros for the tiles that are not `known`."""
        shape = len(rows), self.width
        tiles = [known[at] if at in known else np.zeros(shape, np.int8) for at in range(self.placed.layout.shards)]
        labels = np.asarray(member.targets(rows) if len(rows) else (), np.intp)
        factors = np.ones(len(rows)) if rows.weights is None else np.sqrt(rows.weights.astype(np.float64) / unit)
        return _Block(rows, [*tiles, constant_and_targets(labels, self.classes)], factors)

    def _fill(self, block: _Block, members: list[Model], head: Head, shards: list[int], start: int) -> None:
        """Compute those shards' tiles, from that row on. An empty shard's stays zero."""
        active = np.intersect1d(shards, self.placed.active).tolist()
        for shard, span, values in _computed(members, active, block.rows[start:]):
            block.tiles[shard][start:][span] = np.rint(scaled(values, head.centre[shard], head.gain[shard]))

    def _tile(self, earlier: Earlier, shard: int, column: int) -> np.ndarray:
        return _read(earlier, earlier.cache.tiles[shard][column], np.int8).reshape(-1, self.width)


class _LostError(StorageError):
    """Of the cache, which can be made again. A failure to write is another matter."""


def require_joinable(shards: int, aggregate: Any, route: Any) -> None:
    if shards > MOST_SHARDS:
        raise InputError(f'head="joint" takes at most {MOST_SHARDS} shards, not {shards:,}.')
    if aggregate is not None:
        raise InputError(f'head="joint" takes the place of aggregate={aggregate!r}. Pass only one of them.')
    if route is not None:
        raise UnsupportedError(
            f"The model is routed by {route!r} of x, so only a person's own shard can answer for them, and "
            'head="joint" would mix in all the others. Leave head out.'
        )


def _read(earlier: Earlier, name: str, dtype: type) -> np.ndarray:
    try:
        return earlier.checkpoints.read_bytes(name).view(dtype)
    except StorageError as error:
        raise _LostError(error) from error


def _rows(placed: Placed, shard: int) -> Dataset:
    return placed.rows(Stage(shard, placed.layout.slices))


def _unit(placed: Placed) -> float:
    return 1.0 if placed.data.weights is None else float(placed.data.weights.max())


def _chunk_rows(member: Model) -> int:
    return CHUNK_ROWS if member.reader is None else PIECE_ROWS


def _computed(members: Sequence[Model], shards: list[int], rows: Dataset) -> Iterator[tuple[int, slice, np.ndarray]]:
    """Those shards' features of the rows, a chunk at a time."""
    first, size = members[0], _chunk_rows(members[0])
    for span, batch in rows.chunks(size) if shards and len(rows) else ():
        with naming_rows(first.reader, batch, rows, span):
            x = padded_inputs(first, batch, size)
        for shard in shards:
            member = members[shard]
            values = np.asarray(_features(member.forward, member.params, member.state, x))[: span.stop - span.start]
            if not (finite := np.isfinite(values).all(axis=1)).all():
                raise SolverError(
                    f"A shard's features are not finite for the rows with ids {listed(rows.ids[span][~finite])}, so "
                    "no head can be fitted. Correct or remove those rows, or scale the inputs."
                )
            yield shard, span, values


def _scales(member: Model, rows: Dataset) -> tuple[Any, Any]:
    """They come from the shard's own rows, so that they change only when its model does."""
    ends = [end for *_, values in _computed([member], [0], rows) for end in (values.min(axis=0), values.max(axis=0))]
    if not ends:
        return 0, 0
    low, high = np.min(ends, axis=0).astype(np.float64), np.max(ends, axis=0)
    return (low + high) / 2, 2 * LARGEST / np.where(high - low > 1e-30, high - low, np.inf)


def _in_common(old: Dataset, new: Dataset, size: int) -> int:
    """The number of rows in the whole chunks with which both begin."""
    count = min(len(old), len(new))
    differing = np.flatnonzero(old.row_hashes[:count] != new.row_hashes[:count])
    return int(differing.min(initial=count)) // size * size


def _amend(sums: Sums, old: _Block, new: _Block, kept: list[int]) -> None:
    """Exchange those of a shard's rows that differ in their weight or in the `kept` tiles."""
    _, then, now = np.intersect1d(old.rows.ids, new.rows.ids, assume_unique=True, return_indices=True)
    same = old.factors[then] == new.factors[now]
    for each in kept:
        same &= (old.tiles[each][then] == new.tiles[each][now]).all(axis=1)
    for block, stay, sign in ((old, then[same], -1), (new, now[same], 1)):
        changed = np.delete(np.arange(len(block.rows)), stay)
        sums.amend([tile[changed] for tile in block.tiles], block.factors[changed], sign)
